//! Plans that are executed twice, or a partition at a time as another engine would.

use std::sync::Arc;

use datafusion::physical_plan::common::collect as collect_partition;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, collect};
use datafusion::prelude::*;

use crate::support::*;

const JOINS: [&str; 3] = [
    "SELECT id, name FROM facts FULL JOIN dims ON facts.k = dims.k AND v < 50",
    "SELECT /*+ MERGE(dims) */ id, name FROM facts JOIN dims ON facts.k = dims.k",
    "SELECT id, name FROM facts JOIN tiny ON facts.id < tiny.k",
];

#[tokio::test]
async fn a_second_execution_is_refused_until_the_plan_is_reset() {
    let ctx = session(TABLES).await;
    for sql in JOINS {
        let first = run_checked(&ctx, sql).await;
        let again = collect(Arc::clone(&first.plan), ctx.task_ctx()).await.unwrap_err();
        assert_contains(&again.to_string(), "reset_plan_states");
        let reset = reset_plan_states(Arc::clone(&first.plan)).unwrap();
        assert_eq!(sorted(render(&collect(reset, ctx.task_ctx()).await.unwrap())), first.rows());
    }
}

/// The rows of all partitions, each from a copy of the plan that runs no other.
async fn rows_apart(ctx: &SessionContext, copy: impl AsyncFn() -> Arc<dyn ExecutionPlan>) -> Vec<String> {
    let partitions = copy().await.output_partitioning().partition_count();
    assert!(partitions > 1);
    let mut batches = Vec::new();
    for partition in 0..partitions {
        let rows = copy().await.execute(partition, ctx.task_ctx()).unwrap();
        batches.extend(collect_partition(rows).await.unwrap());
    }
    sorted(render(&batches))
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_may_run_apart_if_work_stealing_is_off() {
    let ctx = session(TABLES).await;
    execute(&ctx, "SET datafusion.execution.enable_file_stream_work_stealing = false").await;
    for sql in JOINS {
        assert_eq!(
            rows_apart(&ctx, async || plan(&ctx, sql).await).await,
            run_checked(&ctx, sql).await.rows()
        );
    }
}

#[cfg(feature = "proto")]
#[tokio::test(flavor = "multi_thread")]
async fn partitions_of_a_decoded_plan_may_run_apart() {
    use datafusion_proto::bytes::{
        physical_plan_from_bytes_with_extension_codec as decode,
        physical_plan_to_bytes_with_extension_codec as encode,
    };
    use datafusion_skewjoin::SkewJoinCodec;

    let ctx = session(TABLES).await;
    for sql in JOINS {
        let bytes = encode(plan(&ctx, sql).await, &SkewJoinCodec).unwrap();
        let copy = async || decode(&bytes, &ctx.task_ctx(), &SkewJoinCodec).unwrap();
        assert_eq!(rows_apart(&ctx, copy).await, run_checked(&ctx, sql).await.rows());
    }
}

#[tokio::test]
async fn a_volatile_key_is_computed_once_a_row() {
    for strategy in STRATEGIES {
        let ctx = session_for(strategy).await;
        let sql = "SELECT count(*), count(r.i) FROM range(9000) l(i) \
                   LEFT JOIN range(8000) r(i) ON CAST(random() * 7999 + l.i / 9000 AS BIGINT) = r.i";
        assert_eq!(run(&ctx, sql).await.rows(), ["9000 9000"], "{strategy}");
    }
}
