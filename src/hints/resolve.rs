//! Which of the hints on the two sides of a join prevail.

use super::JoinHint;
use crate::side::{PerSide, Side};

/// A hint that reached a join.
pub(crate) struct Wish {
    pub side: Side,
    pub hint: JoinHint,
    pub text: String,
    /// Why it is ignored, if it is.
    pub ignored: Option<String>,
}

/// The hints that are in force.
#[derive(Default)]
pub(crate) struct Resolved {
    /// The hint that fixes the strategy, with its side and its text.
    pub strategy: Option<(JoinHint, Side, String)>,
    pub no_broadcast: PerSide<bool>,
}

/// Across sides the lowest rank wins. `SKEW` goes with any shuffle, and asks for one on its own.
fn rank(hint: &JoinHint) -> Option<u8> {
    match hint {
        JoinHint::Broadcast => Some(0),
        JoinHint::Merge => Some(1),
        JoinHint::ShuffleHash => Some(2),
        JoinHint::ShuffleReplicateNl => Some(3),
        JoinHint::Skew { .. } => Some(4),
        JoinHint::NoBroadcast => None,
    }
}

fn conflict(a: &JoinHint, b: &JoinHint) -> bool {
    use JoinHint::*;
    match (a, b) {
        (NoBroadcast, other) | (other, NoBroadcast) => *other == Broadcast,
        (Skew { .. }, Merge | ShuffleHash) | (Merge | ShuffleHash, Skew { .. }) => false,
        _ => a != b,
    }
}

/// Marks the wishes that lose. Each side's must be in order of precedence: outermost, or first
/// written, first. With both sides hinted alike, `smaller` is built.
pub(crate) fn resolve(wishes: &mut [Wish], smaller: Side) -> Resolved {
    for later in 0..wishes.len() {
        let (earlier, [wish, ..]) = wishes.split_at_mut(later) else { continue };
        let beats = |other: &&Wish| {
            other.ignored.is_none() && other.side == wish.side && conflict(&other.hint, &wish.hint)
        };
        if let Some(winner) = earlier.iter().find(beats) {
            wish.ignored.get_or_insert(format!("overridden by {}", winner.text));
        }
    }
    let standing = wishes.iter().filter(|wish| wish.ignored.is_none() && rank(&wish.hint).is_some());
    let winner = standing.min_by_key(|wish| (rank(&wish.hint), wish.side != smaller));
    let mut resolved = Resolved {
        strategy: winner.map(|wish| (wish.hint.clone(), wish.side, wish.text.clone())),
        ..Default::default()
    };
    for wish in wishes.iter_mut().filter(|wish| wish.ignored.is_none()) {
        match (&wish.hint, &resolved.strategy) {
            (JoinHint::NoBroadcast, _) => resolved.no_broadcast[wish.side] = true,
            (JoinHint::Broadcast | JoinHint::ShuffleHash, Some((hint, side, text)))
                if *hint == wish.hint && *side != wish.side =>
            {
                wish.ignored = Some(format!("overridden by {text}, whose side is the smaller"));
            }
            (loser, Some((hint, _, text))) if rank(loser) != rank(hint) && conflict(loser, hint) => {
                wish.ignored = Some(format!("overridden by {text}"));
            }
            _ => {}
        }
    }
    resolved
}
