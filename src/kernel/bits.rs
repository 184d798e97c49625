//! A bitmap that many threads can set.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::buffer::{BooleanBuffer, Buffer};

/// Which rows have found a match. Accesses are relaxed: a reader that needs the final state is
/// ordered after all writers by whatever told it that they had finished.
pub(super) struct Marks(Vec<AtomicU64>);

impl Marks {
    pub fn new(rows: usize) -> Self {
        Self((0..rows.div_ceil(64)).map(|_| AtomicU64::new(0)).collect())
    }

    #[inline]
    pub fn get(&self, row: u32) -> bool {
        self.0[row as usize / 64].load(Relaxed) >> (row % 64) & 1 == 1
    }

    /// Reads first, so that a hot row's cache line stays shared between cores.
    #[inline]
    pub fn set(&self, row: u32) {
        if !self.get(row) {
            self.0[row as usize / 64].fetch_or(1 << (row % 64), Relaxed);
        }
    }

    pub fn set_range(&self, rows: Range<u32>) {
        for (word, mask) in self.words(rows) {
            word.fetch_or(mask, Relaxed);
        }
    }

    pub fn all(&self, rows: Range<u32>) -> bool {
        self.words(rows).all(|(word, mask)| word.load(Relaxed) & mask == mask)
    }

    pub fn snapshot(&self, rows: Range<u32>) -> BooleanBuffer {
        let words = self.words(rows.clone()).map(|(word, _)| word.load(Relaxed).to_le());
        BooleanBuffer::new(Buffer::from_iter(words), rows.start as usize % 64, rows.len())
    }

    /// The words that `rows` touches, each with the mask of its bits that lie in the range.
    fn words(&self, rows: Range<u32>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let (start, end) = (rows.start as usize, rows.end as usize);
        (start / 64..end.div_ceil(64)).map(move |word| {
            let from = u64::MAX << start.saturating_sub(word * 64);
            let to = u64::MAX >> (word * 64 + 64).saturating_sub(end);
            (&self.0[word], from & to)
        })
    }
}
