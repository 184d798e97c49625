//! Dropping rows near their scan that a join further up is going to drop anyway.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterDescription, FilterPushdownPhase, FilterPushdownPropagation, PushedDown,
};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
    apply_expression_roots,
};
use futures::StreamExt;

use super::dynamic_filter::InTable;
use super::launch::deliver;
use crate::kernel::{pick_rows, take_rows};

/// A table must let through less than this share of the rows to be worth asking.
const MAX_PASSING: f64 = 0.4;

/// The tables are tried on a few rows of every so many batches.
const TRIAL_EVERY: usize = 32;
const TRIAL_ROWS: usize = 256;

/// Asks the finished tables of the joins above whether they hold a row's keys, the most selective
/// first. In a star join the other tables are then probed with few rows, and beneath an aggregate
/// most groups are never formed. Tables that let many rows through aren't asked.
#[derive(Debug)]
pub struct KeyFilterExec {
    input: Arc<dyn ExecutionPlan>,
    /// The dynamic filters that reached this node.
    filters: Vec<PhysicalExprRef>,
    /// That of the join right above, which is no use on its own: the join asks the same next.
    parents: Option<u64>,
    metrics: ExecutionPlanMetricsSet,
}

impl KeyFilterExec {
    /// A node that waits for filters to be pushed to it, and removes itself if none are.
    pub(crate) fn awaiting(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Self::with(input, Vec::new(), None)
    }

    fn with(
        input: Arc<dyn ExecutionPlan>,
        filters: Vec<PhysicalExprRef>,
        parents: Option<u64>,
    ) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { input, filters, parents, metrics: ExecutionPlanMetricsSet::new() })
    }

    /// What the node becomes as the input of the join that owns `filter`.
    pub(super) fn beneath(&self, filter: &PhysicalExprRef) -> Arc<dyn ExecutionPlan> {
        let (input, id) = (Arc::clone(&self.input), filter.expression_id());
        match self.filters.iter().all(|held| held.expression_id() == id) {
            true => input,
            false => Self::with(input, self.filters.clone(), id),
        }
    }
}

/// The state of one partition.
struct Sieve {
    filters: Vec<PhysicalExprRef>,
    parents: Option<u64>,
    /// The tables to ask, in order.
    chosen: Vec<InTable>,
    batches: usize,
}

impl Sieve {
    fn choose(&mut self, batch: &RecordBatch) -> Result<()> {
        // From all over the batch: neighbouring rows often share their keys.
        let rows: Vec<u32> =
            (0..batch.num_rows() as u32).step_by(batch.num_rows().div_ceil(TRIAL_ROWS)).collect();
        let mut selective = Vec::new();
        for filter in &self.filters {
            let Some(table) = InTable::of(filter)? else { continue };
            let passing = Self::ask(&table, batch, Some(&rows))?
                .map_or(1.0, |kept| kept.len() as f64 / rows.len() as f64);
            if passing < MAX_PASSING {
                selective.push((passing, filter.expression_id() == self.parents, table));
            }
        }
        selective.sort_by(|a, b| a.0.total_cmp(&b.0));
        selective.pop_if(|(_, is_parents, _)| *is_parents);
        self.chosen = selective.into_iter().map(|(.., table)| table).collect();
        Ok(())
    }

    /// Those of `rows`, or of all rows, that the table holds. `None` if it can't tell.
    fn ask(table: &InTable, batch: &RecordBatch, rows: Option<&[u32]>) -> Result<Option<Vec<u32>>> {
        let mut keys: Vec<ArrayRef> = table.keys(batch)?;
        if let Some(rows) = rows {
            keys = keys.iter().map(|key| pick_rows(key, rows)).collect::<Result<_>>()?;
        }
        let found = table.find(&keys)?;
        Ok(found
            .map(|found| rows.map(|rows| found.iter().map(|i| rows[*i as usize]).collect()).unwrap_or(found)))
    }

    fn sift(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        if batch.num_rows() == 0 {
            return Ok(batch);
        }
        if self.batches.is_multiple_of(TRIAL_EVERY) {
            self.choose(&batch)?;
        }
        self.batches += 1;
        let mut rows: Option<Vec<u32>> = None;
        for table in &self.chosen {
            rows = Self::ask(table, &batch, rows.as_deref())?.or(rows);
        }
        rows.map_or(Ok(batch.clone()), |rows| take_rows(&batch, &rows))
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
        Ok(Self::with(input, self.filters.clone(), self.parents))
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

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        result: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let unapplied = result.parent_filters.iter().filter(|parent| matches!(parent.all(), PushedDown::No));
        let dynamic =
            unapplied.map(|parent| &parent.filter).filter(|filter| filter.is::<DynamicFilterPhysicalExpr>());
        let filters: Vec<PhysicalExprRef> = self.filters.iter().chain(dynamic).cloned().collect();
        let input = Arc::clone(&self.input);
        let node = if filters.is_empty() { input } else { Self::with(input, filters, self.parents) };
        Ok(FilterPushdownPropagation::if_all(result).with_updated_node(node))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let batch_size = context.session_config().batch_size();
        let mut sieve =
            Sieve { filters: self.filters.clone(), parents: self.parents, chosen: Vec::new(), batches: 0 };
        let compute = metrics.elapsed_compute().clone();
        let sifted = self.input.execute(partition, context)?.map(move |batch| {
            let _timer = compute.timer();
            sieve.sift(batch?)
        });
        Ok(deliver(sifted.boxed(), self.schema(), batch_size, None, metrics))
    }
}
