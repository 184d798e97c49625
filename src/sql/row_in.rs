//! `(a, b) IN (SELECT ...)`, which DataFusion's SQL planner refuses.

use std::ops::ControlFlow;

use datafusion::common::DataFusionError;
use datafusion::logical_expr::ScalarUDFImpl;
use datafusion::sql::sqlparser::ast::{Expr, Query, SelectItem, SetExpr, UnaryOperator, VisitorMut};

use super::syntax::call;
use crate::rules::Placeholder;

/// Writes it as a call of [`Placeholder::RowIn`].
pub(super) struct RowIn;

impl VisitorMut for RowIn {
    type Break = DataFusionError;

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        if let Expr::InSubquery { expr: row, subquery, negated } = expr
            && let Expr::Tuple(values) = row.as_ref()
            && !selects_one_value(subquery)
        {
            let list = Expr::Exists { subquery: subquery.clone(), negated: false };
            let call = call(Placeholder::RowIn.name(), [list].into_iter().chain(values.iter().cloned()));
            *expr =
                if *negated { Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(call) } } else { call };
        }
        ControlFlow::Continue(())
    }
}

/// DataFusion compares a tuple with a single column as a struct.
fn selects_one_value(query: &Query) -> bool {
    let SetExpr::Select(select) = query.body.as_ref() else { return false };
    matches!(select.projection[..], [SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. }])
}
