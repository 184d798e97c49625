//! Bitmaps: from and to row numbers, and one that many threads can set.

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::buffer::{BooleanBuffer, Buffer};
use parking_lot::Mutex;

use super::NONE;
use super::cpu::Simd;

/// Which of `rows` aren't `NONE`.
pub(super) fn found(rows: &[u32]) -> BooleanBuffer {
    other_than(NONE, rows)
}

/// Which of `values` differ from `one`.
pub(super) fn other_than<T: Copy + PartialEq>(one: T, values: &[T]) -> BooleanBuffer {
    #[inline(always)]
    fn pack<T: Copy + PartialEq>(one: T, values: &[T]) -> u64 {
        values.iter().enumerate().fold(0u64, |word, (i, value)| word | u64::from(*value != one) << i).to_le()
    }
    let (whole, rest) = values.as_chunks::<64>();
    let mut words = vec![pack(one, rest); whole.len() + 1];
    Simd::detect().run(
        #[inline(always)]
        |_| {
            for (word, values) in words.iter_mut().zip(whole) {
                *word = pack(one, values);
            }
        },
    );
    BooleanBuffer::new(words.into(), 0, values.len())
}

/// The positions of the set bits. Each word is written out in blocks of eight, and the excess is
/// overwritten, which spares sparse and dense words alike a mispredicted branch for every bit.
pub(crate) fn positions(bits: &BooleanBuffer) -> Vec<u32> {
    Simd::detect().run(
        #[inline(always)]
        |_| {
            let words: Vec<u64> = bits.bit_chunks().iter_padded().collect();
            let mut rows = vec![0; words.iter().map(|word| word.count_ones() as usize).sum::<usize>() + 8];
            let mut len = 0;
            for (mut word, first) in words.into_iter().zip((0u32..).step_by(64)) {
                let mut at = len;
                len += word.count_ones() as usize;
                while word != 0 {
                    for row in &mut rows[at..at + 8] {
                        *row = first + word.trailing_zeros();
                        word &= word.wrapping_sub(1);
                    }
                    at += 8;
                }
            }
            rows.truncate(len);
            rows
        },
    )
}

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

    /// Sets many rows, without a branch or a locked instruction. Those that are set already are
    /// weeded out first: each write to a hot row's word would wait for the one before.
    fn set_alone(&mut self, rows: &[u32]) {
        let (mut unset, mut len) = (vec![0; rows.len()], 0);
        Simd::detect().run(
            #[inline(always)]
            |_| {
                for row in rows {
                    unset[len] = *row;
                    len += usize::from(*self.0[*row as usize / 64].get_mut() >> (row % 64) & 1 == 0);
                }
                for row in &unset[..len] {
                    *self.0[*row as usize / 64].get_mut() |= 1 << (row % 64);
                }
            },
        )
    }

    /// Nobody else may be setting bits.
    fn absorb(&self, other: &Marks) {
        self.0
            .iter()
            .zip(&other.0)
            .for_each(|(ours, theirs)| ours.store(ours.load(Relaxed) | theirs.load(Relaxed), Relaxed));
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

/// The marks of a table. Setting shared marks moves their cache lines from core to core, which
/// costs more than the probe itself, so each thread sets a copy where memory allows.
pub(super) struct SharedMarks {
    all: Marks,
    copies: Vec<Mutex<Marks>>,
}

impl SharedMarks {
    pub fn new(rows: usize, copies: usize, spare_bytes: usize) -> Self {
        const MAX_COPIES: usize = 16;
        let copies = copies.min(spare_bytes / (rows / 8 + 1)).min(MAX_COPIES);
        Self { all: Marks::new(rows), copies: (0..copies).map(|_| Mutex::new(Marks::new(rows))).collect() }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.all.0[..]) * (1 + self.copies.len())
    }

    /// The rows may not read as set until [`Self::merge`].
    pub fn set_all(&self, rows: &[u32]) {
        // A thread tries the copy that it had last, which is still in its cache.
        thread_local!(static LAST: Cell<usize> = const { Cell::new(0) });
        let mut copies = (0..self.copies.len()).map(|i| (LAST.get() + i) % self.copies.len());
        match copies.find_map(|copy| self.copies[copy].try_lock().inspect(|_| LAST.set(copy))) {
            Some(mut copy) => copy.set_alone(rows),
            None => rows.iter().for_each(|row| self.all.set(*row)),
        }
    }

    /// Nobody else may be setting marks.
    pub fn merge(&self) {
        self.copies.iter().for_each(|copy| self.all.absorb(&copy.lock()));
    }
}

impl Deref for SharedMarks {
    type Target = Marks;

    fn deref(&self) -> &Marks {
        &self.all
    }
}
