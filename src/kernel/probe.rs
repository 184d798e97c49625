//! Joining probe batches to a table, for every join type and with either side built.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::common::Result;

use super::bind::PerRow;
use super::bits::{Marks, SharedMarks, found};
use super::expansion::{Candidate, Expansion, Route};
use super::gather::Pick;
use super::output::{Source, Sources};
use super::residual::Residual;
use super::search::{BranchIndex, Extremes, SortedRuns};
use super::spec::{JoinSpec, Tally};
use super::table::{Hits, Table};
use crate::join::{Emit, Keep};
use crate::side::Side;

/// A way to apply the filter that beats testing all of it on every pair, with the test that remains.
pub(super) enum Shortcut {
    /// Only what depends on both sides is evaluated for each pair.
    Runs(Option<Residual>),
    Extremes(Extremes),
    Sorted(Box<SortedRuns>, Option<Residual>),
    Branches(Vec<BranchIndex>),
}

/// What remains to be done for a probe batch: first the one, then the other.
#[derive(Default)]
pub(crate) struct Leftover {
    /// Every step of it must be given to [`Prober::expand`].
    pub expansion: Option<Expansion>,
    /// Rows that must be given to [`Prober::probe`] again.
    pub rows: Option<RecordBatch>,
}

/// A built table and all that is needed to probe it. Every method can be called from many threads
/// at once, and adds batches of about `batch_size` rows at most to `out`.
pub(crate) struct Prober {
    pub(super) spec: Arc<JoinSpec>,
    pub(super) emit: Emit,
    pub(super) build: Side,
    pub(super) table: Table,
    pub(super) output: Vec<Source>,
    /// The filter as a test of pairs, which needs nothing computed for the probe batch.
    pub(super) pairwise: Option<Residual>,
    /// What the shortcut needs computed.
    pub(super) per_probe_row: PerRow,
    pub(super) shortcut: Option<Shortcut>,
    /// The matched build rows, if the join needs to know them.
    pub(super) marks: Option<SharedMarks>,
    pub(super) batch_size: usize,
    pub(super) tally: Arc<Tally>,
}

impl Prober {
    pub fn bytes(&self) -> usize {
        let shortcut = match &self.shortcut {
            Some(Shortcut::Extremes(extremes)) => extremes.bytes(),
            Some(Shortcut::Sorted(sorted, _)) => sorted.bytes(),
            Some(Shortcut::Branches(branches)) => branches.iter().map(BranchIndex::bytes).sum(),
            Some(Shortcut::Runs(_)) | None => 0,
        };
        self.table.bytes() + shortcut + self.marks.as_ref().map_or(0, SharedMarks::bytes)
    }

    /// Whether probing would be pointless.
    pub fn yields_nothing(&self) -> bool {
        self.table.rows() == 0 && !self.emit.preserves(self.probe_side())
    }

    pub fn rows(&self) -> usize {
        self.table.rows()
    }

    /// The pairs to go through for a probe row, if its keys are as common as the table's.
    pub fn fan_out(&self) -> usize {
        let is_searched = !matches!(self.shortcut, None | Some(Shortcut::Runs(_)));
        let pairs = || self.table.runs().map(|run| run.len().pow(2)).sum::<usize>();
        if is_searched { 1 } else { pairs() / self.table.rows().max(1) }
    }

    /// The least and the greatest code in the table, read as signed; `None` if it has no keys.
    pub fn code_range(&self) -> Option<[i64; 2]> {
        self.table.code_range()
    }

    /// The positions of the keys that the table holds.
    pub fn find_keys(&self, keys: &[ArrayRef]) -> Result<Vec<u32>> {
        self.table.lookup(keys).map(Hits::into_rows)
    }

    /// Joins the first rows of a batch, as far as that gives one output batch.
    pub fn probe(&self, whole: RecordBatch, out: &mut Vec<RecordBatch>) -> Result<Leftover> {
        let all = whole.num_rows();
        let batch = if all > self.batch_size { whole.slice(0, self.batch_size) } else { whole.clone() };
        let (mut expansion, rows) = self.start(&batch, out)?;
        if let Some(short) = expansion.take_if(|expansion| expansion.steps() == 1) {
            self.expand(&short, 0, out)?;
        }
        Ok(Leftover { expansion, rows: (rows < all).then(|| whole.slice(rows, all - rows)) })
    }

