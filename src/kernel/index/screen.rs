//! A bitmap in front of a hash table, which turns most misses away in one small load.

use super::buckets::{Buckets, Mixer};
use crate::kernel::cpu::Simd;

/// With one bit a code, this lets about 6% of absent codes through.
const BITS_PER_CODE: u64 = 16;

/// A range this wide is always worth an exact bitmap: probes in key order then stay in cache.
const SMALL_RANGE: u64 = 1 << 20;

pub(super) struct Screen {
    words: Vec<u64>,
    bits: Bits,
}

#[derive(Clone, Copy)]
enum Bits {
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
    fn choose(table: &Buckets, (least, span): (u64, u64)) -> Self {
        let count = (table.capacity() as u64 * BITS_PER_CODE).min(u64::from(u32::MAX));
        match span < (count * 4).clamp(SMALL_RANGE, u64::from(u32::MAX) - 1) {
            true => Bits::Exact { least, outside: span + 1 },
            false => Bits::Hashed { mixer: table.layout.mixer, count: count as u32 },
        }
    }

    fn words(self) -> usize {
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
    pub fn new(table: &Buckets, range: (u64, u64)) -> Self {
        let bits = Bits::choose(table, range);
        let mut words = vec![0; bits.words()];
        for position in table.codes().map(|code| bits.position(code)) {
            words[position as usize / 64] |= 1 << (position % 64);
        }
        Self { words, bits }
    }

    pub fn bytes(table: &Buckets, range: (u64, u64)) -> usize {
        Bits::choose(table, range).words() * size_of::<u64>()
    }

    /// The positions in `codes` of those that the table may hold.
    pub fn admit(&self, codes: &[u64]) -> Vec<u32> {
        let (bits, words) = (self.bits, &self.words[..]);
        Simd::detect().run(
            #[inline(always)]
            |_| {
                // Bit positions at first, overwritten from the front by the rows that pass.
                let mut rows = vec![0; codes.len()];
                for (position, code) in rows.iter_mut().zip(codes) {
                    *position = bits.position(*code);
                }
                let mut admitted = 0;
                for row in 0..rows.len() {
                    let position = rows[row];
                    rows[admitted] = row as u32;
                    admitted += (words[position as usize / 64] >> (position % 64) & 1) as usize;
                }
                rows.truncate(admitted);
                rows
            },
        )
    }
}
