//! The operator that chooses the order of its joins while it runs.

mod exec;
mod reporting;
mod run;

pub(crate) use exec::Graph;
pub use exec::JoinGraphExec;
