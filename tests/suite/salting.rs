//! Hot keys in shuffle joins.

use datafusion::common::ScalarValue;
use datafusion::prelude::*;
use datafusion_skewjoin::prelude::*;
use datafusion_skewjoin::{JoinReport, Strategy};

use crate::source::Source;
use crate::support::*;

fn totals(kind: &str, condition: &str) -> String {
    format!("SELECT count(*), sum(l.id), sum(r.id) FROM l {kind} JOIN r ON l.k = r.k {condition}")
}

async fn shuffling(partitions: usize, script: &str) -> SessionContext {
    session(&format!("{NO_BROADCAST}; SET skewjoin.fold = false; SET datafusion.execution.target_partitions = {partitions}; {script}"))
        .await
}

fn salted_keys(join: &JoinReport) -> usize {
    join.salting.as_ref().unwrap().salted_keys
}

#[tokio::test]
async fn a_hot_key_is_spread_evenly_wherever_it_lies_in_the_input() {
    let scattered: fn(i64) -> i64 = |i| if i % 10 > 0 { 7 } else { i / 10 };
    let last: fn(i64) -> i64 = |i| if i >= 70_000 { 7 } else { 8 + i % 9000 };
    for (key, partitions, planned, kind) in
        [(scattered, 16, "", "INNER"), (last, 64, SORT_MERGE, "FULL"), (last, 16, "", "RIGHT")]
    {
        let ctx = shuffling(partitions, planned).await;
        Source::keyed(100_000, 1, key).register(&ctx, "l");
        Source::keyed(10_000, 2, |i| i).register(&ctx, "r");
        let join = run_checked(&ctx, &totals(kind, "")).await.join();
        assert_eq!(
            join.strategy,
            Some(if planned.is_empty() { Strategy::ShuffledHash } else { Strategy::SortMerge })
        );
        let salting = join.salting.clone().unwrap();
        assert_eq!((salting.salted_keys, salting.hottest[0].key.as_str()), (1, "7"));
        assert_eq!(salting.copied_rows, partitions - 1, "only the hot key's row is copied");
        assert!(join.balance().unwrap() < 1.25, "{join:?}");

        execute(&ctx, "SET skewjoin.skew_split = false").await;
        let plain = run(&ctx, &totals(kind, "")).await.join();
        assert!(salted_keys(&plain) == 0 && plain.balance().unwrap() > 4.0);
    }
}

#[tokio::test]
async fn a_key_that_explodes_in_output_gets_a_grid() {
    let ctx = shuffling(16, "").await;
    Source::keyed(80_000, 2, |i| if i % 200 == 0 { -1 } else { i }).register(&ctx, "l");
    Source::keyed(80_000, 2, |i| if i % 200 == 1 { -1 } else { i + 70_000 }).register(&ctx, "r");
    let join = run_checked(&ctx, &totals("INNER", "")).await.join();
    assert_eq!((salted_keys(&join), join.salting.as_ref().unwrap().copied_rows), (1, 2 * 3 * 400));
    assert!(join.output_balance().unwrap() < 1.25, "{join:?}");
}

#[tokio::test]
async fn null_keys_are_spread_and_never_copied() {
    let ctx = shuffling(16, "").await;
    Source::keyed(20_000, 2, |i| i).register(&ctx, "l");
    Source::keyed(5000, 2, |i| i).register(&ctx, "r");
    let join = run_checked(&ctx, "SELECT count(*), sum(r.id) FROM (SELECT CASE WHEN k % 5 = 0 THEN k END k FROM l) l LEFT JOIN r ON l.k = r.k").await.join();
    let salting = join.salting.clone().unwrap();
    assert!(salting.spreads_nulls && salting.copied_rows == 0 && join.balance().unwrap() < 1.25, "{join:?}");
}

