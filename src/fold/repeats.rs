//! Telling from a sample whether some rows repeat enough to be worth folding.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::interleave;
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use foldhash::HashSet;

use crate::kernel::sample_places;

/// Folding pays once a row is, on average, equal to this many others.
const MIN_TWINS: f64 = 2.0;

/// A value that is sampled this often is hot.
const HOT: usize = 3;

pub(crate) enum Repeats {
    Few,
    /// Most rows are unique, but not those with these hashes.
    Hot(HashSet<u64>),
    Many,
}

impl Repeats {
    /// How the values of these columns repeat. A sample of 4√n rows holds about 8 equal pairs for each
    /// twin that the average row has, wherever the rows lie.
    pub fn of(batches: &[RecordBatch], columns: &[usize]) -> Result<Self> {
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        if rows < HOT || columns.is_empty() {
            return Ok(if rows < HOT { Repeats::Few } else { Repeats::Many });
        }
        let places = sample_places(batches, (4 * rows.isqrt()).max(64), 0);
        let pick = |column: &usize| {
            let chunks: Vec<&dyn Array> =
                batches.iter().map(|batch| batch.column(*column).as_ref()).collect();
            interleave(&chunks, &places)
        };
        let mut hashes = hashes(&columns.iter().map(pick).collect::<Result<Vec<_>, _>>()?)?;
        hashes.sort_unstable();
        let (hot, cold): (Vec<&[u64]>, Vec<&[u64]>) =
            hashes.chunk_by(PartialEq::eq).partition(|equal| equal.len() >= HOT);
        let twins = |values: &[&[u64]]| {
            let pairs: usize = values.iter().map(|equal| equal.len() * (equal.len() - 1)).sum();
            pairs as f64 / (hashes.len() * (hashes.len() - 1)) as f64 * (rows - 1) as f64
        };
        let hot_rows: usize = hot.iter().map(|equal| equal.len()).sum();
        Ok(if twins(&hot) + twins(&cold) < MIN_TWINS {
            Repeats::Few
        } else if twins(&cold) >= MIN_TWINS / 2.0 || hot_rows * 4 >= hashes.len() {
            Repeats::Many
        } else {
            Repeats::Hot(hot.iter().map(|equal| equal[0]).collect())
        })
    }
}

/// Which rows have one of the `hot` hashes.
pub(super) fn are_hot(hot: &HashSet<u64>, columns: &[ArrayRef]) -> Result<BooleanBuffer> {
    let hashes = hashes(columns)?;
    Ok(BooleanBuffer::collect_bool(hashes.len(), |row| hot.contains(&hashes[row])))
}

fn hashes(columns: &[ArrayRef]) -> Result<Vec<u64>> {
    let mut hashes = vec![0; columns[0].len()];
    create_hashes(columns, &RandomState::default(), &mut hashes)?;
    Ok(hashes)
}
