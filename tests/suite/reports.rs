//! The typed join report.

use datafusion::prelude::*;
use datafusion_skewjoin::prelude::*;
use datafusion_skewjoin::{JoinReport, Side, Strategy, diagnose};

use crate::support::*;

async fn report(ctx: &SessionContext, rest: &str) -> JoinReport {
    diagnose(ctx.sql(&format!("SELECT count(*), max(b.k) {rest}")).await.unwrap()).await.unwrap().remove(0)
}

#[tokio::test]
async fn a_report_tells_what_the_join_met_and_survives_serialisation() {
    for script in ["", NO_BROADCAST] {
        let ctx = session(&format!("{TABLES}; {script}")).await;
        let join = report(
            &ctx,
            "FROM dims b JOIN (SELECT CASE WHEN v < 95 THEN k END AS k FROM facts) a ON a.k = b.k",
        )
        .await;
        let join: JoinReport = serde_json::from_str(&serde_json::to_string(&join).unwrap()).unwrap();
        let facts = if join.inputs.left.size.unwrap().rows == 20_000 { Side::Left } else { Side::Right };
        let input = &join.inputs[facts];
        assert_eq!(
            (input.estimate.unwrap().rows, input.size.unwrap().rows, input.null_share),
            (20_000, 20_000, Some(0.05))
        );
        assert_eq!(input.hot_keys[0].to_string(), "7 (85.0%)");
        assert!(
            (input.unmatched_share.unwrap() - 0.05).abs() < 1e-9
                && join.inputs[facts.other()].unmatched_share == Some(0.0)
        );
        assert_eq!((join.output_rows, join.fan_out(), join.partitions.len()), (Some(19_000), Some(0.95), 4));
        assert_eq!(join.warnings(), [""; 0]);
    }
}

#[tokio::test]
async fn likely_mistakes_are_pointed_out() {
    let ctx = session(&format!("{TABLES}; SET skewjoin.fold = false")).await;
    let warning = async |rest: &str| report(&ctx, rest).await.warnings().concat();
    assert_contains(
        &warning("FROM dims a JOIN dims b ON a.k % 100 = b.k % 100").await,
        "multiplies its rows by 20.0",
    );
    assert_contains(&warning("FROM dims a JOIN tiny b ON a.k = b.k").await, "drops 100% of the");
    assert_eq!(warning("FROM facts a JOIN dims b ON a.k = b.k WHERE name LIKE '%5'").await, "");
    let cross = report(&ctx, "FROM facts a, (SELECT k FROM dims LIMIT 500) b").await;
    assert_eq!(cross.strategy, Some(Strategy::NestedLoop));
    assert_contains(&cross.warnings().concat(), "a large cross join");
}

#[tokio::test]
async fn a_suggested_hint_can_be_pasted_whatever_its_values_hold() {
    let ctx = session(r"CREATE TABLE odd AS SELECT CASE i % 2 WHEN 0 THEN 'it''s */ -- \ /*' ELSE 'a' || chr(10) || 'b' END AS k, 1 AS n FROM range(4000) t(i)").await;
    let profile = ctx.sample_hot_keys("odd", &["k", "n"]).await.unwrap();
    assert!(profile.is_exact() && profile.imbalance(16).unwrap() >= 8.0);
    let hint = profile.skew_hint("odd", &["k", "n"], 4).unwrap();
    let join = run_checked(&ctx, &format!("SELECT {hint} count(*) FROM odd JOIN (SELECT DISTINCT * FROM odd) d ON odd.k = d.k AND odd.n = d.n")).await.join();
    assert_eq!(join.salting.as_ref().unwrap().copied_rows, 2 * 3, "{hint}");
}
