//! A subquery with its references to the outer query pulled out of it.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, NullEquality, Result, not_impl_err};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprSchemable, FetchType, Join, LogicalPlan, LogicalPlanBuilder, Operator,
    SkipType, binary_expr, lit, when,
};

/// Gives the relations that a rewrite adds names of their own.
#[derive(Default)]
pub(super) struct Aliases(usize);

impl Aliases {
    pub fn next(&mut self) -> String {
        self.0 += 1;
        format!("__subquery_{}", self.0)
    }
}

/// For one outer row, the subquery gives `outputs` for each row of `rows` that meets the `terms`.
/// Both are over the columns of `rows`, and those of the outer query.
pub(super) struct List {
    pub rows: LogicalPlan,
    pub terms: Vec<Expr>,
    pub outputs: Vec<Expr>,
    /// Set for an aggregate without `GROUP BY`, which has a row even where no row meets the terms.
    /// At most one then does, the outputs are right for a padded row, and this tells whether the
    /// subquery keeps its row.
    pub single: Option<Expr>,
}

fn is_correlated(plan: &LogicalPlan) -> bool {
    !plan.all_out_ref_exprs().is_empty()
}

fn unsupported<T>(place: &str) -> Result<T> {
    not_impl_err!("IN and EXISTS don't support a reference to the outer query {place}")
}

impl List {
    pub fn of(plan: &LogicalPlan, aliases: &mut Aliases) -> Result<Self> {
        if !is_correlated(plan) {
            let outputs = plan.schema().columns().into_iter().map(Expr::Column).collect();
            return Ok(Self { rows: plan.clone(), terms: Vec::new(), outputs, single: None });
        }
        match plan {
            LogicalPlan::SubqueryAlias(alias) => Self::of(&alias.input, aliases),
            LogicalPlan::Subquery(nested) => Self::of(&nested.subquery, aliases),
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => Self::of(&sort.input, aliases),
            LogicalPlan::Filter(filter) => {
                let list = Self::of(&filter.input, aliases)?;
                let predicate = list.resolve(&filter.predicate, filter.input.schema())?;
                list.filter(predicate)
            }
            LogicalPlan::Projection(projection) => {
                let mut list = Self::of(&projection.input, aliases)?;
                let outputs =
                    projection.expr.iter().map(|expr| list.resolve(expr, projection.input.schema()));
                list.outputs = outputs.collect::<Result<_>>()?;
                // A volatile output must be computed once, however often it is used above.
                let is_volatile = list.single.is_none() && list.outputs.iter().any(Expr::is_volatile);
                if is_volatile { list.seal(aliases) } else { Ok(list) }
            }
            LogicalPlan::Distinct(Distinct::All(input)) => match Self::of(input, aliases)? {
                list if list.single.is_some() => Ok(list),
                list if list.outputs.iter().any(Expr::contains_outer) => {
                    unsupported("in the columns of a DISTINCT")
                }
                list => {
                    let list = list.seal(aliases)?;
                    Ok(Self { rows: LogicalPlanBuilder::from(list.rows).distinct()?.build()?, ..list })
                }
            },
            LogicalPlan::Limit(limit) => {
                match (Self::of(&limit.input, aliases)?, limit.get_skip_type()?, limit.get_fetch_type()?) {
                    (list, SkipType::Literal(0), FetchType::Literal(None | Some(1..)))
                        if list.single.is_some() =>
                    {
                        Ok(list)
                    }
                    (list, _, FetchType::Literal(Some(0))) => {
                        let rows = LogicalPlanBuilder::from(list.rows).limit(0, Some(0))?.build()?;
                        Ok(Self { rows, single: None, ..list })
                    }
                    _ => unsupported("beneath a LIMIT"),
                }
            }
            LogicalPlan::Aggregate(aggregate) => {
                Self::of(&aggregate.input, aliases)?.aggregate(aggregate, aliases)
            }
            LogicalPlan::Join(join) => Self::join(join, aliases),
            other => unsupported(&format!("in or beneath {}", other.display())),
        }
    }

