//! Aggregates over many-to-many joins. `SKEWJOIN_CASES` and `SKEWJOIN_SEED` apply to the random ones.

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::prelude::*;
use datafusion_skewjoin::{JoinReport, Side, Strategy, join_reports};
use rand::prelude::*;

use crate::join_pool::JoinPool;
use crate::support::*;

/// Floats are halves, so their sums are exact in any order.
fn random_table(name: &str, rng: &mut StdRng) -> String {
    let (rows, keys, hot) =
        (*[0, 1, 12, 40, 40, 70].choose(rng).unwrap(), rng.random_range(2..30), rng.random_range(1..4));
    let [a, b] = [(); 2].map(|()| rng.random_range(2..9));
    format!(
        "CREATE TABLE {name} AS SELECT nullif(CASE WHEN i % 3 < {hot} THEN i % {keys} ELSE 0 END, 5) AS k, i % {a} AS j,
            i / 7 % 2 AS g, CAST(nullif(i % {b}, 1) - 3 AS INT) AS n, 4611686018427387904 + i AS big,
            (CASE WHEN i % 2 = 0 THEN -0.5 ELSE 0.5 END) * nullif(i % 4, 3) AS f, CAST(i % 9 * 1.25 AS DECIMAL(9, 2)) AS d,
            'some long text ' || nullif(i % 5, 0) AS s FROM range({rows}) t(i)"
    )
}

/// `$` stands for a table.
const FOLDABLE: [&str; 23] = [
    "count(*)",
    "count($.n)",
    "count($.s)",
    "count($.n + $.n)",
    "sum($.n)",
    "sum($.big)",
    "sum($.f)",
    "sum($.d)",
    "sum($.k)",
    "sum(coalesce($.n, 5))",
    "sum($.g * $.n)",
    "max($.j - $.j)",
    "avg($.n)",
    "avg($.d)",
    "avg($.f)",
    "min($.n)",
    "max($.n)",
    "min($.s)",
    "max($.d)",
    "count(DISTINCT $.n)",
    "sum(DISTINCT $.j)",
    "sum($.n) FILTER (WHERE $.g = 1)",
    "count(*) FILTER (WHERE $.f > 0)",
];

const UNFOLDABLE: [&str; 3] = ["median($.n)", "cardinality(array_agg($.s))", "sum($.n + floor(random()))"];

/// A query over a tree of joins, and whether it may be folded.
fn random_query(rng: &mut StdRng) -> (String, bool) {
    let mut visible = vec!["t0".to_owned()];
    let of = |form: &str, tables: &[String], rng: &mut StdRng| {
        form.split('$')
            .map(str::to_owned)
            .reduce(|text, rest| text + tables.choose(rng).unwrap() + &rest)
            .unwrap()
    };
    let mut from = "a t0".to_owned();
    for number in 1..rng.random_range(2..5) {
        let kind = *["", "", "", "LEFT", "RIGHT", "FULL", "LEFT SEMI", "LEFT ANTI"].choose(rng).unwrap();
        let table = *["a", "b", "c", "(SELECT x.k, y.j, x.g, y.n, x.big, y.f, x.d, y.s FROM b x JOIN c y ON x.k = y.k AND x.big = y.big + x.g)"].choose(rng).unwrap();
        let on =
            *["$.k = #.k", "$.k = #.k", "$.j = #.k", "$.k = #.k AND $.g <= #.g", "$.k = #.k AND $.j = #.j"]
                .choose(rng)
                .unwrap();
        from += &format!(
            " {kind} JOIN {table} t{number} ON {}",
            of(on, &visible, rng).replace('#', &format!("t{number}"))
        );
        visible.extend((!kind.contains(' ')).then(|| format!("t{number}")));
    }
    let filter = of(["true", "true", "$.g = 1 OR $.n IS NULL"].choose(rng).unwrap(), &visible, rng);
    let keys =
        of(["$.g", "$.g AS x, $.s", "$.k % 2", "CAST($.f AS VARCHAR)"].choose(rng).unwrap(), &visible, rng);
    let is_foldable = rng.random_bool(0.9);
    let mut forms: Vec<&str> = (0..rng.random_range(1..4)).map(|_| *FOLDABLE.choose(rng).unwrap()).collect();
    forms.extend(UNFOLDABLE.choose(rng).filter(|_| !is_foldable));
    let aggregates: Vec<String> =
        forms.iter().zip(0..).map(|(form, i)| format!("{} AS a{i}", of(form, &visible, rng))).collect();
    let (aggregates, rows, groups) =
        (aggregates.join(", "), format!("FROM {from} WHERE {filter}"), keys.replace(" AS x", ""));
    let sql = match rng.random_range(0..6) {
        0 if is_foldable => format!("SELECT DISTINCT {keys} {rows}"),
        1 => format!("SELECT {keys}, {aggregates} {rows} GROUP BY ROLLUP ({groups})"),
        2 | 3 => format!("SELECT {keys}, {aggregates} {rows} GROUP BY {groups}"),
        _ => format!("SELECT {aggregates} {rows}"),
    };
    (sql, is_foldable)
}

