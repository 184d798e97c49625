//! Small numbers as keys of every type. Different numbers give different keys.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type, IntervalMonthDayNano, TimeUnit};

/// How many kinds of key there are.
pub const KINDS: usize = 22;

/// Keys range over `0..MAX_KEY`.
pub const MAX_KEY: i64 = 100;

/// The one kind with only two values.
pub const BOOLEAN: usize = 0;

pub fn column(kind: usize, keys: &[Option<i64>]) -> ArrayRef {
    let numbers =
        |f: fn(i64) -> i64| Arc::new(keys.iter().map(|key| key.map(f)).collect::<Int64Array>()) as ArrayRef;
    let to = |array: ArrayRef, data_type: DataType| cast(&array, &data_type).unwrap();
    // Around the 12 bytes that a view holds inline, and alike up to the last characters.
    let text = |key: i64| {
        if key == 0 {
            String::new()
        } else {
            format!("{}{key}", &"a long shared prefix/"[..[0, 10, 11, 21][key as usize % 4]])
        }
    };
    let texts = || Arc::new(keys.iter().map(|key| key.map(text)).collect::<StringArray>()) as ArrayRef;
    let dictionary = |key, values| DataType::Dictionary(Box::new(key), Box::new(values));
    let nulls = numbers(|key| key).logical_nulls();
    match kind {
        BOOLEAN => to(numbers(|key| key), DataType::Boolean),
        1 => numbers(|key| key),
        2 => numbers(|key| key << 32),
        3 => numbers(|key| if key % 2 == 0 { i64::MIN + key } else { i64::MAX - key }),
        4 => numbers(|key| key.wrapping_mul(0x1234_5678_9abc_def1)),
        5 => to(numbers(|key| key - 50), DataType::Int8),
        6 => to(numbers(|key| key * 600), DataType::UInt16),
        7 => to(to(numbers(|key| (key - 50) * 1000), DataType::Int32), DataType::Date32),
        8 => to(numbers(|key| key - 50), DataType::Timestamp(TimeUnit::Microsecond, None)),
        9 => to(numbers(|key| key - 50), DataType::Decimal128(30, 18)),
        10 => to(numbers(|key| key - 50), DataType::Decimal256(60, 40)),
        11 => {
            let float = |(row, key): (usize, &Option<i64>)| {
                key.map(|key| {
                    if key == 1 {
                        f64::NAN
                    } else if key == 0 && row % 2 == 0 {
                        -0.0
                    } else {
                        key as f64 / 4.0
                    }
                })
            };
            Arc::new(keys.iter().enumerate().map(float).collect::<Float64Array>())
        }
        12 => texts(),
        13 => to(texts(), DataType::Utf8View),
        14 => to(texts(), DataType::LargeBinary),
        15 => to(texts(), dictionary(DataType::Int32, DataType::Utf8)),
        16 => to(numbers(|key| key), dictionary(DataType::Int16, DataType::Int64)),
        17 => {
            let fields = vec![Field::new("a", DataType::Int64, true), Field::new("b", DataType::Utf8, true)];
            Arc::new(StructArray::new(fields.into(), vec![numbers(|key| key % 3), texts()], nulls))
        }
        18 => Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(
            keys.iter().map(|key| key.map(|key| vec![Some(key / 3); key as usize % 3 + 1])),
        )),
        19 => Arc::new(
            FixedSizeBinaryArray::try_from_sparse_iter_with_size(
                keys.iter().map(|key| key.map(|key| [7, 7, key as u8])),
                3,
            )
            .unwrap(),
        ),
        20 => Arc::new(
            keys.iter()
                .map(|key| key.map(|key| IntervalMonthDayNano::new(key as i32 % 2, 0, key / 2)))
                .collect::<IntervalMonthDayNanoArray>(),
        ),
        _ => to(numbers(|key| key), DataType::Float32),
    }
}
