//! Broadcast by statistics.

use std::sync::Arc;

use datafusion::common::Result;

use super::candidate::{Candidate, Plan, Session, physical_rule, replace_joins};
use crate::adaptive::{BroadcastHashJoinExec, Join};
use crate::side::{PerSide, Side};

/// Plans a hash or sort-merge join as a broadcast when one side's estimate is at or below
/// `skewjoin.broadcast_threshold`.
///
/// ```text
/// SortMergeJoinExec          BroadcastHashJoinExec: planned=broadcast(right)
///   events            =>       events
///   countries                  countries
/// ```
///
/// It declines where [`PlanAdaptiveJoin`](crate::PlanAdaptiveJoin) does. It must run after
/// `join_selection` and before `EnsureRequirements`, while no sort or shuffle has been placed.
#[derive(Debug, Default)]
pub struct SelectBroadcastJoin;

physical_rule!(SelectBroadcastJoin, "select_broadcast_join");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    if !session.plans_locally() {
        return Ok(plan);
    }
    replace_joins(plan, session, &|candidate| {
        let side = candidate.small_side(PerSide::new(true, true));
        Ok(side.map(|side| broadcast(candidate, side, session)))
    })
}

/// A join that starts as a broadcast of `side`.
pub(super) fn broadcast(mut candidate: Candidate, side: Side, session: &Session) -> Plan {
    let (policy, config) = (&mut candidate.policy, session.config);
    policy.first = side;
    if config.adaptive && !policy.forced {
        let planned = config.broadcast_threshold.bytes().map(|bytes| bytes.min(config.broadcast_cap()));
        policy.limits[side] = policy.limits[side].max(planned);
    } else {
        let cap = if candidate.definition.null_aware { usize::MAX } else { config.broadcast_cap() };
        policy.limits = PerSide::with(side, Some(cap), None);
    }
    candidate.fit_partitions();
    Arc::new(BroadcastHashJoinExec::from_join(Join::new(candidate.definition, candidate.policy)))
}
