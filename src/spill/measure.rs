//! The bytes that rows really take, and copies that take no more.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericByteViewArray, GenericListViewArray, OffsetSizeTrait, RecordBatch,
    downcast_run_array, make_array,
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
    Footprint::of(batch, Strings::Exact).alone()
}

/// How the strings of a batch are measured.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Strings {
    /// By a pass over them.
    Exact,
    /// By the first rows.
    Rough,
}

/// A dictionary, or a buffer behind string views, by address and length.
type Shared = (usize, usize);

/// The bytes of one batch. Taking it needs no lock, and adding it to a [`Meter`] is quick.
pub(crate) struct Footprint {
    strings: Strings,
    rows: usize,
    own: usize,
    /// Of weights that are all 1, which take no memory until they are copied.
    unstored: usize,
    /// The bytes in use of buffers that other batches may share.
    claims: Vec<(usize, Vec<Shared>)>,
}

fn span<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>) -> Range<usize> {
    offsets[0].as_usize()..offsets[offsets.len() - 1].as_usize()
}

impl Footprint {
    pub fn of(batch: &RecordBatch, strings: Strings) -> Self {
        Self::of_arrays(batch.columns(), batch.num_rows(), strings)
    }

    fn of_arrays(arrays: &[ArrayRef], rows: usize, strings: Strings) -> Self {
        let mut footprint = Self { strings, rows, own: 0, unstored: 0, claims: Vec::new() };
        arrays.iter().for_each(|array| footprint.add(array));
        footprint
    }

    pub fn alone(&self) -> Size {
        let claimed: usize = self.claims.iter().map(|(used, _)| used).sum();
        Size { rows: self.rows, bytes: self.own + self.unstored + claimed }
    }

    fn add(&mut self, array: &dyn Array) {
        use DataType::*;
        let rows = array.len();
        match array.data_type() {
            Int64 if is_ones(array) => self.unstored += rows * 8,
            Utf8View => self.add_views(array.as_string_view()),
            BinaryView => self.add_views(array.as_binary_view()),
            List(_) => self.add_list(array.as_list::<i32>().values(), array.as_list::<i32>().offsets()),
            LargeList(_) => self.add_list(array.as_list::<i64>().values(), array.as_list::<i64>().offsets()),
            Map(..) => self.add_list(array.as_map().entries(), array.as_map().offsets()),
            ListView(_) => self.add_list_view(array.as_list_view::<i32>()),
            LargeListView(_) => self.add_list_view(array.as_list_view::<i64>()),
            FixedSizeList(..) => self.add(array.as_fixed_size_list().values()),
            Struct(_) => array.as_struct().columns().iter().for_each(|column| self.add(column)),
            Dictionary(..) => {
                self.add(array.as_any_dictionary().keys());
                self.add_drawn(array.as_any_dictionary().values(), rows);
            }
            RunEndEncoded(..) => downcast_run_array!(
                array => {
                    self.add(&array.values_slice());
                    self.own += array.values_slice().len() * 4;
                },
                _ => {},
            ),
            other => {
                self.own += match other.primitive_width() {
                    Some(width) => rows * width,
                    None => array.to_data().get_slice_memory_size().unwrap_or(array.get_buffer_memory_size()),
                }
            }
        }
    }

    fn add_list<O: OffsetSizeTrait>(&mut self, values: &dyn Array, offsets: &OffsetBuffer<O>) {
        self.own += (offsets.len() - 1) * size_of::<O>();
        self.add(&values.slice(span(offsets).start, span(offsets).len()));
    }

    fn add_list_view<O: OffsetSizeTrait>(&mut self, list: &GenericListViewArray<O>) {
        self.own += list.len() * 2 * size_of::<O>();
        self.add_drawn(list.values(), list.sizes().iter().map(|size| size.as_usize()).sum());
    }

    fn add_views<T: ByteViewType>(&mut self, array: &GenericByteViewArray<T>) {
        const SAMPLE: usize = 256;
        self.own += array.len() * 16;
        let used = match array.len() {
            _ if array.data_buffers().is_empty() => return,
            rows if self.strings == Strings::Rough && rows > SAMPLE => {
                array.slice(0, SAMPLE).total_buffer_bytes_used() * rows / SAMPLE
            }
            _ => array.total_buffer_bytes_used(),
        };
        let buffers = array.data_buffers().iter().map(|buffer| (buffer.as_ptr().addr(), buffer.len()));
        self.claims.push((used, buffers.collect()));
    }

    /// So many of some values that other batches may draw from as well, each taken to be of the mean size.
    fn add_drawn(&mut self, values: &ArrayRef, drawn: usize) {
        let all = Self::of_arrays(std::slice::from_ref(values), values.len(), Strings::Exact).alone().bytes;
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
        self.claims.push((used, vec![(address, all)]));
    }
}

/// Adds up a series of batches. What they share is counted only until all of its bytes have been.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    uncounted: HashMap<Shared, usize>,
}

impl Meter {
    /// What a batch adds to those before it.
    pub fn add(&mut self, batch: &Footprint) -> Size {
        const MAX_REMEMBERED: usize = 1 << 14;
        if self.uncounted.len() > MAX_REMEMBERED {
            self.uncounted.clear();
        }
        let mut bytes = batch.own;
        for (used, buffers) in &batch.claims {
            let mut left = *used;
            for shared @ (_, len) in buffers {
                let uncounted = self.uncounted.entry(*shared).or_insert(*len);
                let counted = left.min(*uncounted);
                (*uncounted, left, bytes) = (*uncounted - counted, left - counted, bytes + counted);
            }
        }
        Size { rows: batch.rows, bytes }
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
