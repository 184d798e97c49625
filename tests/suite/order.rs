//! A join keeps the order of its probe side where that saves a sort.

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::*;
use datafusion_skewjoin::Strategy;

use crate::join_pool::JoinPool;
use crate::support::*;

/// `events` is a file that is declared sorted by `at`. A third of its keys are missing from
/// `users`, and the others are there twice.
async fn sorted_events(runtime: RuntimeEnvBuilder, folder: &tempfile::TempDir) -> SessionContext {
    let file = folder.path().join("events.parquet").display().to_string();
    session(&format!(
        "COPY (SELECT i AS at, i * 7 % 9000 AS k FROM range(20000) t(i) ORDER BY 1) TO '{file}'"
    ))
    .await;
    let script = format!(
        "CREATE EXTERNAL TABLE events (at BIGINT, k BIGINT) STORED AS PARQUET WITH ORDER (at) LOCATION '{file}';
        CREATE TABLE users AS SELECT i % 6000 AS k, i AS v FROM range(12000) t(i)"
    );
    session_on(runtime, &script).await
}

const QUERIES: [&str; 4] = [
    "SELECT at FROM users JOIN events ON users.k = events.k ORDER BY at",
    "SELECT at FROM users RIGHT JOIN events ON users.k = events.k ORDER BY at",
    "SELECT at FROM users RIGHT JOIN events ON users.k = events.k AND v + at > 9000 ORDER BY at",
    "SELECT at FROM events WHERE NOT EXISTS (SELECT 1 FROM users WHERE users.k = events.k) ORDER BY at",
];

async fn assert_ordered_without_a_sort(ctx: &SessionContext, strategy: Strategy) {
    for sql in QUERIES {
        let ran = run(ctx, sql).await;
        assert_eq!(ran.ordered(), run_frame(stock(ctx).sql(sql).await.unwrap()).await.unwrap().ordered());
        assert!(ran.text().contains("keeps_order=") && !ran.text().contains("SortExec"), "{}", ran.text());
        assert_eq!(ran.join().strategy, Some(strategy), "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sorted_probe_side_needs_no_sort() {
    let folder = tempfile::tempdir().unwrap();
    let ctx = sorted_events(RuntimeEnvBuilder::new(), &folder).await;
    assert_ordered_without_a_sort(&ctx, Strategy::Broadcast).await;
    let unordered = run(&ctx, "SELECT at FROM users JOIN events ON users.k = events.k").await;
    assert!(!unordered.text().contains("keeps_order="), "{}", unordered.text());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_order_holds_when_the_join_spills() {
    let folder = tempfile::tempdir().unwrap();
    let ctx = sorted_events(limited(JoinPool::new(100 << 10, true)), &folder).await;
    assert_ordered_without_a_sort(&ctx, Strategy::Partitioned).await;
}

#[tokio::test]
async fn a_constant_on_a_padded_side_is_still_sorted_and_grouped() {
    let ctx = session(TABLES).await;
    let padded = "FROM (SELECT k FROM dims WHERE k < 14) d LEFT JOIN (SELECT k, 1 AS one FROM tiny WHERE k % 2 = 1) t ON d.k = t.k";
    for hint in ["", "/*+ MERGE(d) */", "/*+ SHUFFLE_HASH(d) */"] {
        let sorted = run(&ctx, &format!("SELECT {hint} d.k {padded} ORDER BY one, d.k LIMIT 7")).await;
        assert_eq!(sorted.ordered(), ["1", "3", "5", "7", "9", "0", "2"]);
        let grouped = run(&ctx, &format!("SELECT {hint} one, count(*) {padded} GROUP BY one")).await;
        assert_eq!(grouped.rows(), ["1 5", "NULL 9"]);
    }
}

#[tokio::test]
async fn keys_that_a_rollup_blanks_are_no_longer_equal() {
    let ctx = session(TABLES).await;
    let sql = "SELECT d.k, t.k FROM dims d JOIN tiny t ON d.k = t.k WHERE t.k < 2 GROUP BY CUBE (d.k, t.k) ORDER BY 1, 2";
    assert_eq!(
        run(&ctx, sql).await.ordered(),
        ["0 0", "0 NULL", "1 1", "1 NULL", "NULL 0", "NULL 1", "NULL NULL"]
    );
}
