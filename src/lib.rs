#![cfg_attr(feature = "sql", doc = include_str!("../README.md"))]
#![cfg_attr(not(feature = "sql"), doc = "Adaptive, skew-proof joins for Apache DataFusion.")]

#[cfg(feature = "proto")]
mod codec;
mod config;
mod diagnose;
#[cfg(feature = "distributed")]
mod distributed;
mod driver;
mod filters;
mod fold;
mod graph;
mod hints;
mod join;
mod kernel;
mod operators;
mod report;
mod rules;
mod salt;
mod session;
mod side;
mod size;
mod spill;
#[cfg(feature = "sql")]
mod sql;

#[cfg(feature = "proto")]
pub use codec::SkewJoinCodec;
pub use config::{MachineMemory, SkewJoinConfig, Threshold};
pub use diagnose::{Diagnosis, diagnose, join_reports};
#[cfg(feature = "distributed")]
pub use distributed::SkewJoinClusterExt;
pub use hints::{JoinHint, broadcast, hint};
pub use operators::{
    AdaptiveJoinExec, BroadcastHashJoinExec, FoldExec, HintNotesExec, JoinExec, JoinGraphExec, KeyFilterExec,
    NarrowExec, ShuffleJoinExec, SpillScopeExec,
};
pub use report::{
    FoldReport, HotKey, InputReport, JoinReport, OrderReport, PartitionReport, PruningReport, SaltingReport,
    Strategy, TaskReport,
};
pub use rules::{
    ApplyJoinHints, FoldJoins, HideNullSafeKeys, IsolateGroupingSets, KeepFiltersAboveTotals, KeepJoinOrder,
    LowerMarkers, OrderJoins, PlaceKeyFilters, PlaceSpillScope, PlanAdaptiveJoin, PlanSubqueryTests,
    PushFiltersByPosition, RaiseMarkers, RestoreNullSafeKeys, SelectBroadcastJoin, SplitSkewedJoin,
};
pub use salt::{KeyProfile, ReplicateExec, SaltExec, SaltingExec};
pub use session::{SkewJoinContext, SkewJoinExt};
pub use side::{PerSide, Side};
pub use size::{Size, parse_bytes};
#[cfg(feature = "sql")]
pub use sql::TableHints;

/// The traits and functions that most programs need.
pub mod prelude {
    pub use crate::{JoinHint, SkewJoinContext, SkewJoinExt, broadcast, hint};
}

/// Compiles the Rust in the manual.
#[cfg(all(doctest, feature = "sql", feature = "distributed"))]
#[doc = concat!(include_str!("../docs/hints.md"), include_str!("../docs/cluster.md"))]
struct Manual;
