//! Rows grouped by key, for merging each group into one row.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::ScalarBuffer;
use datafusion::common::Result;

use super::Resources;
use super::column::{Arrangement, Column};
use super::gather::Pick;
use super::keys::KeyEncoder;
use super::parallel::{morsels, parallel};
use super::table::{Duplicates, Table};

/// Some whole groups.
pub(crate) struct Groups {
    columns: Arc<[Column]>,
    /// Their rows, group after group.
    rows: ScalarBuffer<u32>,
    /// Where each group starts in `rows`, and then where the last one ends.
    bounds: Vec<u32>,
}

impl Groups {
    /// The values of all rows, group after group.
    pub fn all(&self, column: usize) -> Result<ArrayRef> {
        self.columns[column].gather(&Pick::Rows(&self.rows))
    }

    /// The value of one row of each group.
    pub fn one_of_each(&self, column: usize) -> Result<ArrayRef> {
        let firsts: Vec<u32> = self.each().map(|rows| self.rows[rows.start]).collect();
        self.columns[column].gather(&Pick::Rows(&firsts))
    }

    /// The places of each group's rows in what [`Self::all`] returns.
    pub fn each(&self) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> {
        self.bounds.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize)
    }
}

/// Groups the rows of at least one batch by their `keys`, among which NULLs are equal, and has
/// `merge` make a batch of a few thousand groups at a time, on all workers.
pub(crate) async fn merge_groups(
    batches: &[RecordBatch],
    keys: Vec<Vec<ArrayRef>>,
    resources: Resources,
    merge: impl Fn(Groups) -> Result<RecordBatch> + Send + Sync + 'static,
) -> Result<Vec<RecordBatch>> {
    let has_nulls = |key: usize| keys.iter().any(|keys| keys[key].logical_null_count() > 0);
    let encoder =
        KeyEncoder::new(keys[0].iter().enumerate().map(|(i, key)| (key.data_type().clone(), has_nulls(i))));
    let encoding = encoder.clone();
    let encode =
        move |morsel: Vec<Vec<ArrayRef>>| morsel.iter().map(|keys| encoding.encode(keys)).collect::<Vec<_>>();
    let keys = parallel(resources.workers, morsels(keys, |keys| keys[0].len(), resources), encode).await?;
    let table = Table::build(
        encoder,
        keys.into_iter().flatten().collect::<Result<_>>()?,
        Duplicates::Runs,
        resources,
    )
    .await?;
    if !table.has_runs() {
        return Ok(batches.to_vec());
    }
    let order = table.order.clone().unwrap_or_else(|| ScalarBuffer::from_iter(0..table.rows() as u32));
    let mut pieces: Vec<(u32, Vec<u32>)> = Vec::new();
    for run in table.runs() {
        match pieces.last_mut() {
            Some((first, bounds)) if (run.start - *first) < resources.batch_size as u32 => {
                bounds.push(run.end - *first)
            }
            _ => pieces.push((run.start, vec![0, run.end - run.start])),
        }
    }
    drop(table);

    let mut columns = Vec::new();
    for (index, field) in batches[0].schema_ref().fields().iter().enumerate() {
        let chunks = batches.iter().map(|batch| Arc::clone(batch.column(index))).collect();
        columns.push(
            Column::assemble(field.data_type(), chunks, &Arrangement { order: None, resources }).await?,
        );
    }
    let columns: Arc<[Column]> = columns.into();
    let merge = move |(first, bounds): (u32, Vec<u32>)| {
        let rows = order.slice(first as usize, bounds[bounds.len() - 1] as usize);
        merge(Groups { columns: Arc::clone(&columns), rows, bounds })
    };
    parallel(resources.workers, pieces, merge).await?.into_iter().collect()
}
