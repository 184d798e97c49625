//! The stock joins that a rule may replace, and putting ours in their place.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_plan::joins::SortMergeJoinExec;
use datafusion::physical_plan::{ExecutionPlanProperties, StatisticsArgs, StatisticsContext};

use super::estimate::estimate;
use super::session::Session;
use super::subqueries::BestMatch;
use super::widen::widen;
use crate::join::{Algorithm, Choice, JoinDefinition, Limit, Plan, PlannedStrategy, Planning};
use crate::operators::{Join, JoinGraphExec, NarrowExec};
use crate::salt::KeyProfile;
use crate::side::{PerSide, Side};

/// A join of bounded inputs.
pub(super) struct Candidate {
    pub definition: JoinDefinition,
    pub planning: Planning,
    /// Allows whatever the settings do.
    pub choice: Choice,
    /// What is known beforehand about each side's keys.
    pub known: PerSide<KeyProfile>,
    pub surroundings: Surroundings,
}

/// The nodes that make a join give what the stock join did, where their definitions differ.
pub(super) struct Surroundings {
    /// The schema to go back to, if the inputs were widened.
    narrow: Option<SchemaRef>,
    best_match: Option<BestMatch>,
}

impl Surroundings {
    pub fn around(self, mut join: Plan) -> Result<Plan> {
        if let Some(schema) = self.narrow {
            join = Arc::new(NarrowExec::new(join, schema));
        }
        self.best_match.map_or(Ok(Arc::clone(&join)), |best_match| best_match.above(join))
    }
}

impl Candidate {
    pub fn of(plan: &Plan, session: &Session) -> Result<Option<Self>> {
        let Some(mut definition) =
            JoinDefinition::of_stock(plan)?.filter(|_| !plan.boundedness().is_unbounded())
        else {
            return Ok(None);
        };
        let best_match = BestMatch::take(&mut definition)?;
        let estimates =
            PerSide::try_from_fn(|side| estimate(&definition.inputs[side], session.registry.as_ref()))?;
        let narrow = widen(&mut definition)?;
        let planning = Planning::new(session.options, estimates);
        let choice = Choice {
            first: planning.smaller_side(),
            limits: PerSide::from_fn(|_| Limit::observed(session.config)),
            otherwise: if plan.is::<SortMergeJoinExec>() { Algorithm::SortMerge } else { Algorithm::HASH },
        };
        let surroundings = Surroundings { narrow, best_match };
        Ok(Some(Self { definition, planning, choice, known: PerSide::default(), surroundings }))
    }

    /// The lighter side, if its estimate is within the threshold and it may be broadcast.
    pub fn small_side(&self, allowed: PerSide<bool>) -> Option<Side> {
        let limit = Limit::planned(&self.planning.config);
        let is_small = |side: &Side| {
            allowed[*side] && self.planning.estimates[*side].size.is_some_and(|size| limit.admits(size.bytes))
        };
        [self.choice.first, self.choice.first.other()].into_iter().find(is_small)
    }

    /// Our operator, with the strategy that `planned` makes of the choice.
    pub fn plan(mut self, planned: fn(Choice) -> PlannedStrategy) -> Result<Plan> {
        let mut choice = self.choice;
        let forbids_all = choice.limits == PerSide::new(Limit::Never, Limit::Never);
        if !self.definition.condition.can_shuffle() {
            choice.limits = choice
                .limits
                .map(|limit| if limit == Limit::Never && !forbids_all { limit } else { Limit::Memory });
        } else if forbids_all {
            return self.plan_as(PlannedStrategy::Shuffle(choice.otherwise));
        }
        // Gives up the output partitions that even the largest possible result couldn't fill.
        let rows = most_rows(&self.definition.inputs.left).zip(most_rows(&self.definition.inputs.right));
        let few = self.planning.batch_size.saturating_mul(8);
        if rows.is_some_and(|(left, right)| left.max(1).saturating_mul(right.max(1)) <= few) {
            self.planning.partitions = 1;
        }
        self.plan_as(planned(choice))
    }

    fn plan_as(self, strategy: PlannedStrategy) -> Result<Plan> {
        let mut join = Join::new(self.definition, strategy, self.planning);
        join.known = self.known;
        self.surroundings.around(join.into_plan()?)
    }
}

/// The product of the exact sizes of the tables that a plan reads.
fn most_rows(plan: &Plan) -> Option<usize> {
    if plan.children().is_empty() {
        let rows = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new()).ok()?.num_rows;
        return rows.get_value().copied().filter(|_| rows.is_exact() == Some(true));
    }
    plan.children()
        .into_iter()
        .try_fold(1usize, |product, child| product.checked_mul(most_rows(child)?.max(1)))
}

/// Offers `replace` each candidate, from the top down.
pub(super) fn replace_joins(
    plan: Plan,
    session: &Session,
    replace: impl Fn(Candidate) -> Result<Option<Plan>>,
) -> Result<Plan> {
    let replaced = plan.transform_down(|node| {
        let replacement = Candidate::of(&node, session)?.map(&replace).transpose()?.flatten();
        Ok(replacement.map_or(Transformed::no(node), Transformed::yes))
    });
    replaced.data()
}

/// Whether the plan has a join, ours or DataFusion's.
pub(super) fn has_join(plan: &Plan) -> Result<bool> {
    plan.exists(|node| Ok(node.name().ends_with("JoinExec") || node.is::<JoinGraphExec>()))
}
