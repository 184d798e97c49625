//! Rewriting the clauses of one `SELECT`. They differ in whether a bare name means an input column
//! or an output's alias; a merged key ranks as any input column does.

use std::ops::ControlFlow;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    Distinct, Expr, GroupByExpr, ObjectName, OrderBy, OrderByExpr, OrderByKind, Select, SelectItem, Visit,
    visit_expressions,
};

use super::from::resolve_from;
use super::names::resolve_names;
use super::outputs::{Kind, Output, resolve_outputs, select_list};
use super::resolver::Resolver;
use super::scope::Scope;
use super::syntax;

pub(super) fn resolve_select(
    select: &mut Select,
    order_by: Option<&mut OrderBy>,
    outer: &Resolver,
) -> Result<()> {
    let scope = resolve_from(&mut select.from, outer)?;
    let resolver = outer.within(&scope);
    resolve_names(&mut select.selection, &resolver, &[])?;
    resolve_names(&mut select.named_window, &resolver, &[])?;
    if !resolver.has_keys() {
        // No name can be a key here, so only subqueries are left to rewrite.
        resolve_names(&mut select.projection, &resolver, &[])?;
        resolve_names(&mut select.distinct, &resolver, &[])?;
        resolve_names(&mut select.group_by, &resolver, &[])?;
        resolve_names(&mut select.having, &resolver, &[])?;
        resolve_names(&mut select.qualify, &resolver, &[])?;
        return order_by.map_or(Ok(()), |order_by| resolve_names(order_by, &resolver, &[]));
    }
    let outputs = resolve_outputs(std::mem::take(&mut select.projection), &scope, &resolver)?;
    let clauses = Clauses { scope: &scope, resolver: &resolver, outputs: &outputs };
    let sorted_by = order_by.as_deref().map(|order_by| clauses.qualified_names(order_by)).unwrap_or_default();
    select.projection = select_list(&outputs, &sorted_by);
    clauses.resolve_grouping(select)?;
    if let Some(Distinct::On(exprs)) = &mut select.distinct {
        exprs.iter_mut().try_for_each(|expr| clauses.resolve_over_input(expr))?;
    }
    order_by.map_or(Ok(()), |order_by| clauses.resolve_order_by(order_by, select))
}

/// What the clauses that follow the select list can refer to.
struct Clauses<'a> {
    scope: &'a Scope,
    resolver: &'a Resolver<'a>,
    outputs: &'a [Output],
}

