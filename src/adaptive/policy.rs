//! What the planner tells a join.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use serde::{Deserialize, Serialize};

use crate::config::SkewJoinConfig;
use crate::salt::{KeyProfile, Salting};
use crate::side::{PerSide, Side};
use crate::size::Size;

/// How a pair of shuffled partitions is joined.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Algorithm {
    Hash,
    SortMerge,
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

/// The choices made for a join at plan time, and the room left for choices at run time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub config: Arc<SkewJoinConfig>,
    /// What runs if the join shuffles.
    pub algorithm: Algorithm,
    pub estimates: PerSide<Estimate>,
    /// The side to read first, and to build if nothing speaks against it.
    pub first: Side,
    /// The most bytes of each side to broadcast; `None` if that side must not be.
    pub limits: PerSide<Option<usize>>,
    /// The side that each partition of a shuffled hash join must build.
    pub shuffle_build: Option<Side>,
    /// The hint that fixed the strategy, as written.
    pub hint: Option<String>,
    /// Whether that hint names the side to broadcast.
    pub forced: bool,
    /// Output partitions, unless the join is pinned to those of its inputs.
    pub partitions: usize,
    pub batch_size: usize,
    /// What is known beforehand about each side's keys.
    #[serde(skip)]
    pub known: PerSide<KeyProfile>,
    /// For a join whose last key is a salt.
    pub salting: Option<Salting>,
}

/// The side that is likely the smaller; the left if there is no telling.
pub(super) fn smaller_side(estimates: PerSide<Estimate>, config: &SkewJoinConfig) -> Side {
    let weights = estimates.map(|estimate| estimate.size.map(Size::weight));
    match (weights.left, weights.right) {
        (Some(left), Some(right)) if right < left => Side::Right,
        (None, Some(right)) if right <= config.broadcast_threshold.bytes().unwrap_or(0) => Side::Right,
        _ => Side::Left,
    }
}

impl Policy {
    /// A join that may become a broadcast of either side, as far as the settings allow.
    pub fn new(options: &ConfigOptions, algorithm: Algorithm, estimates: PerSide<Estimate>) -> Self {
        let config = SkewJoinConfig::of(options);
        Self {
            config: Arc::new(config.clone()),
            algorithm,
            estimates,
            first: smaller_side(estimates, config),
            limits: PerSide::from_fn(|_| config.switch_limit()),
            shuffle_build: None,
            hint: None,
            forced: false,
            partitions: options.execution.target_partitions,
            batch_size: options.execution.batch_size.get(),
            known: PerSide::default(),
            salting: None,
        }
    }

    /// Whether the join is sure to shuffle.
    pub fn must_shuffle(&self) -> bool {
        self.limits == PerSide::new(None, None)
    }

    /// The hint, if it asks for a broadcast.
    pub fn broadcast_hint(&self) -> Option<&str> {
        self.hint.as_deref().filter(|_| self.forced)
    }

    /// Whether the join could come to shuffle.
    pub fn may_shuffle(&self) -> bool {
        Side::BOTH.iter().all(|side| self.limits[*side] != Some(usize::MAX))
    }

    /// The policy of one partition of a shuffled hash join, which builds whatever it is given.
    pub fn pinned(&self, partitions: usize) -> Self {
        let share = |size: Size| Size { rows: size.rows / partitions, bytes: size.bytes / partitions };
        Self {
            estimates: self.estimates.map(|estimate| Estimate { size: estimate.size.map(share), ..estimate }),
            first: self.shuffle_build.unwrap_or(self.first),
            limits: PerSide::from_fn(|side| (self.shuffle_build != Some(side.other())).then_some(usize::MAX)),
            forced: false,
            partitions: 1,
            ..self.clone()
        }
    }
}
