//! The join operators as plan nodes.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, not_impl_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{Distribution, Partitioning, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{EmissionType, SchedulingType};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterDescription, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::joins::utils::build_join_schema;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, PlanProperties, ReplaceChildrenOptions, StatisticsArgs,
    apply_expression_roots,
};

use super::dynamic_filter::DynamicFilters;
use super::launch::Launcher;
use super::policy::Policy;
use super::stats::Stats;
use crate::kernel::{JoinSpec, KeyEncoder};
use crate::report::JoinReport;
use crate::side::{PerSide, Side};

/// A join that starts as a broadcast of the side that statistics or a hint chose: that side is
/// built once, on all cores, into a table that every partition probes. If the side proves too
/// large, it goes on as an [`AdaptiveJoinExec`] would.
pub type BroadcastHashJoinExec = JoinExec<kind::Broadcast>;

/// A join that reads its inputs until one proves the smaller, and broadcasts that one. It spills if
/// memory runs out, and shuffles, with hot keys salted, where settings or hints forbid a broadcast.
pub type AdaptiveJoinExec = JoinExec<kind::Adaptive>;

/// A join of inputs that are partitioned alike, one pair of partitions at a time: by hash, spilling
/// if need be, or by sort-merge.
pub type ShuffleJoinExec = JoinExec<kind::Shuffle>;

/// What tells the three join operators apart.
pub mod kind {
    pub(super) mod sealed {
        pub trait Kind: std::fmt::Debug + Send + Sync + 'static {
            const NAME: &'static str;
            /// Whether each output partition joins just the same partition of the inputs.
            const PINNED: bool = false;
            const PLANNED_BROADCAST: bool = false;
        }
    }

    /// See [`BroadcastHashJoinExec`](super::BroadcastHashJoinExec).
    #[derive(Debug)]
    pub struct Broadcast;

    /// See [`AdaptiveJoinExec`](super::AdaptiveJoinExec).
    #[derive(Debug)]
    pub struct Adaptive;

    /// See [`ShuffleJoinExec`](super::ShuffleJoinExec).
    #[derive(Debug)]
    pub struct Shuffle;

    impl sealed::Kind for Broadcast {
        const NAME: &'static str = "BroadcastHashJoinExec";
        const PLANNED_BROADCAST: bool = true;
    }

    impl sealed::Kind for Adaptive {
        const NAME: &'static str = "AdaptiveJoinExec";
    }

    impl sealed::Kind for Shuffle {
        const NAME: &'static str = "ShuffleJoinExec";
        const PINNED: bool = true;
    }
}

use kind::sealed::Kind;

/// What all three operators hold.
#[derive(Debug)]
pub(crate) struct Join {
    /// The children, condition, projection and fetch. It is never executed: it answers for schema,
    /// equivalences and statistics exactly as stock DataFusion would.
    pub definition: Arc<HashJoinExec>,
    pub policy: Arc<Policy>,
    pub(super) filters: DynamicFilters,
    pub(super) stats: Arc<Stats>,
}

impl Join {
    pub fn new(definition: HashJoinExec, policy: Policy) -> Self {
        Self {
            definition: Arc::new(definition),
            policy: Arc::new(policy),
            filters: DynamicFilters::default(),
            stats: Arc::default(),
        }
    }

    pub fn child(&self, side: Side) -> &Arc<dyn ExecutionPlan> {
        PerSide::new(self.definition.left(), self.definition.right())[side]
    }

    pub(super) fn spec(&self) -> Result<JoinSpec> {
        spec(&self.definition, self.definition.on().len())
    }
}

