//! Direct indexing, for integers that fill much of their range.

use super::{Layout, partition_shift};
use crate::kernel::NONE;
use crate::kernel::cpu::Simd;
use crate::kernel::gather::gather_values;

#[derive(Clone, Copy)]
pub(super) struct DenseLayout {
    least: u64,
    /// One more than the codes need: the last cell stays empty, for codes out of range.
    cells: usize,
}

impl DenseLayout {
    /// `None` if a hash table would be much smaller.
    pub fn try_new((least, span): (u64, u64), distinct: usize, spare_bytes: usize) -> Option<Self> {
        let distinct = distinct as u64;
        let affordable = (distinct * 5)
            .max((distinct * 64).min(spare_bytes.min(1 << 20) as u64 / 4))
            .min(u64::from(NONE) - 2);
        (span < affordable).then(|| Self { least, cells: span as usize + 2 })
    }
}

impl Layout for DenseLayout {
    type Cell = u32;
    const EMPTY: u32 = NONE;

    fn cells(&self) -> usize {
        self.cells
    }

    fn shift(&self) -> u32 {
        partition_shift::<u32>(self.cells)
    }

    #[inline(always)]
    fn home(&self, code: u64) -> u32 {
        code.wrapping_sub(self.least).min(self.cells as u64 - 1) as u32
    }

    #[inline(always)]
    fn entry(_: Simd, partition: &mut [u32], home: usize, _: u64) -> Option<&mut u32> {
        partition.get_mut(home)
    }

    fn values(cell: &mut u32) -> &mut [u32] {
        std::slice::from_mut(cell)
    }
}

pub(super) struct Dense {
    pub(super) layout: DenseLayout,
    pub(super) rows: Vec<u32>,
}

impl Dense {
    pub(super) fn find(&self, codes: &[u64]) -> Vec<u32> {
        let layout = self.layout;
        let homes: Vec<u32> = Simd::detect().run(
            #[inline(always)]
            |_| codes.iter().map(|code| layout.home(*code)).collect(),
        );
        gather_values(&self.rows, &homes)
    }
}
