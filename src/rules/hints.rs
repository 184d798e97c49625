//! From markers to fixed strategies.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::projection::ProjectionExec;

use super::broadcast::broadcast;
use super::candidate::Candidate;
use super::cluster;
use super::cluster_order::reorder;
use super::session::{Session, physical_rule};
use crate::hints::{JoinHint, Marker, Message, Resolved, Wish, resolve};
use crate::join::{Algorithm, Estimate, Hinted, JoinDefinition, Limit, Plan, PlannedStrategy};
use crate::operators::HintNotesExec;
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
    let plan = if on_cluster && session.runs_our_nodes() && session.may_reorder() {
        reorder(plan, session)?
    } else {
        plan
    };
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
    let Some(join) = JoinDefinition::of_stock(&plan)? else {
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
    };
    let mut found = PerSide::<Vec<Found>>::default();
    let mut children = Vec::new();
    for (side, child) in Side::BOTH.into_iter().zip(plan.children()) {
        let keys = join.condition.key_exprs(side).iter().map(column_name).collect();
        children.push(visit(take_markers(child, keys, &mut found[side])?, session, notes)?);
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
                        admit(candidate.as_mut(), (side, keys), hint, known.as_deref(), session).err();
                    wishes.push(Wish { side, hint: hint.clone(), text: marker.text.clone(), ignored });
                }
                (Message::Keys(known), Some(candidate)) if candidate.known[side].rows() == 0 => {
                    candidate.known[side] = profile(known, candidate, side, keys).unwrap_or_default();
                }
                (Message::Measured(size), Some(candidate)) => {
                    candidate.planning.estimates[side] = Estimate { size: Some(*size), exact: true }
                }
                _ => {}
            }
        }
    }
    let resolved =
        resolve(&mut wishes, candidate.as_ref().map_or(Side::Left, |candidate| candidate.choice.first));
    wishes.iter().for_each(|wish| notes.add(&wish.text, wish.ignored.as_deref()));
    let Some(mut candidate) = candidate else { return Ok(plan) };
    candidate.planning.has_skew_hint =
        wishes.iter().any(|wish| matches!(wish.hint, JoinHint::Skew { .. }) && wish.ignored.is_none());
    candidate.planning.hint = match &resolved.strategy {
        Some((.., text)) => Some(Hinted::Fixed(text.clone())),
        None => (resolved.no_broadcast.left || resolved.no_broadcast.right).then_some(Hinted::NoBroadcast),
    };
    match resolved.strategy {
        Some((JoinHint::Merge, ..)) => candidate.choice.otherwise = Algorithm::SortMerge,
        Some((JoinHint::ShuffleHash, side, _)) => {
            candidate.choice.otherwise = Algorithm::Hash { build: Some(side) }
        }
        Some((JoinHint::ShuffleReplicateNl, ..)) => {
            let inputs = candidate.definition.input_schemas();
            candidate.definition.condition.demote_keys(&inputs, |_| true)?;
        }
        _ => {}
    }
    match session.is_cluster() {
        true => cluster::plan_join(plan, candidate, &resolved, session),
        false => Ok(follow(candidate, &resolved, session)?.unwrap_or(plan)),
    }
}

/// Checks that the join can follow a hint, and notes the keys that the hint declares.
fn admit(
    candidate: Option<&mut Candidate>,
    (side, keys): (Side, &[Option<String>]),
    hint: &JoinHint,
    known: Option<&KnownKeys>,
    session: &Session,
) -> Result<(), String> {
    let require = |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(otherwise.to_owned()) };
    let candidate = candidate.ok_or("a join of an unbounded input is left to DataFusion")?;
    if session.is_cluster() {
        cluster::admit(candidate, side, hint, session)?;
    }
    let condition = &candidate.definition.condition;
    match hint {
        JoinHint::Broadcast | JoinHint::NoBroadcast => Ok(()),
        JoinHint::ShuffleReplicateNl => {
            require(candidate.definition.join_type == JoinType::Inner, "it applies to inner joins only")
        }
        _ if condition.keys.is_empty() => Err("the join has no equality".to_owned()),
        _ if condition.is_null_aware() => Err("NOT IN can't be shuffled".to_owned()),
        JoinHint::Skew { columns, .. } if !columns.is_empty() => {
            positions(columns, keys)?;
            if let Some(known) = known.filter(|_| candidate.known[side].rows() == 0) {
                candidate.known[side] = profile(known, candidate, side, keys)?;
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
    let types = join.condition.keys.iter().map(|key| key.exprs[side].data_type(&join.inputs[side].schema()));
    let arranged = types
        .collect::<Result<Vec<_>>>()
        .and_then(|types| known.profile.arranged(positions.into_iter().zip(types)));
    arranged.map_err(|error| format!("a value doesn't fit the key: {}", error.strip_backtrace()))
}

/// `None` leaves the join to the rules that follow.
fn follow(mut candidate: Candidate, resolved: &Resolved, session: &Session) -> Result<Option<Plan>> {
    match resolved.strategy {
        Some((JoinHint::Broadcast, side, _)) => return broadcast(candidate, side, session).map(Some),
        Some(_) => candidate.choice.limits = PerSide::new(Limit::Never, Limit::Never),
        None if candidate.planning.hint.is_some() => {
            for side in Side::BOTH.into_iter().filter(|side| resolved.no_broadcast[*side]) {
                (candidate.choice.limits[side], candidate.choice.first) = (Limit::Never, side.other());
            }
            if let Some(side) = candidate.small_side(resolved.no_broadcast.map(|forbidden| !forbidden)) {
                return broadcast(candidate, side, session).map(Some);
            }
        }
        // Only declared keys came with the markers, and only a join that shuffles has a use for them.
        None if candidate.small_side(PerSide::new(true, true)).is_some() => return Ok(None),
        None => {}
    }
    candidate.plan(PlannedStrategy::Adaptive).map(Some)
}
