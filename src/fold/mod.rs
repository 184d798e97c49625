//! Joining beneath an aggregate without forming the pairs.
//!
//! Rows that agree in every column that is still needed can be *folded* into one. That row has a
//! *weight*, the number of rows that it stands for, and holds their sums, minima and maxima. A join
//! multiplies the weights of a pair, and the aggregate counts each row by its weight.
//!
//! [`Folding`] is what the planner asks of a join. [`Repeats`] tells at run time whether folding would
//! pay, [`Folds`] does it, and [`Weigher`] makes the join's output.

mod folder;
mod functions;
mod merge;
mod plan;
mod repeats;
mod weigher;
mod weights;
mod windows;

pub(crate) use functions::{Measure, scale_function};
pub(crate) use plan::{Folding, Merge, Output, Wide};
pub(crate) use repeats::Repeats;
pub(crate) use weigher::Weigher;
pub(crate) use weights::{can_scale, with_plain_weights};
pub(crate) use windows::{Folds, WINDOW_BATCHES};
