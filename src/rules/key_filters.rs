//! Connecting each join to the scans that its finished build can filter.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{DynamicFilterPhysicalExpr, lit};
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::filter_pushdown::FilterPushdownPhase::Post;
use datafusion::physical_plan::filter_pushdown::{
    ChildFilterPushdownResult, ChildPushdownResult, PushedDown,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::route::{may_filter, route};
use super::session::{Session, physical_rule};
use crate::driver::first_wave;
use crate::filters::{Inlets, Lenient};
use crate::join::{Limit, Plan, PlannedStrategy, has_expr};
use crate::operators::{Graph, Join, KeyFilterExec};
use crate::side::{PerSide, Side};

/// Gives each join of ours a dynamic filter on the keys of the side that it may probe with, and
/// takes that filter down to the scans. A scan prunes by it. If the scan doesn't also test each row,
/// a [`KeyFilterExec`] above the scan's own filters does.
///
/// ```text
/// BroadcastHashJoinExec          BroadcastHashJoinExec
///   parts                          parts
///   AggregateExec         =>       AggregateExec
///     lineitem                       KeyFilterExec
///                                      lineitem: predicate=DynamicFilter
/// ```
///
/// It declines for a side whose unmatched rows the join keeps. It runs just before the last filter
/// pushdown, when no rule will change a node's columns any more.
#[derive(Debug, Default)]
pub struct PlaceKeyFilters;

physical_rule!(PlaceKeyFilters, "place_key_filters");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    let wanted = session.options.optimizer.enable_join_dynamic_filter_pushdown;
    if wanted && session.plans_locally() { place(plan, Vec::new(), None, session.options) } else { Ok(plan) }
}

/// `parents` names the filter of the join whose input `plan` is.
fn place(
    plan: Plan,
    filters: Vec<PhysicalExprRef>,
    parents: Option<u64>,
    options: &ConfigOptions,
) -> Result<Plan> {
    if is_scan(&plan) {
        let (scan, applied) = offer(plan, filters.iter().cloned().map(Some).collect(), options)?;
        let left =
            filters.into_iter().zip(applied).filter_map(|(filter, applied)| (!applied).then_some(filter));
        let left: Vec<_> = left.collect();
        // The join right above asks its own table next.
        let is_of_use = left.iter().any(|filter| filter.expression_id() != parents);
        return Ok(if is_of_use { Arc::new(KeyFilterExec::new(scan, left, parents)) } else { scan });
    }
    let routes =
        filters.iter().map(|filter| route(&plan, filter, Post, options)).collect::<Result<Vec<_>>>()?;
    let passing = |child: usize| routes.iter().filter_map(move |route| route[child].clone());
    if let Some(graph) = Graph::of(plan.as_ref()) {
        let unfiltered = first_wave(&graph.definition, &graph.planning);
        let inlets = Inlets::of(&graph.definition)?;
        let inputs = plan.children().into_iter().enumerate().map(|(number, input)| {
            let own = inlets.on(number).into_iter().filter(|_| !unfiltered.has(number));
            place(Arc::clone(input), own.chain(passing(number)).collect(), None, options)
        });
        let inputs = inputs.collect::<Result<_>>()?;
        return Ok(Graph { inlets, ..graph.redefined(|graph| graph.inputs = inputs) }.into_plan());
    }
    let Some(join) = Join::of(plan.as_ref()) else {
        let children = plan.children().into_iter().enumerate();
        let children = children
            .map(|(number, child)| place(Arc::clone(child), passing(number).collect(), None, options));
        let children = children.collect::<Result<_>>()?;
        return replace_children_if_necessary(plan, children);
    };
    let own = PerSide::from_fn(|side| {
        let keys = join.definition.condition.key_exprs(side);
        can_filter(join, side).then(|| Arc::new(DynamicFilterPhysicalExpr::new(keys, lit(true))))
    });
    let id = |side: Side| own[side].clone().and_then(|filter| (filter as PhysicalExprRef).expression_id());
    let inputs = PerSide::try_from_fn(|side| {
        let filters = own[side].iter().map(|filter| Arc::clone(filter) as _).chain(passing(side as usize));
        place(Arc::clone(&join.definition.inputs[side]), filters.collect(), id(side), options)
    })?;
    let mut join = join.with_inputs(inputs);
    for side in Side::BOTH.into_iter().filter(|side| own[*side].is_some()) {
        // A scan that only prunes by a filter says that it didn't take it, so look for ourselves.
        if join.definition.inputs[side]
            .exists(|node| has_expr(node, |expr| expr.expression_id() == id(side)))?
        {
            join.filters.0[side] = own[side].clone();
        }
    }
    join.into_plan()
}

/// Whether rows of `side` can be dropped by the keys of the other, and that one is at all likely to
/// be read first. Even an empty filter costs a scan some time for each file.
fn can_filter(join: &Join, side: Side) -> bool {
    let estimates = join.planning.estimates;
    let may_come_second = match join.strategy {
        PlannedStrategy::Broadcast(choice)
        | PlannedStrategy::Adaptive(choice)
        | PlannedStrategy::Lanes(choice) => {
            let surely_built = side == choice.first && estimates.left.exact && estimates.right.exact;
            choice.limits[side.other()] != Limit::Never && !surely_built
        }
        PlannedStrategy::Shuffle(_) => side != join.planning.smaller_side(),
        PlannedStrategy::Copartitioned(_) => false,
    };
    may_come_second
        && join.definition.condition.can_shuffle()
        && !join.definition.emit().preserves(side)
        && !join.filters.reaches(side)
}

/// A leaf, with any filters and projections on top of it.
fn is_scan(plan: &Plan) -> bool {
    let deals = plan
        .downcast_ref::<RepartitionExec>()
        .is_some_and(|repartition| matches!(repartition.partitioning(), Partitioning::RoundRobinBatch(_)));
    match plan.children()[..] {
        [] => true,
        [child] => {
            (deals || plan.is::<FilterExec>() || plan.is::<ProjectionExec>() || plan.is::<CooperativeExec>())
                && is_scan(child)
        }
        _ => false,
    }
}

/// Offers the filters that have come this far to the leaf of a scan. Tells for each whether the leaf
/// now tests every row by it.
fn offer(
    scan: Plan,
    filters: Vec<Option<PhysicalExprRef>>,
    options: &ConfigOptions,
) -> Result<(Plan, Vec<bool>)> {
    if filters.iter().all(Option::is_none) || scan.children().is_empty() && !may_filter(&scan)? {
        return Ok((scan, vec![false; filters.len()]));
    }
    if let [child] = scan.children()[..] {
        let moved = |filter: Option<_>| {
            filter.map_or(Ok(None), |filter| Ok(route(&scan, &filter, Post, options)?.remove(0)))
        };
        let (child, applied) =
            offer(Arc::clone(child), filters.into_iter().map(moved).collect::<Result<_>>()?, options)?;
        return Ok((replace_children_if_necessary(scan, vec![child])?, applied));
    }
    let offered = filters.iter().flatten().map(|filter| ChildFilterPushdownResult {
        filter: Arc::new(Lenient(Arc::clone(filter))),
        child_results: Vec::new(),
    });
    let offered = ChildPushdownResult { parent_filters: offered.collect(), self_filters: Vec::new() };
    let handled = scan.handle_child_pushdown_result(Post, offered, options)?;
    let mut answers = handled.filters.into_iter();
    let applied =
        filters.iter().map(|filter| filter.is_some() && matches!(answers.next(), Some(PushedDown::Yes)));
    Ok((handled.updated_node.unwrap_or(scan), applied.collect()))
}
