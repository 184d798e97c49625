//! `IN` and `EXISTS` subqueries as joins, with the standard's treatment of NULLs.

mod best_match;
mod list;
mod placeholder;
mod scalar;
mod test;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, JoinType, Result, not_impl_err};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Case, Expr, Filter, Join, LogicalPlan, LogicalPlanBuilder, Operator};
use datafusion::optimizer::AnalyzerRule;

pub(super) use best_match::BestMatch;
pub(crate) use placeholder::Placeholder;

use super::markers::contains;
use crate::config::SkewJoinConfig;
use list::Aliases;
use test::{Asked, Test};

/// Turns each `IN` and `EXISTS` into a join that reads the subquery once, wherever it stands.
///
/// ```text
/// Filter: a OR x NOT IN (SELECT y ...)   =>   Filter: a OR NOT mark
///                                               LeftMark Join: (x = y) IS NOT FALSE
/// ```
///
/// DataFusion does so only in filters, and answers true or false where the answer is unknown. What
/// this rule can't answer rightly is an error. It must run after type coercion.
#[derive(Debug, Default)]
pub struct PlanSubqueryTests;

impl AnalyzerRule for PlanSubqueryTests {
    fn name(&self) -> &str {
        "plan_subquery_tests"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        if !SkewJoinConfig::of(options).enabled
            || !contains(&plan, |node| matches!(node, LogicalPlan::Subquery(_)))?
        {
            return Ok(plan);
        }
        let mut rewriter = Rewriter { inputs: Vec::new(), aliases: Aliases::default() };
        let plan = plan.transform_up_with_subqueries(|node| match node.expressions().iter().any(has_test) {
            true => rewriter.node(node).map(Transformed::yes),
            false => Ok(Transformed::no(node)),
        });
        scalar::protect_correlated_keys(plan.data()?)
    }
}

fn has_test(expr: &Expr) -> bool {
    expr.exists(|part| Ok(matches!(part, Expr::InSubquery(_) | Expr::Exists(_)))).unwrap_or(false)
}

struct Rewriter {
    /// Of the node at hand, with the joins that were added so far.
    inputs: Vec<LogicalPlan>,
    aliases: Aliases,
}

impl Rewriter {
    fn node(&mut self, node: LogicalPlan) -> Result<LogicalPlan> {
        let columns = node.schema().columns();
        self.inputs = node.inputs().into_iter().cloned().collect();
        let rewritten = match node {
            LogicalPlan::Filter(filter) => self.filter(filter.predicate)?,
            LogicalPlan::Join(join @ Join { join_type: JoinType::Inner, filter: Some(_), .. }) => {
                let terms = join.filter.clone().into_iter().flat_map(split_conjunction_owned);
                let (tests, others): (Vec<_>, Vec<_>) = terms.partition(has_test);
                self.inputs = vec![LogicalPlan::Join(Join { filter: conjunction(others), ..join })];
                self.filter(conjunction(tests).unwrap_or_default())?
            }
            LogicalPlan::Dml(_) | LogicalPlan::TableScan(_) => return Ok(node),
            _ => {
                let names = NamePreserver::new(&node);
                let asked = if matches!(node, LogicalPlan::Join(_)) { Asked::True } else { Asked::Value };
                let node = node.map_expressions(|expr| {
                    let name = names.save(&expr);
                    Ok(Transformed::yes(name.restore(self.expr(expr, asked)?)))
                });
                let mut inputs = self.inputs.drain(..);
                node?
                    .data
                    .map_children(|input| Ok(Transformed::yes(inputs.next().unwrap_or(input))))?
                    .data
                    .recompute_schema()?
            }
        };
        match rewritten.schema().fields().len() == columns.len() {
            true => Ok(rewritten),
            false => {
                LogicalPlanBuilder::from(rewritten).project(columns.into_iter().map(Expr::Column))?.build()
            }
        }
    }

    /// Other terms stay above the joins, from where the optimizer pushes them down.
    fn filter(&mut self, predicate: Expr) -> Result<LogicalPlan> {
        let mut terms = Vec::new();
        for term in split_conjunction_owned(predicate) {
            let Some(test) = self.test(&term)? else {
                terms.push(self.expr(term, Asked::True)?);
                continue;
            };
            let (input, remaining) = test.filter(self.inputs.remove(0), &mut self.aliases)?;
            self.inputs.push(input);
            terms.extend(remaining);
        }
        let input = self.inputs.remove(0);
        match conjunction(terms) {
            Some(predicate) => Filter::try_new(predicate, Arc::new(input)).map(LogicalPlan::Filter),
            None => Ok(input),
        }
    }

    /// The test that `expr` is, with any tests within its operands answered.
    fn test(&mut self, expr: &Expr) -> Result<Option<Test>> {
        let Some(mut test) = Test::of(expr) else { return Ok(None) };
        for operand in test.operands_mut() {
            *operand = self.expr(std::mem::take(operand), Asked::Value)?;
        }
        Ok(Some(test))
    }

    fn expr(&mut self, expr: Expr, asked: Asked) -> Result<Expr> {
        if !has_test(&expr) {
            return Ok(expr);
        }
        if let Some(test) = self.test(&expr)? {
            let has_all =
                |schema: &DFSchema| test.outer_columns().iter().all(|column| schema.has_column(column));
            let only = (self.inputs.len() == 1).then_some(0);
            let Some(input) = only.or(self.inputs.iter().position(|input| has_all(input.schema()))) else {
                return not_impl_err!(
                    "IN and EXISTS in the condition of an outer join can refer to only one of its sides"
                );
            };
            let (marked, value) = test.mark(self.inputs.remove(input), asked, &mut self.aliases)?;
            self.inputs.insert(input, marked);
            return Ok(value);
        }
        let within = match expr {
            Expr::BinaryExpr(ref binary) if matches!(binary.op, Operator::And | Operator::Or) => asked,
            Expr::Not(_) => asked.negated(),
            Expr::IsTrue(_) | Expr::IsNotTrue(_) => Asked::True,
            Expr::IsFalse(_) | Expr::IsNotFalse(_) => Asked::False,
            Expr::Case(Case { expr: None, mut when_then_expr, else_expr }) => {
                for (condition, _) in &mut when_then_expr {
                    **condition = self.expr(std::mem::take(condition), Asked::True)?;
                }
                let case = Expr::Case(Case { expr: None, when_then_expr, else_expr });
                return case.map_children(|value| self.expr(value, asked).map(Transformed::yes)).data();
            }
            _ => Asked::Value,
        };
        expr.map_children(|child| self.expr(child, within).map(Transformed::yes)).data()
    }
}
