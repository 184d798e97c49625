//! Hints: what each does, which relation it names, how far it reaches, and which one wins.

use datafusion::common::JoinType;
use datafusion::prelude::*;
use datafusion_skewjoin::prelude::*;
use datafusion_skewjoin::{HintNotesExec, Strategy, join_reports};

use crate::support::*;

const ON: &str = "FROM facts JOIN dims ON facts.k = dims.k";

/// The strategy of each join, with the rows of the side that it built, and the notes on the hints.
fn outcome(ran: &Ran) -> (String, String) {
    let joins = join_reports(&ran.plan).into_iter().map(|join| {
        let built = join.build.filter(|_| {
            join.strategy != Some(Strategy::ShuffledHash) || join.reason.contains("SHUFFLE_HASH")
        });
        let rows = built.map_or(String::new(), |side| {
            format!(" {}", join.inputs[side].size.or(join.inputs[side].estimate).map_or(0, |size| size.rows))
        });
        format!("{}{rows}", join.strategy.unwrap())
    });
    let notes =
        ran.plan.downcast_ref::<HintNotesExec>().map_or(String::new(), |notes| notes.notes().join("; "));
    (joins.collect::<Vec<_>>().join(", "), notes)
}

async fn check(ctx: &SessionContext, sql: &str, joins: &str, notes: &str) {
    let outcome = outcome(&run_checked(ctx, sql).await);
    assert_eq!(outcome.0, joins, "{sql}: {}", outcome.1);
    assert_contains(&outcome.1, notes);
}

/// Cases of hints, the joins that they give, and part of the notes.
async fn check_hints(script: &str, rest: &str, cases: &[(&str, &str, &str)]) {
    let ctx = session(&format!("{TABLES}; {script}")).await;
    for (hints, joins, notes) in cases {
        check(&ctx, &format!("SELECT /*+ {hints} */ count(*) {rest}"), joins, notes).await;
    }
}

#[tokio::test]
async fn each_hint_has_its_effect() {
    let broadcasts = ["BROADCAST(facts)", "BROADCASTJOIN(facts)", "MAPJOIN(facts)"]
        .map(|hint| (hint, "broadcast 20000", "applied"));
    check_hints(NO_BROADCAST, ON, &broadcasts).await;
    let merges = ["MERGE(dims)", "SHUFFLE_MERGE(dims)", "MERGEJOIN(facts)"]
        .map(|hint| (hint, "sort_merge", "applied"));
    check_hints("", ON, &merges).await;
    let others = [
        ("SHUFFLE_HASH(facts)", "shuffled_hash 20000", "applied"),
        ("NO_BROADCAST(dims)", "broadcast 20000", "applied"),
        ("NO_BROADCAST(facts)", "broadcast 2000", "applied"),
        ("NO_BROADCAST(facts, dims)", "shuffled_hash", "applied"),
    ];
    check_hints("", ON, &others).await;
    check_hints(
        "",
        "FROM tiny JOIN dims ON tiny.k = dims.k AND tiny.name > dims.name",
        &[("SHUFFLE_REPLICATE_NL(tiny)", "nested_loop 10", "applied")],
    )
    .await;
}

#[tokio::test]
async fn a_preserved_side_and_a_full_join_can_be_broadcast() {
    for kind in ["LEFT", "FULL"] {
        check_hints(
            "",
            &format!("FROM facts {kind} JOIN tiny ON facts.k = tiny.k"),
            &[("BROADCAST(facts)", "broadcast 20000", "applied")],
        )
        .await;
    }
}

#[tokio::test]
async fn on_a_non_equi_join_broadcast_picks_the_side_held_in_memory() {
    let cases = [
        ("BROADCAST(dims)", "nested_loop 2000", "applied"),
        ("BROADCAST(tiny)", "nested_loop 10", "applied"),
        ("MERGE(tiny)", "nested_loop 10", "ignored, the join has no equality"),
    ];
    check_hints("", "FROM tiny LEFT JOIN dims ON tiny.k > dims.k", &cases).await;
}

