//! What `explain` and `skew` tell a user who asks why a join is slow.

use crate::shell::{FLIGHTS, csv, on_flights, shell};
use crate::support::assert_contains;

#[test]
fn explain_names_the_tables_the_condition_and_the_time() {
    let sql = "SELECT median(distance) FROM flights f JOIN planes p ON f.tailnum = p.tailnum AND distance > seats * 9";
    let out = on_flights(&["explain", sql]).success();
    for part in
        ["flights with planes, Inner on tailnum = tailnum AND ", "seats", "of the query's work", " pairs"]
    {
        assert_contains(&out, part);
    }
    assert!(
        on_flights(&["explain", "--format", "json", sql]).json()[0]["joins"][0]["compute_ms"].as_f64()
            > Some(0.0)
    );
}

#[test]
fn explain_describes_the_run_that_prunes_folds_and_reorders() {
    let folder = tempfile::tempdir().unwrap();
    let write = "COPY (SELECT value AS k FROM range(200000) ORDER BY 1) TO 'sorted.parquet' OPTIONS ('format.max_row_group_size' '20000')";
    csv(folder.path(), &["-c", write]).success();
    let explain =
        |sql: &str| shell(folder.path(), &["explain", "--data", ".", "--data", FLIGHTS, sql]).success();
    let pruned = explain("SELECT count(*) FROM sorted JOIN planes ON k = seats");
    assert!(pruned.contains("pruned: ") && !pruned.contains("sorted: 200000 rows"), "{pruned}");
    assert_contains(
        &explain("SELECT count(*) FROM planes a JOIN planes b ON a.seats = b.seats"),
        "folded    3322 rows to",
    );
    let reordered = "SELECT max(a.seats + b.seats) FROM planes a JOIN planes b ON a.engines = b.engines
        JOIN flights f ON f.tailnum = a.tailnum AND f.flight = b.seats";
    assert_contains(&explain(reordered), "step 2 of 2, reordered");
}

#[test]
fn explain_and_compare_take_the_query_out_of_a_statement_that_writes() {
    let folder = tempfile::tempdir().unwrap();
    let query = "SELECT a.name FROM airlines a JOIN airlines b ON a.carrier = b.carrier";
    let script =
        format!("CREATE TABLE t AS ({query}); INSERT INTO t (name) {query}; COPY ({query}) TO 'out.parquet'");
    let run = |command: &str| {
        shell(folder.path(), &[command, "--data", FLIGHTS, "--format", "json", "-c", &script]).json()
    };
    assert_eq!(
        run("explain").iter().map(|query| query["joins"][0]["output_rows"].clone()).collect::<Vec<_>>(),
        [16; 3]
    );
    assert!(!folder.path().join("out.parquet").exists());
    assert_eq!(run("compare").iter().filter(|query| query["same_rows"] == true).count(), 3);
    assert!(folder.path().join("out.parquet").exists());
}

#[cfg(unix)]
#[test]
fn an_interrupted_explain_reports_what_it_has() {
    use std::io::{BufRead, BufReader, Read};
    use std::process::{Command, Stdio};

    let endless = "SELECT max(a.value ^ b.value) FROM range(100000) a JOIN range(9000000000) b ON a.value % 2 = b.value % 2";
    let mut child = crate::shell::skewjoin()
        .args(["explain", "-c", "SELECT 1", endless])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut out, mut text) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    out.read_line(&mut text).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(2));
    Command::new("kill").args(["-INT", &child.id().to_string()]).status().unwrap();
    out.read_to_string(&mut text).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_contains(&text, "was interrupted. So far:\n\nquery#2, join 1 of 1");
}

#[test]
fn skew_says_when_no_hint_is_needed() {
    let out = on_flights(&["skew", "flights", "month"]).success();
    assert!(out.contains("No hint is needed") && !out.contains("SKEW("), "{out}");
}

#[test]
fn skew_predicts_the_size_of_a_join_and_names_its_keys() {
    let out = on_flights(&["skew", "flights", "dest", "--join", "airports", "faa", "--top", "1"]).success();
    assert_contains(&out, "flights(dest) joined to airports(faa) gives 329174 rows");
    assert_contains(&out, "ORD: 17283 x 1 rows");
}
