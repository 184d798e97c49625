//! Naming, projecting and rewriting the columns of physical plans.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;

pub(crate) type Plan = Arc<dyn ExecutionPlan>;

pub(crate) fn column(schema: &Schema, index: usize) -> PhysicalExprRef {
    Arc::new(Column::new(schema.field(index).name(), index))
}

/// Every column with its name, as [`project`] takes them.
pub(crate) fn columns_of(schema: &Schema) -> Vec<(PhysicalExprRef, String)> {
    schema.fields().iter().enumerate().map(|(i, field)| (column(schema, i), field.name().clone())).collect()
}

pub(crate) fn project(input: Plan, columns: Vec<(PhysicalExprRef, String)>) -> Result<Plan> {
    Ok(Arc::new(ProjectionExec::try_new(columns, input)?))
}

/// The type without its dictionary or run-end encoding.
pub(crate) fn value_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => value_type(values),
        DataType::RunEndEncoded(_, values) => value_type(values.data_type()),
        other => other,
    }
}

/// `expr` with each column replaced by what `replace` makes of it.
pub(crate) fn replace_columns(
    expr: &PhysicalExprRef,
    mut replace: impl FnMut(&Column) -> Result<PhysicalExprRef>,
) -> Result<PhysicalExprRef> {
    let replaced = Arc::clone(expr).transform_up(|node| match node.downcast_ref::<Column>() {
        Some(column) => replace(column).map(Transformed::yes),
        None => Ok(Transformed::no(node)),
    });
    replaced.data()
}
