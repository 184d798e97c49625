//! How often each key occurs.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use datafusion::common::{Result, ScalarValue, plan_err};
use foldhash::{HashMap, HashMapExt};

use super::place::partitions_of;
use crate::join::value_type;
use crate::kernel::{KeyEncoder, take_rows};
use crate::report::HotKey;
use crate::size::Size;

/// A count scaled up from fewer sampled rows than this is mostly noise.
const MIN_SAMPLES: f64 = 6.0;

/// The distribution of a key over some rows, estimated from a uniform sample. It is exact for up to
/// 65,536 rows.
#[derive(Debug, Clone, Default)]
pub struct KeyProfile {
    pub(super) size: Size,
    /// The columns of the distinct keys, most frequent first; none if there are no keys.
    pub(super) keys: Vec<ArrayRef>,
    /// The estimated rows of each key.
    pub(super) counts: Vec<f64>,
    /// The rows that each sampled row stands for; zero if the keys were declared, not counted.
    pub(super) scale: f64,
}

/// A profile of some named columns.
#[derive(Debug, Clone)]
pub(crate) struct KnownKeys {
    pub columns: Vec<String>,
    pub profile: KeyProfile,
}

impl KeyProfile {
    pub(super) fn of_sample(sample: &RecordBatch, size: Size) -> Result<Self> {
        let mut firsts: HashMap<u64, u32> = HashMap::with_capacity(sample.num_rows());
        let mut counts = vec![0u32; sample.num_rows()];
        for (hash, row) in identities(sample.columns())?.into_iter().zip(0..) {
            counts[*firsts.entry(hash).or_insert(row) as usize] += 1;
        }
        let mut counted: Vec<(u32, u32)> = (0..).zip(counts).filter(|(_, count)| *count > 0).collect();
        counted.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let scale = size.rows as f64 / sample.num_rows() as f64;
        let (rows, counts): (Vec<u32>, Vec<f64>) =
            counted.iter().map(|(row, count)| (*row, *count as f64 * scale)).unzip();
        Ok(Self { size, keys: take_rows(sample, &rows)?.columns().to_vec(), counts, scale })
    }

    /// Keys said to be hot, of `width` values each. Each counts as if it made up the whole input.
    pub(crate) fn declared(keys: &[Vec<ScalarValue>], width: usize) -> Result<Self> {
        const ROWS: usize = 1 << 30;
        if keys.is_empty() || width == 0 || keys.iter().any(|key| key.len() != width) {
            return plan_err!("each hot key needs one value for each of the {width} key columns");
        }
        let column = |i: usize| {
            let typed = keys.iter().map(|key| key[i].data_type()).find(|data_type| !data_type.is_null());
            let values = keys.iter().map(|key| key[i].cast_to(typed.as_ref().unwrap_or(&DataType::Utf8)));
            ScalarValue::iter_to_array(values.collect::<Result<Vec<_>>>()?)
        };
        Ok(Self {
            size: Size { rows: ROWS, bytes: usize::MAX / 4 },
            keys: (0..width).map(column).collect::<Result<_>>()?,
            counts: vec![ROWS as f64; keys.len()],
            scale: 0.0,
        })
    }

    /// The same shares, for an input of so many times the rows.
    pub(super) fn scaled_by(mut self, factor: f64) -> Self {
        self.counts.iter_mut().for_each(|count| *count *= factor);
        let size = self.size.scaled_to((self.size.rows as f64 * factor) as usize);
        Self { size, scale: self.scale * factor, ..self }
    }

    /// The same for rows that are as wide as those of `like`.
    pub(crate) fn with_width_of(self, like: Option<Size>) -> Self {
        Self { size: like.map_or(self.size, |like| like.scaled_to(self.size.rows)), ..self }
    }

    /// The profile with its columns in the given order, and of the given types.
    pub(crate) fn arranged(&self, columns: impl IntoIterator<Item = (usize, DataType)>) -> Result<Self> {
        let strict = CastOptions { safe: false, ..Default::default() };
        let cast = |(i, to): (usize, DataType)| {
            self.keys.get(i).map(|keys| cast_with_options(keys, value_type(&to), &strict))
        };
        Ok(Self { keys: columns.into_iter().filter_map(cast).collect::<Result<_, _>>()?, ..self.clone() })
    }

    /// The number of rows that the profile describes.
    pub fn rows(&self) -> usize {
        self.size.rows
    }

    /// Whether most rows are known to share their key with many others. A key that a sample saw just a few
    /// times doesn't count: those may be all its rows, lying side by side.
    pub(crate) fn repeats(&self) -> bool {
        const MANY: f64 = 16.0;
        let common =
            (0..self.counts.len()).take_while(|key| self.counts[*key] >= MANY && self.is_reliable(*key));
        common.map(|key| self.counts[key]).sum::<f64>() > self.size.rows as f64 / 2.0
    }

    /// Whether every row was counted.
    pub fn is_exact(&self) -> bool {
        self.scale == 1.0 || self.size.rows == 0
    }

