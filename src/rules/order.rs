//! Keeping an input's order where that saves a sort.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::session::{Session, physical_rule};
use crate::join::{Algorithm, Choice, Limit, Parts, Plan, PlannedStrategy};
use crate::operators::Join;
use crate::side::Side;

/// Has a join keep the order of its probe side, if a node above then needs no sort. Such a join
/// doesn't share work between partitions or swap its sides, and sorts only if it spills.
///
/// ```text
/// SortExec: ts                   SortExec: ts, which EnsureRequirements then removes
///   BroadcastHashJoinExec   =>     BroadcastHashJoinExec: keeps_order=right
///     users                          users
///     events sorted by ts            events sorted by ts
/// ```
///
/// It declines for a join that shuffles or would build a large side. It runs after
/// [`PlanAdaptiveJoin`](crate::PlanAdaptiveJoin), and before `EnsureRequirements`.
#[derive(Debug, Default)]
pub struct KeepJoinOrder;

physical_rule!(KeepJoinOrder, "keep_join_order");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    if !session.plans_locally() {
        return Ok(plan);
    }
    let all_ordered =
        Arc::clone(&plan).transform_up(|node| match Join::of(node.as_ref()).and_then(in_lanes) {
            Some(join) => join.into_plan().map(Transformed::yes),
            None => Ok(Transformed::no(node)),
        });
    where_needed(plan, &all_ordered.data()?, false)
}

/// The same join as one that keeps an input's order, if it can be.
fn in_lanes(join: &Join) -> Option<Join> {
    let (PlannedStrategy::Broadcast(choice) | PlannedStrategy::Adaptive(choice)) = join.strategy else {
        return None;
    };
    let (definition, planning) = (&join.definition, &join.planning);
    let can_build = |build: &Side| {
        let size = planning.estimates[*build].size;
        let is_affordable = match size.map(|size| Limit::planned(&planning.config).admits(size.bytes)) {
            // DataFusion's merge streams sorted inputs of any size.
            _ if choice.otherwise == Algorithm::SortMerge || planning.fixing_hint().is_some() => true,
            Some(is_small) => is_small,
            None => *build == choice.first,
        };
        definition.inputs[build.other()].output_ordering().is_some()
            && definition.allows_lanes(*build)
            && choice.limits[*build].admits(size.map_or(usize::MAX, |size| size.bytes))
            && is_affordable
    };
    let build = [choice.first, choice.first.other()].into_iter().find(can_build)?;
    // Branches are searched one after the other. And DataFusion hands the limit of a sort that
    // proves needless to any sort right beneath the node that made it so.
    let has_branches =
        definition.condition.filter.iter().any(|filter| !Parts::of(filter).branches.is_empty());
    if has_branches || Side::BOTH.iter().any(|side| definition.inputs[*side].is::<SortExec>()) {
        return None;
    }
    let mut ordered = join.with_inputs(definition.inputs.clone());
    ordered.strategy = PlannedStrategy::Lanes(Choice { first: build, ..choice });
    Some(ordered)
}

/// Takes each node from `ordered`, which has the shape of `plain`, if its order is of use above.
fn where_needed(plain: Plan, ordered: &Plan, is_of_use: bool) -> Result<Plan> {
    if Arc::ptr_eq(&plain, ordered) {
        return Ok(plain);
    }
    let mut required: Vec<Option<LexRequirement>> = ordered
        .required_input_ordering()
        .into_iter()
        .map(|order| order.map(|order| order.into_single()))
        .collect();
    let mut maintained = ordered.maintains_input_order();
    if let Some(sort) = ordered.downcast_ref::<SortExec>() {
        required = vec![Some(sort.expr().clone().into())];
    } else if let Some(join) = Join::of(ordered.as_ref()) {
        maintained = Side::BOTH.map(|side| join.ordered_side() == Some(side)).into();
    }
    let mut children = Vec::new();
    for (index, (plain, ordered)) in plain.children().into_iter().zip(ordered.children()).enumerate() {
        let is_of_use = ordered.output_ordering().is_some()
            && match required[index].take() {
                Some(required) => ordered.equivalence_properties().ordering_satisfy_requirement(required)?,
                None => is_of_use && maintained[index],
            };
        children.push(where_needed(Arc::clone(plain), ordered, is_of_use)?);
    }
    replace_children_if_necessary(if is_of_use { Arc::clone(ordered) } else { plain }, children)
}
