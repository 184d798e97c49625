//! One `IN` or `EXISTS`, and the join that answers it.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{
    Column, DFSchema, JoinType, Result, ScalarValue, not_impl_err, plan_datafusion_err, plan_err,
};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Distinct, Expr, ExprSchemable, FetchType, LogicalPlan, LogicalPlanBuilder, SkipType, lit, when,
};

use super::best_match::BestMatch;
use super::list::{Aliases, List};
use super::placeholder::Placeholder;

/// What matters about the value of a condition.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Asked {
    /// Whether it is true: unknown is as good as false.
    True,
    /// Whether it is false: unknown is as good as true.
    False,
    Value,
}

impl Asked {
    pub fn negated(self) -> Self {
        match self {
            Asked::True => Asked::False,
            Asked::False => Asked::True,
            Asked::Value => Asked::Value,
        }
    }
}

/// `operands IN (subquery)`, which without operands is `EXISTS (subquery)`.
pub(super) struct Test {
    operands: Vec<Expr>,
    subquery: Arc<LogicalPlan>,
    negated: bool,
}

/// The two sides of a test, ready to be joined.
struct Sides {
    outer: LogicalPlanBuilder,
    list: List,
    /// Each operand, and the value of the list that it is compared with.
    compared: Vec<(Expr, Expr)>,
    /// Whether any of those can be NULL.
    is_nullable: bool,
}

impl Test {
    pub fn of(expr: &Expr) -> Option<Self> {
        let (operands, list, negated) = match expr {
            Expr::Not(inner) => return Self::of(inner).map(|test| Self { negated: !test.negated, ..test }),
            Expr::Exists(Exists { subquery, negated }) => (&[][..], subquery, *negated),
            Expr::InSubquery(InSubquery { expr, subquery, negated }) => {
                (std::slice::from_ref(&**expr), subquery, *negated)
            }
            Expr::ScalarFunction(call) if Placeholder::RowIn.is(&call.func) => match &call.args[..] {
                [Expr::Exists(list), operands @ ..] => (operands, &list.subquery, false),
                _ => return None,
            },
            _ => return None,
        };
        Some(Self { operands: operands.to_vec(), subquery: Arc::clone(&list.subquery), negated })
    }

    /// The columns of the outer query that the test reads.
    pub fn outer_columns(&self) -> Vec<Column> {
        let correlated =
            self.subquery.all_out_ref_exprs().into_iter().filter_map(|reference| match reference {
                Expr::OuterReferenceColumn(_, column) => Some(column),
                _ => None,
            });
        self.operands.iter().flat_map(Expr::column_refs).cloned().chain(correlated).collect()
    }

    pub fn operands_mut(&mut self) -> &mut [Expr] {
        &mut self.operands
    }

    /// Keeps the rows of `input` for which the test is true, but for a condition that may remain.
    pub fn filter(self, input: LogicalPlan, aliases: &mut Aliases) -> Result<(LogicalPlan, Option<Expr>)> {
        let (negated, sides) = (self.negated, self.sides(input, false, aliases)?);
        if sides.list.single.is_some() {
            return sides.single().map(|(plan, value)| (plan, Some(if negated { !value } else { value })));
        }
        let (join_type, asked) =
            if negated { (JoinType::LeftAnti, Asked::False) } else { (JoinType::LeftSemi, Asked::True) };
        Ok((sides.two_valued(join_type, asked)?, None))
    }

    /// Adds columns to `input`, and returns the value of the test in terms of them.
    pub fn mark(
        self,
        input: LogicalPlan,
        asked: Asked,
        aliases: &mut Aliases,
    ) -> Result<(LogicalPlan, Expr)> {
        let (negated, mut sides) = (self.negated, self.sides(input, asked == Asked::Value, aliases)?);
        let verdict = (asked == Asked::Value && sides.list.single.is_none())
            .then(|| sides.list.outputs.pop())
            .flatten();
        let (plan, value) = match verdict {
            _ if sides.list.single.is_some() => sides.single()?,
            Some(verdict) if sides.is_nullable => sides.three_valued(verdict)?,
            _ => {
                let plan =
                    sides.two_valued(JoinType::LeftMark, if negated { asked.negated() } else { asked })?;
                let mark = plan.schema().columns().pop().map(Expr::Column).unwrap_or_default();
                (plan, mark)
            }
        };
        Ok((plan, if negated { !value } else { value }))
    }

