//! Which keys to salt, and into how many cells.
//!
//! A hot key gets a grid: its left rows are dealt over the grid's rows and copied along them, and
//! its right rows likewise over the columns, so each pair meets in exactly one cell.

use arrow::array::{Array, ArrayRef};
use arrow::compute::interleave;
use datafusion::common::Result;
use foldhash::{HashMap, HashMapExt};
use serde::{Deserialize, Serialize};

use super::place::Placer;
use super::plan::shuffled_types;
use super::profile::{KeyProfile, identities};
use crate::config::SkewJoinConfig;
use crate::join::{JoinDefinition, Planning};
use crate::report::SaltingReport;
use crate::side::{PerSide, Side};

/// A key is hot above this much of one partition's fair share, and is cut into cells no larger.
const CELL_SHARE: f64 = 0.1;

/// A key with fewer input and output rows isn't worth salting, unless a setting says otherwise.
const MIN_ROWS: f64 = 1024.0;

const MAX_HOT_KEYS: usize = 4096;

/// The salt of every key that isn't hot.
pub(super) const COLD: u32 = 0;

/// Set in the salts that spread NULL keys, and in no cell's.
pub(super) const NULL_SALTS: u32 = 1 << 31;

/// The bit of a salt that is set where a row of `side` is a copy, not the original.
pub(super) fn copy_bit(side: Side) -> u32 {
    PerSide::new(1, 2)[side]
}

pub(crate) fn is_copy(salt: u32, side: Side) -> bool {
    salt & copy_bit(side) != 0
}

/// The cells of one hot key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Grid {
    /// Over how many lines each side's rows are dealt.
    pub(super) lines: PerSide<usize>,
    /// The salt of each cell, left line by left line.
    pub(super) salts: Vec<u32>,
}

impl Grid {
    /// The salts for the rows of `side` on one of its lines: the original's, then the copies'.
    pub(super) fn line(&self, side: Side, line: usize) -> impl Iterator<Item = u32> {
        (0..self.lines[side.other()]).map(move |across| {
            let at = PerSide::with(side, line, across);
            self.salts[at.left * self.lines.right + at.right]
        })
    }
}

/// What the join above a shuffle knows of its salt.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Salting {
    pub report: SaltingReport,
    /// Whether the last column, and the last key, of both inputs is a salt.
    pub has_column: bool,
    /// On this many partitions, no two cells of a key share one.
    placed_on: Option<usize>,
}

impl Salting {
    fn none(why: impl Into<String>) -> Self {
        Self {
            report: SaltingReport { unsplit: Some(why.into()), ..Default::default() },
            ..Default::default()
        }
    }

    /// `Some` if nothing may be salted, whatever the keys.
    pub fn ruled_out(config: &SkewJoinConfig, partitions: usize) -> Option<Self> {
        match (config.skew_split, partitions) {
            (false, _) => Some(Self::none("skewjoin.skew_split is off")),
            (_, 1) => Some(Self::none("there is only one partition")),
            _ => None,
        }
    }

    /// The same for a join that would have to hold its inputs back to find the keys.
    pub fn ruled_out_while_running(planning: &Planning) -> Option<Self> {
        let is_fixed = !planning.config.adaptive && !planning.has_skew_hint;
        Self::ruled_out(&planning.config, planning.partitions)
            .or_else(|| is_fixed.then(|| Self::none("skewjoin.adaptive is off")))
    }

    /// Whether rows with equal keys in one partition always have equal salts, so that the join
    /// needn't compare them.
    pub fn is_implied_on(&self, partitions: usize) -> bool {
        self.has_column && self.placed_on == Some(partitions)
    }
}

/// The hot keys of a join and their cells. It never changes once rows are routed by it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct SaltLayout {
    /// The columns of the hot keys.
    #[serde(skip)]
    pub keys: Vec<ArrayRef>,
    pub(super) grids: Vec<Grid>,
    /// For each key, whether two NULLs match.
    pub(super) null_safe: Vec<bool>,
    pub salting: Salting,
}

/// One key, as both profiles see it.
struct Key {
    /// Where to find its value.
    example: (Side, usize),
    rows: PerSide<f64>,
    reliable: PerSide<bool>,
    /// The pairs that it is expected to produce or test.
    pairs: f64,
}

impl Key {
    fn input(&self) -> f64 {
        self.rows.left + self.rows.right
    }
}

