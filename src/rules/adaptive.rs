//! Leaving the choice of strategy to run time.

use std::sync::Arc;

use datafusion::common::Result;

use super::candidate::{Candidate, Plan, Session, physical_rule, replace_joins};
use crate::adaptive::{AdaptiveJoinExec, Join};

/// Replaces every remaining hash or sort-merge join with an [`AdaptiveJoinExec`], which remembers
/// what was planned but pays for no sort or shuffle until it has seen that it must.
///
/// ```text
/// SortMergeJoinExec          AdaptiveJoinExec: planned=sort_merge
///   events            =>       events
///   users                      users
/// ```
///
/// It declines for unbounded inputs, a sort-merge join of inputs that are already sorted, a join
/// whose order saves a sort above it, and on a cluster. It runs last of our rules, and before
/// `EnsureRequirements`: after that, parents rely on the stock join's order and partitioning.
#[derive(Debug, Default)]
pub struct PlanAdaptiveJoin;

physical_rule!(PlanAdaptiveJoin, "plan_adaptive_join");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    if !session.plans_locally() || !session.config.adaptive {
        return Ok(plan);
    }
    replace_joins(plan, session, &|candidate| Ok(Some(adaptive(candidate))))
}

pub(super) fn adaptive(mut candidate: Candidate) -> Plan {
    candidate.fit_partitions();
    Arc::new(AdaptiveJoinExec::from_join(Join::new(candidate.definition, candidate.policy)))
}
