//! A session set up as datafusion-cli sets its own up, and running statements in it.

use std::num::NonZeroUsize;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::config::{ConfigNonZeroUsize, ConfigOptions};
use datafusion::common::format::ExplainFormat;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::dataframe::DataFrame;
use datafusion::datasource::{MemTable, source_as_provider};
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool, MemoryPool, TrackConsumersPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion_cli::catalog::DynamicObjectStoreCatalog;
use datafusion_cli::cli_context::CliSessionContext;
use datafusion_cli::exec::exec_from_commands;
use datafusion_cli::functions::{
    ListFilesCacheFunc, MetadataCacheFunc, ParquetMetadataFunc, StatisticsCacheFunc,
};
use datafusion_cli::object_storage::StdinCarriesCommands;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use datafusion_cli::pool_type::PoolType;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::{MaxRows, PrintOptions};
use datafusion_skewjoin::{MachineMemory, SkewJoinConfig, SkewJoinContext, SkewJoinExt};
use object_store::ObjectStore;
use url::Url;

use crate::args::{Session, Shell};
use crate::script::Statement;

#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    /// None of our rules. It accepts our settings, so that one script can set up both engines.
    Stock,
    SkewJoin,
}

pub struct Engine {
    pub ctx: SessionContext,
    flavor: Flavor,
    stores: Arc<InstrumentedObjectStoreRegistry>,
}

impl Engine {
    pub async fn open(args: &Session, flavor: Flavor) -> Result<Self> {
        let stores =
            Arc::new(InstrumentedObjectStoreRegistry::new().with_profile_mode(args.object_store_profiling));
        let mut runtime = RuntimeEnvBuilder::new().with_object_store_registry(Arc::clone(&stores) as _);
        if let Some(limit) = args.memory_limit.or(MachineMemory::Detected.bytes().map(|bytes| bytes / 4 * 3))
        {
            runtime = runtime.with_memory_pool(match args.mem_pool_type {
                PoolType::Fair => tracked(FairSpillPool::new(limit), args.top_memory_consumers),
                PoolType::Greedy => tracked(GreedyMemoryPool::new(limit), args.top_memory_consumers),
            });
        }
        if let Some(limit) = args.disk_limit {
            runtime = runtime.with_max_temp_directory_size(limit as u64);
        }
        let builder = SessionStateBuilder::new()
            .with_config(config(args)?)
            .with_runtime_env(runtime.build_arc()?)
            .with_default_features();
        let builder = if flavor == Flavor::SkewJoin { builder.with_skew_join() } else { builder };
        #[cfg(feature = "distributed")]
        let builder = crate::cluster::coordinate(builder, &args.workers, flavor)?;
        let ctx = SessionContext::new_with_state(builder.build()).enable_url_table();
        let catalogs =
            DynamicObjectStoreCatalog::new(Arc::clone(ctx.state().catalog_list()), ctx.state_weak_ref());
        ctx.register_catalog_list(Arc::new(catalogs));
        let caches = || Arc::clone(&ctx.runtime_env().cache_manager);
        ctx.register_udtf("parquet_metadata", Arc::new(ParquetMetadataFunc {}));
        ctx.register_udtf("metadata_cache", Arc::new(MetadataCacheFunc::new(caches())));
        ctx.register_udtf("statistics_cache", Arc::new(StatisticsCacheFunc::new(caches())));
        ctx.register_udtf("list_files_cache", Arc::new(ListFilesCacheFunc::new(caches())));
        let engine = Self { ctx, flavor, stores };
        engine.stay_stock();
        for location in &args.data {
            crate::data::register(&engine, location).await?;
        }
        Ok(engine)
    }

    fn stay_stock(&self) {
        if self.flavor == Flavor::Stock
            && let Some(config) =
                self.ctx.state_ref().write().config_mut().options_mut().extensions.get_mut::<SkewJoinConfig>()
        {
            config.enabled = false;
        }
    }

    /// Makes it an error to read a table from standard input, which carries the statements.
    pub fn reserve_stdin(&self) {
        self.ctx.state_ref().write().config_mut().set_extension(Arc::new(StdinCarriesCommands));
    }

