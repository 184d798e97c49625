//! Amounts of data: what they cost a join, and reading and writing them as text.

use std::fmt;
use std::ops::{Add, AddAssign};

use arrow::datatypes::Schema;
use serde::{Deserialize, Serialize};

/// An amount of data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    /// Number of rows.
    pub rows: usize,
    /// Bytes that those rows take in Arrow's format, not counting unused parts of shared buffers.
    pub bytes: usize,
}

impl Size {
    /// What a hash table adds for each row, about.
    const INDEX_BYTES_PER_ROW: usize = 22;

    /// The size of a finished table of these rows. The lighter side is the one to build.
    pub(crate) fn weight(self) -> usize {
        self.bytes.saturating_add(self.rows.saturating_mul(Self::INDEX_BYTES_PER_ROW))
    }

    /// A guess for so many rows of this schema.
    pub(crate) fn of(schema: &Schema, rows: usize) -> Size {
        let bytes =
            schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(32)).sum();
        Size { rows: 1, bytes }.scaled_to(rows)
    }

    /// So many rows of the same width.
    pub(crate) fn scaled_to(self, rows: usize) -> Size {
        Size { rows, bytes: rows.saturating_mul(self.bytes / self.rows.max(1)) }
    }

    /// The most memory in use while a table of these rows is built: the columns are copied once,
    /// and the keys are partitioned or the rows reordered.
    pub(crate) fn build_peak(self) -> usize {
        self.weight().saturating_add(self.bytes).saturating_add(self.rows.saturating_mul(12))
    }
}

impl Add for Size {
    type Output = Size;

    fn add(self, other: Size) -> Size {
        Size { rows: self.rows + other.rows, bytes: self.bytes.saturating_add(other.bytes) }
    }
}

impl AddAssign for Size {
    fn add_assign(&mut self, other: Size) {
        *self = *self + other;
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rows/{}", self.rows, human_bytes(self.bytes))
    }
}

pub(crate) use datafusion::common::human_readable_size as human_bytes;

const UNITS: [&str; 6] = ["", "k", "m", "g", "t", "p"];

/// Reads a size as Spark does: a whole number with an optional binary unit, in any case, such as
/// `10485760`, `10m`, `10MB` or `10MiB`.
pub fn parse_bytes(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start();
    let prefix = unit.strip_suffix("ib").filter(|prefix| !prefix.is_empty());
    let prefix = prefix.or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = UNITS.iter().position(|known| *known == prefix)?;
    number.parse::<usize>().ok()?.checked_mul(1024usize.checked_pow(power as u32)?)
}

/// The shortest text that [`parse_bytes`] reads back as `bytes`.
pub(crate) fn format_bytes(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
    format!("{}{}B", bytes >> (10 * power), UNITS[power].to_ascii_uppercase())
}
