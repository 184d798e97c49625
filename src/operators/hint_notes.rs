//! A place in the plan for `EXPLAIN` to say what became of each hint.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

/// The root of a plan with hints. It passes its input through untouched.
#[derive(Debug)]
pub struct HintNotesExec {
    input: Arc<dyn ExecutionPlan>,
    notes: Vec<String>,
}

impl HintNotesExec {
    pub(crate) fn new(input: Arc<dyn ExecutionPlan>, notes: Vec<String>) -> Self {
        Self { input, notes }
    }

    /// For each hint, `<hint>: applied` or `<hint>: ignored, <why>`.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

impl DisplayAs for HintNotesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => {
                self.notes.iter().zip(1..).try_for_each(|(note, n)| writeln!(f, "hint {n}={note}"))
            }
            _ => write!(f, "HintNotesExec: {}", self.notes.join("; ")),
        }
    }
}

impl ExecutionPlan for HintNotesExec {
    fn name(&self) -> &str {
        "HintNotesExec"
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

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(Self::new(input, self.notes.clone())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
