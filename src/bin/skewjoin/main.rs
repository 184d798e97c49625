//! `skewjoin`: a SQL shell with the extension installed, and tools that look into joins.

mod args;
mod charts;
#[cfg(feature = "distributed")]
mod cluster;
mod compare;
mod data;
mod engine;
mod explain;
mod print;
mod repl;
mod same_rows;
mod script;
mod signals;
mod skew;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use datafusion::common::Result;

use args::{Args, Command, Shell};
use engine::{Engine, Flavor};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    env_logger::Builder::new()
        .filter_module("datafusion_skewjoin", log::LevelFilter::Warn)
        .format(|out, record| writeln!(out, "{}: {}", record.level(), record.args()))
        .parse_default_env()
        .init();
    let args = Args::parse();
    let is_interactive = args.command.is_none() && args.shell.is_interactive();
    let outcome = if is_interactive { run(args).await } else { signals::until_stopped(run(args)).await };
    outcome.unwrap_or_else(|error| {
        eprintln!("Error: {}", error.strip_backtrace());
        ExitCode::FAILURE
    })
}

async fn run(args: Args) -> Result<ExitCode> {
    if let Some(path) = &args.session.data_path {
        std::env::set_current_dir(path)
            .map_err(|error| datafusion::common::exec_datafusion_err!("{}: {error}", path.display()))?;
    }
    match args.command {
        None => shell(Engine::open(&args.session, Flavor::SkewJoin).await?, args.shell).await,
        Some(Command::Compare(compare)) => compare::run(&args.session, compare).await,
        Some(Command::Explain(explain)) => explain::run(&args.session, explain).await,
        Some(Command::Skew(skew)) => skew::run(&args.session, skew).await,
        #[cfg(feature = "distributed")]
        Some(Command::Worker { listen }) => cluster::serve(&args.session, listen).await,
    }
}

async fn shell(engine: Engine, shell: Shell) -> Result<ExitCode> {
    let mut print = engine.print_options(&shell);
    if !shell.quiet {
        println!("skewjoin v{} on DataFusion v{}", env!("CARGO_PKG_VERSION"), datafusion::DATAFUSION_VERSION);
    }
    let interactive = shell.is_interactive();
    if !interactive {
        return print::all(&engine, script::statements(&shell.input, &engine)?, &print)
            .await
            .map(|()| ExitCode::SUCCESS);
    }
    engine.reserve_stdin();
    let default = std::env::home_dir().map(|home| home.join(".datafusionrc")).filter(|file| file.exists());
    for file in shell.rc.unwrap_or(default.into_iter().collect()) {
        if let Err(error) = repl::include(&engine, file, &print).await {
            eprintln!("Error: {}", error.strip_backtrace());
        }
    }
    repl::run(&engine, &mut print).await
}
