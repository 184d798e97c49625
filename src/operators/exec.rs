//! The join operators as plan nodes.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{JoinType, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{Distribution, Partitioning, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::joins::utils::{JoinFilter, JoinOn};
use datafusion::physical_plan::metrics::{BaselineMetrics, MetricsSet};
use datafusion::physical_plan::projection::{EmbeddedProjection, ProjectionExec, try_embed_projection};
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan,
    InputDistributionRequirements, PlanProperties, ReplaceChildrenOptions, StatisticsArgs,
    apply_expression_roots,
};

use super::deliver::deliver;
use super::join::Join;
use super::launch::{Launcher, start};
use crate::join::{JoinDefinition, Plan, PlannedStrategy};
use crate::report::JoinReport;
use crate::side::{PerSide, Side};

/// A join that starts as a broadcast of the side that statistics or a hint chose: that side is
/// built once, on all cores, into a table that every partition probes. If the side proves too
/// large, it goes on as an [`AdaptiveJoinExec`] would.
pub type BroadcastHashJoinExec = JoinExec<kind::Broadcast>;

/// A join that reads its inputs until one proves the smaller, and broadcasts that one. It spills if
/// memory runs out, and shuffles, with hot keys salted, where settings or hints forbid a broadcast.
pub type AdaptiveJoinExec = JoinExec<kind::Adaptive>;

/// A join of inputs that are partitioned alike, one pair of partitions at a time: by hash or by
/// sort-merge, spilling if need be.
pub type ShuffleJoinExec = JoinExec<kind::Shuffle>;

/// Makes the three operators types of their own, for `downcast_ref`.
mod kind {
    pub trait Kind: std::fmt::Debug + Send + Sync + 'static {
        const NAME: &'static str;
    }

    #[derive(Debug)]
    pub struct Broadcast;

    #[derive(Debug)]
    pub struct Adaptive;

    #[derive(Debug)]
    pub struct Shuffle;

    impl Kind for Broadcast {
        const NAME: &'static str = "BroadcastHashJoinExec";
    }

    impl Kind for Adaptive {
        const NAME: &'static str = "AdaptiveJoinExec";
    }

    impl Kind for Shuffle {
        const NAME: &'static str = "ShuffleJoinExec";
    }
}

use kind::Kind;

/// A join on this crate's kernel. The optimizer rules create it, as one of
/// [`BroadcastHashJoinExec`], [`AdaptiveJoinExec`] and [`ShuffleJoinExec`].
///
/// Its properties tell whether it keeps an input's order. Each partition can be executed once; run
/// a plan again through DataFusion's `reset_plan_states`.
#[derive(Debug)]
pub struct JoinExec<K> {
    pub(super) join: Join,
    properties: Arc<PlanProperties>,
    launcher: Launcher,
    kind: PhantomData<K>,
}

impl<K: Kind> JoinExec<K> {
    pub(super) fn try_new(join: Join) -> Result<Self> {
        let properties = PlanProperties::new(
            join.equivalences()?,
            Partitioning::UnknownPartitioning(join.partitions()),
            EmissionType::Both,
            Boundedness::Bounded,
        );
        Ok(Self::with_properties(
            join,
            Arc::new(properties.with_scheduling_type(SchedulingType::NonCooperative)),
        ))
    }

    fn with_properties(join: Join, properties: Arc<PlanProperties>) -> Self {
        Self { join, properties, launcher: Launcher::default(), kind: PhantomData }
    }

    /// The type of the join, with its inputs in the order of `children()`.
    pub fn join_type(&self) -> JoinType {
        self.join.definition.join_type
    }

    /// The keys: for each, an expression of the left input and one of the right.
    pub fn on(&self) -> JoinOn {
        self.join.definition.condition.key_pairs()
    }

    /// The rest of the condition.
    pub fn filter(&self) -> Option<&JoinFilter> {
        self.join.definition.condition.filter.as_ref()
    }

    /// What the join was planned as and, once it has run, what it did.
    pub fn report(&self) -> JoinReport {
        self.join.report_with_tables()
    }

    fn redefined(&self, change: impl FnOnce(&mut JoinDefinition)) -> Join {
        let mut join = self.join.with_inputs(self.join.definition.inputs.clone());
        change(&mut join.definition);
        join
    }
}

impl<K: Kind> EmbeddedProjection for JoinExec<K> {
    fn with_projection(&self, kept: Option<Vec<usize>>) -> Result<Self> {
        let columns = self.join.definition.columns();
        let kept = kept.map_or(columns.clone(), |kept| kept.iter().map(|index| columns[*index]).collect());
        Self::try_new(self.redefined(|definition| definition.select(&kept)))
    }
}

impl<K: Kind> DisplayAs for JoinExec<K> {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        super::display::fmt(&self.join, &self.join.report(), format, f)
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

    fn children(&self) -> Vec<&Plan> {
        Side::BOTH.map(|side| &self.join.definition.inputs[side]).into()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        let by_key = |side| Distribution::KeyPartitioned(self.join.definition.condition.key_exprs(side));
        match self.join.strategy {
            PlannedStrategy::Copartitioned(_) => {
                InputDistributionRequirements::co_partitioned(Side::BOTH.map(by_key).into())
            }
            _ => InputDistributionRequirements::new(vec![Distribution::UnspecifiedDistribution; 2]),
        }
    }

    /// Where workers take batches from any input partition, dealing them out first gains nothing.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        let benefits = |side: Side| match self.join.strategy {
            PlannedStrategy::Copartitioned(_) => true,
            PlannedStrategy::Lanes(choice) => side != choice.first,
            _ => false,
        };
        Side::BOTH.map(benefits).into()
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(
            self.join.definition.condition.exprs().into_iter().chain(self.dynamic_expressions_produced()),
            f,
        )
    }

    fn dynamic_expressions_produced(&self) -> Vec<PhysicalExprRef> {
        self.join.filters.iter().map(|filter| Arc::clone(filter) as _).collect()
    }

    fn replace_children(
        self: Arc<Self>,
        children: Vec<Plan>,
        options: ReplaceChildrenOptions,
    ) -> Result<Plan> {
        let [left, right] = take_function_args(K::NAME, children)?;
        let join = self.join.with_inputs(PerSide::new(left, right));
        Ok(Arc::new(match options.children_properties {
            ChildrenPropertiesMode::Keep => Self::with_properties(join, Arc::clone(&self.properties)),
            ChildrenPropertiesMode::Recompute => Self::try_new(join)?,
        }))
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        self.replace_children(children, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = self.launcher.launch(K::NAME, partition, || start(&self.join, self.schema(), &context))?;
        let metrics = BaselineMetrics::new(&self.join.stats.metrics, partition);
        Ok(deliver(rows, self.schema(), context.session_config().batch_size(), self.fetch(), metrics))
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
        Ok(Arc::new(match args.partition() {
            None => self.join.statistics(inputs, args)?,
            Some(_) => Statistics::new_unknown(&self.schema()),
        }))
    }

    fn fetch(&self) -> Option<usize> {
        self.join.definition.fetch
    }

    fn with_fetch(&self, limit: Option<usize>) -> Option<Plan> {
        let join = self.redefined(|definition| definition.fetch = limit);
        Some(Arc::new(Self::with_properties(join, Arc::clone(&self.properties))))
    }

    fn try_swapping_with_projection(&self, projection: &ProjectionExec) -> Result<Option<Plan>> {
        if self.join.folding.is_some() { Ok(None) } else { try_embed_projection(projection, self) }
    }
}
