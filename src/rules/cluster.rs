//! Joins for a datafusion-distributed cluster.
//!
//! That engine cuts stages at hash repartitions, and broadcasts the left side of a `CollectLeft`
//! join. So the coordinator plans stock joins, with our salting nodes beneath them, and every choice
//! that tasks must agree on is made here, once.

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode, SortMergeJoinExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::candidate::{Candidate, Plan, Session};
use super::resolve::Resolved;
use crate::adaptive::{Algorithm, as_sort_merge};
use crate::hints::JoinHint;
use crate::kernel::Emit;
use crate::salt::{SaltLayout, Salting, salted_join};
use crate::side::{PerSide, Side};

const SET_UP: &str = "set the session up with `with_skew_join_coordinator` (feature `distributed`)";

/// Every task gets all of a broadcast side, so none can tell which of its rows matched anywhere.
fn can_broadcast(join: &HashJoinExec, side: Side) -> bool {
    Emit::of(*join.join_type()).keep[side].is_none()
}

/// Checks that a cluster can follow a hint.
pub(super) fn admit(
    candidate: &Candidate,
    side: Side,
    hint: &JoinHint,
    session: &Session,
) -> Result<(), String> {
    match hint {
        _ if session.config.cluster_tasks.is_none() => Err(format!("on a cluster, {SET_UP}")),
        JoinHint::Broadcast
            if candidate.definition.null_aware || !can_broadcast(&candidate.definition, side) =>
        {
            Err("a cluster can't broadcast a side whose rows the join keeps".to_owned())
        }
        _ => Ok(()),
    }
}

pub(super) fn plan_join(
    stock: Plan,
    mut candidate: Candidate,
    hints: &Resolved,
    session: &Session,
) -> Result<Plan> {
    let join = &candidate.definition;
    let sorted_input = join.children().iter().any(|child| child.output_ordering().is_some());
    let Some(tasks) = session.config.cluster_tasks else {
        // The engine's shuffle claims an order that it doesn't keep, and we can't ship the node
        // that would withdraw the claim.
        return match sorted_input && stock.is::<SortMergeJoinExec>() {
            true => plan_err!("a sort-merge join of sorted inputs can lose rows on a cluster: {SET_UP}"),
            false => Ok(stock),
        };
    };
    let partitions = session.options.execution.target_partitions;
    if join.null_aware || partitions == 1 {
        return Ok(stock);
    }
    let hint = hints.strategy.as_ref().map(|(hint, side, _)| (hint, *side));
    let build = match hint {
        Some((JoinHint::Broadcast, side)) => Some(side),
        Some(_) => None,
        None => cheap_to_broadcast(&candidate, hints.no_broadcast, tasks),
    };
    match build {
        Some(Side::Left) => {
            return join.builder().with_partition_mode(PartitionMode::CollectLeft).build_exec();
        }
        Some(Side::Right) => return join.swap_inputs(PartitionMode::CollectLeft),
        None => {}
    }

    let policy = &mut candidate.policy;
    policy.algorithm =
        if matches!(hint, Some((JoinHint::Merge, _))) { Algorithm::SortMerge } else { Algorithm::Hash };
    let mut layout = match Salting::ruled_out(session.config, partitions * tasks) {
        Some(salting) => SaltLayout::plain(salting),
        None => SaltLayout::choose(join, policy.known.clone(), session.config, partitions * tasks)?,
    };
    // A salting node hides its input's order, partitioning and size: DataFusion leaves out the shuffle of
    // inputs that it knows to be tiny, which is wrong once their scans are spread over tasks.
    let tiny = Side::BOTH
        .iter()
        .all(|side| policy.estimates[*side].size.is_some_and(|size| size.rows <= policy.batch_size));
    layout.salting.has_column |=
        sorted_input || tiny || session.options.optimizer.preserve_file_partitions > 0;
    salted_join(join, layout, partitions, policy.batch_size, |join| match policy.algorithm {
        Algorithm::Hash => Ok(Arc::new(join)),
        Algorithm::SortMerge => as_sort_merge(&join),
    })
}

/// A side that is small, and moves fewer bytes to all tasks than shuffling both sides would.
fn cheap_to_broadcast(candidate: &Candidate, forbidden: PerSide<bool>, tasks: usize) -> Option<Side> {
    let policy = &candidate.policy;
    let bytes = policy.estimates.map(|estimate| estimate.size.map(|size| size.bytes));
    let is_cheap = |side: &Side| {
        let planned =
            policy.config.broadcast_threshold.bytes().map(|bytes| bytes.min(policy.config.broadcast_cap()));
        let measured = policy.config.cluster_switch_limit().filter(|_| policy.estimates[*side].exact);
        let small = bytes[*side].zip(planned.max(measured)).is_some_and(|(bytes, limit)| bytes <= limit);
        let shuffled =
            bytes.left.zip(bytes.right).map_or(usize::MAX, |(left, right)| left.saturating_add(right));
        small && bytes[*side].is_some_and(|bytes| bytes.saturating_mul(tasks) <= shuffled)
    };
    let allowed = Side::BOTH
        .into_iter()
        .filter(|side| !forbidden[*side] && can_broadcast(&candidate.definition, *side));
    allowed.filter(is_cheap).min_by_key(|side| bytes[*side])
}
