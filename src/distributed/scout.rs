//! Looking at the data before a cluster's plan is fixed.
//!
//! Tasks can't change strategy on their own, since they must all agree. So the coordinator samples
//! the inputs of each join, and leaves their sizes and keys as markers for the physical rules.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result, internal_datafusion_err};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::SessionState;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, PlanType, StringifiedPlan};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::explain::ExplainExec;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion_distributed::{
    DistributedConfig, DistributedExec, display_plan_ascii, get_distributed_worker_resolver,
};

use crate::config::SkewJoinConfig;
use crate::hints::{JoinHint, Marker, Message};
use crate::join::{Emit, Estimate, Limit, column, table_rows};
use crate::rules::estimate;
use crate::salt::{KeySampler, KnownKeys};
use crate::side::{PerSide, Side};
use crate::size::Size;

/// Wraps the session's own planner.
#[derive(Debug)]
pub(super) struct Scout {
    pub inner: Option<Arc<dyn QueryPlanner + Send + Sync>>,
}

#[async_trait]
impl QueryPlanner for Scout {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let mut state = state
            .ok_or_else(|| internal_datafusion_err!("a cluster is planned from a SessionState"))?
            .clone();
        if let LogicalPlan::Explain(explain) = plan
            && explain.logical_optimization_succeeded
            && !explain.verbose
        {
            // The engine cuts a plan into stages after DataFusion has described it.
            let staged = state.query_planner().create_physical_plan(&explain.plan, &state).await?;
            if staged.is::<DistributedExec>() {
                let text = StringifiedPlan::new(
                    PlanType::FinalPhysicalPlan,
                    display_plan_ascii(staged.as_ref(), false),
                );
                return Ok(Arc::new(ExplainExec::new(Arc::clone(explain.schema.inner()), vec![text], false)));
            }
        }
        let tasks = match DistributedConfig::from_session_config(state.config())?.max_tasks_per_stage {
            0 => get_distributed_worker_resolver(state.config())?.get_urls()?.len().max(1),
            most => most,
        };
        let config = SkewJoinConfig {
            cluster_tasks: Some(tasks),
            ..SkewJoinConfig::of(state.config_options()).clone()
        };
        let plan = if config.enabled { annotate(plan, &state, &config, tasks).await? } else { plan.clone() };
        state.config_mut().options_mut().extensions.insert(config);
        super::with_broadcasts(match &self.inner {
            Some(planner) => planner.create_physical_plan(&plan, &state).await,
            None => DefaultPhysicalPlanner::default().create_physical_plan(&plan, &state).await,
        }?)
    }
}

