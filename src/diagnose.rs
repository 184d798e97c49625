//! Collecting the reports of all joins in a plan.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::Result;
use datafusion::dataframe::DataFrame;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode, SortMergeJoinExec};
use datafusion::physical_plan::metrics::{MetricValue, MetricsSet};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::TryStreamExt;

use crate::config::SkewJoinConfig;
use crate::fold::Folds;
use crate::join::JoinDefinition;
use crate::operators::{FoldExec, Join, JoinGraphExec};
use crate::report::{JoinReport, Strategy, TaskReport};
use crate::side::{PerSide, Side};
use crate::size::Size;

/// A report for each join in `plan`, from the top down. Call it after running the plan to learn what
/// happened; before, it tells only what was planned.
pub fn join_reports(plan: &Arc<dyn ExecutionPlan>) -> Vec<JoinReport> {
    let own = Join::of(plan.as_ref()).map(Join::report_with_tables).or_else(|| stock_report(plan));
    let own = own.map(|report| if report.strategy.is_some() { report } else { from_metrics(report, plan) });
    let within = plan.downcast_ref::<JoinGraphExec>().map(JoinGraphExec::reports).unwrap_or_default();
    own.into_iter().chain(within).chain(plan.children().into_iter().flat_map(join_reports)).collect()
}

/// Runs a query with `skewjoin.diagnostics` on, discards its rows, and reports on its joins.
pub async fn diagnose(query: DataFrame) -> Result<Vec<JoinReport>> {
    Ok(Diagnosis::plan(query).await?.run().await?.reports())
}

/// [`diagnose`] in steps, for a program that wants reports while the query runs.
#[derive(Debug)]
pub struct Diagnosis {
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
}

impl Diagnosis {
    /// Plans the query with `skewjoin.diagnostics` on.
    pub async fn plan(query: DataFrame) -> Result<Self> {
        let (mut state, query) = query.into_parts();
        let options = state.config_mut().options_mut();
        let config = SkewJoinConfig { diagnostics: true, ..SkewJoinConfig::of(options).clone() };
        options.extensions.insert(config);
        Ok(Self { plan: state.create_physical_plan(&query).await?, context: state.task_ctx() })
    }

    /// Runs it, once, and discards its rows. What it returns also knows what a cluster's tasks did.
    pub async fn run(&self) -> Result<Self> {
        let (plan, context) = (Arc::clone(&self.plan), Arc::clone(&self.context));
        execute_stream(Arc::clone(&plan), Arc::clone(&context))?.try_for_each(|_| async { Ok(()) }).await?;
        #[cfg(feature = "distributed")]
        let plan = crate::distributed::with_task_metrics(plan).await?;
        Ok(Self { plan, context })
    }

    /// See [`join_reports`].
    pub fn reports(&self) -> Vec<JoinReport> {
        join_reports(&self.plan)
    }

    /// The time that all operators have worked so far, scans included, summed over partitions.
    pub fn compute_time(&self) -> Duration {
        fn nanoseconds(plan: &Arc<dyn ExecutionPlan>) -> usize {
            let metrics = plan.metrics().unwrap_or_default();
            let scanning = metrics.sum_by_name("time_elapsed_processing").map(|time| time.as_usize());
            scanning.or(metrics.elapsed_compute()).unwrap_or(0)
                + plan.children().into_iter().map(nanoseconds).sum::<usize>()
        }
        Duration::from_nanos(nanoseconds(&self.plan) as u64)
    }
}

/// The plan of one of DataFusion's own joins.
fn stock_report(plan: &Arc<dyn ExecutionPlan>) -> Option<JoinReport> {
    let join = JoinDefinition::of_stock(plan).ok()??;
    let planned = match plan.downcast_ref::<HashJoinExec>().map(HashJoinExec::partition_mode) {
        Some(PartitionMode::CollectLeft) => Strategy::Broadcast,
        Some(_) => Strategy::ShuffledHash,
        None if plan.is::<SortMergeJoinExec>() => Strategy::SortMerge,
        None => Strategy::NestedLoop,
    };
    let mut report = JoinReport::new(plan.name(), join.join_type, &join.condition, planned);
    Side::BOTH.into_iter().for_each(|side| report.inputs[side].add_tables(&join.inputs[side]));
    report.planned_build = (planned == Strategy::Broadcast).then_some(Side::Left);
    Some(report)
}

/// Adds what the metrics tell, which is all there is of a stock join, or of one that ran on a cluster.
fn from_metrics(mut report: JoinReport, plan: &Arc<dyn ExecutionPlan>) -> JoinReport {
    let metrics = plan.metrics().unwrap_or_default();
    if metrics.output_rows().is_none() {
        return report;
    }
    report.strategy = Some(report.planned);
    report.build = report.planned_build.or((report.planned == Strategy::NestedLoop).then_some(Side::Left));
    report.reason = "as planned".to_owned();
    report.measure(&metrics);
    let before_shuffle = plan
        .children()
        .into_iter()
        .flat_map(|input| std::iter::successors(Some(input), |node| only_child(node)));
    let before_shuffle =
        before_shuffle.filter(|node| node.is::<FoldExec>()).filter_map(|node| node.metrics());
    report.folded = Folds::report(&before_shuffle.flatten().chain(metrics.clone()).collect());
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
    report
}

fn only_child(plan: &Arc<dyn ExecutionPlan>) -> Option<&Arc<dyn ExecutionPlan>> {
    let children = plan.children();
    (children.len() == 1).then(|| children[0])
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
