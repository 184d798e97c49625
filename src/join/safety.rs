//! Whether an expression can be evaluated elsewhere, or on other rows, than the query says.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LambdaVariable, LikeExpr,
    Literal, NotExpr, TryCastExpr,
};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;

use super::columns::{Plan, value_type};

/// Functions that give a value for any first argument.
const TOTAL_FUNCTIONS: [&str; 9] =
    ["btrim", "character_length", "ends_with", "lower", "ltrim", "rtrim", "starts_with", "substr", "upper"];

/// Whether it gives the same each time, and with its columns in other places. A lambda's variables are
/// numbered after the columns of its batch.
pub(crate) fn can_move(expr: &PhysicalExprRef) -> bool {
    !is_volatile(expr) && !has_lambda(expr)
}

pub(super) fn has_lambda(expr: &PhysicalExprRef) -> bool {
    expr.exists(|node| Ok(node.is::<LambdaVariable>())).unwrap_or(true)
}

/// Whether some row could make it raise an error. True for all that isn't known to be safe.
pub(crate) fn can_fail(expr: &PhysicalExprRef, schema: &Schema) -> bool {
    expr.exists(|node| Ok(!is_total(node, schema).unwrap_or(false))).unwrap_or(true)
}

/// Of this node alone, whatever its children give.
fn is_total(node: &PhysicalExprRef, schema: &Schema) -> Option<bool> {
    let type_of = |expr: &PhysicalExprRef| expr.data_type(schema).ok().map(|own| value_type(&own).clone());
    if let Some(binary) = node.downcast_ref::<BinaryExpr>() {
        let (result, op) = (type_of(node)?, binary.op());
        let is_positive = || {
            let divisor = binary.right().downcast_ref::<Literal>()?.value().cast_to(&DataType::Int64).ok()?;
            Some(i64::try_from(divisor).ok()? > 0)
        };
        return Some(match op {
            // Integers wrap around.
            Operator::Plus | Operator::Minus | Operator::Multiply => {
                result.is_integer() || result.is_floating()
            }
            Operator::Divide | Operator::Modulo => {
                result.is_floating() || result.is_integer() && is_positive()?
            }
            Operator::Eq | Operator::NotEq | Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => true,
            Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq => true,
            _ => op.is_logic_operator(),
        });
    }
    if let Some(cast) = node.downcast_ref::<CastExpr>() {
        return Some(always_fits(&type_of(cast.expr())?, cast.cast_type()));
    }
    if let Some(like) = node.downcast_ref::<LikeExpr>() {
        return Some(like.pattern().is::<Literal>());
    }
    if let Some(call) = node.downcast_ref::<ScalarFunctionExpr>() {
        return Some(
            TOTAL_FUNCTIONS.contains(&call.name())
                && call.args().iter().skip(1).all(|arg| arg.is::<Literal>()),
        );
    }
    let is_value = node.is::<Column>() || node.is::<Literal>() || node.is::<ScalarSubqueryExpr>();
    let is_test = node.is::<IsNullExpr>()
        || node.is::<IsNotNullExpr>()
        || node.is::<NotExpr>()
        || node.is::<InListExpr>();
    Some(is_value || is_test || node.is::<CaseExpr>() || node.is::<TryCastExpr>())
}

fn always_fits(from: &DataType, to: &DataType) -> bool {
    // The digits before the point.
    let digits = |data_type: &DataType| match data_type {
        DataType::Decimal128(precision, scale) => Some((i32::from(*precision) - i32::from(*scale), *scale)),
        other if other.is_integer() => Some(((other.primitive_width()? as i32 * 5 + 1) / 2, 0)),
        _ => None,
    };
    let widens = |(from, to): ((i32, i8), (i32, i8))| from.0 <= to.0 && from.1 <= to.1;
    CastExpr::check_bigger_cast(to, from)
        || from.is_numeric() && *to == DataType::Float64
        || from.is_string() && to.is_string()
        || to.is_decimal() && digits(from).zip(digits(to)).is_some_and(widens)
}

/// Whether any expression of the node itself has a part for which `wanted` holds.
pub(crate) fn has_expr(node: &Plan, wanted: impl Fn(&PhysicalExprRef) -> bool) -> Result<bool> {
    let mut found = false;
    node.apply_expressions(&mut |expr| {
        found |= expr.exists(|part| Ok(wanted(part)))?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}
