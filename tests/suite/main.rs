//! The integration tests: one binary, a module a topic.

#[cfg(all(feature = "cli", feature = "distributed"))]
mod cluster;
#[cfg(feature = "proto")]
mod codec;
mod docs;
mod execution;
mod faults;
mod folding;
mod hints;
#[path = "../common/join_pool.rs"]
mod join_pool;
#[cfg(all(feature = "cli", unix))]
mod limits;
mod many_cores;
mod neighbours;
mod not_in;
#[cfg(feature = "cli")]
mod object_store;
mod order;
mod plans;
mod property;
mod reordering;
mod reports;
mod salting;
mod schedules;
mod search;
mod settings;
mod sharing;
#[cfg(feature = "cli")]
mod shell;
#[cfg(feature = "cli")]
mod shell_data;
#[cfg(feature = "cli")]
mod shell_reports;
mod slt;
mod source;
mod spilling;
mod strategies;
mod stress;
mod support;
mod types;
mod using;
