//! Choosing the bounds of a filter to search by.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::buffer::NullBuffer;
use datafusion::common::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;

use super::scale::Scale;
use crate::join::{Bound, Parts, lower};
use crate::kernel::bind::Binder;
use crate::kernel::gather::{Pick, gather_values};
use crate::kernel::table::{Chunks, Hits};

/// One bound as the table sees it: `build value <op> probe value`.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub op: Operator,
    /// Where the probe value is.
    column: usize,
    /// Whether a NULL probe value lets all build values pass.
    open: bool,
    /// Whether a NULL probe value lets none pass.
    closed: bool,
}

impl Limit {
    pub fn is_upper(&self) -> bool {
        matches!(self.op, Operator::Lt | Operator::LtEq)
    }

    pub fn is_strict(&self) -> bool {
        matches!(self.op, Operator::Lt | Operator::Gt)
    }

    /// The position that passes this limit, whatever the probe value.
    fn far_inside(&self) -> i64 {
        if self.is_upper() { i64::MIN } else { i64::MAX }
    }

    /// Drops the hits whose value is NULL and so meets no build row.
    pub fn drop_nulls(&self, columns: &[ArrayRef], hits: &mut Hits) {
        hits.retain_valid(columns[self.column].logical_nulls().filter(|_| self.closed).as_ref());
    }

    /// The position of each hit's value.
    pub fn of_hits(&self, scale: &Scale, columns: &[ArrayRef], hits: &Hits) -> Result<Vec<i64>> {
        let values = &columns[self.column];
        let mut positions = scale.positions(values)?.to_vec();
        let null = if self.open { !self.far_inside() } else { self.far_inside() };
        set_nulls(&mut positions, values.logical_nulls(), null);
        Ok(match hits.pick() {
            Pick::Rows(rows) => gather_values(&positions, rows),
            _ => positions,
        })
    }
}

fn set_nulls(positions: &mut [i64], valid: Option<NullBuffer>, position: i64) {
    valid.inspect(|valid| (!valid.inner()).set_indices().for_each(|row| positions[row] = position));
}

/// A value of the build side, with one limit, or with a lower and an upper one.
pub(super) struct Axis {
    /// The column of the table.
    column: usize,
    /// Whether a NULL value passes the limit, of which there is then just one.
    open: bool,
    pub limits: Vec<Limit>,
}

impl Axis {
    /// The position of each build row, in input order.
    pub fn fit(&self, columns: &[Chunks]) -> Result<(Scale, Vec<i64>)> {
        let (scale, mut positions) = Scale::fit(&columns[self.column])?;
        let mut first = 0;
        for chunk in columns[self.column].1.iter().filter(|_| self.open) {
            set_nulls(&mut positions[first..], chunk.logical_nulls(), self.limits[0].far_inside());
            first += chunk.len();
        }
        Ok((scale, positions))
    }
}

/// What a table is searched by.
pub(crate) struct Axes {
    /// Each run is sorted by it.
    pub(super) first: Axis,
    /// It has one limit, which stretches of the sorted rows are skipped by.
    pub(super) second: Option<Axis>,
}

impl Axes {
    pub fn single(bound: &Bound, parts: &Parts, binder: &mut Binder) -> Result<Self> {
        Ok(Self { first: axis(&[bound], parts, binder)?, second: None })
    }

    /// The axes, if any bound has an order to it, and the terms of the bounds that a search along
    /// them doesn't settle. An open bound is searched generously, and then tested.
    pub fn choose(parts: &Parts, binder: &mut Binder) -> Result<Option<(Self, Vec<PhysicalExprRef>)>> {
        let build = binder.build;
        let is_upper = |bound: &Bound| matches!(bound.ops[build], Operator::Lt | Operator::LtEq);
        let ordered = || parts.bounds.iter().filter(|bound| bound.ops[build] != Operator::NotEq);
        let same_value = |a: &Bound, b: &Bound| a.operands[build].eq(&b.operands[build]);
        let sharing = || ordered().filter(|bound| bound.open != Some(build));
        let band = sharing().filter(|upper| is_upper(upper)).find_map(|upper| {
            sharing()
                .find(|lower| !is_upper(lower) && same_value(lower, upper))
                .map(|lower| vec![lower, upper])
        });
        // The second axis is searched from the last row back, which suits an upper limit on the first.
        let single = || ordered().min_by_key(|bound| !is_upper(bound)).map(|bound| vec![bound]);
        let Some(first) = band.or_else(single) else { return Ok(None) };
        let is_first = |bound: &Bound| first.iter().any(|own| std::ptr::eq(*own, bound));
        let second = ordered().find(|bound| !is_first(bound));
        let is_searched =
            |bound: &Bound| is_first(bound) || second.is_some_and(|own| std::ptr::eq(own, bound));
        let unsettled = parts.bounds.iter().filter(|bound| bound.open.is_some() || !is_searched(bound));
        let axes = Self {
            first: axis(&first, parts, binder)?,
            second: second.map(|bound| axis(&[bound], parts, binder)).transpose()?,
        };
        Ok(Some((axes, unsettled.map(|bound| Arc::clone(&bound.term)).collect())))
    }
}

/// The bounds must share their build value.
fn axis(bounds: &[&Bound], parts: &Parts, binder: &mut Binder) -> Result<Axis> {
    let (build, probe) = (binder.build, binder.build.other());
    let value = lower(&bounds[0].operands[build], &parts.filter)?;
    if bounds.iter().any(|bound| bound.open.is_none()) {
        binder.require_value(Arc::clone(&value));
    }
    let mut limits = Vec::new();
    for bound in bounds {
        let op = match (bound.ops[build], bound.open) {
            (Operator::Lt, Some(_)) => Operator::LtEq,
            (Operator::Gt, Some(_)) => Operator::GtEq,
            (op, _) => op,
        };
        let column = binder.probed(lower(&bound.operands[probe], &parts.filter)?);
        limits.push(Limit { op, column, open: bound.open == Some(probe), closed: bound.open.is_none() });
    }
    Ok(Axis { column: binder.stored(value), open: bounds[0].open == Some(build), limits })
}
