//! Open addressing with one cache line a bucket.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::{Layout, partition_shift};
use crate::kernel::cpu::{CACHED_BYTES, PREFETCH_ROWS, Simd, prefetch};
use crate::kernel::{NONE, Resources};

const SLOTS: usize = 5;

/// In place of a row: the code may be in the next bucket.
const OVERFLOWED: u32 = NONE - 1;

/// Slots fill from the front. An empty slot has code 0 and row `NONE`, so finding it is a miss.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Bucket {
    codes: [u64; SLOTS],
    /// The extra entry is the answer for a code that isn't here: `NONE` or `OVERFLOWED`.
    rows: [u32; SLOTS + 1],
}

impl Bucket {
    #[inline(always)]
    fn slot(&self, simd: Simd, code: u64) -> usize {
        (simd.matches(&self.codes, code) | 1 << SLOTS).trailing_zeros() as usize
    }
}

/// A seeded hash from 64 bits to 32 whose multiplications are narrow enough to vectorise.
#[derive(Clone, Copy)]
pub(super) struct Mixer([u32; 3]);

impl Mixer {
    pub fn new(seed: u64) -> Self {
        Self([0, 1, 2].map(|i| FixedState::with_seed(seed).hash_one(i) as u32 | 0x8000_0001))
    }

    #[inline(always)]
    pub fn mix(self, code: u64) -> u32 {
        let [low, high, last] = self.0;
        let sum = ((code & 0xffff_ffff) * u64::from(low)).wrapping_add((code >> 32) * u64::from(high));
        ((sum ^ sum >> 32) as u32).wrapping_mul(last)
    }
}

#[derive(Clone, Copy)]
pub(super) struct BucketLayout {
    pub mixer: Mixer,
    buckets: u32,
    shift: u32,
}

impl BucketLayout {
    /// Three codes a bucket, or half that while the table fits the cache: fewer overflow.
    pub fn new(distinct: usize, resources: Resources, mixer: Mixer) -> Self {
        let roomy = (distinct * 2 / 3).min(CACHED_BYTES.min(resources.spare_bytes) / size_of::<Bucket>());
        let wanted = (distinct / 3 + 1).max(roomy);
        let shift = partition_shift::<Bucket>(wanted, resources);
        let buckets = if wanted <= 1 << shift { wanted } else { wanted.next_multiple_of(1 << shift) };
        Self { mixer, buckets: buckets as u32, shift }
    }

    /// About how many codes the table was sized for.
    pub fn capacity(&self) -> usize {
        self.cells() * 3
    }
}

impl Layout for BucketLayout {
    type Cell = Bucket;
    const EMPTY: Bucket = Bucket { codes: [0; SLOTS], rows: [NONE; SLOTS + 1] };

    fn cells(&self) -> usize {
        self.buckets as usize
    }

    fn shift(&self) -> u32 {
        self.shift
    }

    #[inline(always)]
    fn home(&self, code: u64) -> u32 {
        ((u64::from(self.mixer.mix(code)) * u64::from(self.buckets)) >> 32) as u32
    }

    /// A bucket overflows only into one that then takes the code, or overflows in turn; so some
    /// bucket of each partition never does, and every search ends.
    #[inline(always)]
    fn entry(simd: Simd, partition: &mut [Bucket], home: usize, code: u64) -> Option<&mut u32> {
        let mut at = home;
        loop {
            let bucket = &mut partition[at];
            let mut slot = bucket.slot(simd, code);
            if slot == SLOTS {
                slot = bucket.rows[..SLOTS].iter().filter(|row| **row != NONE).count();
            }
            if slot < SLOTS {
                if bucket.rows[slot] == NONE {
                    bucket.codes[slot] = code;
                }
                return Some(&mut partition[at].rows[slot]);
            }
            bucket.rows[SLOTS] = OVERFLOWED;
            at = if at + 1 == partition.len() { 0 } else { at + 1 };
            if at == home {
                return None;
            }
        }
    }

    fn values(bucket: &mut Bucket) -> &mut [u32] {
        &mut bucket.rows[..SLOTS]
    }
}

pub(super) struct Buckets {
    pub layout: BucketLayout,
    pub buckets: Vec<Bucket>,
}

impl Buckets {
    pub fn find(&self, simd: Simd, codes: &[u64]) -> Vec<u32> {
        match self.bytes() > CACHED_BYTES {
            true => simd.run(
                #[inline(always)]
                |simd| self.find_with::<true>(simd, codes),
            ),
            false => simd.run(
                #[inline(always)]
                |simd| self.find_with::<false>(simd, codes),
            ),
        }
    }

