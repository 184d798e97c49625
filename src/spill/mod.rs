//! Living within a memory limit: measuring rows, reserving for them, and moving them to disk.

mod budget;
mod ceiling;
mod measure;
mod packed;
mod router;
mod scope;
mod sort_pool;
mod store;

pub(crate) use budget::{Budget, Lease};
pub(crate) use measure::{Footprint, Meter, Strings, detached, own_buffers, size_alone};
pub(crate) use router::{Router, Routes, Staging};
#[cfg(feature = "distributed")]
pub(crate) use scope::packed;
pub(crate) use scope::{join_context, query_context, sort_context, with_own_partitions};
pub(crate) use store::{Batches, Spilled, Store};