    /// Returns the pairs to go through, and how many of the batch's rows they account for.
    fn start(&self, batch: &RecordBatch, out: &mut Vec<RecordBatch>) -> Result<(Option<Expansion>, usize)> {
        let rows = batch.num_rows();
        let mut hits = self.table.lookup(&self.spec.keys.columns(self.probe_side(), batch)?)?;
        let mut columns = batch.columns().to_vec();
        if let Some(shortcut) = self.shortcut.as_ref().filter(|_| hits.len() > 0) {
            match self.per_probe_row.evaluate(batch, || hits.mask(rows)) {
                Ok((values, passed)) => {
                    columns.extend(values);
                    hits.retain_valid(passed.as_ref());
                    return self.take_shortcut(shortcut, batch, columns, hits, out);
                }
                // The row that failed may meet no partner for which the value is needed.
                Err(_) if self.pairwise.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        if self.table.has_runs() {
            return Ok((Some(self.whole_runs(Route::Pairwise, columns, rows, hits)?), rows));
        }
        if let Some(residual) = &self.pairwise {
            hits.retain(&self.test(residual, self.sources(&columns, Pick::Rows(&hits.starts), hits.pick()))?);
        }
        self.marks.iter().for_each(|marks| marks.set_all(&hits.starts));
        self.push_hits(&columns, rows, hits, out).map(|()| (None, rows))
    }

    fn take_shortcut(
        &self,
        shortcut: &Shortcut,
        batch: &RecordBatch,
        columns: Vec<ArrayRef>,
        mut hits: Hits,
        out: &mut Vec<RecordBatch>,
    ) -> Result<(Option<Expansion>, usize)> {
        let mut rows = batch.num_rows();
        let routes = match shortcut {
            Shortcut::Runs(_) => {
                return Ok((Some(self.whole_runs(Route::Shortcut(0), columns, rows, hits)?), rows));
            }
            Shortcut::Extremes(extremes) => {
                extremes.probe(&columns, &mut hits)?;
                return self.push_hits(&columns, rows, hits, out).map(|()| (None, rows));
            }
            Shortcut::Sorted(sorted, residual) => {
                let one_is_enough = self.first_match_settles() && residual.is_none();
                let budget = self.batch_size.saturating_mul(8);
                let (candidates, cut) = sorted.find(&columns, hits, &self.table, one_is_enough, budget)?;
                rows = cut.unwrap_or(rows);
                vec![candidates]
            }
            Shortcut::Branches(branches) => {
                let live = (hits.len() < rows).then(|| NullBuffer::new(hits.mask(rows)));
                let find = |branch: &BranchIndex| branch.find(self.probe_side(), batch, live.as_ref());
                match branches.iter().map(find).collect() {
                    Ok(routes) => routes,
                    // A later branch's key may fail on a row for which an earlier branch holds.
                    Err(_) => {
                        return Ok((Some(self.whole_runs(Route::Pairwise, columns, rows, hits)?), rows));
                    }
                }
            }
        };
        let mut expansion = self.expansion(columns, rows);
        for (number, mut candidates) in routes.into_iter().enumerate() {
            if let Shortcut::Sorted(sorted, None) = shortcut
                && !self.emit.pairs
            {
                sorted.cover(&candidates);
                expansion.settle(candidates.drain(..).map(|candidate| candidate.row));
            }
            expansion.add(Route::Shortcut(number), candidates);
        }
        Ok((Some(expansion), rows))
    }

    /// Emits a batch whose rows have one partner at most.
    fn push_hits(
        &self,
        batch: &[ArrayRef],
        rows: usize,
        hits: Hits,
        out: &mut Vec<RecordBatch>,
    ) -> Result<()> {
        let probe = self.probe_side();
        if self.pads_probe_rows() && hits.len() < rows {
            // Each probe row gives exactly one output row, so its columns pass through untouched.
            self.tally.matched[probe].fetch_add(hits.len(), Relaxed);
            let starts = hits.into_dense(rows);
            let present = NullBuffer::new(found(&starts));
            return self.push(
                self.sources(batch, Pick::Padded(&starts, &present), Pick::Range(0..rows as u32)),
                out,
            );
        }
        self.push_pairs(self.sources(batch, Pick::Rows(&hits.starts), hits.pick()), out)?;
        match self.emit.keep[probe] {
            Some(_) => self.push_kept(probe, batch, 0, &found(&hits.into_dense(rows)), out),
            None => Ok(()),
        }
    }

    /// Pairs each hit with all rows of its key.
    fn whole_runs(
        &self,
        route: Route,
        columns: Vec<ArrayRef>,
        rows: usize,
        mut hits: Hits,
    ) -> Result<Expansion> {
        let mut expansion = self.expansion(columns, rows);
        match self.residual(route) {
            None => {
                let unmarked = |marks: &SharedMarks| {
                    let starts = hits.starts.iter().filter(|start| !marks.get(**start));
                    starts.for_each(|start| marks.set_range(self.table.run(*start)));
                };
                self.marks.iter().for_each(unmarked);
                expansion.settle((0..hits.len()).map(|hit| hits.row(hit)));
                hits.retain(&BooleanBuffer::collect_bool(hits.len(), |_| self.emit.pairs));
            }
            Some(residual) if self.first_match_settles() => {
                let firsts = self.sources(&expansion.columns, Pick::Rows(&hits.starts), hits.pick());
                let passed = self.test(residual, firsts)?;
                expansion.settle(passed.set_indices().map(|hit| hits.row(hit)));
                hits.retain(&!&passed);
                let others = |Candidate { row, run }| Candidate { row, run: run.start + 1..run.end };
                expansion.add(route, self.table.candidates(&hits).map(others));
                return Ok(expansion);
            }
            Some(_) => {}
        }
        expansion.add(route, self.table.candidates(&hits));
        Ok(expansion)
    }

    fn expansion(&self, columns: Vec<ArrayRef>, rows: usize) -> Expansion {
        let matched = self.emit.keep[self.probe_side()].map(|_| Marks::new(rows));
        Expansion::new(columns, rows, matched, self.batch_size, self.spec.ordered)
    }

    /// Runs one step. Whoever finishes the last one also emits the batch's unpaired rows.
    pub fn expand(&self, expansion: &Expansion, step: usize, out: &mut Vec<RecordBatch>) -> Result<()> {
        let (batch, matched) = (&expansion.columns[..], expansion.matched.as_ref());
        let route = expansion.route(step);
        let branch = match (&self.shortcut, route) {
            (Some(Shortcut::Branches(branches)), Route::Shortcut(number)) => Some(&branches[number]),
            _ => None,
        };
        // A semi, anti or mark join needn't test a pair whose output row has matched already.
        let settled_rows = matched.filter(|_| self.first_match_settles());
        let settled_runs =
            self.marks.as_ref().filter(|_| !self.emit.pairs && matched.is_none() && branch.is_none());
        let mut pairs = expansion.pairs(step, |row, run| {
            settled_rows.is_some_and(|rows| rows.get(row)) || settled_runs.is_some_and(|marks| marks.all(run))
        });
        if let Some(branch) = branch {
            pairs = pairs.renumbered(&branch.rows);
        }
        if let Some(residual) = self.residual(route) {
            let (build, probe) = pairs.picks();
            pairs = pairs.filter(&self.test(residual, self.sources(batch, build, probe))?);
        }
        // Whole runs that need no test were marked when they were found.
        if self.residual(route).is_some()
            || branch.is_some()
            || matches!(self.shortcut, Some(Shortcut::Sorted(..)))
        {
            self.marks.iter().for_each(|marks| pairs.mark_build(marks));
            matched.iter().for_each(|matched| pairs.mark_probe(matched));
        }
        if let Some(matched) = matched.filter(|_| self.spec.ordered && self.pads_probe_rows()) {
            let done = expansion.rows_done_by(step);
            self.tally.matched[self.probe_side()]
                .fetch_add(matched.snapshot(done.clone()).count_set_bits(), Relaxed);
            let (build, probe) = pairs.padded(done.filter(|row| !matched.get(*row)));
            let present = NullBuffer::new(found(&build));
            return self.push(self.sources(batch, Pick::Padded(&build, &present), Pick::Rows(&probe)), out);
        }
        let (build, probe) = pairs.picks();
        self.push_pairs(self.sources(batch, build, probe), out)?;
        if expansion.finish_step()
            && let Some(matched) = matched
        {
            self.push_kept(self.probe_side(), batch, 0, &matched.snapshot(0..expansion.rows as u32), out)?;
        }
        Ok(())
    }

    /// Call once all probing has finished. Returns how many steps [`Self::scan`] takes.
    pub fn finish_probing(&self) -> usize {
        let Some(marks) = &self.marks else { return 0 };
        marks.merge();
        match &self.shortcut {
            Some(Shortcut::Extremes(extremes)) => extremes.mark(&self.table, marks),
            Some(Shortcut::Sorted(sorted, _)) => sorted.mark(marks),
            _ => {
                let aliases = self.table.aliases().iter();
                aliases.filter(|alias| marks.get(alias.first)).for_each(|alias| marks.set(alias.row));
            }
        }
        self.table.rows().div_ceil(self.batch_size)
    }

    /// Emits the build rows that the join keeps on their own.
    pub fn scan(&self, step: usize, out: &mut Vec<RecordBatch>) -> Result<()> {
        let Some(marks) = &self.marks else { return Ok(()) };
        let first = step * self.batch_size;
        let rows = first as u32..self.table.rows().min(first + self.batch_size) as u32;
        let empty = RecordBatch::new_empty(Arc::clone(&self.spec.inputs[self.probe_side()]));
        self.push_kept(self.build, empty.columns(), rows.start, &marks.snapshot(rows), out)
    }

    fn residual(&self, route: Route) -> Option<&Residual> {
        match (route, &self.shortcut) {
            (Route::Shortcut(_), Some(Shortcut::Runs(residual) | Shortcut::Sorted(_, residual))) => {
                residual.as_ref()
            }
            (Route::Shortcut(number), Some(Shortcut::Branches(branches))) => {
                branches[number].residual.as_ref()
            }
            _ => self.pairwise.as_ref(),
        }
    }

    fn test(&self, residual: &Residual, pairs: Sources) -> Result<BooleanBuffer> {
        self.tally.pairs_tested.fetch_add(pairs.build.len(), Relaxed);
        residual.test(&pairs)
    }

    pub fn probe_side(&self) -> Side {
        self.build.other()
    }

    fn pads_probe_rows(&self) -> bool {
        self.emit.pairs && self.emit.keep[self.probe_side()] == Some(Keep::Unmatched)
    }

    fn first_match_settles(&self) -> bool {
        !self.emit.pairs && self.marks.is_none()
    }
}
