//! Key columns of any type, reduced to 64-bit words and byte strings.

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, ByteView, MAX_INLINE_VIEW_LEN, UInt64Array};
use arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{ArrowNativeType, DataType, UInt64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::Result;
use datafusion::common::utils::normalize_float_zero;
use foldhash::SharedSeed;
use foldhash::fast::SeedableRandomState;

use super::NONE;
use super::cpu::{PREFETCH_ROWS, prefetch};

/// How one key column is reduced.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Shape {
    /// The `Null` type: nothing but the absence of a value.
    Empty,
    Boolean,
    /// Values of this many bytes, equal when their bits are.
    Fixed(usize),
    Bytes,
    /// Goes through Arrow's row format.
    Nested,
}

impl Shape {
    fn of(data_type: &DataType) -> Shape {
        use DataType::*;
        match data_type {
            Null => Shape::Empty,
            Boolean => Shape::Boolean,
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => Shape::Bytes,
            Dictionary(_, values) => Shape::of(values),
            other => other.primitive_width().map_or(Shape::Nested, Shape::Fixed),
        }
    }
}

/// Reduces key columns so that equal keys, on either side of a join, give equal [`Keys`].
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct KeyEncoder {
    /// Each with whether two of its NULLs are equal.
    shapes: Vec<(Shape, bool)>,
}

impl KeyEncoder {
    /// Takes the type of each column, and whether two of its NULLs are equal.
    pub fn new(columns: impl IntoIterator<Item = (DataType, bool)>) -> Self {
        Self {
            shapes: columns
                .into_iter()
                .map(|(data_type, null_safe)| (Shape::of(&data_type), null_safe))
                .collect(),
        }
    }

    pub(super) fn matches_nulls(&self) -> bool {
        self.shapes.iter().any(|(_, null_safe)| *null_safe)
    }

    pub fn encode(&self, columns: &[ArrayRef]) -> Result<Keys> {
        let len = columns[0].len();
        let mut words = WordPacker::default();
        let mut strings = Vec::new();
        let mut valid = None;
        for ((shape, null_safe), column) in self.shapes.iter().zip(columns) {
            let nulls = column.logical_nulls().filter(|nulls| nulls.null_count() > 0);
            // Where NULL is a key, whatever lies under it must not tell two NULLs apart.
            let blank = nulls.as_ref().filter(|_| *null_safe);
            let column = plain(column, *shape)?;
            match shape {
                Shape::Empty => words.push(1, vec![0; len].into(), None),
                Shape::Boolean => {
                    let bits = column.as_boolean().values();
                    words.push(1, bits.iter().map(u64::from).collect(), blank);
                }
                Shape::Fixed(width) => words.push_fixed(&column, *width, blank),
                Shape::Bytes | Shape::Nested => strings.push(blanked(column.as_binary_view(), blank)),
            }
            if *null_safe {
                words.push(1, vec![1; len].into(), blank);
            } else {
                valid = NullBuffer::union(valid.as_ref(), nulls.as_ref());
            }
        }
        Ok(Keys { len, words: words.words, strings, valid })
    }
}

/// The column without dictionaries or negative zeros, and with variable-width values as views.
fn plain(column: &ArrayRef, shape: Shape) -> Result<ArrayRef> {
    if let Some(dictionary) = column.as_any_dictionary_opt() {
        let (values, keys) = (dictionary.values(), dictionary.keys());
        return match values.len() < keys.len() {
            true => Ok(take(&plain(values, shape)?, keys, None)?),
            false => plain(&take(values, keys, None)?, shape),
        };
    }
    Ok(match (shape, column.data_type()) {
        (Shape::Bytes, DataType::Utf8 | DataType::LargeUtf8) => {
            cast(&cast(column, &DataType::Utf8View)?, &DataType::BinaryView)?
        }
        (Shape::Bytes, _) => cast(column, &DataType::BinaryView)?,
        (Shape::Nested, data_type) => {
            let converter = RowConverter::new(vec![SortField::new(data_type.clone())])?;
            let rows = converter.convert_columns(std::slice::from_ref(column))?;
            Arc::new(BinaryViewArray::from(&rows.try_into_binary()?))
        }
        _ => normalize_float_zero(column),
    })
}

