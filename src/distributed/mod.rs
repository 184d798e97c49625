//! Running on a datafusion-distributed cluster.

mod scout;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_distributed::{
    DistributedExt, DistributedMetricsFormat, SessionStateBuilderExt, WorkerPlanRewriteEvent,
    WorkerPlanRewriteEventResponse, WorkerResolver, rewrite_distributed_plan_with_metrics,
};

use crate::adaptive::{Algorithm, Join, Policy, ShuffleJoinExec, supported};
use crate::codec::SkewJoinCodec;
use crate::config::SkewJoinConfig;
use crate::session::SkewJoinExt;
use crate::side::PerSide;
use scout::Scout;

/// Sets up the two ends of a datafusion-distributed cluster. Register any codecs of your own in the
/// same order, before or after these calls, on both.
pub trait SkewJoinClusterExt {
    /// Installs the extension and the distributed planner, for a cluster of these workers. Call it
    /// after `with_config` and `with_query_planner`.
    #[must_use]
    fn with_skew_join_coordinator(self, workers: impl WorkerResolver + 'static) -> Self;

    /// For the builder that a worker's `WorkerSessionBuilder` is given: decodes our plan nodes, and
    /// runs each task's shuffled joins on our kernel.
    #[must_use]
    fn with_skew_join_worker(self) -> Self;
}

impl SkewJoinClusterExt for SessionStateBuilder {
    fn with_skew_join_coordinator(self, workers: impl WorkerResolver + 'static) -> Self {
        let mut builder = self.with_skew_join().with_distributed_worker_resolver(workers);
        let extensions = &mut builder.config().get_or_insert_default().options_mut().extensions;
        let config = extensions.get_mut::<SkewJoinConfig>();
        // The scout counts the workers anew for each query.
        if config.is_some_and(|config| config.cluster_tasks.replace(1).is_some()) {
            return builder;
        }
        let scout = Scout { inner: builder.query_planner().take() };
        builder
            .with_query_planner(Arc::new(scout))
            .with_distributed_user_codec(SkewJoinCodec)
            .with_distributed_planner()
    }

    fn with_skew_join_worker(self) -> Self {
        self.with_distributed_user_codec(SkewJoinCodec)
            .with_distributed_worker_plan_rewrite_handler(use_our_kernel)
    }
}

/// A shuffled hash join sees all the rows of its keys in one partition, so it can be swapped for
/// ours without changing which rows come out of which partition, unless it promises an order.
fn use_our_kernel(event: WorkerPlanRewriteEvent) -> Result<WorkerPlanRewriteEventResponse> {
    let swap = |plan: Arc<dyn ExecutionPlan>| {
        let replaceable = |join: &&HashJoinExec| {
            *join.partition_mode() == PartitionMode::Partitioned
                && plan.output_ordering().is_none()
                && supported(join)
        };
        let Some(join) = plan.downcast_ref::<HashJoinExec>().filter(replaceable) else {
            return Ok(Transformed::no(plan));
        };
        let policy = Policy::new(event.session_config.options(), Algorithm::Hash, PerSide::default());
        let join = Join::new(join.builder().reset_state().build()?, policy);
        Ok(Transformed::yes(Arc::new(ShuffleJoinExec::from_join(join)) as _))
    };
    event.plan.transform_up(swap).data().map(WorkerPlanRewriteEventResponse::new)
}

/// An executed plan with the metrics of each of its tasks.
pub(crate) async fn with_task_metrics(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    rewrite_distributed_plan_with_metrics(plan, DistributedMetricsFormat::PerTask).await
}
