//! Arithmetic on weights.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, AsArray, Int64Array, PrimitiveArray, RecordBatch,
    downcast_primitive_array,
};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowNativeType, ArrowPrimitiveType, DataType, Int64Type};
use datafusion::common::{Result, internal_err};

use crate::kernel::{batch_of, is_ones, ones};

/// A weight stays at this value once it is too large, and is an error if it reaches the aggregate.
pub(super) const TOO_MANY: i64 = i64::MAX;

/// The weights, with 1 for a padded row.
pub(super) fn values(weights: &ArrayRef) -> ScalarBuffer<i64> {
    let weights = weights.as_primitive::<Int64Type>();
    match weights.nulls() {
        Some(valid) => weights
            .values()
            .iter()
            .zip(valid)
            .map(|(weight, valid)| if valid { *weight } else { 1 })
            .collect(),
        None => weights.values().clone(),
    }
}

/// The same weights without NULLs, as [`ones`] if that is what they are.
pub(super) fn plain_weights(weights: &ArrayRef) -> ArrayRef {
    if is_ones(weights) {
        return Arc::clone(weights);
    }
    let values = values(weights);
    match values.chunks(256).all(|some| some.iter().fold(1, |bits, weight| bits | weight) == 1) {
        true => ones(values.len()),
        false => Arc::new(Int64Array::new(values, None)),
    }
}

/// A node that copies rows turns [`ones`] into a column like any other; this turns them back.
pub(crate) fn with_plain_weights(batch: &RecordBatch) -> Result<RecordBatch> {
    let mut columns = batch.columns().to_vec();
    columns.last_mut().into_iter().for_each(|weights| *weights = plain_weights(weights));
    batch_of(batch.schema_ref(), columns, batch.num_rows())
}

/// Both must be [`plain_weights`].
pub(super) fn product(a: &ArrayRef, b: &ArrayRef) -> ArrayRef {
    if is_ones(a) || is_ones(b) {
        return Arc::clone(if is_ones(a) { b } else { a });
    }
    let (a, b) = (values(a), values(b));
    Arc::new(Int64Array::from_iter_values(a.iter().zip(&b).map(|(a, b)| a.saturating_mul(*b))))
}

/// Whether adding a value of this type to itself so many times is a multiplication.
pub(crate) fn can_scale(data_type: &DataType) -> bool {
    data_type.is_numeric() || matches!(data_type, DataType::Duration(_))
}

/// Each value times its weight. It wraps around, as DataFusion's sums do.
pub(super) fn scale(column: &ArrayRef, weights: &ArrayRef) -> Result<ArrayRef> {
    fn times<T: ArrowPrimitiveType>(column: &PrimitiveArray<T>, weights: &[i64]) -> ArrayRef {
        let pairs = column.values().iter().zip(weights);
        let scaled = pairs.map(|(value, weight)| value.mul_wrapping(T::Native::usize_as(*weight as usize)));
        let scaled = PrimitiveArray::<T>::new(scaled.collect(), column.nulls().cloned());
        Arc::new(scaled.with_data_type(column.data_type().clone()))
    }
    if is_ones(weights) {
        return Ok(Arc::clone(column));
    }
    let (column, weights) = (column.as_ref(), values(weights));
    downcast_primitive_array! {
        column => Ok(times(column, &weights)),
        other => internal_err!("{other} can't be multiplied by a weight"),
    }
}
