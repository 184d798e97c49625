//! The tables, in memory for the oracle and as Parquet for DataFusion.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::DataType;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::{EnabledStatistics, WriterProperties};
use rand::prelude::*;

use super::query::{Float, Kind, Row, Value};

/// Every table has these names, so that a filter that goes by name can reach the wrong column.
/// `lo` and `hi`, `f` and `g`, and `s` and `t` are the ends of intervals.
pub const COLUMNS: [(&str, Kind); 9] = {
    use Kind::*;
    [
        ("id", Int),
        ("k", Int),
        ("j", Int),
        ("lo", Int),
        ("hi", Int),
        ("f", Float),
        ("g", Float),
        ("s", Text),
        ("t", Text),
    ]
};

const FLOATS: [f64; 10] = [f64::NEG_INFINITY, -2.5, -1.0, -0.0, 0.0, 0.5, 1.0, 7.25, f64::INFINITY, f64::NAN];

/// In order. A string view holds the long ones out of line, and can't tell them apart by its prefix.
pub const TEXTS: [&str; 10] =
    ["", "0", "1", "10", "2", "a", "a-long-shared-prefix-1", "a-long-shared-prefix-2", "b", "é"];

pub struct Table {
    pub name: String,
    pub rows: Vec<Row>,
    /// The statement that registers the files.
    pub create: String,
}

/// Writes the tables. They don't depend on the range of seeds, so a case can be run again alone.
pub fn write(folder: &Path) -> Vec<Table> {
    let mut rng = StdRng::seed_from_u64(0);
    let sizes = [0, 1, 5, 8, 12, 20, 30, 40, 60, 90, 150, 300];
    let table = |(number, size): (usize, i64)| {
        let name = format!("t{number:02}");
        let shares = Shares { hot: [0.0, 0.7, 0.3][number % 3], null: [0.1, 0.0, 0.1, 0.3, 0.0][number % 5] };
        let mut rows: Vec<Row> = (0..size).map(|id| row(id, size, shares, &mut rng)).collect();
        let sorted = number % 4 >= 2;
        if sorted {
            rows.sort_by(|a, b| a[1].cmp(&b[1]));
        }
        let location = folder.join(&name);
        std::fs::create_dir(&location).unwrap();
        // Keys of two widths make the planner cast.
        let integer = if number % 2 == 0 { DataType::Int32 } else { DataType::Int64 };
        let file_rows = rows.len().div_ceil(rng.random_range(2..5)).max(1);
        for (part, rows) in rows.chunks(file_rows).chain(rows.is_empty().then_some(&[][..])).enumerate() {
            write_file(&location.join(format!("{part}.parquet")), rows, &integer);
        }
        let order = if sorted { "WITH ORDER (k ASC NULLS LAST)" } else { "" };
        let location = location.display();
        let create = format!("CREATE EXTERNAL TABLE {name} STORED AS PARQUET {order} LOCATION '{location}/'");
        Table { name, rows, create }
    };
    sizes.into_iter().enumerate().map(table).collect()
}

/// The share of a table's rows that have the hot key, and of its values that are NULL.
#[derive(Clone, Copy)]
struct Shares {
    hot: f64,
    null: f64,
}

fn row(id: i64, size: i64, shares: Shares, rng: &mut StdRng) -> Row {
    let k = if rng.random_bool(shares.hot) { 1 } else { rng.random_range(0..size / 2 + 3) };
    // Most intervals are short. A few are empty, and a few are very long.
    let mut interval = |values: i64| {
        let low = rng.random_range(0..values);
        [low, (low + [-1, 0, 1, 1, 2, 3, values].choose(rng).unwrap()).clamp(0, values - 1)]
    };
    let integers = interval(40).map(Value::Int);
    let floats = interval(10).map(|at| Value::Float(Float(FLOATS[at as usize])));
    let texts = interval(10).map(|at| Value::Text(TEXTS[at as usize].into()));
    let keys = [k, rng.random_range(0..5)].map(Value::Int);
    let values = [keys, integers, floats, texts].into_iter().flatten();
    let values = values.map(|value| if rng.random_bool(shares.null) { Value::Null } else { value });
    std::iter::once(Value::Int(id)).chain(values).collect()
}

fn write_file(path: &Path, rows: &[Row], integer: &DataType) {
    let columns = COLUMNS.iter().enumerate().map(|(at, &(name, kind))| {
        let texts: StringArray =
            rows.iter().map(|row| (row[at] != Value::Null).then(|| row[at].to_string())).collect();
        let data_type = match kind {
            Kind::Int => integer,
            Kind::Float => &DataType::Float64,
            Kind::Text => &DataType::Utf8,
            Kind::Bool => &DataType::Boolean,
        };
        (name, arrow::compute::cast(&texts, data_type).unwrap(), name != "id")
    });
    let batch = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
    let mut properties = WriterProperties::builder().set_max_row_group_row_count(Some(16));
    // Statistics leave NaN out, and where a file's bounds are equal DataFusion reads its column as
    // that constant. Of three distinct values at most one is NaN, so the bounds differ.
    for (at, (name, kind)) in COLUMNS.into_iter().enumerate() {
        let values: BTreeSet<_> = rows.iter().map(|row| &row[at]).collect();
        if kind == Kind::Float && values.len() < 3 {
            properties = properties.set_column_statistics_enabled(name.into(), EnabledStatistics::None);
        }
    }
    let mut writer =
        ArrowWriter::try_new(File::create(path).unwrap(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}
