//! Folding rows before they are shuffled.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet,
};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::StreamExt;

use super::deliver::deliver;
use super::display::{list, may_fold, write};
use super::narrow::unrelated_properties;
use crate::config::SkewJoinConfig;
use crate::fold::{Folding, Folds};
use crate::join::Plan;
use crate::kernel::{Resources, batch_of};
use crate::side::Side;
use crate::spill::{Budget, join_context};

/// Stands beneath the shuffle of a join that feeds an aggregate. It merges the rows that agree in every
/// column that is still needed, so that fewer are sent, and stops trying once they prove unique.
#[derive(Debug)]
pub struct FoldExec {
    input: Plan,
    /// The input counts as the left one.
    pub(crate) folding: Arc<Folding>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl FoldExec {
    pub(crate) fn new(input: Plan, folding: Arc<Folding>) -> Self {
        let properties = unrelated_properties(&input, Arc::clone(&folding.schema));
        Self { input, folding, properties, metrics: ExecutionPlanMetricsSet::new() }
    }
}

impl DisplayAs for FoldExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let columns = may_fold(self.folding.outputs.iter().map(|output| output.merge), &self.folding.schema);
        write(
            self.name(),
            &vec![("may_fold", list(columns, format == DisplayFormatType::TreeRender))],
            format,
            f,
        )
    }
}

impl ExecutionPlan for FoldExec {
    fn name(&self) -> &str {
        "FoldExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(Self::new(input, Arc::clone(&self.folding))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (config, schema) = (context.session_config(), self.schema());
        let own_context = join_context(&context, SkewJoinConfig::of(config.options()).machine_memory)?;
        let peak = MetricBuilder::new(&self.metrics).gauge("peak_mem_used", partition);
        let budget = Budget::open(self.name(), &own_context, peak)
            .share(self.input.output_partitioning().partition_count());
        let resources =
            Resources { workers: 1, spare_bytes: budget.spare(), batch_size: config.batch_size() };
        let (folder, columns) = self.folding.folder(Side::Left, self.input.schema(), &[]);
        let weight = folder.schema().fields().len() - 1;
        let folds = Folds { folder: Arc::new(folder), resources, metrics: self.metrics.clone() };
        let folded = folds
            .in_windows(self.input.execute(partition, context)?.boxed(), 0, budget.lease())
            .map(move |wide| {
                let wide = wide?;
                let columns =
                    columns.iter().flatten().chain([&weight]).map(|at| Arc::clone(wide.column(*at)));
                batch_of(&schema, columns.collect(), wide.num_rows())
            });
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        Ok(deliver(folded.boxed(), self.schema(), resources.batch_size, None, metrics))
    }
}