    /// An expression over the subquery's own columns, which `schema` names, in terms of `rows`.
    fn resolve(&self, expr: &Expr, schema: &DFSchema) -> Result<Expr> {
        let resolved = expr.clone().unalias().transform_up(|node| match &node {
            Expr::Column(column) => {
                Ok(Transformed::yes(self.outputs[schema.index_of_column(column)?].clone()))
            }
            _ => Ok(Transformed::no(node)),
        });
        resolved.data()
    }

    fn filter(mut self, predicate: Expr) -> Result<Self> {
        if let Some(kept) = self.single.take() {
            return Ok(Self { single: Some(kept.and(predicate)), ..self });
        }
        let (terms, own): (Vec<_>, Vec<_>) =
            split_conjunction_owned(predicate).into_iter().partition(Expr::contains_outer);
        self.terms.extend(terms);
        if let Some(own) = conjunction(own) {
            self.rows = LogicalPlanBuilder::from(self.rows).filter(own)?.build()?;
        }
        Ok(self)
    }

    /// Groups by the correlated values as well, which each outer row must fix by equalities.
    fn aggregate(mut self, aggregate: &Aggregate, aliases: &mut Aliases) -> Result<Self> {
        let resolve = |exprs: &[Expr]| -> Result<Vec<Expr>> {
            exprs.iter().map(|expr| self.resolve(expr, aggregate.input.schema())).collect()
        };
        let (mut groups, functions) = (resolve(&aggregate.group_expr)?, resolve(&aggregate.aggr_expr)?);
        let is_unusual = |expr: &Expr| expr.contains_outer() || matches!(expr, Expr::GroupingSet(_));
        if self.single.is_some() || groups.iter().chain(&functions).any(is_unusual) {
            return unsupported("in an aggregate, or beneath grouping sets or two aggregates");
        }
        let (alias, width) = (aliases.next(), groups.len());
        let named = |number: usize| Expr::Column(Column::new_unqualified(format!("{alias}_{number}")));
        for term in self.terms.iter_mut().filter(|term| term.any_column_refs()) {
            let Expr::BinaryExpr(test) = term else {
                return unsupported("beneath an aggregate, but in an equality");
            };
            let (own, outer) = if test.left.contains_outer() {
                (&mut test.right, &test.left)
            } else {
                (&mut test.left, &test.right)
            };
            if !matches!(test.op, Operator::Eq | Operator::IsNotDistinctFrom)
                || own.contains_outer()
                || outer.any_column_refs()
            {
                return unsupported("beneath an aggregate, but in an equality");
            }
            groups.push(std::mem::replace(own, named(groups.len())));
        }
        // As columns, since an aggregate can't group by one expression twice.
        let first_function = groups.len() + 1;
        groups.push(lit(true));
        let input = self.rows.schema().columns().into_iter().map(Expr::Column);
        let name = |(number, expr): (usize, Expr)| expr.alias(format!("{alias}_{number}"));
        let input = LogicalPlanBuilder::from(self.rows)
            .project(input.chain(groups.into_iter().enumerate().map(name)))?;
        let rows = input
            .aggregate((0..first_function).map(named), (first_function..).zip(functions.clone()).map(name))?
            .build()?;

        let mut outputs: Vec<Expr> =
            (0..width).chain(first_function..first_function + functions.len()).map(named).collect();
        if width > 0 {
            return Ok(Self { rows, terms: self.terms, outputs, single: None });
        }
        for (output, function) in outputs.iter_mut().zip(functions) {
            let Expr::AggregateFunction(call) = function else { continue };
            let of_nothing = call.func.default_value(&output.get_type(rows.schema())?)?;
            if !of_nothing.is_null() {
                *output =
                    when(named(first_function - 1).is_null(), lit(of_nothing)).otherwise(output.clone())?;
            }
        }
        Ok(Self { rows, terms: self.terms, outputs, single: Some(lit(true)) })
    }

