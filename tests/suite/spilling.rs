//! Joins larger than memory.

use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::*;
use datafusion_skewjoin::{Strategy, join_reports};

use crate::source::Source;
use crate::support::*;

const LIMIT: usize = 600 << 10;

const JOIN: &str = "SELECT count(*), sum(l.id), sum(r.id) FROM l JOIN r ON l.k = r.k";

async fn tables(runtime: RuntimeEnvBuilder, script: &str, probe_key: fn(i64) -> i64) -> SessionContext {
    let ctx = session_on(runtime, script).await;
    Source::keyed(40_000, 2, |i| i).register(&ctx, "l");
    Source::keyed(120_000, 4, probe_key).register(&ctx, "r");
    ctx
}

fn greedy() -> RuntimeEnvBuilder {
    limited(GreedyMemoryPool::new(LIMIT))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_costs_time_and_not_the_query() {
    for fair in [false, true] {
        for (script, strategy) in [
            ("", Strategy::Partitioned),
            (SORT_MERGE, Strategy::Partitioned),
            (NO_BROADCAST, Strategy::ShuffledHash),
        ] {
            let runtime = if fair { limited(FairSpillPool::new(LIMIT)) } else { greedy() };
            let ctx = tables(runtime, script, |i| i % 50_000).await;
            let ran = run_checked(&ctx, JOIN).await;
            assert_eq!(ran.join().strategy, Some(strategy));
            assert!(ran.join().spilled_bytes > 0);
            assert_all_released(&ctx.runtime_env()).await;
        }
    }
}

#[tokio::test]
async fn the_probe_rows_of_a_hot_key_are_never_written() {
    let ctx = tables(greedy(), "", |i| if i % 20 > 0 { 7 } else { i / 20 }).await;
    let join = run_checked(&ctx, "SELECT /*+ BROADCAST(l) */ sum(l.id + r.id) FROM l JOIN r ON l.k = r.k")
        .await
        .join();
    assert_eq!(join.strategy, Some(Strategy::Partitioned));
    assert_contains(&join.reason, "fell back despite hint BROADCAST(l)");
    assert!((1..40_000 * 2 + 12_000).contains(&join.spilled_rows), "{join:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn one_key_larger_than_memory_on_both_sides_is_joined_in_blocks() {
    let ctx = session_on(limited(GreedyMemoryPool::new(24 << 10)), "").await;
    Source::keyed(900, 2, |i| i / 890).register(&ctx, "l");
    Source::keyed(1000, 2, |i| i / 990 * 2).register(&ctx, "r");
    let condition = "l.k = r.k AND l.id + r.id = 1500";
    let outer = ["INNER", "LEFT", "RIGHT", "FULL"]
        .map(|kind| format!("SELECT count(*), sum(l.id), sum(r.id) FROM l {kind} JOIN r ON {condition}"));
    let tests = ["EXISTS", "NOT EXISTS", "id = 5 OR EXISTS"].iter().flat_map(|test| {
        [("l", "r"), ("r", "l")].map(|(outer, inner)| format!("SELECT count(*), sum(id) FROM {outer} WHERE {test} (SELECT 1 FROM {inner} WHERE l.k = r.k AND l.id > r.id + 600)"))
    });
    for sql in outer.into_iter().chain(tests) {
        let join = run_checked(&ctx, &sql).await.join();
        assert_eq!((join.strategy, join.on.len()), (Some(Strategy::Partitioned), 1), "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn several_joins_share_one_pool_with_an_aggregate() {
    let ctx = tables(greedy(), "", |i| i % 50_000).await;
    let sql = "SELECT a.id % 50, count(*) FROM l a JOIN l b ON a.id = b.k JOIN r ON b.id = r.k JOIN l c ON c.k = r.id GROUP BY 1";
    let ran = run_checked(&ctx, sql).await;
    assert!(join_reports(&ran.plan).iter().all(|join| join.strategy == Some(Strategy::Partitioned)));
}

#[tokio::test]
async fn strings_keep_no_more_memory_than_is_counted() {
    // Each surviving view points into a buffer a hundred times its size.
    let script = "CREATE TABLE notes AS SELECT i AS k, arrow_cast(repeat('x', 2000) || i, 'Utf8View') AS text FROM range(3000) t(i)";
    let ctx = session_on(greedy(), script).await;
    let sql = "SELECT /*+ BROADCAST(n) */ max(tail) FROM (SELECT k, substr(text, 1985) AS tail FROM notes) n JOIN range(9000) ON k = value";
    assert_eq!(run_checked(&ctx, sql).await.join().strategy, Some(Strategy::Broadcast));
}

#[tokio::test]
async fn without_a_disk_a_join_takes_all_that_the_pool_grants() {
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let ctx =
        tables(limited(GreedyMemoryPool::new(1700 << 10)).with_disk_manager_builder(no_disk), "", |i| i)
            .await;
    assert_eq!(run_checked(&ctx, JOIN).await.join().strategy, Some(Strategy::Broadcast));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_spill_names_the_cause_and_leaves_nothing() {
    let gone = tempfile::tempdir().unwrap();
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let causes = [
        (
            greedy().with_disk_manager_builder(no_disk),
            "datafusion.runtime.memory_limit (DiskManager is disabled)",
        ),
        (greedy().with_max_temp_directory_size(100 << 10), "datafusion.runtime.max_temp_directory_size"),
        (limited(GreedyMemoryPool::new(1000)), "lower datafusion.execution.batch_size"),
        (greedy().with_temp_file_path(gone.path()), "could not spill to datafusion.runtime.temp_directory"),
    ];
    for (runtime, cause) in causes {
        let ctx = tables(runtime, "", |i| i).await;
        if cause.contains("could not") {
            std::fs::remove_dir_all(gone.path()).unwrap();
        }
        assert_contains(&error(&ctx, JOIN).await, cause);
        assert_all_released(&ctx.runtime_env()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_limit_set_a_side_may_be_twice_the_machines_memory() {
    let ctx = session("SET skewjoin.machine_memory = '2MB'").await;
    for table in ["l", "r"] {
        Source::keyed(270_000, 2, |i| i).register(&ctx, table);
    }
    let join = run_checked(&ctx, JOIN).await.join();
    assert_eq!(join.strategy, Some(Strategy::Partitioned));
    assert!(join.inputs.left.size.unwrap().bytes > 4 << 20);
}

#[tokio::test]
async fn a_sort_is_not_charged_for_the_strings_of_the_table_beneath_it() {
    let notes = "CREATE TABLE notes AS SELECT i AS k, arrow_cast(repeat('x', 20) || i, 'Utf8View') AS text FROM range(200000) t(i)";
    let ctx = session_on(limited(GreedyMemoryPool::new(200 << 20)), notes).await;
    let sql = "EXPLAIN ANALYZE SELECT /*+ BROADCAST(notes) */ text FROM notes JOIN range(100000) ON k = value ORDER BY 1";
    let text = run(&ctx, sql).await.ordered().concat();
    assert_contains(text.lines().find(|line| line.contains("SortExec")).unwrap(), "spill_count=0,");
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_are_as_large_for_128_workers_as_for_2() {
    let rows_a_write = async |workers: usize| {
        let script = format!("SET datafusion.execution.target_partitions = {workers}");
        let ctx = session_on(limited(GreedyMemoryPool::new(4 << 20)), &script).await;
        for table in ["l", "r"] {
            Source::keyed(300_000, workers, |i| i).register(&ctx, table);
        }
        let mut node = run_checked(&ctx, JOIN).await.plan;
        while node.children().len() == 1 {
            node = node.children()[0].clone();
        }
        let metrics = node.metrics().unwrap();
        metrics.spilled_rows().unwrap() / metrics.spill_count().unwrap()
    };
    let (few, many) = (rows_a_write(2).await, rows_a_write(128).await);
    assert!(many * 3 > few, "{many} rows a write, against {few}");
}
