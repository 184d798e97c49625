//! `NOT IN` in every shape, against three-valued logic written out in Rust.

use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion_skewjoin::Strategy;

use crate::source::Source;
use crate::support::*;

type Row = (Option<i64>, i64);

/// A piece of SQL, and the same in Rust.
type Sql<F> = (&'static str, F);
type Operand = fn(&Row) -> Option<i64>;
type Correlation = fn(i64, i64) -> bool;
type Condition = fn(Option<bool>, &Row) -> bool;

fn is_in(value: Option<i64>, list: impl Iterator<Item = Option<i64>>) -> Option<bool> {
    let verdicts: Vec<Option<bool>> = list.map(|member| Some(member? == value?)).collect();
    if verdicts.contains(&Some(true)) { Some(true) } else { (!verdicts.contains(&None)).then_some(false) }
}

#[tokio::test]
async fn every_shape_gives_the_standard_answer() {
    let outer: Vec<Row> =
        [Some(1), Some(2), Some(9), None].into_iter().flat_map(|k| (0..3).map(move |g| (k, g))).collect();
    let lists: [&[Row]; 4] = [&[], &[(Some(1), 0), (Some(2), 1)], &[(Some(1), 0), (None, 1)], &[(None, 0)]];
    let operands: [Sql<Operand>; 4] = [
        ("l.k", |row| row.0),
        ("2", |_| Some(2)),
        ("nullif(l.id % 3, 0)", |row| Some(row.1).filter(|g| *g != 0)),
        ("CAST(NULL AS BIGINT)", |_| None),
    ];
    let correlations: [Sql<Correlation>; 3] =
        [("true", |_, _| true), ("r.g = l.g", |l, r| r == l), ("r.g < l.g", |l, r| r < l)];
    let places: [Sql<Condition>; 6] = [
        ("{x} NOT IN {list}", |found, _| found == Some(false)),
        ("{x} NOT IN {list} AND l.k > 1", |found, row| found == Some(false) && row.0 > Some(1)),
        ("l.g = 2 OR {x} NOT IN {list}", |found, row| row.1 == 2 || found == Some(false)),
        ("NOT (l.g = 2 OR {x} IN {list})", |found, row| row.1 != 2 && found == Some(false)),
        ("({x} NOT IN {list}) IS NULL", |found, _| found.is_none()),
        ("l.g = 2 OR {x} IN {list}", |found, row| row.1 == 2 || found == Some(true)),
    ];
    let values = |rows: &[Row]| {
        let rows = rows
            .iter()
            .zip(0..)
            .map(|((k, g), id)| format!(", ({id}, {}, {g})", k.map_or("NULL".to_owned(), |k| k.to_string())));
        format!("SELECT * FROM (VALUES (-1, 0, 0){}) v(id, k, g) WHERE id >= 0", rows.collect::<String>())
    };
    for list in lists {
        let ctx =
            session(&format!("CREATE TABLE l AS {}; CREATE TABLE r AS {}", values(&outer), values(list)))
                .await;
        for ((operand, value), (correlation, applies)) in
            operands.iter().flat_map(|operand| correlations.iter().map(move |c| (operand, c)))
        {
            for (place, keeps) in places {
                let condition = place
                    .replace("{x}", operand)
                    .replace("{list}", &format!("(SELECT r.k FROM r WHERE {correlation})"));
                let found = |row: &Row| {
                    is_in(
                        value(row),
                        list.iter().filter(|member| applies(row.1, member.1)).map(|member| member.0),
                    )
                };
                let expected = outer
                    .iter()
                    .enumerate()
                    .filter(|(_, row)| keeps(found(row), row))
                    .map(|(id, _)| id.to_string());
                let ran = run(&ctx, &format!("SELECT id FROM l WHERE {condition}")).await;
                assert_eq!(
                    ran.rows(),
                    sorted(expected.collect()),
                    "{condition} over {list:?}\n{}",
                    ran.text()
                );
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_not_in_spills_like_any_anti_join() {
    let ctx = session_on(limited(GreedyMemoryPool::new(200 << 10)), NO_BROADCAST).await;
    Source::keyed(30_000, 2, |i| i).register(&ctx, "l");
    Source::keyed(20_000, 2, |i| i * 2).register(&ctx, "r");
    // The list's last row is NULL the second time.
    for (null, count) in [(-1, "14999"), (39_998, "0")] {
        let sql = format!(
            "SELECT count(*) FROM (SELECT nullif(k, 1) k FROM l) WHERE k NOT IN (SELECT nullif(k, {null}) FROM r)"
        );
        let ran = run(&ctx, &sql).await;
        assert_eq!((ran.rows(), ran.join().strategy), (vec![count.to_owned()], Some(Strategy::Partitioned)));
        assert_contains(&ran.text(), "null_aware=true");
    }
}
