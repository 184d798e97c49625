//! The optimizer rules: one file a rule, and what several of them need.

mod adaptive;
mod broadcast;
mod candidate;
mod cluster;
mod estimate;
mod hint_notes;
mod hints;
mod key_filters;
mod markers;
mod nested_loop;
mod not_in;
mod resolve;
mod split;

pub use adaptive::PlanAdaptiveJoin;
pub use broadcast::SelectBroadcastJoin;
#[cfg(feature = "distributed")]
pub(crate) use estimate::estimate;
pub use hint_notes::HintNotesExec;
pub use hints::ApplyJoinHints;
pub use key_filters::PlaceKeyFilters;
pub(crate) use markers::{LowerMarkers, RaiseMarkers};
pub(crate) use not_in::RewriteNotIn;
pub use split::SplitSkewedJoin;
