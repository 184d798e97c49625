//! Rewriting a select list: expanding `*`, and keeping the names of the result's columns.

use datafusion::common::{DFSchema, Result, TableReference, not_impl_err, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, ExcludeSelectItem, Expr, Ident, ObjectNamePart, SelectItem,
    SelectItemQualifiedWildcardKind, Value, WildcardAdditionalOptions,
};

use super::names::{Names, resolve_names};
use super::resolver::Resolver;
use super::scope::{Scope, Visible};
use super::syntax;
use crate::sql::walk;

/// One column of a `SELECT`'s result.
pub(super) struct Output {
    pub expr: Expr,
    /// `None` if DataFusion is to derive it from the expression.
    pub name: Option<String>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// A merged key, under its own name.
    Key,
    /// An expression with an alias.
    Aliased,
    /// Anything that DataFusion names by itself.
    Plain,
}

impl Output {
    pub fn of(column: &Visible) -> Self {
        let kind = if column.is_key { Kind::Key } else { Kind::Plain };
        Self { expr: column.expr(), name: Some(column.name.clone()), kind }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.as_deref() == Some(name)
    }
}

/// The columns of a select list over `scope`, with their expressions rewritten.
pub(super) fn resolve_outputs(
    items: Vec<SelectItem>,
    scope: &Scope,
    resolver: &Resolver,
) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for item in items {
        match item {
            SelectItem::UnnamedExpr(expr) => outputs.push(unnamed(expr, &outputs, resolver)?),
            SelectItem::ExprWithAlias { expr: Expr::Identifier(name), alias }
                if let Some(key) =
                    resolver.key(&name)?.filter(|key| key.name == resolver.normalize(&alias)) =>
            {
                outputs.push(Output::of(key));
            }
            SelectItem::ExprWithAlias { mut expr, alias } => {
                resolve_names(&mut expr, resolver, &[])?;
                outputs.push(Output { expr, name: Some(resolver.normalize(&alias)), kind: Kind::Aliased });
            }
            SelectItem::Wildcard(options) if !scope.columns.is_empty() => {
                outputs.extend(wildcard(&scope.columns, options, resolver)?);
            }
            SelectItem::Wildcard(_) => return plan_err!("SELECT * needs a FROM clause that has columns"),
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                let columns = columns_of(&resolver.table_reference(name)?, scope)?;
                outputs.extend(wildcard(&columns, options, resolver)?);
            }
            other => return not_impl_err!("{other} is not supported in a select list"),
        }
    }
    Ok(outputs)
}

fn unnamed(mut expr: Expr, earlier: &[Output], resolver: &Resolver) -> Result<Output> {
    let name = match &expr {
        Expr::Nested(inner) => return unnamed(Expr::clone(inner), earlier, resolver),
        Expr::Identifier(name) => match resolver.key(name)? {
            Some(key) => return Ok(Output::of(key)),
            None => Some(resolver.normalize(name)),
        },
        Expr::CompoundIdentifier(parts) => parts.last().map(|name| resolver.normalize(name)),
        _ => None,
    };
    let written = expr.to_string();
    let mut names = Names::new(resolver, &[]);
    walk(&mut expr, &mut names)?;
    // The header says `count(k)`, and not what we put in place of `k`.
    Ok(if names.replaced && !earlier.iter().any(|output| output.is_named(&written)) {
        Output { expr, name: Some(written), kind: Kind::Aliased }
    } else {
        Output { expr, name, kind: Kind::Plain }
    })
}

/// What `relation.*` stands for, the relation's own key included.
fn columns_of(relation: &TableReference, scope: &Scope) -> Result<Vec<Visible>> {
    let mut columns = scope.schema.columns();
    columns.retain(|column| column.relation.as_ref().is_some_and(|own| own.resolved_eq(relation)));
    if columns.is_empty() {
        return plan_err!("{relation}.* names no relation of the FROM clause");
    }
    Ok(columns.into_iter().map(Visible::plain).collect())
}