    /// The terms of a side whose rows the join doesn't pad or look up can wait until after it.
    fn join(join: &Join, aliases: &mut Aliases) -> Result<Self> {
        use JoinType::*;
        let (left_may, right_may) = match join.join_type {
            Inner => (true, true),
            Left | LeftSemi | LeftAnti | LeftMark => (true, false),
            Right | RightSemi | RightAnti | RightMark => (false, true),
            Full => (false, false),
        };
        let mut side = |input: &Arc<LogicalPlan>, may: bool| match Self::of(input, aliases)? {
            list if !is_correlated(input) => Ok(list),
            list if may && list.single.is_none() => list.seal(aliases),
            _ => unsupported("on this side of a join"),
        };
        let (left, right) = (side(&join.left, left_may)?, side(&join.right, right_may)?);
        let both = join.left.schema().join(join.right.schema())?;
        let mut list = Self {
            terms: [left.terms, right.terms].concat(),
            outputs: [left.outputs, right.outputs].concat(),
            ..left
        };
        let op = if join.null_equality == NullEquality::NullEqualsNull {
            Operator::IsNotDistinctFrom
        } else {
            Operator::Eq
        };
        let keys = join.on.iter().map(|(left, right)| binary_expr(left.clone(), op, right.clone()));
        let condition =
            conjunction(keys.chain(join.filter.clone())).map(|on| list.resolve(&on, &both)).transpose()?;
        let (correlated, own): (Vec<_>, Vec<_>) =
            condition.into_iter().flat_map(split_conjunction_owned).partition(Expr::contains_outer);
        if !correlated.is_empty() && join.join_type != Inner {
            return unsupported("in the condition of an outer, semi or anti join");
        }
        let own = conjunction(own).or((join.join_type != Inner).then(|| lit(true)));
        list.rows = LogicalPlanBuilder::from(list.rows).join_on(right.rows, join.join_type, own)?.build()?;
        list.terms.extend(correlated);
        // A mark is the one column that neither side has.
        let mark = || list.rows.schema().columns().pop().map(Expr::Column).unwrap_or_default();
        let output = |column: Column| {
            both.index_of_column(&column).map_or_else(|_| mark(), |index| list.outputs[index].clone())
        };
        list.outputs = join.schema.columns().into_iter().map(output).collect();
        Ok(list)
    }

    /// Computes the outputs, and each part of a term that is of the list alone, as the columns of a
    /// relation with a name of its own, so that none can be taken for another.
    pub fn seal(mut self, aliases: &mut Aliases) -> Result<Self> {
        let alias = aliases.next();
        let mut columns: Vec<(Expr, String)> = Vec::new();
        let mut column = |value: Expr| {
            let known = columns.iter().position(|(known, _)| *known == value && !value.is_volatile());
            let index = known.unwrap_or_else(|| {
                let mut name = value.try_as_col().map_or("value".to_owned(), |column| column.name.clone());
                while columns.iter().any(|(_, taken)| *taken == name) {
                    name.push('_');
                }
                columns.push((value, name));
                columns.len() - 1
            });
            Expr::Column(Column::new(Some(alias.as_str()), &columns[index].1))
        };
        let is_padded = self.single.is_some();
        let outputs = self.outputs.iter_mut().chain(&mut self.single).map(|output| (output, !is_padded));
        for (expr, is_output) in outputs.chain(self.terms.iter_mut().map(|term| (term, false))) {
            if is_output && !expr.contains_outer() {
                *expr = column(std::mem::take(expr));
                continue;
            }
            let sealed = std::mem::take(expr).transform_down(|part| {
                let is_own = match &part {
                    Expr::Column(_) => true,
                    _ if is_padded || part.contains_outer() || part.is_volatile() => false,
                    Expr::ScalarSubquery(_) => true,
                    _ => part.any_column_refs(),
                };
                Ok(if is_own {
                    Transformed::new(column(part), true, TreeNodeRecursion::Jump)
                } else {
                    Transformed::no(part)
                })
            });
            *expr = sealed.data()?;
        }
        if columns.is_empty() {
            columns.push((lit(true), "value".to_owned()));
        }
        let named = |(value, name): (Expr, String)| match value.try_as_col() {
            Some(column) if column.name == name => value,
            _ => value.alias(name),
        };
        let rows = LogicalPlanBuilder::from(self.rows).project(columns.into_iter().map(named))?;
        Ok(Self { rows: rows.alias(alias)?.build()?, ..self })
    }
}
