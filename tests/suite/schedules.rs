//! However its partitions are polled, a join neither hangs nor loses or repeats a row.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, collect};
use datafusion::prelude::*;
use datafusion_skewjoin::{Strategy, join_reports};
use futures::{FutureExt, StreamExt, TryStreamExt};

use crate::source::Source;
use crate::support::*;

/// Has runs that expand, and unmatched rows on both sides.
const JOIN: &str = "SELECT l.id, r.id FROM l FULL JOIN r ON l.k = r.k";

struct Rig {
    ctx: SessionContext,
    strategy: Strategy,
    expected: Vec<String>,
}

impl Rig {
    async fn new(strategy: Strategy) -> Self {
        let ctx = session_for(strategy).await;
        Source::keyed(2000, 3, |i| if i < 600 { 1 } else { i }).register(&ctx, "l");
        Source::keyed(3000, 2, |i| if i % 300 == 0 { 1 } else { i + 1000 }).register(&ctx, "r");
        let expected = run_frame(stock(&ctx).sql(JOIN).await.unwrap()).await.unwrap().rows();
        Self { ctx, strategy, expected }
    }

    fn open(&self, plan: &Arc<dyn ExecutionPlan>, partition: usize) -> SendableRecordBatchStream {
        plan.execute(partition, self.ctx.task_ctx()).unwrap()
    }

    #[track_caller]
    fn check(&self, plan: &Arc<dyn ExecutionPlan>, batches: &[RecordBatch]) {
        assert!(sorted(render(batches)) == self.expected, "wrong rows under {}", self.strategy);
        assert_eq!(join_reports(plan)[0].strategy, Some(self.strategy));
    }
}

async fn drain(stream: SendableRecordBatchStream) -> Vec<RecordBatch> {
    stream.try_collect().await.unwrap()
}

#[tokio::test]
async fn partitions_may_run_one_at_a_time_in_any_order() {
    for strategy in STRATEGIES {
        let rig = Rig::new(strategy).await;
        for order in [[0, 1, 2, 3], [3, 2, 1, 0]] {
            let plan = plan(&rig.ctx, JOIN).await;
            let mut batches = Vec::new();
            for partition in order {
                batches.extend(drain(rig.open(&plan, partition)).await);
            }
            rig.check(&plan, &batches);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_suspended_partition_holds_nobody_up() {
    for strategy in STRATEGIES {
        let rig = Rig::new(strategy).await;
        for polls in [1, 2, 5, 30] {
            let plan = plan(&rig.ctx, JOIN).await;
            let mut streams: Vec<_> = (0..4).map(|partition| rig.open(&plan, partition).fuse()).collect();
            let mut batches = Vec::new();
            // These polls may well leave a stream pending, with a waker that nobody heeds.
            for _ in 0..polls {
                batches.extend(
                    streams[1..3]
                        .iter_mut()
                        .filter_map(|stream| stream.next().now_or_never().flatten())
                        .map(Result::unwrap),
                );
                tokio::task::yield_now().await;
            }
            batches.extend(streams[3].next().await.transpose().unwrap());
            for stream in streams {
                batches.extend(stream.try_collect::<Vec<_>>().await.unwrap());
            }
            rig.check(&plan, &batches);
        }
    }
}

#[tokio::test]
async fn one_partition_does_the_work_of_those_that_never_run() {
    for strategy in [Strategy::Broadcast, Strategy::Partitioned] {
        let rig = Rig::new(strategy).await;
        let plan = plan(&rig.ctx, JOIN).await;
        let (unpolled, mut dropped) = (rig.open(&plan, 0), rig.open(&plan, 1));
        assert!(dropped.next().now_or_never().is_none());
        drop(dropped);
        rig.check(&plan, &drain(rig.open(&plan, 2)).await);
        drop(unpolled);
        assert_all_released(&rig.ctx.runtime_env()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_dropped_midway_takes_only_its_own_rows_with_it() {
    for strategy in STRATEGIES {
        let rig = Rig::new(strategy).await;
        let plan = plan(&rig.ctx, JOIN).await;
        let mut batches: Vec<RecordBatch> = rig.open(&plan, 0).take(1).try_collect().await.unwrap();
        for partition in 1..4 {
            batches.extend(drain(rig.open(&plan, partition)).await);
        }
        let mut rows = sorted(render(&batches));
        let count = rows.len();
        rows.dedup();
        assert!(
            rows.len() == count
                && count > rig.expected.len() / 2
                && rows.iter().all(|row| rig.expected.binary_search(row).is_ok())
        );
        assert_all_released(&rig.ctx.runtime_env()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_stops_the_join() {
    for strategy in STRATEGIES {
        let rig = Rig::new(strategy).await;
        let ran = run(&rig.ctx, &format!("{JOIN} LIMIT 700 OFFSET 5")).await;
        assert_eq!((ran.rows().len(), ran.join().strategy), (700, Some(strategy)));
        assert!(ran.rows().iter().all(|row| rig.expected.binary_search(row).is_ok()));
        // The plan keeps the run for any partition that the limit stopped before it began.
        drop(ran);
        assert_all_released(&rig.ctx.runtime_env()).await;
    }
}

#[tokio::test]
async fn a_plan_runs_again_after_a_reset() {
    for strategy in STRATEGIES {
        let rig = Rig::new(strategy).await;
        let mut plan = plan(&rig.ctx, JOIN).await;
        for _ in 0..2 {
            rig.check(&plan, &collect(Arc::clone(&plan), rig.ctx.task_ctx()).await.unwrap());
            plan = reset_plan_states(plan).unwrap();
            assert_eq!(join_reports(&plan)[0].strategy, None);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn any_number_of_partitions_gives_the_same_rows() {
    for strategy in STRATEGIES {
        let mut rig = Rig::new(strategy).await;
        for partitions in [1, 2, 7, 256] {
            execute(&rig.ctx, &format!("SET datafusion.execution.target_partitions = {partitions}")).await;
            // DataFusion plans no sort-merge join on one partition.
            rig.strategy = if (strategy, partitions) == (Strategy::SortMerge, 1) {
                Strategy::ShuffledHash
            } else {
                strategy
            };
            let ran = run(&rig.ctx, JOIN).await;
            assert_eq!(ran.plan.output_partitioning().partition_count(), partitions);
            rig.check(&ran.plan, &ran.batches);
        }
    }
}

#[tokio::test]
async fn the_output_of_one_probe_batch_is_shared_between_partitions() {
    let ctx = session("").await;
    Source::keyed(2000, 1, |_| 1).register(&ctx, "l");
    Source::keyed(50, 1, |_| 1).register(&ctx, "r");
    let plan = plan(&ctx, "SELECT /*+ BROADCAST(l) */ l.id, r.id FROM l JOIN r ON l.k = r.k").await;
    let streams = (0..4).map(|partition| plan.execute(partition, ctx.task_ctx()).unwrap());
    assert_eq!(
        futures::stream::select_all(streams)
            .map(|batch| batch.unwrap().num_rows())
            .fold(0, async |sum, rows| sum + rows)
            .await,
        100_000
    );
    assert!(join_reports(&plan)[0].output_balance().unwrap() < 1.25);
}