/// The rows that go into a join and the pairs that come of them.
struct Totals {
    input: f64,
    pairs: f64,
}

impl Totals {
    /// The shares of all input and of all pairs that one cell of a key gets.
    fn shares(&self, key: &Key, lines: PerSide<usize>) -> (f64, f64) {
        let lines = lines.map(|lines| lines as f64);
        let input = key.rows.left / lines.left + key.rows.right / lines.right;
        (input / self.input, key.pairs / (lines.left * lines.right) / self.pairs)
    }

    fn share(&self, key: &Key, lines: PerSide<usize>) -> f64 {
        let (input, pairs) = self.shares(key, lines);
        input.max(pairs)
    }

    fn load(&self, key: &Key, lines: PerSide<usize>) -> f64 {
        let (input, pairs) = self.shares(key, lines);
        input + pairs
    }
}

const WHOLE: PerSide<usize> = PerSide { left: 1, right: 1 };

impl SaltLayout {
    /// A shuffle on the keys alone.
    pub fn plain(salting: Salting) -> Self {
        Self { salting, ..Default::default() }
    }

    /// Lays out a shuffle into `partitions`. The profiles' columns must be the join's keys.
    pub fn choose(
        join: &JoinDefinition,
        profiles: PerSide<KeyProfile>,
        config: &SkewJoinConfig,
        partitions: usize,
    ) -> Result<Self> {
        let types = shuffled_types(join)?;
        let profiles =
            PerSide::try_from_fn(|side| profiles[side].arranged(types.iter().cloned().enumerate()))?;
        let (emit, residual) = (join.emit(), join.condition.filter.is_some());
        let null_safe = join.condition.null_safety();
        let (keys, rare_rows) = merge(&profiles, &null_safe, emit.pairs || residual)?;
        let size = profiles.left.size + profiles.right.size;
        let totals = Totals {
            input: size.rows.max(1) as f64,
            pairs: keys.iter().fold(rare_rows, |pairs, key| pairs + key.pairs).max(1.0),
        };

        let is_hot = |key: &Key| {
            let (rows, fair) = (key.input().max(key.pairs), 1.0 / partitions as f64);
            let share = totals.share(key, WHOLE);
            // What its partition would hold, and what the median one would, as shares.
            let median = (1.0 - share).max(0.0) * fair;
            let large = match config.skew_min_bytes {
                Some(bytes) => (median + share) * size.bytes as f64 > bytes as f64 && rows > 1.0,
                None => rows >= MIN_ROWS,
            };
            (key.reliable.left || key.reliable.right)
                && share > CELL_SHARE * fair
                && large
                && config.skew_factor.is_none_or(|factor| median + share > factor * median)
        };
        let nulls = PerSide::from_fn(|side| profiles[side].null_rows(&null_safe));
        let null_key =
            Key { example: (Side::Left, 0), rows: nulls, reliable: PerSide::new(true, true), pairs: 0.0 };
        let mut report = SaltingReport { spreads_nulls: is_hot(&null_key), ..Default::default() };

        let (mut hot, mut cold): (Vec<Key>, Vec<Key>) = keys.into_iter().partition(is_hot);
        hot.sort_by(|a, b| totals.share(b, WHOLE).total_cmp(&totals.share(a, WHOLE)));
        cold.extend(hot.drain(MAX_HOT_KEYS.min(hot.len())..));
        // A copy's verdict on a row is final only if the row's matches don't depend on the cell.
        let may_copy = PerSide::from_fn(|side| {
            if emit.pairs { !(residual && emit.preserves(side)) } else { !emit.outputs(side) }
        });
        let mut split = Vec::new();
        for key in hot {
            let described = profiles[key.example.0].describe(key.example.1);
            match shape(&key, &totals, may_copy, partitions) {
                Some(lines) => {
                    report.hottest.extend((split.len() < 3).then_some(described));
                    split.push((key, lines));
                }
                None => {
                    let why = if emit.pairs {
                        "an outer join with a residual filter can't copy its preserved side"
                    } else {
                        "this join can't copy the side that it outputs"
                    };
                    report.unsplit.get_or_insert(format!("{described}: {why}"));
                    cold.push(key);
                }
            }
        }
        report.salted_keys = split.len();
        if split.is_empty() && !report.spreads_nulls {
            return Ok(Self::plain(Salting::none(report.unsplit.unwrap_or("no key is hot".to_owned()))));
        }

        let mut placer = Placer::new(partitions);
        placer.add_cold(&values(&profiles, cold.iter())?, cold.iter().map(|key| totals.load(key, WHOLE)))?;
        split.sort_by(|(a, a_lines), (b, b_lines)| {
            totals.load(b, *b_lines).total_cmp(&totals.load(a, *a_lines))
        });
        let keys = values(&profiles, split.iter().map(|(key, _)| key))?;
        let place = |(row, (key, lines)): (usize, &(Key, PerSide<usize>))| {
            placer.place(&keys, row, *lines, totals.load(key, *lines))
        };
        let grids = split.iter().enumerate().map(place).collect::<Result<_>>()?;
        let salting =
            Salting { report, has_column: true, placed_on: placer.is_exact().then_some(partitions) };
        Ok(Self { keys, grids, null_safe, salting })
    }

