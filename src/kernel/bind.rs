//! Finding a place for each value that a join needs, once it is known which side is built.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{Field, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExprRef, conjunction_opt};

use super::output::Source;
use super::residual::{Residual, true_rows};
use super::spec::JoinSpec;
use crate::join::{Emit, Parts, column, lower, side_of};
use crate::side::{PerSide, Side};

/// What is computed once for each row of one side. The expressions are over that side's input.
#[derive(Default, Clone)]
pub(super) struct PerRow {
    /// A row for which any of these isn't true matches nothing.
    pub terms: Vec<PhysicalExprRef>,
    pub values: Vec<PhysicalExprRef>,
    /// Nor does a row for which any of the values at these positions is NULL.
    required: Vec<usize>,
}

impl PerRow {
    /// The values, and which of the `live` rows pass the terms. An expression that fails on the
    /// whole batch is evaluated again for just the rows that can still match.
    pub fn evaluate(
        &self,
        batch: &RecordBatch,
        live: impl Fn() -> BooleanBuffer,
    ) -> Result<(Vec<ArrayRef>, Option<NullBuffer>)> {
        let evaluate = |expr: &PhysicalExprRef, passed: &Option<BooleanBuffer>| {
            let selection =
                || BooleanArray::new(passed.as_ref().map_or_else(&live, |passed| passed & &live()), None);
            expr.evaluate(batch)
                .or_else(|_| expr.evaluate_selection(batch, &selection()))?
                .into_array(batch.num_rows())
        };
        let mut passed = None;
        for term in &self.terms {
            let verdicts = true_rows(&evaluate(term, &passed)?)?;
            passed = Some(passed.map_or(verdicts.clone(), |passed| &passed & &verdicts));
        }
        let values: Vec<_> =
            self.values.iter().map(|value| evaluate(value, &passed)).collect::<Result<_>>()?;
        let and_valid = |passed: Option<_>, value: &usize| {
            NullBuffer::union(passed.as_ref(), values[*value].logical_nulls().as_ref())
        };
        let passed = self.required.iter().fold(passed.map(NullBuffer::new), and_valid);
        Ok((values, passed))
    }

    fn position(&mut self, value: PhysicalExprRef) -> usize {
        self.values.iter().position(|known| known.eq(&value)).unwrap_or_else(|| {
            self.values.push(value);
            self.values.len() - 1
        })
    }
}

/// Collects the values that the table must store, and those to compute for each probe batch.
pub(super) struct Binder<'a> {
    spec: &'a JoinSpec,
    pub build: Side,
    /// Whether every output row is a pair, so that a key can be read from the probe side.
    only_pairs: bool,
    pub per_row: PerSide<PerRow>,
}

impl<'a> Binder<'a> {
    pub fn new(spec: &'a JoinSpec, emit: Emit, build: Side) -> Self {
        let only_pairs = emit.pairs && Side::BOTH.iter().all(|side| !emit.preserves(*side));
        Self { spec, build, only_pairs, per_row: PerSide::default() }
    }

    pub fn column(&mut self, side: Side, index: usize) -> Source {
        if side != self.build {
            return Source::Probe(index);
        }
        match self.spec.join.twin(side, index).filter(|_| self.only_pairs) {
            Some(twin) => Source::Probe(twin),
            None => Source::Build(self.stored(column(&self.spec.inputs[side], index))),
        }
    }

    /// The column of the table that holds an expression of the build input.
    pub fn stored(&mut self, value: PhysicalExprRef) -> usize {
        self.per_row[self.build].position(value)
    }

    /// Where an expression of the probe input is, among a batch's columns and the values after them.
    pub fn probed(&mut self, value: PhysicalExprRef) -> usize {
        let probe = self.build.other();
        match value.downcast_ref::<Column>() {
            Some(column) => column.index(),
            None => self.spec.inputs[probe].fields().len() + self.per_row[probe].position(value),
        }
    }

    /// Has the build rows for which `value` is NULL match nothing.
    pub fn require_value(&mut self, value: PhysicalExprRef) {
        let column = self.stored(value);
        self.per_row[self.build].required.push(column);
    }

    /// Has the terms of one side alone tested once a row.
    pub fn test_early(&mut self, parts: &Parts, side: Side) -> Result<()> {
        for term in &parts.terms[side] {
            self.per_row[side].terms.push(lower(term, &parts.filter)?);
        }
        Ok(())
    }

    /// The test that all `terms` of the filter hold. For the `early` sides, each expression of that
    /// side alone is computed once a row.
    pub fn residual(
        &mut self,
        parts: &Parts,
        terms: impl IntoIterator<Item = PhysicalExprRef>,
        early: PerSide<bool>,
    ) -> Result<Option<Residual>> {
        let (filter, Some(expr)) = (&parts.filter, conjunction_opt(terms)) else { return Ok(None) };
        if parts.is_opaque {
            let columns = filter.column_indices().iter();
            let sources =
                columns.filter_map(|column| Some(self.column(Side::of(column.side)?, column.index)));
            return Residual::try_new(expr, Arc::clone(filter.schema()), sources.collect()).map(Some);
        }
        let (mut sources, mut fields): (Vec<Source>, Vec<Field>) = Default::default();
        let bound = expr.transform_down(|node| {
            let Some(side) = side_of(&node, filter).filter(|side| early[*side] || node.is::<Column>()) else {
                return Ok(Transformed::no(node));
            };
            let value = lower(&node, filter)?;
            let source = match value.downcast_ref::<Column>() {
                Some(column) => self.column(side, column.index()),
                None if side == self.build => Source::Build(self.stored(value)),
                None => Source::Probe(self.probed(value)),
            };
            let field = Field::clone(node.return_field(filter.schema())?.as_ref()).with_nullable(true);
            let index = sources.iter().position(|known| *known == source).unwrap_or(sources.len());
            let replacement = Arc::new(Column::new(field.name(), index));
            if index == sources.len() {
                sources.push(source);
                fields.push(field);
            }
            Ok(Transformed::new(replacement as _, true, TreeNodeRecursion::Jump))
        });
        Residual::try_new(bound.data()?, Arc::new(Schema::new(fields)), sources).map(Some)
    }
}
