//! The kernel alone: building a table, and probing it on one thread.

// The kernel is private, so it is compiled in here; a benchmark uses only part of it.
#[allow(dead_code, unused_imports)]
#[path = "../src"]
mod src {
    pub mod config;
    pub mod join;
    pub mod kernel;
    pub mod report;
    pub mod side;
    pub mod size;
}

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use datafusion::common::JoinType;
use datafusion::physical_plan::empty::EmptyExec;
use rand::prelude::*;
use src::{config, join, kernel, report, side, size};

use join::{Condition, JoinDefinition, Nulls, Plan, column};
use kernel::{JoinSpec, Prober, Resources};
use side::{PerSide, Side};

const BATCH: usize = 8192;
const PROBE_ROWS: usize = 256 * BATCH;

type Key = fn(&[i64]) -> ArrayRef;

const KEYS: [(&str, Key); 3] = [
    ("dense", |numbers| Arc::new(Int64Array::from(numbers.to_vec()))),
    ("sparse", |numbers| {
        Arc::new(Int64Array::from_iter_values(numbers.iter().map(|n| n.wrapping_mul(0x2545_f491_4f6c_dd1d))))
    }),
    ("string", |numbers| {
        Arc::new(StringViewArray::from_iter_values(numbers.iter().map(|n| format!("customer number {n}"))))
    }),
];

fn batches(numbers: &[i64], key: Key) -> Vec<RecordBatch> {
    numbers
        .chunks(BATCH)
        .map(|numbers| RecordBatch::try_from_iter([("k", key(numbers)), ("v", KEYS[0].1(numbers))]).unwrap())
        .collect()
}

/// An inner join that outputs the build side's payload.
async fn build(rows: Vec<RecordBatch>) -> Prober {
    let schema = rows[0].schema();
    let key = join::Key { exprs: PerSide::from_fn(|_| column(&schema, 0)), nulls: Nulls::Unequal };
    let inputs = PerSide::from_fn(|_| Arc::new(EmptyExec::new(Arc::clone(&schema))) as Plan);
    let mut join = JoinDefinition::new(inputs, JoinType::Inner, Condition { keys: vec![key], filter: None });
    join.select(&[Some((Side::Left, 1))]);
    let workers = std::thread::available_parallelism().unwrap().get();
    let resources = Resources { workers, spare_bytes: usize::MAX, batch_size: BATCH };
    let (emit, spec) = (join.emit(), Arc::new(JoinSpec::try_new(join).unwrap()));
    Prober::build(spec, emit, (Side::Left, rows), resources, Arc::default()).await.unwrap()
}

fn probe(prober: &Prober, batches: &[RecordBatch]) {
    let mut out = Vec::new();
    for batch in batches {
        if let Some(expansion) = prober.probe(batch.clone(), &mut out).unwrap().expansion {
            (0..expansion.steps()).for_each(|step| prober.expand(&expansion, step, &mut out).unwrap());
        }
        std::hint::black_box(&mut out).clear();
    }
}

fn kernel(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for (name, key) in KEYS {
        for (rows, duplicates) in [(10_000, 1), (2_000_000, 1), (2_000_000, 4)] {
            let keys = rows / duplicates;
            let mut group = criterion.benchmark_group(format!("{name}/{keys}x{duplicates}"));
            let built = batches(&(0..rows).map(|row| row % keys).collect::<Vec<_>>(), key);
            group.sample_size(10).throughput(Throughput::Elements(rows as u64));
            group.bench_function("build", |bencher| bencher.iter(|| runtime.block_on(build(built.clone()))));
            let prober = runtime.block_on(build(built));
            group.throughput(Throughput::Elements(PROBE_ROWS as u64));
            for (probes, hot, range) in
                [("uniform", 0.0, keys), ("hot", 0.9, keys), ("missing", 0.0, keys * 100)]
            {
                let mut rng = StdRng::seed_from_u64(1);
                let numbers: Vec<i64> = (0..PROBE_ROWS)
                    .map(|_| if rng.random_bool(hot) { 7 } else { rng.random_range(0..range) })
                    .collect();
                let batches = batches(&numbers, key);
                group.bench_function(format!("probe/{probes}"), |bencher| {
                    bencher.iter(|| probe(&prober, &batches))
                });
            }
        }
    }
}

criterion_group!(benches, kernel);
criterion_main!(benches);