    /// Whether any row of `side` is copied.
    pub(super) fn copies(&self, side: Side) -> bool {
        self.grids.iter().any(|grid| grid.lines[side.other()] > 1)
    }
}

/// The keys that can match and that either profile repeats; and the rows of all others that can
/// match, which are too many to weigh one by one and spread evenly anyway.
fn merge(profiles: &PerSide<KeyProfile>, null_safe: &[bool], pairs: bool) -> Result<(Vec<Key>, f64)> {
    let identities = PerSide::try_from_fn(|side| identities(&profiles[side].keys))?;
    let can_match = |side: Side, index: usize| !profiles[side].has_null(index, null_safe);
    let mut keys: Vec<Key> = Vec::new();
    let mut positions = HashMap::new();
    for side in Side::BOTH {
        for index in (0..profiles[side].repeated()).filter(|index| can_match(side, *index)) {
            positions.entry(identities[side][index]).or_insert_with(|| {
                let (rows, reliable) = Default::default();
                keys.push(Key { example: (side, index), rows, reliable, pairs: 0.0 });
                keys.len() - 1
            });
        }
    }
    let mut rare_rows = 0.0;
    for side in Side::BOTH {
        let profile = &profiles[side];
        for (index, identity) in
            identities[side].iter().enumerate().filter(|(index, _)| can_match(side, *index))
        {
            let Some(position) = positions.get(identity) else {
                rare_rows += profile.counts[index];
                continue;
            };
            let key = &mut keys[*position];
            (key.rows[side], key.reliable[side]) = (profile.counts[index], profile.is_reliable(index));
            if key.rows[side] > key.rows[side.other()] {
                key.example = (side, index);
            }
        }
    }
    for key in &mut keys {
        // A key that a sample saw once or twice is most likely just one of many single rows.
        key.pairs = match key.reliable.left && key.reliable.right && pairs {
            true => key.rows.left * key.rows.right,
            false => key.rows.left.max(key.rows.right),
        };
    }
    Ok((keys, rare_rows))
}

/// The grid that copies the fewest rows, or `None` if no allowed grid would lighten the key.
fn shape(key: &Key, totals: &Totals, may_copy: PerSide<bool>, partitions: usize) -> Option<PerSide<usize>> {
    let whole = totals.share(key, WHOLE);
    let cells = ((whole * partitions as f64 / CELL_SHARE).ceil() as usize).clamp(2, partitions);
    let shapes =
        (1..=cells).filter(|left| cells.is_multiple_of(*left)).map(|left| PerSide::new(left, cells / left));
    let allowed =
        shapes.filter(|lines| Side::BOTH.iter().all(|side| lines[*side] == 1 || may_copy[side.other()]));
    let best = allowed.min_by(|a, b| totals.shares(key, *a).0.total_cmp(&totals.shares(key, *b).0))?;
    (totals.share(key, best) < whole * 0.8).then_some(best)
}

fn values<'a>(profiles: &PerSide<KeyProfile>, keys: impl Iterator<Item = &'a Key>) -> Result<Vec<ArrayRef>> {
    let sides: Vec<Side> = Side::BOTH.into_iter().filter(|side| !profiles[*side].keys.is_empty()).collect();
    let places: Vec<(usize, usize)> =
        keys.map(|key| (usize::from(key.example.0 != sides[0]), key.example.1)).collect();
    let column = |i: usize| {
        let arrays: Vec<&dyn Array> = sides.iter().map(|side| profiles[*side].keys[i].as_ref()).collect();
        Ok(interleave(&arrays, &places)?)
    };
    (0..profiles[sides[0]].keys.len()).map(column).collect()
}
