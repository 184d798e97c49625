//! Running on a datafusion-distributed cluster.

mod scout;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::{Distribution, ExecutionPlan, ExecutionPlanProperties};
use datafusion_distributed::{
    BroadcastExec, DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedExt,
    DistributedMetricsFormat, SessionStateBuilderExt, WorkerResolver, rewrite_distributed_plan_with_metrics,
};

use crate::codec::SkewJoinCodec;
use crate::config::SkewJoinConfig;
use crate::fold::{Measure, scale_function};
use crate::join::{Plan, PlannedStrategy};
use crate::operators::Join;
use crate::session::SkewJoinExt;
use crate::side::Side;
use crate::spill::packed;
use scout::Scout;

/// Sets up the two ends of a datafusion-distributed cluster. Register any codecs of your own in the
/// same order, before or after these calls, on both.
pub trait SkewJoinClusterExt {
    /// Installs the extension and the distributed planner, for a cluster of these workers. Call it
    /// after `with_config` and `with_query_planner`.
    #[must_use]
    fn with_skew_join_coordinator(self, workers: impl WorkerResolver + 'static) -> Self;

    /// For the builder that a worker's `WorkerSessionBuilder` is given: decodes our plan nodes, and has the
    /// operators of a task share their spill files.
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
            .with_distributed_desired_task_count_handler(one_task_if_it_needs_all_rows)
            .with_distributed_planner()
    }

    fn with_skew_join_worker(mut self) -> Self {
        self.scalar_functions().get_or_insert_default().push(scale_function());
        self.aggregate_functions()
            .get_or_insert_default()
            .extend(Measure::ALL.map(Measure::weighted_for_a_task));
        let config = self.config().take().unwrap_or_default();
        let runtime = self.runtime_env().take().unwrap_or_default();
        let (config, runtime) = packed(&config, &runtime).expect("packing creates no file or directory");
        self.with_config(config)
            .with_runtime_env(Arc::new(runtime))
            .with_distributed_user_codec(SkewJoinCodec)
    }
}

/// A task sees only its slice of each scan, so a node that must see all rows must be in the only task of
/// its stage.
fn one_task_if_it_needs_all_rows(
    event: DesiredTaskCountEvent,
) -> Option<Result<DesiredTaskCountEventResponse>> {
    let needs_all =
        Join::of(event.plan.as_ref()).is_some_and(is_local) || relies_on_one_partition(event.plan);
    needs_all.then(|| Ok(DesiredTaskCountEventResponse::maximum(1)))
}

/// Whether a join's inputs were neither shuffled nor broadcast.
fn is_local(join: &Join) -> bool {
    let is_shuffled = matches!(join.strategy, PlannedStrategy::Copartitioned(_)) && join.partitions() > 1;
    !is_shuffled && !Side::BOTH.iter().any(|side| join.definition.inputs[*side].is::<BroadcastExec>())
}

/// Whether a limit, a sort, an aggregate or the like was planned without gathering its rows, because
/// they are in one partition. The engine would still deal that partition over several tasks.
fn relies_on_one_partition(plan: &Plan) -> bool {
    let is_ungathered = |plan: &Plan| {
        plan.output_partitioning().partition_count() == 1 && !plan.is::<CoalescePartitionsExec>()
    };
    let mut inputs = plan.children().into_iter().zip(plan.input_distribution_requirements().into_per_child());
    plan.fetch().is_some() && is_ungathered(plan)
        || inputs.any(|(input, required)| {
            is_ungathered(input) && !matches!(required, Distribution::UnspecifiedDistribution)
        })
}

/// Has every task receive all of the side that a join in lanes builds. This comes after the optimizer,
/// whose rules would stop at the engine's node.
fn with_broadcasts(plan: Plan) -> Result<Plan> {
    let broadcast = |node: Plan| {
        let Some(join @ Join { strategy: PlannedStrategy::Lanes(choice), .. }) = Join::of(node.as_ref())
        else {
            return Ok(Transformed::no(node));
        };
        let mut inputs = join.definition.inputs.clone();
        // The engine sets the number of tasks that receive it.
        inputs[choice.first] = Arc::new(BroadcastExec::new(Arc::clone(&inputs[choice.first]), 1));
        join.with_inputs(inputs).into_plan().map(Transformed::yes)
    };
    plan.transform_up(broadcast).data()
}

/// An executed plan with the metrics of each of its tasks.
pub(crate) async fn with_task_metrics(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    rewrite_distributed_plan_with_metrics(plan, DistributedMetricsFormat::PerTask).await
}
