//! Finding a probe row's partners within a long run, without testing every pair.

mod axes;
mod branches;
mod extremes;
mod reach;
mod scale;
mod sorted;

pub(super) use axes::Axes;
pub(super) use branches::BranchIndex;
pub(super) use extremes::Extremes;
pub(super) use sorted::SortedRuns;
