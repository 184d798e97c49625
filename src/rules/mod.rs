//! The optimizer rules: one file a rule, and what several of them need.

mod adaptive;
mod broadcast;
mod candidate;
mod cluster;
mod cluster_order;
mod estimate;
mod filter_pushdown;
mod fold;
mod graph;
mod grouping_sets;
mod hints;
mod key_filters;
mod markers;
mod null_safety;
mod order;
mod route;
mod session;
mod spill_scope;
mod split;
mod subqueries;
mod totals;
mod widen;

pub use adaptive::PlanAdaptiveJoin;
pub use broadcast::SelectBroadcastJoin;
#[cfg(feature = "distributed")]
pub(crate) use estimate::estimate;
pub use filter_pushdown::PushFiltersByPosition;
pub use fold::FoldJoins;
pub use graph::OrderJoins;
pub use grouping_sets::IsolateGroupingSets;
pub use hints::ApplyJoinHints;
pub use key_filters::PlaceKeyFilters;
pub use markers::{LowerMarkers, RaiseMarkers};
pub use null_safety::{HideNullSafeKeys, RestoreNullSafeKeys};
pub use order::KeepJoinOrder;
pub use spill_scope::PlaceSpillScope;
pub use split::SplitSkewedJoin;
pub(crate) use subqueries::Placeholder;
pub use subqueries::PlanSubqueryTests;
pub use totals::KeepFiltersAboveTotals;