async fn annotate(
    plan: &LogicalPlan,
    state: &SessionState,
    config: &SkewJoinConfig,
    tasks: usize,
) -> Result<LogicalPlan> {
    let mut joins = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Join(join) = node {
            joins.push(join.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let mut findings = Vec::new();
    for join in &joins {
        findings.push(scout(join, state, config, tasks).await?);
    }
    // Visits the joins in the same order as above.
    let mut findings = findings.into_iter();
    let marked = plan.clone().transform_down_with_subqueries(|node| {
        let LogicalPlan::Join(mut join) = node else { return Ok(Transformed::no(node)) };
        for (side, message) in findings.next().unwrap_or_default() {
            let input = if side == Side::Left { &mut join.left } else { &mut join.right };
            *input = Arc::new(Marker::new(message, "scouted".to_owned()).attach(LogicalPlan::clone(input))?);
        }
        Ok(Transformed::yes(LogicalPlan::Join(join)))
    });
    marked.data()
}

/// An input that the coordinator can run by itself, and run again with the same rows.
struct Scan {
    logical: LogicalPlan,
    physical: Arc<dyn ExecutionPlan>,
    estimate: Estimate,
    markers: Vec<Message>,
}

impl Scan {
    async fn of(input: &LogicalPlan, state: &SessionState) -> Result<Option<Self>> {
        let unrepeatable = |node: &LogicalPlan| {
            let simple = matches!(
                node,
                LogicalPlan::TableScan(_)
                    | LogicalPlan::Filter(_)
                    | LogicalPlan::Projection(_)
                    | LogicalPlan::SubqueryAlias(_)
            );
            let work_table = matches!(node, LogicalPlan::TableScan(scan) if scan.source.table_type() == datafusion::logical_expr::TableType::Temporary);
            Ok(!simple || work_table || node.expressions().iter().any(Expr::is_volatile))
        };
        if input.exists(unrepeatable)? {
            return Ok(None);
        }
        let mut markers = Vec::new();
        let logical = input.clone().transform_up(|node| {
            let Some(found) = Marker::of_plan(&node) else { return Ok(Transformed::no(node)) };
            markers.extend(found.into_iter().map(|marker| marker.message));
            Ok(Transformed::yes(node.inputs()[0].clone()))
        });
        let logical = logical.data()?;
        let physical = DefaultPhysicalPlanner::default().create_physical_plan(&logical, state).await?;
        if physical.exists(|node| Ok(node.children().is_empty() && !node.is::<DataSourceExec>()))? {
            return Ok(None);
        }
        Ok(Some(Self { logical, estimate: estimate(&physical, None)?, physical, markers }))
    }

    /// Its size and, if they are plain columns, its keys.
    async fn sample(
        &self,
        keys: Vec<&Expr>,
        partitions: usize,
        state: &SessionState,
    ) -> Result<Vec<Message>> {
        let columns = keys.into_iter().map(bare_column).collect::<Option<Vec<_>>>().unwrap_or_default();
        let key = |name: &&Column| {
            Ok(column(&self.physical.schema(), self.logical.schema().index_of_column(name)?))
        };
        let sampler =
            KeySampler::of(&self.physical, columns.iter().map(key).collect::<Result<_>>()?, partitions)?;
        let Some(sampler) = sampler else { return Ok(Vec::new()) };
        let Some(sampled) = sampler.sample(&state.task_ctx()).await else { return Ok(Vec::new()) };
        let like =
            self.estimate.size.filter(|size| size.rows > 0).unwrap_or(Size::of(&self.physical.schema(), 1));
        let size =
            sampled.rows.filter(|_| !self.estimate.exact).map(|rows| Message::Measured(like.scaled_to(rows)));
        let columns: Vec<String> = columns.into_iter().map(|column| column.name.clone()).collect();
        let keys = (!columns.is_empty())
            .then(|| KnownKeys { columns, profile: sampled.profile.with_width_of(Some(like)) });
        Ok(size.into_iter().chain(keys.map(|keys| Message::Keys(Arc::new(keys)))).collect())
    }

    fn knows_its_keys(&self) -> bool {
        self.markers.iter().any(|marker| matches!(marker, Message::Keys(_) | Message::Hint(_, Some(_))))
    }
}

fn bare_column(key: &Expr) -> Option<&Column> {
    match key {
        Expr::Cast(cast) => bare_column(&cast.expr),
        other => other.try_as_col(),
    }
}

async fn scout(
    join: &Join,
    state: &SessionState,
    config: &SkewJoinConfig,
    tasks: usize,
) -> Result<Vec<(Side, Message)>> {
    let mut findings = Vec::new();
    if join.on.is_empty() || join.null_aware {
        return Ok(findings);
    }
    let scans = PerSide::new(Scan::of(&join.left, state).await?, Scan::of(&join.right, state).await?);
    let scanned = || Side::BOTH.into_iter().filter_map(|side| Some((side, scans[side].as_ref()?)));
    let broadcastable = |side: Side| Emit::of(join.join_type).keep[side].is_none();
    let hinted = |wanted: &dyn Fn(Side, &JoinHint) -> bool| {
        scanned().any(|(side, scan)| {
            scan.markers.iter().any(|marker| matches!(marker, Message::Hint(hint, _) if wanted(side, hint)))
        })
    };
    if hinted(&|side, hint| *hint == JoinHint::Broadcast && broadcastable(side)) {
        return Ok(findings);
    }

    let mut sizes = PerSide::from_fn(|side| scans[side].as_ref().and_then(|scan| scan.estimate.size));
    let mut sides: Vec<_> = scanned().collect();
    sides.sort_by_key(|(side, scan)| {
        (!broadcastable(*side), table_rows(&scan.physical).unwrap_or(usize::MAX))
    });
    for (side, scan) in sides {
        let limit = Limit::observed_on_cluster(config).cheaper_than_shuffle(sizes[side.other()], tasks);
        let may_broadcast = broadcastable(side) && limit != Limit::Never && !hinted(&|_, _| true);
        let is_small =
            |size: Option<Size>| may_broadcast && size.is_some_and(|size| limit.admits(size.bytes));
        if scan.estimate.exact && is_small(scan.estimate.size) {
            break;
        }
        let wants_keys = config.skew_split
            && (config.adaptive || hinted(&|_, hint| matches!(hint, JoinHint::Skew { .. })))
            && !scan.knows_its_keys();
        if !wants_keys && (scan.estimate.exact || !may_broadcast) {
            continue;
        }
        let keys = join.on.iter().map(|(left, right)| PerSide::new(left, right)[side]).filter(|_| wants_keys);
        let found = scan.sample(keys.collect(), state.config().target_partitions() * tasks, state).await?;
        let measured = found
            .iter()
            .find_map(|found| if let Message::Measured(size) = found { Some(*size) } else { None });
        findings.extend(found.into_iter().map(|message| (side, message)));
        if is_small(measured) {
            break;
        }
        sizes[side] = measured.or(sizes[side]);
    }
    Ok(findings)
}