    pub fn dialect(&self) -> Result<Box<dyn Dialect>> {
        let name = self.ctx.copied_config().options().sql_parser.dialect;
        dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("unsupported SQL dialect {name}"))
    }

    pub fn print_options(&self, shell: &Shell) -> PrintOptions {
        PrintOptions {
            format: shell.format,
            quiet: shell.quiet,
            maxrows: shell.maxrows,
            color: shell.color,
            ..self.silent()
        }
    }

    fn silent(&self) -> PrintOptions {
        let instrumented_registry = Arc::clone(&self.stores);
        PrintOptions {
            format: PrintFormat::Csv,
            quiet: true,
            maxrows: MaxRows::Unlimited,
            color: false,
            instrumented_registry,
        }
    }

    /// Plans a statement, or runs it if it changes the catalog or a setting.
    pub async fn start(&self, statement: &Statement) -> Result<DataFrame> {
        // datafusion-cli connects the object store that a statement names while it plans it.
        if statement.creates_external_table() {
            exec_from_commands(&self.ctx, vec![statement.sql.clone()], &self.silent()).await?;
            return no_rows(&self.ctx);
        }
        if statement.starts_with(&[Keyword::COPY]) {
            exec_from_commands(&PlanOnly(&self.ctx), vec![statement.sql.clone()], &self.silent()).await?;
        }
        self.ctx.sql_with_hints(&statement.sql).await
    }

    /// Runs a statement for its effect, and prints nothing.
    pub async fn set_up(&self, statement: &Statement) -> Result<()> {
        self.start(statement).await?.collect().await?;
        self.stay_stock();
        Ok(())
    }

    /// Connects to the object store of a URL, with credentials found as for `CREATE EXTERNAL TABLE`.
    pub async fn connect(&self, url: &Url) -> Result<()> {
        let sql = format!(
            "CREATE EXTERNAL TABLE never_created STORED AS PARQUET LOCATION '{}'",
            url.as_str().replace('\'', "''")
        );
        exec_from_commands(&PlanOnly(&self.ctx), vec![sql], &self.silent()).await
    }
}

pub fn writes_files(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Copy(_) => true,
        LogicalPlan::Dml(change) => {
            !source_as_provider(&change.target).is_ok_and(|table| table.is::<MemTable>())
        }
        LogicalPlan::Analyze(analyze) => writes_files(&analyze.input),
        _ => false,
    }
}

fn no_rows(ctx: &SessionContext) -> Result<DataFrame> {
    Ok(DataFrame::new(ctx.state(), LogicalPlanBuilder::empty(false).build()?))
}

fn tracked(pool: impl MemoryPool, top: usize) -> Arc<dyn MemoryPool> {
    match NonZeroUsize::new(top) {
        Some(top) => Arc::new(TrackConsumersPool::new(pool, top)),
        None => Arc::new(pool),
    }
}

fn config(args: &Session) -> Result<SessionConfig> {
    let mut options = ConfigOptions::from_env()?;
    if let Some(rows) = args.batch_size {
        options.execution.batch_size = ConfigNonZeroUsize::try_new(rows.get())?;
    }
    if std::env::var_os("DATAFUSION_EXPLAIN_FORMAT").is_none() {
        options.explain.format = ExplainFormat::Tree;
    }
    if std::env::var_os("DATAFUSION_FORMAT_NULL").is_none() {
        options.format.null = "NULL".to_owned();
    }
    Ok(SessionConfig::from(options)
        .with_information_schema(true)
        .with_option_extension(SkewJoinConfig::default()))
}

/// A session in which datafusion-cli plans a statement, and nothing runs.
struct PlanOnly<'a>(&'a SessionContext);

#[async_trait]
impl CliSessionContext for PlanOnly<'_> {
    fn task_ctx(&self) -> Arc<TaskContext> {
        self.0.task_ctx()
    }

    fn session_state(&self) -> SessionState {
        self.0.state()
    }

    fn register_object_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.0.register_object_store(url, store)
    }

    fn register_table_options_extension_from_scheme(&self, scheme: &str) {
        self.0.register_table_options_extension_from_scheme(scheme);
    }

    async fn execute_logical_plan(&self, _: LogicalPlan) -> Result<DataFrame> {
        no_rows(self.0)
    }
}
