//! What all three join operators hold.

use std::sync::{Arc, OnceLock};

use datafusion::common::{Result, Statistics};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::equivalence::ProjectionMapping;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, StatisticsArgs};

use super::exec::{AdaptiveJoinExec, BroadcastHashJoinExec, ShuffleJoinExec};
use crate::driver::{Shuffle, Stats};
use crate::filters::DynamicFilters;
use crate::fold::Folding;
use crate::join::{JoinDefinition, Plan, PlannedStrategy, Planning};
use crate::salt::{KeyProfile, Salting, salted_join};
use crate::side::{PerSide, Side};

#[derive(Debug, Clone)]
pub(crate) struct Join {
    pub definition: JoinDefinition,
    pub strategy: PlannedStrategy,
    pub planning: Arc<Planning>,
    /// Whether each partition may run in a process of its own, and so can share no work.
    pub may_run_apart: bool,
    /// What is known beforehand about each side's keys.
    pub known: PerSide<KeyProfile>,
    /// For shuffled inputs: whether the last key is a salt, or why not.
    pub salting: Option<Salting>,
    pub filters: DynamicFilters,
    /// Set if the join may fold. It then gives these columns, which are made from the definition's.
    pub folding: Option<Arc<Folding>>,
    /// Whether a sort holds the output, and charges each batch for all that it keeps alive.
    pub feeds_sort: bool,
    pub(super) stats: Arc<Stats>,
    /// A stock join that is only asked for statistics: DataFusion keeps its estimator private.
    estimator: Arc<OnceLock<Plan>>,
}

impl Join {
    pub fn new(definition: JoinDefinition, strategy: PlannedStrategy, planning: Planning) -> Self {
        Self {
            definition,
            strategy,
            planning: Arc::new(planning),
            may_run_apart: false,
            known: PerSide::default(),
            salting: None,
            filters: DynamicFilters::default(),
            folding: None,
            feeds_sort: false,
            stats: Arc::default(),
            estimator: Arc::default(),
        }
    }

    /// The join of any of the three operators.
    pub fn of(plan: &dyn ExecutionPlan) -> Option<&Self> {
        let broadcast = plan.downcast_ref::<BroadcastHashJoinExec>().map(|exec| &exec.join);
        let adaptive = || plan.downcast_ref::<AdaptiveJoinExec>().map(|exec| &exec.join);
        broadcast.or_else(adaptive).or_else(|| plan.downcast_ref::<ShuffleJoinExec>().map(|exec| &exec.join))
    }

    /// The operator that goes with the strategy.
    pub fn into_plan(self) -> Result<Plan> {
        Ok(match self.strategy {
            PlannedStrategy::Broadcast(_) | PlannedStrategy::Lanes(_) => {
                Arc::new(BroadcastHashJoinExec::try_new(self)?)
            }
            PlannedStrategy::Adaptive(_) | PlannedStrategy::Shuffle(_) => {
                Arc::new(AdaptiveJoinExec::try_new(self)?)
            }
            PlannedStrategy::Copartitioned(_) => Arc::new(ShuffleJoinExec::try_new(self)?),
        })
    }

    pub fn name(&self) -> &'static str {
        match self.strategy {
            PlannedStrategy::Broadcast(_) | PlannedStrategy::Lanes(_) => BroadcastHashJoinExec::static_name(),
            PlannedStrategy::Adaptive(_) | PlannedStrategy::Shuffle(_) => AdaptiveJoinExec::static_name(),
            PlannedStrategy::Copartitioned(_) => ShuffleJoinExec::static_name(),
        }
    }

    /// A copy that hasn't run, for other inputs with the same columns.
    pub fn with_inputs(&self, inputs: PerSide<Plan>) -> Self {
        Self {
            definition: JoinDefinition { inputs, ..self.definition.clone() },
            stats: Arc::default(),
            ..self.clone()
        }
    }

    /// A copy that hasn't run, for other inputs and outputs.
    pub fn redefined(&self, definition: JoinDefinition) -> Self {
        let (stats, estimator) = Default::default();
        Self { definition, stats, estimator, ..self.clone() }
    }

    /// The column of an input that holds its salts.
    pub fn salt(&self, side: Side) -> Option<usize> {
        let key = self
            .definition
            .condition
            .keys
            .last()
            .filter(|_| self.salting.as_ref().is_some_and(|salting| salting.has_column))?;
        key.exprs[side].downcast_ref::<Column>().map(Column::index)
    }

    /// For each output column, the input column that a filter on it may be moved to.
    pub fn columns(&self) -> Vec<Option<(Side, usize)>> {
        self.folding
            .as_ref()
            .map_or_else(|| self.definition.columns(), |folding| folding.columns(&self.definition))
    }

    pub(super) fn equivalences(&self) -> Result<EquivalenceProperties> {
        let known = self.definition.equivalences(self.ordered_side())?;
        let Some(folding) = &self.folding else { return Ok(known) };
        let needed = ProjectionMapping::from_indices(&folding.needed(&self.definition), known.schema())?;
        Ok(known.project(&needed, Arc::clone(&folding.schema)))
    }

    pub fn partitions(&self) -> usize {
        let of = |side: Side| self.definition.inputs[side].output_partitioning().partition_count();
        match self.strategy {
            PlannedStrategy::Copartitioned(_) => of(Side::Left),
            PlannedStrategy::Lanes(choice) => of(choice.first.other()),
            _ => self.planning.partitions,
        }
    }

    /// The input whose order each partition keeps.
    pub fn ordered_side(&self) -> Option<Side> {
        let PlannedStrategy::Lanes(choice) = self.strategy else { return None };
        Some(choice.first.other()).filter(|probe| self.definition.inputs[*probe].output_ordering().is_some())
    }

    /// Nothing is exact: rows are dropped, repeated and padded.
    pub(super) fn statistics(&self, inputs: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Statistics> {
        let JoinDefinition { projection, fetch, .. } = &self.definition;
        let estimator = match self.estimator.get() {
            Some(estimator) => estimator,
            None => {
                let inputs =
                    self.definition.input_schemas().map(|schema| Arc::new(EmptyExec::new(schema)) as Plan);
                let whole =
                    JoinDefinition { inputs, projection: None, fetch: None, ..self.definition.clone() };
                let stock = whole.to_stock()?;
                self.estimator.get_or_init(|| stock)
            }
        };
        let statistics = Arc::unwrap_or_clone(estimator.statistics_from_inputs(inputs, args)?);
        let mut statistics = statistics.project(projection.as_ref()).with_fetch(*fetch, 0, 1)?.to_inexact();
        if let Some(folding) = &self.folding {
            statistics = statistics.project(Some(&folding.needed(&self.definition)));
            statistics.column_statistics.resize_with(folding.schema.fields().len(), Default::default);
        }
        Ok(statistics)
    }
}

/// A shuffle of both inputs under a [`ShuffleJoinExec`], and the record of that join.
pub(crate) fn plan_shuffle(
    Shuffle { join, algorithm, planning, layout, known }: Shuffle,
) -> Result<(Plan, Arc<Stats>)> {
    let (salting, stats) = (Some(layout.salting.clone()), Arc::<Stats>::default());
    let plan = salted_join(&join, layout, planning.partitions, planning.batch_size, |shuffled| {
        let join = Join::new(shuffled, PlannedStrategy::Copartitioned(algorithm), planning);
        Join { salting, known, stats: Arc::clone(&stats), ..join }.into_plan()
    })?;
    Ok((plan, stats))
}
