//! A session's tables and functions, for planning parts of a statement.
//!
//! A session only plans whole statements, and keeps its own `ContextProvider` private.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, Result, TableReference, plan_datafusion_err, plan_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::var_provider::{VarType, is_system_variables};
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, ScalarUDF, TableSource, WindowUDF};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::parser::Statement;

pub(super) struct Catalog<'a> {
    state: &'a SessionState,
    /// The tables that the statement names. Looking one up is async, and planning is not.
    tables: HashMap<TableReference, Arc<dyn TableSource>>,
    type_planner: Option<Arc<dyn TypePlanner>>,
}

impl<'a> Catalog<'a> {
    pub async fn load(state: &'a SessionState, statement: &Statement) -> Result<Self> {
        let mut tables = HashMap::new();
        for name in state.resolve_table_references(statement)? {
            // A name that isn't found may be that of a table function, or of a table to be created.
            let Ok(schema) = state.schema_for_ref(name.clone()) else { continue };
            if let Some(table) = schema.table(name.table()).await? {
                tables.insert(name, provider_as_source(table));
            }
        }
        let type_planner = SessionStateBuilder::new_from_existing(state.clone()).type_planner().take();
        Ok(Self { state, tables, type_planner })
    }
}

impl ContextProvider for Catalog<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        self.tables.get(&name).cloned().ok_or_else(|| {
            let defaults = &self.options().catalog;
            let name = name.resolve(&defaults.default_catalog, &defaults.default_schema);
            plan_datafusion_err!("table '{name}' not found")
        })
    }

    fn get_table_function_source(&self, name: &str, arguments: Vec<Expr>) -> Result<Arc<dyn TableSource>> {
        let Some(function) = self.state.table_functions().get(name) else {
            return plan_err!("table function '{name}' not found");
        };
        // Table functions expect their constant arguments as literals.
        let context = SimplifyContext::builder()
            .with_config_options(Arc::clone(self.state.config_options()))
            .with_query_execution_start_time(self.state.execution_props().query_execution_start_time);
        let simplifier = ExprSimplifier::new(context.build());
        let fold = |argument| simplifier.simplify(simplifier.coerce(argument, &DFSchema::empty())?);
        let arguments = arguments.into_iter().map(fold).collect::<Result<Vec<_>>>()?;
        function
            .create_table_provider_with_args(TableFunctionArgs::new(&arguments, self.state))
            .map(provider_as_source)
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Result<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        self.state.expr_planners()
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        self.state.relation_planners()
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        self.type_planner.clone()
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.state.scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.state.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, names: &[String]) -> Option<DataType> {
        let kind = if is_system_variables(names) { VarType::System } else { VarType::UserDefined };
        self.state.execution_props().get_var_provider(kind)?.get_type(names)
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        names(self.state.scalar_functions())
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        names(self.state.higher_order_functions())
    }

    fn udaf_names(&self) -> Vec<String> {
        names(self.state.aggregate_functions())
    }

    fn udwf_names(&self) -> Vec<String> {
        names(self.state.window_functions())
    }
}

fn names<F>(functions: &HashMap<String, F>) -> Vec<String> {
    functions.keys().cloned().collect()
}
