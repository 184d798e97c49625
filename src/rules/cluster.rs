//! Joins for a datafusion-distributed cluster.
//!
//! That engine cuts stages at hash repartitions, and at the broadcasts that our coordinator puts
//! beneath each join in lanes. Every choice that tasks must agree on is made here, once.

use datafusion::common::{Result, plan_err};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::{CrossJoinExec, SortMergeJoinExec};

use super::candidate::Candidate;
use super::session::Session;
use crate::driver::Shuffle;
use crate::hints::{JoinHint, Resolved};
use crate::join::{Algorithm, Choice, JoinDefinition, Limit, Plan, PlannedStrategy};
use crate::operators::plan_shuffle;
use crate::salt::{SaltLayout, Salting};
use crate::side::{PerSide, Side};

const SET_UP: &str = "set the session up with `with_skew_join_coordinator` (feature `distributed`)";

/// Checks that a cluster can follow a hint.
pub(super) fn admit(
    candidate: &Candidate,
    side: Side,
    hint: &JoinHint,
    session: &Session,
) -> Result<(), String> {
    let join = &candidate.definition;
    match hint {
        _ if session.config.cluster_tasks.is_none() => Err(format!("on a cluster, {SET_UP}")),
        // Every task gets all of a broadcast side, so none can tell which of its rows matched anywhere.
        JoinHint::Broadcast if join.condition.can_shuffle() && !join.allows_lanes(side) => {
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
    let Some(tasks) = session.config.cluster_tasks else { return without_our_nodes(stock, candidate) };
    let (join, partitions) = (&candidate.definition, candidate.planning.partitions);
    let hint = hints.strategy.as_ref().map(|(hint, side, _)| (hint, *side));
    if stock.is::<CrossJoinExec>() && hint.is_none() {
        return Ok(stock);
    }
    if !join.condition.can_shuffle() || partitions == 1 {
        // The engine is told to give such a join's stage a single task.
        if let Some((JoinHint::Broadcast, side)) = hint {
            return super::broadcast::broadcast(candidate, side, session);
        }
        return candidate.plan(PlannedStrategy::Adaptive);
    }
    let build = match hint {
        Some((JoinHint::Broadcast, side)) => Some(side),
        Some(_) => None,
        None => cheap_to_broadcast(&candidate, hints.no_broadcast, tasks),
    };
    if let Some(build) = build {
        candidate.choice = Choice::build(build, false);
        return candidate.plan(PlannedStrategy::Lanes);
    }

    if hint.is_none_or(|(hint, _)| !matches!(hint, JoinHint::Merge | JoinHint::ShuffleHash)) {
        candidate.choice.otherwise = Algorithm::HASH;
    }
    let Candidate { definition: join, planning, choice, known, surroundings } = candidate;
    let mut layout = match Salting::ruled_out(session.config, partitions * tasks) {
        Some(salting) => SaltLayout::plain(salting),
        None => SaltLayout::choose(&join, known.clone(), session.config, partitions * tasks)?,
    };
    // A salting node hides its input's partitioning and size. DataFusion takes files that are split
    // by value for hash partitions, and leaves out the shuffle of inputs that it knows to be tiny.
    let is_tiny =
        |side: &Side| planning.estimates[*side].size.is_some_and(|size| size.rows <= planning.batch_size);
    layout.salting.has_column |=
        Side::BOTH.iter().all(is_tiny) || session.options.optimizer.preserve_file_partitions > 0;
    surroundings
        .around(plan_shuffle(Shuffle { join, algorithm: choice.otherwise, planning, layout, known })?.0)
}

/// For workers that can't decode our operators.
fn without_our_nodes(stock: Plan, Candidate { definition: join, .. }: Candidate) -> Result<Plan> {
    let sorted_input = Side::BOTH.iter().any(|side| join.inputs[*side].output_ordering().is_some());
    if sorted_input && stock.is::<SortMergeJoinExec>() {
        // The engine's shuffle claims an order that it doesn't keep.
        return plan_err!("a sort-merge join of sorted inputs can lose rows on a cluster: {SET_UP}");
    }
    if join.three_valued {
        return plan_err!("to use the value of IN (SELECT ...) on a cluster, {SET_UP}");
    }
    match JoinDefinition::of_stock(&stock)?.filter(|join| join.condition.is_null_aware()) {
        Some(not_in) => not_in.to_stock(),
        None => Ok(stock),
    }
}

/// A side that is small, and moves fewer bytes to all tasks than shuffling both sides would.
fn cheap_to_broadcast(candidate: &Candidate, forbidden: PerSide<bool>, tasks: usize) -> Option<Side> {
    let (config, estimates) = (&candidate.planning.config, candidate.planning.estimates);
    let bytes = estimates.map(|estimate| estimate.size.map(|size| size.bytes));
    let is_cheap = |side: &Side| {
        let measured = if estimates[*side].exact { Limit::observed_on_cluster(config) } else { Limit::Never };
        let limit =
            Limit::planned(config).max(measured).cheaper_than_shuffle(estimates[side.other()].size, tasks);
        bytes[*side].is_some_and(|bytes| limit.admits(bytes))
    };
    let allowed =
        Side::BOTH.into_iter().filter(|side| !forbidden[*side] && candidate.definition.allows_lanes(*side));
    allowed.filter(is_cheap).min_by_key(|side| bytes[*side])
}
