//! Building an index on all cores, without locks or atomics on the table.
//!
//! Three parallel passes: survey the codes to choose and size a layout; scatter each morsel's codes
//! by partition; fill each partition, which fits the cache, from its share of every morsel.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::common::Result;

use super::buckets::{BucketLayout, Buckets, Mixer};
use super::dense::{Dense, DenseLayout};
use super::screen::Bits;
use super::{Cells, Index, Layout};
use crate::kernel::arena::{Arena, Region};
use crate::kernel::cpu::Simd;
use crate::kernel::parallel::parallel;
use crate::kernel::{Duplicates, NONE, Resources};

/// The codes of one batch.
#[derive(Clone)]
pub(crate) struct Coded {
    pub first_row: u32,
    pub codes: ScalarBuffer<u64>,
    pub valid: Option<NullBuffer>,
}

/// A row with the same code as another, which the index leads to.
#[derive(Clone, Copy)]
pub(crate) struct Alias {
    pub row: u32,
    pub first: u32,
}

/// How the rows must be stored for the index to find them.
#[derive(Default)]
pub(crate) struct Rows {
    /// The input row at each position, unless rows stay in input order.
    pub order: Option<ScalarBuffer<u32>>,
    /// For each position, where its run ends, if some run has several rows. NULL keys come last.
    pub ends: Option<Vec<u32>>,
    pub aliases: Vec<Alias>,
}

/// Indexes the codes. `None` if the seed was unlucky, or the estimate of distinct codes too low:
/// try again with another seed and more `slack`.
pub(crate) async fn build(
    morsels: Vec<Vec<Coded>>,
    duplicates: Duplicates,
    (seed, slack): (u64, usize),
    resources: Resources,
) -> Result<Option<(Index, Rows)>> {
    let Resources { workers, spare_bytes, .. } = resources;
    let mixer = Mixer::new(seed);
    let surveys = parallel(workers, morsels.clone(), move |morsel| Survey::of(&morsel, mixer)).await?;
    let survey = surveys.into_iter().fold(Survey::EMPTY, Survey::merge);
    let (range, distinct) = (survey.range(), survey.distinct());
    let index =
        |cells, bits| Index::new(cells, (survey.rows > 0).then_some([survey.least, survey.greatest]), bits);
    if let Some(layout) = DenseLayout::try_new(range, distinct, resources) {
        let total: usize = morsels.iter().flatten().map(|batch| batch.codes.len()).sum();
        let Some((cells, rows)) = fill(layout, morsels, duplicates, workers).await? else { return Ok(None) };
        let bits = Bits::Exact { least: range.0, outside: range.1 + 1 };
        let gapless = duplicates == Duplicates::Runs
            && rows.ends.is_none()
            && survey.rows == total
            && total as u64 == range.1 + 1;
        if gapless && is_cheap_to_apply(&cells[..total]) {
            let order = Some(ScalarBuffer::from(cells).slice(0, total));
            return Ok(Some((index(Cells::Gapless(layout), bits), Rows { order, ..rows })));
        }
        return Ok(Some((index(Cells::Dense(Dense { layout, rows: cells }), bits), rows)));
    }
    let layout = BucketLayout::new(distinct * slack, resources, mixer);
    let bits = Bits::choose(&layout, range, spare_bytes);
    let filled = fill(layout, morsels, duplicates, workers).await?;
    Ok(filled.map(|(buckets, rows)| (index(Cells::Hashed(Buckets { layout, buckets }), bits), rows)))
}

/// Putting rows in this order takes next to no time if they are few, or mostly in order already.
fn is_cheap_to_apply(order: &[u32]) -> bool {
    order.windows(2).filter(|pair| pair[0] + 1 != pair[1]).count() < 4096 + order.len() / 64
}

/// The range of the codes, and a HyperLogLog sketch of how many differ.
struct Survey {
    rows: usize,
    least: i64,
    greatest: i64,
    /// The least hash seen for each value of its top bits, less those bits.
    registers: [u32; Survey::REGISTERS],
}

impl Survey {
    const REGISTERS: usize = 512;
    const EMPTY: Survey =
        Survey { rows: 0, least: i64::MAX, greatest: i64::MIN, registers: [u32::MAX; Survey::REGISTERS] };

    fn of(morsel: &[Coded], mixer: Mixer) -> Self {
        let mut survey = Survey::EMPTY;
        for batch in morsel {
            match &batch.valid {
                None => survey.add(&batch.codes, mixer),
                Some(valid) => {
                    survey.add(&valid.valid_indices().map(|i| batch.codes[i]).collect::<Vec<_>>(), mixer)
                }
            }
        }
        survey
    }

