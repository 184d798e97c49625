//! The `skewjoin` binary, as a user runs it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::assert_contains;

pub const FLIGHTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/testdata/nycflights13");

pub fn skewjoin() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_skewjoin"));
    command.env("AWS_EC2_METADATA_DISABLED", "true").env("HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

pub struct Outcome {
    pub ok: bool,
    pub out: String,
    pub err: String,
}

impl Outcome {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { ok: output.status.success(), out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.ok, "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn failure(self) -> String {
        assert!(!self.ok && !self.err.contains("panicked"), "{}{}", self.out, self.err);
        self.err
    }

    #[track_caller]
    pub fn json(self) -> Vec<serde_json::Value> {
        self.success().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn shell(folder: &Path, args: &[&str]) -> Outcome {
    Outcome::of(skewjoin().current_dir(folder).args(args), "")
}

pub fn csv(folder: &Path, args: &[&str]) -> Outcome {
    shell(folder, &[&["--quiet", "--format", "csv"], args].concat())
}

pub fn on_flights(args: &[&str]) -> Outcome {
    shell(Path::new(FLIGHTS), &[args, &["--data", "."]].concat())
}

#[test]
fn it_prints_as_datafusion_cli_does() {
    let out = on_flights(&[
        "-m",
        "1g",
        "--mem-pool-type",
        "fair",
        "-c",
        "SELECT count(*) AS n FROM airlines; SELECT NULL AS x",
    ])
    .success();
    for part in ["| n  |", "| 16 |", "| NULL |", "1 row(s) fetched. \nElapsed "] {
        assert_contains(&out, part);
    }
}

#[test]
fn a_failed_statement_stops_the_script_with_a_non_zero_exit() {
    let folder = tempfile::tempdir().unwrap();
    let script = "SELECT 1 AS a;\n\nSELECT nope;\nSELECT 2 AS b;";
    std::fs::write(folder.path().join("q.sql"), script).unwrap();
    let from_file = csv(folder.path(), &["-f", "q.sql"]);
    assert_eq!(from_file.out, "a\n1\n");
    assert_contains(&from_file.failure(), "q.sql:3");
    assert_contains(&csv(folder.path(), &["-c", script]).failure(), "nope");
    assert_contains(&Outcome::of(&mut skewjoin(), script).failure(), "nope");
    assert_contains(&csv(folder.path(), &["-f", "absent.sql"]).failure(), "absent.sql");
    assert_contains(&csv(folder.path(), &["-c", "SELECT 'open"]).failure(), "Unterminated");
}

#[test]
fn files_as_people_save_them_run_like_clean_ones() {
    let folder = tempfile::tempdir().unwrap();
    let clean = "#!/usr/bin/env skewjoin\n-- it's a comment; really\nSET skewjoin.broadcast_threshold = 10MB; /* one; more */\n\
                 SELECT /*+ SKEW('t', 'é', ('a;b')) */ 'x;y' AS \"é;\" -- last;\nFROM (SELECT 'a;b' AS \"é\") t;;\nSELECT 2 AS two\n-- done";
    let utf16: Vec<u8> =
        "\u{feff}".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let saved = [
        clean.to_owned(),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
    ]
    .map(String::into_bytes);
    for bytes in saved.into_iter().chain([utf16]) {
        std::fs::write(folder.path().join("q.sql"), bytes).unwrap();
        assert_eq!(csv(folder.path(), &["-f", "q.sql"]).success(), "é;\nx;y\ntwo\n2\n");
    }
    std::fs::write(folder.path().join("q.sql"), b"SELECT 'caf\xe9'").unwrap();
    assert_contains(&csv(folder.path(), &["-f", "q.sql"]).failure(), "q.sql isn't UTF-8");
}

#[test]
fn hints_are_followed_and_their_warnings_printed() {
    let sql = "EXPLAIN FORMAT indent SELECT /*+ MERGE(p), BROADCAST(x) */ count(*) FROM flights f JOIN planes p ON f.tailnum = p.tailnum;";
    for outcome in [on_flights(&["-c", sql]), Outcome::of(skewjoin().args(["--data", FLIGHTS]), sql)] {
        assert_contains(&outcome.err, "WARN: hint BROADCAST(x) is ignored: its SELECT has no such relation");
        assert_contains(&outcome.success(), "planned=sort_merge, hint=MERGE(p)");
    }
}

#[test]
fn a_folder_written_by_spark_just_works() {
    let folder = tempfile::tempdir().unwrap();
    let rows = "SELECT value AS id, value % 3 AS year, 'a b' AS tag FROM range(30)";
    let write = format!(
        "COPY ({rows}) TO 'data/Trips/' STORED AS PARQUET PARTITIONED BY (year, tag); COPY ({rows}) TO 'data/it''s 1.parquet'"
    );
    csv(folder.path(), &["-c", &write]).success();
    let trips = folder.path().join("data/Trips");
    std::fs::rename(folder.path().join("data/it's 1.parquet"), folder.path().join("data/it's [1].parquet"))
        .unwrap();
    std::fs::rename(trips.join("year=2"), trips.join("year=__HIVE_DEFAULT_PARTITION__")).unwrap();
    std::fs::create_dir_all(trips.join("_temporary/0")).unwrap();
    for litter in [
        "_SUCCESS",
        "._SUCCESS.crc",
        "year=0/.part-0.parquet.crc",
        "_temporary/0/part-9.parquet",
        "../notes.txt",
    ] {
        std::fs::write(trips.join(litter), "").unwrap();
    }
    let sql = "SELECT sum(year) AS s, count(year) AS n, count(*) AS c, max(tag) AS t FROM trips";
    for data in ["data", "data/Trips", &format!("file://{}/data", folder.path().display())] {
        assert_eq!(csv(folder.path(), &["--data", data, "-c", sql]).success(), "s,n,c,t\n10,20,30,a b\n");
    }
    assert_eq!(
        csv(folder.path(), &["--data", "data", "-c", "SELECT count(*) AS c FROM \"it's [1]\""]).success(),
        "c\n30\n"
    );
}

#[test]
fn a_missing_empty_or_corrupt_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let failure = |data: &str| csv(folder.path(), &["--data", data, "-c", "SELECT 1"]).failure();
    assert_contains(&failure("absent"), "absent");
    assert_contains(&failure("."), "holds no .parquet files");
    std::fs::create_dir(folder.path().join("t")).unwrap();
    std::fs::copy(format!("{FLIGHTS}/airlines.parquet"), folder.path().join("t/good.parquet")).unwrap();
    for (bytes, complaint) in [
        ("", "t/bad.parquet is empty"),
        ("PAR1 and then nothing of use", "t/bad.parquet isn't a readable Parquet file"),
    ] {
        std::fs::write(folder.path().join("t/bad.parquet"), bytes).unwrap();
        assert_contains(&failure("."), complaint);
    }
}

#[test]
fn compare_allows_what_sql_leaves_open_and_nothing_else() {
    let joined = "FROM flights f JOIN airlines a ON f.carrier = a.carrier WHERE month = 1 AND day < 4";
    let same = [
        format!("SELECT /*+ MERGE(a) */ flight, name {joined}"),
        format!("SELECT /*+ MERGE(a) */ flight, name {joined} LIMIT 5"),
        format!("SELECT /*+ MERGE(a) */ flight, name {joined} ORDER BY day LIMIT 50 OFFSET 800"),
        format!("SELECT /*+ MERGE(a) */ sum(distance / 7.1) {joined}"),
    ];
    let script = format!(
        "CREATE VIEW v AS SELECT 1; SET skewjoin.skew_split = false; {}; SELECT * FROM v",
        same.join("; ")
    );
    let results = on_flights(&["compare", "--runs", "1", "--format", "json", "-c", &script]).json();
    assert_eq!(results.len(), 5);
    assert!(
        results.iter().all(|result| result["same_rows"] == true
            && result["stock_ms"].is_f64()
            && result["skewjoin_ms"].is_f64()),
        "{results:?}"
    );
    assert_eq!(
        (&results[0]["query"], &results[0]["strategies"][0]),
        (&"query#1".into(), &"sort_merge".into())
    );
    for different in [
        "SELECT random()",
        "SELECT value FROM range(99) ORDER BY random()",
        "SELECT random() FROM range(9) LIMIT 2",
    ] {
        let outcome = on_flights(&["compare", "--runs", "1", "-c", different]);
        assert!(!outcome.ok && outcome.out.contains("DIFFERENT"), "{different}");
    }
}

#[test]
fn a_failure_on_one_engine_is_a_result() {
    let sql = "SELECT max(a.value + b.value) FROM range(300000) a JOIN range(300000) b ON a.value * 77 = b.value * 77";
    let result =
        &on_flights(&["compare", "-m", "2m", "--runs", "1", "--format", "json", "-c", sql]).json()[0];
    assert!(
        result["stock_ms"].is_null() && result["same_rows"].is_null() && result["skewjoin_ms"].is_f64(),
        "{result}"
    );
    assert_contains(result["stock_error"].as_str().unwrap(), "Resources exhausted");
}

#[test]
fn explain_prints_the_report() {
    let sql = "SELECT /*+ SKEW('f') */ count(*) FROM flights f JOIN airports a ON f.origin = a.faa";
    let out = on_flights(&["explain", "-c", "SET datafusion.execution.target_partitions = 4", sql]).success();
    for part in [
        "ran       shuffled_hash",
        "336776 rows",
        "hot keys: 'EWR' (3",
        "0.0% NULL keys",
        "99.8% unmatched",
        "salted    3 keys",
        "rows per partition: least",
        "█",
    ] {
        assert_contains(&out, part);
    }
    assert_eq!(
        on_flights(&["explain", "--format", "json", sql]).json()[0]["joins"][0]["output_rows"],
        336_776
    );
}

#[test]
fn skew_suggests_a_hint_that_works() {
    let out = on_flights(&["skew", "flights", "carrier", "--partitions", "4"]).success();
    for part in [
        "336776 rows",
        "'UA'  ████",
        "NULL keys: 0.0%",
        "On 4 partitions",
        "No hint is needed on one machine",
    ] {
        assert_contains(&out, part);
    }
    let hint = out.split_once("Hint: ").unwrap().1.trim();
    // B6 and EV have nearly the same share, so a sample may put either first.
    assert_eq!(
        hint.replace("'EV', 'B6'", "'B6', 'EV'"),
        "/*+ SKEW('flights', 'carrier', ('UA', 'B6', 'EV', 'DL')) */"
    );
    let sql = format!(
        "SET datafusion.execution.target_partitions = 4; SELECT {hint} count(*) FROM flights JOIN airlines USING (carrier)"
    );
    assert_eq!(
        on_flights(&["explain", "--format", "json", "-c", &sql]).json()[0]["joins"][0]["salting"]["salted_keys"],
        4
    );
    assert_contains(&on_flights(&["skew", "flights", "nope"]).failure(), "nope");
}

#[test]
fn only_a_table_is_cut_short() {
    for (format, lines) in [("csv", 20_001), ("tsv", 20_001), ("nd-json", 20_000), ("table", 47)] {
        let printed =
            on_flights(&["--quiet", "--format", format, "-c", "SELECT * FROM range(20000)"]).success();
        assert_eq!(printed.lines().count(), lines, "{format}");
    }
    let json = on_flights(&["--quiet", "--format", "json", "-c", "SELECT * FROM range(20000)"]).json();
    assert_eq!(json[0].as_array().unwrap().len(), 20_000);
}

#[test]
fn compare_writes_files_once_and_both_engines_see_them() {
    let folder = tempfile::tempdir().unwrap();
    let script = "COPY (SELECT 1 AS k) TO 't/' STORED AS PARQUET; CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 't/';
        CREATE TABLE m (k BIGINT); SELECT count(*) FROM t; INSERT INTO t VALUES (2); INSERT INTO m VALUES (2);
        SELECT count(*) FROM t JOIN m ON t.k = m.k";
    let outcomes = shell(folder.path(), &["compare", "--format", "json", "-c", script]).json();
    assert!(outcomes.len() == 3 && outcomes.iter().all(|outcome| outcome["same_rows"] == true));
    assert_contains(
        &csv(folder.path(), &["--data", ".", "-c", "SELECT count(*) AS n FROM t"]).success(),
        "n\n2\n",
    );
}

#[test]
fn a_spark_script_runs_on_and_says_what_it_skipped() {
    let script =
        "SET spark.sql.shuffle.partitions=3; SET spark.master=local[*]; RESET spark.sql.session.timeZone;
        SELECT /*+ REPARTITION(3, value), RANGE_JOIN(t, 10) */ count(*) AS n FROM range(4) t";
    let outcome = csv(Path::new(FLIGHTS), &["-c", script]);
    for skipped in
        ["spark.master is skipped", "REPARTITION(3, value) is ignored: it is skipped", "ranges are searched"]
    {
        assert_contains(&outcome.err, skipped);
    }
    assert_eq!(outcome.success(), "n\n4\n");
}

#[test]
fn piped_commands_work_and_a_failing_rc_file_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rc"), "SELECT nope;").unwrap();
    let mut command = skewjoin();
    command.current_dir(folder.path()).args(["-q", "--format", "csv", "--data", FLIGHTS, "--rc", "rc"]);
    let outcome = Outcome::of(&mut command, "SELECT 'a\n\\q' AS x;\n\\d\n\\q\nSELECT 'too late';");
    assert_contains(&outcome.err, "nope");
    let out = outcome.success();
    assert!(out.contains("a\n\\q") && out.contains("airlines") && !out.contains("too late"), "{out}");
}

#[test]
fn standard_input_is_not_both_the_script_and_a_table() {
    let script = "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '/dev/stdin'; SELECT * FROM t;";
    assert_contains(&Outcome::of(&mut skewjoin(), script).failure(), "stdin");
}
