//! Which strategy is planned, and which runs.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use datafusion::common::stats::Precision;
use datafusion::physical_plan::metrics::MetricValue;
use datafusion::prelude::*;
use datafusion_skewjoin::{Side, Strategy, join_reports};

use crate::source::Source;
use crate::support::*;

const JOIN: &str = "SELECT count(*), sum(l.id), sum(r.id) FROM l JOIN r ON l.k = r.k";

/// A left side of 3.2 MB and a right side of 16 KB, without statistics.
async fn large_and_small(script: &str) -> (SessionContext, Source, Source) {
    let ctx = session(script).await;
    let (large, small) = (Source::keyed(200_000, 4, |i| i % 3000), Source::keyed(1000, 2, |i| i));
    large.register(&ctx, "l");
    small.register(&ctx, "r");
    (ctx, large, small)
}

#[tokio::test]
async fn statistics_choose_a_broadcast_for_hash_and_sort_merge_plans() {
    for planned in ["", SORT_MERGE] {
        let ctx = session(&format!("{TABLES}; {planned}")).await;
        let ran =
            run_checked(&ctx, "SELECT sum(v), max(name) FROM facts JOIN tiny ON facts.k = tiny.k").await;
        let join = ran.join();
        assert_eq!(
            (join.operator.as_str(), join.strategy),
            ("BroadcastHashJoinExec", Some(Strategy::Broadcast))
        );
        assert_eq!(join.inputs[join.build.unwrap()].size.unwrap().rows, 10);
        assert!(
            !ran.text().contains("SortExec") && !ran.text().contains("partitioning=Hash"),
            "{}",
            ran.text()
        );
    }
}

#[tokio::test]
async fn a_side_is_sized_by_the_columns_that_it_carries() {
    let wide = "CREATE TABLE wide AS SELECT i AS k, i AS a, i AS b, i AS c FROM range(2000) t(i)";
    let ctx = session(&format!("{TABLES}; {wide}; SET skewjoin.broadcast_threshold = 20KB")).await;
    let narrow = run(&ctx, "SELECT sum(v) FROM facts JOIN wide ON facts.k = wide.k").await.join();
    assert_eq!(narrow.inputs[narrow.planned_build.unwrap()].estimate.unwrap().bytes, 16_000);
    let all = run(&ctx, "SELECT sum(v + a + b + c) FROM facts JOIN wide ON facts.k = wide.k").await.join();
    assert_eq!((all.operator.as_str(), all.strategy), ("AdaptiveJoinExec", Some(Strategy::Broadcast)));
}

#[tokio::test]
async fn a_sort_merge_join_switches_to_broadcast_without_statistics() {
    let (ctx, ..) = large_and_small(&format!("{SORT_MERGE}; SET skewjoin.broadcast_threshold = 1KB")).await;
    let join = run_checked(&ctx, JOIN).await.join();
    assert_eq!(
        (join.planned, join.strategy, join.build),
        (Strategy::SortMerge, Some(Strategy::Broadcast), Some(Side::Right))
    );
    assert_eq!(join.inputs.left.estimate, None);
}

#[tokio::test]
async fn a_join_stays_as_planned_past_the_users_threshold_or_with_broadcast_off() {
    for (planned, strategy) in [(SORT_MERGE, Strategy::SortMerge), ("", Strategy::ShuffledHash)] {
        for (setting, reason) in [
            ("SET skewjoin.adaptive_broadcast_threshold = 4KB", "no side is within"),
            (NO_BROADCAST, "broadcast is off"),
        ] {
            let (ctx, ..) = large_and_small(&format!("{planned}; {setting}")).await;
            let join = run_checked(&ctx, JOIN).await.join();
            assert_eq!((join.planned, join.strategy), (strategy, Some(strategy)));
            assert_contains(&join.reason, reason);
        }
    }
}

#[tokio::test]
async fn the_build_side_is_swapped_against_a_wrong_estimate() {
    for claim in [Precision::Inexact(10), Precision::Exact(10)] {
        let (ctx, large, small) = large_and_small("SET skewjoin.broadcast_threshold = 64KB").await;
        large.claiming(claim).register(&ctx, "l");
        small.claiming(Precision::Inexact(50_000_000)).register(&ctx, "r");
        let join = run_checked(&ctx, JOIN).await.join();
        assert_eq!((join.planned_build, join.build), (Some(Side::Left), Some(Side::Right)));
        assert_contains(&join.reason, "larger than expected");
    }
}

