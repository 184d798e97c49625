//! Looking at the data before a cluster's plan is fixed.
//!
//! Tasks can't change strategy on their own, since they must all agree. So the coordinator runs
//! small-looking inputs up to a cap, samples the keys of large ones, and leaves what it learns as
//! markers for the physical rules.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::SessionState;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion_distributed::{DistributedConfig, get_distributed_worker_resolver};
use futures::TryStreamExt;

use crate::config::SkewJoinConfig;
use crate::hints::{JoinHint, Marker, Message};
use crate::join::{Emit, Estimate, Limit};
use crate::rules::estimate;
use crate::salt::{KnownKeys, sample};
use crate::side::{PerSide, Side};
use crate::size::Size;
use crate::spill::size_alone;

/// An input is sampled at the start of this many equal stretches of its files, so that a sorted or
/// clustered table shows all its heavy keys.
const STRETCHES: usize = 128;

/// The rows to read of each stretch.
const STRETCH_ROWS: usize = 8192;

/// An input this small is read whole: it has too few row groups to be sampled in stretches.
const WHOLE_ROWS: usize = 4_000_000;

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
    let mut local = state.clone();
    let options = local.config_mut().options_mut();
    options.execution.target_partitions = STRETCHES;
    options.optimizer.repartition_file_min_size = 0;
    options.optimizer.enable_round_robin_repartition = false;
    // From a shared queue, all stretches would take the first few of many files.
    options.execution.enable_file_stream_work_stealing = false;
    let mut findings = Vec::new();
    for join in &joins {
        findings.push(scout(join, &local, state, config, tasks).await?);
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

    /// The real size, or `None` if it is over `cap` bytes.
    async fn measure(&self, cap: usize, state: &SessionState) -> Result<Option<Size>> {
        let mut batches = execute_stream(Arc::clone(&self.physical), state.task_ctx())?;
        let mut size = Size::default();
        while let Some(batch) = batches.try_next().await? {
            size += size_alone(&batch);
            if size.bytes > cap {
                return Ok(None);
            }
        }
        Ok(Some(size))
    }

    async fn sample(
        &self,
        keys: Vec<&Expr>,
        local: &SessionState,
        state: &SessionState,
    ) -> Result<Option<KnownKeys>> {
        let Some(columns) = keys.into_iter().map(bare_column).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let aliased = columns
            .iter()
            .enumerate()
            .map(|(i, column)| Expr::Column((*column).clone()).alias(format!("key{i}")));
        let plan = LogicalPlanBuilder::from(self.logical.clone()).project(aliased)?.build()?;
        let plan = DefaultPhysicalPlanner::default().create_physical_plan(&plan, local).await?;
        // The cap goes on the scan: a selective filter above it could otherwise read everything.
        let mut capped = false;
        let plan = plan.transform_up(|node| {
            if !node.children().is_empty()
                || estimate(&node, None)?.size.is_some_and(|size| size.rows <= WHOLE_ROWS)
            {
                return Ok(Transformed::no(node));
            }
            capped = true;
            Ok(Transformed::yes(Arc::new(LocalLimitExec::new(node, STRETCH_ROWS)) as _))
        });
        let profile = sample(plan.data()?, state.config().target_partitions(), local.task_ctx()).await?;
        let large = self.estimate.size.filter(|size| capped && size.rows > profile.rows());
        let columns = columns.into_iter().map(|column| column.name.clone()).collect();
        Ok(Some(KnownKeys {
            columns,
            profile: large.map_or(profile.clone(), |size| profile.scaled_to(size)),
        }))
    }
}

fn bare_column(key: &Expr) -> Option<&datafusion::common::Column> {
    match key {
        Expr::Cast(cast) => bare_column(&cast.expr),
        other => other.try_as_col(),
    }
}

async fn scout(
    join: &Join,
    local: &SessionState,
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

    let bytes = |side: Side| {
        scans[side].as_ref().and_then(|scan| scan.estimate.size).map_or(usize::MAX, |size| size.bytes)
    };
    let smaller = scanned().filter(|(side, _)| broadcastable(*side)).min_by_key(|(side, _)| bytes(*side));
    if let Some((side, scan)) = smaller
        && let Limit::Bytes(limit) = Limit::observed_on_cluster(config)
        && !hinted(&|_, _| true)
    {
        // Past this size, a copy for each task moves more bytes than a shuffle of both sides.
        let cap = limit.min(bytes(side.other()) / tasks.saturating_sub(1).max(1));
        let size = if scan.estimate.exact { scan.estimate.size } else { scan.measure(cap, state).await? };
        findings.push((side, Message::Measured(size)));
        if size.is_some_and(|size| size.bytes <= cap) {
            return Ok(findings);
        }
    }
    for (side, scan) in scanned().filter(|_| config.skew_split) {
        if !scan.markers.iter().any(|marker| matches!(marker, Message::Keys(_) | Message::Hint(_, Some(_)))) {
            let keys = join.on.iter().map(|(left, right)| PerSide::new(left, right)[side]).collect();
            findings.extend(
                scan.sample(keys, local, state).await?.map(|keys| (side, Message::Keys(Arc::new(keys)))),
            );
        }
    }
    Ok(findings)
}
