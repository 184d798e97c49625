//! A column of the build side, addressed by row number.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanBufferBuilder, GenericByteArray, GenericByteViewArray,
    MAX_INLINE_VIEW_LEN, PrimitiveArray, downcast_primitive_array, new_empty_array, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{concat, interleave};
use arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, BinaryType, ByteArrayType, ByteViewType, DataType, Utf8Type,
};
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use futures::future::{BoxFuture, FutureExt};

use super::Resources;
use super::arena::{Arena, Region};
use super::gather::{Pick, gather, gather_values, pick_nulls};
use super::ones::{is_ones, ones};
use super::parallel::{joined, morsels, parallel};

/// Arrays with 32-bit offsets are concatenated only below this size.
const MAX_CONCAT_BYTES: usize = 1 << 30;

/// Copying more in one step would hold up the other tasks of the thread.
const QUICK_BYTES: usize = 1 << 20;

/// The rows of a column in table order.
pub(super) enum Column {
    Whole(ArrayRef),
    /// Too large to copy, or of a type that can't be copied or padded in one array.
    Chunked {
        chunks: Vec<ArrayRef>,
        /// The input row at which each chunk starts.
        starts: Vec<u32>,
        order: Option<ScalarBuffer<u32>>,
    },
}

/// How to lay a column out.
#[derive(Clone)]
pub(super) struct Arrangement {
    /// The input row to put at each position, unless rows stay in input order.
    pub order: Option<ScalarBuffer<u32>>,
    pub resources: Resources,
}

impl Column {
    pub async fn assemble(data_type: &DataType, chunks: Vec<ArrayRef>, how: &Arrangement) -> Result<Self> {
        if chunks.is_empty() {
            return Ok(Column::Whole(new_empty_array(data_type)));
        }
        // One such row gathers like any number of them.
        if chunks.iter().all(|chunk| is_ones(chunk)) {
            return Ok(Column::Whole(ones(1)));
        }
        if data_type.is_primitive() || matches!(data_type, DataType::Utf8View | DataType::BinaryView) {
            return Ok(Column::Whole(assemble_flat(chunks, how).await?));
        }
        let bytes: usize = chunks.iter().map(Array::get_buffer_memory_size).sum();
        // A union has no validity of its own, so its NULLs must come from a further chunk.
        if bytes <= MAX_CONCAT_BYTES && !matches!(data_type, DataType::Union(..)) {
            match data_type {
                DataType::Utf8 => return assemble_bytes::<Utf8Type>(chunks, how).await.map(Column::Whole),
                DataType::Binary => {
                    return assemble_bytes::<BinaryType>(chunks, how).await.map(Column::Whole);
                }
                _ => {}
            }
            let (chunks, order) = (chunks.clone(), how.order.clone());
            let copy = move || {
                let whole = concat(&chunks.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()?;
                order.map_or(Some(Arc::clone(&whole)), |order| gather(&whole, &Pick::Rows(&order)).ok())
            };
            if let Some(whole) =
                if bytes <= QUICK_BYTES { copy() } else { joined(SpawnedTask::spawn_blocking(copy)).await? }
            {
                return Ok(Column::Whole(whole));
            }
        }
        let mut end = 0;
        let starts = chunks.iter().map(|chunk| {
            end += chunk.len();
            (end - chunk.len()) as u32
        });
        Ok(Column::Chunked { starts: starts.collect(), chunks, order: how.order.clone() })
    }

    pub fn gather(&self, pick: &Pick) -> Result<ArrayRef> {
        let (chunks, starts, order) = match self {
            Column::Whole(array) => return gather(array, pick),
            Column::Chunked { chunks, starts, order } => (chunks, starts, order),
        };
        let null = new_null_array(chunks[0].data_type(), 1);
        let arrays: Vec<&dyn Array> = chunks.iter().chain([&null]).map(AsRef::as_ref).collect();
        let locate = |row: u32| {
            let row = order.as_ref().map_or(row, |order| order[row as usize]);
            let chunk = starts.partition_point(|start| *start <= row) - 1;
            (chunk, (row - starts[chunk]) as usize)
        };
        let places: Vec<_> = (0..pick.len()).map(|i| pick.row(i).map_or((chunks.len(), 0), locate)).collect();
        Ok(interleave(&arrays, &places)?)
    }

    pub fn arrays(&self) -> &[ArrayRef] {
        match self {
            Column::Whole(array) => std::slice::from_ref(array),
            Column::Chunked { chunks, .. } => chunks,
        }
    }
}

/// Assembles primitives or views, on all workers. There must be at least one chunk.
pub(super) fn assemble_flat(chunks: Vec<ArrayRef>, how: &Arrangement) -> BoxFuture<'_, Result<ArrayRef>> {
    let first = Arc::clone(&chunks[0]);
    if chunks.len() == 1 && how.order.is_none() {
        return futures::future::ok(first).boxed();
    }
    let first = first.as_ref();
    downcast_primitive_array! {
        first => assemble_primitives(first, chunks, how),
        DataType::Utf8View => assemble_views(first.as_string_view(), chunks, how),
        _ => assemble_views(first.as_binary_view(), chunks, how),
    }
}

