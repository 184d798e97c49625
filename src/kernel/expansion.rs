//! A probe batch that meets runs of build rows, cut into steps of at most one batch of pairs.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::ArrayRef;
use arrow::buffer::BooleanBuffer;

use super::NONE;
use super::bits::{Marks, positions};
use super::gather::{Pick, gather_values};

/// From this length a run gets steps of its own, in which its columns are sliced, not gathered.
const LONG_RUN: usize = 1024;

/// A probe row and some consecutive build rows that it may match.
pub(super) struct Candidate {
    pub row: u32,
    pub run: Range<u32>,
}

/// How some candidates were found, which tells what remains to be tested.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Pairwise,
    /// With the number of the branch, if there are several.
    Shortcut(usize),
}

/// Consecutive steps.
struct Stretch {
    route: Route,
    /// The number of the step after its last.
    end: usize,
    /// Either one step of whole candidates, or as many steps as one long candidate takes.
    candidates: Range<usize>,
    is_long: bool,
}

/// The pairs of one probe batch. Steps are independent, and can run in any order on any thread.
pub(crate) struct Expansion {
    pub(super) columns: Vec<ArrayRef>,
    pub(super) rows: usize,
    /// The probe rows that have matched, if the join needs to know them.
    pub(super) matched: Option<Marks>,
    short: Vec<Candidate>,
    long: Vec<Candidate>,
    stretches: Vec<Stretch>,
    batch_size: usize,
    /// Whether the steps, taken in turn, must follow the order of the probe rows.
    ordered: bool,
    finished: AtomicUsize,
}

impl Expansion {
    pub(super) fn new(
        columns: Vec<ArrayRef>,
        rows: usize,
        matched: Option<Marks>,
        batch_size: usize,
        ordered: bool,
    ) -> Self {
        let (short, long, stretches, finished) = Default::default();
        Self { columns, rows, matched, short, long, stretches, batch_size, ordered, finished }
    }

    /// Notes that these probe rows have matched.
    pub(super) fn settle(&self, rows: impl Iterator<Item = u32>) {
        if let Some(matched) = &self.matched {
            rows.for_each(|row| matched.set(row));
        }
    }

    /// Adds one step at least.
    pub(super) fn add(&mut self, route: Route, candidates: impl IntoIterator<Item = Candidate>) {
        let candidates = candidates.into_iter();
        self.short.reserve(candidates.size_hint().0);
        let (mut first, mut pairs) = (self.short.len(), 0);
        for candidate in candidates {
            let len = candidate.run.len();
            let is_long = len >= LONG_RUN || len > self.batch_size;
            if if is_long { self.ordered && pairs > 0 } else { pairs + len > self.batch_size } {
                self.push(route, 1, first..self.short.len(), false);
                (first, pairs) = (self.short.len(), 0);
            }
            if is_long {
                self.push(route, len.div_ceil(self.batch_size), self.long.len()..self.long.len() + 1, true);
                self.long.push(candidate);
            } else if len > 0 {
                pairs += len;
                self.short.push(candidate);
            }
        }
        self.push(route, 1, first..self.short.len(), false);
    }

    fn push(&mut self, route: Route, steps: usize, candidates: Range<usize>, is_long: bool) {
        self.stretches.push(Stretch { route, end: self.steps() + steps, candidates, is_long });
    }

    pub fn steps(&self) -> usize {
        self.stretches.last().map_or(0, |stretch| stretch.end)
    }

    /// True for the last step to finish, which then sees the marks of all the others.
    pub(super) fn finish_step(&self) -> bool {
        self.finished.fetch_add(1, Ordering::AcqRel) + 1 == self.steps()
    }

    /// The stretch that a step belongs to, with its steps and its candidates.
    fn locate(&self, step: usize) -> (&Stretch, Range<usize>, &[Candidate]) {
        let at = self.stretches.partition_point(|stretch| stretch.end <= step);
        let (stretch, first) =
            (&self.stretches[at], at.checked_sub(1).map_or(0, |at| self.stretches[at].end));
        let candidates = if stretch.is_long { &self.long } else { &self.short };
        (stretch, first..stretch.end, &candidates[stretch.candidates.clone()])
    }

    pub(super) fn route(&self, step: usize) -> Route {
        self.locate(step).0.route
    }

    /// In an ordered expansion: the probe rows that have no pairs after this step, and for which
    /// that wasn't so after the step before.
    pub(super) fn rows_done_by(&self, step: usize) -> Range<u32> {
        let first_row = |step: usize| {
            let candidate = (step < self.steps()).then(|| self.locate(step).2.first()).flatten();
            candidate.map_or(self.rows as u32, |candidate| candidate.row)
        };
        if step == 0 { 0..first_row(1) } else { first_row(step)..first_row(step + 1) }
    }

