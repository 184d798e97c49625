//! Broadcast by statistics.

use datafusion::common::Result;

use super::candidate::{Candidate, replace_joins};
use super::session::{Session, physical_rule};
use crate::join::{Limit, Plan, PlannedStrategy};
use crate::side::{PerSide, Side};

/// Plans a join as a broadcast when one side's estimate is at or below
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
    replace_joins(plan, session, |candidate| {
        let side = candidate.small_side(PerSide::new(true, true));
        side.map(|side| broadcast(candidate, side, session)).transpose()
    })
}

/// A join that starts as a broadcast of `side`.
pub(super) fn broadcast(mut candidate: Candidate, side: Side, session: &Session) -> Result<Plan> {
    let (choice, config) = (&mut candidate.choice, session.config);
    choice.first = side;
    if config.adaptive && candidate.planning.fixing_hint().is_none() {
        choice.limits[side] = choice.limits[side].max(Limit::planned(config));
    } else {
        choice.limits = PerSide::with(side, Limit::cap(config), Limit::Never);
    }
    let lanes = !session.options.execution.enable_file_stream_work_stealing
        && candidate.definition.allows_lanes(side);
    candidate.plan(if lanes { PlannedStrategy::Lanes } else { PlannedStrategy::Broadcast })
}
