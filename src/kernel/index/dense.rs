//! Direct indexing, for integers that fill much of their range.

use super::{Layout, partition_shift};
use crate::kernel::cpu::Simd;
use crate::kernel::gather::gather_values;
use crate::kernel::{NONE, Resources};

#[derive(Clone, Copy)]
pub(super) struct DenseLayout {
    least: u64,
    /// One more than the codes need: the last cell stays empty, for codes out of range.
    cells: usize,
    shift: u32,
}

impl DenseLayout {
    /// `None` if a hash table would be much smaller.
    pub fn try_new((least, span): (u64, u64), distinct: usize, resources: Resources) -> Option<Self> {
        let distinct = distinct as u64;
        let affordable = (distinct * 5)
            .max((distinct * 64).min(resources.spare_bytes.min(1 << 20) as u64 / 4))
            .min(u64::from(NONE) - 2);
        let cells = (span < affordable).then(|| span as usize + 2)?;
        Some(Self { least, cells, shift: partition_shift::<u32>(cells, resources) })
    }

    /// How far each code is above the least, or `NONE` if it is out of range.
    pub fn offsets(self, codes: &[u64]) -> Vec<u32> {
        Simd::detect().run(
            #[inline(always)]
            |_| {
                let mut offsets = vec![0; codes.len()];
                for (offset, code) in offsets.iter_mut().zip(codes) {
                    let above = code.wrapping_sub(self.least);
                    *offset = if above < self.cells as u64 - 1 { above as u32 } else { NONE };
                }
                offsets
            },
        )
    }
}

impl Layout for DenseLayout {
    type Cell = u32;
    const EMPTY: u32 = NONE;

    fn cells(&self) -> usize {
        self.cells
    }

    fn shift(&self) -> u32 {
        self.shift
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
        // An offset out of range gathers the last cell, which is empty.
        gather_values(&self.rows, &self.layout.offsets(codes))
    }
}
