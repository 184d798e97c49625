//! A join's condition: keys that are looked up, and a filter on the pairs that they find.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal, lit};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, conjunction, split_conjunction};
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use serde::{Deserialize, Serialize};

use super::columns::{column, replace_columns, value_type};
use super::safety::can_move;
use crate::side::{PerSide, Side};

/// What a NULL in a key matches.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Nulls {
    /// `a = b`.
    Unequal,
    /// `a IS NOT DISTINCT FROM b`.
    Equal,
    /// `(a = b) IS NOT FALSE`, which is what `NOT IN` asks of a list. Only anti and mark joins have
    /// such keys.
    Unknown,
}

impl Nulls {
    /// The test that two values match.
    pub fn compare(self, left: PhysicalExprRef, right: PhysicalExprRef) -> PhysicalExprRef {
        let binary = |left, op, right| Arc::new(BinaryExpr::new(left, op, right)) as PhysicalExprRef;
        match self {
            Nulls::Unequal => binary(left, Operator::Eq, right),
            Nulls::Equal => binary(left, Operator::IsNotDistinctFrom, right),
            Nulls::Unknown => binary(binary(left, Operator::Eq, right), Operator::IsDistinctFrom, lit(false)),
        }
    }
}

/// An equality of two expressions, each over the columns of its own input.
#[derive(Debug, Clone)]
pub(crate) struct Key {
    pub exprs: PerSide<PhysicalExprRef>,
    pub nulls: Nulls,
}

impl Key {
    /// The key that a term of `filter` spells out, if it is one that can be hashed.
    pub fn of(term: &PhysicalExprRef, filter: &JoinFilter) -> Option<Self> {
        let comparison = term.downcast_ref::<BinaryExpr>()?;
        let is_false = |expr: &PhysicalExprRef| {
            expr.downcast_ref::<Literal>().is_some_and(|value| *value.value() == ScalarValue::from(false))
        };
        let nulls = match comparison.op() {
            Operator::Eq => Nulls::Unequal,
            Operator::IsNotDistinctFrom => Nulls::Equal,
            Operator::IsDistinctFrom if is_false(comparison.right()) => {
                let key = Self::of(comparison.left(), filter).filter(|key| key.nulls == Nulls::Unequal);
                return Some(Self { nulls: Nulls::Unknown, ..key? });
            }
            _ => return None,
        };
        let operands = operands(comparison, filter)?;
        let types = PerSide::try_from_fn(|side| operands[side].data_type(filter.schema())).ok()?;
        let exprs = PerSide::try_from_fn(|side| lower(operands[side], filter)).ok()?;
        can_hash(&types).then_some(Self { exprs, nulls })
    }

    pub fn types(&self, inputs: &PerSide<SchemaRef>) -> Result<PerSide<DataType>> {
        PerSide::try_from_fn(|side| self.exprs[side].data_type(&inputs[side]))
    }

    /// Whether a matching pair holds the very same value on both sides. Equal floats can differ in
    /// the sign of zero.
    pub fn is_identity(&self, inputs: &PerSide<SchemaRef>) -> bool {
        self.nulls != Nulls::Unknown
            && self.types(inputs).is_ok_and(|PerSide { left, right }| {
                left == right && (left.is_string() || left.is_primitive() && !left.is_floating())
            })
    }
}

/// Whether the values are of one kind, whatever their encodings.
pub(super) fn are_alike(types: &PerSide<DataType>) -> bool {
    let (left, right) = (value_type(&types.left), value_type(&types.right));
    left.equals_datatype(right) || left.is_string() && right.is_string()
}

pub(super) fn can_hash(types: &PerSide<DataType>) -> bool {
    are_alike(types) && RowConverter::supports_fields(&[SortField::new(types.left.clone())])
}

/// The operands of a comparison that sets one input against the other.
pub(super) fn operands<'a>(
    comparison: &'a BinaryExpr,
    filter: &JoinFilter,
) -> Option<PerSide<&'a PhysicalExprRef>> {
    let first = side_of(comparison.left(), filter)?;
    (side_of(comparison.right(), filter)? != first)
        .then(|| PerSide::with(first, comparison.left(), comparison.right()))
}

/// The input whose row alone decides the value of a part of `filter`, if there is one.
pub(crate) fn side_of(expr: &PhysicalExprRef, filter: &JoinFilter) -> Option<Side> {
    let columns = collect_columns(expr);
    let mut sides = columns.iter().map(|column| filter.column_indices()[column.index()].side);
    let side = sides.next()?;
    Side::of(side).filter(|_| sides.all(|other| other == side) && can_move(expr))
}

/// A part of `filter` that has columns of one input only, in terms of that input.
pub(crate) fn lower(expr: &PhysicalExprRef, filter: &JoinFilter) -> Result<PhysicalExprRef> {
    replace_columns(expr, |column| {
        Ok(Arc::new(Column::new(column.name(), filter.column_indices()[column.index()].index)))
    })
}

/// A pair of rows matches if all keys do and the filter is true.
#[derive(Debug, Clone, Default)]
pub(crate) struct Condition {
    pub keys: Vec<Key>,
    pub filter: Option<JoinFilter>,
}

impl Condition {
    pub fn key_exprs(&self, side: Side) -> Vec<PhysicalExprRef> {
        self.keys.iter().map(|key| Arc::clone(&key.exprs[side])).collect()
    }

