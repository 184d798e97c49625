//! Sessions, and running queries in them.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::*;
use datafusion_skewjoin::prelude::*;
use datafusion_skewjoin::{JoinReport, Strategy, join_reports};

pub const SORT_MERGE: &str = "SET datafusion.optimizer.prefer_hash_join = false";
pub const NO_BROADCAST: &str = "SET skewjoin.broadcast_threshold = -1";

/// `facts` has 20,000 rows, nine in ten with key 7. `dims` has keys 0 to 1,999 once each, and
/// `tiny` keys 0 to 9.
pub const TABLES: &str = "
    CREATE TABLE facts AS SELECT i AS id, CASE WHEN i % 10 > 0 THEN 7 ELSE i / 10 END AS k, i % 100 AS v FROM range(20000) t(i);
    CREATE TABLE dims AS SELECT i AS k, 'dim ' || i AS name FROM range(2000) t(i);
    CREATE TABLE tiny AS SELECT i AS k, 'tiny ' || i AS name FROM range(10) t(i)";

pub async fn session(script: &str) -> SessionContext {
    session_on(RuntimeEnvBuilder::new(), script).await
}

pub fn limited(pool: impl MemoryPool) -> RuntimeEnvBuilder {
    RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool))
}

/// Four partitions, batches of 512 rows, and whatever `script` sets up.
pub async fn session_on(runtime: RuntimeEnvBuilder, script: &str) -> SessionContext {
    let config =
        SessionConfig::new().with_target_partitions(4).with_batch_size(512).with_information_schema(true);
    let ctx = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap()).with_skew_join();
    execute(&ctx, script).await;
    ctx
}

pub const STRATEGIES: [Strategy; 4] =
    [Strategy::Broadcast, Strategy::Partitioned, Strategy::ShuffledHash, Strategy::SortMerge];

/// A session in which a join of a few thousand rows a side runs with `strategy`.
pub async fn session_for(strategy: Strategy) -> SessionContext {
    match strategy {
        Strategy::Partitioned => session_on(limited(GreedyMemoryPool::new(100 << 10)), "").await,
        Strategy::ShuffledHash => session(NO_BROADCAST).await,
        Strategy::SortMerge => session(&format!("{NO_BROADCAST}; {SORT_MERGE}")).await,
        _ => session("").await,
    }
}

pub async fn execute(ctx: &SessionContext, script: &str) {
    for statement in script.split(';').filter(|statement| !statement.trim().is_empty()) {
        try_run(ctx, statement).await.unwrap_or_else(|error| panic!("{statement}: {error}"));
    }
}

/// An executed query.
pub struct Ran {
    pub batches: Vec<RecordBatch>,
    pub plan: Arc<dyn ExecutionPlan>,
}

impl Ran {
    /// The rows in the order that they came.
    pub fn ordered(&self) -> Vec<String> {
        render(&self.batches)
    }

    pub fn rows(&self) -> Vec<String> {
        sorted(self.ordered())
    }

    #[track_caller]
    pub fn join(&self) -> JoinReport {
        let joins = join_reports(&self.plan);
        assert_eq!(joins.len(), 1, "{}", self.text());
        joins[0].clone()
    }

    pub fn text(&self) -> String {
        displayable(self.plan.as_ref()).indent(false).to_string()
    }
}

pub async fn run_frame(frame: DataFrame) -> Result<Ran> {
    let context = Arc::new(frame.task_ctx());
    let plan = frame.create_physical_plan().await?;
    Ok(Ran { batches: collect(Arc::clone(&plan), context).await?, plan })
}

pub async fn try_run(ctx: &SessionContext, sql: &str) -> Result<Ran> {
    run_frame(ctx.sql_with_hints(sql).await?).await
}

pub async fn run(ctx: &SessionContext, sql: &str) -> Ran {
    try_run(ctx, sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

/// Runs a query, and checks its rows against those of stock DataFusion with unlimited memory.
pub async fn run_checked(ctx: &SessionContext, sql: &str) -> Ran {
    let ran = run(ctx, sql).await;
    assert_eq!(
        ran.rows(),
        run_frame(stock(ctx).sql(sql).await.unwrap()).await.unwrap().rows(),
        "{}",
        ran.text()
    );
    ran
}

/// A session without the extension over the same tables.
pub fn stock(ctx: &SessionContext) -> SessionContext {
    let stock = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(4));
    stock.register_catalog_list(Arc::clone(ctx.state().catalog_list()));
    stock
}

pub async fn error(ctx: &SessionContext, sql: &str) -> String {
    match try_run(ctx, sql).await {
        Ok(ran) => panic!("{sql} succeeded:\n{}", ran.text()),
        Err(error) => error.strip_backtrace(),
    }
}

pub async fn plan(ctx: &SessionContext, sql: &str) -> Arc<dyn ExecutionPlan> {
    ctx.sql_with_hints(sql).await.unwrap().create_physical_plan().await.unwrap()
}

/// Each row as its values, separated by spaces.
pub fn render(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let rows = batches.iter().flat_map(|batch| {
        let columns: Vec<_> =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        (0..batch.num_rows()).map(move |row| {
            columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join(" ")
        })
    });
    rows.collect()
}

pub fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// Waits until no task, reservation or spill file is left. Aborted tasks end a moment after their
/// query does.
pub async fn assert_all_released(runtime: &RuntimeEnv) {
    let left = || {
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        let folders =
            runtime.disk_manager.temp_dir_paths().into_iter().filter_map(|folder| folder.read_dir().ok());
        (tasks, runtime.memory_pool.reserved(), folders.flatten().count())
    };
    for _ in 0..3000 {
        if left() == (0, 0, 0) {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("tasks, bytes and files left: {:?}", left());
}

/// A number from the environment, for the long runs.
pub fn knob(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}
