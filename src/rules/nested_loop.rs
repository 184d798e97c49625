//! What hints ask of nested-loop joins.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::{NullEquality, Result};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::{PhysicalExprRef, conjunction};
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};

use super::candidate::Plan;
use crate::columns::replace_columns;
use crate::side::Side;

/// Makes the right input of a nested-loop or cross join the one that is held in memory.
pub(super) fn swap(plan: Plan) -> Result<Plan> {
    match (plan.downcast_ref::<NestedLoopJoinExec>(), plan.downcast_ref::<CrossJoinExec>()) {
        (Some(join), _) => join.swap_inputs(),
        (_, Some(join)) => join.swap_inputs(),
        _ => Ok(plan),
    }
}

/// The same join, with its equalities as part of the filter.
pub(super) fn from_equi_join(join: &HashJoinExec) -> Result<Plan> {
    let (left, right) = (join.left().schema(), join.right().schema());
    let width = left.fields().len();
    let op = match join.null_equality() {
        NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
        NullEquality::NullEqualsNothing => Operator::Eq,
    };
    let mut conditions = Vec::new();
    for (left, right) in join.on() {
        conditions.push(Arc::new(BinaryExpr::new(
            Arc::clone(left),
            op,
            renumber(right, |index| width + index)?,
        )) as _);
    }
    if let Some(filter) = join.filter() {
        let columns = filter.column_indices();
        let offset =
            |index: usize| if Side::of(columns[index].side) == Some(Side::Right) { width } else { 0 };
        conditions.push(renumber(filter.expression(), |index| offset(index) + columns[index].index)?);
    }
    let columns = JoinFilter::build_column_indices((0..width).collect(), (0..right.fields().len()).collect());
    let schema = Schema::new(left.fields().iter().chain(right.fields()).cloned().collect::<Vec<_>>());
    let filter = JoinFilter::new(conjunction(conditions), columns, Arc::new(schema));
    let projection = join.projection.as_ref().map(|columns| columns.to_vec());
    Ok(Arc::new(NestedLoopJoinExec::try_new(
        Arc::clone(join.left()),
        Arc::clone(join.right()),
        Some(filter),
        join.join_type(),
        projection,
    )?))
}

fn renumber(expr: &PhysicalExprRef, index: impl Fn(usize) -> usize) -> Result<PhysicalExprRef> {
    replace_columns(expr, |column| Ok(Arc::new(Column::new(column.name(), index(column.index())))))
}
