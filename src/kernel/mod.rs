//! The join itself: keys, table, probe and output. It knows nothing of streams or strategies.
//!
//! [`KeyEncoder`] turns key columns into one 64-bit code a row. [`Table`] holds the build rows,
//! with the rows of each key side by side, and an index from code to row. [`Prober`] turns probe
//! batches into output batches, in steps that any thread can run.

mod arena;
mod bind;
mod bits;
mod build;
mod column;
mod cpu;
mod expansion;
mod gather;
mod groups;
mod hot;
mod index;
mod keys;
mod ones;
mod output;
mod parallel;
mod probe;
mod residual;
mod sample;
mod search;
mod spec;
mod table;

pub(crate) use bits::positions;
pub(crate) use expansion::Expansion;
pub(crate) use gather::{batch_of, pick_rows, take_rows};
pub(crate) use groups::{Groups, merge_groups};
pub(crate) use keys::KeyEncoder;
pub(crate) use ones::{is_ones, ones};
pub(crate) use parallel::{joined, morsels, parallel};
pub(crate) use probe::{Leftover, Prober};
pub(crate) use sample::sample_places;
pub(crate) use spec::{JoinSpec, Tally};
pub(crate) use table::{Duplicates, Table};

/// What a build may use.
///
/// The sizes at which the kernel changes course shrink with the batch size, so that a test with
/// batches of a few rows takes the same paths on a small table that a large table takes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Resources {
    pub workers: usize,
    /// Bytes that a small table may take beyond the least that it needs.
    pub spare_bytes: usize,
    /// The most rows in an output batch.
    pub batch_size: usize,
}

impl Resources {
    /// The rows in one unit of parallel work, out of `rows` in all.
    fn morsel_rows(&self, rows: usize) -> usize {
        self.batch_size.saturating_mul(8).max(rows / 256).min(1 << 16)
    }

    /// The bytes of an index that one task fills at a time.
    fn partition_bytes(&self) -> usize {
        self.batch_size.saturating_mul(256).min(cpu::CACHED_BYTES)
    }

    /// From this length, searching a run beats testing each of its rows.
    fn searched_run(&self) -> usize {
        self.batch_size.clamp(2, 16)
    }
}

/// Stands for "no row" wherever a row number is expected.
const NONE: u32 = u32::MAX;

/// The most rows that one table can hold; the row numbers above are markers.
pub(crate) const MAX_ROWS: usize = NONE as usize - 1;
