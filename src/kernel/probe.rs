//! Joining probe batches to a table, for every join type and with either side built.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::common::Result;
use parking_lot::{Mutex, MutexGuard};

use super::Resources;
use super::bits::{Marks, found, positions};
use super::expansion::{Expansion, Pairs};
use super::gather::{Pick, gather};
use super::parallel::{morsels, parallel};
use super::residual::Residual;
use super::spec::{Emit, JoinSpec, Keep, Tally};
use super::table::{Duplicates, Hits, Table};
use crate::side::Side;

/// Each copy of the marks takes a bit for every build row.
const MAX_PRIVATE_MARKS: usize = 16;

/// Where a column of the output, or of the residual filter, comes from.
#[derive(Debug, Clone, Copy)]
pub(super) enum Source {
    /// A column of the table.
    Build(usize),
    /// A column of the probe batch.
    Probe(usize),
    Mark,
}

/// Some rows of the table beside as many rows of a probe batch.
pub(super) struct Sources<'a> {
    table: &'a Table,
    pub batch: &'a [ArrayRef],
    pub build: Pick<'a>,
    pub probe: Pick<'a>,
    mark: Option<&'a BooleanBuffer>,
}

impl Sources<'_> {
    pub fn columns<'s>(&self, sources: impl IntoIterator<Item = &'s Source>) -> Result<Vec<ArrayRef>> {
        let column = |source: &Source| match *source {
            Source::Build(index) => self.table.column(index).gather(&self.build),
            Source::Probe(index) => gather(&self.batch[index], &self.probe),
            Source::Mark => {
                let mark = self.mark.expect("a mark join emits whole rows, with their marks");
                Ok(Arc::new(BooleanArray::new(mark.clone(), None)) as _)
            }
        };
        sources.into_iter().map(column).collect()
    }
}

/// A built table and all that is needed to probe it. Every method can be called from many threads
/// at once, and adds batches of at most `batch_size` rows to `out`.
pub(crate) struct Prober {
    spec: Arc<JoinSpec>,
    emit: Emit,
    build: Side,
    table: Table,
    output: Vec<Source>,
    residual: Option<Residual>,
    /// The matched build rows, if the join needs to know them.
    marks: Option<Marks>,
    /// Marks that one thread at a time sets, merged when probing ends. Setting shared marks moves
    /// their cache lines from core to core, which costs more than the probe itself.
    private_marks: Vec<Mutex<Marks>>,
    batch_size: usize,
    tally: Arc<Tally>,
}

impl Prober {
    /// Builds the table of side `build` from `batches`.
    pub async fn build(
        spec: Arc<JoinSpec>,
        emit: Emit,
        (build, batches): (Side, Vec<RecordBatch>),
        batch_size: usize,
        resources: Resources,
        tally: Arc<Tally>,
    ) -> Result<Self> {
        let mut stored: Vec<usize> = Vec::new();
        let only_pairs = emit.pairs && Side::BOTH.iter().all(|side| !emit.preserves(*side));
        let mut source = |column: Option<(Side, usize)>| match column {
            None => Source::Mark,
            Some((side, index)) if side != build => Source::Probe(index),
            Some((_, index)) => match spec.twin(build, index).filter(|_| only_pairs) {
                Some(twin) => Source::Probe(twin),
                None => Source::Build(stored.iter().position(|known| *known == index).unwrap_or_else(|| {
                    stored.push(index);
                    stored.len() - 1
                })),
            },
        };
        let output = spec.columns.iter().copied().map(&mut source).collect();
        let residual = spec.filter.as_ref().map(|filter| {
            let columns = filter.column_indices().iter();
            let columns =
                columns.map(|column| source(Side::of(column.side).map(|side| (side, column.index))));
            Residual::try_new(filter, columns.collect())
        });
        let residual = residual.transpose()?;

        let columns = stored.iter().map(|index| {
            let chunks = batches.iter().map(|batch| Arc::clone(batch.column(*index))).collect();
            (spec.inputs[build].field(*index).data_type().clone(), chunks)
        });
        let columns = columns.collect();
        let shared = Arc::clone(&spec);
        let encode = move |morsel: Vec<RecordBatch>| -> Vec<_> {
            morsel.iter().map(|batch| shared.encode(build, batch)).collect()
        };
        let keys = parallel(resources.workers, morsels(batches, RecordBatch::num_rows), encode).await?;
        let keys = keys.into_iter().flatten().collect::<Result<_>>()?;
        let duplicates = match emit.pairs || residual.is_some() {
            true => Duplicates::Runs,
            false => Duplicates::Aliases,
        };
        let table = Table::build(spec.encoder.clone(), keys, columns, duplicates, resources).await?;
        let marks = emit.keep[build].map(|_| Marks::new(table.rows()));
        let affordable = resources.spare_bytes / (table.rows() / 8 + 1);
        let copies = if marks.is_some() && !table.has_runs() {
            resources.workers.min(affordable).min(MAX_PRIVATE_MARKS)
        } else {
            0
        };
        let private_marks = (0..copies).map(|_| Mutex::new(Marks::new(table.rows()))).collect();
        Ok(Self { spec, emit, build, table, output, residual, marks, private_marks, batch_size, tally })
    }

