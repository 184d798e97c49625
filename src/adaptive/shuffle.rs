//! Joins that shuffle: planning one at run time, and running one partition as a sort-merge.

use std::sync::Arc;

use arrow::array::new_null_array;
use arrow::compute::SortOptions;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::joins::utils::{JoinOnRef, compare_join_arrays};
use datafusion::physical_plan::joins::{HashJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SplitMetrics};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::{BatchSplitStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::director::Director;
use super::exec::{Join, ShuffleJoinExec};
use super::input::Input;
use super::policy::{Estimate, Policy, smaller_side};
use super::stats::{Stats, costs};
use super::store::Batches;
use crate::kernel::Emit;
use crate::report::Strategy;
use crate::salt::{SaltLayout, Salting, salted_join, value_type};
use crate::side::{PerSide, Side};

/// A shuffle of both inputs of `join`, salted as `layout` says, under a [`ShuffleJoinExec`].
pub(crate) fn shuffle_join(
    join: &HashJoinExec,
    policy: &Policy,
    layout: SaltLayout,
) -> Result<Arc<dyn ExecutionPlan>> {
    Ok(shuffle_with_stats(join, policy, layout)?.0)
}

fn shuffle_with_stats(
    join: &HashJoinExec,
    policy: &Policy,
    layout: SaltLayout,
) -> Result<(Arc<dyn ExecutionPlan>, Arc<Stats>)> {
    let policy = Policy { salting: Some(layout.salting.clone()), ..policy.clone() };
    let mut stats = Arc::default();
    let plan = salted_join(join, layout, policy.partitions, policy.batch_size, |join| {
        let join = Join::new(join, policy);
        stats = Arc::clone(&join.stats);
        Ok(Arc::new(ShuffleJoinExec::from_join(join)))
    })?;
    Ok((plan, stats))
}

impl Director {
    /// Reads both inputs to the end, so that the hot keys are known, and frozen, before any row is
    /// routed; then leaves the workers a salted plan that replays them.
    pub(super) async fn plan_shuffle(&self, mut inputs: PerSide<Input>, reason: String) -> Result<()> {
        let mut policy = Policy::clone(&self.policy);
        let strategy = Strategy::shuffled(policy.algorithm);
        self.conclude(strategy, None, reason);
        let layout = match Salting::ruled_out(&policy.config, policy.partitions) {
            Some(salting) => SaltLayout::plain(salting),
            None => {
                for side in Side::BOTH {
                    // Without a disk, the rows that fitted in memory have to speak for the rest.
                    while !inputs[side].read(|_| false).await? && self.budget.can_spill() {
                        inputs[side].spill()?;
                    }
                    let seen = inputs[side].seen();
                    if seen.ended {
                        policy.estimates[side] = Estimate { size: Some(seen.size), exact: true };
                    }
                }
                policy.first = smaller_side(policy.estimates, &policy.config);
                let profiles = PerSide::try_from_fn(|side| self.stats.sketches[side].lock().profile())?;
                SaltLayout::choose(&self.join, profiles, &policy.config, policy.partitions)?
            }
        };
        self.stats.facts.lock().salting = Some(layout.salting.clone());
        let replay =
            |input: Input, side: Side| replay(&self.spec.inputs[side], input.into_streams(self.workers())?);
        let children = vec![replay(inputs.left, Side::Left)?, replay(inputs.right, Side::Right)?];
        let join = self.join.builder().with_fetch(None).with_new_children(children)?.build()?;
        let (plan, stats) = shuffle_with_stats(&join, &policy, layout)?;
        debug_assert_eq!(plan.output_partitioning().partition_count(), self.workers());
        self.stats.facts.lock().shuffled = Some(stats);
        self.shuffle.get_or_init(|| plan);
        Ok(())
    }
}

/// Sorts one partition of each side, and merges them, with DataFusion's own operators.
pub(super) fn sort_merge(
    join: &HashJoinExec,
    keys: usize,
    inputs: PerSide<Batches>,
    stats: Arc<Stats>,
    context: Arc<TaskContext>,
) -> Result<Batches> {
    let on = join.on()[..keys].to_vec();
    let sorted = |input: Batches, side: Side| -> Result<Arc<dyn ExecutionPlan>> {
        let keys = on.iter().map(|(left, right)| {
            PhysicalSortExpr::new(Arc::clone(PerSide::new(left, right)[side]), SortOptions::default())
        });
        let order = LexOrdering::new(keys).ok_or_else(|| internal_datafusion_err!("a join has no keys"))?;
        let schema = PerSide::new(join.left(), join.right())[side].schema();
        Ok(Arc::new(SortExec::new(order, replay(&schema, vec![input])?)))
    };
    let (left, right) = (sorted(inputs.left, Side::Left)?, sorted(inputs.right, Side::Right)?);
    let merge = as_sort_merge(&join.builder().with_on(on).with_new_children(vec![left, right])?.build()?)?;
    let batch_size = context.session_config().batch_size();
    let splits = SplitMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
    let rows = BatchSplitStream::new(merge.execute(0, context)?, batch_size, splits);
    merge.apply(|plan| {
        costs(plan.metrics().unwrap_or_default())
            .into_iter()
            .for_each(|metric| stats.metrics.register(metric));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(rows.boxed())
}

/// DataFusion's sort keeps `-0.0` and `0.0` apart, while its merge takes them for equal: the keys
/// after such a one are then out of order, and rows are lost.
pub(crate) fn has_float_key(on: JoinOnRef, left: &Schema) -> bool {
    on.iter().any(|(key, _)| key.data_type(left).is_ok_and(|key| value_type(&key).is_floating()))
}

/// Besides floats, DataFusion's semi, anti and mark joins can't merge some other types of key.
pub(crate) fn can_sort_merge(join: &HashJoinExec) -> bool {
    let compares = |key: &PhysicalExprRef| {
        let values = [new_null_array(&key.data_type(&join.left().schema())?, 1)];
        compare_join_arrays(&values, 0, &values, 0, &[SortOptions::default()], join.null_equality())
    };
    !has_float_key(join.on(), &join.left().schema())
        && (Emit::of(*join.join_type()).pairs || join.on().iter().all(|(key, _)| compares(key).is_ok()))
}

/// The same join as DataFusion's sort-merge operator, which has no projection of its own.
pub(crate) fn as_sort_merge(join: &HashJoinExec) -> Result<Arc<dyn ExecutionPlan>> {
    let (left, right) = (Arc::clone(join.left()), Arc::clone(join.right()));
    let options = vec![SortOptions::default(); join.on().len()];
    let merge = SortMergeJoinExec::try_new(
        left,
        right,
        join.on().to_vec(),
        join.filter().cloned(),
        *join.join_type(),
        options,
        join.null_equality(),
    )?;
    let schema = merge.schema();
    let column = |index: &usize| {
        let name = schema.field(*index).name();
        (Arc::new(Column::new(name, *index)) as _, name.clone())
    };
    match &join.projection {
        Some(columns) => Ok(Arc::new(ProjectionExec::try_new(
            columns.iter().map(column).collect::<Vec<(_, String)>>(),
            Arc::new(merge),
        )?)),
        None => Ok(Arc::new(merge)),
    }
}

/// A plan whose partitions are these streams. It can be executed once.
fn replay(schema: &SchemaRef, streams: Vec<Batches>) -> Result<Arc<dyn ExecutionPlan>> {
    let partition =
        |stream| Arc::new(Replay { schema: Arc::clone(schema), stream: Mutex::new(Some(stream)) }) as _;
    let partitions = streams.into_iter().map(partition).collect();
    Ok(Arc::new(StreamingTableExec::try_new(Arc::clone(schema), partitions, None, [], false, None)?))
}

struct Replay {
    schema: SchemaRef,
    stream: Mutex<Option<Batches>>,
}

impl std::fmt::Debug for Replay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Replay")
    }
}

impl PartitionStream for Replay {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let again =
            || stream::iter([Err(internal_datafusion_err!("a join's input was replayed twice"))]).boxed();
        let stream = self.stream.lock().take().unwrap_or_else(again);
        make_cooperative(Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), stream)))
    }
}