#[tokio::test]
async fn an_empty_side_ends_the_join_before_the_other_is_read() {
    let (ctx, large, _) = large_and_small("").await;
    Source::keyed(0, 1, |i| i).register(&ctx, "r");
    assert_eq!(run(&ctx, "SELECT count(*) FROM r JOIN l ON l.k = r.k").await.rows(), ["0"]);
    assert_eq!(large.batches_read.load(Ordering::Relaxed), 0);
}

#[tokio::test]
async fn output_batches_stay_within_the_batch_size() {
    let ctx = session("").await;
    Source::keyed(3000, 1, |_| 1).register(&ctx, "l");
    Source::keyed(40, 1, |_| 1).register(&ctx, "r");
    let ran = run(&ctx, "SELECT /*+ BROADCAST(l) */ l.id, r.id FROM l JOIN r ON l.k = r.k").await;
    assert_eq!(ran.join().output_rows, Some(120_000));
    assert!(ran.batches.iter().all(|batch| batch.num_rows() <= 512));
}

#[tokio::test]
async fn projection_and_fetch_are_embedded() {
    let ctx = session(TABLES).await;
    let ran = run(&ctx, "SELECT v, name FROM facts JOIN dims ON facts.k = dims.k LIMIT 3").await;
    assert_eq!(ran.rows().len(), 3);
    let text = ran.text();
    let line = text.lines().find(|line| line.contains("JoinExec")).unwrap();
    assert!(line.contains("projection=[") && line.contains("fetch=3"), "{text}");
}

#[tokio::test]
async fn a_finished_build_prunes_the_probe_scan() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("sorted.parquet").display().to_string();
    let ctx = session(&format!(
        "{TABLES};
        COPY (SELECT i AS k, i AS v FROM range(50000) t(i) ORDER BY k) TO '{file}' OPTIONS ('format.max_row_group_size' '1000');
        CREATE EXTERNAL TABLE sorted STORED AS PARQUET LOCATION '{file}'"
    ))
    .await;
    for pushdown in [false, true] {
        execute(&ctx, &format!("SET datafusion.execution.parquet.pushdown_filters = {pushdown}")).await;
        // The second filter passes through the first join on its way to the scan.
        let ran = run_checked(
            &ctx,
            "SELECT sum(v) FROM sorted JOIN dims ON v = dims.k JOIN tiny ON sorted.k = tiny.k",
        )
        .await;
        let mut scanned = 0;
        let mut nodes = vec![ran.plan];
        while let Some(node) = nodes.pop() {
            let metrics = node.metrics().unwrap_or_default();
            if metrics.iter().any(|metric| matches!(metric.value(), MetricValue::PruningMetrics { .. })) {
                scanned += metrics.output_rows().unwrap();
            }
            nodes.extend(node.children().into_iter().cloned());
        }
        assert_eq!(scanned, if pushdown { 10 } else { 1000 });
    }
}

#[tokio::test]
async fn a_scan_gets_only_the_bounds_that_could_prune_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("facts.parquet").display().to_string();
    let ctx = session(&format!(
        "COPY (SELECT CAST(i % 100 - 50 AS INT) AS k FROM range(50000) t(i)) TO '{file}';
        CREATE EXTERNAL TABLE scanned STORED AS PARQUET LOCATION '{file}'"
    ))
    .await;
    for (keys, bounds) in [
        ("-50, 50", "[ in_join_table"),
        ("-49, 300", "[ k@0 >= -49 AND in_join_table"),
        ("-200, -1", "[ k@0 <= -2 AND in_join_table"),
    ] {
        let wanted = format!("(SELECT CAST(i AS INT) AS i FROM range({keys}) r(i))");
        let sql = format!("SELECT /*+ BROADCAST(t) */ sum(k) FROM scanned JOIN {wanted} t ON k = i");
        run_checked(&ctx, &sql).await;
        assert_contains(&run(&ctx, &format!("EXPLAIN ANALYZE {sql}")).await.ordered().concat(), bounds);
    }
}

