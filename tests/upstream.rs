//! Runs DataFusion's own sqllogictest files, from the datafusion-sqllogictest crate, with the
//! extension installed. By default only the queries with joins; with `SKEWJOIN_SLT=all`, every file;
//! with any other value, the files whose path contains it.
//!
//! It is a binary of its own because the files need a working directory of their own.

#[path = "common/join_pool.rs"]
mod join_pool;
#[path = "../src/bin/skewjoin/same_rows.rs"]
mod same_rows;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion_skewjoin::{SkewJoinExt, join_reports};
use datafusion_sqllogictest::{
    DFColumnType, DFOutput, DFSqlLogicTestError, TestContext, convert_batches, convert_schema_to_types,
    df_value_validator, is_spark_path, read_dir_recursive, setup_scratch_dir, value_normalizer,
};
use futures::FutureExt;
use sqllogictest::{AsyncDB, DBOutput, Record, Runner, parse_file, strict_column_validator};

use join_pool::JoinPool;

struct Mode {
    name: &'static str,
    settings: &'static [(&'static str, &'static str)],
    spills: bool,
}

const OFF: (&str, &str) = ("skewjoin.broadcast_threshold", "-1");

const MODES: [Mode; 5] = [
    Mode { name: "default", settings: &[], spills: false },
    Mode {
        name: "sort-merge",
        settings: &[("datafusion.optimizer.prefer_hash_join", "false")],
        spills: false,
    },
    Mode { name: "broadcast off", settings: &[OFF], spills: false },
    Mode { name: "salting and spilling", settings: &[OFF, ("skewjoin.skew_min_bytes", "0")], spills: true },
    Mode { name: "spilling", settings: &[], spills: true },
];

/// Parts of the queries for which the suite expects what stock DataFusion gives, and that is wrong.
const EXPECTS_A_WRONG_ANSWER: [&str; 5] = [
    // A comment there says so. `not_in::every_shape_gives_the_standard_answer` covers the shape.
    "WHERE id NOT IN (SELECT id FROM inner_table_no_null)\n   OR id NOT IN",
    // Rows that are not in the order of `ORDER BY 1,2`.
    "ON t1.t1_id < t2.t2_id\nWHERE t2.t2_int >= 3\nORDER BY 1,2",
    "AND t2.t2_name <> 'y'\nORDER BY 1,2",
    // An error, because `IN` stands in a select list or an `ORDER BY`.
    "NULL IN (SELECT * FROM empty), -- should be false",
    "order by t1_int in (SELECT t2_int FROM t2",
];

#[derive(Default, Debug)]
struct Counts {
    run: usize,
    /// Of those: right, but in another order or with other rows where the query leaves the choice.
    equivalent: usize,
    failed: usize,
    skipped_plans_and_settings: usize,
    skipped_failing_on_stock: usize,
    skipped_wrong_expectation: usize,
}

/// What the last query gave, and whether it had a join.
type Last = Arc<Mutex<Option<(Vec<RecordBatch>, bool)>>>;

struct Database {
    ctx: SessionContext,
    spark: bool,
    last: Last,
}

#[async_trait::async_trait]
impl AsyncDB for Database {
    type Error = DFSqlLogicTestError;
    type ColumnType = DFColumnType;

    async fn run(&mut self, sql: &str) -> Result<DFOutput, DFSqlLogicTestError> {
        let query = self.ctx.sql(sql).await?;
        let context = Arc::new(query.task_ctx());
        let plan = query.create_physical_plan().await?;
        let batches = collect(Arc::clone(&plan), context).await?;
        *self.last.lock().unwrap() = Some((batches.clone(), !join_reports(&plan).is_empty()));
        let (types, rows) = (
            convert_schema_to_types(plan.schema().fields()),
            convert_batches(&plan.schema(), batches, self.spark)?,
        );
        Ok(if types.is_empty() && rows.is_empty() {
            DBOutput::StatementComplete(0)
        } else {
            DBOutput::Rows { types, rows }
        })
    }

    async fn shutdown(&mut self) {}
}

fn crate_directory() -> PathBuf {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let output = cargo
        .args(["metadata", "--format-version", "1", "--filter-platform", "host-tuple"])
        .output()
        .unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let package = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == "datafusion-sqllogictest");
    Path::new(package.unwrap()["manifest_path"].as_str().unwrap()).parent().unwrap().to_owned()
}

