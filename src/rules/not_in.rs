//! `IN` and `NOT IN` subqueries, with the standard's treatment of NULLs.
//!
//! DataFusion gets NULLs right only for an uncorrelated `NOT IN` at the top of a filter, which
//! becomes a null-aware anti join. Elsewhere it answers true or false where the answer is unknown.
//! `x IN (list)` is unknown when nothing matches, and either the list holds a NULL, or `x` is NULL
//! and the list isn't empty. We spell that out with `EXISTS`, which has no third value.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, ExprSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, lit, when,
};
use datafusion::optimizer::AnalyzerRule;

use crate::config::SkewJoinConfig;

/// Runs after type coercion, and before subqueries become joins.
#[derive(Debug)]
pub(crate) struct RewriteNotIn;

impl AnalyzerRule for RewriteNotIn {
    fn name(&self) -> &str {
        "rewrite_not_in"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        if !SkewJoinConfig::of(options).enabled {
            return Ok(plan);
        }
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let condition = match &plan {
                LogicalPlan::Filter(filter) => Some(&filter.predicate),
                LogicalPlan::Join(join) => join.filter.as_ref(),
                _ => None,
            };
            if !condition.map_or(Ok(false), |condition| {
                condition.exists(|expr| Ok(matches!(expr, Expr::InSubquery(_))))
            })? {
                return Ok(Transformed::no(plan));
            }
            let schema = merge_schema(&plan.inputs());
            plan.map_expressions(|condition| {
                rewrite(condition, Place::Conjunct, &schema).map(Transformed::yes)
            })
        });
        rewritten.data()
    }
}

/// Where in a condition an expression stands.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// The whole condition, or one of the parts that `AND` joins.
    Conjunct,
    /// Only whether it is true matters: unknown is as good as false.
    Truth,
    /// All three values matter.
    Value,
}

fn rewrite(expr: Expr, place: Place, schema: &DFSchema) -> Result<Expr> {
    let inner = match expr {
        Expr::InSubquery(test) => return rewrite_test(test, place, schema),
        Expr::Not(ref negated) if let Expr::InSubquery(test) = negated.as_ref() => {
            return rewrite_test(InSubquery { negated: !test.negated, ..test.clone() }, place, schema);
        }
        Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. }) => place,
        Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }) if place != Place::Value => Place::Truth,
        Expr::IsTrue(_) | Expr::IsNotTrue(_) => Place::Truth,
        _ => Place::Value,
    };
    expr.map_children(|child| rewrite(child, inner, schema).map(Transformed::yes)).data()
}

fn rewrite_test(test: InSubquery, place: Place, schema: &DFSchema) -> Result<Expr> {
    let (operand, list) = (test.expr.as_ref(), &test.subquery);
    let [member] = &list.subquery.schema().columns()[..] else { return Ok(Expr::InSubquery(test)) };
    let operand_nullable = operand.nullable(schema)?;
    let member_nullable = list.subquery.schema().field(0).is_nullable();
    let correlated = !list.outer_ref_columns.is_empty();
    let columns = operand.column_refs();
    // DataFusion judges whether NULLs can occur by the columns alone.
    let sees_nulls = member_nullable
        || !operand_nullable
        || columns.iter().any(|column| schema.nullable(column).unwrap_or(false));
    let becomes_anti_join = place == Place::Conjunct
        && !correlated
        && !columns.is_empty()
        && !operand.contains_outer()
        && sees_nulls;
    if if test.negated { becomes_anti_join } else { place != Place::Value } {
        return Ok(Expr::InSubquery(test));
    }

    let exists = |rows: LogicalPlanBuilder| -> Result<Expr> {
        let rows = if correlated { rows } else { rows.limit(0, Some(1))? };
        Ok(Expr::Exists(Exists::new(Subquery { subquery: Arc::new(rows.build()?), ..list.clone() }, false)))
    };
    let rows = || LogicalPlanBuilder::from(Arc::clone(&list.subquery));
    let mut doubts = Vec::new();
    if member_nullable {
        doubts.push(exists(rows().filter(Expr::Column(member.clone()).is_null())?)?);
    }
    if operand_nullable {
        doubts.push(operand.clone().is_null().and(exists(rows())?));
    }
    let found = Expr::InSubquery(InSubquery { negated: false, ..test.clone() });
    if place != Place::Value {
        return Ok(doubts.into_iter().fold(found.is_not_true(), |absent, doubt| absent.and(!doubt)));
    }
    let doubt = doubts.into_iter().reduce(Expr::or).unwrap_or(lit(false));
    when(found.is_true(), lit(!test.negated))
        .when(doubt, lit(ScalarValue::Boolean(None)))
        .otherwise(lit(test.negated))
}
