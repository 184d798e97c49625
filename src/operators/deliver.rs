//! The last step of an operator's output.

use std::sync::Arc;

use arrow::compute::BatchCoalescer;
use arrow::datatypes::SchemaRef;
use datafusion::execution::{SendableRecordBatchStream, async_try_stream};
use datafusion::physical_plan::metrics::{BaselineMetrics, RecordOutput};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::TryStreamExt;

use crate::spill::Batches;

/// Merges small batches, keeping their order; stops at the fetch limit; and counts the output.
pub(super) fn deliver(
    mut rows: Batches,
    schema: SchemaRef,
    batch_size: usize,
    fetch: Option<usize>,
    metrics: BaselineMetrics,
) -> SendableRecordBatchStream {
    // Copying a batch that is a quarter full costs more than the operators above would save.
    let mut coalescer = BatchCoalescer::new(Arc::clone(&schema), batch_size)
        .with_biggest_coalesce_batch_size(Some(batch_size / 4));
    let mut wanted = fetch.unwrap_or(usize::MAX);
    let output = async_try_stream(move |mut emitter| async move {
        while wanted > 0
            && let Some(mut batch) = rows.try_next().await?
        {
            if batch.num_rows() > wanted {
                batch = batch.slice(0, wanted);
            }
            wanted -= batch.num_rows();
            while batch.num_rows() > batch_size {
                coalescer.push_batch(batch.slice(0, batch_size))?;
                batch = batch.slice(batch_size, batch.num_rows() - batch_size);
            }
            coalescer.push_batch(batch)?;
            while let Some(batch) = coalescer.next_completed_batch() {
                emitter.emit(batch.record_output(&metrics)).await;
            }
        }
        drop(rows);
        coalescer.finish_buffered_batch()?;
        if let Some(batch) = coalescer.next_completed_batch() {
            emitter.emit(batch.record_output(&metrics)).await;
        }
        Ok(())
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, output))
}
