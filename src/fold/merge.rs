//! One value for each group of rows. In a column to combine, a group's rows are all NULL or none is.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, Int64Array, PrimitiveArray, downcast_primitive_array, make_comparator,
};
use arrow::compute::SortOptions;
use arrow::datatypes::ArrowPrimitiveType;
use datafusion::common::{Result, internal_err};

use super::plan::Merge;
use super::weights::values;
use crate::kernel::{Groups, is_ones, pick_rows};

pub(super) fn column(groups: &Groups, index: usize, merge: Merge) -> Result<ArrayRef> {
    if !merge.combines() {
        return groups.one_of_each(index);
    }
    let all = groups.all(index)?;
    if merge != Merge::Sum {
        return extremes(groups, &all, merge == Merge::Greatest);
    }
    let all = all.as_ref();
    downcast_primitive_array! {
        all => Ok(sums(groups, all)),
        other => internal_err!("{other} can't be summed"),
    }
}

fn sums<T: ArrowPrimitiveType>(groups: &Groups, all: &PrimitiveArray<T>) -> ArrayRef {
    let sums = groups
        .each()
        .map(|rows| all.values()[rows].iter().fold(T::Native::ZERO, |sum, value| sum.add_wrapping(*value)));
    let valid = all.nulls().map(|valid| groups.each().map(|rows| valid.is_valid(rows.start)).collect());
    Arc::new(PrimitiveArray::<T>::new(sums.collect(), valid).with_data_type(all.data_type().clone()))
}

fn extremes(groups: &Groups, all: &ArrayRef, descending: bool) -> Result<ArrayRef> {
    let compare = make_comparator(all, all, SortOptions { descending, nulls_first: false })?;
    let best: Vec<u32> =
        groups.each().filter_map(|rows| rows.min_by(|a, b| compare(*a, *b))).map(|row| row as u32).collect();
    pick_rows(all, &best)
}

pub(super) fn weights(groups: &Groups, index: usize) -> Result<ArrayRef> {
    let all = groups.all(index)?;
    if is_ones(&all) {
        return Ok(Arc::new(Int64Array::from_iter_values(groups.each().map(|rows| rows.len() as i64))));
    }
    let all = values(&all);
    let totals =
        groups.each().map(|rows| all[rows].iter().fold(0i64, |total, weight| total.saturating_add(*weight)));
    Ok(Arc::new(Int64Array::from_iter_values(totals)))
}
