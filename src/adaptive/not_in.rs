//! `NOT IN`: an anti join, but for its treatment of NULLs.
//!
//! An empty list keeps every left row. Otherwise left rows with a NULL key are dropped, and a NULL
//! in the list drops all. Every strategy reads the whole list before it emits a left row, so this
//! needs only a look at the inputs and a gate on the output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::filter_record_batch;
use datafusion::common::Result;
use futures::StreamExt;

use super::input::Input;
use crate::kernel::JoinSpec;
use crate::side::{PerSide, Side};

/// Whether the list holds a NULL; `None` for any other join.
pub(super) struct NotIn(Option<Arc<AtomicBool>>);

impl NotIn {
    pub fn new(null_aware: bool) -> Self {
        Self(null_aware.then(Arc::default))
    }

    /// Call before either input is read. Returns false if memory ran out.
    pub async fn attach(&self, spec: &Arc<JoinSpec>, inputs: &mut PerSide<Input>) -> Result<bool> {
        let Some(has_null) = &self.0 else { return Ok(true) };
        inputs.right.map_streams(|stream| {
            let (spec, has_null) = (Arc::clone(spec), Arc::clone(has_null));
            let watch = move |batch: Result<RecordBatch>| {
                let batch = batch?;
                has_null.fetch_or(null_keys(&spec, Side::Right, &batch)?.is_some(), Relaxed);
                Ok(batch)
            };
            stream.map(watch).boxed()
        });
        let granted = inputs.right.read(|size| size.rows > 0).await?;
        if inputs.right.seen().size.rows > 0 {
            inputs.left.map_streams(|stream| {
                let spec = Arc::clone(spec);
                let drop_nulls = move |batch: Result<RecordBatch>| {
                    let batch = batch?;
                    Ok(match null_keys(&spec, Side::Left, &batch)? {
                        Some(nulls) => {
                            filter_record_batch(&batch, &BooleanArray::new(nulls.into_inner(), None))?
                        }
                        None => batch,
                    })
                };
                stream.map(drop_nulls).boxed()
            });
        }
        Ok(granted)
    }

    pub fn allows_output(&self) -> bool {
        self.0.as_ref().is_none_or(|has_null| !has_null.load(Relaxed))
    }
}

fn null_keys(spec: &JoinSpec, side: Side, batch: &RecordBatch) -> Result<Option<NullBuffer>> {
    Ok(spec.key_columns(side, batch)?[0].logical_nulls().filter(|nulls| nulls.null_count() > 0))
}
