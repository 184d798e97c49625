//! `skewjoin explain`: running queries for the reports of their joins.

mod describe;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use datafusion::common::{Result, exec_err};
use datafusion_skewjoin::{Diagnosis, SkewJoinContext};
use indicatif::{HumanCount, ProgressBar};

use crate::args::{Explain, Format, Session};
use crate::engine::{Engine, Flavor, writes_files};
use crate::script::{self, Statement};

pub async fn run(session: &Session, mut args: Explain) -> Result<ExitCode> {
    let engine = Engine::open(session, Flavor::SkewJoin).await?;
    args.input.commands.extend(args.sql);
    let statements = script::statements(&args.input, &engine)?;
    let Some(last) = statements.iter().rposition(|statement| statement.query.is_some()) else {
        return exec_err!("there is no query to explain: give one with -c or -f");
    };
    for (number, statement) in statements[..=last].iter().enumerate() {
        let done = async {
            if let Some(query) = &statement.query {
                explain(&engine, statement, query, args.format).await?;
            }
            if statement.is_query() || number == last {
                return Ok(());
            }
            // Later queries may need the settings, the views and the tables in memory.
            let frame = engine.start(statement).await?;
            match writes_files(frame.logical_plan()) {
                true => eprintln!(
                    "WARN: explain writes no files, so later queries don't see this statement's rows"
                ),
                false => drop(frame.collect().await?),
            }
            Ok(())
        };
        done.await.map_err(|error| statement.locate(error))?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn explain(engine: &Engine, statement: &Statement, query: &str, format: Format) -> Result<()> {
    let diagnosis = Diagnosis::plan(engine.ctx.sql_with_hints(query).await?).await?;
    let mut running =
        Running { diagnosis: Some(&diagnosis), statement, format, progress: ProgressBar::new_spinner() };
    let finished = tokio::select! {
        finished = diagnosis.run() => finished,
        never = show_progress(&diagnosis, &running.progress, &statement.name) => never,
    };
    running.diagnosis = None;
    drop(running);
    print(&finished?, statement, format, true)
}

async fn show_progress<T>(diagnosis: &Diagnosis, progress: &ProgressBar, name: &str) -> T {
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let rows: usize = diagnosis.reports().iter().filter_map(|join| join.output_rows).sum();
        progress.set_message(format!(
            "{name}: its joins have given {} rows; Ctrl-C reports on them so far",
            HumanCount(rows as u64)
        ));
        progress.tick();
    }
}

/// A signal drops the command. If that finds a query running, this reports on it as far as it got.
struct Running<'a> {
    diagnosis: Option<&'a Diagnosis>,
    statement: &'a Statement,
    format: Format,
    progress: ProgressBar,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
        if let Some(diagnosis) = self.diagnosis {
            print(diagnosis, self.statement, self.format, false).ok();
        }
    }
}

fn print(diagnosis: &Diagnosis, statement: &Statement, format: Format, is_finished: bool) -> Result<()> {
    let (joins, work, mut out) = (diagnosis.reports(), diagnosis.compute_time(), std::io::stdout().lock());
    if format == Format::Json {
        let compute_ms = work.as_secs_f64() * 1000.0;
        let report = serde_json::json!({ "query": statement.name, "finished": is_finished, "compute_ms": compute_ms, "joins": joins });
        return Ok(writeln!(out, "{report}")?);
    }
    if !is_finished {
        writeln!(out, "{} was interrupted. So far:\n", statement.name)?;
    }
    if joins.is_empty() {
        writeln!(out, "{} has no joins.", statement.name)?;
    }
    for (join, number) in joins.iter().zip(1..) {
        write!(out, "{}, join {number} of {}: ", statement.name, joins.len())?;
        describe::join(join, &statement.sql, work, &mut out)?;
    }
    Ok(())
}