#[tokio::test(flavor = "multi_thread")]
async fn random_aggregates_over_join_trees_give_what_they_give_unfolded() {
    let (first, cases) = (knob("SKEWJOIN_SEED", 0), knob("SKEWJOIN_CASES", 120));
    let (mut folded, mut spilled, mut declined) = (0, 0, 0);
    for seed in first..first + cases {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut script = ["a", "b", "c"].map(|name| random_table(name, rng)).join(";");
        script += &format!(
            "; SET datafusion.execution.batch_size = {}; SET datafusion.execution.target_partitions = {}; {}",
            [7, 64, 8192].choose(rng).unwrap(),
            rng.random_range(1..4),
            [
                "",
                "",
                "",
                NO_BROADCAST,
                "SET datafusion.execution.enable_file_stream_work_stealing = false",
                "SET skewjoin.adaptive_broadcast_threshold = 300; SET skewjoin.broadcast_threshold = 300"
            ]
            .choose(rng)
            .unwrap(),
        );
        let runtime = if rng.random_bool(0.25) {
            limited(JoinPool::new(3000, false))
        } else {
            RuntimeEnvBuilder::new()
        };
        let (ctx, (sql, is_foldable)) = (session_on(runtime, &script).await, random_query(rng));
        let plain = session(&format!("{script}; SET skewjoin.fold = false")).await;
        let (ran, expected) = (run(&ctx, &sql).await, run(&plain, &sql).await);
        assert_eq!(
            (ran.rows(), ran.plan.schema()),
            (expected.rows(), expected.plan.schema()),
            "seed {seed}: {sql}\n{}",
            ran.text()
        );
        let joins: Vec<JoinReport> =
            join_reports(&ran.plan).into_iter().filter(|join| join.folded.is_some()).collect();
        assert!(is_foldable || joins.is_empty(), "seed {seed}: {sql}");
        assert!(!expected.text().contains("may_fold"));
        folded += u64::from(!joins.is_empty());
        spilled += u64::from(joins.iter().any(|join| join.strategy == Some(Strategy::Partitioned)));
        declined += u64::from(!is_foldable);
    }
    assert!(
        folded * 8 > cases && spilled > 0 && declined > 0,
        "{folded} folded, {spilled} spilled, {declined} declined"
    );
}

/// Each of 50 nodes has an edge to each, so there are 50^(n + 1) paths of n edges.
const EDGES: &str = "CREATE TABLE edges AS SELECT i % 50 AS src, i / 50 AS dst FROM range(2500) t(i)";

