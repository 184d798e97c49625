//! The hints, and giving one to a `DataFrame`.

use std::fmt;

use datafusion::common::{Result, ScalarValue};
use datafusion::dataframe::DataFrame;

use super::Marker;

/// How to run the nearest join above a relation. A hint never changes the rows.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum JoinHint {
    /// Broadcast this side, whatever its size, while memory lasts.
    Broadcast,
    /// Shuffle, sort and merge.
    Merge,
    /// Shuffle, and build this side in each partition.
    ShuffleHash,
    /// A nested loop; for inner joins only.
    ShuffleReplicateNl,
    /// Never broadcast this side.
    NoBroadcast,
    /// Shuffle, and salt this side's hot keys.
    Skew {
        /// The key columns. If empty, those of the join.
        columns: Vec<String>,
        /// The hot keys, each with a value for every column. If empty, they are found by sampling.
        keys: Vec<Vec<ScalarValue>>,
    },
}

impl fmt::Display for JoinHint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            JoinHint::Broadcast => "BROADCAST",
            JoinHint::Merge => "MERGE",
            JoinHint::ShuffleHash => "SHUFFLE_HASH",
            JoinHint::ShuffleReplicateNl => "SHUFFLE_REPLICATE_NL",
            JoinHint::NoBroadcast => "NO_BROADCAST",
            JoinHint::Skew { .. } => "SKEW",
        })
    }
}

/// Marks `relation` as the side to broadcast in the join that it is used in.
pub fn broadcast(relation: DataFrame) -> Result<DataFrame> {
    hint(relation, JoinHint::Broadcast)
}

/// Gives a hint for the join that `relation` is used in.
pub fn hint(relation: DataFrame, hint: JoinHint) -> Result<DataFrame> {
    let text = hint.to_string();
    let (state, plan) = relation.into_parts();
    Ok(DataFrame::new(state, Marker::hint(hint, text)?.attach(plan)?))
}
