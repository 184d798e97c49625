//! Random queries of several joins, under random settings, against an interpreter that shares nothing
//! with DataFusion. `SKEWJOIN_CASES` sets how many, and `SKEWJOIN_SEED` the first seed.

mod expressions;
mod forms;
mod generate;
mod oracle;
mod query;
mod sql;
mod tables;

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_skewjoin::join_reports;
use futures::FutureExt;
use rand::prelude::*;

use crate::join_pool::JoinPool;
use crate::support::{NO_BROADCAST, Ran, SORT_MERGE, knob, limited, session_on, sorted, try_run};
use generate::{Generator, PADDED_CONSTANT};
use query::{Query, Value};
use tables::Table;

const DEFAULT_CASES: u64 = 200;

/// What some join must have done in a run of the default length. `paths_taken` gives the names.
const PATHS: &[&str] = &[
    "broadcast",
    "partitioned",
    "sort_merge",
    "shuffled_hash",
    "nested_loop",
    "spilled",
    "salted",
    "searched",
    "keeps_order",
    "bounds",
    "branches",
    "null_aware",
    "reordered",
];

fn paths_taken(ran: &Ran) -> Vec<String> {
    let mut paths = Vec::new();
    for report in join_reports(&ran.plan) {
        paths.extend(report.strategy.map(|strategy| strategy.to_string()));
        paths.extend((report.spilled_rows > 0).then(|| "spilled".to_owned()));
        paths.extend(report.order.filter(|order| !order.is_as_written).map(|_| "reordered".to_owned()));
        paths.extend(report.searched.then(|| "searched".to_owned()));
        paths.extend(report.salting.filter(|salting| salting.salted_keys > 0).map(|_| "salted".to_owned()));
    }
    let (text, marks) = (ran.text(), ["keeps_order", "bounds", "branches", "null_aware"]);
    paths.extend(marks.into_iter().filter(|mark| text.contains(&format!(" {mark}="))).map(str::to_owned));
    paths
}

struct Case {
    query: Query,
    forms: Vec<String>,
    settings: String,
    /// The bytes that the joins may hold. The pool doesn't tell them, or they would refuse a limit
    /// that is smaller than their batches.
    memory: Option<usize>,
}

impl Case {
    fn random(seed: u64, tables: &[Table]) -> Self {
        let mut generator = Generator::new(seed, tables);
        let joins = generator.pick(&[2, 2, 3, 3, 4, 5, 6]);
        let query = generator.query(joins);
        let mut settings = vec![
            format!("SET datafusion.execution.target_partitions = {}", generator.pick(&[1, 2, 3, 4, 4, 7])),
            format!(
                "SET datafusion.execution.batch_size = {}",
                generator.pick(&[2, 5, 16, 16, 64, 8192, 8192])
            ),
        ];
        let optional = [
            (0.3, SORT_MERGE),
            (0.35, NO_BROADCAST),
            (0.15, "SET skewjoin.adaptive = false"),
            (0.6, "SET skewjoin.skew_min_bytes = 0"),
            (0.5, "SET datafusion.execution.parquet.pushdown_filters = true"),
            (0.2, "SET datafusion.execution.enable_file_stream_work_stealing = false"),
        ];
        settings.extend(
            optional.iter().filter(|(chance, _)| generator.chance(*chance)).map(|(_, set)| set.to_string()),
        );
        let memory = generator.chance(0.3).then(|| generator.rng.random_range(0..8000));
        Self { query, forms: generator.forms, settings: settings.join("; "), memory }
    }

    /// Checks the rows, and returns the paths that the joins took.
    async fn check(&self, tables: &[Table]) -> Result<Vec<String>, String> {
        let sql = self.query.to_string();
        let used = tables.iter().filter(|table| sql.contains(&table.name));
        let script = used.fold(self.settings.clone(), |script, table| format!("{script}; {}", table.create));
        let runtime =
            self.memory.map_or(RuntimeEnvBuilder::new(), |limit| limited(JoinPool::new(limit, false)));
        let ctx = session_on(runtime, &script).await;
        let ran = tokio::time::timeout(
            Duration::from_secs(60),
            AssertUnwindSafe(try_run(&ctx, &sql)).catch_unwind(),
        )
        .await
        .map_err(|_| "timed out")?
        .map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            format!("panicked: {}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default())
        })?
        .map_err(|error| format!("{:.600}", error.strip_backtrace()))?;

        let render = |row: &Vec<Value>| row.iter().map(Value::to_string).collect::<Vec<_>>().join(" ");
        let expected: Vec<String> = self.query.rows().iter().map(render).collect();
        let actual = ran.ordered();
        if sorted(actual.clone()) != sorted(expected.clone()) {
            let (missing, extra) = (excess(&expected, &actual), excess(&actual, &expected));
            return Err(format!(
                "{} rows, expected {}\nmissing {missing}\nextra {extra}",
                actual.len(),
                expected.len()
            ));
        }
        match actual.iter().zip(&expected).position(|(actual, expected)| actual != expected) {
            Some(at) if !self.query.order.is_empty() => {
                Err(format!("out of order: row {at} is {:?}, expected {:?}", actual[at], expected[at]))
            }
            _ => Ok(paths_taken(&ran)),
        }
    }
}

/// How many rows `rows` has beyond those of `others`, and the first few.
fn excess(rows: &[String], others: &[String]) -> String {
    let mut rows = rows.to_vec();
    for other in others {
        if let Some(at) = rows.iter().position(|row| row == other) {
            rows.remove(at);
        }
    }
    format!("{}: {:?}", rows.len(), &rows[..rows.len().min(5)])
}

#[test]
fn queries_agree_with_an_interpreter() {
    // Unoptimized, DataFusion's planner overflows a test's stack on the deepest queries.
    const STACK_BYTES: usize = 32 << 20;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(3).thread_stack_size(STACK_BYTES).enable_all().build().unwrap();
    let thread =
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || runtime.block_on(check_cases()));
    thread.unwrap().join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

async fn check_cases() {
    let (first, cases) = (knob("SKEWJOIN_SEED", 0), knob("SKEWJOIN_CASES", DEFAULT_CASES));
    let folder = tempfile::tempdir().unwrap();
    let tables = tables::write(folder.path());
    let mut seen = BTreeSet::new();
    let (mut failed, mut reports) = (Vec::new(), Vec::new());
    for seed in first..first + cases {
        let case = Case::random(seed, &tables);
        match case.check(&tables).await {
            Ok(paths) => seen.extend(paths),
            Err(error) => {
                let Case { query, settings, memory, .. } = &case;
                failed.push(seed);
                reports.push(format!("seed {seed}, memory {memory:?}\n{settings};\n{query};\n{error}"));
            }
        }
        seen.extend(case.forms);
    }
    reports.truncate(5);
    assert!(
        failed.is_empty(),
        "{} of {cases} cases failed: {failed:?}\n\n{}",
        failed.len(),
        reports.join("\n\n")
    );

    let mut wanted = forms::all();
    wanted.extend(PATHS.iter().chain([&PADDED_CONSTANT]).map(|name| name.to_string()));
    wanted.retain(|name| !seen.contains(name));
    assert!(
        cases < DEFAULT_CASES || wanted.is_empty(),
        "forms never drawn, and paths never taken: {wanted:?}"
    );
}
