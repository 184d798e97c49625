//! From markers to fixed strategies.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;

use super::adaptive::adaptive;
use super::broadcast::broadcast;
use super::candidate::{Candidate, Plan, Session, hash_float_keys, physical_rule};
use super::hint_notes::HintNotesExec;
use super::resolve::{Resolved, Wish, resolve};
use super::{cluster, nested_loop};
use crate::adaptive::{Algorithm, Estimate, can_sort_merge};
use crate::hints::{JoinHint, Marker, Message};
use crate::salt::{KeyProfile, KnownKeys};
use crate::side::{PerSide, Side};

/// Gives each hint to the nearest join above it, fixes that join's strategy, and removes the hint's
/// marker from the plan.
///
/// ```text
/// HashJoinExec                          HintNotesExec: BROADCAST(u): applied
///   events                        =>      BroadcastHashJoinExec: planned=broadcast(right)
///   FilterExec: <marker: BROADCAST(u)>      events
///     users                                 users
/// ```
///
/// A hint that can't be followed is logged as a warning. On a cluster, where the other rules stand
/// aside, this one plans every join. It runs right after `join_selection`, so that markers are gone
/// before filters are pushed down.
#[derive(Debug, Default)]
pub struct ApplyJoinHints;

physical_rule!(ApplyJoinHints, "apply_join_hints");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    let on_cluster = session.config.enabled && session.is_cluster();
    if !on_cluster && !plan.exists(|node| Ok(Marker::of_exec(node.as_ref()).is_some()))? {
        return Ok(plan);
    }
    let mut notes = Notes::default();
    let plan = visit(plan, session, &mut notes)?;
    let shippable = !session.is_cluster() || session.config.cluster_tasks.is_some();
    Ok(if notes.0.is_empty() || !shippable { plan } else { Arc::new(HintNotesExec::new(plan, notes.0)) })
}

/// What became of each hint.
#[derive(Default)]
struct Notes(Vec<String>);

impl Notes {
    fn add(&mut self, hint: &str, ignored: Option<&str>) {
        self.0.push(match ignored {
            None => format!("{hint}: applied"),
            Some(why) => {
                log::warn!("hint {hint} is ignored: {why}");
                format!("{hint}: ignored, {why}")
            }
        });
    }
}

/// A marker, with the names that the join's keys have where it stood.
type Found = (Marker, Vec<Option<String>>);

fn column_name(expr: &PhysicalExprRef) -> Option<String> {
    match expr.downcast_ref::<CastExpr>() {
        Some(cast) => column_name(cast.expr()),
        None => expr.downcast_ref::<Column>().map(|column| column.name().to_owned()),
    }
}

/// Removes the markers between `plan` and the next join or union beneath it, outermost first.
fn take_markers(plan: &Plan, mut keys: Vec<Option<String>>, found: &mut Vec<Found>) -> Result<Plan> {
    let [child] = plan.children()[..] else { return Ok(Arc::clone(plan)) };
    if let Some(markers) = Marker::of_exec(plan.as_ref()) {
        found.extend(markers.into_iter().map(|marker| (marker, keys.clone())));
        return take_markers(child, keys, found);
    }
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let source =
            |name: &String| column_name(&projection.expr().iter().find(|expr| expr.alias == *name)?.expr);
        keys = keys.iter().map(|key| key.as_ref().and_then(source)).collect();
    } else if plan.is::<AggregateExec>() {
        keys.fill(None);
    }
    replace_children_if_necessary(Arc::clone(plan), vec![take_markers(child, keys, found)?])
}

