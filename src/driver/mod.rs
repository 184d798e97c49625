//! One running join.
//!
//! A join has one [`Director`]: plain async code that observes the inputs, picks a strategy, builds
//! tables and posts rounds of work on a [`board::Board`]. Each output partition is a worker
//! ([`run`]) that claims work from the board and emits what comes of it.

mod board;
mod decide;
mod director;
mod folding;
mod input;
mod lanes;
mod merge;
mod null_aware;
mod partitioned;
mod replay;
mod run;
mod shuffle;
mod stats;
mod survey;

// Named here so that the model checker can compile `board` against its own mutex.
use std::sync::Mutex as BoardMutex;

pub(crate) use director::{Director, Inputs};
pub(crate) use input::panic_error;
pub(crate) use shuffle::Shuffle;
pub(crate) use stats::{INPUT_ROWS, Stats, Tap, costs};
pub(crate) use survey::{Findings, Survey, first_wave};
