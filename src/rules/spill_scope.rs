//! Putting the operators around our joins into one spill scope.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::session::{Session, physical_rule};
use crate::join::Plan;
use crate::operators::{Graph, Join, SpillScopeExec, is_our_join};

/// Puts a [`SpillScopeExec`] right above all joins, sorts and repartitions of a plan that has a join
/// of ours, unless that join is the only such node.
///
/// ```text
/// ProjectionExec            ProjectionExec
///   SortExec          =>      SpillScopeExec
///     AdaptiveJoinExec          SortExec
///                                 AdaptiveJoinExec
/// ```
///
/// It also has a join beneath a sort give batches that don't keep its table's strings alive, since
/// the sort would count those once for each batch.
///
/// It declines on a cluster whose workers can't decode our nodes. It runs after every rule that moves nodes.
#[derive(Debug, Default)]
pub struct PlaceSpillScope;

physical_rule!(PlaceSpillScope, "place_spill_scope");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    match session.runs_our_nodes() && plan.exists(|node| Ok(is_our_join(node)))? {
        true => place(tell_of_sorts(plan, false)?),
        false => Ok(plan),
    }
}

/// Tells each join whether its batches are held by a sort.
fn tell_of_sorts(plan: Plan, is_held: bool) -> Result<Plan> {
    let holds_input = match plan.downcast_ref::<SortExec>() {
        Some(sort) => sort.fetch().is_none(),
        None => is_held && !is_our_join(&plan) && !plan.is::<AggregateExec>(),
    };
    let children = plan.children().into_iter().map(|child| tell_of_sorts(Arc::clone(child), holds_input));
    let plan = replace_children_if_necessary(Arc::clone(&plan), children.collect::<Result<_>>()?)?;
    if let Some(graph) = Graph::of(plan.as_ref()).filter(|_| is_held) {
        return Ok(Graph { feeds_sort: true, ..graph.clone() }.into_plan());
    }
    let Some(mut join) = Join::of(plan.as_ref()).filter(|_| is_held).cloned() else { return Ok(plan) };
    join.feeds_sort = true;
    join.into_plan()
}

fn spills(node: &Plan) -> bool {
    node.is::<SortExec>() || node.is::<RepartitionExec>() || is_our_join(node)
}

fn place(plan: Plan) -> Result<Plan> {
    match plan.children()[..] {
        _ if plan.is::<SpillScopeExec>() => Ok(plan),
        [child] if !spills(&plan) => {
            replace_children_if_necessary(Arc::clone(&plan), vec![place(Arc::clone(child))?])
        }
        _ if plan.exists(|node| Ok(!Arc::ptr_eq(node, &plan) && spills(node)))? => {
            Ok(Arc::new(SpillScopeExec::new(plan)))
        }
        _ => Ok(plan),
    }
}
