//! From a key's code to its first row.

mod buckets;
mod build;
mod dense;
mod screen;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arrow::buffer::BooleanBuffer;

use super::Resources;
use super::cpu::Simd;
use super::hot::once_if_hot;
use buckets::Buckets;
use dense::{Dense, DenseLayout};
use screen::{Bits, Screen};

pub(super) use build::{Alias, Coded, Rows, build};

/// A way to place codes in cells. The cells are cut into partitions of `1 << shift()`, and a code
/// never leaves the partition of its home cell, so partitions are filled independently.
trait Layout: Copy + Send + Sync + 'static {
    type Cell: Copy + Send + Sync + 'static;
    const EMPTY: Self::Cell;

    fn cells(&self) -> usize;

    fn shift(&self) -> u32;

    fn home(&self, code: u64) -> u32;

    /// The value of `code`, which is `NONE` if it is new: the caller must then set it. `None` if
    /// the partition is full.
    fn entry(simd: Simd, partition: &mut [Self::Cell], home: usize, code: u64) -> Option<&mut u32>;

    /// The values that a cell has room for; unused ones are `NONE`.
    fn values(cell: &mut Self::Cell) -> &mut [u32];
}

/// Maps each distinct code to a row. It grows a [`Screen`] once enough probes have missed to pay
/// for one.
pub(super) struct Index {
    cells: Cells,
    /// The least and the greatest code, read as signed, if there are any.
    pub range: Option<[i64; 2]>,
    bits: Bits,
    screen: OnceLock<Screen>,
    misses: AtomicUsize,
    mostly_missing: AtomicBool,
}

enum Cells {
    /// The codes are consecutive and the rows are in their order, so no cells are needed.
    Gapless(DenseLayout),
    Dense(Dense),
    Hashed(Buckets),
}

impl Index {
    fn new(cells: Cells, range: Option<[i64; 2]>, bits: Bits) -> Self {
        Self {
            cells,
            range,
            bits,
            screen: OnceLock::new(),
            misses: AtomicUsize::new(0),
            mostly_missing: AtomicBool::new(false),
        }
    }

    /// The row of each code, or `NONE`.
    pub fn find(&self, codes: &[u64]) -> Vec<u32> {
        match &self.cells {
            Cells::Gapless(layout) => layout.offsets(codes),
            Cells::Dense(dense) => dense.find(codes),
            Cells::Hashed(buckets) => once_if_hot(codes, |codes| buckets.find(Simd::detect(), codes)),
        }
    }

    /// Which codes may be present, if ruling out the rest first is worthwhile.
    pub fn screen(&self, codes: &[u64]) -> Option<BooleanBuffer> {
        self.screen.get().filter(|_| self.mostly_missing.load(Relaxed)).map(|screen| screen.admit(codes))
    }

    /// Tells the index how a batch of probes fared.
    pub fn record(&self, probes: usize, hits: usize) {
        let mostly_missing = hits * 3 < probes;
        if self.mostly_missing.load(Relaxed) != mostly_missing {
            self.mostly_missing.store(mostly_missing, Relaxed);
        }
        if mostly_missing && self.screen.get().is_none() && !matches!(self.cells, Cells::Gapless(_)) {
            // One caller crosses the line and builds the screen; the others go on without.
            let price = self.cell_bytes() / 32 + 4096;
            let before = self.misses.fetch_add(probes - hits, Relaxed);
            if before < price && before + probes - hits >= price {
                self.screen.get_or_init(|| match &self.cells {
                    Cells::Gapless(_) => unreachable!("a subtraction needs no screen"),
                    Cells::Dense(dense) => Screen::of_dense(dense, self.bits),
                    Cells::Hashed(buckets) => Screen::of_buckets(buckets, self.bits),
                });
            }
        }
    }

    fn cell_bytes(&self) -> usize {
        match &self.cells {
            Cells::Gapless(_) => 0,
            Cells::Dense(dense) => size_of_val(&dense.rows[..]),
            Cells::Hashed(buckets) => buckets.bytes(),
        }
    }

    /// Includes room for a screen that may be built later.
    pub fn bytes(&self) -> usize {
        self.cell_bytes() + self.bits.words() * size_of::<u64>()
    }
}

/// Partitions hold up to 256 KB, to be filled in cache, unless that would make over 1,024 of them.
/// There is one, or at least eight, so that rounding up to whole partitions wastes little.
fn partition_shift<Cell>(cells: usize, resources: Resources) -> u32 {
    let cached = (resources.partition_bytes() / size_of::<Cell>()).ilog2();
    let all = cells.next_power_of_two().ilog2();
    if all <= cached { all } else { cached.min(all.saturating_sub(4).max(2)).max(all.saturating_sub(10)) }
}
