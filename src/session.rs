//! Installing the extension, and what it adds to a session.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::{Column, Result, ScalarValue, TableReference, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::Expr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::SessionContext;

use crate::config::SkewJoinConfig;
use crate::rules::{
    ApplyJoinHints, LowerMarkers, PlaceKeyFilters, PlanAdaptiveJoin, RaiseMarkers, RewriteNotIn,
    SelectBroadcastJoin, SplitSkewedJoin,
};
use crate::salt::{DeclaredKeys, KeyProfile, KnownKeys, sample};

/// Installs the extension.
pub trait SkewJoinExt {
    /// Adds the optimizer rules and the `skewjoin.` settings. The session keeps its own rules,
    /// planner, options and tables, and a second call changes nothing.
    ///
    /// On a builder, call it after `with_config` and after any call that replaces a list of rules.
    /// On a context, call it before any `PREPARE`: DataFusion can't carry prepared statements over.
    #[must_use]
    fn with_skew_join(self) -> Self;
}

impl SkewJoinExt for SessionStateBuilder {
    fn with_skew_join(mut self) -> Self {
        let extensions = &mut self.config().get_or_insert_default().options_mut().extensions;
        if extensions.get::<SkewJoinConfig>().is_none() {
            extensions.insert(SkewJoinConfig::default());
        }
        let rules = &mut self.physical_optimizers().get_or_insert_default().rules;
        if rules.iter().any(|rule| (rule.as_ref() as &dyn Any).is::<PlanAdaptiveJoin>()) {
            return self;
        }
        let position = |name: &str| rules.iter().position(|rule| rule.name() == name);
        let at = position("join_selection").map(|at| at + 1).or(position("EnsureRequirements")).unwrap_or(0);
        let ours: [Arc<dyn PhysicalOptimizerRule + Send + Sync>; 4] = [
            Arc::new(ApplyJoinHints),
            Arc::new(SelectBroadcastJoin),
            Arc::new(SplitSkewedJoin),
            Arc::new(PlanAdaptiveJoin),
        ];
        let last_pushdown = position("FilterPushdown(Post)").filter(|pushdown| *pushdown >= at);
        last_pushdown.inspect(|at| rules.insert(*at, Arc::new(PlaceKeyFilters)));
        rules.splice(at..at, ours);
        let rules = &mut self.optimizer().get_or_insert_default().rules;
        rules.insert(0, Arc::new(RaiseMarkers));
        rules.push(Arc::new(LowerMarkers));
        #[cfg(feature = "sql")]
        self.relation_planners().get_or_insert_default().insert(0, Arc::new(crate::sql::TableHints));
        self.scalar_functions().get_or_insert_default().push(crate::hints::marker_function());
        self.with_analyzer_rule(Arc::new(RewriteNotIn))
    }
}

impl SkewJoinExt for SessionContext {
    fn with_skew_join(self) -> Self {
        // In place, so that clones of the context, and catalogs that refer to it, follow.
        let shared = self.state_ref();
        let mut state = shared.write();
        if !state
            .physical_optimizers()
            .iter()
            .any(|rule| (rule.as_ref() as &dyn Any).is::<PlanAdaptiveJoin>())
        {
            let mut builder = SessionStateBuilder::new_from_existing(state.clone());
            *builder.scalar_functions() =
                Some(in_order(state.scalar_functions(), |f| (f.name(), f.aliases())));
            *builder.aggregate_functions() =
                Some(in_order(state.aggregate_functions(), |f| (f.name(), f.aliases())));
            *builder.window_functions() =
                Some(in_order(state.window_functions(), |f| (f.name(), f.aliases())));
            *builder.higher_order_functions() =
                Some(in_order(state.higher_order_functions(), |f| (f.name(), f.aliases())));
            *state = builder.with_session_id(state.session_id().to_owned()).with_skew_join().build();
        }
        drop(state);
        self
    }
}

