//! Living with the user's own rules, planner and tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::{ColumnarValue, LogicalPlan, Volatility};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::*;
use datafusion_skewjoin::prelude::*;
use datafusion_skewjoin::{PlanAdaptiveJoin, SkewJoinConfig, Strategy, Threshold, join_reports};

use crate::source::Source;
use crate::support::*;

/// A rule and a planner that only count their calls.
#[derive(Debug, Default)]
struct Counter(AtomicUsize);

impl PhysicalOptimizerRule for Counter {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Relaxed);
        Ok(plan)
    }

    fn name(&self) -> &str {
        "counter"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[async_trait]
impl QueryPlanner for Counter {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Relaxed);
        DefaultPhysicalPlanner::default().create_physical_plan(plan, session).await
    }
}

const JOIN: &str = "SELECT /*+ MERGE(dims) */ sum(v) FROM facts JOIN dims ON facts.k = dims.k";

#[tokio::test]
async fn the_users_rules_and_planner_stay_whichever_is_added_first() {
    for ours_first in [true, false] {
        let (rule, planner) = (Arc::new(Counter::default()), Arc::new(Counter::default()));
        let builder = SessionStateBuilder::new().with_default_features();
        let builder = if ours_first { builder.with_skew_join() } else { builder };
        let builder = builder.with_physical_optimizer_rule(rule.clone()).with_query_planner(planner.clone());
        let ctx = SessionContext::new_with_state(builder.build()).with_skew_join();
        execute(&ctx, TABLES).await;
        let calls = || (rule.0.load(Relaxed), planner.0.load(Relaxed));
        let before = calls();
        assert_eq!(run_checked(&ctx, JOIN).await.join().strategy, Some(Strategy::SortMerge));
        assert_eq!(calls(), (before.0 + 1, before.1 + 1));
    }
}

#[tokio::test]
async fn installing_keeps_tables_and_options_and_twice_changes_nothing() {
    let mut settings = SkewJoinConfig::default();
    settings.broadcast_threshold = Threshold::Bytes(123);
    let ctx = SessionContext::new_with_config(
        SessionConfig::new().with_batch_size(77).with_option_extension(settings),
    );
    ctx.sql("CREATE TABLE t AS VALUES (1)").await.unwrap();
    let (clone, id) = (ctx.clone(), ctx.session_id());
    let shape = |ctx: &SessionContext| {
        let state = ctx.state();
        (
            state.physical_optimizers().len(),
            state.optimizers().len(),
            state.analyzer().rules.len(),
            state.relation_planners().len(),
        )
    };
    let ctx = ctx.with_skew_join();
    let once = shape(&ctx);
    let again = SessionContext::new_with_state(
        SessionStateBuilder::new_from_existing(ctx.state()).with_skew_join().build(),
    );
    assert_eq!([shape(&ctx.clone().with_skew_join()), shape(&clone), shape(&again)], [once; 3]);
    let config = ctx.copied_config();
    assert!(config.create_default_catalog_and_schema());
    assert_eq!((config.batch_size(), ctx.state().session_id()), (77, id.as_str()));
    assert_eq!(
        config.options().extensions.get::<SkewJoinConfig>().unwrap().broadcast_threshold,
        Threshold::Bytes(123)
    );
    assert_eq!(run(&ctx, "SELECT * FROM t").await.rows(), ["1"]);
}

#[tokio::test]
async fn a_function_that_replaced_a_built_in_stays_in_its_place() {
    // The built-in lives on under its alias, and which of the two came first was down to chance.
    for _ in 0..12 {
        let ctx = SessionContext::new();
        let answer = Arc::new(|_: &[ColumnarValue]| Ok(ColumnarValue::Scalar(42.into())));
        ctx.register_udf(create_udf("date_trunc", vec![], DataType::Int32, Volatility::Immutable, answer));
        assert_eq!(run(&ctx.with_skew_join(), "SELECT date_trunc()").await.rows(), ["42"]);
    }
}

#[tokio::test]
async fn a_rule_works_alone_in_an_optimizer_of_ones_own() {
    let mut rules = PhysicalOptimizer::new().rules;
    let after = rules.iter().position(|rule| rule.name() == "join_selection").unwrap();
    rules.insert(after + 1, Arc::new(PlanAdaptiveJoin));
    let ctx = SessionContext::new_with_state(
        SessionStateBuilder::new().with_default_features().with_physical_optimizer_rules(rules).build(),
    );
    Source::keyed(300, 1, |i| i).register(&ctx, "t");
    let ran =
        run_frame(ctx.sql("SELECT count(*) FROM t a JOIN t b ON a.k = b.id").await.unwrap()).await.unwrap();
    assert_eq!((ran.rows(), ran.join().operator), (vec!["300".to_owned()], "AdaptiveJoinExec".to_owned()));
}

#[tokio::test]
async fn disabled_gives_exactly_stocks_plans() {
    let ctx = session(&format!(
        "{TABLES}; SET skewjoin.enabled = false; SET datafusion.execution.batch_size = 8192"
    ))
    .await;
    ctx.sample_hot_keys("facts", &["k"]).await.unwrap();
    let not_in = "SELECT id FROM facts WHERE v = 1 OR nullif(k, 3) NOT IN (SELECT k FROM tiny)";
    for sql in [JOIN, not_in, "SELECT k FROM facts WITH (BROADCAST) FULL JOIN tiny USING (k)"] {
        assert_eq!(
            run(&ctx, sql).await.text(),
            run_frame(stock(&ctx).sql(sql).await.unwrap()).await.unwrap().text()
        );
    }
}

#[tokio::test]
async fn unbounded_inputs_stay_with_stock() {
    let ctx = session(TABLES).await;
    let mut endless = Source::keyed(100, 1, |i| i);
    endless.unbounded = true;
    endless.register(&ctx, "endless");
    let plan = plan(&ctx, "SELECT /*+ MERGE(tiny) */ id FROM tiny JOIN endless ON tiny.k = endless.k").await;
    assert_eq!(join_reports(&plan)[0].operator, "HashJoinExec");
}

#[tokio::test]
async fn a_hinted_frame_still_runs_in_a_session_without_the_extension() {
    let ctx = session(TABLES).await;
    let frame = broadcast(stock(&ctx).table("tiny").await.unwrap()).unwrap();
    assert_eq!(frame.count().await.unwrap(), 10);
}