#[tokio::test]
async fn skew_hints_shuffle_and_salt() {
    let ctx = session(TABLES).await;
    let pair = "FROM facts f JOIN (SELECT k, k % 100 AS v FROM dims) d ON f.k = d.k AND f.v = d.v";
    let cases = [
        ("SKEW('facts')", ON, "AdaptiveJoinExec", 1),
        ("SKEW('facts', 'k')", ON, "AdaptiveJoinExec", 1),
        ("SKEW('facts', 'K', (7, 8))", ON, "ShuffleJoinExec", 2),
        ("SKEW(facts, k, 7) MERGE(dims)", ON, "ShuffleJoinExec", 1),
        ("SKEW('f', ('v', 'k'), ((1, 7), (7, 7), (-2, NULL)))", pair, "ShuffleJoinExec", 2),
    ];
    for (hint, rest, operator, keys) in cases {
        let join = run_checked(&ctx, &format!("SELECT /*+ {hint} */ count(*) {rest}")).await.join();
        assert_eq!((join.operator.as_str(), join.salting.unwrap().salted_keys), (operator, keys), "{hint}");
        assert_eq!(
            join.strategy,
            Some(if hint.contains("MERGE") { Strategy::SortMerge } else { Strategy::ShuffledHash })
        );
    }
    let unusable = [
        ("SKEW('facts', 'v', (1))", "broadcast 2000", "the join's key isn't (v)"),
        ("SKEW('facts', 'k', ('x'))", "broadcast 2000", "doesn't fit the key"),
    ];
    check_hints("", ON, &unusable).await;
}

#[tokio::test]
async fn names_match_as_in_spark() {
    let applied = |hint| (hint, "broadcast 20000", "applied");
    let unmatched = |hint| (hint, "broadcast 2000", "ignored, its SELECT has no such relation");
    check_hints(
        "",
        ON,
        &[
            applied("broadcast(FACTS)"),
            applied("BroadCast(`facts`)"),
            applied("BROADCAST(\"facts\")"),
            unmatched("BROADCAST(public.facts)"),
        ],
    )
    .await;
    check_hints(
        "",
        "FROM facts f JOIN dims ON f.k = dims.k",
        &[applied("BROADCAST(f)"), unmatched("BROADCAST(facts)")],
    )
    .await;
    let qualified = "FROM datafusion.public.facts JOIN dims ON facts.k = dims.k";
    check_hints(
        "",
        qualified,
        &[
            applied("BROADCAST(facts)"),
            applied("BROADCAST(public.facts)"),
            unmatched("BROADCAST(other.facts)"),
        ],
    )
    .await;
    check_hints(
        "",
        "FROM (SELECT * FROM facts) s, dims WHERE s.k = dims.k",
        &[applied("BROADCAST(s)"), unmatched("BROADCAST(facts)")],
    )
    .await;
    let view = "CREATE VIEW w AS SELECT * FROM facts";
    check_hints(
        view,
        "FROM (w JOIN dims ON w.k = dims.k)",
        &[applied("BROADCAST(w)"), unmatched("BROADCAST(facts)")],
    )
    .await;
    let cte = "WITH c AS (SELECT * FROM facts) SELECT /*+ BROADCAST(c) */ count(*) FROM c JOIN dims ON c.k = dims.k";
    check(&session(TABLES).await, cte, "broadcast 20000", "applied").await;
}

