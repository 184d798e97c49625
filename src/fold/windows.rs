//! Folding rows as they stream past, a window at a time.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::async_try_stream;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use futures::{StreamExt, TryStreamExt};

use super::folder::Folder;
use crate::kernel::{MAX_ROWS, Resources};
use crate::report::FoldReport;
use crate::spill::{Batches, Lease, size_alone};

/// A window has this many batches at least, memory permitting.
pub(crate) const WINDOW_BATCHES: usize = 64;
const COUNTERS: [&str; 2] = ["rows_before_folding", "rows_after_folding"];

/// A folder at work for one operator.
#[derive(Clone)]
pub(crate) struct Folds {
    pub folder: Arc<Folder>,
    pub resources: Resources,
    pub metrics: ExecutionPlanMetricsSet,
}

impl Folds {
    /// Folds wide batches, and tells whether they were worth it.
    pub async fn all(&self, batches: &mut Vec<RecordBatch>) -> Result<bool> {
        let Some(folded) = self.folder.fold(batches, self.resources).await? else { return Ok(false) };
        for (name, batches) in COUNTERS.into_iter().zip([&*batches, &folded]) {
            MetricBuilder::new(&self.metrics)
                .global_counter(name)
                .add(batches.iter().map(RecordBatch::num_rows).sum());
        }
        *batches = folded;
        Ok(true)
    }

    /// Makes the rows wide, and folds them in windows of at least `window_rows`, until one shows that
    /// they don't repeat.
    pub fn in_windows(self, rows: Batches, window_rows: usize, mut memory: Lease) -> Batches {
        let window_rows = window_rows.max(WINDOW_BATCHES * self.resources.batch_size).min(MAX_ROWS / 2);
        let (mut rows, mut pays) = (rows.fuse(), true);
        let folded = async_try_stream(move |mut emitter| async move {
            loop {
                let (mut window, mut held) = (Vec::new(), 0);
                while let Some(batch) = rows.try_next().await? {
                    let batch = self.folder.widen(&batch)?;
                    held += batch.num_rows();
                    let has_room =
                        pays && held < window_rows && memory.try_grow(size_alone(&batch).build_peak());
                    window.push(batch);
                    if !has_room {
                        break;
                    }
                }
                if window.is_empty() {
                    return Ok(());
                }
                pays = pays && self.all(&mut window).await?;
                for batch in window {
                    emitter.emit(batch).await;
                }
                memory.settle(0);
            }
        });
        folded.boxed()
    }

    /// What an operator's metrics tell of its folding.
    pub fn report(metrics: &MetricsSet) -> Option<FoldReport> {
        let [before, after] = COUNTERS.map(|name| metrics.sum_by_name(name).map(|rows| rows.as_usize()));
        Some(FoldReport { rows_before: before?, rows_after: after? })
    }
}
