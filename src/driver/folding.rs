//! When a running join folds its rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::physical_expr::utils::collect_columns;
use futures::StreamExt;

use super::director::Director;
use crate::fold::{Folds, Repeats, Wide};
use crate::kernel::{Prober, Resources};
use crate::side::Side;
use crate::spill::Batches;

/// Folding a probe row costs about as much as emitting this many pairs.
const MIN_FAN_OUT: usize = 4;

impl Director {
    /// The form in which the join folds, if it may and the keys in these batches of `side` repeat.
    pub(super) fn wide_for(&self, side: Side, batches: &[RecordBatch]) -> Result<Option<Wide>> {
        let join = &self.spec.join;
        let Some(folding) = self.folding.as_ref().filter(|_| join.emit().pairs) else { return Ok(None) };
        let keys = join.condition.key_exprs(side);
        let keys: Vec<usize> = keys.iter().flat_map(collect_columns).map(|column| column.index()).collect();
        (!matches!(Repeats::of(batches, &keys)?, Repeats::Few)).then(|| folding.wide(join)).transpose()
    }

    /// If the keys of side `build` repeat, makes its batches wide, and folds them as far as that pays.
    pub(super) async fn fold_build(
        &self,
        build: Side,
        batches: &mut Vec<RecordBatch>,
    ) -> Result<Option<Wide>> {
        let Some(wide) = self.wide_for(build, batches)? else { return Ok(None) };
        let folds = self.folds(&wide, build, 1);
        *batches = batches.iter().map(|batch| folds.folder.widen(batch)).collect::<Result<_>>()?;
        folds.all(batches).await?;
        Ok(Some(wide))
    }

    /// The probe rows, made wide. They are folded too if the table still has long runs.
    pub(super) fn fold_probe(&self, wide: &Wide, table: &Prober, streams: Vec<Batches>) -> Vec<Batches> {
        if table.fan_out() >= MIN_FAN_OUT {
            // Then what the windows repeat of each other is no more than a part of their rows.
            return self.fold_streams(wide, table.probe_side(), streams, 4 * table.rows());
        }
        let widen = |rows: Batches| {
            let folder = Arc::clone(&wide.folders[table.probe_side()]);
            rows.map(move |batch| folder.widen(&batch?)).boxed()
        };
        streams.into_iter().map(widen).collect()
    }

    pub(super) fn fold_streams(
        &self,
        wide: &Wide,
        side: Side,
        streams: Vec<Batches>,
        window_rows: usize,
    ) -> Vec<Batches> {
        let folds = self.folds(wide, side, streams.len());
        streams
            .into_iter()
            .map(|rows| folds.clone().in_windows(rows, window_rows, self.budget.lease()))
            .collect()
    }

    /// For one of so many streams that fold at once.
    fn folds(&self, wide: &Wide, side: Side, streams: usize) -> Folds {
        let resources = Resources { workers: self.workers().div_ceil(streams.max(1)), ..self.resources() };
        Folds { folder: Arc::clone(&wide.folders[side]), resources, metrics: self.stats.metrics.clone() }
    }
}