/// The kernel's view of `join`, on its first `keys` keys.
pub(super) fn spec(join: &HashJoinExec, keys: usize) -> Result<JoinSpec> {
    let inputs = PerSide::new(join.left().schema(), join.right().schema());
    let (left, right): (Vec<_>, Vec<_>) = join.on()[..keys].iter().cloned().unzip();
    let keys = PerSide::new(left, right);
    let types = PerSide::try_from_fn(|side| {
        keys[side].iter().map(|key| key.data_type(&inputs[side])).collect::<Result<Vec<_>>>()
    })?;
    if !types.left.iter().zip(&types.right).all(|(left, right)| encode_alike(left, right)) {
        return not_impl_err!("join keys of types {:?} and {:?} can't be compared", types.left, types.right);
    }
    let (_, columns) = build_join_schema(&inputs.left, &inputs.right, join.join_type());
    let columns: Vec<_> =
        columns.iter().map(|column| Side::of(column.side).map(|side| (side, column.index))).collect();
    Ok(JoinSpec {
        encoder: KeyEncoder::try_new(&types.left, join.null_equality())?,
        inputs,
        keys,
        filter: join.filter().cloned(),
        schema: join.schema(),
        columns: join
            .projection
            .as_ref()
            .map_or(columns.clone(), |kept| kept.iter().map(|i| columns[*i]).collect()),
    })
}

fn encode_alike(left: &DataType, right: &DataType) -> bool {
    match (left, right) {
        (DataType::Dictionary(_, values), other) | (other, DataType::Dictionary(_, values)) => {
            encode_alike(values, other)
        }
        _ => left.equals_datatype(right) || left.is_string() && right.is_string(),
    }
}

/// Whether the kernel can run this join.
pub(crate) fn supported(join: &HashJoinExec) -> bool {
    // With a residual filter, which rows of the list count depends on the left row.
    spec(join, join.on().len()).is_ok() && !(join.null_aware && join.filter().is_some())
}

/// The shared part of any of our join operators, and its report.
pub(crate) fn as_join(plan: &dyn ExecutionPlan) -> Option<&Join> {
    let broadcast = plan.downcast_ref::<BroadcastHashJoinExec>().map(|exec| &exec.join);
    let adaptive = || plan.downcast_ref::<AdaptiveJoinExec>().map(|exec| &exec.join);
    broadcast.or_else(adaptive).or_else(|| plan.downcast_ref::<ShuffleJoinExec>().map(|exec| &exec.join))
}

/// An equi-join on this crate's kernel. The optimizer rules create it, as one of
/// [`BroadcastHashJoinExec`], [`AdaptiveJoinExec`] and [`ShuffleJoinExec`].
///
/// It promises no order, and nothing about which partition a row comes out of.
#[derive(Debug)]
pub struct JoinExec<K> {
    pub(crate) join: Join,
    properties: Arc<PlanProperties>,
    launcher: Launcher,
    kind: PhantomData<K>,
}

impl<K: Kind> JoinExec<K> {
    pub(crate) fn from_join(join: Join) -> Self {
        let mut equivalences = join.definition.properties().eq_properties.clone();
        equivalences.clear_orderings();
        equivalences.clear_per_partition_constants();
        let partitions = match K::PINNED {
            true => join.child(Side::Left).output_partitioning().partition_count(),
            false => join.policy.partitions,
        };
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Both,
            join.definition.properties().boundedness,
        );
        let properties = Arc::new(properties.with_scheduling_type(SchedulingType::NonCooperative));
        Self { join, properties, launcher: Launcher::default(), kind: PhantomData }
    }

    /// What the join was planned as and, once it has run, what it did.
    pub fn report(&self) -> JoinReport {
        self.join.report(
            K::NAME,
            K::PINNED,
            K::PLANNED_BROADCAST,
            self.properties.partitioning.partition_count(),
        )
    }

    /// A copy that hasn't run.
    fn rebuild(&self, definition: Arc<HashJoinExec>, filters: DynamicFilters) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self::from_join(Join {
            definition,
            policy: Arc::clone(&self.join.policy),
            filters,
            stats: Arc::default(),
        }))
    }

    fn redefine(&self, definition: HashJoinExecBuilder) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self.rebuild(Arc::new(definition.build()?), self.join.filters.clone()))
    }

    fn dynamic_filters(&self) -> impl Iterator<Item = PhysicalExprRef> {
        self.join.filters.iter().map(|filter| Arc::clone(filter) as _)
    }
}