#[tokio::test]
async fn a_finished_build_drops_rows_beneath_an_aggregate_and_before_other_joins() {
    let ctx = session(TABLES).await;
    Source::keyed(30_000, 2, |i| i % 1000).claiming(Precision::Exact(30_000)).register(&ctx, "l");
    let grouped =
        "SELECT sum(n) FROM tiny JOIN (SELECT k, count(*) AS n FROM l GROUP BY k) g ON g.k = tiny.k";
    let star = "SELECT count(*) FROM l JOIN dims ON l.id % 7 = dims.k JOIN tiny ON l.k = tiny.k";
    for sql in [grouped, star] {
        let text = run(&ctx, &format!("EXPLAIN ANALYZE {sql}")).await.ordered().concat();
        assert_contains(
            text.split_once("KeyFilterExec").unwrap().1.lines().next().unwrap(),
            "output_rows=300,",
        );
        run_checked(&ctx, sql).await;
    }
}

#[tokio::test]
async fn explain_shows_the_plan_and_analyze_the_outcome() {
    let ctx = session(TABLES).await;
    let query = "SELECT count(*) FROM tiny JOIN facts ON facts.k = tiny.k";
    let explain = async |prefix: &str| run(&ctx, &format!("{prefix} {query}")).await.ordered().join("\n");
    let planned = explain("EXPLAIN").await;
    assert_contains(&planned, "planned=broadcast(left), left_estimate=10 rows/80.0 B");
    assert!(!planned.contains("strategy="));
    let analyzed = explain("EXPLAIN ANALYZE").await;
    for part in [
        "strategy=broadcast, build=left",
        "right_seen=20000 rows",
        "reason=\"the left side ended",
        "output_rows=18.01 K",
    ] {
        assert_contains(&analyzed, part);
    }
    let tree = explain("EXPLAIN FORMAT tree").await;
    assert!(tree.contains("BroadcastHashJoinExec") && tree.contains("broadcast(left)"), "{tree}");
}

#[tokio::test]
async fn a_dictionary_column_may_have_more_values_than_its_keys_can_number() {
    let ctx = session("SET datafusion.execution.batch_size = 1").await;
    let chunks = (0..3).map(|chunk| format!("SELECT i AS k, arrow_cast('v' || i, 'Dictionary(Int8, Utf8)') AS d FROM range({0}00, {0}99) t(i)", chunk + 1));
    execute(&ctx, &format!("CREATE VIEW many AS {}", chunks.collect::<Vec<_>>().join(" UNION ALL "))).await;
    let ran = run(
        &ctx,
        "SELECT /*+ BROADCAST(many) */ d FROM many JOIN (VALUES (105), (350)) p(k) ON many.k = p.k",
    )
    .await;
    assert_eq!(
        (ran.rows(), ran.join().strategy),
        (vec!["v105".to_owned(), "v350".to_owned()], Some(Strategy::Broadcast))
    );
}

#[tokio::test]
async fn a_build_column_may_hold_over_2_gib_of_strings() {
    // Every batch shares one 64 MiB buffer, so the test itself needs little memory.
    let text: ArrayRef = Arc::new(StringArray::from_iter_values(
        (0..64).map(|i| format!("{i:02}") + &"x".repeat((1 << 20) - 2)),
    ));
    let batch = |i: i64| {
        RecordBatch::try_from_iter([
            ("k", Arc::new(Int64Array::from_iter_values(i * 64..i * 64 + 64)) as _),
            ("text", Arc::clone(&text)),
        ])
    };
    let batches: Vec<RecordBatch> = (0..40).map(|i| batch(i).unwrap()).collect();
    let ctx = session("").await;
    ctx.register_table("long", ctx.read_batches(batches).unwrap().into_view()).unwrap();
    let sql = "SELECT /*+ BROADCAST(long) */ long.k, left(text, 2), length(text) FROM long JOIN (VALUES (1), (2559)) p(k) ON long.k = p.k";
    let ran = run(&ctx, sql).await;
    assert_eq!(ran.rows(), ["1 01 1048576", "2559 63 1048576"]);
    let join = &join_reports(&ran.plan)[0];
    assert!(join.inputs[join.build.unwrap()].size.unwrap().bytes > 2 << 30);
}

