//! Ordering joins on a cluster's coordinator, which must settle the order before any task runs.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_plan::ExecutionPlanProperties;

use super::estimate::estimate;
use super::graph::in_place_of;
use super::session::Session;
use super::subqueries::BestMatch;
use crate::graph::{Assembly, Facts, Movable, best_order, cost_of, flatten};
use crate::hints::{Marker, Message};
use crate::join::{Estimate, JoinDefinition, Plan};
use crate::side::{PerSide, Side};

/// Statistics say little of filters and nothing of hot keys, so the written order stays unless another
/// is expected to be this many times cheaper.
const MIN_GAIN: f64 = 3.0;

/// Takes and gives DataFusion's joins.
pub(super) fn reorder(plan: Plan, session: &Session) -> Result<Plan> {
    let replace = |node: Plan| {
        let Some((graph, columns)) = flatten(&node, &|plan| movable(plan, session))? else {
            return Ok(Transformed::no(node));
        };
        let Some(facts) = Facts::estimated(&graph)? else { return Ok(Transformed::no(node)) };
        let (order, cost) = best_order(&graph, &facts);
        if cost * MIN_GAIN >= cost_of(&graph.written, &graph, &facts) {
            return Ok(Transformed::no(node));
        }
        let joins =
            Assembly::new(&graph).plan(&order, &graph.inputs, &mut |step| step.definition.to_stock())?;
        in_place_of(node, joins, columns)
    };
    plan.transform_down(replace).data()
}

fn movable(plan: &Plan, session: &Session) -> Result<Option<Movable>> {
    let Some(join) = JoinDefinition::of_stock(plan)?.filter(|_| !plan.boundedness().is_unbounded()) else {
        return Ok(None);
    };
    if BestMatch::take(&mut join.clone())?.is_some() {
        return Ok(None);
    }
    let mut estimates = PerSide::try_from_fn(|side| estimate(&join.inputs[side], session.registry.as_ref()))?;
    for side in Side::BOTH {
        let chain = std::iter::successors(Some(&join.inputs[side]), |node| {
            <[_; 1]>::try_from(node.children()).ok().map(|[child]| child)
        });
        for marker in chain.filter_map(|node| Marker::of_exec(node.as_ref())).flatten() {
            match marker.message {
                Message::Hint(..) | Message::Ignored(_) => return Ok(None),
                Message::Measured(size) => estimates[side] = Estimate { size: Some(size), exact: true },
                Message::Keys(_) => {}
            }
        }
    }
    Ok(Some((join, estimates)))
}