#[tokio::test]
async fn hints_work_in_every_kind_of_statement_and_dialect() {
    let ctx = session(TABLES).await;
    let hinted = format!("SELECT /*+ MERGE(dims) */ id {ON}");
    execute(&ctx, &format!("CREATE VIEW hinted AS {hinted}; CREATE TABLE sink (id BIGINT)")).await;
    for sql in [
        "SELECT count(*) FROM hinted".to_owned(),
        format!("SELECT count(*) FROM ({hinted})"),
        format!("WITH c AS ({hinted}) SELECT count(*) FROM c"),
        format!("SELECT ({} )", hinted.replace(" id ", " max(id) ")),
        format!("INSERT INTO sink {hinted}"),
    ] {
        assert_eq!(outcome(&run(&ctx, &sql).await).0, "sort_merge", "{sql}");
    }
    let explained = run(&ctx, &format!("EXPLAIN CREATE TABLE copy AS {hinted}")).await.ordered().join("\n");
    assert_contains(&explained, r#"join_hints [["MERGE(dims)","Merge"]]"#);
    assert_contains(
        &run(&ctx, &format!("EXPLAIN {hinted}")).await.ordered().join("\n"),
        "HintNotesExec: MERGE(dims): applied",
    );
    execute(
        &ctx,
        &format!("CREATE TABLE copy AS {hinted}; SET datafusion.sql_parser.dialect = 'databricks'"),
    )
    .await;
    assert_eq!(run(&ctx, "SELECT count(*) FROM copy").await.rows(), ["20000"]);
    assert_eq!(outcome(&run(&ctx, &hinted).await).0, "sort_merge");
}

#[tokio::test]
async fn a_hint_climbs_to_the_nearest_join_and_stops_at_a_union() {
    let ctx = session(TABLES).await;
    let joined = |inner: &str| format!("SELECT count(*) FROM ({inner}) s JOIN tiny ON s.k = tiny.k");
    for inner in [
        "SELECT /*+ MERGE(dims) */ k + 0 AS k FROM dims WHERE k > 2",
        "SELECT /*+ MERGE */ k FROM facts GROUP BY k",
        "SELECT /*+ MERGE(dims) */ k FROM dims ORDER BY k LIMIT 5",
        "SELECT /*+ MERGE(dims) */ row_number() OVER (ORDER BY k) AS k FROM dims",
    ] {
        check(&ctx, &joined(inner), "sort_merge", "applied").await;
    }
    check(
        &ctx,
        &joined(&format!("SELECT /*+ MERGE(dims) */ dims.k {ON}")),
        "broadcast 10, sort_merge",
        "applied",
    )
    .await;
    check(
        &ctx,
        &joined(&format!("SELECT /*+ MERGE */ dims.k {ON}")),
        "sort_merge, broadcast 2000",
        "applied",
    )
    .await;
    check(
        &ctx,
        &joined("SELECT /*+ MERGE(dims) */ k FROM dims UNION ALL SELECT k FROM dims"),
        "broadcast 10",
        "it reaches no join",
    )
    .await;
    let exists = "SELECT count(*) FROM tiny WHERE EXISTS (SELECT /*+ MERGE(dims) */ 1 FROM dims WHERE dims.k = tiny.k)";
    check(&ctx, exists, "sort_merge", "applied").await;
}

#[tokio::test]
async fn conflicts_are_settled_as_in_spark() {
    let cases = [
        (
            "MERGE(facts), BROADCAST(facts)",
            "sort_merge",
            "BROADCAST(facts): ignored, overridden by MERGE(facts)",
        ),
        (
            "BROADCAST(facts) MERGE(facts)",
            "broadcast 20000",
            "MERGE(facts): ignored, overridden by BROADCAST(facts)",
        ),
        ("MERGE(dims) BROADCAST(facts)", "broadcast 20000", "MERGE(dims): ignored"),
        ("SHUFFLE_HASH(dims) MERGE(facts)", "sort_merge", "SHUFFLE_HASH(dims): ignored"),
        (
            "SHUFFLE_REPLICATE_NL(dims) SHUFFLE_HASH(facts)",
            "shuffled_hash 20000",
            "SHUFFLE_REPLICATE_NL(dims): ignored",
        ),
        ("BROADCAST(facts, dims)", "broadcast 2000", "BROADCAST(facts): ignored"),
        ("SHUFFLE_HASH(facts, dims)", "shuffled_hash 2000", "SHUFFLE_HASH(facts): ignored"),
        ("NO_BROADCAST(dims) BROADCAST(dims)", "broadcast 20000", "BROADCAST(dims): ignored"),
    ];
    check_hints("", ON, &cases).await;
    let nested = "FROM (SELECT /*+ BROADCAST(facts) */ * FROM facts) s JOIN dims ON s.k = dims.k";
    check_hints(
        "",
        nested,
        &[("MERGE(s)", "sort_merge", "BROADCAST(facts): ignored, overridden by MERGE(s)")],
    )
    .await;
}

#[tokio::test]
async fn unknown_and_inapplicable_hints_warn_and_malformed_ones_fail() {
    check_hints(
        "",
        ON,
        &[
            ("SCATTER(3, k) MERGE(dims)", "sort_merge", "SCATTER(3, k): ignored, there is no such hint"),
            ("REPARTITION(3, k) MERGE(dims)", "sort_merge", "REPARTITION(3, k): ignored, it is skipped"),
        ],
    )
    .await;
    let outer = "FROM tiny LEFT JOIN dims ON tiny.k = dims.k";
    check_hints("", outer, &[("SHUFFLE_REPLICATE_NL(tiny)", "broadcast 10", "inner joins only")]).await;
    let ctx = session(TABLES).await;
    let deep = format!("SKEW{}", "(".repeat(50_000));
    for hint in [
        "BROADCAST(",
        "BROADCAST(1)",
        "BROADCAST(a,)",
        "BROADCAST(a b)",
        "",
        "SKEW('t', ('a', 'b'), ((1), (2)))",
        &deep,
    ] {
        assert_contains(&error(&ctx, &format!("SELECT /*+ {hint} */ 1 {ON}")).await, "malformed hint");
    }
}

#[tokio::test]
async fn a_hinted_broadcast_past_the_maximum_size_falls_back_and_says_so() {
    let ctx = session(&format!("{TABLES}; SET spark.sql.maxBroadcastTableSize = 10kb")).await;
    let join = run_checked(&ctx, &format!("SELECT /*+ BROADCAST(facts) */ count(*) {ON}")).await.join();
    assert_eq!(join.strategy, Some(Strategy::ShuffledHash));
    assert_contains(
        &join.reason,
        "fell back despite hint BROADCAST(facts): too large for skewjoin.max_broadcast_size",
    );
}

#[tokio::test]
async fn table_hints_work_through_plain_sql() {
    let ctx = session(TABLES).await;
    let sql = "SELECT count(*) FROM facts f WITH (BROADCAST) JOIN dims ON f.k = dims.k";
    assert_eq!(outcome(&run_frame(ctx.sql(sql).await.unwrap()).await.unwrap()).0, "broadcast 20000");
}

#[tokio::test]
async fn dataframes_take_hints() {
    let ctx = session(TABLES).await;
    let (facts, dims) = (ctx.table("facts").await.unwrap(), ctx.table("dims").await.unwrap());
    let skew = JoinHint::Skew { columns: vec!["k".into()], keys: vec![vec![7.into()]] };
    for (hinted, expected) in [
        (broadcast(facts.clone()), "broadcast 20000"),
        (hint(facts.clone(), JoinHint::Merge), "sort_merge"),
        (hint(facts, skew), "shuffled_hash"),
    ] {
        let ran =
            run_frame(dims.clone().join(hinted.unwrap(), JoinType::Left, &["k"], &["k"], None).unwrap())
                .await
                .unwrap();
        assert_eq!((outcome(&ran).0.as_str(), ran.join().output_rows), (expected, Some(20_000)));
    }
}

#[tokio::test]
async fn a_hint_costs_no_pushdown() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("facts.parquet").display().to_string();
    let ctx = session(&format!(
        "{TABLES}; COPY facts TO '{file}'; CREATE EXTERNAL TABLE stored STORED AS PARQUET LOCATION '{file}'"
    ))
    .await;
    for rest in [
        "FROM stored JOIN dims ON stored.k = dims.k WHERE v > 90",
        "FROM stored LEFT JOIN dims ON stored.k = dims.k LIMIT 4",
    ] {
        let mut scans = Vec::new();
        for hint in ["", "/*+ NO_BROADCAST(stored) */"] {
            let explained =
                run(&ctx, &format!("EXPLAIN SELECT {hint} name {rest}")).await.ordered().join("\n");
            scans.push(
                explained
                    .lines()
                    .filter(|line| line.contains("TableScan"))
                    .map(|line| line.trim().to_owned())
                    .collect::<Vec<_>>(),
            );
        }
        assert_eq!(scans[0], scans[1]);
        assert!(
            scans[0][0].contains("projection=[k")
                && (scans[0][0].contains("partial_filters") || scans[0][0].contains("fetch=4")),
            "{scans:?}"
        );
    }
}