fn visit(plan: Plan, session: &Session, notes: &mut Notes) -> Result<Plan> {
    let on = plan.downcast_ref::<HashJoinExec>().map(HashJoinExec::on);
    let on = on.or(plan.downcast_ref::<SortMergeJoinExec>().map(SortMergeJoinExec::on));
    if on.is_none() && !plan.is::<NestedLoopJoinExec>() && !plan.is::<CrossJoinExec>() {
        if let Some(markers) = Marker::of_exec(plan.as_ref()) {
            for marker in markers {
                match &marker.message {
                    Message::Hint(..) => notes.add(&marker.text, Some("it reaches no join")),
                    Message::Ignored(why) => notes.add(&marker.text, Some(why)),
                    Message::Keys(_) | Message::Measured(_) => {}
                }
            }
            return visit(Arc::clone(plan.children()[0]), session, notes);
        }
        let children = plan.children().into_iter().map(|child| visit(Arc::clone(child), session, notes));
        let children = children.collect::<Result<_>>()?;
        return replace_children_if_necessary(plan, children);
    }
    let mut found = PerSide::<Vec<Found>>::default();
    let mut children = Vec::new();
    for (side, child) in Side::BOTH.into_iter().zip(plan.children()) {
        let keys =
            on.unwrap_or_default().iter().map(|(left, right)| column_name(PerSide::new(left, right)[side]));
        children.push(visit(take_markers(child, keys.collect(), &mut found[side])?, session, notes)?);
    }
    plan_join(replace_children_if_necessary(plan, children)?, found, session, notes)
}

fn plan_join(plan: Plan, found: PerSide<Vec<Found>>, session: &Session, notes: &mut Notes) -> Result<Plan> {
    if found.left.is_empty() && found.right.is_empty() && !session.is_cluster() {
        return Ok(plan);
    }
    let mut candidate = Candidate::of(&plan, session)?;
    let mut wishes = Vec::new();
    for side in Side::BOTH {
        for (marker, keys) in &found[side] {
            match (&marker.message, &mut candidate) {
                (Message::Ignored(why), _) => notes.add(&marker.text, Some(why)),
                (Message::Hint(hint, known), _) => {
                    let ignored =
                        admit(&plan, candidate.as_mut(), (side, keys), hint, known.as_deref(), session).err();
                    wishes.push(Wish { side, hint: hint.clone(), text: marker.text.clone(), ignored });
                }
                (Message::Keys(known), Some(candidate)) if candidate.policy.known[side].rows() == 0 => {
                    candidate.policy.known[side] = profile(known, candidate, side, keys).unwrap_or_default();
                }
                (Message::Measured(size), Some(candidate)) => {
                    candidate.policy.estimates[side] = Estimate { size: *size, exact: true }
                }
                _ => {}
            }
        }
    }
    // `join_selection` has put the smaller side of a nested loop on the left.
    let resolved =
        resolve(&mut wishes, candidate.as_ref().map_or(Side::Left, |candidate| candidate.policy.first));
    wishes.iter().for_each(|wish| notes.add(&wish.text, wish.ignored.as_deref()));
    match (candidate, &resolved.strategy) {
        (Some(candidate), Some((JoinHint::ShuffleReplicateNl, ..))) => {
            nested_loop::from_equi_join(&candidate.definition)
        }
        (Some(candidate), _) if session.is_cluster() => {
            cluster::plan_join(hash_float_keys(plan, session)?, candidate, &resolved, session)
        }
        (Some(candidate), _) => Ok(follow(candidate, resolved, session).unwrap_or(plan)),
        (None, Some((JoinHint::Broadcast, Side::Right, _))) => nested_loop::swap(plan),
        (None, None) if resolved.no_broadcast == PerSide::new(true, false) => nested_loop::swap(plan),
        (None, _) => Ok(plan),
    }
}

