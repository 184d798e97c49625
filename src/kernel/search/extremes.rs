//! Semi, anti and mark joins under one bound: a key's least and greatest value decide.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use arrow::array::ArrayRef;
use arrow::buffer::BooleanBuffer;
use datafusion::common::Result;
use datafusion::logical_expr::Operator;

use super::axes::{Axes, Limit};
use super::scale::Scale;
use crate::kernel::bits::Marks;
use crate::kernel::cpu::{PREFETCH_ROWS, prefetch};
use crate::kernel::table::{Chunks, Hits, Table};

/// The least and the greatest of some values.
struct Span([AtomicI64; 2]);

impl Span {
    fn new([least, greatest]: [i64; 2]) -> Self {
        Self([least.into(), greatest.into()])
    }

    /// Reads first, so that a hot key's cache line stays shared between cores.
    fn include(&self, value: i64) {
        let [least, greatest] = &self.0;
        if value < least.load(Relaxed) {
            least.fetch_min(value, Relaxed);
        }
        if value > greatest.load(Relaxed) {
            greatest.fetch_max(value, Relaxed);
        }
    }

    /// Whether `member <op> value` for some member.
    fn has(&self, op: Operator, value: i64) -> bool {
        let [least, greatest] = [0, 1].map(|end| self.0[end].load(Relaxed));
        least <= greatest
            && match op {
                Operator::Lt => least < value,
                Operator::LtEq => least <= value,
                Operator::Gt => greatest > value,
                Operator::GtEq => greatest >= value,
                _ => least != value || greatest != value,
            }
    }
}

/// For a table whose rows stay in input order. Spans are kept at the first row of each key.
pub(crate) struct Extremes {
    scale: Scale,
    limit: Limit,
    /// Of the build values, if the join keeps probe rows.
    built: Vec<Span>,
    /// Of the probe values so far, if the join keeps build rows.
    probed: Vec<Span>,
    /// The position of each build row, if the join keeps build rows.
    positions: Vec<i64>,
}

impl Extremes {
    /// `keeps` tells whether the matches of the build rows are wanted, then those of the probe rows.
    pub fn build(axes: Axes, columns: &[Chunks], table: &Table, keeps: (bool, bool)) -> Result<Self> {
        let (scale, mut positions) = axes.first.fit(columns)?;
        let (mut built, mut probed) = (Vec::new(), Vec::new());
        if keeps.1 {
            built.extend(positions.iter().map(|position| Span::new([*position; 2])));
            for alias in table.aliases() {
                let ([least, greatest], position) =
                    (&mut built[alias.first as usize].0, positions[alias.row as usize]);
                *least.get_mut() = position.min(*least.get_mut());
                *greatest.get_mut() = position.max(*greatest.get_mut());
            }
        }
        match keeps.0 {
            true => probed.resize_with(positions.len(), || Span::new([i64::MAX, i64::MIN])),
            false => positions = Vec::new(),
        }
        Ok(Self { scale, limit: axes.first.limits[0], built, probed, positions })
    }

    pub fn bytes(&self) -> usize {
        let spans = (self.built.len() + self.probed.len()) * size_of::<Span>();
        spans + size_of_val(&self.positions[..]) + self.scale.bytes()
    }

    /// Notes the hits' values and, if the join keeps probe rows, drops the hits that match nothing.
    pub fn probe(&self, columns: &[ArrayRef], hits: &mut Hits) -> Result<()> {
        self.limit.drop_nulls(columns, hits);
        let values = self.limit.of_hits(&self.scale, columns, hits)?;
        let span = |spans: &[Span], hit: usize| {
            hits.starts.get(hit + PREFETCH_ROWS).inspect(|ahead| prefetch(spans, **ahead as usize));
            hits.starts[hit] as usize
        };
        if !self.probed.is_empty() {
            values
                .iter()
                .enumerate()
                .for_each(|(hit, value)| self.probed[span(&self.probed, hit)].include(*value));
        }
        if !self.built.is_empty() {
            let matches = |hit: usize| self.built[span(&self.built, hit)].has(self.limit.op, values[hit]);
            let matching = BooleanBuffer::collect_bool(hits.len(), matches);
            hits.retain(&matching);
        }
        Ok(())
    }

    /// Marks the build rows that some probe row has matched.
    pub fn mark(&self, table: &Table, marks: &Marks) {
        let op = self.limit.op.swap().unwrap_or(self.limit.op);
        let firsts = (0..table.rows() as u32).map(|row| (row, row));
        for (row, first) in firsts.chain(table.aliases().iter().map(|alias| (alias.row, alias.first))) {
            if self.probed[first as usize].has(op, self.positions[row as usize]) {
                marks.set(row);
            }
        }
    }
}
