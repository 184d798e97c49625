//! The build side: its rows, and the index that finds them.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::DataType;
use datafusion::common::{Result, internal_err};

use super::bits::{found, positions};
use super::column::{Arrangement, Column, assemble_flat};
use super::expansion::Candidate;
use super::gather::{Pick, gather_values};
use super::index::{self, Alias, Coded, Index, Rows};
use super::keys::{KeyEncoder, Keys};
use super::parallel::{morsels, parallel};
use super::{NONE, Resources};

/// Seeds to try. One fails if two keys share a 64-bit hash, or an estimate is off by half.
const ATTEMPTS: u32 = 8;

/// What a table does with the further rows of a key.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Duplicates {
    /// Puts them after the first, for probes to pair with.
    Runs,
    /// Leaves all rows in input order, and notes which is the first. Enough where a probe only asks
    /// whether its key is there.
    Aliases,
}

/// Rows by key. The rows of one key are consecutive: a run.
pub(crate) struct Table {
    encoder: KeyEncoder,
    seed: u64,
    rows: usize,
    index: Index,
    /// The key of each row, if codes are hashes.
    keys: Option<Keys>,
    /// Where each row's run ends, unless all runs have one row.
    ends: Option<Vec<u32>>,
    aliases: Vec<Alias>,
    /// Until the table is filled: the input row at each position, unless rows stay in input order.
    /// The rows of a run may be put in any order.
    pub(super) order: Option<ScalarBuffer<u32>>,
    columns: Vec<Column>,
}

/// The type of a column, and its chunk from each input batch.
pub(super) type Chunks = (DataType, Vec<ArrayRef>);

/// The probe rows that found their key, in order.
#[derive(Clone)]
pub(crate) struct Hits {
    /// `None` if all did.
    rows: Option<Vec<u32>>,
    /// The first row of each one's run.
    pub starts: Vec<u32>,
}

impl Hits {
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    #[inline]
    pub fn row(&self, hit: usize) -> u32 {
        self.rows.as_ref().map_or(hit as u32, |rows| rows[hit])
    }

    pub(super) fn pick(&self) -> Pick<'_> {
        self.rows.as_deref().map_or(Pick::Range(0..self.len() as u32), Pick::Rows)
    }

    /// Keeps the hits whose bit is set.
    pub(super) fn retain(&mut self, keep: &BooleanBuffer) {
        if keep.count_set_bits() < self.len() {
            let kept = positions(keep);
            self.starts = gather_values(&self.starts, &kept);
            self.rows = Some(self.rows.as_ref().map(|rows| gather_values(rows, &kept)).unwrap_or(kept));
        }
    }

    /// Keeps the hits whose probe row is valid.
    pub(super) fn retain_valid(&mut self, valid: Option<&NullBuffer>) {
        if let Some(valid) = valid.filter(|valid| valid.null_count() > 0) {
            self.retain(&BooleanBuffer::collect_bool(self.len(), |hit| {
                valid.is_valid(self.row(hit) as usize)
            }));
        }
    }

    /// Which of `rows` probe rows are hits.
    pub(super) fn mask(&self, rows: usize) -> BooleanBuffer {
        found(&self.clone().into_dense(rows))
    }

    fn drop_misses(&mut self) {
        if self.starts.iter().fold(false, |missed, start| missed | (*start == NONE)) {
            self.retain(&found(&self.starts));
        }
    }

    pub fn into_rows(self) -> Vec<u32> {
        self.rows.unwrap_or_else(|| (0..self.starts.len() as u32).collect())
    }

    /// The start for each of `rows` probe rows, or `NONE`.
    pub(super) fn into_dense(self, rows: usize) -> Vec<u32> {
        let Some(hit_rows) = self.rows else { return self.starts };
        let mut dense = vec![NONE; rows];
        hit_rows.iter().zip(self.starts).for_each(|(row, start)| dense[*row as usize] = start);
        dense
    }
}

