//! Tables for the benchmarks, made by SQL from a seed.

use std::path::Path;

use datafusion::prelude::*;

/// A join of `build` and `probe`, which both have the key `k` and a payload `v`.
#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub build_rows: u64,
    pub probe_rows: u64,
    /// The key columns, from a number `n`.
    pub key: &'static str,
    /// Further columns of each table, from the row number `i`.
    pub payload: [&'static str; 2],
    pub duplicates: u64,
    /// The share of probe rows that match.
    pub matching: f64,
    /// What each table has in place of its evenly drawn `n`, given `i` and a random `u` below 1.
    pub skew: [&'static str; 2],
    pub storage: Storage,
    pub partitions: usize,
    pub sql: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    OneFile,
    ThousandFiles,
    OneRowGroup,
    Sorted,
    Memory,
}

impl Workload {
    /// Creates the tables in `ctx`, with their files in `folder`.
    pub async fn create(&self, ctx: &SessionContext, folder: &Path, seed: u64) {
        let keys = (self.build_rows / self.duplicates).max(1);
        // Uniform in [0, 1), by two rounds of a quadratic congruence.
        let draw = |stream: u64| {
            let first = format!("((i * 48271 + {}) % 2147483647)", (seed * 7 + stream) * 104_729);
            format!("(({first} * {first} % 2147483647) * 69621 % 2147483647 / 2147483647.0)")
        };
        let wanted = format!("CAST({} * {} AS BIGINT)", draw(2), keys as f64 / self.matching);
        // With few matches, the build keys lie all over the probe keys' range.
        let spacing = (1.0 / self.matching).round();
        let tables = [
            ("build", self.build_rows, format!("i * 7919 % {keys} * {spacing}")),
            ("probe", self.probe_rows, wanted),
        ];
        for (table, (name, rows, number)) in tables.into_iter().enumerate() {
            let order = if self.storage == Storage::Sorted { "ORDER BY k" } else { "" };
            let even = format!("SELECT i, {number} AS n, {} AS u FROM range({rows}) t(i)", draw(1));
            let rows = format!(
                "SELECT {}, i % 997 AS v{} FROM (SELECT i, {} AS n FROM ({even})) {order}",
                self.key, self.payload[table], self.skew[table]
            );
            let file = folder.join(format!("{name}.parquet")).display().to_string();
            let copy = match self.storage {
                Storage::Memory => format!("CREATE TABLE {name} AS {rows}"),
                Storage::ThousandFiles if name == "probe" => format!(
                    "COPY (SELECT *, v AS part FROM ({rows})) TO '{file}/' STORED AS PARQUET PARTITIONED BY (part)"
                ),
                Storage::OneRowGroup => format!(
                    "COPY ({rows}) TO '{file}' OPTIONS ('format.max_row_group_size' '1000000000', 'format.compression' 'snappy')"
                ),
                _ => format!(
                    "COPY ({rows}) TO '{file}' OPTIONS ('format.max_row_group_size' '131072', 'format.compression' 'snappy')"
                ),
            };
            ctx.sql(&copy).await.unwrap().collect().await.unwrap();
            if self.storage != Storage::Memory {
                ctx.register_parquet(name, file, ParquetReadOptions::default()).await.unwrap();
            }
        }
    }
}
