//! Rewriting the column references of a physical expression.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;

/// `expr` with each column replaced by what `replace` makes of it.
pub(crate) fn replace_columns(
    expr: &PhysicalExprRef,
    replace: impl Fn(&Column) -> Result<PhysicalExprRef>,
) -> Result<PhysicalExprRef> {
    let replaced = Arc::clone(expr).transform_up(|node| match node.downcast_ref::<Column>() {
        Some(column) => replace(column).map(Transformed::yes),
        None => Ok(Transformed::no(node)),
    });
    replaced.data()
}
