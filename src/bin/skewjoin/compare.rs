//! `skewjoin compare`: the same queries on stock DataFusion and with the extension.

use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::time::Instant;

use arrow::array::RecordBatch;
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::collect;
use datafusion_skewjoin::{SkewJoinContext, join_reports};
use futures::FutureExt;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::args::{Compare, Format, Session};
use crate::engine::{Engine, Flavor, writes_files};
use crate::same_rows::same_rows;
use crate::script::{self, Statement};

/// The best run of a query on one engine.
struct Timed {
    millis: f64,
    rows: Vec<RecordBatch>,
    strategies: Vec<String>,
}

/// What became of one query. A time is missing where that engine failed.
#[derive(Serialize)]
struct Outcome {
    query: String,
    stock_ms: Option<f64>,
    skewjoin_ms: Option<f64>,
    same_rows: Option<bool>,
    strategies: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stock_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    skewjoin_error: Option<String>,
}

pub async fn run(session: &Session, args: Compare) -> Result<ExitCode> {
    let engines =
        [Engine::open(session, Flavor::Stock).await?, Engine::open(session, Flavor::SkewJoin).await?];
    let statements = script::statements(&args.input, &engines[1])?;
    let names = || statements.iter().filter(|statement| statement.query.is_some()).map(|query| &query.name);
    let Some(width) = names().map(|name| name.chars().count().max(5)).max() else {
        return exec_err!("there is no query to compare: give some with -f or -c");
    };
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").unwrap_or(ProgressStyle::default_bar());
    let progress = ProgressBar::new((names().count() * args.runs.get() * 2) as u64).with_style(style);
    let print = |line: String| progress.suspend(|| writeln!(std::io::stdout(), "{line}"));
    if args.format == Format::Text {
        print(format!(
            "{:width$}  {:>10}  {:>11}  {:>7}  {:9}  strategies",
            "query", "stock ms", "skewjoin ms", "ratio", "rows"
        ))?;
    }
    let mut outcomes = Vec::new();
    for statement in &statements {
        if let Some(query) = &statement.query {
            progress.set_message(statement.name.clone());
            let outcome = compare(&engines, &statement.name, query, args.runs.get(), &progress).await;
            print(if args.format == Format::Json {
                serde_json::json!(outcome).to_string()
            } else {
                outcome.line(width)
            })?;
            outcomes.push(outcome);
        }
        if !statement.is_query() {
            set_up(&engines, statement).await.map_err(|error| statement.locate(error))?;
        }
    }
    progress.finish_and_clear();
    let ratios: Vec<f64> = outcomes.iter().filter_map(Outcome::ratio).collect();
    if args.format == Format::Text && ratios.len() > 1 {
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let timed = || outcomes.iter().filter_map(|outcome| outcome.stock_ms.zip(outcome.skewjoin_ms));
        let total = timed().map(|(stock, _)| stock).sum::<f64>() / timed().map(|(_, ours)| ours).sum::<f64>();
        print(format!(
            "\nstock / skewjoin over {} queries: {mean:.2}x as a geometric mean, {total:.2}x in total time",
            ratios.len()
        ))?;
    }
    let is_fault = |outcome: &Outcome| {
        outcome.same_rows == Some(false) || outcome.stock_ms.or(outcome.skewjoin_ms).is_none()
    };
    Ok(if outcomes.iter().any(is_fault) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Each engine has its own settings and its own tables in memory, but files are written just once.
async fn set_up([stock, ours]: &[Engine; 2], statement: &Statement) -> Result<()> {
    let frame = ours.start(statement).await?;
    let writes_files = writes_files(frame.logical_plan());
    frame.collect().await?;
    if !writes_files {
        return stock.set_up(statement).await;
    }
    stock.ctx.runtime_env().cache_manager.get_list_files_cache().inspect(|listings| listings.clear());
    Ok(())
}

/// The engines take turns, so that both meet the same noise.
async fn compare(
    engines: &[Engine; 2],
    name: &str,
    query: &str,
    runs: usize,
    progress: &ProgressBar,
) -> Outcome {
    let mut best: [Result<Option<Timed>, String>; 2] = [Ok(None), Ok(None)];
    for _ in 0..runs {
        for (engine, best) in engines.iter().zip(&mut best) {
            if let Ok(so_far) = best {
                let faster =
                    |run: Timed| so_far.take().filter(|so_far| so_far.millis < run.millis).or(Some(run));
                *best = attempt(time(engine, query)).await.map(faster);
            }
            progress.inc(1);
        }
    }
    let [(stock, stock_error), (ours, skewjoin_error)] = best.map(|best| match best {
        Ok(timed) => (timed, None),
        Err(error) => (None, Some(error)),
    });
    let same = match (&stock, &ours) {
        (Some(stock), Some(ours)) => {
            Some(attempt(same_rows(&engines[0].ctx, query, &stock.rows, &ours.rows)).await.unwrap_or(false))
        }
        _ => None,
    };
    let millis = |timed: &Timed| (timed.millis * 1000.0).round() / 1000.0;
    Outcome {
        query: name.to_owned(),
        stock_ms: stock.as_ref().map(millis),
        skewjoin_ms: ours.as_ref().map(millis),
        same_rows: same,
        strategies: ours.map(|ours| ours.strategies).unwrap_or_default(),
        stock_error,
        skewjoin_error,
    }
}

async fn attempt<T>(work: impl Future<Output = Result<T>>) -> Result<T, String> {
    let outcome =
        AssertUnwindSafe(work).catch_unwind().await.map_err(|_| "the engine panicked".to_owned())?;
    outcome.map_err(|error| error.strip_backtrace())
}

/// From the text to the last row, planning included.
async fn time(engine: &Engine, sql: &str) -> Result<Timed> {
    let start = Instant::now();
    let plan = engine.ctx.sql_with_hints(sql).await?.create_physical_plan().await?;
    let rows = collect(plan.clone(), engine.ctx.task_ctx()).await?;
    let millis = start.elapsed().as_secs_f64() * 1000.0;
    let strategies =
        join_reports(&plan).into_iter().map(|join| join.strategy.unwrap_or(join.planned).to_string());
    Ok(Timed { millis, rows, strategies: strategies.collect() })
}

impl Outcome {
    fn ratio(&self) -> Option<f64> {
        Some(self.stock_ms? / self.skewjoin_ms?)
    }

    fn line(&self, width: usize) -> String {
        let time = |millis: Option<f64>| millis.map_or("failed".to_owned(), |millis| format!("{millis:.1}"));
        let ratio = self.ratio().map_or("-".to_owned(), |ratio| format!("{ratio:.2}x"));
        let rows = self.same_rows.map_or("-", |same| if same { "same" } else { "DIFFERENT" });
        let mut strategies = self.strategies.clone();
        strategies.sort();
        let counted = |alike: &[String]| {
            if alike.len() > 1 { format!("{} x{}", alike[0], alike.len()) } else { alike.concat() }
        };
        let strategies: Vec<String> = strategies.chunk_by(PartialEq::eq).map(counted).collect();
        let mut line = format!(
            "{:width$}  {:>10}  {:>11}  {ratio:>7}  {rows:9}  {}",
            self.query,
            time(self.stock_ms),
            time(self.skewjoin_ms),
            strategies.join(", ")
        );
        for (engine, error) in [("stock", &self.stock_error), ("skewjoin", &self.skewjoin_error)] {
            line.extend(
                error
                    .iter()
                    .map(|error| format!("\n  {engine}: {}", error.lines().next().unwrap_or_default())),
            );
        }
        line
    }
}