    /// The columns of one input that it tests, ascending.
    pub fn columns(&self, side: Side) -> Vec<usize> {
        let keys =
            self.keys.iter().flat_map(|key| collect_columns(&key.exprs[side])).map(|column| column.index());
        let filter = self.filter.iter().flat_map(JoinFilter::column_indices);
        let filter = filter.filter(|column| Side::of(column.side) == Some(side)).map(|column| column.index);
        keys.chain(filter).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Follows the columns of one input to their places in `inputs`.
    pub fn move_columns(
        &mut self,
        side: Side,
        inputs: &PerSide<SchemaRef>,
        place: impl Fn(usize) -> usize,
    ) -> Result<()> {
        for key in &mut self.keys {
            key.exprs[side] =
                replace_columns(&key.exprs[side], |old| Ok(column(&inputs[side], place(old.index()))))?;
        }
        if let Some(filter) = self.filter.take() {
            let mut columns = filter.column_indices().to_vec();
            for column in columns.iter_mut().filter(|column| Side::of(column.side) == Some(side)) {
                column.index = place(column.index);
            }
            self.set_filter(Arc::clone(filter.expression()), columns, inputs);
        }
        Ok(())
    }

    pub fn key_pairs(&self) -> Vec<(PhysicalExprRef, PhysicalExprRef)> {
        self.key_exprs(Side::Left).into_iter().zip(self.key_exprs(Side::Right)).collect()
    }

    /// Both operands of each key, and then the filter.
    pub fn exprs(&self) -> Vec<PhysicalExprRef> {
        let keys = self.key_pairs().into_iter().flat_map(<[_; 2]>::from);
        keys.chain(self.filter.iter().map(|filter| Arc::clone(filter.expression()))).collect()
    }

    /// For each key, whether two NULLs match.
    pub fn null_safety(&self) -> Vec<bool> {
        self.keys.iter().map(|key| key.nulls == Nulls::Equal).collect()
    }

    /// Whether some key is that of an `IN` or `NOT IN`.
    pub fn is_null_aware(&self) -> bool {
        self.keys.iter().any(|key| key.nulls == Nulls::Unknown)
    }

    /// Whether rows that match always have equal keys, so that the inputs can be split by key.
    pub fn can_shuffle(&self) -> bool {
        !self.keys.is_empty() && !self.is_null_aware()
    }

    /// Replaces each term of the filter for which `keys_of` gives keys by those keys.
    pub fn extract_keys(
        &mut self,
        mut keys_of: impl FnMut(&PhysicalExprRef, &JoinFilter) -> Option<Vec<Key>>,
    ) {
        let Some(filter) = self.filter.take() else { return };
        let mut terms = split_conjunction(filter.expression());
        let all = terms.len();
        terms.retain(|term| keys_of(term, &filter).map(|keys| self.keys.extend(keys)).is_none());
        self.filter = match terms.len() {
            0 => None,
            left if left == all => Some(filter),
            _ => Some(JoinFilter::new(
                conjunction(terms.into_iter().cloned()),
                filter.column_indices().to_vec(),
                Arc::clone(filter.schema()),
            )),
        };
    }

    /// Makes the `chosen` keys terms of the filter.
    pub fn demote_keys(&mut self, inputs: &PerSide<SchemaRef>, chosen: impl Fn(&Key) -> bool) -> Result<()> {
        for key in self.keys.extract_if(.., |key| chosen(key)).collect::<Vec<_>>() {
            self.add_term(key.exprs, inputs, |left, right| key.nulls.compare(left, right))?;
        }
        Ok(())
    }

    /// Adds a term to the filter that compares an expression of each input.
    pub(super) fn add_term(
        &mut self,
        exprs: PerSide<PhysicalExprRef>,
        inputs: &PerSide<SchemaRef>,
        compare: impl FnOnce(PhysicalExprRef, PhysicalExprRef) -> PhysicalExprRef,
    ) -> Result<()> {
        let mut columns = self.filter.as_ref().map_or(Vec::new(), |filter| filter.column_indices().to_vec());
        let PerSide { left, right } = PerSide::try_from_fn(|side| lift(&exprs[side], side, &mut columns))?;
        let others = self.filter.as_ref().map(|filter| Arc::clone(filter.expression()));
        self.set_filter(conjunction([compare(left, right)].into_iter().chain(others)), columns, inputs);
        Ok(())
    }

    /// Sets a filter whose columns are these columns of the inputs.
    pub fn set_filter(
        &mut self,
        expr: PhysicalExprRef,
        columns: Vec<ColumnIndex>,
        inputs: &PerSide<SchemaRef>,
    ) {
        let schema = filter_schema(&columns, inputs);
        self.filter = Some(JoinFilter::new(expr, columns, Arc::new(schema)));
    }
}

pub(crate) fn filter_schema(columns: &[ColumnIndex], inputs: &PerSide<SchemaRef>) -> Schema {
    let field = |column: &ColumnIndex| Some(inputs[Side::of(column.side)?].field(column.index).clone());
    Schema::new(columns.iter().filter_map(field).collect::<Vec<_>>())
}

/// The inverse of [`lower`]: adds the columns that `expr` needs to those of a filter.
fn lift(expr: &PhysicalExprRef, side: Side, columns: &mut Vec<ColumnIndex>) -> Result<PhysicalExprRef> {
    replace_columns(expr, |column| {
        columns.push(ColumnIndex { index: column.index(), side: side.into() });
        Ok(Arc::new(Column::new(column.name(), columns.len() - 1)))
    })
}
