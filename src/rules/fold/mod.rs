//! Letting the joins beneath an aggregate fold their rows.

mod demand;
mod early;
mod region;
mod shuffle;

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode, PhysicalGroupBy};

use self::demand::{Demand, Want};
use super::session::{Session, physical_rule};
use crate::fold::{Measure, Merge, can_scale};
use crate::join::{Plan, column};

/// Has the joins beneath an aggregate give each row a weight, and the aggregate count by it. A join
/// whose keys then prove to repeat merges rows that agree in all that is still needed, rather than
/// form each of their pairs. Where keys are unique every weight is 1, which costs nothing.
///
/// ```text
/// AggregateExec: count(*), sum(x)         AggregateExec: weighted_count(1, weight), weighted_sum(x, weight)
///   AdaptiveJoinExec                =>      AdaptiveJoinExec: may_fold=[sum(x), weight]
/// ```
///
/// It passes through filters, projections and further joins. It declines for an aggregate other than
/// `count`, `sum`, `avg`, `min` and `max`, and stops at a volatile expression or any other node. It
/// runs after the last projection pushdown, and before [`PlaceKeyFilters`](crate::PlaceKeyFilters).
#[derive(Debug, Default)]
pub struct FoldJoins;

physical_rule!(FoldJoins, "fold_joins");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    if !session.runs_our_nodes() || !session.config.fold {
        return Ok(plan);
    }
    let fold = |node: Plan| {
        let folded = node.downcast_ref::<AggregateExec>().map(with_weights).transpose()?.flatten();
        Ok(folded.map_or(Transformed::no(node), Transformed::yes))
    };
    plan.transform_up(fold).data()
}

/// How folded rows must hold the argument of an aggregate, and the function that then takes it, if
/// that is another. `None` if the aggregate needs every row.
fn classify(aggregate: &AggregateFunctionExpr, input: &Schema) -> Result<Option<(Merge, Option<Measure>)>> {
    let ([argument], []) = (&aggregate.expressions()[..], aggregate.order_bys()) else { return Ok(None) };
    let (function, data_type) = (aggregate.fun(), argument.data_type(input)?);
    let is_comparable =
        data_type.is_primitive() || matches!(data_type, DataType::Utf8View | DataType::BinaryView);
    let extreme = |merge| Some((if is_comparable { merge } else { Merge::Needed }, None));
    // An average of wide decimals is summed in a type wider still.
    let keeps_width =
        |state: Vec<FieldRef>| state[1].data_type().primitive_width() == data_type.primitive_width();
    Ok(match Measure::ALL.into_iter().find(|measure| *measure.stock() == *function) {
        Some(_) if aggregate.is_distinct() => Some((Merge::Needed, None)),
        Some(Measure::Count) => Some((Merge::Any, Some(Measure::Count))),
        Some(Measure::Avg) if !keeps_width(aggregate.state_fields()?) => None,
        Some(measure) => can_scale(&data_type).then_some((Merge::Sum, Some(measure))),
        None if function.inner().downcast_ref::<Min>().is_some() => extreme(Merge::Least),
        None if function.inner().downcast_ref::<Max>().is_some() => extreme(Merge::Greatest),
        None => None,
    })
}

fn with_weights(aggregate: &AggregateExec) -> Result<Option<Plan>> {
    let (input, groups) = (aggregate.input(), aggregate.group_expr());
    if aggregate.mode().input_mode() != AggregateInputMode::Raw || !region::reaches_a_join(input) {
        return Ok(None);
    }
    let kinds = aggregate.aggr_expr().iter().map(|function| classify(function, &input.schema()));
    let Some(kinds) = kinds.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
    let arguments = aggregate.aggr_expr().iter().zip(&kinds);
    let arguments = arguments
        .map(|(function, (merge, _))| Want { expr: function.expressions().remove(0), merge: *merge });
    let filters = aggregate.filter_expr().iter().flatten().cloned();
    let wants = groups.input_exprs().into_iter().chain(filters).map(Want::needed).chain(arguments);
    let Some((input, exprs)) = Demand::meet(input, wants.collect())? else { return Ok(None) };

    let (schema, mut exprs) = (input.schema(), exprs.into_iter());
    let keys = groups.expr().iter().zip(&mut exprs).map(|((_, name), key)| (key, name.clone())).collect();
    let groups = PhysicalGroupBy::new(
        keys,
        groups.null_expr().to_vec(),
        groups.groups().to_vec(),
        groups.has_grouping_set(),
    );
    let filters =
        aggregate.filter_expr().iter().map(|filter| filter.as_ref().and_then(|_| exprs.next())).collect();
    let weight = column(&schema, schema.fields().len() - 1);
    let mut functions = Vec::new();
    for ((old, (_, measure)), argument) in aggregate.aggr_expr().iter().zip(kinds).zip(exprs) {
        let call = match measure {
            Some(measure) => {
                AggregateExprBuilder::new(measure.weighted(), vec![argument, Arc::clone(&weight)])
            }
            None => AggregateExprBuilder::new(Arc::new(old.fun().clone()), vec![argument])
                .with_distinct(old.is_distinct()),
        };
        functions.push(Arc::new(call.schema(Arc::clone(&schema)).alias(old.name()).build()?));
    }
    let folded = AggregateExec::try_new(*aggregate.mode(), groups, functions, filters, input, schema)?;
    let folded: Plan = Arc::new(folded.with_limit_options(aggregate.limit_options()));
    // Metadata and nullability of the result are the planner's to set.
    Ok((folded.schema() == aggregate.schema()).then_some(folded))
}