/// A directory that looks like the crate's, where the files can write.
fn enter_scratch_copy(original: &Path) -> tempfile::TempDir {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("datafusion/sqllogictest");
    for file in
        ["data", "test_files"].iter().flat_map(|folder| read_dir_recursive(original.join(folder)).unwrap())
    {
        let copy = root.join(file.strip_prefix(original).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
    std::env::set_current_dir(root).unwrap();
    scratch
}

fn is_plan_or_settings(sql: &str) -> bool {
    let sql = sql.trim_start().to_lowercase();
    sql.starts_with("explain")
        || sql.starts_with("show all")
        || sql.starts_with("show datafusion")
        || sql.contains("df_settings")
}

fn set(ctx: &SessionContext, key: &str, value: &str) {
    ctx.state_ref().write().config_mut().options_mut().set(key, value).unwrap();
}

/// The same session with DataFusion's own joins.
fn as_stock(ctx: &SessionContext) -> SessionContext {
    let stock = SessionContext::new_with_state(ctx.state());
    set(&stock, "skewjoin.enabled", "false");
    stock
}

/// Whether `rows` differ from stock's, which are the expected ones, only as the query allows.
async fn is_equivalent(
    ctx: &SessionContext,
    sql: &str,
    rows: &[RecordBatch],
) -> datafusion::common::Result<bool> {
    let stock = as_stock(ctx);
    set(&stock, "datafusion.optimizer.prefer_hash_join", "true");
    same_rows::same_rows(&stock, sql, &stock.sql(sql).await?.collect().await?, rows).await
}

fn install(ctx: &SessionContext, mode: &Mode) {
    let ctx = ctx.clone().with_skew_join();
    if mode.spills {
        let runtime = RuntimeEnvBuilder::from_runtime_env(&ctx.runtime_env())
            .with_memory_pool(Arc::new(JoinPool::new(0, false)));
        let state = SessionStateBuilder::new_from_existing(ctx.state())
            .with_runtime_env(runtime.build_arc().unwrap())
            .build();
        let before = std::mem::replace(&mut *ctx.state_ref().write(), state);
        // Rebuilding a state can let a built-in displace the Spark function that replaced it.
        let functions = before.scalar_functions().iter().filter(|(name, function)| *name == function.name());
        functions.for_each(|(_, function)| ctx.register_udf(function.as_ref().clone()));
    }
}

/// The records of a file that later runs pass over, by number.
#[derive(Default)]
struct Known {
    failing_on_stock: HashSet<usize>,
    /// Queries that no mode can affect; only the short run leaves them out.
    without_joins: HashSet<usize>,
}

/// `mode` is `None` for stock DataFusion, whose run fills in `known`.
async fn run_file(path: &Path, mode: Option<&Mode>, known: &mut Known, counts: &mut Counts) {
    let relative = path.strip_prefix("test_files").unwrap();
    // Setting up panics where a file needs data that the crate lacks.
    let context =
        std::panic::AssertUnwindSafe(TestContext::try_new_for_test_file(relative)).catch_unwind().await;
    let context = context.ok().flatten().unwrap_or_else(|| TestContext::new(SessionContext::new()));
    let ctx = context.session_ctx();
    mode.inspect(|mode| install(ctx, mode));
    setup_scratch_dir(relative).unwrap();
    let last = Last::default();
    let mut runner = Runner::new(|| async {
        Ok(Database { ctx: ctx.clone(), spark: is_spark_path(relative), last: Arc::clone(&last) })
    });
    runner.with_validator(df_value_validator);
    runner.add_label("Datafusion");
    runner.with_column_validator(strict_column_validator);
    runner.with_normalizer(value_normalizer);
    for (number, record) in parse_file(path).unwrap().into_iter().enumerate() {
        let sql = match &record {
            Record::Halt { .. } => break,
            Record::Query { sql, .. } | Record::Statement { sql, .. } => sql.clone(),
            _ => {
                runner.run_async(record).await.unwrap();
                continue;
            }
        };
        if is_plan_or_settings(&sql) {
            counts.skipped_plans_and_settings += 1;
            continue;
        }
        if EXPECTS_A_WRONG_ANSWER.iter().any(|part| sql.contains(part)) {
            counts.skipped_wrong_expectation += 1;
            continue;
        }
        if known.without_joins.contains(&number) {
            continue;
        }
        // Again for each record, since the files set options too.
        mode.iter().flat_map(|mode| mode.settings).for_each(|(key, value)| set(ctx, key, value));
        let outcome = runner.run_async(record).await;
        let last = last.lock().unwrap().take();
        let is_select =
            ["select", "with", "("].iter().any(|start| sql.trim_start().to_lowercase().starts_with(start));
        let Some(mode) = mode else {
            known.failing_on_stock.extend(outcome.is_err().then_some(number));
            known.without_joins.extend(
                (is_select
                    && !sql.to_lowercase().contains(" into ")
                    && last.is_some_and(|(_, joins)| !joins))
                .then_some(number),
            );
            continue;
        };
        match (outcome, last) {
            _ if known.failing_on_stock.contains(&number) => counts.skipped_failing_on_stock += 1,
            (Ok(_), _) => counts.run += 1,
            (Err(_), Some((rows, _)))
                if is_select && is_equivalent(ctx, &sql, &rows).await.unwrap_or(false) =>
            {
                counts.run += 1;
                counts.equivalent += 1;
            }
            // The mode's own DataFusion settings can make a query fail.
            (Err(error), None)
                if is_select
                    && error.to_string().contains("SanityCheckPlan")
                    && async { as_stock(ctx).sql(&sql).await?.create_physical_plan().await }
                        .await
                        .is_err() =>
            {
                counts.skipped_failing_on_stock += 1;
            }
            (Err(error), _) => {
                counts.run += 1;
                counts.failed += 1;
                println!("FAILED ({}): {}", mode.name, error.display(false));
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn datafusions_own_suite_passes() {
    let _scratch = enter_scratch_copy(&crate_directory());
    let filter = std::env::var("SKEWJOIN_SLT").ok();
    let is_wanted = |path: &PathBuf| match filter.as_deref() {
        Some("all") => true,
        Some(part) => path.to_string_lossy().contains(part),
        None => std::fs::read_to_string(path)
            .unwrap()
            .to_lowercase()
            .split_whitespace()
            .any(|word| word == "join"),
    };
    let mut files = read_dir_recursive("test_files").unwrap();
    files.retain(|path| path.extension().is_some_and(|extension| extension == "slt") && is_wanted(path));
    files.sort();
    let mut counts: [Counts; MODES.len()] = Default::default();
    for file in &files {
        let mut known = Known::default();
        run_file(file, None, &mut known, &mut Counts::default()).await;
        known.without_joins.retain(|_| filter.is_none());
        for (mode, counts) in MODES.iter().zip(&mut counts) {
            run_file(file, Some(mode), &mut known, counts).await;
        }
    }
    for (mode, counts) in MODES.iter().zip(&counts) {
        println!("{} files, {}: {counts:?}", files.len(), mode.name);
    }
    assert!(counts.iter().all(|counts| counts.run > 0 && counts.failed == 0));
}
