//! What names mean at one place in a statement.

use std::rc::Rc;
use std::sync::Arc;

use datafusion::common::{DFSchema, Result, TableReference, internal_err, plan_err};
use datafusion::logical_expr::planner::ContextProvider;
use datafusion::logical_expr::{EmptyRelation, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::planner::{IdentNormalizer, PlannerContext, SqlToRel, object_name_to_table_reference};
use datafusion::sql::sqlparser::ast::{
    Function, Ident, ObjectName, Query, SelectItem, Statement, TableAlias, TableFactor, TableWithJoins,
};

use super::catalog::Catalog;
use super::scope::{Scope, Visible};
use super::syntax;

/// The tables, CTEs and columns that are in reach. Going deeper into a query makes a new one.
#[derive(Clone)]
pub(super) struct Resolver<'a> {
    catalog: &'a Catalog<'a>,
    /// The enclosing `FROM` clauses, innermost last.
    scopes: Vec<Rc<Scope>>,
    /// The same, and the CTEs, in the form that DataFusion's planner takes.
    context: PlannerContext,
}

impl<'a> Resolver<'a> {
    pub fn new(catalog: &'a Catalog<'a>) -> Self {
        Self { catalog, scopes: Vec::new(), context: PlannerContext::new() }
    }

    /// The resolver for expressions over the columns of `scope`.
    pub fn within(&self, scope: &Scope) -> Self {
        let mut inner = self.clone();
        inner.scopes.push(Rc::new(scope.clone()));
        inner.context.append_outer_query_schema(Arc::new(scope.schema.clone()));
        inner
    }

    /// Brings a CTE into reach. Only its columns are kept, so that using it costs no planning.
    pub fn declare_cte(&mut self, alias: &TableAlias, query: Query) -> Result<()> {
        let subquery = Box::new(query);
        let relation =
            TableFactor::Derived { lateral: false, subquery, alias: Some(alias.clone()), sample: None };
        let schema = Arc::new(self.schema_of(&relation)?);
        let name = self.normalize(&alias.name);
        let empty = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema });
        let plan = LogicalPlanBuilder::from(empty).alias(TableReference::bare(name.as_str()))?.build()?;
        self.context.insert_cte(name, plan);
        Ok(())
    }

    /// Has DataFusion plan a relation that is already rewritten. Nothing is rewritten twice, so each
    /// part of a statement is planned at most once for each query that encloses it.
    pub fn schema_of(&self, relation: &TableFactor) -> Result<DFSchema> {
        let from = TableWithJoins { relation: relation.clone(), joins: Vec::new() };
        let query = syntax::select(vec![SelectItem::UnnamedExpr(syntax::number(1))], from);
        let planner = SqlToRel::new_with_options(self.catalog, (&self.catalog.options().sql_parser).into());
        let statement = Statement::Query(Box::new(query));
        match planner.sql_statement_to_plan_with_context(statement, &mut self.context.clone())? {
            LogicalPlan::Projection(projection) => Ok(DFSchema::clone(projection.input.schema())),
            other => internal_err!("a SELECT was planned as {}", other.display()),
        }
    }

    pub fn has_keys(&self) -> bool {
        self.scopes.iter().any(|scope| scope.has_keys())
    }

    /// The merged key that a bare name stands for. Any other name is left to DataFusion.
    pub fn key(&self, name: &Ident) -> Result<Option<&Visible>> {
        let name = self.normalize(name);
        let nearest =
            self.scopes.iter().rev().map(|scope| scope.named(&name)).find(|found| !found.is_empty());
        match nearest.unwrap_or_default()[..] {
            [column] => Ok(column.is_key.then_some(column)),
            ref columns if columns.iter().any(|column| column.is_key) => {
                plan_err!("'{name}' is ambiguous: it is a join's merged key, and another column too")
            }
            _ => Ok(None),
        }
    }

    pub fn is_relation(&self, name: &Ident) -> bool {
        let name = self.normalize(name);
        let mut relations =
            self.scopes.iter().flat_map(|scope| scope.schema.iter()).filter_map(|(relation, _)| relation);
        relations.any(|relation| relation.to_vec().contains(&name))
    }

    pub fn is_aggregate_or_window(&self, function: &Function) -> bool {
        let name = function.name.to_string().to_lowercase();
        function.over.is_some() || self.catalog.get_aggregate_meta(&name).is_some()
    }

    pub fn normalize(&self, name: &Ident) -> String {
        IdentNormalizer::new(self.normalizes()).normalize(name.clone())
    }

    pub fn table_reference(&self, name: ObjectName) -> Result<TableReference> {
        object_name_to_table_reference(name, self.normalizes())
    }

    fn normalizes(&self) -> bool {
        self.catalog.options().sql_parser.enable_ident_normalization
    }
}
