//! Values of any ordered type as integers that compare alike.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::Result;
use datafusion::common::utils::normalize_float_zero;

use crate::join::value_type;
use crate::kernel::table::Chunks;

/// Turns values into positions. That of a NULL means nothing.
pub(super) enum Scale {
    /// The type fits 64 bits.
    Direct,
    /// Positions count the build side's distinct values: odd for each of those, and even for
    /// anything between two of them.
    Ranked { data_type: DataType, converter: RowConverter, sorted: Rows },
}

impl Scale {
    /// The scale for a column of the build side, and the position of each of its rows.
    pub fn fit((data_type, chunks): &Chunks) -> Result<(Self, Vec<i64>)> {
        let data_type = value_type(data_type).clone();
        let mut positions = Vec::with_capacity(chunks.iter().map(Array::len).sum());
        if fits_a_word(&data_type) {
            for chunk in chunks {
                positions.extend_from_slice(&Scale::Direct.positions(chunk)?);
            }
            return Ok((Scale::Direct, positions));
        }
        let converter = RowConverter::new(vec![SortField::new(data_type.clone())])?;
        let (mut rows, mut sorted) = (converter.empty_rows(0, 0), converter.empty_rows(0, 0));
        for chunk in chunks {
            converter.append(&mut rows, &[cast(chunk, &data_type)?])?;
        }
        let mut numbered: Vec<_> = rows.iter().zip(0..).collect();
        numbered.sort_unstable_by_key(|(value, _)| *value);
        positions.resize(numbered.len(), 0);
        for equal in numbered.chunk_by(|(a, _), (b, _)| a == b) {
            equal.iter().for_each(|(_, row)| positions[*row as usize] = 2 * sorted.num_rows() as i64 + 1);
            sorted.push(equal[0].0);
        }
        Ok((Scale::Ranked { data_type, converter, sorted }, positions))
    }

    pub fn positions(&self, values: &ArrayRef) -> Result<ScalarBuffer<i64>> {
        let Scale::Ranked { data_type, converter, sorted } = self else {
            return words(&cast(values, value_type(values.data_type()))?);
        };
        let values = converter.convert_columns(&[cast(values, data_type)?])?;
        let position = |value| {
            let (mut below, mut above) = (0, sorted.num_rows());
            while below < above {
                let middle = below.midpoint(above);
                if sorted.row(middle) < value { below = middle + 1 } else { above = middle }
            }
            2 * below as i64 + i64::from(below < sorted.num_rows() && sorted.row(below) == value)
        };
        Ok(values.iter().map(position).collect())
    }

    pub fn bytes(&self) -> usize {
        match self {
            Scale::Direct => 0,
            Scale::Ranked { sorted, .. } => sorted.size(),
        }
    }
}

fn fits_a_word(data_type: &DataType) -> bool {
    match data_type {
        DataType::Decimal32(..) | DataType::Decimal64(..) => true,
        DataType::Decimal128(precision, _) => *precision <= 18,
        DataType::Interval(_) => false,
        other => other.is_integer() || other.is_floating() || other.is_temporal(),
    }
}

fn words(values: &ArrayRef) -> Result<ScalarBuffer<i64>> {
    Ok(match values.data_type() {
        DataType::UInt64 => {
            values.as_primitive::<UInt64Type>().values().iter().map(|n| *n as i64 ^ i64::MIN).collect()
        }
        DataType::Decimal128(..) => {
            values.as_primitive::<Decimal128Type>().values().iter().map(|n| *n as i64).collect()
        }
        DataType::Decimal32(_, scale) | DataType::Decimal64(_, scale) => {
            words(&cast(values, &DataType::Decimal128(18, *scale))?)?
        }
        // DataFusion compares floats in their total order, but for the two zeros.
        float if float.is_floating() => {
            let values = normalize_float_zero(&cast(values, &DataType::Float64)?);
            let bits = values.as_primitive::<Float64Type>().values().iter().map(|x| x.to_bits() as i64);
            bits.map(|bits| if bits < 0 { bits ^ i64::MAX } else { bits }).collect()
        }
        _ => cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone(),
    })
}
