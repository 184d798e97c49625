//! Salting: spreading a hot key's rows over many partitions of a shuffle.
//!
//! A [`KeySketch`] samples keys into a [`KeyProfile`]. [`SaltLayout::choose`] turns the profiles of
//! both sides into a grid of cells for each hot key, and [`salted_join`] builds the plan that routes
//! rows to those cells. Plan time, run time and the cluster all use these same three steps.

mod dealer;
mod exec;
mod layout;
mod place;
mod plan;
mod profile;
mod sampler;
mod sketch;

pub use exec::{ReplicateExec, SaltExec, SaltingExec};
pub(crate) use layout::{SaltLayout, Salting, is_copy};
pub(crate) use plan::salted_join;
pub use profile::KeyProfile;
pub(crate) use profile::KnownKeys;
pub(crate) use sampler::KeySampler;
pub(crate) use sketch::{KeySketch, sample};
