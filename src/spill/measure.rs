//! The bytes that rows really take, and copies that take no more.

use std::ops::{Add, Range};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericByteViewArray, OffsetSizeTrait, RecordBatch, downcast_run_array,
    make_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{ByteViewType, DataType};
use arrow_select::dictionary::garbage_collect_any_dictionary;
use datafusion::common::Result;
use foldhash::HashMap;

use crate::kernel::{batch_of, is_ones, take_rows};
use crate::size::Size;

/// The size of a batch once it is copied or spilled, and so shares nothing with any other.
pub(crate) fn size_alone(batch: &RecordBatch) -> Size {
    Meter::default().measure(batch).1
}

/// Measures a series of batches. They may share dictionaries and the buffers behind string views,
/// which are counted only until all of their bytes have been.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    /// By address and length.
    uncounted: HashMap<(usize, usize), usize>,
    /// Whether strings are judged by the first rows of a batch: measuring takes a pass over them.
    pub is_rough: bool,
}

#[derive(Default, Clone, Copy)]
struct Bytes {
    beside_others: usize,
    alone: usize,
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { beside_others: self.beside_others + other.beside_others, alone: self.alone + other.alone }
    }
}

fn own(bytes: usize) -> Bytes {
    Bytes { beside_others: bytes, alone: bytes }
}

fn span<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>) -> Range<usize> {
    offsets[0].as_usize()..offsets[offsets.len() - 1].as_usize()
}

impl Meter {
    /// What the batch adds to those before it, and its size alone.
    pub fn measure(&mut self, batch: &RecordBatch) -> (Size, Size) {
        let (bytes, rows) = (self.all(batch.columns()), batch.num_rows());
        (Size { rows, bytes: bytes.beside_others }, Size { rows, bytes: bytes.alone })
    }

    fn all(&mut self, arrays: &[ArrayRef]) -> Bytes {
        arrays.iter().fold(Bytes::default(), |total, array| total + self.array(array))
    }

    fn array(&mut self, array: &dyn Array) -> Bytes {
        use DataType::*;
        let rows = array.len();
        let mut part =
            |values: &dyn Array, part: Range<usize>| self.array(&values.slice(part.start, part.len()));
        match array.data_type() {
            Int64 if is_ones(array) => Bytes { beside_others: 0, alone: rows * 8 },
            Utf8View => self.views(array.as_string_view()),
            BinaryView => self.views(array.as_binary_view()),
            List(_) => {
                own(rows * 4) + part(array.as_list::<i32>().values(), span(array.as_list::<i32>().offsets()))
            }
            LargeList(_) => {
                own(rows * 8) + part(array.as_list::<i64>().values(), span(array.as_list::<i64>().offsets()))
            }
            Map(..) => own(rows * 4) + part(array.as_map().entries(), span(array.as_map().offsets())),
            ListView(_) => {
                let list = array.as_list_view::<i32>();
                own(rows * 8)
                    + self.drawn_from(list.values(), list.sizes().iter().map(|size| *size as usize).sum())
            }
            LargeListView(_) => {
                let list = array.as_list_view::<i64>();
                own(rows * 16)
                    + self.drawn_from(list.values(), list.sizes().iter().map(|size| *size as usize).sum())
            }
            FixedSizeList(..) => self.array(array.as_fixed_size_list().values()),
            Struct(_) => self.all(array.as_struct().columns()),
            Dictionary(..) => {
                let dictionary = array.as_any_dictionary();
                self.array(dictionary.keys()) + self.drawn_from(dictionary.values(), rows)
            }
            RunEndEncoded(..) => downcast_run_array!(
                array => self.array(&array.values_slice()) + own(array.values_slice().len() * 4),
                _ => Bytes::default(),
            ),
            other => own(match other.primitive_width() {
                Some(width) => rows * width,
                None => array.to_data().get_slice_memory_size().unwrap_or(array.get_buffer_memory_size()),
            }),
        }
    }

    fn views<T: ByteViewType>(&mut self, array: &GenericByteViewArray<T>) -> Bytes {
        let buffers = array.data_buffers();
        const SAMPLE: usize = 256;
        let used = match array.len() {
            _ if buffers.is_empty() => 0,
            rows if self.is_rough && rows > SAMPLE => {
                array.slice(0, SAMPLE).total_buffer_bytes_used() * rows / SAMPLE
            }
            _ => array.total_buffer_bytes_used(),
        };
        let counted = buffers.iter().fold(0, |counted, buffer| {
            counted + self.count((buffer.as_ptr().addr(), buffer.len()), used - counted)
        });
        own(array.len() * 16) + Bytes { beside_others: counted, alone: used }
    }

    /// So many of some values that other batches may draw from as well, each taken to be of the mean size.
    fn drawn_from(&mut self, values: &ArrayRef, drawn: usize) -> Bytes {
        let all = Meter::default().array(values).alone;
        let used = if drawn < values.len() {
            (all as f64 * drawn as f64 / values.len() as f64) as usize
        } else {
            all
        };
        let address = values
            .to_data()
            .buffers()
            .first()
            .map_or(Arc::as_ptr(values).addr(), |first| first.as_ptr().addr());
        Bytes { beside_others: self.count((address, all), used), alone: used }
    }

    /// Counts up to `used` bytes of something shared, and returns how many weren't counted before.
    fn count(&mut self, shared @ (_, len): (usize, usize), used: usize) -> usize {
        const MAX_REMEMBERED: usize = 1 << 14;
        if self.uncounted.len() > MAX_REMEMBERED {
            self.uncounted.clear();
        }
        let uncounted = self.uncounted.entry(shared).or_insert(len);
        let counted = used.min(*uncounted);
        *uncounted -= counted;
        counted
    }
}

/// A copy that shares no buffers with the rows around it.
pub(crate) fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let copy = take_rows(batch, &(0..batch.num_rows() as u32).collect::<Vec<_>>())?;
    batch_of(
        batch.schema_ref(),
        copy.columns().iter().map(own_buffers).collect::<Result<_>>()?,
        batch.num_rows(),
    )
}

/// The batch, or a copy of it if it keeps many times its own size alive.
pub(crate) fn detached(batch: RecordBatch) -> Result<RecordBatch> {
    match batch.get_array_memory_size() / 4 > size_alone(&batch).bytes {
        true => compact(&batch),
        false => Ok(batch),
    }
}

/// Views and dictionaries keep all that they were taken from alive; this copies out what is in use.
pub(crate) fn own_buffers(array: &ArrayRef) -> Result<ArrayRef> {
    let array = match array.data_type() {
        DataType::Utf8View => return Ok(Arc::new(array.as_string_view().gc())),
        DataType::BinaryView => return Ok(Arc::new(array.as_binary_view().gc())),
        DataType::Dictionary(..) => garbage_collect_any_dictionary(array.as_any_dictionary())?,
        other if other.is_nested() => Arc::clone(array),
        _ => return Ok(Arc::clone(array)),
    };
    let data = array.to_data();
    let children =
        data.child_data().iter().map(|child| Ok(own_buffers(&make_array(child.clone()))?.to_data()));
    let children = children.collect::<Result<_>>()?;
    Ok(make_array(data.into_builder().child_data(children).build()?))
}
