//! Runs that are sorted by one value of the build side, and searched by the limits on it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use arrow::array::ArrayRef;
use arrow::buffer::ScalarBuffer;
use datafusion::common::Result;

use super::axes::{Axes, Limit};
use super::reach::Reach;
use super::scale::Scale;
use crate::kernel::Resources;
use crate::kernel::bits::Marks;
use crate::kernel::cpu::{PREFETCH_ROWS, prefetch};
use crate::kernel::expansion::Candidate;
use crate::kernel::gather::gather_values;
use crate::kernel::parallel::parallel;
use crate::kernel::table::{Chunks, Hits, Table};

pub(crate) struct SortedRuns {
    scale: Scale,
    limits: Vec<Limit>,
    /// Of each row of the table, ascending within a run.
    positions: Vec<i64>,
    second: Option<(Scale, Limit, Reach)>,
    /// For each row, the end of the longest matched stretch that starts there. Empty unless the
    /// search alone tells which build rows match.
    covered: Vec<AtomicU32>,
}

impl SortedRuns {
    /// Sorts the runs of a table that has runs, and isn't filled yet.
    pub async fn build(
        Axes { first, second }: Axes,
        columns: &[Chunks],
        table: &mut Table,
        covers: bool,
        resources: Resources,
    ) -> Result<Self> {
        let (scale, positions) = first.fit(columns)?;
        let (positions, order) = sort_runs(positions, table, resources).await?;
        let second = second.map(|axis| {
            let ((scale, values), limit) = (axis.fit(columns)?, axis.limits[0]);
            let values = gather_values(&values, &order).into_iter().map(|value| upward(&limit, value));
            Ok::<_, datafusion::common::DataFusionError>((
                scale,
                limit,
                Reach::new(values.collect(), table.runs()),
            ))
        });
        let second = second.transpose()?;
        table.order = Some(order.into());
        let covered = positions.iter().filter(|_| covers).map(|_| AtomicU32::new(0)).collect();
        Ok(Self { scale, limits: first.limits, positions, second, covered })
    }

    pub fn bytes(&self) -> usize {
        let second = self.second.as_ref().map_or(0, |(scale, _, reach)| scale.bytes() + reach.bytes());
        size_of_val(&self.positions[..]) + size_of_val(&self.covered[..]) + self.scale.bytes() + second
    }

    /// The stretches of each hit's run that are within the limits, or just one if that is enough.
    /// Once there are `budget` of them it stops, and tells how many probe rows it has dealt with.
    pub fn find(
        &self,
        columns: &[ArrayRef],
        mut hits: Hits,
        table: &Table,
        one_is_enough: bool,
        budget: usize,
    ) -> Result<(Vec<Candidate>, Option<usize>)> {
        let limits = self.limits.iter().chain(self.second.as_ref().map(|(_, limit, _)| limit));
        limits.for_each(|limit| limit.drop_nulls(columns, &mut hits));
        let mut candidates: Vec<Candidate> = table.candidates(&hits).collect();
        for (number, limit) in self.limits.iter().enumerate() {
            let values = limit.of_hits(&self.scale, columns, &hits)?;
            // The rows before the boundary are within an upper limit, or outside a lower one.
            match limit.is_upper() == limit.is_strict() {
                true => self.narrow(&mut candidates, &values, limit, number > 0, |row, value| row < value),
                false => self.narrow(&mut candidates, &values, limit, number > 0, |row, value| row <= value),
            }
        }
        let Some((scale, limit, reach)) = &self.second else {
            candidates.retain(|candidate| !candidate.run.is_empty());
            return Ok((candidates, None));
        };
        let mut found = Vec::with_capacity(candidates.len());
        for (hit, value) in limit.of_hits(scale, columns, &hits)?.into_iter().enumerate() {
            let Candidate { row, run } = &candidates[hit];
            if found.len() >= budget {
                return Ok((found, Some(*row as usize)));
            }
            candidates
                .get(hit + PREFETCH_ROWS)
                .inspect(|ahead| reach.prefetch(ahead.run.end.saturating_sub(1)));
            let Some(threshold) = upward(limit, value).checked_add(limit.is_strict().into()) else {
                continue;
            };
            reach.find(run.clone(), threshold, |run| {
                found.push(Candidate { row: *row, run });
                !one_is_enough
            });
        }
        Ok((found, None))
    }

