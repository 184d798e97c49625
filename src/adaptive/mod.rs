//! The join operators and the driver that they share.
//!
//! A running join has one director ([`director`]): plain async code that observes the inputs,
//! picks a strategy, builds tables and posts rounds of work on a [`share::Board`]. Each output
//! partition is a worker ([`run`]) that claims work from the board and emits what comes of it.

mod decide;
mod director;
mod display;
mod dynamic_filter;
mod exec;
mod input;
mod key_filter;
mod launch;
mod memory;
mod not_in;
mod partitioned;
mod policy;
mod pushdown;
mod reporting;
mod router;
mod run;
mod share;
mod shuffle;
mod stats;
mod store;

// Named here so that the model checker can compile `share` against its own mutex.
use std::sync::Mutex as BoardMutex;

pub use exec::{AdaptiveJoinExec, BroadcastHashJoinExec, JoinExec, ShuffleJoinExec, kind};
pub(crate) use exec::{Join, as_join, supported};
pub use key_filter::KeyFilterExec;
pub(crate) use policy::{Algorithm, Estimate, Policy};
pub(crate) use shuffle::{as_sort_merge, can_sort_merge, has_float_key, shuffle_join};