/// The strings without their null buffer, and empty wherever `blank` has a NULL.
fn blanked(strings: &BinaryViewArray, blank: Option<&NullBuffer>) -> BinaryViewArray {
    let (views, buffers, _) = strings.clone().into_parts();
    // SAFETY: each view is one of a valid array over the same buffers, or the empty view.
    unsafe { BinaryViewArray::new_unchecked(zero_nulls(views, blank), buffers, None) }
}

fn zero_nulls<T: ArrowNativeType>(values: ScalarBuffer<T>, nulls: Option<&NullBuffer>) -> ScalarBuffer<T> {
    let Some(nulls) = nulls else { return values };
    let kept = values.iter().zip(nulls.iter());
    kept.map(|(value, valid)| if valid { *value } else { T::default() }).collect()
}

/// Packs narrow fields together, so that most keys fit one word.
#[derive(Default)]
struct WordPacker {
    words: Vec<ScalarBuffer<u64>>,
    free_bits: usize,
}

impl WordPacker {
    fn push(&mut self, bits: usize, field: ScalarBuffer<u64>, blank: Option<&NullBuffer>) {
        let field = zero_nulls(field, blank);
        match self.words.last_mut() {
            Some(word) if bits <= self.free_bits => {
                let mask = (1 << bits) - 1;
                *word = word.iter().zip(field.iter()).map(|(w, f)| w << bits | f & mask).collect();
                self.free_bits -= bits;
            }
            _ => {
                self.words.push(field);
                self.free_bits = 64 - bits;
            }
        }
    }

    /// Narrow integers are sign-extended, so that a range around zero stays dense.
    fn push_fixed(&mut self, column: &ArrayRef, width: usize, blank: Option<&NullBuffer>) {
        fn widen<T: ArrowNativeType + Into<i64>>(values: &[T]) -> ScalarBuffer<u64> {
            values.iter().map(|value| (*value).into() as u64).collect()
        }
        let data = column.to_data();
        let bytes = data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width);
        match width {
            1 => self.push(8, widen::<i8>(bytes.typed_data()), blank),
            2 => self.push(16, widen::<i16>(bytes.typed_data()), blank),
            4 => self.push(32, widen::<i32>(bytes.typed_data()), blank),
            8 if bytes.as_ptr().cast::<u64>().is_aligned() => self.push(64, bytes.into(), blank),
            _ => {
                for word in 0..width / 8 {
                    let values = bytes.chunks_exact(width);
                    let field = values.map(|value| u64::from_ne_bytes(value.as_chunks().0[word]));
                    self.push(64, field.collect(), blank);
                }
            }
        }
    }
}

/// The keys of some rows. Two keys are equal when all their words and strings are.
#[derive(Debug, Clone)]
pub(crate) struct Keys {
    len: usize,
    words: Vec<ScalarBuffer<u64>>,
    strings: Vec<BinaryViewArray>,
    valid: Option<NullBuffer>,
}

impl Keys {
    pub fn len(&self) -> usize {
        self.len
    }

    /// NULL where a key can match nothing.
    pub fn valid(&self) -> Option<&NullBuffer> {
        self.valid.as_ref()
    }

    /// The same keys, of which only those of the `live` rows can match.
    pub(super) fn restricted(self, live: Option<&NullBuffer>) -> Self {
        Self { valid: NullBuffer::union(self.valid.as_ref(), live), ..self }
    }

    /// Whether the code of a key is the key itself, so that equal codes need no checking.
    pub fn is_exact(&self) -> bool {
        self.words.len() == 1 && self.strings.is_empty()
    }

    /// One word a row: the key if it fits, else its hash.
    pub fn codes(&self, seed: u64) -> ScalarBuffer<u64> {
        if self.is_exact() { self.words[0].clone() } else { self.hashes(seed).into() }
    }

    /// The same for one seed throughout a process, but not between processes.
    pub fn hashes(&self, seed: u64) -> Vec<u64> {
        let state = SeedableRandomState::with_seed(seed, SharedSeed::global_random());
        let mut hashes = vec![0u64; self.len];
        for words in &self.words {
            for (hash, word) in hashes.iter_mut().zip(words.iter()) {
                *hash = state.hash_one((*hash, *word));
            }
        }
        for strings in &self.strings {
            let buffers = strings.data_buffers();
            for (hash, view) in hashes.iter_mut().zip(strings.views().iter()) {
                let mut hasher = state.build_hasher();
                hasher.write_u128(u128::from(*hash) << 32 | u128::from(*view as u32));
                match *view as u32 <= MAX_INLINE_VIEW_LEN {
                    true => hasher.write_u128(*view),
                    false => {
                        let bytes = long_bytes(*view, buffers);
                        blocks(bytes).for_each(|block| hasher.write_u128(block));
                        hasher.write_u128(last_block(bytes));
                    }
                }
                *hash = hasher.finish();
            }
        }
        hashes
    }

