//! Columns of the number 1, which cost nothing to make, store or gather.
//!
//! They are the weights of rows that were never folded. Padding leaves them 1, which is also what a
//! NULL weight means.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::Int64Type;

static ONES: LazyLock<ScalarBuffer<i64>> = LazyLock::new(|| vec![1; 8192].into());

pub(crate) fn ones(len: usize) -> ArrayRef {
    let values = if len <= ONES.len() { ONES.slice(0, len) } else { vec![1; len].into() };
    Arc::new(Int64Array::new(values, None))
}

/// Whether [`ones`] made this array without allocating.
pub(crate) fn is_ones(array: &dyn Array) -> bool {
    let values = array.as_primitive_opt::<Int64Type>().map(|array| array.values().as_ptr());
    values.is_some_and(|values| ONES.as_ptr_range().contains(&values))
}