    fn add(&mut self, codes: &[u64], mixer: Mixer) {
        const BITS: u32 = Survey::REGISTERS.ilog2();
        Simd::detect().run(
            #[inline(always)]
            |_| {
                self.rows += codes.len();
                let (mut least, mut greatest) = (self.least, self.greatest);
                let mut hashes = vec![0; codes.len()];
                for (hash, code) in hashes.iter_mut().zip(codes) {
                    (least, greatest) = (least.min(*code as i64), greatest.max(*code as i64));
                    *hash = mixer.mix(*code);
                }
                (self.least, self.greatest) = (least, greatest);
                for hash in hashes {
                    let register = &mut self.registers[(hash >> (32 - BITS)) as usize];
                    *register = (*register).min(hash << BITS);
                }
            },
        )
    }

    fn merge(mut self, other: Survey) -> Self {
        self.rows += other.rows;
        self.least = self.least.min(other.least);
        self.greatest = self.greatest.max(other.greatest);
        self.registers.iter_mut().zip(other.registers).for_each(|(ours, theirs)| *ours = theirs.min(*ours));
        self
    }

    fn range(&self) -> (u64, u64) {
        (self.least as u64, if self.rows == 0 { 0 } else { self.greatest.abs_diff(self.least) })
    }

    /// Errs high: the estimator is biased upwards for small counts, and gets a margin besides.
    fn distinct(&self) -> usize {
        let registers = Survey::REGISTERS as f64;
        let weights: f64 =
            self.registers.iter().map(|least| 1.0 / (2u64 << least.leading_zeros()) as f64).sum();
        ((0.78 * registers * registers / weights) as usize).min(self.rows).max(1)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
struct Entry {
    code: u64,
    row: u32,
}

/// The entries of one morsel, grouped by partition. A last group holds the rows with NULL keys.
struct Scattered {
    entries: Vec<Entry>,
    bounds: Vec<u32>,
}

impl Scattered {
    fn new<L: Layout>(layout: L, morsel: &[Coded], partitions: usize) -> Self {
        let shift = layout.shift();
        let mut groups: Vec<u32> = Vec::with_capacity(morsel.iter().map(|batch| batch.codes.len()).sum());
        for batch in morsel {
            let first = groups.len();
            groups.resize(first + batch.codes.len(), 0);
            Simd::detect().run(
                #[inline(always)]
                |_| {
                    for (group, code) in groups[first..].iter_mut().zip(batch.codes.iter()) {
                        *group = layout.home(*code) >> shift;
                    }
                },
            );
            if let Some(valid) = &batch.valid {
                (!valid.inner()).set_indices().for_each(|i| groups[first + i] = partitions as u32);
            }
        }
        // Shifted by one: `bounds[g + 1]` moves from the start of group `g` to its end.
        let mut bounds = vec![0u32; partitions + 3];
        groups.iter().for_each(|group| bounds[*group as usize + 2] += 1);
        (2..bounds.len()).for_each(|i| bounds[i] += bounds[i - 1]);
        let mut entries = vec![Entry::default(); groups.len()];
        let mut groups = &groups[..];
        for batch in morsel {
            for ((code, row), group) in batch.codes.iter().zip(batch.first_row..).zip(groups) {
                let cursor = &mut bounds[*group as usize + 1];
                entries[*cursor as usize] = Entry { code: *code, row };
                *cursor += 1;
            }
            groups = &groups[batch.codes.len()..];
        }
        Self { entries, bounds }
    }

    fn group(&self, group: usize) -> &[Entry] {
        &self.entries[self.bounds[group] as usize..self.bounds[group + 1] as usize]
    }
}

/// What the tasks that fill partitions share.
struct Filler<L> {
    layout: L,
    scattered: Vec<Scattered>,
    saw_duplicate: AtomicBool,
}

type Filled<L> = (Vec<<L as Layout>::Cell>, Rows);

async fn fill<L: Layout>(
    layout: L,
    morsels: Vec<Vec<Coded>>,
    duplicates: Duplicates,
    workers: usize,
) -> Result<Option<Filled<L>>> {
    let (cells, size) = (layout.cells(), 1usize << layout.shift());
    let partitions = cells.div_ceil(size);
    let scattered =
        parallel(workers, morsels, move |morsel| Scattered::new(layout, &morsel, partitions)).await?;
    let filler = Arc::new(Filler { layout, scattered, saw_duplicate: AtomicBool::new(false) });
    let sizes = move || (0..partitions).map(move |partition| size.min(cells - partition * size));

    // Most build keys are unique, so bet on that, and stop at the first sign that they aren't.
    let (table, regions) = Arena::with_regions(sizes());
    let shared = Arc::clone(&filler);
    let work = move |(partition, region)| shared.fill_unique(partition, region, duplicates);
    let fitted = parallel(workers, regions.into_iter().enumerate().collect(), work).await?;
    if !filler.saw_duplicate.load(Relaxed) {
        let aliases: Option<Vec<_>> = fitted.into_iter().collect();
        return Ok(
            aliases.map(|aliases| (table.freeze(), Rows { aliases: aliases.concat(), ..Rows::default() }))
        );
    }
    drop(table);

    let rows: Vec<usize> =
        (0..=partitions).map(|group| filler.groups(group).map(<[Entry]>::len).sum()).collect();
    let (table, cell_regions) = Arena::with_regions(sizes().chain([0]));
    let (order, order_regions) = Arena::with_regions(rows.iter().copied());
    let (ends, end_regions) = Arena::with_regions(rows.iter().copied());
    let mut position = 0;
    let regions = cell_regions.into_iter().zip(order_regions).zip(end_regions).enumerate();
    let tasks = regions.map(|(partition, ((cells, order), ends))| {
        position += rows[partition];
        RunTask { partition, first: (position - rows[partition]) as u32, cells, order, ends }
    });
    let fitted = parallel(workers, tasks.collect(), move |task| filler.fill_runs(task)).await?;
    Ok(fitted.iter().all(Option::is_some).then(|| {
        (
            table.freeze(),
            Rows { order: Some(order.freeze().into()), ends: Some(ends.freeze()), aliases: Vec::new() },
        )
    }))
}

struct RunTask<Cell> {
    partition: usize,
    /// The position of the partition's first row.
    first: u32,
    cells: Region<Cell>,
    order: Region<u32>,
    ends: Region<u32>,
}

impl<L: Layout> Filler<L> {
    fn groups(&self, partition: usize) -> impl Iterator<Item = &[Entry]> {
        self.scattered.iter().map(move |morsel| morsel.group(partition))
    }

    /// Calls `visit` with each entry of a partition and its value in the table. `None` if one
    /// doesn't fit, or `visit` gives up.
    #[inline(always)]
    fn insert(
        &self,
        partition: usize,
        cells: &mut [L::Cell],
        mut visit: impl FnMut(Entry, &mut u32) -> Option<()>,
    ) -> Option<()> {
        let (layout, within) = (self.layout, (1 << self.layout.shift()) - 1);
        Simd::detect().run(
            #[inline(always)]
            |simd| {
                let mut homes = Vec::new();
                for entries in self.groups(partition) {
                    homes.resize(entries.len(), 0);
                    for (home, entry) in homes.iter_mut().zip(entries) {
                        *home = layout.home(entry.code) & within;
                    }
                    for (home, entry) in homes.iter().zip(entries) {
                        visit(*entry, L::entry(simd, cells, *home as usize, entry.code)?)?;
                    }
                }
                Some(())
            },
        )
    }

    fn fill_unique(
        &self,
        partition: usize,
        mut region: Region<L::Cell>,
        duplicates: Duplicates,
    ) -> Option<Vec<Alias>> {
        if self.saw_duplicate.load(Relaxed) {
            return None;
        }
        let mut aliases = Vec::new();
        self.insert(partition, region.fill(L::EMPTY), |entry, first| {
            if *first == NONE {
                *first = entry.row;
            } else if duplicates == Duplicates::Aliases {
                aliases.push(Alias { row: entry.row, first: *first });
            } else {
                self.saw_duplicate.store(true, Relaxed);
                return None;
            }
            Some(())
        })?;
        Some(aliases)
    }

    /// A counting sort of the partition's rows by code.
    fn fill_runs(&self, mut task: RunTask<L::Cell>) -> Option<()> {
        let (cells, order, ends) = (task.cells.fill(L::EMPTY), task.order.fill(0), task.ends.fill(0));
        let entries = || self.groups(task.partition).flatten();
        if cells.is_empty() {
            for (position, entry) in entries().enumerate() {
                (order[position], ends[position]) = (entry.row, task.first + position as u32 + 1);
            }
            return Some(());
        }
        let mut cursors: Vec<u32> = Vec::new();
        let mut run_of_entry = Vec::with_capacity(order.len());
        self.insert(task.partition, cells, |_, run| {
            if *run == NONE {
                *run = cursors.len() as u32;
                cursors.push(0);
            }
            cursors[*run as usize] += 1;
            run_of_entry.push(*run);
            Some(())
        })?;
        let mut start = 0;
        for cursor in &mut cursors {
            let end = start + *cursor;
            ends[start as usize..end as usize].fill(task.first + end);
            *cursor = std::mem::replace(&mut start, end);
        }
        for run in cells.iter_mut().flat_map(L::values).filter(|run| **run != NONE) {
            *run = task.first + cursors[*run as usize];
        }
        for (entry, run) in entries().zip(run_of_entry) {
            let cursor = &mut cursors[run as usize];
            order[*cursor as usize] = entry.row;
            *cursor += 1;
        }
        Some(())
    }
}