    /// Looks in every home bucket first, and follows the few overflows afterwards, so that the
    /// main loop never waits for a line that it hasn't asked for.
    #[inline(always)]
    fn find_with<const PREFETCH: bool>(&self, simd: Simd, codes: &[u64]) -> Vec<u32> {
        let (layout, buckets) = (self.layout, &self.buckets[..]);
        let within = (1 << layout.shift) - 1;
        let next =
            |at: u32| if at & within == within || at + 1 == layout.buckets { at & !within } else { at + 1 };
        let mut homes = vec![0; codes.len() + PREFETCH_ROWS];
        for (home, code) in homes.iter_mut().zip(codes) {
            *home = layout.home(*code);
        }
        if PREFETCH {
            homes[..PREFETCH_ROWS].iter().for_each(|home| prefetch(buckets, *home as usize));
        }
        let look = |at: u32, code: u64| {
            // SAFETY: `home` scales a 32-bit hash to below the bucket count, `next` stays below it
            // too, and `slot` is at most SLOTS because that bit is always set.
            unsafe {
                let bucket = buckets.get_unchecked(at as usize);
                *bucket.rows.get_unchecked(bucket.slot(simd, code))
            }
        };
        let mut rows = vec![NONE; codes.len()];
        let mut overflowed = Vec::new();
        let probes = codes.iter().zip(&homes).zip(&homes[PREFETCH_ROWS..]);
        for (i, (row, ((code, home), ahead))) in rows.iter_mut().zip(probes).enumerate() {
            if PREFETCH {
                prefetch(buckets, *ahead as usize);
            }
            *row = look(*home, *code);
            if *row == OVERFLOWED {
                prefetch(buckets, next(*home) as usize);
                overflowed.push(i);
            }
        }
        for i in overflowed {
            while rows[i] == OVERFLOWED {
                homes[i] = next(homes[i]);
                rows[i] = look(homes[i], codes[i]);
            }
        }
        rows
    }

    /// Calls `visit` with the code of every slot, and whether the slot is in use.
    #[inline(always)]
    pub fn for_each_slot(&self, mut visit: impl FnMut(u64, bool)) {
        for bucket in &self.buckets {
            (0..SLOTS).for_each(|slot| visit(bucket.codes[slot], bucket.rows[slot] != NONE));
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.buckets[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills a one-partition table, and returns it with the number of buckets that overflowed.
    fn filled(simd: Simd, codes: &[u64], seed: u64) -> (Buckets, usize) {
        let layout = BucketLayout::new(
            codes.len(),
            Resources { workers: 1, spare_bytes: usize::MAX, batch_size: 8192 },
            Mixer::new(seed),
        );
        let mut buckets = vec![BucketLayout::EMPTY; layout.cells()];
        assert!(buckets.len() <= 1 << layout.shift);
        for (row, code) in codes.iter().enumerate() {
            *BucketLayout::entry(simd, &mut buckets, layout.home(*code) as usize, *code).unwrap() =
                row as u32;
        }
        let overflowed = buckets.iter().filter(|bucket| bucket.rows[SLOTS] == OVERFLOWED).count();
        (Buckets { layout, buckets }, overflowed)
    }

    #[test]
    fn portable_and_vector_paths_agree() {
        let codes: Vec<u64> = (0..6000u64).map(|i| i.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
        let (present, absent) = codes.split_at(5000);
        let expected: Vec<u32> = (0..5000).chain(absent.iter().map(|_| NONE)).collect();
        for building in [Simd::PORTABLE, Simd::detect()] {
            let (table, overflowed) = filled(building, present, 1);
            assert!(overflowed > 0);
            for probing in [Simd::PORTABLE, Simd::detect()] {
                assert_eq!(table.find(probing, &codes), expected);
            }
        }
    }

    #[test]
    fn patterned_keys_spread_like_random_ones() {
        for stride in [1, 1 << 16, 1 << 32, (1 << 32) + 1, 1 << 48, 1_000_000_007, 2_971_215_073] {
            for seed in 0..8 {
                let codes: Vec<u64> = (0..6000).map(|i| i * stride).collect();
                let (table, overflowed) = filled(Simd::detect(), &codes, seed);
                assert!(overflowed * 20 < table.buckets.len(), "stride {stride}: {overflowed}");
            }
        }
    }
}
