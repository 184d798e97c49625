//! Collecting the reports of all joins in a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::{JoinType, Result};
use datafusion::dataframe::DataFrame;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode, SortMergeJoinExec,
};
use datafusion::physical_plan::metrics::{MetricValue, MetricsSet};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::TryStreamExt;

use crate::adaptive::{AdaptiveJoinExec, BroadcastHashJoinExec, ShuffleJoinExec};
use crate::config::SkewJoinConfig;
use crate::report::{JoinReport, Strategy, TaskReport};
use crate::salt::SaltExec;
use crate::side::{PerSide, Side};
use crate::size::Size;

/// A report for each join in `plan`, from the top down. Call it after running the plan to learn what
/// happened; before, it tells only what was planned.
pub fn join_reports(plan: &Arc<dyn ExecutionPlan>) -> Vec<JoinReport> {
    let own = plan.downcast_ref().map(BroadcastHashJoinExec::report);
    let own = own.or_else(|| plan.downcast_ref().map(AdaptiveJoinExec::report));
    let own = own.or_else(|| plan.downcast_ref().map(ShuffleJoinExec::report));
    let own = own.or_else(|| stock_report(plan));
    own.into_iter().chain(plan.children().into_iter().flat_map(join_reports)).collect()
}

/// Runs a query with `skewjoin.diagnostics` on, discards its rows, and reports on its joins.
pub async fn diagnose(query: DataFrame) -> Result<Vec<JoinReport>> {
    let (mut state, query) = query.into_parts();
    let options = state.config_mut().options_mut();
    let config = SkewJoinConfig { diagnostics: true, ..SkewJoinConfig::of(options).clone() };
    options.extensions.insert(config);
    let plan = state.create_physical_plan(&query).await?;
    execute_stream(Arc::clone(&plan), state.task_ctx())?.try_for_each(|_| async { Ok(()) }).await?;
    #[cfg(feature = "distributed")]
    let plan = crate::distributed::with_task_metrics(plan).await?;
    Ok(join_reports(&plan))
}

/// What the metrics tell about one of DataFusion's own joins, which is all there is on a cluster.
fn stock_report(plan: &Arc<dyn ExecutionPlan>) -> Option<JoinReport> {
    let name = plan.name();
    let mut report = if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let shared = *join.partition_mode() == PartitionMode::CollectLeft;
        let mut report = JoinReport::new(
            name,
            *join.join_type(),
            join.on(),
            if shared { Strategy::Broadcast } else { Strategy::ShuffledHash },
        );
        report.planned_build = shared.then_some(Side::Left);
        report
    } else if let Some(join) = plan.downcast_ref::<SortMergeJoinExec>() {
        JoinReport::new(name, join.join_type(), join.on(), Strategy::SortMerge)
    } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
        JoinReport::new(name, *join.join_type(), &[], Strategy::NestedLoop)
    } else {
        plan.downcast_ref::<CrossJoinExec>()?;
        JoinReport::new(name, JoinType::Inner, &[], Strategy::NestedLoop)
    };
    report.salting = salt_beneath(plan.children()[0]).map(|salt| salt.layout.salting.report.clone());
    let metrics = plan.metrics().unwrap_or_default();
    let Some(output_rows) = metrics.output_rows() else { return Some(report) };
    report.strategy = Some(report.planned);
    report.build = report.planned_build.or((report.planned == Strategy::NestedLoop).then_some(Side::Left));
    report.reason = "as planned".to_owned();
    report.output_rows = Some(output_rows);
    report.spilled_bytes = metrics.spilled_bytes().unwrap_or(0);
    report.spilled_rows = metrics.spilled_rows().unwrap_or(0);
    let mut tasks: BTreeMap<usize, TaskReport> = BTreeMap::new();
    for (task, output) in output_by_task(&metrics) {
        task.inspect(|task| tasks.entry(*task).or_default().output_rows = output.rows);
    }
    let children = plan.children();
    for side in Side::BOTH {
        let inputs = output_by_task(&delivered(PerSide::new(children[0], children[1])[side]));
        report.inputs[side].size = inputs.values().copied().reduce(|total, size| total + size);
        for (task, input) in inputs {
            task.inspect(|task| tasks.entry(*task).or_default().input += input);
        }
    }
    report.tasks = tasks.into_values().collect();
    Some(report)
}

fn only_child(plan: &Arc<dyn ExecutionPlan>) -> Option<&Arc<dyn ExecutionPlan>> {
    let children = plan.children();
    (children.len() == 1).then(|| children[0])
}

fn salt_beneath(plan: &Arc<dyn ExecutionPlan>) -> Option<&SaltExec> {
    plan.downcast_ref().or_else(|| salt_beneath(only_child(plan)?))
}

/// The metrics of the nearest node that counts the rows it passes on.
fn delivered(plan: &Arc<dyn ExecutionPlan>) -> MetricsSet {
    let own = plan.metrics().filter(|metrics| metrics.output_rows().is_some());
    own.or_else(|| only_child(plan).map(delivered)).unwrap_or_default()
}

/// A cluster labels each metric with its task.
fn output_by_task(metrics: &MetricsSet) -> BTreeMap<Option<usize>, Size> {
    let mut sizes: BTreeMap<Option<usize>, Size> = BTreeMap::new();
    for metric in metrics.iter() {
        let task = metric
            .labels()
            .iter()
            .find(|label| label.name() == "task_id")
            .and_then(|label| label.value().parse().ok());
        match metric.value() {
            MetricValue::OutputRows(rows) => sizes.entry(task).or_default().rows += rows.value(),
            MetricValue::OutputBytes(bytes) => sizes.entry(task).or_default().bytes += bytes.value(),
            _ => {}
        }
    }
    sizes
}
