//! When a running join folds its build rows, and its probe rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::async_try_stream;
use datafusion::physical_expr::utils::collect_columns;
use futures::{StreamExt, TryStreamExt};

use super::director::Director;
use super::stats::Stats;
use crate::fold::{Folder, Repeats, Wide};
use crate::kernel::{MAX_ROWS, Prober, Resources};
use crate::report::FoldReport;
use crate::side::Side;
use crate::spill::{Batches, size_alone};

/// Folding a probe row costs about as much as emitting this many pairs.
const MIN_FAN_OUT: usize = 4;

/// Probe rows are folded in windows of this many batches at least, memory permitting.
const WINDOW_BATCHES: usize = 64;

impl Director {
    /// If the keys of side `build` repeat, makes its batches wide, and folds them as far as that pays.
    pub(super) async fn fold_build(
        &self,
        build: Side,
        batches: &mut Vec<RecordBatch>,
    ) -> Result<Option<Wide>> {
        let join = &self.spec.join;
        let Some(folding) = self.folding.as_ref().filter(|_| join.emit().pairs) else { return Ok(None) };
        let keys = join.condition.key_exprs(build);
        let keys: Vec<usize> = keys.iter().flat_map(collect_columns).map(|column| column.index()).collect();
        if matches!(Repeats::of(batches, &keys)?, Repeats::Few) {
            return Ok(None);
        }
        let wide = folding.wide(join)?;
        let folder = &wide.folders[build];
        *batches = batches.iter().map(|batch| folder.widen(batch)).collect::<Result<_>>()?;
        fold(folder, batches, self.resources(), &self.stats).await?;
        Ok(Some(wide))
    }

    /// One of `streams` streams of probe rows, made wide. They are folded too if the table still has
    /// long runs, until a window shows that they don't repeat.
    pub(super) fn fold_probe(
        &self,
        folder: Arc<Folder>,
        table: &Prober,
        rows: Batches,
        streams: usize,
    ) -> Batches {
        // Then what the windows repeat of each other is no more than a part of their rows.
        let window_rows = (4 * table.rows()).max(WINDOW_BATCHES * self.batch_size()).min(MAX_ROWS / 2);
        let mut pays = table.fan_out() >= MIN_FAN_OUT;
        let resources = Resources { workers: self.workers().div_ceil(streams), ..self.resources() };
        let (mut memory, stats) = (self.budget.lease(), Arc::clone(&self.stats));
        let mut rows = rows.fuse();
        let folded = async_try_stream(move |mut emitter| async move {
            loop {
                let (mut window, mut held) = (Vec::new(), 0);
                while let Some(batch) = rows.try_next().await? {
                    let batch = folder.widen(&batch)?;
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
                pays = pays && fold(&folder, &mut window, resources, &stats).await?;
                for batch in window {
                    emitter.emit(batch).await;
                }
                memory.settle(0);
            }
        });
        folded.boxed()
    }
}

/// Tells whether the rows were worth folding.
async fn fold(
    folder: &Arc<Folder>,
    batches: &mut Vec<RecordBatch>,
    resources: Resources,
    stats: &Stats,
) -> Result<bool> {
    let Some(folded) = folder.fold(batches, resources).await? else { return Ok(false) };
    let rows = |batches: &[RecordBatch]| batches.iter().map(RecordBatch::num_rows).sum::<usize>();
    let mut facts = stats.facts.lock();
    let report: &mut FoldReport = facts.folded.get_or_insert_default();
    report.rows_before += rows(batches);
    report.rows_after += rows(&folded);
    *batches = folded;
    Ok(true)
}