fn assemble_primitives<'a, T: ArrowPrimitiveType>(
    first: &PrimitiveArray<T>,
    chunks: Vec<ArrayRef>,
    how: &'a Arrangement,
) -> BoxFuture<'a, Result<ArrayRef>> {
    let data_type = first.data_type().clone();
    let nulls = arrange_nulls(&chunks, how);
    let values = chunks.into_iter().map(|chunk| (chunk.as_primitive::<T>().values().clone(), ()));
    let finish =
        move |values| Arc::new(PrimitiveArray::<T>::new(values, nulls).with_data_type(data_type)) as _;
    arrange(values.collect(), |_, ()| {}, how).map(|values| values.map(finish)).boxed()
}

/// Only the views are copied: they go on pointing into the buffers that they came with.
fn assemble_views<'a, T: ByteViewType>(
    _: &GenericByteViewArray<T>,
    chunks: Vec<ArrayRef>,
    how: &'a Arrangement,
) -> BoxFuture<'a, Result<ArrayRef>> {
    let nulls = arrange_nulls(&chunks, how);
    let mut buffers = Vec::new();
    let mut known = foldhash::HashMap::default();
    let views = chunks.into_iter().map(|chunk| {
        let chunk = chunk.as_byte_view::<T>();
        // Neighbouring batches often share a buffer, which must be listed, and counted, once.
        let numbers = chunk.data_buffers().iter().map(|buffer| {
            *known.entry((buffer.as_ptr().addr(), buffer.len())).or_insert_with(|| {
                buffers.push(buffer.clone());
                buffers.len() as u32 - 1
            })
        });
        (chunk.views().clone(), numbers.collect::<Vec<u32>>())
    });
    let views = views.collect();
    let renumber = |views: &mut [u128], numbers: Vec<u32>| {
        for view in views.iter_mut().filter(|view| **view as u32 > MAX_INLINE_VIEW_LEN) {
            let number = numbers[(*view >> 64) as u32 as usize];
            *view = *view & !(u128::from(u32::MAX) << 64) | u128::from(number) << 64;
        }
    };
    let finish = move |views| {
        // SAFETY: each view was valid, and now names the place of its buffer in `buffers`.
        Arc::new(unsafe { GenericByteViewArray::<T>::new_unchecked(views, buffers, nulls) }) as _
    };
    arrange(views, renumber, how).map(|views| views.map(finish)).boxed()
}

/// Assembles strings of at most [`MAX_CONCAT_BYTES`] in all.
async fn assemble_bytes<T: ByteArrayType<Offset = i32>>(
    chunks: Vec<ArrayRef>,
    how: &Arrangement,
) -> Result<ArrayRef> {
    let (whole, resources) = (concat_bytes::<T>(chunks, how.resources).await?, how.resources);
    let Some(order) = how.order.clone() else { return Ok(whole) };
    let rows = resources.morsel_rows(order.len());
    let starts = (0..order.len().max(1)).step_by(rows).collect();
    let in_order =
        move |start: usize| gather(&whole, &Pick::Rows(&order[start..order.len().min(start + rows)]));
    let pieces = parallel(resources.workers, starts, in_order).await?;
    concat_bytes::<T>(pieces.into_iter().collect::<Result<_>>()?, resources).await
}