impl Table {
    /// Indexes the keys of some batches, of at most [`MAX_ROWS`](super::MAX_ROWS) rows in all.
    pub async fn build(
        encoder: KeyEncoder,
        keys: Vec<Keys>,
        duplicates: Duplicates,
        resources: Resources,
    ) -> Result<Self> {
        let rows = keys.iter().map(Keys::len).sum();
        let hashed = keys.first().is_some_and(|keys| !keys.is_exact());
        for attempt in 0..ATTEMPTS {
            let seed = foldhash::quality::RandomState::default().hash_one(attempt);
            let codes = code(&keys, seed, resources).await?;
            let Some((index, Rows { order, ends, aliases })) =
                index::build(codes, duplicates, (seed, 1 << attempt), resources).await?
            else {
                continue;
            };
            let how = Arrangement { order, resources };
            let stored = match hashed {
                true => Some(assemble_keys(&keys, &how).await?),
                false => None,
            };
            if let Some(stored) = &stored
                && !all_equal(stored, ends.as_deref().map_or_else(|| aliases.clone(), neighbours), resources)
                    .await?
            {
                continue;
            }
            let (order, columns) = (how.order, Vec::new());
            return Ok(Self { encoder, seed, rows, index, keys: stored, ends, aliases, order, columns });
        }
        internal_err!("no hash seed separates the join keys")
    }

