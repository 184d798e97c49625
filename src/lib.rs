#![cfg_attr(feature = "sql", doc = include_str!("../README.md"))]
#![cfg_attr(not(feature = "sql"), doc = "Adaptive, skew-proof joins for Apache DataFusion.")]

mod adaptive;
#[cfg(feature = "proto")]
mod codec;
mod columns;
mod config;
mod diagnose;
#[cfg(feature = "distributed")]
mod distributed;
mod hints;
mod kernel;
mod report;
mod rules;
mod salt;
mod session;
mod side;
mod size;
#[cfg(feature = "sql")]
mod sql;

pub use adaptive::{AdaptiveJoinExec, BroadcastHashJoinExec, JoinExec, KeyFilterExec, ShuffleJoinExec, kind};
#[cfg(feature = "proto")]
pub use codec::SkewJoinCodec;
pub use config::{SkewJoinConfig, Threshold};
pub use diagnose::{diagnose, join_reports};
#[cfg(feature = "distributed")]
pub use distributed::SkewJoinClusterExt;
pub use hints::{JoinHint, broadcast, hint};
pub use report::{HotKey, InputReport, JoinReport, PartitionReport, SaltingReport, Strategy, TaskReport};
pub use rules::{
    ApplyJoinHints, HintNotesExec, PlaceKeyFilters, PlanAdaptiveJoin, SelectBroadcastJoin, SplitSkewedJoin,
};
pub use salt::{KeyProfile, ReplicateExec, SaltExec, SaltingExec, step};
pub use session::{SkewJoinContext, SkewJoinExt};
pub use side::{PerSide, Side};
pub use size::{Size, parse_bytes};

/// The traits and functions that most programs need.
pub mod prelude {
    pub use crate::{JoinHint, SkewJoinContext, SkewJoinExt, broadcast, hint};
}

/// Compiles the Rust in the manual.
#[cfg(all(doctest, feature = "sql", feature = "distributed"))]
#[doc = concat!(include_str!("../docs/hints.md"), include_str!("../docs/cluster.md"))]
struct Manual;