    pub(super) fn is_reliable(&self, key: usize) -> bool {
        self.is_exact() || self.counts[key] >= self.scale * MIN_SAMPLES
    }

    /// How many keys the sample met more than once, or all if it is exact. They come first.
    pub(super) fn repeated(&self) -> usize {
        self.counts.partition_point(|count| self.is_exact() || *count > self.scale * 1.5)
    }

    /// Whether a key has a NULL in a column that isn't among the `null_safe` ones.
    pub(super) fn has_null(&self, key: usize, null_safe: &[bool]) -> bool {
        let mut strict = self.keys.iter().enumerate().filter(|(i, _)| null_safe.get(*i) != Some(&true));
        strict.any(|(_, column)| column.is_null(key) || column.data_type().is_null())
    }

    /// The estimated rows of such keys.
    pub(super) fn null_rows(&self, null_safe: &[bool]) -> f64 {
        let nulls = self.counts.iter().enumerate().filter(|(key, _)| self.has_null(*key, null_safe));
        nulls.fold(0.0, |total, (_, count)| total + count).min(self.size.rows as f64)
    }

    /// The share of rows with a NULL in some key column.
    pub fn null_share(&self) -> f64 {
        self.null_rows(&[]) / self.size.rows.max(1) as f64
    }

    /// Up to `count` of the most frequent keys without NULLs, leaving out those that the sample
    /// can't tell from the rest.
    pub fn heaviest(&self, count: usize) -> Vec<HotKey> {
        let keys = (0..self.counts.len()).take_while(|key| self.is_reliable(*key));
        keys.filter(|key| !self.has_null(*key, &[])).take(count).map(|key| self.describe(key)).collect()
    }

    pub(super) fn describe(&self, key: usize) -> HotKey {
        let values: Vec<String> = self.keys.iter().map(|column| literal(column, key)).collect();
        HotKey {
            key: if values.len() == 1 { values.concat() } else { format!("({})", values.join(", ")) },
            share: (self.scale > 0.0).then(|| self.counts[key] / self.size.rows as f64),
        }
    }

    /// The rows of the fullest partition over the mean, in an unsalted shuffle on this key.
    pub fn imbalance(&self, partitions: usize) -> Result<f64> {
        if self.counts.is_empty() || partitions == 0 {
            return Ok(1.0);
        }
        // Keys too rare to have been counted spread evenly.
        let counted = (0..self.counts.len()).take_while(|key| self.is_reliable(*key)).count();
        let mut loads = vec![self.counts[counted..].iter().sum::<f64>() / partitions as f64; partitions];
        for (partition, count) in
            partitions_of(&self.keys, partitions)?.into_iter().zip(&self.counts[..counted])
        {
            loads[partition] += count;
        }
        Ok(loads.into_iter().fold(0.0, f64::max) * partitions as f64 / self.size.rows as f64)
    }

    /// A `SKEW` hint for the keys that would overload one of so many partitions, if there are any.
    pub fn skew_hint(&self, table: &str, columns: &[&str], partitions: usize) -> Option<String> {
        const MAX_KEYS: usize = 32;
        let is_hot = |key: &HotKey| key.share.is_some_and(|share| share * partitions as f64 > 0.5);
        let keys: Vec<String> =
            self.heaviest(MAX_KEYS).into_iter().filter(is_hot).map(|key| key.key).collect();
        let columns: Vec<String> = columns.iter().map(|column| quote(column)).collect();
        let columns = if columns.len() == 1 { columns.concat() } else { format!("({})", columns.join(", ")) };
        (!keys.is_empty()).then(|| format!("/*+ SKEW({}, {columns}, ({})) */", quote(table), keys.join(", ")))
    }
}

/// A number for each row that is the same for equal keys, with NULL equal to NULL.
pub(super) fn identities(columns: &[ArrayRef]) -> Result<Vec<u64>> {
    if columns.is_empty() {
        return Ok(Vec::new());
    }
    Ok(KeyEncoder::new(columns.iter().map(|column| (column.data_type().clone(), true)))
        .encode(columns)?
        .hashes(0))
}

fn literal(column: &ArrayRef, row: usize) -> String {
    let text = array_value_to_string(column, row).unwrap_or_default();
    match column.data_type() {
        _ if column.is_null(row) => "NULL".to_owned(),
        bare if bare.is_integer() || bare.is_decimal() => text,
        _ => quote(&text),
    }
}

/// A SQL string that is safe inside a comment and on a terminal: a `*` could end the comment.
fn quote(text: &str) -> String {
    let is_unsafe = |c: char| c == '*' || c == '\\' || c.is_control();
    let text = text.replace('\'', "''");
    if !text.contains(is_unsafe) {
        return format!("'{text}'");
    }
    let escape = |c: char| if is_unsafe(c) { format!("\\{:04X}", c as u32) } else { c.to_string() };
    format!("U&'{}'", text.chars().map(escape).collect::<String>())
}
