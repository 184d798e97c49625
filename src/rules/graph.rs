//! Freeing joins from the order in which they were written.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::projection::ProjectionExec;

use super::session::{Session, physical_rule};
use crate::graph::{Movable, flatten};
use crate::join::{Plan, PlannedStrategy};
use crate::operators::{Graph, Join};

/// Gives a tree of joins with three or more inputs to one [`JoinGraphExec`](crate::JoinGraphExec), which
/// chooses their order while it runs.
///
/// ```text
/// AdaptiveJoinExec                JoinGraphExec
///   AdaptiveJoinExec        =>      customers
///     customers                     suppliers
///     suppliers                     orders
///   orders
/// ```
///
/// A join stays where it is if it has a hint, keeps an order, or is a full, mark or `NOT IN` join. The
/// rule declines if `datafusion.optimizer.join_reordering` or `skewjoin.adaptive` is off. It runs after
/// [`KeepJoinOrder`](crate::KeepJoinOrder), and before `EnsureRequirements`.
#[derive(Debug, Default)]
pub struct OrderJoins;

physical_rule!(OrderJoins, "order_joins");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    if !session.plans_locally() || !session.may_reorder() {
        return Ok(plan);
    }
    let replace = |node: Plan| {
        let Some(
            join @ Join {
                strategy: PlannedStrategy::Broadcast(choice) | PlannedStrategy::Adaptive(choice),
                ..
            },
        ) = Join::of(node.as_ref())
        else {
            return Ok(Transformed::no(node));
        };
        let Some((graph, columns)) = flatten(&node, &|plan| Ok(movable(plan)))? else {
            return Ok(Transformed::no(node));
        };
        let graph = Graph::new(graph, Arc::clone(&join.planning), choice.otherwise);
        in_place_of(node, graph.into_plan(), columns)
    };
    plan.transform_down(replace).data()
}

fn movable(plan: &Plan) -> Option<Movable> {
    let join = Join::of(plan.as_ref())?;
    let is_free = matches!(join.strategy, PlannedStrategy::Broadcast(_) | PlannedStrategy::Adaptive(_));
    (is_free && join.planning.hint.is_none() && join.known.left.rows() + join.known.right.rows() == 0)
        .then(|| (join.definition.clone(), join.planning.estimates))
}

/// These `columns` of `graph`, if they have just the schema of the `written` plan.
pub(super) fn in_place_of(
    written: Plan,
    graph: Plan,
    columns: Vec<PhysicalExprRef>,
) -> Result<Transformed<Plan>> {
    let schema = written.schema();
    let columns = columns.into_iter().zip(schema.fields()).map(|(expr, field)| (expr, field.name().clone()));
    let projection: Plan = Arc::new(ProjectionExec::try_new_with_schema_metadata(columns, graph, &schema)?);
    Ok(if projection.schema() == schema { Transformed::yes(projection) } else { Transformed::no(written) })
}
