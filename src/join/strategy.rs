//! What the planner tells a join about how to run.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use serde::{Deserialize, Serialize};

use crate::config::SkewJoinConfig;
use crate::report::Strategy;
use crate::side::{PerSide, Side};
use crate::size::Size;

/// The strategy at plan time, and the room that it leaves for choices at run time.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum PlannedStrategy {
    /// Broadcast the choice's first side, unless it proves too large.
    Broadcast(Choice),
    /// Broadcast whichever side proves the smaller, if it is small enough.
    Adaptive(Choice),
    /// Find the hot keys, then shuffle.
    Shuffle(Algorithm),
    /// The inputs are shuffled already: join each partition with its counterpart.
    Copartitioned(Algorithm),
    /// Broadcast the choice's first side, and let each partition probe it with just the same
    /// partition of the other side, in order.
    Lanes(Choice),
}

/// A strategy that depends on the sizes seen at run time.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Choice {
    /// The side to read first, and to build if nothing speaks against it.
    pub first: Side,
    pub limits: PerSide<Limit>,
    /// What runs if both sides pass their limits.
    pub otherwise: Algorithm,
}

impl Choice {
    /// Builds side `first` or, if it may `swap`, the smaller side; spills, and never shuffles.
    pub fn build(first: Side, swap: bool) -> Self {
        let other = if swap { Limit::Memory } else { Limit::Never };
        Self { first, limits: PerSide::with(first, Limit::Memory, other), otherwise: Algorithm::HASH }
    }
}

/// How much of a side may be broadcast.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Limit {
    Never,
    Bytes(usize),
    /// All of it. What memory can't hold is spilled.
    Memory,
}

impl Limit {
    /// The most that may be broadcast for any reason.
    pub fn cap(config: &SkewJoinConfig) -> Self {
        config.max_broadcast_size.map_or(Limit::Memory, Limit::Bytes)
    }

    /// The most that is broadcast on the strength of an estimate.
    pub fn planned(config: &SkewJoinConfig) -> Self {
        config.broadcast_threshold.bytes().map_or(Limit::Never, Limit::Bytes).min(Self::cap(config))
    }

    /// The most that a join may decide, on its own, to broadcast at run time.
    pub fn observed(config: &SkewJoinConfig) -> Self {
        let limit = match config.adaptive_broadcast_threshold {
            _ if !config.adaptive => Limit::Never,
            Some(threshold) => threshold.bytes().map_or(Limit::Never, Limit::Bytes),
            None => config.broadcast_threshold.bytes().map_or(Limit::Never, |_| Limit::Memory),
        };
        limit.min(Self::cap(config))
    }

    /// The same on a cluster, whose coordinator knows nothing of the workers' memory.
    pub fn observed_on_cluster(config: &SkewJoinConfig) -> Self {
        let auto = config.adaptive_broadcast_threshold.is_none();
        Self::observed(config).min(if auto { Limit::Bytes(64 << 20) } else { Limit::Memory })
    }

    /// Past this size, a copy for each of so many tasks moves more than a shuffle of both sides.
    pub fn cheaper_than_shuffle(self, other_side: Option<Size>, tasks: usize) -> Self {
        other_side.map_or(self, |other| self.min(Limit::Bytes(other.bytes / tasks.saturating_sub(1).max(1))))
    }

    pub fn admits(self, bytes: usize) -> bool {
        self >= Limit::Bytes(bytes)
    }
}

/// How a pair of shuffled partitions is joined.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Algorithm {
    /// Builds the side that a hint named, or else the smaller.
    Hash {
        build: Option<Side>,
    },
    SortMerge,
}

impl Algorithm {
    pub const HASH: Self = Algorithm::Hash { build: None };

    pub fn strategy(self) -> Strategy {
        match self {
            Algorithm::Hash { .. } => Strategy::ShuffledHash,
            Algorithm::SortMerge => Strategy::SortMerge,
        }
    }
}

/// The hint that a join follows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Hinted {
    /// One that fixed the strategy, as it was written.
    Fixed(String),
    NoBroadcast,
}

impl fmt::Display for Hinted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Hinted::Fixed(text) => text,
            Hinted::NoBroadcast => "NO_BROADCAST",
        })
    }
}

/// The expected size of an input.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Estimate {
    pub size: Option<Size>,
    /// Whether the statistics claim to know the row count.
    pub exact: bool,
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size {
            Some(size) => write!(f, "{}{size}", if self.exact { "" } else { "~" }),
            None => f.write_str("unknown"),
        }
    }
}

/// What the planner knew of a join.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Planning {
    pub config: Arc<SkewJoinConfig>,
    pub estimates: PerSide<Estimate>,
    pub hint: Option<Hinted>,
    /// Whether a `SKEW` hint asks for salting, which `skewjoin.adaptive` otherwise decides.
    pub has_skew_hint: bool,
    /// Output partitions, unless the strategy takes them from an input.
    pub partitions: usize,
    pub batch_size: usize,
}

impl Planning {
    pub fn new(options: &ConfigOptions, estimates: PerSide<Estimate>) -> Self {
        Self {
            config: Arc::new(SkewJoinConfig::of(options).clone()),
            estimates,
            hint: None,
            has_skew_hint: false,
            partitions: options.execution.target_partitions,
            batch_size: options.execution.batch_size.get(),
        }
    }

    /// The side that is likely the smaller; the left if there is no telling.
    pub fn smaller_side(&self) -> Side {
        let weights = self.estimates.map(|estimate| estimate.size.map(Size::weight));
        match (weights.left, weights.right) {
            (Some(left), Some(right)) if right < left => Side::Right,
            (None, Some(right)) if Limit::planned(&self.config).admits(right) => Side::Right,
            _ => Side::Left,
        }
    }

    /// What one of so many partitions can expect.
    pub fn share(&self, partitions: usize) -> Self {
        let share = |size: Size| Size { rows: size.rows / partitions, bytes: size.bytes / partitions };
        let estimates =
            self.estimates.map(|estimate| Estimate { size: estimate.size.map(share), ..estimate });
        Self { estimates, partitions: 1, hint: None, ..self.clone() }
    }

    /// The hint, if it fixed the strategy.
    pub fn fixing_hint(&self) -> Option<&Hinted> {
        self.hint.as_ref().filter(|hint| matches!(hint, Hinted::Fixed(_)))
    }
}
