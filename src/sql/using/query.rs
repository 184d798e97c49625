//! Rewriting a query: its CTEs, and each `SELECT` of its body.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{Cte, Query, SetExpr, SetOperator};

use super::from::FindUsing;
use super::names::resolve_names;
use super::resolver::Resolver;
use super::select::resolve_select;
use super::syntax;
use crate::sql::walk;

pub(super) fn resolve_query(query: &mut Query, resolver: &Resolver) -> Result<()> {
    let mut search = FindUsing::default();
    walk(query, &mut search)?;
    if !search.found && !resolver.has_keys() {
        return Ok(());
    }
    let mut resolver = resolver.clone();
    if let Some(with) = &mut query.with {
        for cte in &mut with.cte_tables {
            resolve_cte(cte, with.recursive, &mut resolver)?;
        }
    }
    match query.body.as_mut() {
        SetExpr::Select(select) => resolve_select(select, query.order_by.as_mut(), &resolver)?,
        // Here ORDER BY sees only the output, which has no merged keys.
        body => resolve_body(body, &resolver)?,
    }
    // Nor do pipe operators see any, but they may hold subqueries.
    resolve_names(&mut query.pipe_operators, &resolver, &[])
}

fn resolve_cte(cte: &mut Cte, recursive: bool, resolver: &mut Resolver) -> Result<()> {
    match cte.query.body.as_mut() {
        // The first term gives the columns, and the second may read them.
        SetExpr::SetOperation { op: SetOperator::Union, left, right, .. } if recursive => {
            resolve_body(left, resolver)?;
            resolver.declare_cte(&cte.alias, syntax::query(SetExpr::clone(left)))?;
            resolve_body(right, resolver)
        }
        _ => {
            resolve_query(&mut cte.query, resolver)?;
            resolver.declare_cte(&cte.alias, Query::clone(&cte.query))
        }
    }
}

fn resolve_body(mut body: &mut SetExpr, resolver: &Resolver) -> Result<()> {
    // A long UNION nests on the left, so a loop keeps the stack shallow.
    while let SetExpr::SetOperation { left, right, .. } = body {
        resolve_body(right, resolver)?;
        body = left;
    }
    match body {
        SetExpr::Select(select) => resolve_select(select, None, resolver),
        other => resolve_names(other, resolver, &[]),
    }
}