fn wildcard(
    columns: &[Visible],
    options: WildcardAdditionalOptions,
    resolver: &Resolver,
) -> Result<Vec<Output>> {
    if options.opt_ilike.is_some() || options.opt_rename.is_some() || options.opt_alias.is_some() {
        return not_impl_err!("* takes EXCLUDE, EXCEPT and REPLACE, but not{options}");
    }
    // DataFusion takes these names as they are spelled, even without quotes, so we allow that too.
    let find = |written: &Ident| {
        let mut spellings = [resolver.normalize(written), written.value.clone()].into_iter();
        match spellings.find(|name| columns.iter().any(|column| column.name == *name)) {
            Some(name) => Ok(name),
            None => plan_err!("* has no column {written} to exclude or replace"),
        }
    };
    let mut outputs: Vec<Output> = columns.iter().map(Output::of).collect();
    for excluded in excluded(&options)? {
        let name = find(excluded)?;
        outputs.retain(|output| !output.is_named(&name));
    }
    if outputs.is_empty() {
        return plan_err!("every column of * is excluded");
    }
    for mut replacement in options.opt_replace.into_iter().flat_map(|replace| replace.items) {
        let name = find(&replacement.column_name)?;
        resolve_names(&mut replacement.expr, resolver, &[])?;
        for output in outputs.iter_mut().filter(|output| output.is_named(&name)) {
            (output.expr, output.kind) = (replacement.expr.clone(), Kind::Aliased);
        }
    }
    Ok(outputs)
}

fn excluded(options: &WildcardAdditionalOptions) -> Result<Vec<&Ident>> {
    let exclude = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &[],
    };
    let exclude = exclude.iter().map(|name| match &name.0[..] {
        [ObjectNamePart::Identifier(name)] => Ok(name),
        _ => plan_err!("EXCLUDE takes bare column names, not {name}"),
    });
    let except = options.opt_except.iter();
    let except =
        except.flat_map(|list| std::iter::once(&list.first_element).chain(&list.additional_elements));
    exclude.chain(except.map(Ok)).collect()
}

/// Writes the outputs as a select list. `sorted_by` has the names of the input columns that
/// DataFusion may add to it, in order to sort.
pub(super) fn select_list(outputs: &[Output], sorted_by: &[String]) -> Vec<SelectItem> {
    let is_shared = |key: &Expr, name: &String| {
        // A key that is one side's column keeps that side's qualifier, so sorting can't clash with it.
        let is_computed = matches!(key, Expr::Function(_));
        (is_computed && sorted_by.contains(name))
            || outputs.iter().filter(|output| output.is_named(name)).count() > 1
    };
    let item = |output: &Output| {
        let expr = output.expr.clone();
        match (&output.name, output.kind) {
            (Some(name), Kind::Key) if is_shared(&expr, name) => SharedNamePlanner::item(expr, name),
            (Some(name), Kind::Key | Kind::Aliased) => {
                SelectItem::ExprWithAlias { expr, alias: syntax::quoted(name) }
            }
            _ => SelectItem::UnnamedExpr(expr),
        }
    };
    outputs.iter().map(item).collect()
}

/// Names a key whose name another column has too, as in `SELECT k, a.k, b.k`.
///
/// DataFusion lets columns share a name only if each has a qualifier, and SQL's `AS` can't give one.
/// So we write such an alias as an operator of our own. A result's header shows no qualifiers.
#[derive(Debug)]
pub(super) struct SharedNamePlanner;

impl SharedNamePlanner {
    const OPERATOR: &str = "AS KEY";

    fn item(key: Expr, name: &str) -> SelectItem {
        let name = Expr::value(Value::SingleQuotedString(name.to_owned()));
        SelectItem::UnnamedExpr(syntax::binary(key, BinaryOperator::Custom(Self::OPERATOR.to_owned()), name))
    }
}

impl ExprPlanner for SharedNamePlanner {
    fn plan_binary_op(&self, raw: RawBinaryExpr, _: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        if matches!(&raw.op, BinaryOperator::Custom(operator) if operator == Self::OPERATOR)
            && let Some(name) = raw.right.as_literal()
        {
            let qualifier = TableReference::bare("merged key");
            return Ok(PlannerResult::Planned(raw.left.alias_qualified(Some(qualifier), name.to_string())));
        }
        Ok(PlannerResult::Original(raw))
    }
}
