//! How long a dropped query goes on working, inside a hot key that emits nothing.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use datafusion::prelude::*;
use datafusion_skewjoin::SkewJoinExt;
use tokio::runtime::Runtime;

/// Starts the query, drops it, and times the wait until no task or reservation is left.
fn wind_down(runtime: &Runtime, ctx: &SessionContext, hint: &str) -> Duration {
    let sql = format!("SELECT l.i FROM t l WITH ({hint}) JOIN t r ON l.k = r.k AND l.i + r.i < 0");
    let query = runtime.spawn(runtime.block_on(ctx.sql(&sql)).unwrap().collect());
    std::thread::sleep(Duration::from_millis(100));
    assert!(!query.is_finished());
    let dropped = Instant::now();
    query.abort();
    while runtime.metrics().num_alive_tasks() > 0 || ctx.runtime_env().memory_pool.reserved() > 0 {
        std::thread::sleep(Duration::from_micros(100));
    }
    dropped.elapsed()
}

pub fn cancel(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let ctx = SessionContext::new().with_skew_join();
    let table = "CREATE TABLE t AS SELECT i, i / 1000000 AS k FROM range(300000) t(i)";
    runtime.block_on(ctx.sql(table)).unwrap();
    let mut group = criterion.benchmark_group("cancel");
    // Criterion counts only the wind-down towards these, and each follows a much longer start.
    group.warm_up_time(Duration::from_nanos(1)).measurement_time(Duration::from_nanos(1));
    group.sampling_mode(SamplingMode::Flat);
    for hint in ["BROADCAST", "SHUFFLE_HASH"] {
        group.bench_function(hint, |bencher| {
            bencher.iter_custom(|runs| (0..runs).map(|_| wind_down(&runtime, &ctx, hint)).sum());
        });
    }
}