    /// Stores the columns to keep.
    pub(super) async fn fill(&mut self, columns: Vec<Chunks>, resources: Resources) -> Result<()> {
        let how = Arrangement { order: self.order.take(), resources };
        for (data_type, chunks) in columns {
            self.columns.push(Column::assemble(&data_type, chunks, &how).await?);
        }
        Ok(())
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn code_range(&self) -> Option<[i64; 2]> {
        self.index.range
    }

    pub(super) fn aliases(&self) -> &[Alias] {
        &self.aliases
    }

    pub(super) fn has_runs(&self) -> bool {
        self.ends.is_some()
    }

    /// The rows of the key whose first row is `start`.
    #[inline]
    pub fn run(&self, start: u32) -> Range<u32> {
        start..self.ends.as_ref().map_or(start + 1, |ends| ends[start as usize])
    }

    /// All runs in turn, unless each has one row.
    pub(super) fn runs(&self) -> impl Iterator<Item = Range<u32>> {
        let run = |start: u32| Some(start..*self.ends.as_ref()?.get(start as usize)?);
        std::iter::successors(run(0), move |before| run(before.end))
    }

    /// Each hit with its whole run.
    pub(super) fn candidates(&self, hits: &Hits) -> impl Iterator<Item = Candidate> {
        let ends = match &self.ends {
            Some(ends) => gather_values(ends, &hits.starts),
            None => hits.starts.iter().map(|start| start + 1).collect(),
        };
        let runs = hits.starts.iter().zip(ends).map(|(start, end)| *start..end);
        runs.enumerate().map(|(hit, run)| Candidate { row: hits.row(hit), run })
    }

    pub(super) fn column(&self, index: usize) -> &Column {
        &self.columns[index]
    }

    /// The memory that the table keeps alive.
    pub fn bytes(&self) -> usize {
        let columns = self.columns.iter().flat_map(Column::arrays).cloned();
        let arrays = columns.chain(self.keys.iter().flat_map(Keys::parts));
        let mut counter = datafusion::common::utils::memory::RecordBatchMemoryCounter::new();
        for batch in arrays.filter_map(|array| arrow::array::RecordBatch::try_from_iter([("", array)]).ok()) {
            counter.count_batch(&batch);
        }
        counter.memory_usage()
            + self.index.bytes()
            + size_of_val(&self.aliases[..])
            + self.ends.as_ref().map_or(0, |ends| size_of_val(&ends[..]))
    }

    /// Finds the keys in `columns`.
    pub fn lookup(&self, columns: &[ArrayRef]) -> Result<Hits> {
        if self.rows == 0 {
            return Ok(Hits { rows: Some(Vec::new()), starts: Vec::new() });
        }
        if let [column] = columns
            && let Some(dictionary) = column.as_any_dictionary_opt()
            && (1..column.len() / 2).contains(&dictionary.values().len())
            && !self.encoder.matches_nulls()
        {
            let values = dictionary.values();
            let by_value = self.lookup(std::slice::from_ref(values))?.into_dense(values.len());
            let starts = dictionary.normalized_keys().into_iter().map(|key| by_value[key]);
            let mut hits = Hits { rows: None, starts: starts.collect() };
            column.nulls().inspect(|valid| hits.retain(valid.inner()));
            hits.drop_misses();
            return Ok(hits);
        }
        let keys = self.encoder.encode(columns)?;
        let codes = keys.codes(self.seed);
        let (screened, valid) = (self.index.screen(&codes), keys.valid());
        // Looking up a few NULLs costs less than setting them aside first.
        let mut hits = if screened.is_none() && valid.is_none_or(|valid| valid.null_count() * 4 < valid.len())
        {
            let mut starts = self.index.find(&codes);
            valid
                .iter()
                .flat_map(|valid| positions(&!valid.inner()))
                .for_each(|row| starts[row as usize] = NONE);
            Hits { rows: None, starts }
        } else {
            let candidates = NullBuffer::union(screened.map(NullBuffer::new).as_ref(), valid);
            let rows = candidates.map(|candidates| positions(candidates.inner()));
            let starts = match &rows {
                Some(rows) => self.index.find(&gather_values(&codes, rows)),
                None => self.index.find(&codes),
            };
            Hits { rows, starts }
        };
        hits.drop_misses();
        self.index.record(keys.len() - keys.valid().map_or(0, |valid| valid.null_count()), hits.len());
        if let Some(stored) = &self.keys {
            match &hits.rows {
                Some(rows) => stored.reject_unequal(&mut hits.starts, &keys, |hit| rows[hit] as usize),
                None => stored.reject_unequal(&mut hits.starts, &keys, |hit| hit),
            }
            hits.drop_misses();
        }
        Ok(hits)
    }
}

async fn code(keys: &[Keys], seed: u64, resources: Resources) -> Result<Vec<Vec<Coded>>> {
    let mut end = 0;
    let numbered = keys.iter().map(|keys| {
        end += keys.len();
        ((end - keys.len()) as u32, keys.clone())
    });
    let code = move |(first_row, keys): (u32, Keys)| Coded {
        first_row,
        codes: keys.codes(seed),
        valid: keys.valid().cloned(),
    };
    let morsels = morsels(numbered.collect(), |(_, keys)| keys.len(), resources);
    parallel(resources.workers, morsels, move |morsel| morsel.into_iter().map(code).collect()).await
}

async fn assemble_keys(keys: &[Keys], how: &Arrangement) -> Result<Keys> {
    let batches: Vec<Vec<ArrayRef>> = keys.iter().map(Keys::parts).collect();
    let mut parts = Vec::new();
    for part in 0..batches[0].len() {
        parts.push(assemble_flat(batches.iter().map(|parts| Arc::clone(&parts[part])).collect(), how).await?);
    }
    Ok(Keys::from_parts(&parts))
}

/// Each row of a run but the first, as an alias of the row before it.
fn neighbours(ends: &[u32]) -> Vec<Alias> {
    let followed = ends.iter().zip(0..).filter(|(end, row)| **end > row + 1);
    followed.map(|(_, first)| Alias { row: first + 1, first }).collect()
}

/// Whether rows that share a hash share their key. A probe can then check just the first of them.
async fn all_equal(keys: &Keys, aliases: Vec<Alias>, resources: Resources) -> Result<bool> {
    let morsel_rows = resources.morsel_rows(aliases.len());
    let (keys, starts) = (keys.clone(), (0..aliases.len()).step_by(morsel_rows).collect());
    let equal = parallel(resources.workers, starts, move |start: usize| {
        let aliases = &aliases[start..aliases.len().min(start + morsel_rows)];
        let mut firsts: Vec<u32> = aliases.iter().map(|alias| alias.first).collect();
        keys.reject_unequal(&mut firsts, &keys, |i| aliases[i].row as usize);
        !firsts.contains(&NONE)
    });
    Ok(equal.await?.into_iter().all(|equal| equal))
}
