//! Conditions whose partners are found without testing every pair.

use datafusion::prelude::*;
use datafusion_skewjoin::Strategy;

use crate::support::*;

/// Both tables have two keys, so a join on `k` meets two million pairs. `spans` are short but for a
/// few, and some have no end.
const HOT: &str = "
    CREATE TABLE points AS SELECT i AS id, i % 2 AS k, nullif(i * 37 % 5000, 11) AS at FROM range(2000) t(i);
    CREATE TABLE spans AS SELECT i AS id, i % 2 AS k, i * 13 % 5000 AS lo,
        CASE WHEN i % 700 = 1 THEN NULL WHEN i % 500 = 0 THEN 6000 ELSE i * 13 % 5000 + i % 4 END AS hi FROM range(2000) t(i)";

const CONDITIONS: [&str; 8] = [
    "p.at > s.lo + 4900",
    "p.at BETWEEN s.lo AND s.lo + 3",
    "p.at >= s.lo AND p.at < s.hi",
    "p.at >= s.lo AND (s.hi IS NULL OR p.at < s.hi)",
    "p.at <= coalesce(s.hi, 9999) AND p.at + 2 >= s.lo AND s.id % 3 > 0",
    "lpad('' || p.at, 4, '0') BETWEEN lpad('' || s.lo, 4, '0') AND lpad('' || s.hi, 4, '0')",
    "(p.at = s.lo OR p.id = s.id)",
    "p.at IN (s.lo, s.hi)",
];

async fn assert_searched(ctx: &SessionContext, sql: &str, strategy: Strategy) {
    let join = run_checked(ctx, sql).await.join();
    assert_eq!((join.strategy, join.searched), (Some(strategy), true), "{sql}");
    assert!(join.pairs_tested < 40_000, "{} pairs for {sql}", join.pairs_tested);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_form_is_searched_with_either_side_built() {
    let ctx = session(HOT).await;
    for (condition, build) in CONDITIONS.iter().zip(["p", "s"].into_iter().cycle()) {
        let other = if build == "p" { "s" } else { "p" };
        let select =
            |build| format!("SELECT /*+ BROADCAST({build}) */ count(*), sum(p.id), sum(s.id) FROM points p");
        let keyed = format!("{} FULL JOIN spans s ON p.k = s.k AND {condition}", select(build));
        assert_searched(&ctx, &keyed, Strategy::Broadcast).await;
        assert_searched(
            &ctx,
            &format!("{} JOIN spans s ON {condition}", select(other)),
            Strategy::NestedLoop,
        )
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_band_is_searched_under_every_strategy() {
    for strategy in STRATEGIES {
        let ctx = session_for(strategy).await;
        execute(&ctx, HOT).await;
        let sql = "SELECT count(*), sum(p.id), sum(s.id) FROM points p LEFT JOIN spans s \
                   ON p.k = s.k AND p.at BETWEEN s.lo AND s.lo + 3";
        assert_searched(&ctx, sql, strategy).await;
    }
}

#[tokio::test]
async fn exists_under_one_inequality_tests_no_pair() {
    let ctx = session(HOT).await;
    for (test, bound) in
        [("EXISTS", "s.lo > p.at + 4000"), ("NOT EXISTS", "s.hi <= p.at"), ("EXISTS", "s.k * 37 <> p.at")]
    {
        let sql = format!(
            "SELECT count(*), sum(id) FROM points p WHERE {test} (SELECT 1 FROM spans s WHERE s.k = p.k AND {bound})"
        );
        let join = run_checked(&ctx, &sql).await.join();
        assert_eq!((join.searched, join.pairs_tested), (true, 0), "{sql}");
    }
}

#[tokio::test]
async fn a_term_on_the_preserved_side_is_tested_once_a_row_and_explained() {
    let ctx = session(HOT).await;
    let sql = "SELECT count(*), sum(s.id) FROM points p LEFT JOIN spans s ON p.k = s.k AND p.id < 3";
    let ran = run_checked(&ctx, sql).await;
    assert_eq!(ran.join().pairs_tested, 0);
    assert_contains(&ran.text(), "_terms=[id");
    assert_contains(&run(&ctx, &format!("EXPLAIN ANALYZE {sql}")).await.ordered().concat(), "pairs_tested=0");
}

#[tokio::test]
async fn a_value_that_fails_for_a_row_without_a_partner_fails_no_query() {
    let ctx = session(HOT).await;
    let sql = "SELECT count(*) FROM points p JOIN spans s ON p.k * 2 = s.k AND p.at < 5 / (1 - s.k)";
    assert_eq!(run_checked(&ctx, sql).await.join().strategy, Some(Strategy::Broadcast));
}
