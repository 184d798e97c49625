//! Many queries at once on one limited pool. `SKEWJOIN_STRESS_ROUNDS` sets how many each client runs.

use std::sync::Arc;

use datafusion::common::DataFusionError;
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use rand::prelude::*;

use crate::source::Source;
use crate::support::*;

const CLIENTS: u64 = 32;

const QUERIES: [&str; 7] = [
    "SELECT count(*), sum(l.id), sum(r.id) FROM l JOIN r ON l.k = r.k",
    "SELECT count(*), sum(l.id), sum(r.id) FROM l FULL JOIN r ON l.k = r.k AND l.id < r.id",
    "SELECT count(*) FROM l WHERE k NOT IN (SELECT nullif(k, -1) FROM r)",
    "SELECT l.k % 10, count(*) FROM l JOIN r ON l.k = r.k JOIN l m ON m.id = r.id GROUP BY 1",
    "SELECT /*+ SHUFFLE_HASH(l) */ count(*), sum(r.id) FROM l RIGHT JOIN r ON l.k = r.k",
    "SELECT /*+ SKEW('r', 'k', (7)) */ l.id, r.id FROM l JOIN r ON l.k = r.k ORDER BY 2 DESC LIMIT 5",
    "SELECT /*+ MERGE(l) */ count(*), sum(l.id) FROM l JOIN r ON l.k = r.k",
];

const SORTS_OR_GROUPS: [&str; 3] = ["GROUP BY", "ORDER BY", "MERGE"];

async fn stress(pool: Arc<dyn MemoryPool>) {
    let ctx = session_on(
        RuntimeEnvBuilder::new().with_memory_pool(pool),
        "SET datafusion.execution.sort_spill_reservation_bytes = 16384",
    )
    .await;
    Source::keyed(8000, 2, |i| i).register(&ctx, "l");
    Source::keyed(16_000, 3, |i| if i % 3 == 0 { 7 } else { i }).register(&ctx, "r");
    let mut answers = Vec::new();
    for sql in QUERIES {
        answers.push(run_frame(stock(&ctx).sql(sql).await.unwrap()).await.unwrap().rows());
    }
    let client = |seed| {
        let (ctx, answers) = (ctx.clone(), answers.clone());
        tokio::spawn(async move {
            let mut rng = StdRng::seed_from_u64(seed);
            let (mut finished, mut spilled, mut refused) = (0, 0, 0);
            for _ in 0..knob("SKEWJOIN_STRESS_ROUNDS", 2) {
                let query = rng.random_range(0..QUERIES.len());
                match try_run(&ctx, QUERIES[query]).await {
                    Ok(ran) => {
                        assert_eq!(ran.rows(), answers[query]);
                        finished += 1;
                        spilled += usize::from(
                            datafusion_skewjoin::join_reports(&ran.plan)
                                .iter()
                                .any(|join| join.spilled_rows > 0),
                        );
                    }
                    Err(error) if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {
                        // A join spills; it is the sorts and aggregates that can be refused.
                        assert!(SORTS_OR_GROUPS.iter().any(|word| QUERIES[query].contains(word)), "{error}");
                        refused += 1
                    }
                    Err(error) => panic!("{}: {error}", QUERIES[query]),
                }
            }
            [finished, spilled, refused]
        })
    };
    let counts = futures::future::try_join_all((0..CLIENTS).map(client)).await.unwrap();
    let [finished, spilled, refused] =
        [0, 1, 2].map(|i| counts.iter().map(|counts| counts[i]).sum::<usize>());
    println!("{finished} finished, {spilled} of them spilled, {refused} were refused memory");
    assert!(finished > refused * 2 && spilled > 0);
    assert_all_released(&ctx.runtime_env()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_queries_give_right_rows_or_a_resource_error() {
    stress(Arc::new(GreedyMemoryPool::new(4 << 20))).await;
    stress(Arc::new(FairSpillPool::new(4 << 20))).await;
}
