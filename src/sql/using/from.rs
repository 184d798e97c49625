//! Rewriting a `FROM` clause: each `USING` and `NATURAL` becomes an `ON`.

use std::ops::ControlFlow;

use datafusion::common::{DFSchema, DataFusionError, JoinType, Result, plan_err};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, JoinConstraint, JoinOperator, ObjectNamePart, Select, TableAlias, TableFactor,
    TableWithJoins, Value, VisitorMut,
};

use super::names::resolve_names;
use super::outputs::{Output, select_list};
use super::resolver::Resolver;
use super::scope::{KeyPair, Scope};
use super::syntax;

/// Returns the columns that the rest of the `SELECT` sees.
pub(super) fn resolve_from(from: &mut [TableWithJoins], resolver: &Resolver) -> Result<Scope> {
    from.iter_mut().try_fold(Scope::of(DFSchema::empty()), |before, chain| {
        Ok(before.beside(&resolve_chain(chain, &before, resolver)?))
    })
}

/// `before` has the columns to the left of the chain, which a lateral relation may use.
fn resolve_chain(chain: &mut TableWithJoins, before: &Scope, resolver: &Resolver) -> Result<Scope> {
    let mut left = resolve_relation(&mut chain.relation, before, resolver)?;
    for (index, join) in chain.joins.iter_mut().enumerate() {
        let preceding = before.beside(&left);
        let mut right = resolve_relation(&mut join.relation, &preceding, resolver)?;
        if left.clashes_with(&right) && give_alias(&mut join.relation, &preceding) {
            right = Scope::of(resolver.within(&preceding).schema_of(&join.relation)?);
        }
        if index == 0 && left.clashes_with(&right) && give_alias(&mut chain.relation, before) {
            left = Scope::of(resolver.within(before).schema_of(&chain.relation)?);
        }
        left = match parts(&mut join.join_operator) {
            Some((join_type, constraint)) => {
                let keys = resolve_constraint(constraint, &left, &right, resolver)?;
                left.join(&right, join_type, &keys)
            }
            None => left.beside(&right),
        };
    }
    Ok(left)
}

/// Names a subquery that has no alias, and returns whether it was one. Its computed columns, a full
/// join's key among them, need a qualifier to stand beside another column of the same name.
fn give_alias(relation: &mut TableFactor, before: &Scope) -> bool {
    let TableFactor::Derived { alias: alias @ None, .. } = relation else { return false };
    // The position of its first column sets it apart from the other relations.
    let name = syntax::quoted(&format!("subquery_{}", before.schema.fields().len() + 1));
    *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
    true
}

fn resolve_relation(relation: &mut TableFactor, before: &Scope, resolver: &Resolver) -> Result<Scope> {
    let lateral = resolver.within(before);
    let resolver = match relation {
        TableFactor::NestedJoin { table_with_joins, alias } => {
            let inside = resolve_chain(table_with_joins, before, resolver)?;
            if alias.is_none() {
                return Ok(inside);
            }
            if inside.has_keys() {
                // An alias names the columns of `*`, and hides each side's own key.
                let outputs: Vec<Output> = inside.columns.iter().map(Output::of).collect();
                let subquery =
                    Box::new(syntax::select(select_list(&outputs, &[]), *table_with_joins.clone()));
                *relation =
                    TableFactor::Derived { lateral: false, subquery, alias: alias.take(), sample: None };
            }
            return lateral.schema_of(relation).map(Scope::of);
        }
        TableFactor::Derived { lateral: true, .. }
        | TableFactor::Function { lateral: true, .. }
        | TableFactor::UNNEST { .. } => &lateral,
        _ => resolver,
    };
    resolve_names(relation, resolver, &[])?;
    resolver.schema_of(relation).map(Scope::of)
}

/// Returns the keys that the join merges.
fn resolve_constraint<'a>(
    constraint: &mut JoinConstraint,
    left: &'a Scope,
    right: &'a Scope,
    resolver: &Resolver,
) -> Result<Vec<KeyPair<'a>>> {
    let names: Vec<String> = match constraint {
        JoinConstraint::Using(columns) => {
            let names = columns.iter().map(|column| match &column.0[..] {
                [ObjectNamePart::Identifier(name)] => Ok(resolver.normalize(name)),
                _ => plan_err!("USING takes bare column names, not {column}"),
            });
            names.collect::<Result<_>>()?
        }
        JoinConstraint::Natural => {
            let names = left.columns.iter().map(|column| column.name.clone());
            names.filter(|name| !right.named(name).is_empty()).collect()
        }
        JoinConstraint::On(condition) => {
            resolve_names(condition, &resolver.within(&left.beside(right)), &[])?;
            return Ok(Vec::new());
        }
        JoinConstraint::None => return Ok(Vec::new()),
    };
    let mut keys: Vec<KeyPair> = Vec::new();
    for name in names {
        if keys.iter().all(|key| key.left.name != name) {
            keys.push(KeyPair::find(&name, left, right)?);
        }
    }
    // In `t SEMI JOIN t USING (k)` no condition could tell the sides apart, but DataFusion can.
    if !left.clashes_with(right) {
        let equalities =
            keys.iter().map(|key| syntax::binary(key.left.expr(), BinaryOperator::Eq, key.right.expr()));
        let all = equalities.reduce(|all, next| syntax::binary(all, BinaryOperator::And, next));
        *constraint = JoinConstraint::On(all.unwrap_or(Expr::value(Value::Boolean(true))));
    }
    Ok(keys)
}

/// `None` for a cross join, and for the kinds that DataFusion refuses.
fn parts(operator: &mut JoinOperator) -> Option<(JoinType, &mut JoinConstraint)> {
    Some(match operator {
        JoinOperator::Join(on) | JoinOperator::Inner(on) => (JoinType::Inner, on),
        JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (JoinType::Left, on),
        JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (JoinType::Right, on),
        JoinOperator::FullOuter(on) => (JoinType::Full, on),
        JoinOperator::Semi(on) | JoinOperator::LeftSemi(on) => (JoinType::LeftSemi, on),
        JoinOperator::Anti(on) | JoinOperator::LeftAnti(on) => (JoinType::LeftAnti, on),
        JoinOperator::RightSemi(on) => (JoinType::RightSemi, on),
        JoinOperator::RightAnti(on) => (JoinType::RightAnti, on),
        _ => return None,
    })
}

/// Looks for a `USING` or `NATURAL` join. SQL that has none needs no work.
#[derive(Default)]
pub(super) struct FindUsing {
    pub found: bool,
}

impl FindUsing {
    fn search(&mut self, chain: &mut TableWithJoins) {
        let mut joins = chain.joins.iter_mut().filter_map(|join| parts(&mut join.join_operator));
        self.found |= joins.any(|(_, on)| matches!(on, JoinConstraint::Using(_) | JoinConstraint::Natural));
    }
}

impl VisitorMut for FindUsing {
    type Break = DataFusionError;

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<DataFusionError> {
        select.from.iter_mut().for_each(|chain| self.search(chain));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<DataFusionError> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = relation {
            self.search(table_with_joins);
        }
        ControlFlow::Continue(())
    }
}
