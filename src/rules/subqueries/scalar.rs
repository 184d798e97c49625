//! Keeping columns of one name apart in a correlated scalar or lateral subquery.
//!
//! DataFusion turns such a subquery into a join, and finds the subquery's columns for the join's
//! condition by name alone. It would take `coalesce(a.k, b.k)` for `coalesce(a.k, a.k)`, and lose
//! rows. So the condition reads such values from columns that have names of their own:
//!
//! ```text
//!                                                Projection: a.k, b.k
//! Filter: coalesce(a.k, b.k) = outer_ref(z)  =>    Filter: "correlated 0" = outer_ref(z)
//!                                                    Projection: a.k, b.k, coalesce(a.k, b.k) AS "correlated 0"
//! ```

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, LogicalPlanBuilder};

pub(super) fn protect_correlated_keys(plan: LogicalPlan) -> Result<LogicalPlan> {
    // Numbered across the plan, since several filters can feed one join.
    let mut count = 0;
    let protected = plan.transform_up_with_subqueries(|plan| match &plan {
        LogicalPlan::Filter(filter) if filter.predicate.contains_outer() => {
            protect(filter, &mut count).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(plan)),
    });
    protected.data()
}

fn protect(filter: &Filter, count: &mut usize) -> Result<LogicalPlan> {
    let schema = filter.input.schema();
    let mut copies = Vec::new();
    let mut copy_if_confusable = |expr: Expr| {
        if !is_confusable(&expr, schema) {
            return Ok(Transformed::no(expr));
        }
        let name = format!("correlated {count}");
        *count += 1;
        copies.push(expr.alias(&name));
        Ok(Transformed::yes(Expr::Column(Column::new_unqualified(name))))
    };
    let mut terms = split_conjunction_owned(filter.predicate.clone());
    for term in terms.iter_mut().filter(|term| term.contains_outer()) {
        *term = std::mem::take(term).transform_down(&mut copy_if_confusable).data()?;
    }
    let Some(predicate) = conjunction(terms).filter(|_| !copies.is_empty()) else {
        return Ok(LogicalPlan::Filter(filter.clone()));
    };
    let columns = || schema.columns().into_iter().map(Expr::Column);
    let input = LogicalPlanBuilder::new_from_arc(filter.input.clone());
    input.project(columns().chain(copies))?.filter(predicate)?.project(columns())?.build()
}

/// A column that shares its name with another, or a merged key made of such columns. The key is
/// copied whole, because beneath an aggregate DataFusion can only correlate on a plain column.
fn is_confusable(expr: &Expr, schema: &DFSchema) -> bool {
    match expr {
        Expr::Column(column) => schema.fields_with_unqualified_name(&column.name).len() > 1,
        Expr::ScalarFunction(call) if call.name() == "coalesce" => {
            call.args.iter().all(|argument| is_confusable(argument, schema))
        }
        _ => false,
    }
}