/// The functions in an order that gives each name back to its holder when they are registered anew.
/// A builder takes them in any order, so a built-in that survives under an alias can displace the
/// user's replacement for it.
fn in_order<F>(by_name: &HashMap<String, Arc<F>>, names: fn(&F) -> (&str, &[String])) -> Vec<Arc<F>> {
    fn times_replaced<F>(
        function: &Arc<F>,
        by_name: &HashMap<String, Arc<F>>,
        names: fn(&F) -> (&str, &[String]),
    ) -> usize {
        let (name, aliases) = names(function);
        let holders = aliases.iter().map(String::as_str).chain([name]).filter_map(|name| by_name.get(name));
        let successors = holders.filter(|holder| !Arc::ptr_eq(holder, function));
        successors.map(|successor| 1 + times_replaced(successor, by_name, names)).max().unwrap_or(0)
    }
    let mut functions: Vec<Arc<F>> = by_name.values().cloned().collect();
    functions.sort_by_cached_key(|function| std::cmp::Reverse(times_replaced(function, by_name, names)));
    functions
}

/// What a context can do once the extension is installed.
#[async_trait]
pub trait SkewJoinContext {
    /// Like `sql`, but follows `/*+ ... */` hints, takes Spark's settings and unquoted sizes in
    /// `SET`, and gives `USING` and `NATURAL` joins the standard merged key.
    #[cfg(feature = "sql")]
    async fn sql_with_hints(&self, sql: &str) -> Result<DataFrame>;

    /// Declares the hot values of some columns of a table, replacing any earlier declaration for
    /// them. A join on those columns that must shuffle is then salted at plan time.
    async fn declare_hot_keys(
        &self,
        table: impl Into<TableReference> + Send,
        columns: &[&str],
        keys: Vec<Vec<ScalarValue>>,
    ) -> Result<()>;

    /// Reads those columns of a table once, and declares the hot keys that it finds.
    async fn sample_hot_keys(
        &self,
        table: impl Into<TableReference> + Send,
        columns: &[&str],
    ) -> Result<KeyProfile>;
}

#[async_trait]
impl SkewJoinContext for SessionContext {
    #[cfg(feature = "sql")]
    async fn sql_with_hints(&self, sql: &str) -> Result<DataFrame> {
        crate::sql::sql_with_hints(self, sql).await
    }

    async fn declare_hot_keys(
        &self,
        table: impl Into<TableReference> + Send,
        columns: &[&str],
        keys: Vec<Vec<ScalarValue>>,
    ) -> Result<()> {
        let table = table.into();
        let selected = select(self, &table, columns).await?;
        let types = selected.schema().fields().iter().map(|field| field.data_type().clone());
        let profile = KeyProfile::declared(&keys, columns.len())?.arranged(types.enumerate())?;
        declare(self, table, columns, profile)
    }

    async fn sample_hot_keys(
        &self,
        table: impl Into<TableReference> + Send,
        columns: &[&str],
    ) -> Result<KeyProfile> {
        let table = table.into();
        let plan = select(self, &table, columns).await?.create_physical_plan().await?;
        if plan.properties().boundedness.is_unbounded() {
            return plan_err!("{table} is unbounded and can't be sampled");
        }
        let profile = sample(plan, usize::MAX, self.task_ctx()).await?;
        declare(self, table, columns, profile.clone()).map(|()| profile)
    }
}

async fn select(ctx: &SessionContext, table: &TableReference, columns: &[&str]) -> Result<DataFrame> {
    if columns.is_empty() {
        return plan_err!("a key needs at least one column");
    }
    ctx.table(table.clone()).await?.select(columns.iter().map(|name| Expr::Column(Column::from_name(*name))))
}

fn declare(ctx: &SessionContext, table: TableReference, columns: &[&str], profile: KeyProfile) -> Result<()> {
    let state = ctx.state_ref();
    let mut state = state.write();
    let options = state.config_mut().options_mut();
    let table = table.resolve(&options.catalog.default_catalog, &options.catalog.default_schema);
    let Some(config) = options.extensions.get_mut::<SkewJoinConfig>() else {
        return plan_err!("hot keys need a session that was set up with with_skew_join()");
    };
    config.declared.retain(|declared| declared.table != table || declared.keys.columns != columns);
    let columns = columns.iter().map(|name| (*name).to_owned()).collect();
    config.declared.push(DeclaredKeys { table, keys: Arc::new(KnownKeys { columns, profile }) });
    Ok(())
}
