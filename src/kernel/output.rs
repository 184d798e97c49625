//! Gathering the columns of output rows from the table and a probe batch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use datafusion::common::Result;

use super::bits::positions;
use super::gather::{Pick, batch_of, gather};
use super::probe::Prober;
use super::table::Table;
use crate::join::Keep;
use crate::side::Side;

/// Where a column of the output, or of a residual filter, comes from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// A column of the table.
    Build(usize),
    /// A column of the probe batch, or one of the values computed for it.
    Probe(usize),
    Mark,
}

/// Some rows of the table beside as many rows of a probe batch.
pub(super) struct Sources<'a> {
    table: &'a Table,
    pub batch: &'a [ArrayRef],
    pub build: Pick<'a>,
    pub probe: Pick<'a>,
    mark: Option<&'a BooleanBuffer>,
}

impl Sources<'_> {
    pub fn columns<'s>(&self, sources: impl IntoIterator<Item = &'s Source>) -> Result<Vec<ArrayRef>> {
        let column = |source: &Source| match *source {
            Source::Build(index) => self.table.column(index).gather(&self.build),
            Source::Probe(index) => gather(&self.batch[index], &self.probe),
            Source::Mark => {
                let mark = self.mark.expect("a mark join emits whole rows, with their marks");
                Ok(Arc::new(BooleanArray::new(mark.clone(), None)) as _)
            }
        };
        sources.into_iter().map(column).collect()
    }
}

impl Prober {
    pub(super) fn sources<'a>(
        &'a self,
        batch: &'a [ArrayRef],
        build: Pick<'a>,
        probe: Pick<'a>,
    ) -> Sources<'a> {
        Sources { table: &self.table, batch, build, probe, mark: None }
    }

    /// Emits rows of `side`, from row `first` on, as its [`Keep`] says.
    pub(super) fn push_kept(
        &self,
        side: Side,
        batch: &[ArrayRef],
        first: u32,
        matched: &BooleanBuffer,
        out: &mut Vec<RecordBatch>,
    ) -> Result<()> {
        self.tally.matched[side].fetch_add(matched.count_set_bits(), Relaxed);
        let kept = match self.emit.keep[side] {
            Some(Keep::Matched) => matched.clone(),
            Some(Keep::Unmatched) => !matched,
            Some(Keep::Marked) => BooleanBuffer::new_set(matched.len()),
            Some(Keep::Counted) | None => return Ok(()),
        };
        let rows: Vec<u32>;
        let own = if kept.count_set_bits() == kept.len() {
            Pick::Range(first..first + kept.len() as u32)
        } else {
            rows = positions(&kept).into_iter().map(|row| first + row).collect();
            Pick::Rows(&rows)
        };
        let absent = Pick::Nulls(own.len());
        let (build, probe) = if side == self.build { (own, absent) } else { (absent, own) };
        self.push(Sources { table: &self.table, batch, build, probe, mark: Some(matched) }, out)
    }

    pub(super) fn push_pairs(&self, pairs: Sources, out: &mut Vec<RecordBatch>) -> Result<()> {
        if self.emit.pairs { self.push(pairs, out) } else { Ok(()) }
    }

    pub(super) fn push(&self, rows: Sources, out: &mut Vec<RecordBatch>) -> Result<()> {
        if rows.build.len() > 0 {
            out.push(batch_of(&self.spec.schema, rows.columns(&self.output)?, rows.build.len())?);
        }
        Ok(())
    }
}
