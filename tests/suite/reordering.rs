//! Joins of three or more inputs, whose order is chosen at run time.

use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_skewjoin::join_reports;
use rand::prelude::*;

use crate::join_pool::JoinPool;
use crate::support::*;

const AS_WRITTEN: &str = "SET datafusion.optimizer.join_reordering = false";

/// Each shop and each buyer is in one of four cities, and each sale has one of both.
const SALES: &str = "
    CREATE TABLE shops AS SELECT i AS id, i % 4 AS city FROM range(400) t(i);
    CREATE TABLE buyers AS SELECT i AS id, i % 4 AS city FROM range(2000) t(i);
    CREATE TABLE sales AS SELECT i * 7 % 400 AS shop, i * 13 % 2000 AS buyer, i % 9 AS n FROM range(12000) t(i)";
const LOCAL_SALES: &str = "SELECT s.id, b.id, n FROM shops s JOIN buyers b ON s.city = b.city
    JOIN sales ON shop = s.id AND buyer = b.id";

fn most_rows(ran: &Ran) -> usize {
    join_reports(&ran.plan).iter().filter_map(|join| join.output_rows).max().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_that_would_explode_waits_for_its_second_key() {
    for runtime in [RuntimeEnvBuilder::new(), limited(GreedyMemoryPool::new(150 << 10))] {
        let ctx = session_on(runtime, SALES).await;
        let ran = run_checked(&ctx, LOCAL_SALES).await;
        assert!(most_rows(&ran) <= 12_000, "{}", ran.text());
        let order = join_reports(&ran.plan).remove(0).order.unwrap();
        assert_eq!((order.step, order.steps, order.is_as_written), (2, 2, false));
        for part in ["JoinGraphExec: inputs=[", "order=", "why=\"expected to", "strategy="] {
            assert_contains(&ran.text(), part);
        }
        drop(ran);
        assert_all_released(&ctx.runtime_env()).await;
    }
}

#[tokio::test]
async fn settings_and_hints_keep_the_written_order() {
    for (script, hint) in
        [(AS_WRITTEN, ""), ("SET skewjoin.adaptive = false", ""), ("", "/*+ BROADCAST(s) */")]
    {
        let ctx = session(&format!("{SALES}; {script}")).await;
        let ran = run_checked(&ctx, &LOCAL_SALES.replace("SELECT", &format!("SELECT {hint}"))).await;
        assert!(!ran.text().contains("JoinGraphExec") && most_rows(&ran) > 12_000, "{}", ran.text());
    }
}

#[tokio::test]
async fn a_hot_key_is_seen_where_distinct_counts_would_hide_it() {
    let ctx = session(TABLES).await;
    let sql = "SELECT a.id, b.id FROM facts a JOIN facts b ON a.k = b.k JOIN dims x ON a.id = x.k * 100 JOIN dims y ON b.id = y.k * 100";
    let ran = run(&ctx, sql).await;
    assert_eq!((ran.rows().len(), most_rows(&ran)), (200, 200));
}

#[tokio::test]
async fn files_without_statistics_are_ordered_too() {
    let (ctx, folder) = (session(SALES).await, tempfile::tempdir().unwrap());
    for table in ["shops", "buyers", "sales"] {
        let file = folder.path().join(format!("{table}.csv")).display().to_string();
        let script = format!(
            "COPY {table} TO '{file}'; DROP TABLE {table}; CREATE EXTERNAL TABLE {table} STORED AS CSV LOCATION '{file}'"
        );
        execute(&ctx, &script).await;
    }
    let ran = run_checked(&ctx, LOCAL_SALES).await;
    assert!(most_rows(&ran) <= 12_000, "{}", ran.text());
    assert_contains(&join_reports(&ran.plan)[0].order.as_ref().unwrap().order, "sales");
}

#[tokio::test]
async fn what_can_fail_is_evaluated_only_for_the_rows_that_reached_it() {
    let script = "
        CREATE TABLE a AS SELECT i AS k, i % 5 AS x, CASE WHEN i < 300 THEN CAST(i % 7 AS VARCHAR) ELSE 'none' END AS text FROM range(600) t(i);
        CREATE TABLE b AS SELECT i % 300 AS k, i % 3 AS x FROM range(3000) t(i);
        CREATE TABLE c AS SELECT i AS k, 9 + i AS y FROM range(3) t(i)";
    let ctx = session(script).await;
    for sql in [
        "SELECT a.k, b.x FROM a JOIN b ON a.k = b.k AND a.x <> b.x JOIN c ON c.k = a.k AND c.y / (a.x - b.x) > 0",
        "SELECT a.k, b.x FROM a JOIN b ON a.k = b.k JOIN c ON c.k = CAST(a.text AS BIGINT)",
    ] {
        assert_contains(&run_checked(&ctx, sql).await.text(), "JoinGraphExec");
    }
}

#[tokio::test]
async fn an_empty_input_ends_the_graph() {
    let ctx = session(SALES).await;
    let ran = run_checked(&ctx, &format!("{LOCAL_SALES} WHERE s.id * s.city < 0")).await;
    assert_contains(&ran.text(), "is empty");
}

#[test]
fn a_hundred_inputs_are_joined() {
    let joined = async {
        let ctx = session(TABLES).await;
        let joins: String = (1..100).map(|i| format!(" JOIN tiny t{i} ON t{}.k = t{i}.k", i / 2)).collect();
        let ran = run(&ctx, &format!("SELECT count(*) FROM tiny t0 {joins}")).await;
        assert_eq!(
            (ran.rows(), join_reports(&ran.plan)[0].order.as_ref().unwrap().steps),
            (vec!["10".to_owned()], 99)
        );
    };
    // Unoptimized, DataFusion's planner needs a deep stack for this.
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(joined);
    std::thread::Builder::new().stack_size(256 << 20).spawn(run).unwrap().join().unwrap();
}

/// A random graph of every kind of edge, over tables of unlike sizes.
fn random_query(rng: &mut StdRng) -> String {
    const EDGES: [&str; 10] = [
        "$.k = #.k",
        "$.k = #.k",
        "$.j = #.k",
        "$.k = #.k AND $.j = #.j",
        "$.k = #.j AND $.id < #.id",
        "($.k = #.k OR $.id = #.j)",
        "$.k IS NOT DISTINCT FROM #.k",
        "$.k + $.j = #.id",
        "coalesce($.k, 1) = #.j AND 60 / (#.id + $.id + 1) > 1",
        "$.id BETWEEN #.k AND #.k + 1",
    ];
    let mut visible = vec![0];
    let fill = |form: &str, visible: &[usize], rng: &mut StdRng| {
        let parts = form.split('$').map(str::to_owned);
        parts.reduce(|text, rest| format!("{text}t{}{rest}", visible.choose(rng).unwrap())).unwrap()
    };
    let mut from = "a t0".to_owned();
    for number in 1..rng.random_range(3..7) {
        let kind = *["", "", "", "", "LEFT", "LEFT SEMI", "LEFT ANTI"].choose(rng).unwrap();
        let on = fill(EDGES.choose(rng).unwrap(), &visible, rng).replace('#', &format!("t{number}"));
        let table = ["a", "b", "c", "(SELECT * FROM a WHERE id % 4 = 0)"].choose(rng).unwrap();
        from += &format!(" {kind} JOIN {table} t{number} ON {on}");
        visible.extend((!kind.contains(' ')).then_some(number));
    }
    let select =
        ["$.id AS x, $.k AS y, $.j + $.id AS z", "count(*), sum($.id * $.j), min($.k)"].choose(rng).unwrap();
    let filter =
        ["true", "true", "$.k IS NULL OR $.j = 1", "$.j IS NOT DISTINCT FROM $.k"].choose(rng).unwrap();
    format!("SELECT {} FROM {from} WHERE {}", fill(select, &visible, rng), fill(filter, &visible, rng))
}

#[tokio::test(flavor = "multi_thread")]
async fn random_graphs_give_what_they_give_as_written() {
    let (first, cases, mut reordered) = (knob("SKEWJOIN_SEED", 0), knob("SKEWJOIN_CASES", 80), 0);
    for seed in first..first + cases {
        let rng = &mut StdRng::seed_from_u64(seed);
        let table = |(name, rows): (&str, u32)| {
            let (keys, js) = (rng.random_range(4..20), rng.random_range(3..9));
            format!(
                "CREATE TABLE {name} AS SELECT i AS id, nullif(i * 7 % {keys}, 3) AS k, i % {js} AS j FROM range({rows}) t(i)"
            )
        };
        let tables = [("a", 40), ("b", 15), ("c", 4)].map(table).join(";");
        let script = format!(
            "{tables}; SET datafusion.execution.batch_size = {}",
            [1, 2, 8, 8192].choose(rng).unwrap()
        );
        let runtime =
            if rng.random_bool(0.2) { limited(JoinPool::new(2000, false)) } else { RuntimeEnvBuilder::new() };
        let sql = random_query(rng);
        let ran = run(&session_on(runtime, &script).await, &sql).await;
        let expected = run(&session(&format!("{tables}; {AS_WRITTEN}")).await, &sql).await;
        assert_eq!(ran.rows(), expected.rows(), "seed {seed}: {sql}\n{}", ran.text());
        reordered += u64::from(
            join_reports(&ran.plan)
                .iter()
                .any(|join| join.order.as_ref().is_some_and(|order| !order.is_as_written)),
        );
    }
    assert!(reordered * 4 > cases, "{reordered} of {cases} were reordered");
}
