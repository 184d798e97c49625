//! The plan nodes: their properties, how they start, and what they report.

mod deliver;
mod display;
mod exec;
mod fold;
mod graph;
mod hint_notes;
mod join;
mod key_filter;
mod launch;
mod narrow;
mod reporting;
mod spill_scope;

pub use exec::{AdaptiveJoinExec, BroadcastHashJoinExec, JoinExec, ShuffleJoinExec};
pub use fold::FoldExec;
pub(crate) use graph::Graph;
pub use graph::JoinGraphExec;
pub use hint_notes::HintNotesExec;
pub(crate) use join::{Join, plan_shuffle};
pub use key_filter::KeyFilterExec;
pub use narrow::NarrowExec;
pub use spill_scope::SpillScopeExec;

/// Whether the node is a single join of ours, or a graph of them.
pub(crate) fn is_our_join(plan: &crate::join::Plan) -> bool {
    Join::of(plan.as_ref()).is_some() || plan.is::<JoinGraphExec>()
}
