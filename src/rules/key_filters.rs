//! Making room for the filters of finished builds.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::candidate::{Plan, Session, physical_rule};
use crate::adaptive::{KeyFilterExec, as_join};

/// Puts a [`KeyFilterExec`] on each scan beneath a join of ours, above the scan's own filters.
///
/// ```text
/// BroadcastHashJoinExec          BroadcastHashJoinExec
///   parts                          parts
///   AggregateExec         =>       AggregateExec
///     lineitem                       KeyFilterExec
///                                      lineitem
/// ```
///
/// It runs just before the last `FilterPushdown`, which hands each such node the filters that reach
/// it, and so removes those that get none. It declines for a scan with two columns of one name.
#[derive(Debug, Default)]
pub struct PlaceKeyFilters;

physical_rule!(PlaceKeyFilters, "place_key_filters");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    match session.plans_locally() && session.options.optimizer.enable_join_dynamic_filter_pushdown {
        true => place(plan, false),
        false => Ok(plan),
    }
}

fn place(plan: Plan, beneath_join: bool) -> Result<Plan> {
    if plan.is::<KeyFilterExec>() {
        return Ok(plan);
    }
    if is_scan(&plan) {
        let schema = plan.schema();
        let names: HashSet<&String> = schema.fields().iter().map(|field| field.name()).collect();
        return Ok(if beneath_join && names.len() == schema.fields().len() {
            KeyFilterExec::awaiting(plan)
        } else {
            plan
        });
    }
    let beneath_join = beneath_join || as_join(plan.as_ref()).is_some();
    let children = plan.children().into_iter().map(|child| place(Arc::clone(child), beneath_join));
    let children = children.collect::<Result<_>>()?;
    replace_children_if_necessary(plan, children)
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