fn paths(edges: usize, select: &str) -> String {
    let joins: String =
        (1..edges).map(|i| format!(" JOIN edges e{i} ON e{}.dst = e{i}.src", i - 1)).collect();
    format!("SELECT {select} FROM edges e0{joins}")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_chain_is_counted_without_its_pairs_in_memory_spilled_or_shuffled() {
    for (memory, script) in [(usize::MAX, ""), (60 << 10, ""), (usize::MAX, NO_BROADCAST)] {
        let ctx = session_on(limited(JoinPool::new(memory, false)), &format!("{EDGES}; {script}")).await;
        let ran = run(&ctx, &paths(7, "count(*), avg(e3.src), max(e6.dst)")).await;
        assert_eq!(ran.rows(), [format!("{} 24.5 49", 50i64.pow(8))]);
        assert!(join_reports(&ran.plan).iter().all(|join| join.folded.is_some()), "{}", ran.text());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_count_past_64_bits_is_an_error_only_if_it_reaches_the_result() {
    let ctx = session(EDGES).await;
    for (edges, select) in [(11, "count(*)"), (14, "sum(e0.src)")] {
        assert_contains(&error(&ctx, &paths(edges, select)).await, "more rows than a 64-bit count can hold");
    }
    assert_eq!(run(&ctx, &paths(14, "max(e0.src), count(DISTINCT e13.dst)")).await.rows(), ["49 50"]);
}

#[tokio::test]
async fn only_the_hot_rows_of_a_mostly_unique_side_are_folded() {
    let ctx = session("CREATE TABLE t AS SELECT CASE WHEN i % 40 = 0 THEN -1 ELSE i END AS k, i AS v FROM range(20000) t(i)").await;
    let join =
        run_checked(&ctx, "SELECT count(*), sum(a.v), sum(b.v) FROM t a JOIN t b ON a.k = b.k").await.join();
    assert_eq!(join.folded.map(|rows| (rows.rows_before, rows.rows_after)), Some((20_000, 19_501)));
}

#[tokio::test]
async fn a_data_frame_folds_and_unique_keys_do_not() {
    let ctx = session(TABLES).await;
    for (build, total, folds) in [("dims", "990000", false), ("facts", "16202250000", true)] {
        let left = ctx.table("facts").await.unwrap().alias("l").unwrap();
        let joined = left.join(
            ctx.table(build).await.unwrap().alias("r").unwrap(),
            JoinType::Inner,
            &["k"],
            &["k"],
            None,
        );
        let ran = run_frame(joined.unwrap().aggregate(vec![], vec![sum(col("l.v"))]).unwrap()).await.unwrap();
        assert_eq!((ran.rows(), ran.join().folded.is_some()), (vec![total.to_owned()], folds));
    }
}

#[tokio::test]
async fn explain_analyze_tells_what_was_folded_or_why_not() {
    let ctx = session(EDGES).await;
    for (select, told) in [
        ("count(*)", "folded=2500 rows to 50"),
        ("median(e0.src)", "unfolded=\"it doesn't feed just count"),
        ("sum(e0.src * e1.dst)", "unfolded=\"too few rows agree"),
    ] {
        assert_contains(
            &run(&ctx, &format!("EXPLAIN ANALYZE {}", paths(2, select))).await.ordered().concat(),
            told,
        );
    }
}

#[tokio::test]
async fn an_argument_of_one_input_is_computed_before_folding() {
    let ctx = session(EDGES).await;
    for edges in [2, 3] {
        let ran = run_checked(&ctx, &paths(edges, "sum(e0.src * e0.dst), max(e1.dst - e1.src)")).await;
        assert!(
            join_reports(&ran.plan).iter().all(|join| join.output_rows <= Some(10_000)),
            "{}",
            ran.text()
        );
    }
}

#[tokio::test]
async fn a_join_that_is_salted_at_plan_time_folds_before_its_shuffle() {
    let ctx = session(&format!("{TABLES}; {NO_BROADCAST}")).await;
    for kind in ["INNER", "FULL"] {
        let sql = format!(
            "SELECT /*+ SKEW('a', 'k', (7)) */ b.v % 3, count(*), sum(a.v), max(b.id)
             FROM facts a {kind} JOIN (SELECT * FROM facts WHERE id < 400) b ON a.k = b.k GROUP BY 1"
        );
        let ran = run_checked(&ctx, &sql).await;
        assert_contains(&ran.text(), "FoldExec");
        assert!(
            Side::BOTH.iter().all(|side| ran.join().inputs[*side].size.unwrap().rows < 3000),
            "{}",
            ran.text()
        );
    }
}
