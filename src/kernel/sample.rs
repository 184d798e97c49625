//! Drawing rows evenly from some batches.

use std::hash::BuildHasher;

use arrow::array::RecordBatch;
use foldhash::quality::FixedState;

/// The batch and the row of about `wanted` different rows, picked evenly, and the same each time.
pub(crate) fn sample_places(batches: &[RecordBatch], wanted: usize, seed: u64) -> Vec<(usize, usize)> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let pick = |draw: usize| {
        if rows <= wanted { draw } else { FixedState::with_seed(seed).hash_one(draw) as usize % rows }
    };
    let mut picked: Vec<usize> = (0..wanted.min(rows)).map(pick).collect();
    picked.sort_unstable();
    picked.dedup();
    let (mut batch, mut first) = (0, 0);
    let place = |row: usize| {
        while row >= first + batches[batch].num_rows() {
            first += batches[batch].num_rows();
            batch += 1;
        }
        (batch, row - first)
    };
    picked.into_iter().map(place).collect()
}
