//! Whole queries on Parquet, beside stock DataFusion, through SQL and through the DataFrame API.
//! `SKEWJOIN_SEED` picks other data.

mod cancel;
mod data;
mod workloads;

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use datafusion::common::JoinType;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::prelude::*;
use datafusion_skewjoin::SkewJoinExt;
use futures::TryStreamExt;

async fn count_rows(query: DataFrame) -> usize {
    query
        .execute_stream()
        .await
        .unwrap()
        .try_fold(0, async |rows, batch| Ok(rows + batch.num_rows()))
        .await
        .unwrap()
}

/// The base query, without SQL.
async fn frame(ctx: &SessionContext) -> DataFrame {
    let (probe, build) = (ctx.table("probe").await.unwrap(), ctx.table("build").await.unwrap());
    let joined = probe.join(build, JoinType::Inner, &["k"], &["k"], None).unwrap();
    joined.aggregate(Vec::new(), vec![sum(col("build.v")), sum(col("probe.v"))]).unwrap()
}

fn queries(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let seed = std::env::var("SKEWJOIN_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut workloads = workloads::all();
    let framed = workloads.iter().filter(|workload| {
        ["keys/sparse", "skew/hot_key", "keys/long_string", "size/ten_by_ten", "folded/100"]
            .contains(&workload.name.as_str())
    });
    let framed = framed.map(|workload| data::Workload {
        name: format!("dataframe/{}", workload.name),
        sql: String::new(),
        ..workload.clone()
    });
    workloads.extend(framed.collect::<Vec<_>>());
    for workload in workloads {
        // Made only if a filter selects this workload.
        let sessions = LazyCell::new(|| {
            let (folder, config) = (
                tempfile::tempdir().unwrap(),
                SessionConfig::new().with_target_partitions(workload.partitions),
            );
            let stock = SessionContext::new_with_config(config.clone());
            runtime.block_on(workload.create(&stock, folder.path(), seed));
            let ours = SessionContext::new_with_config(config).with_skew_join();
            ours.register_catalog_list(Arc::clone(stock.state().catalog_list()));
            ([stock, ours], folder)
        });
        let mut group = criterion.benchmark_group(&workload.name);
        group.sampling_mode(SamplingMode::Flat);
        for (engine, name) in ["stock", "skewjoin"].into_iter().enumerate() {
            group.bench_function(name, |bencher| {
                let ctx = &sessions.0[engine];
                let query = async || {
                    if workload.sql.is_empty() {
                        frame(ctx).await
                    } else {
                        ctx.sql(&workload.sql).await.unwrap()
                    }
                };
                bencher.iter(|| runtime.block_on(async { count_rows(query().await).await }));
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).nresamples(2000).warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(500));
    targets = queries, cancel::cancel
}
criterion_main!(benches);
