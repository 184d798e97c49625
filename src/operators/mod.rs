//! The plan nodes: their properties, how they start, and what they report.

mod deliver;
mod display;
mod exec;
mod hint_notes;
mod join;
mod key_filter;
mod launch;
mod narrow;
mod reporting;
mod spill_scope;

pub use exec::{AdaptiveJoinExec, BroadcastHashJoinExec, JoinExec, ShuffleJoinExec};
pub use hint_notes::HintNotesExec;
pub(crate) use join::{Join, plan_shuffle};
pub use key_filter::KeyFilterExec;
pub use narrow::NarrowExec;
pub use spill_scope::SpillScopeExec;