impl Clauses<'_> {
    /// `GROUP BY`, `HAVING` and `QUALIFY`, in which an input column outranks an alias.
    fn resolve_grouping(&self, select: &mut Select) -> Result<()> {
        if let GroupByExpr::All(modifiers) = &mut select.group_by {
            // DataFusion would group by the outputs with their aliases, which fails for a shared name.
            let plain = (1..).zip(self.outputs).filter(|(_, output)| !self.aggregates(&output.expr));
            let positions = plain.map(|(position, _)| syntax::number(position)).collect();
            select.group_by = GroupByExpr::Expressions(positions, std::mem::take(modifiers));
        }
        let mut grouped = Vec::new();
        if let GroupByExpr::Expressions(exprs, _) = &mut select.group_by {
            grouped.extend(exprs.iter().filter_map(|expr| self.bare_name(expr)));
            exprs.extend(grouped.iter().flat_map(|name| self.selected_equals(name)));
        }
        let unrivalled = self.aliases(|name| self.scope.named(name).is_empty());
        resolve_names(&mut select.group_by, self.resolver, &unrivalled)?;
        resolve_names(&mut select.qualify, self.resolver, &unrivalled)?;
        // HAVING can't see an input column that isn't grouped.
        let in_having = self.aliases(|name| unrivalled.contains(name) || !grouped.contains(name));
        resolve_names(&mut select.having, self.resolver, &in_having)
    }

    /// The outputs that an inner join has found equal to the key of this name. DataFusion accepts
    /// `SELECT b.k FROM a JOIN b USING (k) GROUP BY k`, so these are grouped along with the key.
    fn selected_equals(&self, name: &str) -> Vec<Expr> {
        let [key] = self.scope.named(name)[..] else { return Vec::new() };
        let is_equal = |expr: &&Expr| {
            let Expr::CompoundIdentifier(parts) = expr else { return false };
            let Some((last, relation)) = parts.split_last() else { return false };
            let Ok(relation) = self.resolver.table_reference(ObjectName::from(relation.to_vec())) else {
                return false;
            };
            let mut equals = key.equals.iter().filter_map(|column| column.relation.as_ref());
            self.resolver.normalize(last) == name && equals.any(|equal| equal.resolved_eq(&relation))
        };
        self.outputs.iter().map(|output| &output.expr).filter(is_equal).cloned().collect()
    }

    /// `ORDER BY`, in which an output outranks an input column.
    fn resolve_order_by(&self, order_by: &mut OrderBy, select: &Select) -> Result<()> {
        let terms = match &mut order_by.kind {
            OrderByKind::Expressions(terms) => terms,
            &mut OrderByKind::All(options) => {
                // DataFusion takes ALL to mean the outputs' names, which fails if one has an alias.
                let term =
                    |position| OrderByExpr { expr: syntax::number(position), options, with_fill: None };
                order_by.kind = OrderByKind::Expressions((1..=self.outputs.len()).map(term).collect());
                return Ok(());
            }
        };
        // DataFusion drops an alias that only repeats the name of its column.
        let alias = |item: &SelectItem| match item {
            SelectItem::ExprWithAlias { expr: Expr::CompoundIdentifier(parts), alias }
                if parts.last() == Some(alias) =>
            {
                None
            }
            SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.clone()),
            _ => None,
        };
        let aliases: Vec<String> = select.projection.iter().filter_map(alias).collect();
        for OrderByExpr { expr, .. } in terms {
            if matches!(select.distinct, Some(Distinct::On(_))) {
                self.resolve_over_input(expr)?;
            } else if let Some(position) = self.output_position(expr) {
                *expr = syntax::number(position + 1);
            } else {
                resolve_names(expr, self.resolver, &aliases)?;
                // Under DISTINCT, DataFusion doesn't recognize an output's expression behind an alias.
                let is_same = |output: &Output| output.kind == Kind::Aliased && output.expr == *expr;
                if let Some(position) = self.outputs.iter().position(is_same)
                    && select.distinct == Some(Distinct::Distinct)
                    && !matches!(expr, Expr::Value(_) | Expr::Identifier(_))
                {
                    *expr = syntax::number(position + 1);
                }
            }
        }
        Ok(())
    }

    /// A term of `DISTINCT ON` or of its `ORDER BY`. Both are evaluated before the select list.
    fn resolve_over_input(&self, expr: &mut Expr) -> Result<()> {
        match self.output_position(expr) {
            Some(position) => *expr = self.outputs[position].expr.clone(),
            None => resolve_names(expr, self.resolver, &[])?,
        }
        Ok(())
    }

    /// The output that `expr` is the bare name of, if an input column that is a key has that name
    /// too. In `SELECT a.k, k`, the name means the output that was written without a qualifier.
    fn output_position(&self, expr: &Expr) -> Option<usize> {
        let Expr::Identifier(ident) = expr else { return None };
        if matches!(self.resolver.key(ident), Ok(None)) {
            return None;
        }
        let name = self.resolver.normalize(ident);
        let named = self.outputs.iter().enumerate().filter(|(_, output)| output.is_named(&name));
        named.min_by_key(|(_, output)| output.kind == Kind::Plain).map(|(position, _)| position)
    }

    fn aliases(&self, wanted: impl Fn(&String) -> bool) -> Vec<String> {
        let aliased = self.outputs.iter().filter(|output| output.kind == Kind::Aliased);
        aliased.filter_map(|output| output.name.clone()).filter(wanted).collect()
    }

    fn aggregates(&self, expr: &Expr) -> bool {
        let search = visit_expressions(expr, |expr| match expr {
            Expr::Function(call) if self.resolver.is_aggregate_or_window(call) => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        search.is_break()
    }

    fn bare_name(&self, expr: &Expr) -> Option<String> {
        match expr {
            Expr::Identifier(name) => Some(self.resolver.normalize(name)),
            _ => None,
        }
    }

    /// The names of the columns that `node` mentions with a qualifier.
    fn qualified_names(&self, node: &impl Visit) -> Vec<String> {
        let mut names = Vec::new();
        let _ = visit_expressions(node, |expr| {
            if let Expr::CompoundIdentifier(parts) = expr {
                names.extend(parts.last().map(|name| self.resolver.normalize(name)));
            }
            ControlFlow::<()>::Continue(())
        });
        names
    }
}
