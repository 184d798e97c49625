//! The interactive prompt.

use std::borrow::Cow;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion_cli::command::{Command, OutputFormat};
use datafusion_cli::helper::CliHelper;
use datafusion_cli::print_options::PrintOptions;
use rustyline::completion::{Completer, Pair};
use rustyline::error::ReadlineError;
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Editor, Helper};

use crate::engine::Engine;
use crate::script::{self, is_complete};

const HISTORY: &str = ".history";

/// datafusion-cli's helper, but for its validator, which turns down Spark's unquoted sizes.
struct Prompt {
    helper: CliHelper,
    dialect: Box<dyn Dialect>,
}

impl Helper for Prompt {}

impl Hinter for Prompt {
    type Hint = String;
}

impl Completer for Prompt {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        position: usize,
        context: &Context,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        self.helper.complete(line, position, context)
    }
}

impl Highlighter for Prompt {
    fn highlight<'l>(&self, line: &'l str, position: usize) -> Cow<'l, str> {
        self.helper.highlight(line, position)
    }

    fn highlight_char(&self, line: &str, position: usize, kind: CmdKind) -> bool {
        self.helper.highlight_char(line, position, kind)
    }
}

impl Validator for Prompt {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let complete =
            context.input().starts_with('\\') || is_complete(context.input(), self.dialect.as_ref());
        Ok(if complete { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

/// Reads statements until the end of input. If that is a pipe, it is a script like any other.
pub async fn run(engine: &Engine, print: &mut PrintOptions) -> Result<ExitCode> {
    if !std::io::stdin().is_terminal() {
        return piped(engine, &script::decode(std::io::stdin(), "standard input")?, print).await;
    }
    let external = |error| DataFusionError::External(Box::new(error));
    let mut editor = Editor::new().map_err(external)?;
    editor.load_history(HISTORY).ok();
    loop {
        let helper = CliHelper::new(&engine.ctx.copied_config().options().sql_parser.dialect, print.color);
        editor.set_helper(Some(Prompt { helper, dialect: engine.dialect()? }));
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(external(error)),
        };
        editor.add_history_entry(line.trim_end()).map_err(external)?;
        tokio::select! {
            outcome = enter(engine, &line, print) => match outcome {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => eprintln!("{}", error.strip_backtrace()),
            },
            _ = tokio::signal::ctrl_c() => println!("^C"),
        }
    }
    editor.save_history(HISTORY).ok();
    Ok(ExitCode::SUCCESS)
}

/// A line that starts with a backslash is a command, unless it is inside a statement.
async fn piped(engine: &Engine, text: &str, print: &mut PrintOptions) -> Result<ExitCode> {
    let mut pending = String::new();
    for line in text.split_inclusive('\n') {
        if !line.starts_with('\\') || !is_complete(&pending, engine.dialect()?.as_ref()) {
            pending.push_str(line);
            continue;
        }
        enter(engine, &std::mem::take(&mut pending), print).await?;
        if !enter(engine, line.trim_end(), print).await? {
            break;
        }
    }
    enter(engine, &pending, print).await.map(|_| ExitCode::SUCCESS)
}

pub async fn include(engine: &Engine, file: PathBuf, print: &PrintOptions) -> Result<()> {
    let input = crate::args::Input { commands: Vec::new(), file: vec![file] };
    crate::print::all(engine, script::statements(&input, engine)?, print).await
}

/// Returns whether to go on.
async fn enter(engine: &Engine, line: &str, print: &mut PrintOptions) -> Result<bool> {
    let statements = match line.strip_prefix('\\') {
        None => script::split(line, engine.dialect()?.as_ref())?,
        Some(command) => {
            let unknown = |()| exec_datafusion_err!("'{line}' is not a valid command; '\\?' lists them");
            match command.split_whitespace().collect::<Vec<_>>().join(" ").parse().map_err(unknown)? {
                Command::Quit => return Ok(false),
                Command::OutputFormat(None) => println!("Output format is {:?}.", print.format),
                Command::OutputFormat(Some(format)) => {
                    format.parse::<OutputFormat>().map_err(unknown)?.execute(print)?
                }
                Command::Include(Some(file)) => include(engine, file.into(), print).await?,
                other => other.execute(&engine.ctx, print).await?,
            }
            Vec::new()
        }
    };
    crate::print::all(engine, statements, print).await.map(|()| true)
}
