//! A bitmap in front of an index, which turns most misses away in one small load.

use arrow::buffer::BooleanBuffer;

use super::buckets::{BucketLayout, Buckets, Mixer};
use super::dense::Dense;
use crate::kernel::bits::found;
use crate::kernel::cpu::Simd;

/// With one bit a code, this lets about 6% of absent codes through.
const BITS_PER_CODE: u64 = 16;

pub(super) struct Screen {
    words: Vec<u64>,
    bits: Bits,
}

/// Which bit stands for a code.
#[derive(Clone, Copy)]
pub(super) enum Bits {
    /// A bit for each value in a range, and a last one, never set, for those outside.
    Exact {
        least: u64,
        outside: u64,
    },
    Hashed {
        mixer: Mixer,
        count: u32,
    },
}

impl Bits {
    /// An exact bitmap is worth many more bits: it turns all misses away, and probes that come in
    /// key order stay in cache.
    pub fn choose(table: &BucketLayout, (least, span): (u64, u64), spare_bytes: usize) -> Self {
        let count = (table.capacity() as u64 * BITS_PER_CODE).min(u64::from(u32::MAX));
        let affordable = (count * 32).min(count.saturating_add(spare_bytes.min(4 << 20) as u64 * 8));
        match span < affordable.min(u64::from(u32::MAX) - 1) {
            true => Bits::Exact { least, outside: span + 1 },
            false => Bits::Hashed { mixer: table.mixer, count: count as u32 },
        }
    }

    pub fn words(self) -> usize {
        match self {
            Bits::Exact { outside, .. } => outside as usize / 64 + 1,
            Bits::Hashed { count, .. } => count as usize / 64 + 1,
        }
    }

    #[inline(always)]
    fn position(self, code: u64) -> u32 {
        match self {
            Bits::Exact { least, outside } => code.wrapping_sub(least).min(outside) as u32,
            Bits::Hashed { mixer, count } => ((u64::from(mixer.mix(code)) * u64::from(count)) >> 32) as u32,
        }
    }
}

impl Screen {
    /// `bits` must be exact, and so stand for the table's cells one by one.
    pub fn of_dense(table: &Dense, bits: Bits) -> Self {
        Self { words: found(&table.rows).bit_chunks().iter_padded().collect(), bits }
    }

    pub fn of_buckets(table: &Buckets, bits: Bits) -> Self {
        let mut words = vec![0; bits.words()];
        table.for_each_slot(|code, used| {
            let position = bits.position(code);
            words[position as usize / 64] |= u64::from(used) << (position % 64);
        });
        Self { words, bits }
    }

    /// Which of the codes the table may hold.
    pub fn admit(&self, codes: &[u64]) -> BooleanBuffer {
        let (bits, words) = (self.bits, &self.words[..self.bits.words()]);
        Simd::detect().run(
            #[inline(always)]
            |_| {
                let mut positions = vec![0; codes.len().next_multiple_of(64)];
                for (position, code) in positions.iter_mut().zip(codes) {
                    *position = bits.position(*code);
                }
                // SAFETY: there are `bits.words()` words, which cover every position of `bits`, and 0.
                let word_of = |position: &u32| unsafe { *words.get_unchecked(*position as usize / 64) };
                let test = |position: &u32| word_of(position) >> (position % 64) & 1;
                let mut admitted = vec![0u64; positions.len() / 64];
                for (word, chunk) in admitted.iter_mut().zip(positions.as_chunks::<64>().0) {
                    *word = chunk.iter().rev().fold(0, |packed, at| packed << 1 | test(at)).to_le();
                }
                BooleanBuffer::new(admitted.into(), 0, codes.len())
            },
        )
    }
}