/// Checks that the join can follow a hint, and notes the keys that the hint declares.
fn admit(
    plan: &Plan,
    candidate: Option<&mut Candidate>,
    (side, keys): (Side, &[Option<String>]),
    hint: &JoinHint,
    known: Option<&KnownKeys>,
    session: &Session,
) -> Result<(), String> {
    let require = |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(otherwise.to_owned()) };
    let Some(candidate) = candidate else {
        require(keys.is_empty(), "this join is left to DataFusion's own operator")?;
        let inner =
            plan.downcast_ref::<NestedLoopJoinExec>().is_none_or(|join| *join.join_type() == JoinType::Inner);
        return match hint {
            JoinHint::Broadcast | JoinHint::NoBroadcast => Ok(()),
            JoinHint::ShuffleReplicateNl => require(inner, "it applies to inner joins only"),
            _ => Err("the join has no equality".to_owned()),
        };
    };
    if session.is_cluster() {
        cluster::admit(candidate, side, hint, session)?;
    }
    require(!candidate.definition.null_aware || *hint == JoinHint::Broadcast, "NOT IN can't be shuffled")?;
    match hint {
        JoinHint::ShuffleReplicateNl => {
            require(*candidate.definition.join_type() == JoinType::Inner, "it applies to inner joins only")
        }
        JoinHint::Merge => {
            require(can_sort_merge(&candidate.definition), "DataFusion can't merge keys of this type")
        }
        JoinHint::Skew { columns, .. } if !columns.is_empty() => {
            positions(columns, keys)?;
            if let Some(known) = known.filter(|_| candidate.policy.known[side].rows() == 0) {
                candidate.policy.known[side] = profile(known, candidate, side, keys)?;
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Where each of the join's keys is among `columns`.
fn positions(columns: &[String], keys: &[Option<String>]) -> Result<Vec<usize>, String> {
    let position = |key: &Option<String>| {
        columns.iter().position(|column| key.as_ref().is_some_and(|key| key.eq_ignore_ascii_case(column)))
    };
    let positions: Option<Vec<usize>> = keys.iter().map(position).collect();
    positions
        .filter(|positions| positions.len() == columns.len())
        .ok_or(format!("the join's key isn't ({})", columns.join(", ")))
}

/// The known keys in the order and the types of the join's own.
fn profile(
    known: &KnownKeys,
    candidate: &Candidate,
    side: Side,
    keys: &[Option<String>],
) -> Result<KeyProfile, String> {
    let (join, positions) = (&candidate.definition, positions(&known.columns, keys)?);
    let schema = PerSide::new(join.left(), join.right())[side].schema();
    let types = join.on().iter().map(|(left, right)| PerSide::new(left, right)[side].data_type(&schema));
    let arranged = types
        .collect::<Result<Vec<_>>>()
        .and_then(|types| known.profile.arranged(positions.into_iter().zip(types)));
    arranged.map_err(|error| format!("a value doesn't fit the key: {}", error.strip_backtrace()))
}

/// `None` leaves the join to the rules that follow.
fn follow(mut candidate: Candidate, resolved: Resolved, session: &Session) -> Option<Plan> {
    let policy = &mut candidate.policy;
    if let Some((hint, side, text)) = resolved.strategy {
        policy.hint = Some(text);
        match hint {
            JoinHint::Broadcast => {
                policy.forced = true;
                return Some(broadcast(candidate, side, session));
            }
            JoinHint::Merge => policy.algorithm = Algorithm::SortMerge,
            JoinHint::ShuffleHash => (policy.algorithm, policy.shuffle_build) = (Algorithm::Hash, Some(side)),
            _ => {}
        }
        policy.limits = PerSide::new(None, None);
        return Some(adaptive(candidate));
    }
    for side in Side::BOTH.into_iter().filter(|side| resolved.no_broadcast[*side]) {
        policy.limits[side] = None;
        policy.first = side.other();
        policy.hint = Some(JoinHint::NoBroadcast.to_string());
    }
    let hinted = policy.hint.is_some();
    match candidate.small_side(resolved.no_broadcast.map(|forbidden| !forbidden)) {
        Some(side) => hinted.then(|| broadcast(candidate, side, session)),
        None => (hinted || candidate.policy.must_shuffle()).then(|| adaptive(candidate)),
    }
}
