//! Giving columns back the encodings that a join can't work with.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExprRef};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::{StreamExt, TryStreamExt, stream};

use crate::join::Plan;
use crate::kernel::{batch_of, pick_rows};
use crate::spill::own_buffers;

/// Stands above a join whose inputs had run-end encoded columns, or dictionaries with small keys.
/// Rows of different batches can't be put together in those encodings, so the join works on wider
/// ones. This node casts back, and cuts a batch whose values the narrow encoding can't number.
///
/// It tells nothing of its input's order, constants or equalities, and so also stands, with nothing
/// to cast, where DataFusion would draw wrong conclusions from those.
#[derive(Debug)]
pub struct NarrowExec {
    input: Plan,
    properties: Arc<PlanProperties>,
}

impl NarrowExec {
    pub(crate) fn new(input: Plan, schema: SchemaRef) -> Self {
        Self { properties: unrelated_properties(&input, schema), input }
    }
}

/// For a node with the partitions of its input, and none of its order, constants or equalities.
pub(super) fn unrelated_properties(input: &Plan, schema: SchemaRef) -> Arc<PlanProperties> {
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
        input.pipeline_behavior(),
        input.boundedness(),
    ))
}

fn narrow(batch: &RecordBatch, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
    let rows = batch.num_rows();
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| {
        if column.data_type() == field.data_type() {
            return Ok(Arc::clone(column));
        }
        let used = own_buffers(&pick_rows(column, &(0..rows as u32).collect::<Vec<_>>())?)?;
        Ok(cast(&used, field.data_type())?)
    });
    match columns.collect::<Result<_>>() {
        Ok(columns) => Ok(vec![batch_of(schema, columns, rows)?]),
        Err(error) if rows <= 1 => Err(error),
        Err(_) => {
            let halves = [batch.slice(0, rows / 2), batch.slice(rows / 2, rows - rows / 2)];
            Ok([narrow(&halves[0], schema)?, narrow(&halves[1], schema)?].concat())
        }
    }
}

impl DisplayAs for NarrowExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if format == DisplayFormatType::TreeRender { "" } else { self.name() })
    }
}

impl ExecutionPlan for NarrowExec {
    fn name(&self) -> &str {
        "NarrowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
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
        Ok(Arc::new(Self::new(input, self.schema())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let schema = self.schema();
        let pieces = self.input.execute(partition, context)?.map(move |batch| narrow(&batch?, &schema));
        let rows = pieces.map_ok(|pieces| stream::iter(pieces).map(Ok)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