    /// The words, then the strings, as arrays that can be concatenated and reordered.
    pub(super) fn parts(&self) -> Vec<ArrayRef> {
        let words = self.words.iter().map(|words| Arc::new(UInt64Array::new(words.clone(), None)) as _);
        words.chain(self.strings.iter().map(|strings| Arc::new(strings.clone()) as _)).collect()
    }

    /// The inverse of [`Self::parts`].
    pub(super) fn from_parts(parts: &[ArrayRef]) -> Self {
        let words = parts.iter().filter_map(|part| part.as_primitive_opt::<UInt64Type>());
        Self {
            len: parts[0].len(),
            words: words.map(|words| words.values().clone()).collect(),
            strings: parts.iter().filter_map(|part| part.as_binary_view_opt().cloned()).collect(),
            valid: None,
        }
    }

    /// Sets `ours[i]` to [`NONE`] unless that key of ours equals key `their_row(i)` of `theirs`.
    #[inline]
    pub(super) fn reject_unequal(&self, ours: &mut [u32], theirs: &Keys, their_row: impl Fn(usize) -> usize) {
        let ahead = |ours: &[u32], i: usize| ours.get(i).map_or(0, |row| *row as usize);
        for (our_words, their_words) in self.words.iter().zip(&theirs.words) {
            for i in 0..ours.len() {
                prefetch(our_words, ahead(ours, i + PREFETCH_ROWS));
                if our_words.get(ours[i] as usize) != Some(&their_words[their_row(i)]) {
                    ours[i] = NONE;
                }
            }
        }
        for (our_strings, their_strings) in self.strings.iter().zip(&theirs.strings) {
            let (views, buffers) = (&our_strings.views()[..], our_strings.data_buffers());
            let (their_views, their_buffers) = (&their_strings.views()[..], their_strings.data_buffers());
            for i in 0..ours.len() {
                // A long string takes two dependent loads: its view, then its bytes.
                prefetch(views, ahead(ours, i + PREFETCH_ROWS));
                if let Some(&view) = views.get(ahead(ours, i + PREFETCH_ROWS / 2))
                    && view as u32 > MAX_INLINE_VIEW_LEN
                {
                    let bytes = long_bytes(view, buffers);
                    prefetch(bytes, 0);
                    prefetch(bytes, bytes.len() - 1);
                }
                let theirs = their_views[their_row(i)];
                let equal = views.get(ours[i] as usize).is_some_and(|&view| {
                    if view as u32 <= MAX_INLINE_VIEW_LEN || view as u64 != theirs as u64 {
                        return view == theirs;
                    }
                    let (ours, theirs) = (long_bytes(view, buffers), long_bytes(theirs, their_buffers));
                    last_block(ours) == last_block(theirs)
                        && blocks(ours).zip(blocks(theirs)).all(|(a, b)| a == b)
                });
                if !equal {
                    ours[i] = NONE;
                }
            }
        }
    }
}

/// The bytes of a view that doesn't hold them inline.
#[inline(always)]
fn long_bytes(view: u128, buffers: &[Buffer]) -> &[u8] {
    let view = ByteView::from(view);
    &buffers[view.buffer_index as usize][view.offset as usize..][..view.length as usize]
}

/// Long strings are compared and hashed in blocks of sixteen bytes, inline: for a typical key, a
/// call would cost more than the work. These are all the blocks but the last.
#[inline(always)]
fn blocks(bytes: &[u8]) -> impl Iterator<Item = u128> {
    bytes[..bytes.len() - 1].as_chunks().0.iter().map(|block| u128::from_ne_bytes(*block))
}

/// May overlap the block before it, or itself.
#[inline(always)]
fn last_block(bytes: &[u8]) -> u128 {
    let word = |at: usize| u128::from(u64::from_ne_bytes(bytes[at..at + 8].as_chunks().0[0]));
    word(bytes.len().saturating_sub(16)) << 64 | word(bytes.len() - 8)
}
