//! Leaving the choice of strategy to run time.

use datafusion::common::Result;

use super::candidate::replace_joins;
use super::session::{Session, physical_rule};
use crate::join::{Plan, PlannedStrategy};

/// Replaces every remaining join with an [`AdaptiveJoinExec`](crate::AdaptiveJoinExec), which remembers
/// what was planned but pays for no sort or shuffle until it has seen that it must.
///
/// ```text
/// SortMergeJoinExec          AdaptiveJoinExec: planned=sort_merge
///   events            =>       events
///   users                      users
/// ```
///
/// It declines for unbounded inputs, and on a cluster. It runs before `EnsureRequirements`: after
/// that, parents rely on the stock join's order and partitioning.
#[derive(Debug, Default)]
pub struct PlanAdaptiveJoin;

physical_rule!(PlanAdaptiveJoin, "plan_adaptive_join");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    if !session.plans_locally() {
        return Ok(plan);
    }
    replace_joins(plan, session, |candidate| candidate.plan(PlannedStrategy::Adaptive).map(Some))
}