    /// With `verdict`, a list of several rows gets one more output, for [`BestMatch`].
    fn sides(self, input: LogicalPlan, verdict: bool, aliases: &mut Aliases) -> Result<Sides> {
        let is_exists = self.operands.is_empty();
        let mut list = List::of(if is_exists { rows_of(&self.subquery) } else { &self.subquery }, aliases)?;
        if is_exists {
            list.outputs.clear();
        } else if list.outputs.len() != self.operands.len() {
            let (values, columns) = (self.operands.len(), list.outputs.len());
            return plan_err!("IN compares {values} values with a subquery that has {columns} columns");
        }
        let schema = Arc::clone(input.schema());
        let mut operands = Vec::new();
        let mut is_nullable = false;
        for (operand, output) in self.operands.into_iter().zip(&mut list.outputs) {
            let (left, right) = (operand.get_type(&schema)?, output.get_type(list.rows.schema())?);
            let common = comparison_coercion(&left, &right)
                .ok_or_else(|| plan_datafusion_err!("IN can't compare {left} with {right}"))?;
            is_nullable |= operand.nullable(&schema)? || output.nullable(list.rows.schema())?;
            *output = std::mem::take(output).cast_to(&common, list.rows.schema())?;
            operands.push(operand.cast_to(&common, &schema)?);
        }
        if is_exists && list.terms.is_empty() && list.single.is_none() {
            list.rows = LogicalPlanBuilder::from(list.rows).limit(0, Some(1))?.build()?;
        }
        if verdict && list.single.is_none() {
            list.outputs.push(lit(ScalarValue::Boolean(None)).alias("verdict"));
        }
        let mut list = list.seal(aliases)?;
        for expr in list.terms.iter_mut().chain(&mut list.outputs).chain(&mut list.single) {
            *expr = bind_outer(std::mem::take(expr), &schema)?;
        }
        // As columns, so that each is computed once, and a constant one isn't moved into the list.
        let mut computed = Vec::new();
        for operand in operands.iter_mut().filter(|operand| operand.try_as_col().is_none()) {
            let name = aliases.next();
            computed
                .push(std::mem::replace(operand, Expr::Column(Column::new_unqualified(&name))).alias(name));
        }
        let mut outer = LogicalPlanBuilder::from(input);
        if !computed.is_empty() {
            outer = outer.project(schema.columns().into_iter().map(Expr::Column).chain(computed))?;
        }
        Ok(Sides {
            outer,
            compared: operands.into_iter().zip(list.outputs.clone()).collect(),
            list,
            is_nullable,
        })
    }
}

impl Sides {
    fn join(self, join_type: JoinType, comparisons: Vec<Expr>) -> Result<LogicalPlan> {
        let condition = conjunction(comparisons.into_iter().chain(self.list.terms)).unwrap_or(lit(true));
        self.outer.join_on(self.list.rows, join_type, [condition])?.build()
    }

    /// `IN` is true if some row is equal, and false if none may be: plain joins, on any engine.
    fn two_valued(self, join_type: JoinType, asked: Asked) -> Result<LogicalPlan> {
        let compare = |(operand, listed): &(Expr, Expr)| match operand.clone().eq(listed.clone()) {
            equal if asked == Asked::False && self.is_nullable => equal.is_not_false(),
            equal => equal,
        };
        let comparisons = self.compared.iter().map(compare).collect();
        self.join(join_type, comparisons)
    }

    fn three_valued(self, verdict: Expr) -> Result<(LogicalPlan, Expr)> {
        let is_listed = |value: &Expr| {
            value.try_as_col().is_some_and(|column| self.list.rows.schema().has_column(column))
        };
        if !self.compared.iter().all(|(_, listed)| is_listed(listed)) {
            return not_impl_err!(
                "an IN whose subquery selects a value of the outer query is supported only as a condition"
            );
        }
        let term = BestMatch::term(verdict.clone(), self.compared.clone());
        Ok((self.join(JoinType::Left, vec![term])?, BestMatch::value(verdict)))
    }

    fn single(mut self) -> Result<(LogicalPlan, Expr)> {
        let equal = conjunction(self.compared.drain(..).map(|(operand, listed)| operand.eq(listed)))
            .unwrap_or(lit(true));
        let value = when(self.list.single.take().unwrap_or(lit(true)), equal).otherwise(lit(false))?;
        Ok((self.join(JoinType::Left, Vec::new())?, value))
    }
}

/// The part of a subquery that decides whether it has any row.
fn rows_of(plan: &LogicalPlan) -> &LogicalPlan {
    match plan {
        LogicalPlan::Limit(limit)
            if matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
                && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(None | Some(1..)))) =>
        {
            rows_of(&limit.input)
        }
        LogicalPlan::Projection(projection) => rows_of(&projection.input),
        LogicalPlan::SubqueryAlias(alias) => rows_of(&alias.input),
        LogicalPlan::Distinct(Distinct::All(input)) => rows_of(input),
        other => other,
    }
}

/// Makes plain columns of the references to `outer`. Those to a query further out remain.
fn bind_outer(expr: Expr, outer: &DFSchema) -> Result<Expr> {
    let bound = expr.transform_up(|node| match node {
        Expr::OuterReferenceColumn(_, column) if outer.has_column(&column) => {
            Ok(Transformed::yes(Expr::Column(column)))
        }
        other => Ok(Transformed::no(other)),
    });
    bound.data()
}