    pub fn bytes(&self) -> usize {
        self.table.bytes() + (self.marks.iter().len() + self.private_marks.len()) * self.table.rows() / 8
    }

    /// Whether probing would be pointless.
    pub fn yields_nothing(&self) -> bool {
        self.table.rows() == 0 && !self.emit.preserves(self.build.other())
    }

    /// The least and the greatest code in the table, read as signed; `None` if it has no keys.
    pub fn code_range(&self) -> Option<[i64; 2]> {
        self.table.code_range()
    }

    /// The positions of the keys that the table holds.
    pub fn find_keys(&self, keys: &[ArrayRef]) -> Result<Vec<u32>> {
        self.table.lookup(keys).map(Hits::into_rows)
    }

    /// Joins a batch of at most `batch_size` rows. If it expands beyond one output batch, returns
    /// the work that remains: every step of it must be given to [`Self::expand`].
    pub fn probe(&self, batch: RecordBatch, out: &mut Vec<RecordBatch>) -> Result<Option<Expansion>> {
        let (rows, probe) = (batch.num_rows(), self.build.other());
        let mut hits = self.table.lookup(&self.spec.key_columns(probe, &batch)?)?;
        if self.table.has_runs() && (self.emit.pairs || self.residual.is_some()) {
            return self.probe_runs(batch, hits, out);
        }
        if let Some(residual) = &self.residual {
            hits.retain(&residual.test(&self.sources(&batch, Pick::Rows(&hits.starts), hits.pick()))?);
        }
        self.mark_runs(&hits.starts);
        let Some(keep) = self.emit.keep[probe] else {
            self.push_pairs(self.sources(&batch, Pick::Rows(&hits.starts), hits.pick()), out)?;
            return Ok(None);
        };
        if self.emit.pairs && keep == Keep::Unmatched && hits.len() < rows {
            // Each probe row gives exactly one output row, so its columns pass through untouched.
            self.tally.matched[probe].fetch_add(hits.len(), Relaxed);
            let starts = hits.into_dense(rows);
            let present = NullBuffer::new(found(&starts));
            self.push(
                self.sources(&batch, Pick::Padded(&starts, &present), Pick::Range(0..rows as u32)),
                out,
            )?;
        } else {
            self.push_pairs(self.sources(&batch, Pick::Rows(&hits.starts), hits.pick()), out)?;
            self.push_kept(probe, batch.columns(), 0, &found(&hits.into_dense(rows)), out)?;
        }
        Ok(None)
    }

    fn probe_runs(
        &self,
        batch: RecordBatch,
        mut hits: Hits,
        out: &mut Vec<RecordBatch>,
    ) -> Result<Option<Expansion>> {
        let matched = self.emit.keep[self.build.other()].map(|_| Marks::new(batch.num_rows()));
        let mut ends = self.table.run_ends(&hits.starts);
        match (&self.residual, &matched) {
            (None, _) => {
                self.mark_runs(&hits.starts);
                matched.iter().for_each(|matched| (0..hits.len()).for_each(|hit| matched.set(hits.row(hit))));
            }
            (Some(residual), Some(matched)) if self.first_match_settles() => {
                let passed = residual.test(&self.sources(&batch, Pick::Rows(&hits.starts), hits.pick()))?;
                for (hit, end) in ends.iter_mut().enumerate() {
                    hits.starts[hit] += 1;
                    if passed.value(hit) {
                        matched.set(hits.row(hit));
                        *end = hits.starts[hit];
                    }
                }
            }
            _ => {}
        }
        let expansion = Expansion::new(batch, &hits, &ends, matched, self.batch_size);
        if expansion.steps() > 1 {
            return Ok(Some(expansion));
        }
        self.expand(&expansion, 0, out)?;
        Ok(None)
    }

    /// Runs one step. Whoever finishes the last one also emits the batch's unpaired rows.
    pub fn expand(&self, expansion: &Expansion, step: usize, out: &mut Vec<RecordBatch>) -> Result<()> {
        let (batch, matched) = (&expansion.batch, expansion.matched.as_ref());
        // A semi, anti or mark join needn't test a pair whose output row has matched already.
        let settled_rows = matched.filter(|_| self.first_match_settles());
        let settled_runs = self.marks.as_ref().filter(|_| !self.emit.pairs && matched.is_none());
        let pairs = expansion.pairs(step, |row, run| {
            settled_rows.is_some_and(|rows| rows.get(row)) || settled_runs.is_some_and(|marks| marks.all(run))
        });
        let (build, probe) = pairs.picks();
        match &self.residual {
            None => self.push_pairs(self.sources(batch, build, probe), out)?,
            Some(residual) => {
                let passed: Pairs = pairs.filter(&residual.test(&self.sources(batch, build, probe))?);
                self.marks.iter().for_each(|marks| passed.mark_build(marks));
                matched.iter().for_each(|matched| passed.mark_probe(matched));
                let (build, probe) = passed.picks();
                self.push_pairs(self.sources(batch, build, probe), out)?;
            }
        }
        if expansion.finish_step()
            && let Some(matched) = matched
        {
            let matched = matched.snapshot(0..batch.num_rows() as u32);
            self.push_kept(self.build.other(), batch.columns(), 0, &matched, out)?;
        }
        Ok(())
    }