#[tokio::test]
async fn what_is_not_split_says_why() {
    let ctx = shuffling(8, "").await;
    Source::keyed(20_000, 2, |i| i).register(&ctx, "l");
    Source::keyed(2000, 2, |i| i).register(&ctx, "r");
    let unsplit = |join: JoinReport| join.salting.unwrap().unsplit.unwrap();
    assert_eq!(unsplit(run(&ctx, &totals("INNER", "")).await.join()), "no key is hot");
    Source::keyed(20_000, 2, |i| i.min(5)).register(&ctx, "l");
    assert_contains(
        &unsplit(run_checked(&ctx, &totals("FULL", "AND l.id > r.id")).await.join()),
        "residual filter",
    );
    let semi = run_checked(&ctx, "SELECT count(*) FROM r WHERE k IN (SELECT k FROM l)").await.join();
    assert_contains(&unsplit(semi), "the side that it outputs");
}

#[tokio::test]
async fn known_hot_keys_are_salted_at_plan_time() {
    let sql = "SELECT count(*), sum(v), max(name) FROM facts f JOIN dims ON f.k = dims.k";
    for sampled in [false, true] {
        for (planned, strategy) in [("", Strategy::ShuffledHash), (SORT_MERGE, Strategy::SortMerge)] {
            let ctx = session(&format!("{TABLES}; {planned}")).await;
            match sampled {
                true => {
                    assert_eq!(ctx.sample_hot_keys("facts", &["k"]).await.unwrap().heaviest(1)[0].key, "7")
                }
                false => {
                    ctx.declare_hot_keys("facts", &["k"], vec![vec![ScalarValue::from(7)]]).await.unwrap()
                }
            }
            assert_eq!(run(&ctx, sql).await.join().strategy, Some(Strategy::Broadcast));
            execute(&ctx, NO_BROADCAST).await;
            let ran = run_checked(&ctx, sql).await;
            for node in ["ShuffleJoinExec", "SaltExec: keys=1, max_fan_out=4", "ReplicateExec: keys=1"] {
                assert_contains(&ran.text(), node);
            }
            assert_eq!((ran.join().strategy, salted_keys(&ran.join())), (Some(strategy), 1));
            assert!(ran.join().balance().unwrap() < 1.25);
        }
    }
}

#[tokio::test]
async fn a_bad_declaration_is_refused() {
    let ctx = session(TABLES).await;
    let declare = |columns: &'static [&str], key: Vec<ScalarValue>| async {
        ctx.declare_hot_keys("facts", columns, vec![key]).await.unwrap_err().to_string()
    };
    assert_contains(&declare(&["nope"], vec![1.into()]).await, "nope");
    assert_contains(&declare(&["k"], vec![1.into(), 2.into()]).await, "one value for each");
    assert_contains(&declare(&["k"], vec!["seven".into()]).await, "seven");
}

#[tokio::test]
async fn explain_analyze_shows_the_salt() {
    let ctx = shuffling(4, TABLES).await;
    let text = run(&ctx, "EXPLAIN ANALYZE SELECT count(*) FROM facts JOIN dims ON facts.k = dims.k")
        .await
        .ordered()
        .join("\n");
    assert_contains(&text, "salted_keys=1, hot_keys=[7 (90.0%)], copied_rows=3, balance=1.0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_key_in_sorted_files_is_found_without_holding_them() {
    let (ctx, folder) = (shuffling(4, TABLES).await, tempfile::tempdir().unwrap());
    let file = folder.path().join("l.parquet").display().to_string();
    let rows =
        "SELECT least(i / 200, 1999) AS k, i * 7919 % 1000003 AS id FROM range(600000) t(i) ORDER BY i";
    let script = format!(
        "SET datafusion.execution.batch_size = 8192; COPY ({rows}) TO '{file}' OPTIONS ('format.max_row_group_size' '10000');
         CREATE EXTERNAL TABLE l STORED AS PARQUET LOCATION '{file}'"
    );
    execute(&ctx, &script).await;
    let ran = run_checked(&ctx, "SELECT count(*), sum(id) FROM l JOIN dims ON l.k = dims.k").await;
    assert!(ran.join().salting.unwrap().hottest[0].key == "1999" && ran.join().balance().unwrap() < 1.25);
    let mut join = &ran.plan;
    while join.name() != "AdaptiveJoinExec" {
        join = join.children()[0];
    }
    assert!(
        join.metrics().unwrap().sum_by_name("peak_mem_used").unwrap().as_usize() < 1 << 20,
        "{}",
        ran.text()
    );
}