    /// The pairs of a step, less those of any probe row and run for which `skip` holds.
    pub(super) fn pairs(&self, step: usize, skip: impl Fn(u32, Range<u32>) -> bool) -> Pairs {
        let (stretch, steps, candidates) = self.locate(step);
        if !stretch.is_long {
            return Pairs::list(candidates, skip);
        }
        let Candidate { row, run } = &candidates[0];
        // Equal pieces, so that no step is left with a sliver.
        let cut = |step: usize| run.start + (run.len() * (step - steps.start) / steps.len()) as u32;
        let run = cut(step)..cut(step + 1);
        debug_assert!(run.len() <= self.batch_size);
        Pairs::Run { row: *row, run: if skip(*row, run.clone()) { 0..0 } else { run } }
    }
}

/// Pairs of a probe row and a build row.
pub(super) enum Pairs {
    List {
        probe: Vec<u32>,
        build: Vec<u32>,
    },
    Run {
        row: u32,
        run: Range<u32>,
    },
    /// Some rows of a run.
    Some {
        row: u32,
        build: Vec<u32>,
    },
}

impl Pairs {
    fn list(candidates: &[Candidate], skip: impl Fn(u32, Range<u32>) -> bool) -> Self {
        // Writing whole blocks, and overwriting the excess, spares short runs a mispredicted loop.
        const BLOCK: usize = 8;
        let room = candidates.iter().map(|candidate| candidate.run.len()).sum::<usize>() + BLOCK;
        let (mut probe, mut build) = (vec![0; room], vec![0; room]);
        let mut len = 0;
        for Candidate { row, run } in candidates.iter().filter(|c| !skip(c.row, c.run.clone())) {
            let mut done = 0;
            loop {
                let first = run.start + done as u32;
                probe[len + done..][..BLOCK].copy_from_slice(&[*row; BLOCK]);
                let rows: [u32; BLOCK] = std::array::from_fn(|i| first.wrapping_add(i as u32));
                build[len + done..][..BLOCK].copy_from_slice(&rows);
                done += BLOCK;
                if done >= run.len() {
                    break;
                }
            }
            len += run.len();
        }
        probe.truncate(len);
        build.truncate(len);
        Pairs::List { probe, build }
    }

    /// The build rows, then the probe rows.
    pub fn picks(&self) -> (Pick<'_>, Pick<'_>) {
        match self {
            Pairs::List { probe, build } => (Pick::Rows(build), Pick::Rows(probe)),
            Pairs::Run { row, run } => (Pick::Range(run.clone()), Pick::Repeat(*row, run.len())),
            Pairs::Some { row, build } => (Pick::Rows(build), Pick::Repeat(*row, build.len())),
        }
    }

    pub fn filter(&self, passed: &BooleanBuffer) -> Pairs {
        let kept = positions(passed);
        match self {
            Pairs::List { probe, build } => {
                Pairs::List { probe: gather_values(probe, &kept), build: gather_values(build, &kept) }
            }
            Pairs::Run { row, run } => {
                Pairs::Some { row: *row, build: kept.into_iter().map(|i| run.start + i).collect() }
            }
            Pairs::Some { row, build } => Pairs::Some { row: *row, build: gather_values(build, &kept) },
        }
    }

    /// The same pairs, with `rows[row]` for each build row.
    pub fn renumbered(self, rows: &[u32]) -> Pairs {
        match self {
            Pairs::List { probe, build } => Pairs::List { probe, build: gather_values(rows, &build) },
            Pairs::Run { row, run } => {
                Pairs::Some { row, build: rows[run.start as usize..run.end as usize].to_vec() }
            }
            Pairs::Some { row, build } => Pairs::Some { row, build: gather_values(rows, &build) },
        }
    }

    /// The build rows and the probe rows, with each `unmatched` probe row in its place beside `NONE`.
    pub fn padded(&self, unmatched: impl Iterator<Item = u32>) -> (Vec<u32>, Vec<u32>) {
        let (build, probe) = self.picks();
        let pairs = (0..build.len()).filter_map(|i| build.row(i).zip(probe.row(i)));
        let mut rows: Vec<(u32, u32)> = pairs.chain(unmatched.map(|row| (NONE, row))).collect();
        rows.sort_by_key(|(_, probe)| *probe);
        rows.into_iter().unzip()
    }

    pub fn mark_build(&self, marks: &Marks) {
        match self {
            Pairs::List { build, .. } | Pairs::Some { build, .. } => {
                build.iter().for_each(|row| marks.set(*row))
            }
            Pairs::Run { run, .. } if !marks.all(run.clone()) => marks.set_range(run.clone()),
            Pairs::Run { .. } => {}
        }
    }

    pub fn mark_probe(&self, marks: &Marks) {
        match self {
            Pairs::List { probe, .. } => probe.iter().for_each(|row| marks.set(*row)),
            Pairs::Run { row, .. } | Pairs::Some { row, .. } if self.picks().0.len() > 0 => marks.set(*row),
            _ => {}
        }
    }
}