#[tokio::test]
async fn a_select_takes_a_thousand_hints_and_refuses_more() {
    let many = |hints: &str, times| vec![hints; times].join(" ");
    let mixed = many("MERGE(dims) BROADCAST(facts) BROADCAST(nothing) UNKNOWN", 250);
    check_hints("", ON, &[(&mixed, "broadcast 20000", "BROADCAST(facts): applied")]).await;
    let sql = format!("SELECT /*+ {} */ 1 {ON}", many("MERGE(dims)", 1001));
    assert_contains(&error(&session(TABLES).await, &sql).await, "takes at most 1000");
}

#[tokio::test]
async fn a_hinted_plan_runs_without_the_extension_and_gives_valid_sql() {
    let ctx = session(TABLES).await;
    let table = async |name| ctx.table(name).await.unwrap();
    let joined = broadcast(table("tiny").await).unwrap().join(
        table("dims").await,
        JoinType::Inner,
        &["k"],
        &["k"],
        None,
    );
    let mut frames = vec![joined.unwrap().select([col("dims.name")]).unwrap()];
    for sql in [
        r"SELECT /*+ MERGE(d) SKEW(t, name, ('it''s', 'a\')) */ d.name FROM tiny t LEFT JOIN dims d ON t.k = d.k",
        "SELECT /*+ BROADCAST(s) */ name FROM dims JOIN (SELECT k FROM tiny GROUP BY k) s USING (k)",
        "SELECT /*+ MERGE */ dims.name FROM tiny FULL JOIN dims USING (k) WHERE k < 10",
    ] {
        frames.push(ctx.sql_with_hints(sql).await.unwrap());
    }
    let expected: Vec<String> = (0..10).map(|k| format!("dim {k}")).collect();
    let stock = stock(&ctx);
    for frame in frames {
        for plan in [frame.logical_plan().clone(), frame.into_optimized_plan().unwrap()] {
            let sql = datafusion::sql::unparser::plan_to_sql(&plan).unwrap().to_string();
            let reparsed = stock.sql(&sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
            assert_eq!(run_frame(reparsed).await.unwrap().rows(), expected, "{sql}");
            assert_eq!(run_frame(DataFrame::new(stock.state(), plan)).await.unwrap().rows(), expected);
        }
    }
}

#[cfg(feature = "proto")]
#[tokio::test]
async fn hints_survive_datafusion_proto() {
    use datafusion::common::ScalarValue;
    use datafusion_proto::bytes::{logical_plan_from_bytes, logical_plan_to_bytes};

    let folder = tempfile::tempdir().unwrap();
    let ctx = session(TABLES).await;
    for (table, stored) in [("facts", "f"), ("dims", "d")] {
        let file = folder.path().join(format!("{table}.csv")).display().to_string();
        execute(
            &ctx,
            &format!(
                "COPY {table} TO '{file}'; CREATE EXTERNAL TABLE {stored} STORED AS CSV LOCATION '{file}'"
            ),
        )
        .await;
    }
    ctx.declare_hot_keys("f", &["v"], vec![vec![1.into()]]).await.unwrap();
    let sql = async |hint| {
        ctx.sql_with_hints(&format!("SELECT /*+ {hint} */ id FROM f JOIN d ON f.k = d.k")).await.unwrap()
    };
    let (f, d) = (ctx.table("f").await.unwrap(), ctx.table("d").await.unwrap());
    let frame = |given| {
        hint(f.clone(), given).unwrap().join(d.clone(), JoinType::Inner, &["k"], &["k"], None).unwrap()
    };
    let keys = vec![vec![ScalarValue::Float64(Some(7.0))], vec![ScalarValue::Null], vec![8.into()]];
    for (frame, strategy, notes, salted_keys) in [
        (
            sql("MERGE(d) X").await,
            Strategy::SortMerge,
            "X: ignored, there is no such hint; MERGE(d): applied",
            0,
        ),
        (sql("SKEW(f, k, (7, 8))").await, Strategy::ShuffledHash, "SKEW(f, k, (7, 8)): applied", 2),
        (frame(JoinHint::Broadcast), Strategy::Broadcast, "BROADCAST: applied", 0),
        (
            frame(JoinHint::Skew { columns: vec!["k".into()], keys }),
            Strategy::ShuffledHash,
            "SKEW: applied",
            2,
        ),
    ] {
        for plan in [frame.logical_plan().clone(), frame.into_optimized_plan().unwrap()] {
            let receiver = session("").await;
            let plan = logical_plan_from_bytes(&logical_plan_to_bytes(&plan).unwrap(), &receiver.task_ctx())
                .unwrap();
            let ran = run_frame(DataFrame::new(receiver.state(), plan)).await.unwrap();
            assert_eq!(
                (ran.join().strategy, outcome(&ran).1.as_str(), ran.rows().len()),
                (Some(strategy), notes, 20_000)
            );
            if salted_keys > 0 {
                assert_eq!(ran.join().salting.unwrap().salted_keys, salted_keys);
            }
        }
    }
}
