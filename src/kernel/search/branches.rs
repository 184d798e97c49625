//! An index for each branch of an `OR`, all over the same rows.

use arrow::array::RecordBatch;
use arrow::buffer::NullBuffer;
use datafusion::common::Result;

use crate::kernel::Resources;
use crate::kernel::expansion::Candidate;
use crate::kernel::gather::gather_values;
use crate::kernel::residual::Residual;
use crate::kernel::spec::KeySpec;
use crate::kernel::table::{Duplicates, Table};
use crate::side::Side;

pub(crate) struct BranchIndex {
    keys: KeySpec,
    /// It holds no columns.
    index: Table,
    /// The row of the join's table for each row of the index.
    pub rows: Vec<u32>,
    pub residual: Option<Residual>,
}

impl BranchIndex {
    /// Indexes the `live` rows of the batches that `table`, which isn't filled yet, is built from.
    /// `None` if a key can't be evaluated for some row.
    pub async fn build_all(
        branches: Vec<(KeySpec, Option<Residual>)>,
        (build, batches, live): (Side, &[RecordBatch], &[Option<NullBuffer>]),
        table: &Table,
        resources: Resources,
    ) -> Result<Option<Vec<Self>>> {
        let mut places: Vec<u32> = (0..table.rows() as u32).collect();
        table.order.iter().flatten().zip(0..).for_each(|(input_row, row)| places[*input_row as usize] = row);
        let mut indexes = Vec::new();
        for (keys, residual) in branches {
            let encoded = batches.iter().zip(live);
            let encoded =
                encoded.map(|(batch, live)| Ok(keys.encode(build, batch)?.restricted(live.as_ref())));
            let Ok(encoded) = encoded.collect::<Result<_>>() else { return Ok(None) };
            let mut index = Table::build(keys.encoder.clone(), encoded, Duplicates::Runs, resources).await?;
            let rows =
                index.order.take().map_or_else(|| places.clone(), |order| gather_values(&places, &order));
            indexes.push(Self { keys, index, rows, residual });
        }
        Ok(Some(indexes))
    }

    pub fn bytes(&self) -> usize {
        self.index.bytes() + size_of_val(&self.rows[..])
    }

    /// The rows of the index that each `live` row of a probe batch meets.
    pub fn find(
        &self,
        probe: Side,
        batch: &RecordBatch,
        live: Option<&NullBuffer>,
    ) -> Result<Vec<Candidate>> {
        let mut hits = self.index.lookup(&self.keys.columns(probe, batch)?)?;
        hits.retain_valid(live);
        Ok(self.index.candidates(&hits).collect())
    }
}
