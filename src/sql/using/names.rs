//! Rewriting expressions: each bare name of a merged key becomes the key's value.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, Expr, FunctionArg, FunctionArguments, Ident, Query, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::tokenizer::Span;

use super::query::resolve_query;
use super::resolver::Resolver;
use crate::sql::{stop_on_error, walk};

/// Rewrites the expressions and subqueries in `node`. See [`Names::new`] for `aliases`.
pub(super) fn resolve_names(node: &mut impl VisitMut, resolver: &Resolver, aliases: &[String]) -> Result<()> {
    walk(node, &mut Names::new(resolver, aliases))
}

pub(super) struct Names<'a> {
    resolver: &'a Resolver<'a>,
    aliases: &'a [String],
    /// Whether a key was replaced, other than in a subquery.
    pub replaced: bool,
    /// How many queries the walk is inside. Each is rewritten whole on entry, and then passed over.
    queries: usize,
    /// How many aggregate and window calls the walk is inside.
    aggregates: usize,
    /// The parameters of the lambdas that the walk is inside.
    parameters: Vec<String>,
    /// Where the identifiers stand that the parser takes for expressions, but that name no column.
    not_columns: Vec<Span>,
}

impl<'a> Names<'a> {
    /// `aliases` are the output names that hide a key of the same name here. They never do in the
    /// arguments of an aggregate or a window function, which read the input.
    pub fn new(resolver: &'a Resolver<'a>, aliases: &'a [String]) -> Self {
        Self {
            resolver,
            aliases,
            replaced: false,
            queries: 0,
            aggregates: 0,
            parameters: Vec::new(),
            not_columns: Vec::new(),
        }
    }

    fn enter(&mut self, expr: &Expr) {
        match expr {
            Expr::Function(function) => {
                self.aggregates += usize::from(self.resolver.is_aggregate_or_window(function));
                let FunctionArguments::List(list) = &function.args else { return };
                for argument in &list.args {
                    if let FunctionArg::ExprNamed { name: Expr::Identifier(name), .. } = argument {
                        self.not_columns.push(name.span);
                    }
                }
            }
            Expr::Lambda(lambda) => {
                self.parameters
                    .extend(lambda.params.iter().map(|parameter| self.resolver.normalize(&parameter.name)));
            }
            // In `t.list[1].field`, each of the three names is parsed as an expression.
            Expr::CompoundFieldAccess { root, access_chain } => {
                if let (Expr::Identifier(name), [AccessExpr::Dot(_), ..]) = (root.as_ref(), &access_chain[..])
                    && self.resolver.is_relation(name)
                {
                    self.not_columns.push(name.span);
                }
                for access in access_chain {
                    if let AccessExpr::Dot(Expr::Identifier(name)) = access {
                        self.not_columns.push(name.span);
                    }
                }
            }
            _ => {}
        }
    }

    fn leave(&mut self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::Function(function) => {
                self.aggregates -= usize::from(self.resolver.is_aggregate_or_window(function))
            }
            Expr::Lambda(lambda) => self.parameters.truncate(self.parameters.len() - lambda.params.len()),
            Expr::Identifier(name) if self.is_input_column(name) => {
                if let Some(key) = self.resolver.key(name)? {
                    *expr = key.expr();
                    self.replaced = true;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn is_input_column(&self, ident: &Ident) -> bool {
        let name = self.resolver.normalize(ident);
        let is_alias = self.aggregates == 0 && self.aliases.contains(&name);
        !is_alias && !self.parameters.contains(&name) && !self.not_columns.contains(&ident.span)
    }
}

impl VisitorMut for Names<'_> {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<DataFusionError> {
        self.queries += 1;
        stop_on_error(if self.queries == 1 { resolve_query(query, self.resolver) } else { Ok(()) })
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<DataFusionError> {
        self.queries -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        if self.queries == 0 {
            self.enter(expr);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        stop_on_error(if self.queries == 0 { self.leave(expr) } else { Ok(()) })
    }
}
