//! The hash join itself: keys, table, probe and output. It knows nothing of plans or streams.
//!
//! [`KeyEncoder`] turns key columns into one 64-bit code a row. [`Table`] holds the build rows,
//! with the rows of each key side by side, and an index from code to row. [`Prober`] turns probe
//! batches into output batches, in steps that any thread can run.

mod arena;
mod bits;
mod column;
mod cpu;
mod expansion;
mod gather;
mod hot;
mod index;
mod keys;
mod parallel;
mod probe;
mod residual;
mod spec;
mod table;

pub(crate) use bits::positions;
pub(crate) use expansion::Expansion;
pub(crate) use gather::{own_strings, pick_rows, take_rows};
pub(crate) use keys::KeyEncoder;
pub(crate) use probe::Prober;
pub(crate) use spec::{Emit, JoinSpec, Tally};
pub(crate) use table::{Duplicates, Table};

/// What a build may use.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Resources {
    pub workers: usize,
    /// Bytes that a small table may take beyond the least that it needs.
    pub spare_bytes: usize,
}

/// Stands for "no row" wherever a row number is expected.
const NONE: u32 = u32::MAX;

/// The most rows that one table can hold; the row numbers above are markers.
pub(crate) const MAX_ROWS: usize = NONE as usize - 1;

/// Rows in one unit of parallel work.
const MORSEL_ROWS: usize = 1 << 16;
