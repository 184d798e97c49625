//! Sort-merge: both inputs are sorted, and cut into stretches of whole keys for the kernel to join.
//!
//! Rows are sorted by the 64-bit code of their key. Keys that match have one code, whatever their
//! type, so they fall into one stretch.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, UInt64Type};
use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt};

use super::director::Director;
use super::replay::{with_column, with_field, without_last_column};
use crate::report::Strategy;
use crate::side::{PerSide, Side};
use crate::spill::{Batches, Store};

/// The batches of both sides in one stretch, unless a key has more.
const STRETCH_BATCHES: usize = 4;

/// A sorted input, from the row that is next.
struct Cursor {
    /// With the code as their last column.
    batches: futures::stream::Fuse<Batches>,
    head: Option<(RecordBatch, ScalarBuffer<u64>)>,
}

impl Cursor {
    /// The last code of the next batch; `None` at the end of the input.
    async fn last_code(&mut self) -> Result<Option<u64>> {
        while self.head.as_ref().is_none_or(|(_, codes)| codes.is_empty()) {
            let Some(batch) = self.batches.try_next().await? else { return Ok(None) };
            let codes = batch.column(batch.num_columns() - 1).as_primitive::<UInt64Type>().values().clone();
            self.head = Some((without_last_column(&batch)?, codes));
        }
        Ok(self.head.as_ref().and_then(|(_, codes)| codes.last().copied()))
    }

    /// Moves all rows with codes up to `end` into `store`, which spills if they are too many.
    async fn move_through(&mut self, end: u64, store: &Store) -> Result<()> {
        while self.last_code().await?.is_some()
            && let Some((batch, codes)) = &mut self.head
            && codes[0] <= end
        {
            let (taken, all) = (codes.partition_point(|code| *code <= end), codes.len());
            let piece = batch.slice(0, taken);
            (*batch, *codes) = (batch.slice(taken, all - taken), codes.slice(taken, all - taken));
            if !store.push(piece)? {
                store.spill().await?;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }
}

impl Director {
    /// Joins one partition of each input.
    pub fn merge(self, inputs: PerSide<Batches>) -> Vec<Batches> {
        self.run(move |director, mut rounds| async move {
            director.conclude(Strategy::SortMerge, None, String::new());
            let mut cursors = PerSide::new(
                director.sorted(Side::Left, inputs.left)?,
                director.sorted(Side::Right, inputs.right)?,
            );
            while let Some(stretch) = director.next_stretch(&mut cursors).await? {
                director.join_stores(stretch, &mut rounds).await?;
            }
            Ok(None)
        })
    }

    fn sorted(&self, side: Side, rows: Batches) -> Result<Cursor> {
        let (spec, schema) =
            (Arc::clone(&self.spec), with_field(&self.spec.inputs[side], "code", DataType::UInt64));
        let coded_schema = Arc::clone(&schema);
        let coded = rows.map(move |batch| {
            let batch = batch?;
            let codes = UInt64Array::new(spec.keys.encode(side, &batch)?.codes(0), None);
            with_column(&batch, &coded_schema, Arc::new(codes))
        });
        Ok(Cursor { batches: self.sort_by_last_column(&schema, coded.boxed())?.fuse(), head: None })
    }

    async fn next_stretch(&self, cursors: &mut PerSide<Cursor>) -> Result<Option<PerSide<Store>>> {
        let stores = PerSide::from_fn(|side| self.store(side));
        let size = || stores.left.size() + stores.right.size();
        while size().rows < STRETCH_BATCHES * self.batch_size()
            && size().build_peak() <= self.budget.ceiling() / 8
        {
            let ends = [cursors.left.last_code().await?, cursors.right.last_code().await?];
            let Some(end) = ends.into_iter().flatten().min() else { break };
            for side in Side::BOTH {
                cursors[side].move_through(end, &stores[side]).await?;
            }
        }
        Ok((size().rows > 0).then_some(stores))
    }
}