    /// Cuts each candidate at the first row that isn't `before` its value. Several are searched in
    /// step, without branches, so that their cache misses overlap.
    fn narrow(
        &self,
        candidates: &mut [Candidate],
        values: &[i64],
        limit: &Limit,
        likely_near: bool,
        before: impl Fn(i64, i64) -> bool,
    ) {
        const LANES: usize = 16;
        const NEAR: u32 = 4;
        let last = self.positions.len() - 1;
        let is_before = |row: u32, value: i64| before(self.positions[last.min(row as usize)], value);
        // Each lane takes as many steps as the longest, so short and long searches are kept apart.
        let mut by_length: [Vec<(u32, u32)>; 3] = Default::default();
        for ((Candidate { run, .. }, value), number) in candidates.iter().zip(values).zip(0..) {
            let mut len = run.len() as u32;
            prefetch(&self.positions, last.min(run.start as usize));
            // The upper end of a narrow band is close to the lower one, which was found first.
            if likely_near && len > NEAR && !is_before(run.start + NEAR, *value) {
                len = NEAR;
            }
            by_length[usize::from(len > NEAR) + usize::from(len > 256)].push((number, len));
        }
        for searches in by_length.iter().flat_map(|searches| searches.chunks(LANES)) {
            let (mut starts, mut lens, mut wanted) = ([0u32; LANES], [0u32; LANES], [0i64; LANES]);
            for (lane, (number, len)) in searches.iter().enumerate() {
                let number = *number as usize;
                (starts[lane], lens[lane], wanted[lane]) =
                    (candidates[number].run.start, *len, values[number]);
            }
            let longest = lens.into_iter().max().unwrap_or(0);
            for _ in 0..longest.next_power_of_two().ilog2() {
                for lane in 0..LANES {
                    let half = lens[lane] / 2;
                    let (start, middle) = (starts[lane], starts[lane] + half);
                    starts[lane] =
                        std::hint::select_unpredictable(is_before(middle, wanted[lane]), middle, start);
                    lens[lane] -= half;
                }
            }
            for (lane, (number, _)) in searches.iter().enumerate() {
                let run = &mut candidates[*number as usize].run;
                let boundary =
                    starts[lane] + u32::from((lens[lane] > 0) & is_before(starts[lane], wanted[lane]));
                if limit.is_upper() { run.end = boundary } else { run.start = boundary }
            }
        }
    }

    /// Notes that these build rows have matched, in constant time for each stretch.
    pub fn cover(&self, candidates: &[Candidate]) {
        for Candidate { run, .. } in candidates {
            if let Some(end) = self.covered.get(run.start as usize).filter(|end| end.load(Relaxed) < run.end)
            {
                end.fetch_max(run.end, Relaxed);
            }
        }
    }

    /// Marks the build rows that were covered.
    pub fn mark(&self, marks: &Marks) {
        let mut end = 0;
        for (covered, row) in self.covered.iter().zip(0..) {
            end = covered.load(Relaxed).max(end);
            if row < end {
                marks.set(row);
            }
        }
    }
}

/// The position on a scale on which greater values pass the limit.
fn upward(limit: &Limit, position: i64) -> i64 {
    if limit.is_upper() { !position } else { position }
}

/// Some consecutive rows of the table: the position and the input row of each.
struct Piece {
    rows: Vec<(i64, u32)>,
    /// Where each run, or part of a run, ends in `rows`.
    ends: Vec<usize>,
}

/// The position and the input row of each row of the table, once its runs are sorted.
async fn sort_runs(positions: Vec<i64>, table: &Table, resources: Resources) -> Result<(Vec<i64>, Vec<u32>)> {
    let morsel_rows = resources.morsel_rows(table.rows());
    let mut stretches: Vec<(Range<usize>, Vec<usize>)> = Vec::new();
    for run in table.runs().map(|run| run.start as usize..run.end as usize) {
        match stretches.last_mut() {
            Some((rows, ends)) if run.end - rows.start <= morsel_rows => {
                rows.end = run.end;
                ends.push(rows.len());
            }
            _ => stretches.push((run.clone(), vec![run.len()])),
        }
    }
    let order = table.order.clone().unwrap_or_else(|| ScalarBuffer::from_iter(0..table.rows() as u32));
    let positions = Arc::new(positions);
    let gather = move |(rows, ends): (Range<usize>, Vec<usize>)| {
        let order = &order[rows];
        Piece {
            rows: gather_values(&positions, order).into_iter().zip(order.iter().copied()).collect(),
            ends,
        }
    };
    let mut pieces = parallel(resources.workers, stretches, gather).await?;
    // A long run is halved at its median until each task has a part of its own to sort.
    let is_long = move |piece: &Piece| piece.rows.len() > 4 * morsel_rows;
    while pieces.iter().any(is_long) {
        let halve = move |mut piece: Piece| {
            if !is_long(&piece) {
                return vec![piece];
            }
            let middle = piece.rows.len() / 2;
            piece.rows.select_nth_unstable_by_key(middle, |(position, _)| *position);
            let upper = piece.rows.split_off(middle);
            [piece.rows, upper].map(|rows| Piece { ends: vec![rows.len()], rows }).into()
        };
        pieces = parallel(resources.workers, pieces, halve).await?.into_iter().flatten().collect();
    }
    let sort = |Piece { mut rows, ends }| {
        let mut start = 0;
        for end in ends {
            rows[std::mem::replace(&mut start, end)..end].sort_unstable_by_key(|(position, _)| *position);
        }
        rows
    };
    let mut sorted = (Vec::with_capacity(table.rows()), Vec::with_capacity(table.rows()));
    parallel(resources.workers, pieces, sort).await?.into_iter().for_each(|rows| sorted.extend(rows));
    Ok(sorted)
}