impl<K: Kind> DisplayAs for JoinExec<K> {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        super::display::fmt(&self.join, &self.report(), format, f)
    }
}

impl<K: Kind> ExecutionPlan for JoinExec<K> {
    fn name(&self) -> &str {
        K::NAME
    }

    fn static_name() -> &'static str {
        K::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.join.definition.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        if !K::PINNED {
            return InputDistributionRequirements::new(vec![Distribution::UnspecifiedDistribution; 2]);
        }
        let (left, right) = self.join.definition.on().iter().cloned().unzip();
        InputDistributionRequirements::co_partitioned(vec![
            Distribution::KeyPartitioned(left),
            Distribution::KeyPartitioned(right),
        ])
    }

    /// Workers take batches from any input partition, so dealing them out first gains nothing.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![K::PINNED; 2]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.join
            .definition
            .apply_expressions(f)?
            .visit_sibling(|| apply_expression_roots(self.dynamic_filters(), f))
    }

    fn dynamic_expressions_produced(&self) -> Vec<PhysicalExprRef> {
        self.dynamic_filters().collect()
    }

    fn replace_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
        options: ReplaceChildrenOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let builder = match options.children_properties {
            ChildrenPropertiesMode::Keep => self.join.definition.builder(),
            ChildrenPropertiesMode::Recompute => self.join.definition.builder().recompute_properties(),
        };
        self.redefine(builder.with_new_children(children)?)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.replace_children(children, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let partitions = self.properties.partitioning.partition_count();
        self.launcher.launch(&self.join, (K::NAME, K::PINNED), (partition, partitions), context)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.join.stats.metrics())
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        Side::BOTH.map(|_| if partition.is_none() { ChildStats::At(None) } else { ChildStats::Skip }).into()
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        match args.partition() {
            None => self.join.definition.statistics_from_inputs(inputs, args),
            Some(_) => Ok(Arc::new(Statistics::new_unknown(&self.schema()))),
        }
    }

    fn fetch(&self) -> Option<usize> {
        self.join.definition.fetch()
    }

    fn with_fetch(&self, limit: Option<usize>) -> Option<Arc<dyn ExecutionPlan>> {
        self.redefine(self.join.definition.builder().with_fetch(limit)).ok()
    }

    /// Does what stock's join would, then puts this operator back in its place.
    fn try_swapping_with_projection(
        &self,
        projection: &ProjectionExec,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        // Our filters, and a salt that must stay the last column, are tied to the inputs as they are.
        if self.join.filters.iter().next().is_some() || self.join.policy.salting.is_some() {
            return Ok(None);
        }
        let Some(swapped) = self.join.definition.try_swapping_with_projection(projection)? else {
            return Ok(None);
        };
        let ours = |plan: &Arc<dyn ExecutionPlan>| {
            plan.downcast_ref::<HashJoinExec>().map(|join| self.redefine(join.builder())).transpose()
        };
        if let Some(join) = ours(&swapped)? {
            return Ok(Some(join));
        }
        let Some(join) = ours(swapped.children()[0])? else { return Ok(None) };
        swapped
            .replace_children(vec![join], ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
            .map(Some)
    }

    fn gather_filters_for_pushdown(
        &self,
        phase: FilterPushdownPhase,
        filters: Vec<PhysicalExprRef>,
        options: &ConfigOptions,
    ) -> Result<FilterDescription> {
        self.join.gather_filters(phase, &filters, K::PINNED, options)
    }

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        result: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let propagation = FilterPushdownPropagation::if_any(result.clone());
        Ok(match self.join.adopt_filters(&result.self_filters)? {
            Some((definition, filters)) => propagation.with_updated_node(self.rebuild(definition, filters)),
            None => propagation,
        })
    }
}
