//! What a join computes, in the kernel's terms.

use std::sync::atomic::AtomicUsize;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_plan::joins::utils::JoinFilter;

use super::keys::{KeyEncoder, Keys};
use crate::side::{PerSide, Side};

/// Which rows of one side a join emits on their own, once their matches are known.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Matched,
    Unmatched,
    /// All of them, with a column that says which matched.
    Marked,
    /// None, but count the matched ones.
    Counted,
}

/// A join type taken apart.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Emit {
    /// Whether each matching pair is a row.
    pub pairs: bool,
    pub keep: PerSide<Option<Keep>>,
}

impl Emit {
    pub fn of(join_type: JoinType) -> Self {
        use Keep::*;
        let (pairs, left, right) = match join_type {
            JoinType::Inner => (true, None, None),
            JoinType::Left => (true, Some(Unmatched), None),
            JoinType::Right => (true, None, Some(Unmatched)),
            JoinType::Full => (true, Some(Unmatched), Some(Unmatched)),
            JoinType::LeftSemi => (false, Some(Matched), None),
            JoinType::RightSemi => (false, None, Some(Matched)),
            JoinType::LeftAnti => (false, Some(Unmatched), None),
            JoinType::RightAnti => (false, None, Some(Unmatched)),
            JoinType::LeftMark => (false, Some(Marked), None),
            JoinType::RightMark => (false, None, Some(Marked)),
        };
        Self { pairs, keep: PerSide::new(left, right) }
    }

    /// The same rows, and a count of each side's matched rows besides.
    pub fn counting(self) -> Self {
        Self { keep: self.keep.map(|keep| keep.or(Some(Keep::Counted))), ..self }
    }

    /// Whether rows of `side` reach the output even if they match nothing.
    pub fn preserves(&self, side: Side) -> bool {
        matches!(self.keep[side], Some(Keep::Unmatched | Keep::Marked))
    }

    /// Whether the columns of `side` are part of the output.
    pub fn outputs(&self, side: Side) -> bool {
        self.pairs || self.keep[side].is_some_and(|keep| keep != Keep::Counted)
    }
}

/// Counts that a join's workers add to.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// Rows that found a match, for the sides that have a [`Keep`].
    pub matched: PerSide<AtomicUsize>,
}

/// The keys, condition and output columns of a join.
#[derive(Debug)]
pub(crate) struct JoinSpec {
    pub inputs: PerSide<SchemaRef>,
    pub keys: PerSide<Vec<PhysicalExprRef>>,
    pub encoder: KeyEncoder,
    pub filter: Option<JoinFilter>,
    pub schema: SchemaRef,
    /// The input column behind each output column; `None` for the mark.
    pub columns: Vec<Option<(Side, usize)>>,
}

impl JoinSpec {
    pub fn key_columns(&self, side: Side, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        evaluate_expressions_to_arrays(&self.keys[side], batch)
    }

    pub fn encode(&self, side: Side, batch: &RecordBatch) -> Result<Keys> {
        self.encoder.encode(&self.key_columns(side, batch)?)
    }

    /// The column of the other side that holds the very same value in every matching pair.
    pub fn twin(&self, side: Side, index: usize) -> Option<usize> {
        let column = |key: &PhysicalExprRef| key.downcast_ref::<Column>().map(Column::index);
        let position = self.keys[side].iter().position(|key| column(key) == Some(index))?;
        let twin = column(&self.keys[side.other()][position])?;
        let data_type = self.inputs[side].field(index).data_type();
        // Equal floats can differ in the sign of zero, also inside a dictionary.
        let identical = data_type.is_string() || data_type.is_primitive() && !data_type.is_floating();
        (identical && data_type == self.inputs[side.other()].field(twin).data_type()).then_some(twin)
    }
}