#[tokio::test(flavor = "multi_thread")]
async fn tables_of_many_partitions_and_morsels_give_stocks_rows() {
    let ctx = session("SET datafusion.execution.batch_size = 8192").await;
    let keys = [
        "i",
        "i * 7919 * 7919",
        "i % 50000",
        "i % 50000 * 7919 * 7919",
        "'some long key number ' || (i % 90000)",
        "nullif(i % 9, 3) * i",
    ];
    for key in keys {
        let table = |rows: &str| format!("(SELECT i, {key} AS k FROM range({rows}) t(i))");
        let sql = format!(
            "SELECT /*+ BROADCAST(b) */ count(*), sum(b.i), sum(p.i) FROM {} b FULL JOIN {} p ON b.k = p.k",
            table("140000"),
            table("130000, 133000")
        );
        assert_eq!(run_checked(&ctx, &sql).await.join().strategy, Some(Strategy::Broadcast));
    }
}

#[tokio::test]
async fn a_key_that_fills_the_probe_batches_joins_like_any_other() {
    let ctx = session("CREATE TABLE l AS SELECT id, id * 999999937 AS k FROM range(40000) t(id)").await;
    // One hot key that the table holds, and one that it lacks.
    for hot in [999_999_937, 7] {
        let key = format!("CASE WHEN id % 10 = 0 THEN id * 999999937 ELSE {hot} END");
        execute(&ctx, &format!("CREATE OR REPLACE TABLE r AS SELECT id, {key} AS k FROM range(60000) t(id)"))
            .await;
        let sql = "SELECT /*+ BROADCAST(l) */ count(*), sum(l.id), sum(r.id) FROM l FULL JOIN r ON l.k = r.k";
        assert_eq!(run_checked(&ctx, sql).await.join().build, Some(Side::Left));
    }
}

#[tokio::test]
async fn the_two_zeros_of_a_float_key_are_merged_as_one() {
    let table = "CREATE TABLE t AS SELECT i AS id, (CASE WHEN i % 2 = 0 THEN '-0.0' ELSE '0.0' END)::DOUBLE AS x, \
                 i % 3 AS y FROM range(1200) t(i)";
    let join = "count(*) FROM t a JOIN t b ON a.x = b.x AND a.y = b.y WHERE a.id % 2 = 0";
    for (setting, hint) in
        [("adaptive = true", ""), ("adaptive = true", "/*+ MERGE(a) */"), ("adaptive = false", "")]
    {
        let ctx = session(&format!("{SORT_MERGE}; {NO_BROADCAST}; SET skewjoin.{setting}; {table}")).await;
        let ran = run(&ctx, &format!("SELECT {hint} {join}")).await;
        assert_eq!(ran.ordered(), ["240000"]);
        assert_eq!(ran.join().strategy, Some(Strategy::SortMerge));
    }
}

#[tokio::test]
async fn probes_that_mostly_miss_still_find_every_match() {
    let ctx = session("").await;
    // A dense table, a hashed one with an exact screen, and one with a hashed screen.
    for spread in [3, 999, 999_999_937] {
        Source::keyed(500, 1, |i| i * spread).register(&ctx, "l");
        Source::keyed(60_000, 2, |i| if i % 50 == 0 { i / 100 * spread } else { i * 3 + 1 })
            .register(&ctx, "r");
        assert_eq!(run_checked(&ctx, JOIN).await.join().build, Some(Side::Left));
    }
}

#[tokio::test]
async fn each_dimension_of_a_star_prunes_partition_folders() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let ctx = session(&format!(
        "COPY (SELECT '' || (i % 5) AS a, '' || (i / 5 % 4) AS b, i AS v FROM range(2000) t(i)) TO '{path}/' STORED AS PARQUET PARTITIONED BY (a, b);
        CREATE EXTERNAL TABLE facts STORED AS PARQUET LOCATION '{path}/';
        CREATE TABLE x (a INT) AS VALUES (1), (2);
        CREATE TABLE y (b INT) AS VALUES (3)"
    ))
    .await;
    let sql = "SELECT sum(v) FROM facts JOIN x ON facts.a = x.a JOIN y ON facts.b = y.b";
    run_checked(&ctx, sql).await;
    let analyzed = run(&ctx, &format!("EXPLAIN ANALYZE {sql}")).await.ordered().concat();
    assert_contains(&analyzed, "files_ranges_pruned_statistics=20 total → 2 matched");
}