    /// Call once all probing has finished. Returns how many steps [`Self::scan`] takes.
    pub fn finish_probing(&self) -> usize {
        let Some(marks) = &self.marks else { return 0 };
        self.private_marks.iter().for_each(|private| marks.merge(&private.lock()));
        self.table
            .aliases()
            .iter()
            .filter(|alias| marks.get(alias.first))
            .for_each(|alias| marks.set(alias.row));
        self.table.rows().div_ceil(self.batch_size)
    }

    /// Emits the build rows that the join keeps on their own.
    pub fn scan(&self, step: usize, out: &mut Vec<RecordBatch>) -> Result<()> {
        let Some(marks) = &self.marks else { return Ok(()) };
        let first = step * self.batch_size;
        let rows = first as u32..self.table.rows().min(first + self.batch_size) as u32;
        let empty = RecordBatch::new_empty(Arc::clone(&self.spec.inputs[self.build.other()]));
        self.push_kept(self.build, empty.columns(), rows.start, &marks.snapshot(rows), out)
    }

    fn first_match_settles(&self) -> bool {
        !self.emit.pairs && self.marks.is_none()
    }

    fn mark_runs(&self, starts: &[u32]) {
        let Some(marks) = &self.marks else { return };
        if self.table.has_runs() {
            let unmarked = starts.iter().filter(|start| !marks.get(**start));
            unmarked.for_each(|start| marks.set_range(self.table.run(*start)));
        } else if let Some(mut private) = self.private_marks_for_thread() {
            private.set_alone(starts);
        } else {
            starts.iter().for_each(|start| marks.set(*start));
        }
    }

    /// A thread tries the copy that it had last, which is still in its cache.
    fn private_marks_for_thread(&self) -> Option<MutexGuard<'_, Marks>> {
        thread_local!(static LAST: Cell<usize> = const { Cell::new(0) });
        let copies = self.private_marks.len();
        (0..copies)
            .map(|i| (LAST.get() + i) % copies)
            .find_map(|copy| self.private_marks[copy].try_lock().inspect(|_| LAST.set(copy)))
    }

    fn sources<'a>(&'a self, batch: &'a RecordBatch, build: Pick<'a>, probe: Pick<'a>) -> Sources<'a> {
        Sources { table: &self.table, batch: batch.columns(), build, probe, mark: None }
    }

    /// Emits rows of `side`, from row `first` on, as its [`Keep`] says.
    fn push_kept(
        &self,
        side: Side,
        batch: &[ArrayRef],
        first: u32,
        matched: &BooleanBuffer,
        out: &mut Vec<RecordBatch>,
    ) -> Result<()> {
        self.tally.matched[side].fetch_add(matched.count_set_bits(), Relaxed);
        let kept = match self.emit.keep[side] {
            Some(Keep::Matched) => matched.clone(),
            Some(Keep::Unmatched) => !matched,
            Some(Keep::Marked) => BooleanBuffer::new_set(matched.len()),
            Some(Keep::Counted) | None => return Ok(()),
        };
        let rows: Vec<u32>;
        let own = if kept.count_set_bits() == kept.len() {
            Pick::Range(first..first + kept.len() as u32)
        } else {
            rows = positions(&kept).into_iter().map(|row| first + row).collect();
            Pick::Rows(&rows)
        };
        let absent = Pick::Nulls(own.len());
        let (build, probe) = if side == self.build { (own, absent) } else { (absent, own) };
        self.push(Sources { table: &self.table, batch, build, probe, mark: Some(matched) }, out)
    }

    fn push_pairs(&self, pairs: Sources, out: &mut Vec<RecordBatch>) -> Result<()> {
        if self.emit.pairs { self.push(pairs, out) } else { Ok(()) }
    }

    fn push(&self, rows: Sources, out: &mut Vec<RecordBatch>) -> Result<()> {
        if rows.build.len() > 0 {
            let options = RecordBatchOptions::new().with_row_count(Some(rows.build.len()));
            let columns = rows.columns(&self.output)?;
            out.push(RecordBatch::try_new_with_options(Arc::clone(&self.spec.schema), columns, &options)?);
        }
        Ok(())
    }
}
