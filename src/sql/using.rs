//! `USING` and `NATURAL` outer joins with the standard's merged key.
//!
//! DataFusion lets the bare key stand for one side's column, which is NULL where that side has no
//! row. We add a column that holds the key of whichever side has it, and have the bare name and `*`
//! pick that column, while `left.key` and `right.key` keep their meaning.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{
    Column, DFSchema, JoinConstraint as Constraint, JoinType, NullEquality, Result, internal_err,
    not_impl_err,
};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::expr_rewriter::normalize_col;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{EmptyRelation, Expr, Join, LogicalPlan, LogicalPlanBuilder, exists, lit};
use datafusion::sql::sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor, TableWithJoins};

use super::relations::{Tag, nest};

/// Starts the qualifier of a merged key. Of the columns that one key stands for, `*` keeps the one
/// whose qualifier sorts first.
const MERGED: &str = "(using";

/// The type and the constraint of a join whose keys are merged.
fn merging(join: &ast::Join) -> Option<(JoinType, &JoinConstraint)> {
    let (join_type, constraint) = match &join.join_operator {
        JoinOperator::Join(constraint) | JoinOperator::Inner(constraint) => (JoinType::Inner, constraint),
        JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => (JoinType::Left, constraint),
        JoinOperator::Right(constraint) | JoinOperator::RightOuter(constraint) => {
            (JoinType::Right, constraint)
        }
        JoinOperator::FullOuter(constraint) => (JoinType::Full, constraint),
        _ => return None,
    };
    let lateral = matches!(
        join.relation,
        TableFactor::Derived { lateral: true, .. }
            | TableFactor::Function { lateral: true, .. }
            | TableFactor::UNNEST { .. }
    );
    (!lateral && matches!(constraint, JoinConstraint::Using(_) | JoinConstraint::Natural))
        .then_some((join_type, constraint))
}

pub(super) fn has_merged_keys(from: &TableWithJoins) -> bool {
    let mut relations = std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation));
    from.joins.iter().any(|join| merging(join).is_some())
        || relations.any(|relation| matches!(relation, TableFactor::NestedJoin { table_with_joins, .. } if has_merged_keys(table_with_joins)))
}

/// DataFusion finds a bare key ambiguous in `WHERE`, so we plan that clause too. It travels to the
/// relation planner as this relation, which is never planned.
pub(super) fn carry(condition: ast::Expr) -> TableWithJoins {
    let relation = TableFactor::UNNEST {
        alias: None,
        array_exprs: vec![condition],
        with_offset: false,
        with_offset_alias: None,
        with_ordinality: false,
    };
    TableWithJoins { relation, joins: Vec::new() }
}

pub(super) fn filter(
    mut from: TableWithJoins,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let Some(ast::Join { relation: TableFactor::UNNEST { mut array_exprs, .. }, .. }) = from.joins.pop()
    else {
        return internal_err!("a FROM clause was tagged that carries no WHERE");
    };
    let input = context.plan(nest(from, None))?;
    let condition = context
        .sql_to_expr(array_exprs.pop().unwrap_or(ast::Expr::value(ast::Value::Null)), input.schema())?;
    LogicalPlanBuilder::from(input).filter(condition)?.build()
}

/// Tags the `USING` and `NATURAL` joins of a chain, if any is an outer join. Returns whether so.
pub(super) fn tag_joins(from: &mut TableWithJoins, count: &mut usize) -> bool {
    let mut outer = from.joins.iter().filter_map(merging).any(|(join_type, _)| join_type != JoinType::Inner);
    for relation in
        std::iter::once(&mut from.relation).chain(from.joins.iter_mut().map(|join| &mut join.relation))
    {
        if let TableFactor::NestedJoin { table_with_joins, .. } = relation {
            outer |= tag_joins(table_with_joins, count);
        }
    }
    for join in std::mem::take(&mut from.joins) {
        let merges = outer && merging(&join).is_some();
        from.joins.push(join);
        if merges {
            *count += 1;
            let joined =
                TableWithJoins { relation: from.relation.clone(), joins: std::mem::take(&mut from.joins) };
            from.relation = nest(joined, Some(&Tag::Using(*count)));
        }
    }
    outer
}

/// Plans a chain of joins whose last merges its keys.
pub(super) fn plan(
    mut chain: TableWithJoins,
    number: usize,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let last = chain.joins.pop();
    let Some((last, (join_type, constraint))) = last.as_ref().and_then(|last| Some((last, merging(last)?)))
    else {
        return internal_err!("a join was tagged that has no USING");
    };
    let (left, right) = (context.plan(nest(chain, None))?, context.plan(last.relation.clone())?);
    let mut names: Vec<String> = Vec::new();
    if let JoinConstraint::Using(columns) = constraint {
        for column in columns {
            let [part] = &column.0[..] else {
                return not_impl_err!("USING takes bare column names, not {column}");
            };
            names.extend(part.as_ident().map(|name| context.normalize_ident(name.clone())));
        }
    } else {
        for field in left.schema().fields() {
            if right.schema().has_column_with_unqualified_name(field.name()) && !names.contains(field.name())
            {
                names.push(field.name().clone());
            }
        }
    }

    let qualifier = format!("{MERGED} {number})");
    let (mut conditions, mut columns) = (Vec::new(), Vec::new());
    for name in &names {
        let key = |side: &LogicalPlan| normalize_col(Expr::Column(Column::from_name(name)), side);
        let (left, right) = (key(&left)?, key(&right)?);
        conditions.push(left.clone().eq(right.clone()));
        let merged = match join_type {
            JoinType::Right => right,
            JoinType::Full => coalesce(vec![left, right]),
            _ => left,
        };
        columns.push(
            merged.alias_qualified(Some(datafusion::common::TableReference::bare(qualifier.as_str())), name),
        );
    }
    conditions.extend(names.is_empty().then(|| lit(true)));
    let joined = LogicalPlanBuilder::from(left).join_on(right, join_type, conditions)?;
    let superseded = |column: &Column| {
        names.contains(&column.name)
            && column.relation.as_ref().is_some_and(|table| table.table().starts_with(MERGED))
    };
    columns
        .extend(joined.schema().columns().into_iter().filter(|column| !superseded(column)).map(Expr::Column));
    let mut plan = joined.project(columns)?;
    for name in &names {
        let alike = plan.schema().columns_with_unqualified_name(name);
        plan = plan.filter(declare_alike(alike)?)?;
    }
    plan.build()
}

/// A condition that is always true, and so is optimized away. DataFusion lets a bare name stand for
/// the first of several columns if some `USING` join of the plan mentions them all; this is one.
fn declare_alike(mut columns: Vec<Column>) -> Result<Expr> {
    let relation = |columns: &[Column]| -> Result<Arc<LogicalPlan>> {
        let field = |column: &Column| {
            (column.relation.clone(), Arc::new(Field::new(&column.name, DataType::Int8, true)))
        };
        let schema = DFSchema::new_with_metadata(columns.iter().map(field).collect(), Default::default())?;
        Ok(Arc::new(LogicalPlan::EmptyRelation(EmptyRelation {
            produce_one_row: false,
            schema: Arc::new(schema),
        })))
    };
    let others = columns.split_off(1);
    let on =
        others.iter().map(|other| (Expr::Column(columns[0].clone()), Expr::Column(other.clone()))).collect();
    let join = Join::try_new(
        relation(&columns)?,
        relation(&others)?,
        on,
        None,
        JoinType::Inner,
        Constraint::Using,
        NullEquality::NullEqualsNothing,
        false,
    )?;
    Ok(lit(true).or(exists(Arc::new(LogicalPlan::Join(join)))))
}
