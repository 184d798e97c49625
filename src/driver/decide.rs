//! From what has been seen of the inputs to what happens next. No state, no I/O.

use crate::join::{Choice, Limit, Planning};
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
        limit: Limit,
    },
    /// Move what was read of a side to disk.
    Spill(Side),
    Broadcast(Side, String),
    Partitioned(Side, String),
    Shuffle(String),
}

/// The least that a side is read at a time.
const STEP_BYTES: usize = 1 << 20;

pub(super) fn decide(choice: &Choice, planning: &Planning, seen: PerSide<Seen>, room: Room) -> Next {
    let despite = |why: String| match planning.fixing_hint() {
        Some(hint) => format!("fell back despite hint {hint}: {why}"),
        None => why,
    };
    let (first, second) = (choice.first, choice.first.other());
    let allowed = |side: Side| choice.limits[side].admits(seen[side].size.bytes);
    let mut candidates: Vec<Side> = [first, second].into_iter().filter(|side| allowed(*side)).collect();
    let Some(&preferred) = candidates.first() else {
        return Next::Shuffle(despite(why_shuffle(choice, planning)));
    };
    // Without a disk, rows read from the other side could only take the room that the build needs.
    let cramped = !room.can_spill && room.ceiling < usize::MAX;
    candidates.retain(|side| !seen[*side].spilled && (*side == preferred || !cramped));

    let weight = |side: Side| seen[side].size.weight();
    let ended = candidates.iter().copied().filter(|side| seen[*side].ended).min_by_key(|side| weight(*side));
    let Some(likely) = ended.or(candidates.first().copied()) else {
        return Next::Partitioned(preferred, despite(why_partitioned(preferred, room)));
    };
    let other = seen[likely.other()];
    let held = if other.spilled { 0 } else { other.size.bytes };
    let peak = seen[likely].size.build_peak();
    if room.refused || room.can_spill && peak.saturating_add(held) > room.ceiling {
        return match held > 0 && room.can_spill {
            true => Next::Spill(likely.other()),
            false => Next::Partitioned(likely, despite(why_partitioned(likely, room))),
        };
    }
    if ended.is_some() {
        return Next::Broadcast(likely, why_broadcast(choice, planning, seen, likely));
    }

    // A build's peak is under three times its weight, so this step can't overshoot the ceiling far.
    let affordable = |side: Side| weight(side).saturating_add((room.ceiling.saturating_sub(peak + held)) / 3);
    let read = |side: Side, until: usize| Next::Read {
        side,
        weight: if room.can_spill { until.min(affordable(side)) } else { until },
        limit: choice.limits[side],
    };
    if candidates.len() == 1 {
        return read(likely, usize::MAX);
    }
    let head_start = head_start(first, planning, room);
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
fn head_start(first: Side, planning: &Planning, room: Room) -> usize {
    let small = planning.config.broadcast_threshold.bytes().unwrap_or(0).max(STEP_BYTES);
    let (first, second) = planning.estimates.split(first);
    let known = second.size.filter(|_| second.exact).map_or(0, Size::weight);
    // With both counts exact, only the widths of strings can be off.
    let known = if first.exact { known.saturating_mul(2) } else { known };
    small.saturating_mul(3).min(room.ceiling / 8).max(known)
}

fn why_broadcast(choice: &Choice, planning: &Planning, seen: PerSide<Seen>, build: Side) -> String {
    let (size, other) = (human_bytes(seen[build].size.bytes), build.other());
    match planning.fixing_hint() {
        Some(hint) => format!("hint {hint}"),
        _ if build == choice.first => format!("the {build} side ended at {size}"),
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

fn why_shuffle(choice: &Choice, planning: &Planning) -> String {
    match choice.limits.left.max(choice.limits.right) {
        Limit::Bytes(limit) if Some(limit) == planning.config.max_broadcast_size => {
            format!("too large for skewjoin.max_broadcast_size ({})", human_bytes(limit))
        }
        Limit::Bytes(limit) => format!("no side is within the broadcast threshold ({})", human_bytes(limit)),
        Limit::Never | Limit::Memory => "broadcast is off".to_owned(),
    }
}
