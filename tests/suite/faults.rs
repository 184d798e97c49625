//! Errors, panics and cancellation.

use datafusion::physical_plan::execute_stream;
use datafusion_skewjoin::join_reports;
use futures::{FutureExt, StreamExt};

use crate::source::{Fault, Source};
use crate::support::*;

const JOIN: &str = "SELECT count(*), sum(l.id), sum(r.id) FROM l FULL JOIN r ON l.k = r.k";

#[tokio::test(flavor = "multi_thread")]
async fn a_broken_input_reaches_the_caller_in_every_phase() {
    for strategy in STRATEGIES {
        let ctx = session_for(strategy).await;
        let sources = || [("l", Source::keyed(4000, 3, |i| i)), ("r", Source::keyed(8000, 3, |i| i))];
        sources().iter().for_each(|(name, source)| source.register(&ctx, name));
        assert_eq!(run(&ctx, JOIN).await.join().strategy, Some(strategy));
        // The first, a middle and the last batch of the side that is built, and of the other.
        for (side, batch) in [(0, 0), (0, 20), (0, 39), (1, 0), (1, 40), (1, 79)] {
            for fault in [Fault::Error, Fault::Panic] {
                let mut sources = sources();
                sources[side].1.fault = Some((batch, fault));
                sources.iter().for_each(|(name, source)| source.register(&ctx, name));
                assert_contains(&error(&ctx, JOIN).await, "the source broke");
                assert_all_released(&ctx.runtime_env()).await;
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expression_that_fails_fails_the_query() {
    for strategy in STRATEGIES {
        let ctx = session_for(strategy).await;
        Source::keyed(4000, 3, |i| i).register(&ctx, "l");
        Source::keyed(8000, 3, |i| i).register(&ctx, "r");
        for condition in [
            "l.k / (l.id - 3999) = r.k",
            "l.k = r.k / (r.id - 7999)",
            "l.k = r.k AND 1 / (l.id + r.id - 7000) < 5",
        ] {
            assert_contains(
                &error(&ctx, &format!("SELECT count(*) FROM l JOIN r ON {condition}")).await,
                "Divide by zero",
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_a_query_stops_it_while_an_input_stalls() {
    for strategy in STRATEGIES {
        let ctx = session_for(strategy).await;
        let mut stalled = Source::keyed(8000, 3, |i| i);
        stalled.fault = Some((70, Fault::Stall));
        Source::keyed(4000, 3, |i| i).register(&ctx, "l");
        stalled.register(&ctx, "r");
        let mut rows = execute_stream(plan(&ctx, JOIN).await, ctx.task_ctx()).unwrap();
        while stalled.batches_read.load(std::sync::atomic::Ordering::Relaxed) <= 70 {
            assert!(rows.next().now_or_never().is_none());
            tokio::task::yield_now().await;
        }
        drop(rows);
        assert_all_released(&ctx.runtime_env()).await;
    }
}

/// On one thread the test only gets to drop the query if the join yields; to finish would take hours.
#[tokio::test]
async fn dropping_a_query_stops_it_inside_a_huge_hot_key_that_emits_nothing() {
    let ctx = session("").await;
    Source::keyed(300_000, 1, |_| 1).register(&ctx, "l");
    Source::keyed(300_000, 1, |_| 1).register(&ctx, "r");
    let plan =
        plan(&ctx, "SELECT /*+ BROADCAST(l) */ l.id FROM l JOIN r ON l.k = r.k AND l.id + r.id < 0").await;
    let mut rows = execute_stream(plan.clone(), ctx.task_ctx()).unwrap();
    while join_reports(&plan)[0].partitions.iter().all(|partition| partition.input_rows == 0) {
        assert!(rows.next().now_or_never().is_none());
        tokio::task::yield_now().await;
    }
    drop(rows);
    assert_all_released(&ctx.runtime_env()).await;
}

#[tokio::test]
async fn only_a_planned_broadcast_that_takes_too_long_fails_if_a_timeout_is_set() {
    let ctx = session("SET spark.sql.broadcastTimeout = 20ms").await;
    let mut stalled = Source::keyed(1000, 1, |i| i);
    stalled.fault = Some((3, Fault::Stall));
    stalled.register(&ctx, "l");
    Source::keyed(1000, 1, |i| i).register(&ctx, "r");
    let hinted = JOIN.replacen("SELECT", "SELECT /*+ BROADCAST(l) */", 1);
    assert_contains(&error(&ctx, &hinted).await, "skewjoin.broadcast_timeout (20ms)");
    stalled.batches_read.store(0, std::sync::atomic::Ordering::Relaxed);
    let patience = std::time::Duration::from_millis(200);
    assert!(tokio::time::timeout(patience, try_run(&ctx, JOIN)).await.is_err());
}
