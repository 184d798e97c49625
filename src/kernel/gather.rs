//! Picking rows out of an array.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericByteViewArray, PrimitiveArray, RecordBatch, RecordBatchOptions,
    UInt32Array, downcast_primitive_array, new_null_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::take;
use arrow::datatypes::{ArrowNativeType, ArrowPrimitiveType, ByteViewType, DataType, SchemaRef};
use datafusion::common::Result;

use super::cpu::{CACHED_BYTES, PREFETCH_ROWS, Simd, prefetch};
use super::hot::once_if_hot;
use super::ones::{is_ones, ones};

/// The rows that one side contributes to a batch.
#[derive(Clone)]
pub(super) enum Pick<'a> {
    Range(Range<u32>),
    Rows(&'a [u32]),
    /// Like `Rows`, but NULL where the buffer says so; the row numbers there mean nothing.
    Padded(&'a [u32], &'a NullBuffer),
    /// One row, so many times.
    Repeat(u32, usize),
    /// So many NULLs.
    Nulls(usize),
}

impl Pick<'_> {
    pub fn len(&self) -> usize {
        match self {
            Pick::Range(rows) => rows.len(),
            Pick::Rows(rows) | Pick::Padded(rows, _) => rows.len(),
            Pick::Repeat(_, len) | Pick::Nulls(len) => *len,
        }
    }

    /// The row at position `i`, or `None` where the output is padded.
    pub fn row(&self, i: usize) -> Option<u32> {
        match self {
            Pick::Range(rows) => Some(rows.start + i as u32),
            Pick::Rows(rows) => Some(rows[i]),
            Pick::Padded(rows, present) => present.is_valid(i).then_some(rows[i]),
            Pick::Repeat(row, _) => Some(*row),
            Pick::Nulls(_) => None,
        }
    }
}

pub(super) fn gather(array: &ArrayRef, pick: &Pick) -> Result<ArrayRef> {
    if is_ones(array) {
        return Ok(ones(pick.len()));
    }
    if let Pick::Range(rows) = pick {
        let whole = rows.len() == array.len();
        return Ok(if whole { Arc::clone(array) } else { array.slice(rows.start as usize, rows.len()) });
    }
    if array.is_empty() || matches!(pick, Pick::Nulls(_)) {
        return Ok(new_null_array(array.data_type(), pick.len()));
    }
    let array = array.as_ref();
    Ok(downcast_primitive_array! {
        array => gather_primitive(array, pick),
        DataType::Utf8View => gather_views(array.as_string_view(), pick),
        DataType::BinaryView => gather_views(array.as_binary_view(), pick),
        _ => take(array, &(0..pick.len()).map(|i| pick.row(i)).collect::<UInt32Array>(), None)?,
    })
}

pub(crate) fn pick_rows(array: &ArrayRef, rows: &[u32]) -> Result<ArrayRef> {
    gather(array, &Pick::Rows(rows))
}

/// The given rows of a batch, which may have no columns.
pub(crate) fn take_rows(batch: &RecordBatch, rows: &[u32]) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(|column| pick_rows(column, rows));
    batch_of(batch.schema_ref(), columns.collect::<Result<_>>()?, rows.len())
}

/// A batch that may have no columns.
pub(crate) fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

fn gather_primitive<T: ArrowPrimitiveType>(array: &PrimitiveArray<T>, pick: &Pick) -> ArrayRef {
    let gathered =
        PrimitiveArray::<T>::new(pick_values(array.values(), pick), pick_nulls(array.nulls(), pick));
    Arc::new(gathered.with_data_type(array.data_type().clone()))
}

fn gather_views<T: ByteViewType>(array: &GenericByteViewArray<T>, pick: &Pick) -> ArrayRef {
    let (views, buffers, nulls) = array.clone().into_parts();
    let (views, nulls) = (pick_values(&views, pick), pick_nulls(nulls.as_ref(), pick));
    // SAFETY: each view comes from a valid array over the same buffers.
    Arc::new(unsafe { GenericByteViewArray::<T>::new_unchecked(views, buffers, nulls) })
}

fn pick_values<T: ArrowNativeType>(values: &[T], pick: &Pick) -> ScalarBuffer<T> {
    match pick {
        Pick::Rows(rows) | Pick::Padded(rows, _) if size_of_val(values) > CACHED_BYTES => {
            once_if_hot(rows, |rows| gather_values(values, rows))
        }
        Pick::Rows(rows) | Pick::Padded(rows, _) => gather_values(values, rows),
        Pick::Repeat(row, len) => Simd::detect().run(
            #[inline(always)]
            |_| vec![values[*row as usize]; *len],
        ),
        Pick::Range(_) | Pick::Nulls(_) => unreachable!("handled without copying"),
    }
    .into()
}

/// `values[row]` for each row. A row out of bounds gives some value, without a branch.
pub(super) fn gather_values<T: Copy>(values: &[T], rows: &[u32]) -> Vec<T> {
    let Some(last) = values.len().checked_sub(1) else {
        assert!(rows.is_empty(), "no values to gather from");
        return Vec::new();
    };
    let value = |row: &u32| values[last.min(*row as usize)];
    let mut gathered = Vec::with_capacity(rows.len());
    if size_of_val(values) > CACHED_BYTES {
        let (head, ahead) = rows.split_at(PREFETCH_ROWS.min(rows.len()));
        head.iter().for_each(|row| prefetch(values, last.min(*row as usize)));
        gathered.extend(rows.iter().zip(ahead).map(|(row, ahead)| {
            prefetch(values, last.min(*ahead as usize));
            value(row)
        }));
    }
    gathered.extend(rows[gathered.len()..].iter().map(value));
    gathered
}

pub(super) fn pick_nulls(nulls: Option<&NullBuffer>, pick: &Pick) -> Option<NullBuffer> {
    let picked = nulls.filter(|nulls| nulls.null_count() > 0).map(|nulls| {
        let last = nulls.len() - 1;
        NullBuffer::new(match pick {
            Pick::Rows(rows) | Pick::Padded(rows, _) => {
                BooleanBuffer::collect_bool(rows.len(), |i| nulls.is_valid(last.min(rows[i] as usize)))
            }
            _ => BooleanBuffer::collect_bool(pick.len(), |i| {
                pick.row(i).is_some_and(|row| nulls.is_valid(row as usize))
            }),
        })
    });
    match pick {
        Pick::Padded(_, present) => NullBuffer::union(picked.as_ref(), Some(present)),
        _ => picked,
    }
}
