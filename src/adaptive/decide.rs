//! From what has been seen of the inputs to what happens next. No state, no I/O.

use super::policy::Policy;
use crate::side::{PerSide, Side};
use crate::size::{Size, human_bytes};

/// What has been read of one input.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Seen {
    pub size: Size,
    pub ended: bool,
    /// Its rows were moved to disk to make room for the other side.
    pub spilled: bool,
}

/// The state of the memory pool.
#[derive(Debug, Clone, Copy)]
pub(super) struct Room {
    /// The most that this join may hold.
    pub ceiling: usize,
    /// The pool turned down the latest request.
    pub refused: bool,
    pub can_spill: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    /// Read a side until it ends, or its size passes either bound.
    Read {
        side: Side,
        weight: usize,
        bytes: usize,
    },
    /// Move what was read of a side to disk.
    Spill(Side),
    Broadcast(Side, String),
    Partitioned(Side, String),
    Shuffle(String),
}

/// The least that a side is read at a time.
const STEP_BYTES: usize = 1 << 20;

pub(super) fn decide(policy: &Policy, seen: PerSide<Seen>, room: Room) -> Next {
    let (first, second) = (policy.first, policy.first.other());
    let allowed = |side: Side| policy.limits[side].is_some_and(|limit| seen[side].size.bytes <= limit);
    let mut candidates: Vec<Side> = [first, second].into_iter().filter(|side| allowed(*side)).collect();
    let Some(&preferred) = candidates.first() else { return Next::Shuffle(why_shuffle(policy)) };
    // Without a disk, rows read from the other side could only take the room that the build needs.
    let cramped = !room.can_spill && room.ceiling < usize::MAX;
    candidates.retain(|side| !seen[*side].spilled && (*side == preferred || !cramped));

    let weight = |side: Side| seen[side].size.weight();
    let ended = candidates.iter().copied().filter(|side| seen[*side].ended).min_by_key(|side| weight(*side));
    let Some(likely) = ended.or(candidates.first().copied()) else {
        return Next::Partitioned(preferred, why_partitioned(preferred, room));
    };
    let other = seen[likely.other()];
    let held = if other.spilled { 0 } else { other.size.bytes };
    let peak = seen[likely].size.build_peak();
    if room.refused || room.can_spill && peak.saturating_add(held) > room.ceiling {
        return match held > 0 && room.can_spill {
            true => Next::Spill(likely.other()),
            false => Next::Partitioned(likely, why_partitioned(likely, room)),
        };
    }
    if ended.is_some() {
        return Next::Broadcast(likely, why_broadcast(policy, seen, likely));
    }

    // A build's peak is under three times its weight, so this step can't overshoot the ceiling far.
    let affordable = |side: Side| weight(side).saturating_add((room.ceiling.saturating_sub(peak + held)) / 3);
    let read = |side: Side, until: usize| Next::Read {
        side,
        weight: if room.can_spill { until.min(affordable(side)) } else { until },
        bytes: policy.limits[side].unwrap_or(0),
    };
    if candidates.len() == 1 {
        return read(likely, usize::MAX);
    }
    let head_start = head_start(policy, room);
    if weight(first) <= head_start {
        return read(first, head_start);
    }
    // The sides leapfrog, so the one that ends is never much larger than the other.
    let behind = if weight(second) < weight(first) { second } else { first };
    let lead = weight(behind.other());
    read(behind, lead + if behind == first { (lead / 4).max(STEP_BYTES) } else { 0 })
}

/// How much of the first side to read before looking at the second, whose scan could still be
/// pruned by the first one's keys.
fn head_start(policy: &Policy, room: Room) -> usize {
    let small = policy.config.broadcast_threshold.bytes().unwrap_or(0).max(STEP_BYTES);
    let (first, second) = policy.estimates.split(policy.first);
    let known = second.size.filter(|_| second.exact).map_or(0, Size::weight);
    // With both counts exact, only the widths of strings can be off.
    let known = if first.exact { known.saturating_mul(2) } else { known };
    small.saturating_mul(3).min(room.ceiling / 8).max(known)
}

fn why_broadcast(policy: &Policy, seen: PerSide<Seen>, build: Side) -> String {
    let (size, other) = (human_bytes(seen[build].size.bytes), build.other());
    match policy.broadcast_hint() {
        Some(hint) => format!("hint {hint}"),
        _ if build == policy.first => format!("the {build} side ended at {size}"),
        _ => format!("the {build} side ended at {size} and the {other} side was larger than expected"),
    }
}

fn why_partitioned(build: Side, room: Room) -> String {
    match room.refused {
        true => format!("the memory pool refused to hold the {build} side"),
        false => format!(
            "the {build} side doesn't fit in the {} that the memory pool can spare",
            human_bytes(room.ceiling)
        ),
    }
}

fn why_shuffle(policy: &Policy) -> String {
    let limit = Side::BOTH.into_iter().filter_map(|side| policy.limits[side]).max();
    match (limit, &policy.hint) {
        (None, Some(hint)) => format!("hint {hint}"),
        (None, None) => "broadcast is off".to_owned(),
        (Some(limit), _) if Some(limit) == policy.config.max_broadcast_size => {
            format!("too large for skewjoin.max_broadcast_size ({})", human_bytes(limit))
        }
        (Some(limit), _) => format!("no side is within the broadcast threshold ({})", human_bytes(limit)),
    }
}
