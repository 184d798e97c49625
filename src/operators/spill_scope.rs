//! The node beneath which operators share their spill files.

use std::fmt;
use std::sync::{Arc, Weak};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
    StatisticsArgs,
};
use futures::StreamExt;
use parking_lot::Mutex;

use crate::join::Plan;
use crate::spill::query_context;

/// Passes its input through untouched. The operators beneath it share a few open spill files, a
/// `RepartitionExec` among them can spill without deadlock, and their sorts set little memory aside.
#[derive(Debug)]
pub struct SpillScopeExec {
    input: Plan,
    /// Shared by the partitions that are running.
    context: Mutex<Weak<TaskContext>>,
}

impl SpillScopeExec {
    pub(crate) fn new(input: Plan) -> Self {
        Self { input, context: Mutex::default() }
    }

    fn context(&self, outer: &TaskContext) -> Result<Arc<TaskContext>> {
        let mut shared = self.context.lock();
        if let Some(context) = shared.upgrade() {
            return Ok(context);
        }
        let mut sorts = 0;
        self.input.apply(|node| {
            sorts += if node.is::<SortExec>() { node.output_partitioning().partition_count() } else { 0 };
            Ok(TreeNodeRecursion::Continue)
        })?;
        query_context(outer, sorts).inspect(|context| *shared = Arc::downgrade(context))
    }
}

impl DisplayAs for SpillScopeExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if format == DisplayFormatType::TreeRender { "" } else { self.name() })
    }
}

impl ExecutionPlan for SpillScopeExec {
    fn name(&self) -> &str {
        "SpillScopeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(Self::new(input)))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::clone(&inputs[0]))
    }

    fn execute(&self, partition: usize, outer: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let context = self.context(&outer)?;
        let rows = self.input.execute(partition, Arc::clone(&context))?.inspect(move |_| {
            let _kept_for_the_other_partitions = &context;
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
