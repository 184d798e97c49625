//! Handing rows that a join holds to DataFusion's operators.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::director::Director;
use super::stats::costs;
use crate::join::{Plan, column};
use crate::spill::{Batches, sort_context};

/// The schema with one more column at its end.
pub(super) fn with_field(schema: &Schema, name: &str, data_type: DataType) -> SchemaRef {
    let fields = [&schema.fields()[..], &[Arc::new(Field::new(name, data_type, false))]].concat();
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

/// The batch with one more column, as `schema` has it.
pub(super) fn with_column(batch: &RecordBatch, schema: &SchemaRef, column: ArrayRef) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(Arc::clone(schema), [batch.columns(), &[column]].concat())?)
}

pub(super) fn without_last_column(batch: &RecordBatch) -> Result<RecordBatch> {
    Ok(batch.project(&(0..batch.num_columns() - 1).collect::<Vec<_>>())?)
}

impl Director {
    /// Sorts rows by their last column with DataFusion's sort, which spills.
    pub(super) fn sort_by_last_column(&self, schema: &SchemaRef, rows: Batches) -> Result<Batches> {
        let order = [PhysicalSortExpr::new_default(column(schema, schema.fields().len() - 1))];
        let (context, rows) = sort_context(&self.context, &self.budget, schema, rows)?;
        let sort = SortExec::new(order.into(), replay(schema, vec![rows])?);
        let sorted = sort.execute(0, context)?;
        costs(sort.metrics().unwrap_or_default())
            .into_iter()
            .for_each(|cost| self.stats.metrics.register(cost));
        Ok(sorted.boxed())
    }
}

/// A plan whose partitions are these streams. It can be executed once.
pub(super) fn replay(schema: &SchemaRef, streams: Vec<Batches>) -> Result<Plan> {
    let partition =
        |stream| Arc::new(Replay { schema: Arc::clone(schema), stream: Mutex::new(Some(stream)) }) as _;
    let partitions = streams.into_iter().map(partition).collect();
    Ok(Arc::new(StreamingTableExec::try_new(Arc::clone(schema), partitions, None, [], false, None)?))
}

struct Replay {
    schema: SchemaRef,
    stream: Mutex<Option<Batches>>,
}

impl std::fmt::Debug for Replay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Replay")
    }
}

impl PartitionStream for Replay {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let again =
            || stream::iter([Err(internal_datafusion_err!("a join's input was replayed twice"))]).boxed();
        let stream = self.stream.lock().take().unwrap_or_else(again);
        make_cooperative(Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), stream)))
    }
}
