//! A probe batch that meets runs of build rows, cut into steps of at most one batch of pairs.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;

use super::bits::{Marks, positions};
use super::gather::{Pick, gather_values};
use super::table::Hits;

/// From this length a run gets steps of its own, in which its columns are sliced, not gathered.
const LONG_RUN: usize = 1024;

/// A probe row and the build rows that share its key.
struct Candidate {
    row: u32,
    run: Range<u32>,
}

/// The pairs of one probe batch. Steps are independent, and can run in any order on any thread.
pub(crate) struct Expansion {
    pub(super) batch: RecordBatch,
    /// The probe rows that have matched, if the join needs to know them.
    pub(super) matched: Option<Marks>,
    short: Vec<Candidate>,
    /// The first steps: where each ends in `short`.
    short_ends: Vec<usize>,
    long: Vec<Candidate>,
    /// The remaining steps: how many there are up to and including each of `long`.
    long_ends: Vec<usize>,
    batch_size: usize,
    unfinished: AtomicUsize,
}

impl Expansion {
    pub(super) fn new(
        batch: RecordBatch,
        hits: &Hits,
        ends: &[u32],
        matched: Option<Marks>,
        batch_size: usize,
    ) -> Self {
        let (mut short, mut short_ends) = (Vec::with_capacity(hits.len()), Vec::new());
        let (mut long, mut long_ends) = (Vec::new(), Vec::new());
        let (mut pairs, mut long_steps) = (0, 0);
        for (hit, (start, end)) in hits.starts.iter().zip(ends).enumerate() {
            let (len, candidate) =
                ((end - start) as usize, Candidate { row: hits.row(hit), run: *start..*end });
            if len >= LONG_RUN || len > batch_size {
                long_steps += len.div_ceil(batch_size);
                long_ends.push(long_steps);
                long.push(candidate);
                continue;
            }
            if pairs + len > batch_size {
                short_ends.push(short.len());
                pairs = 0;
            }
            pairs += len;
            short.push(candidate);
        }
        short_ends.push(short.len());
        let unfinished = AtomicUsize::new(short_ends.len() + long_steps);
        Self { batch, matched, short, short_ends, long, long_ends, batch_size, unfinished }
    }

    /// At least one.
    pub fn steps(&self) -> usize {
        self.short_ends.len() + self.long_ends.last().unwrap_or(&0)
    }

    /// True for the last step to finish, which then sees the marks of all the others.
    pub(super) fn finish_step(&self) -> bool {
        self.unfinished.fetch_sub(1, Ordering::AcqRel) == 1
    }

    /// The pairs of a step, less those of any probe row and run for which `skip` holds.
    pub(super) fn pairs(&self, step: usize, skip: impl Fn(u32, Range<u32>) -> bool) -> Pairs {
        let before = |ends: &[usize], i: usize| i.checked_sub(1).map_or(0, |i| ends[i]);
        if let Some(end) = self.short_ends.get(step) {
            return Pairs::list(&self.short[before(&self.short_ends, step)..*end], skip);
        }
        let step = step - self.short_ends.len();
        let which = self.long_ends.partition_point(|end| *end <= step);
        let Candidate { row, run } = &self.long[which];
        // Equal pieces, so that no step is left with a sliver.
        let first_step = before(&self.long_ends, which);
        let cut = |step: usize| {
            run.start + (run.len() * (step - first_step) / (self.long_ends[which] - first_step)) as u32
        };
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

    pub fn mark_build(&self, marks: &Marks) {
        match self {
            Pairs::List { build, .. } | Pairs::Some { build, .. } => {
                build.iter().for_each(|row| marks.set(*row))
            }
            Pairs::Run { run, .. } => marks.set_range(run.clone()),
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
