//! Installing the extension, and what it adds to a session.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::{Column, Result, ScalarValue, TableReference, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::Expr;
use datafusion::optimizer::OptimizerRule;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::filter_pushdown::FilterPushdownPhase;
use datafusion::prelude::SessionContext;

use crate::config::SkewJoinConfig;
use crate::hints::Declarations;
use crate::rules::{
    ApplyJoinHints, FoldJoins, HideNullSafeKeys, IsolateGroupingSets, KeepFiltersAboveTotals, KeepJoinOrder,
    LowerMarkers, OrderJoins, PlaceKeyFilters, PlaceSpillScope, Placeholder, PlanAdaptiveJoin,
    PlanSubqueryTests, PushFiltersByPosition, RaiseMarkers, RestoreNullSafeKeys, SelectBroadcastJoin,
    SplitSkewedJoin,
};
use crate::salt::{KeyProfile, KnownKeys, sample};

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
        if is_installed(rules) {
            return self;
        }
        add_physical_rules(rules);
        add_logical_rules(&mut self.optimizer().get_or_insert_default().rules);
        #[cfg(feature = "sql")]
        self.relation_planners().get_or_insert_default().insert(0, Arc::new(crate::sql::TableHints));
        let functions = self.scalar_functions().get_or_insert_default();
        functions.push(crate::hints::marker_function());
        functions.extend(Placeholder::ALL.map(Placeholder::function));
        self.with_analyzer_rule(Arc::new(PlanSubqueryTests))
    }
}

type PhysicalRule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

fn is_installed(rules: &[PhysicalRule]) -> bool {
    rules.iter().any(|rule| (rule.as_ref() as &dyn Any).is::<PlanAdaptiveJoin>())
}

/// Each rule's documentation gives the reason for its place.
fn add_physical_rules(rules: &mut Vec<PhysicalRule>) {
    let position = |rules: &[PhysicalRule], name: &str| rules.iter().position(|rule| rule.name() == name);
    let joins = position(rules, "join_selection")
        .map(|at| at + 1)
        .or(position(rules, "EnsureRequirements"))
        .unwrap_or(0);
    let ours: [PhysicalRule; 7] = [
        Arc::new(ApplyJoinHints),
        Arc::new(SelectBroadcastJoin),
        Arc::new(SplitSkewedJoin),
        Arc::new(PlanAdaptiveJoin),
        Arc::new(IsolateGroupingSets),
        Arc::new(KeepJoinOrder),
        Arc::new(OrderJoins),
    ];
    rules.splice(joins..joins, ours);
    for phase in [FilterPushdownPhase::Pre, FilterPushdownPhase::Post] {
        let ours = PushFiltersByPosition::new(phase);
        position(rules, ours.name()).inspect(|at| rules[*at] = Arc::new(ours));
    }
    if let Some(at) = position(rules, "FilterPushdown(Post)").filter(|at| *at > joins) {
        rules.splice(at..at, [Arc::new(FoldJoins) as PhysicalRule, Arc::new(PlaceKeyFilters)]);
    }
    rules.insert(position(rules, "SanityCheckPlan").unwrap_or(rules.len()), Arc::new(PlaceSpillScope));
}

fn add_logical_rules(rules: &mut Vec<Arc<dyn OptimizerRule + Send + Sync>>) {
    if let Some(extract) = rules.iter().position(|rule| rule.name() == "extract_equijoin_predicate") {
        rules.insert(extract + 1, Arc::new(HideNullSafeKeys));
        rules.insert(extract, Arc::new(HideNullSafeKeys));
        rules.push(Arc::new(RestoreNullSafeKeys));
    }
    let ours = Arc::new(KeepFiltersAboveTotals::default());
    rules
        .iter_mut()
        .filter(|rule| rule.name() == ours.name())
        .for_each(|rule| *rule = Arc::clone(&ours) as _);
    rules.insert(0, Arc::new(RaiseMarkers));
    rules.push(Arc::new(LowerMarkers));
}

impl SkewJoinExt for SessionContext {
    fn with_skew_join(self) -> Self {
        // In place, so that clones of the context, and catalogs that refer to it, follow.
        let shared = self.state_ref();
        let mut state = shared.write();
        if !is_installed(state.physical_optimizers()) {
            // The builder turns this off, so as not to replace the catalog that is there.
            let creates_catalog = state.config_options().catalog.create_default_catalog_and_schema;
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
            state.config_mut().options_mut().catalog.create_default_catalog_and_schema = creates_catalog;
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
        let profile = sample(plan, self.task_ctx()).await?;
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
    if options.extensions.get::<SkewJoinConfig>().is_none() {
        return plan_err!("hot keys need a session that was set up with with_skew_join()");
    }
    let Declarations(mut declared) = options.extensions.get().cloned().unwrap_or_default();
    declared.retain(|(other, keys)| *other != table || keys.columns != columns);
    let columns = columns.iter().map(|name| (*name).to_owned()).collect();
    declared.push((table, Arc::new(KnownKeys { columns, profile })));
    options.extensions.insert(Declarations(declared));
    Ok(())
}
