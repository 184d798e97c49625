//! Finding the rows of a stretch whose value is at least some threshold, such as the intervals that
//! haven't ended by some time. A few very long intervals don't make it slow.

use std::ops::Range;

/// Values in a block of one level.
const BLOCK: usize = 16;

pub(super) struct Reach {
    /// Each row's value, and the greatest value of the rows before it in its run. The second
    /// ends most searches at once.
    rows: Vec<[i64; 2]>,
    /// The greatest value of each block of rows, of each block of those blocks, and so on.
    levels: Vec<Vec<i64>>,
}

impl Reach {
    pub fn new(values: Vec<i64>, runs: impl Iterator<Item = Range<u32>>) -> Self {
        let mut rows = Vec::with_capacity(values.len());
        for run in runs {
            let mut before = i64::MIN;
            for value in &values[run.start as usize..run.end as usize] {
                rows.push([*value, before]);
                before = before.max(*value);
            }
        }
        let summarise = |values: &Vec<i64>| {
            (values.len() > BLOCK)
                .then(|| values.chunks(BLOCK).filter_map(|block| block.iter().copied().max()).collect())
        };
        Self { rows, levels: std::iter::successors(summarise(&values), summarise).collect() }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.rows[..]) + self.levels.iter().map(|level| size_of_val(&level[..])).sum::<usize>()
    }

    pub fn prefetch(&self, row: u32) {
        crate::kernel::cpu::prefetch(&self.rows, row as usize);
    }

    /// Gives `found` each longest stretch of `rows` whose values are at least `threshold`, last
    /// first, for as long as it returns true. The rows must be of one run.
    #[inline]
    pub fn find(&self, rows: Range<u32>, threshold: i64, mut found: impl FnMut(Range<u32>) -> bool) {
        let (floor, mut end) = (rows.start as usize, rows.end as usize);
        while end > floor {
            let mut start = end;
            while start > floor && self.rows[start - 1][0] >= threshold {
                start -= 1;
                if self.rows[start][1] < threshold {
                    found(start as u32..end as u32);
                    return;
                }
            }
            if start < end && !found(start as u32..end as u32)
                || start == floor
                || self.rows[start - 1][1] < threshold
            {
                return;
            }
            end = self.last_before(start, threshold).map_or(0, |row| row + 1);
        }
    }

    fn last_before(&self, mut end: usize, threshold: i64) -> Option<usize> {
        let last_of = |level: usize, entries: Range<usize>| {
            entries.rev().find(|at| match level.checked_sub(1) {
                None => self.rows.get(*at).is_some_and(|row| row[0] >= threshold),
                Some(level) => self.levels[level].get(*at).is_some_and(|value| *value >= threshold),
            })
        };
        for level in 0..=self.levels.len() {
            let block = end.checked_sub(1)? / BLOCK;
            if let Some(at) = last_of(level, block * BLOCK..end) {
                return (0..level)
                    .rev()
                    .try_fold(at, |at, level| last_of(level, at * BLOCK..(at + 1) * BLOCK));
            }
            end = block;
        }
        None
    }
}
