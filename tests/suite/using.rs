//! `USING` and `NATURAL`: the merged key, and what its name means in each place.

use datafusion::prelude::*;
use datafusion_skewjoin::prelude::*;

use crate::support::*;

/// Key 2 is in `a` and `b`, key 3 in `b` and `c`, and keys 1 and 4 have no partner.
const ABC: &str = "
    CREATE TABLE a (v INT, k INT) AS VALUES (10, 1), (20, 2);
    CREATE TABLE b (w INT, k INT) AS VALUES (200, 2), (300, 3);
    CREATE TABLE c (z INT, k INT) AS VALUES (1, 3), (3, 4)";

/// The header and the rows, as `k v: 1 10, 2 20`. Rows are sorted unless the query ends sorted.
async fn answer(ctx: &SessionContext, sql: &str) -> String {
    let ran = match try_run(ctx, sql).await {
        Ok(ran) => ran,
        Err(error) => return error.strip_backtrace(),
    };
    let header: Vec<_> = ran.plan.schema().fields().iter().map(|field| field.name().clone()).collect();
    let rows = if sql.contains(" ORDER BY ") { ran.ordered() } else { ran.rows() };
    format!("{}: {}", header.join(" "), rows.join(", "))
}

/// Cases of a query and its answer. `FULL_AB` stands for `a FULL JOIN b USING (k)`.
async fn check(script: &str, cases: &[(&str, &str)]) {
    let expand = |sql: &str| sql.replace("FULL_AB", "a FULL JOIN b USING (k)");
    let ctx = session(&expand(&format!("{ABC}; {script}"))).await;
    let mut wrong = Vec::new();
    for (sql, expected) in cases {
        let actual = answer(&ctx, &expand(sql)).await;
        if actual != *expected {
            wrong.push(format!("{sql}\n  expected {expected}\n  got      {actual}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
async fn every_join_type_has_one_key_and_it_comes_first() {
    for (join, expected) in [
        ("JOIN", "k v w: 2 20 200"),
        ("LEFT JOIN", "k v w: 1 10 NULL, 2 20 200"),
        ("RIGHT JOIN", "k v w: 2 20 200, 3 NULL 300"),
        ("FULL JOIN", "k v w: 1 10 NULL, 2 20 200, 3 NULL 300"),
        ("LEFT SEMI JOIN", "k v: 2 20"),
        ("LEFT ANTI JOIN", "k v: 1 10"),
        ("RIGHT SEMI JOIN", "k w: 2 200"),
        ("RIGHT ANTI JOIN", "k w: 3 300"),
    ] {
        check("", &[(&format!("SELECT * FROM a {join} b USING (k)"), expected)]).await;
        if !join.contains("SEMI") && !join.contains("ANTI") {
            check("", &[(&format!("SELECT * FROM a NATURAL {join} b"), expected)]).await;
        }
    }
}

#[tokio::test]
async fn chains_pass_the_key_on() {
    check(
        "",
        &[
            (
                "SELECT * FROM FULL_AB FULL JOIN c USING (k)",
                "k v w z: 1 10 NULL NULL, 2 20 200 NULL, 3 NULL 300 1, 4 NULL NULL 3",
            ),
            ("SELECT * FROM (SELECT * FROM FULL_AB) JOIN c USING (k)", "k v w z: 3 NULL 300 1"),
            ("SELECT * FROM (SELECT 1 AS k) FULL JOIN (SELECT 2 AS k) USING (k)", "k: 1, 2"),
            ("SELECT * FROM c JOIN (FULL_AB) USING (k)", "k z v w: 3 1 NULL 300"),
            ("SELECT * FROM FULL_AB LEFT ANTI JOIN c USING (k)", "k v w: 1 10 NULL, 2 20 200"),
            ("SELECT k, z FROM FULL_AB JOIN (SELECT z FROM c) s ON k = z", "k z: 1 1, 3 3"),
            ("SELECT * FROM FULL_AB JOIN c ON c.k = b.k", "k v w z k: 3 NULL 300 1 3"),
            ("SELECT * FROM a JOIN a x USING (k, v)", "k v: 1 10, 2 20"),
            ("SELECT * FROM a NATURAL JOIN a x", "v k: 10 1, 20 2"),
            (
                "SELECT * FROM a NATURAL LEFT JOIN (SELECT z FROM c WHERE z > 9) s",
                "v k z: 10 1 NULL, 20 2 NULL",
            ),
            ("SELECT * FROM range(2) FULL JOIN range(1, 1 + 2) r USING (value)", "value: 0, 1, 2"),
        ],
    )
    .await;
}

#[tokio::test]
async fn the_key_works_in_every_clause() {
    check(
        "",
        &[
            ("SELECT w FROM FULL_AB WHERE k = 3", "w: 300"),
            ("SELECT k, count(*) AS n FROM FULL_AB GROUP BY k HAVING k > 1 ORDER BY k DESC", "k n: 3 1, 2 1"),
            ("SELECT k FROM FULL_AB GROUP BY ROLLUP (k) ORDER BY grouping(k), k", "k: 1, 2, 3, NULL"),
            ("SELECT k, sum(v) AS s FROM FULL_AB GROUP BY ALL ORDER BY -max(k)", "k s: 3 NULL, 2 20, 1 10"),
            ("SELECT v FROM FULL_AB ORDER BY k DESC", "v: NULL, 20, 10"),
            ("SELECT * FROM FULL_AB ORDER BY b.k DESC NULLS LAST", "k v w: 3 NULL 300, 2 20 200, 1 10 NULL"),
            ("SELECT DISTINCT k % 2 FROM FULL_AB ORDER BY k % 2", "k % 2: 0, 1"),
            ("SELECT DISTINCT k FROM FULL_AB ORDER BY -k", "k: 3, 2, 1"),
            ("SELECT DISTINCT ON (k % 2) k, v FROM FULL_AB ORDER BY k % 2, k DESC", "k v: 2 20, 3 NULL"),
            ("SELECT k, sum(k) OVER x AS s FROM FULL_AB WINDOW x AS (ORDER BY k)", "k s: 1 1, 2 3, 3 6"),
            ("SELECT w FROM FULL_AB QUALIFY rank() OVER (ORDER BY k DESC) < 3 AND k > 2", "w: 300"),
        ],
    )
    .await;
    check(
        "SET datafusion.sql_parser.dialect = 'duckdb'",
        &[
            ("SELECT k, v FROM FULL_AB ORDER BY ALL DESC", "k v: 3 NULL, 2 20, 1 10"),
            ("SELECT array_transform([5], k -> k + 1)[1] + k AS x FROM FULL_AB", "x: 7, 8, 9"),
            ("SELECT k.k[1] + k[1] AS x FROM (SELECT [1] k) k FULL JOIN (SELECT [1] k) t USING (k)", "x: 2"),
        ],
    )
    .await;
}

#[tokio::test]
async fn aliases_of_outputs_keep_their_rank() {
    check(
        "",
        &[
            ("SELECT -k AS k FROM FULL_AB ORDER BY k", "k: -3, -2, -1"),
            ("SELECT -k AS k FROM FULL_AB WHERE k > 1 ORDER BY k + 0", "k: -3, -2"),
            ("SELECT k % 2 AS k FROM FULL_AB GROUP BY k", "k: 0, 1, 1"),
            ("SELECT sum(k) * 2 AS k FROM FULL_AB GROUP BY v HAVING k > 2 AND sum(k) < 3", "k: 4"),
            ("SELECT b.k FROM FULL_AB ORDER BY k", "k: 2, 3, NULL"),
            ("SELECT k FROM FULL_AB WHERE k IN (SELECT z AS k FROM (SELECT z FROM c) GROUP BY k)", "k: 1, 3"),
        ],
    )
    .await;
}

#[tokio::test]
async fn headers_and_wildcards() {
    check(
        "",
        &[
            ("SELECT count(k), count(a.k), max(k + 1) FROM FULL_AB", "count(k) count(a.k) max(k + 1): 3 2 4"),
            ("SELECT count(k), count(a.k) FROM a LEFT JOIN b USING (k)", "count(k) count(a.k): 2 2"),
            ("SELECT a.k, b.k, k FROM FULL_AB ORDER BY k DESC", "k k k: NULL 3 3, 2 2 2, 1 NULL 1"),
            ("SELECT k, a.k, b.k FROM a LEFT JOIN b USING (k)", "k k k: 1 1 NULL, 2 2 2"),
            ("SELECT k, a.k, count(*) AS n FROM FULL_AB GROUP BY 1, 2", "k k n: 1 1 1, 2 2 1, 3 NULL 1"),
            ("SELECT k AS k, a.k, count(*) AS n FROM FULL_AB GROUP BY ALL", "k k n: 1 1 1, 2 2 1, 3 NULL 1"),
            ("SELECT k, a.* FROM FULL_AB WHERE k > 1", "k v k: 2 20 2, 3 NULL NULL"),
            ("SELECT * EXCLUDE (k, V) FROM FULL_AB", "w: 200, 300, NULL"),
            ("SELECT * EXCEPT (v) REPLACE (k * 2 AS k) FROM FULL_AB", "k w: 2 NULL, 4 200, 6 300"),
            ("SELECT b.* REPLACE (k AS w) FROM FULL_AB", "w k: 1 NULL, 2 2, 3 3"),
        ],
    )
    .await;
}

#[tokio::test]
async fn names_of_any_spelling() {
    let script =
        r#"CREATE TABLE "P.q" ("Id" INT, id INT) AS VALUES (1, 5); CREATE TABLE r ("Id" INT) AS VALUES (2)"#;
    check(
        script,
        &[
            (r#"SELECT * FROM "P.q" FULL JOIN r USING ("Id") WHERE "Id" < 9"#, "Id id: 1 5, 2 NULL"),
            (r#"SELECT K FROM a "!" FULL JOIN datafusion.public.B USING (K)"#, "k: 1, 2, 3"),
            ("SELECT k FROM a k FULL JOIN b USING (k) WHERE k.v IS NULL", "k: 3"),
            ("SELECT j.k, j.* EXCLUDE (k) FROM (FULL_AB) j WHERE k = 3", "k v w: 3 NULL 300"),
            ("SELECT * FROM (FULL_AB) j (z, x, y) JOIN c USING (z)", "z x y k: 1 10 NULL 3, 3 NULL 300 4"),
        ],
    )
    .await;
}

#[tokio::test]
async fn the_key_in_and_from_subqueries() {
    check("", &[
        ("SELECT z FROM c WHERE EXISTS (SELECT 1 FROM FULL_AB WHERE k = z + 2)", "z: 1"),
        ("SELECT k FROM FULL_AB WHERE EXISTS (SELECT 1 FROM (SELECT z FROM c) s WHERE z = k)", "k: 1, 3"),
        ("SELECT z, (SELECT sum(w) FROM FULL_AB WHERE k = z) AS s FROM c", "z s: 1 NULL, 3 300"),
("SELECT z, (SELECT count(*) FROM FULL_AB WHERE k = c.k) AS n FROM c", "z n: 1 1, 3 0"),
("SELECT z FROM c WHERE z IN (SELECT k FROM FULL_AB WHERE b.k >= z)", "z: 3"),
("SELECT z, w FROM c, LATERAL (SELECT w FROM FULL_AB WHERE k = z) s", "z w: 1 NULL, 3 300"),
("SELECT k FROM FULL_AB WHERE EXISTS (SELECT 1 FROM c WHERE k = 4)", "k: 1, 2, 3"),
        ("SELECT k, (SELECT count(*) FROM (SELECT z FROM c) WHERE z = k) AS n FROM FULL_AB", "k n: 1 1, 2 0, 3 1"),
        ("SELECT k, z FROM FULL_AB, LATERAL (SELECT z FROM (SELECT z FROM c) WHERE z = k) s", "k z: 1 1, 3 3"),
        ("SELECT * FROM a JOIN LATERAL (SELECT * FROM b WHERE w > v) s USING (k)", "k v w: 2 20 200"),
        ("SELECT k FROM FULL_AB UNION SELECT k FROM c ORDER BY k DESC", "k: 4, 3, 2, 1"),
        ("WITH a AS (SELECT * FROM FULL_AB), d (k) AS (SELECT 9) SELECT k FROM a FULL JOIN d USING (k)", "k: 1, 2, 3, 9"),
        ("WITH RECURSIVE r (k) AS (SELECT 2 UNION ALL SELECT k + 1 FROM r JOIN b USING (k)) SELECT * FROM r", "k: 2, 3, 4"),
    ]).await;
}

#[tokio::test]
async fn the_key_in_every_kind_of_statement() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("keys.csv").display().to_string();
    let script = format!(
        "CREATE VIEW seen AS SELECT * FROM FULL_AB; CREATE TABLE made AS SELECT * FROM FULL_AB;
         INSERT INTO c SELECT 0, k FROM FULL_AB; COPY (SELECT * FROM FULL_AB) TO '{file}';
         CREATE EXTERNAL TABLE copied STORED AS CSV LOCATION '{file}';
         PREPARE above(INT) AS SELECT k FROM FULL_AB WHERE k > $1"
    );
    let all = "k v w: 1 10 NULL, 2 20 200, 3 NULL 300";
    check(
        &script,
        &[
            ("SELECT * FROM seen", all),
            ("SELECT * FROM made", all),
            ("SELECT * FROM copied", all),
            ("SELECT k FROM c WHERE z = 0", "k: 1, 2, 3"),
            ("EXECUTE above(2)", "k: 3"),
        ],
    )
    .await;
    let explained = answer(&session(ABC).await, "EXPLAIN SELECT k FROM a RIGHT JOIN b USING (k)").await;
    assert_contains(&explained, "Projection: b.k");
}

#[tokio::test]
async fn what_stock_answers_rightly_still_works() {
    let ctx = session(ABC).await;
    for sql in [
        "SELECT k, count(*) FROM a LEFT JOIN b USING (k) GROUP BY a.k",
        "SELECT a.k, count(*) FROM a LEFT JOIN b USING (k) GROUP BY k",
        "SELECT b.k, count(*) FROM a JOIN b USING (k) GROUP BY k",
        "SELECT DISTINCT k FROM a LEFT JOIN b USING (k) ORDER BY a.k",
        "SELECT k FROM a LEFT SEMI JOIN a USING (k)",
        "SELECT a.k, w FROM (SELECT * FROM a) JOIN b USING (k)",
        "SELECT k FROM a JOIN b USING (k, k)",
    ] {
        run_checked(&ctx, sql).await;
    }
}

#[tokio::test]
async fn bad_input_is_a_clear_error() {
    let ctx = session(ABC).await;
    for (sql, expected) in [
        ("SELECT 1 FROM a JOIN b USING (v)", "right side has no column 'v'; it has w, k"),
        ("SELECT 1 FROM a CROSS JOIN b JOIN c USING (k)", "the left side has several such columns"),
        ("SELECT 1 FROM a JOIN b USING (a.k)", "USING takes bare column names"),
        ("SELECT k FROM a JOIN b USING (k), c", "'k' is ambiguous"),
        ("SELECT * EXCLUDE (x) FROM a JOIN b USING (k)", "* has no column x"),
        ("SELECT x.* FROM a JOIN b USING (k)", "x.* names no relation"),
        ("SELECT 1 FROM a JOIN x USING (k)", "table 'datafusion.public.x' not found"),
    ] {
        assert_contains(&error(&ctx, sql).await, expected);
    }
}

/// Were each level to plan the one beneath it twice, this would take a million plans.
#[test]
fn deep_nesting_plans_in_polynomial_time() {
    let plan = || {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let ctx = session(&format!("{ABC}; SET datafusion.sql_parser.recursion_limit = 200")).await;
            let nest = |inner, _| format!("SELECT k FROM ({inner}) s FULL JOIN b USING (k)");
            let sql = (0..20).fold("SELECT k FROM a".to_owned(), nest);
            assert_eq!(ctx.sql_with_hints(&sql).await.unwrap().schema().field_names(), ["k"]);
        })
    };
    std::thread::Builder::new().stack_size(32 << 20).spawn(plan).unwrap().join().unwrap();
}