async fn concat_bytes<T: ByteArrayType<Offset = i32>>(
    chunks: Vec<ArrayRef>,
    resources: Resources,
) -> Result<ArrayRef> {
    if let [only] = &chunks[..] {
        return Ok(Arc::clone(only));
    }
    let how = Arrangement { order: None, resources };
    let nulls = arrange_nulls(&chunks, &how);
    let (mut ends, mut bytes, mut length) = (vec![(ScalarBuffer::from(vec![0]), 0)], Vec::new(), 0);
    for chunk in &chunks {
        let (chunk, rows) = (chunk.as_bytes::<T>(), chunk.len());
        let (first, last) = (chunk.offsets()[0], chunk.offsets()[rows]);
        ends.push((chunk.offsets().inner().slice(1, rows), length - first));
        bytes.push((
            ScalarBuffer::<u8>::new(chunk.values().clone(), first as usize, (last - first) as usize),
            (),
        ));
        length += last - first;
    }
    drop(chunks);
    let offsets = arrange(ends, |ends, shift| ends.iter_mut().for_each(|end| *end += shift), &how).await?;
    let bytes = arrange(bytes, |_, ()| {}, &how).await?.into_inner();
    // SAFETY: each string was valid, and its offsets have moved as far as its bytes.
    Ok(Arc::new(unsafe {
        GenericByteArray::<T>::new_unchecked(OffsetBuffer::new_unchecked(offsets), bytes, nulls)
    }))
}

/// Some values, and what adjusting them takes.
type Chunk<T, A> = (ScalarBuffer<T>, A);

/// Concatenates the chunks, lets `adjust` touch up the copy of each, and puts the rows in order.
async fn arrange<T: ArrowNativeType, A: Send + 'static>(
    chunks: Vec<Chunk<T, A>>,
    adjust: fn(&mut [T], A),
    how: &Arrangement,
) -> Result<ScalarBuffer<T>> {
    let (arena, regions) = Arena::with_regions(chunks.iter().map(|(values, _)| values.len()));
    let morsels =
        morsels(regions.into_iter().zip(chunks).collect(), |(_, (values, _))| values.len(), how.resources);
    let copy = move |morsel: Vec<(Region<T>, Chunk<T, A>)>| {
        for (mut region, (values, argument)) in morsel {
            adjust(region.copy_from(&values), argument);
        }
    };
    parallel(how.resources.workers, morsels, copy).await?;
    let values = ScalarBuffer::from(arena.freeze());
    let Some(order) = how.order.clone() else { return Ok(values) };
    let morsel_rows = how.resources.morsel_rows(order.len());
    let (arena, regions) = Arena::with_regions(order.chunks(morsel_rows).map(<[u32]>::len));
    parallel(
        how.resources.workers,
        regions.into_iter().enumerate().collect(),
        move |(morsel, mut region)| {
            let rows = order.chunks(morsel_rows).nth(morsel).unwrap_or_default();
            region.copy_from(&gather_values(&values, rows));
        },
    )
    .await?;
    Ok(arena.freeze().into())
}

fn arrange_nulls(chunks: &[ArrayRef], how: &Arrangement) -> Option<NullBuffer> {
    if chunks.iter().all(|chunk| chunk.null_count() == 0) {
        return None;
    }
    let mut valid = BooleanBufferBuilder::new(chunks.iter().map(Array::len).sum());
    for chunk in chunks {
        match chunk.nulls() {
            Some(nulls) => valid.append_buffer(nulls.inner()),
            None => valid.append_n(chunk.len(), true),
        }
    }
    let nulls = NullBuffer::new(valid.finish());
    match &how.order {
        Some(order) => pick_nulls(Some(&nulls), &Pick::Rows(order)),
        None => Some(nulls),
    }
}
