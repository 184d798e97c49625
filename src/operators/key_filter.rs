//! Dropping rows near their scan that a join further up is going to drop anyway.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::filter_pushdown::{FilterDescription, FilterPushdownPhase};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
    apply_expression_roots,
};
use futures::StreamExt;

use super::deliver::deliver;
use crate::filters::Sieve;

/// Asks the finished tables of the joins above whether they hold a row's keys, the most selective
/// first. In a star join the other tables are then probed with few rows, and beneath an aggregate
/// most groups are never formed. Tables that let many rows through aren't asked.
#[derive(Debug)]
pub struct KeyFilterExec {
    input: Arc<dyn ExecutionPlan>,
    /// The dynamic filters that reached this node.
    filters: Vec<PhysicalExprRef>,
    /// That of the join right above, if there is one.
    parents: Option<u64>,
    metrics: ExecutionPlanMetricsSet,
}

impl KeyFilterExec {
    pub(crate) fn new(
        input: Arc<dyn ExecutionPlan>,
        filters: Vec<PhysicalExprRef>,
        parents: Option<u64>,
    ) -> Self {
        Self { input, filters, parents, metrics: ExecutionPlanMetricsSet::new() }
    }
}

impl DisplayAs for KeyFilterExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let keys: Vec<String> =
            self.filters.iter().flat_map(|filter| filter.children()).map(ToString::to_string).collect();
        let name = if format == DisplayFormatType::TreeRender { "" } else { "KeyFilterExec: " };
        write!(f, "{name}keys=[{}]", keys.join(", "))
    }
}

impl ExecutionPlan for KeyFilterExec {
    fn name(&self) -> &str {
        "KeyFilterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(&self.filters, f)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(Self::new(input, self.filters.clone(), self.parents)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::clone(&inputs[0]).to_inexact()))
    }

    fn gather_filters_for_pushdown(
        &self,
        _: FilterPushdownPhase,
        filters: Vec<PhysicalExprRef>,
        _: &ConfigOptions,
    ) -> Result<FilterDescription> {
        FilterDescription::from_children(filters, &self.children())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let batch_size = context.session_config().batch_size();
        let mut sieve = Sieve::new(self.filters.clone(), self.parents);
        let compute = metrics.elapsed_compute().clone();
        let sifted = self.input.execute(partition, context)?.map(move |batch| {
            let _timer = compute.timer();
            sieve.sift(batch?)
        });
        Ok(deliver(sifted.boxed(), self.schema(), batch_size, None, metrics))
    }
}
