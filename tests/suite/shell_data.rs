//! What `--data` makes tables of.

use std::fs;
use std::path::Path;

use crate::shell::{FLIGHTS, csv};
use crate::support::assert_contains;

/// Writes a file, and the folders above it. Without text it is a copy of the 16 airlines.
fn put(folder: &Path, name: &str, text: Option<&str>) {
    let file = folder.join(name);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text.map_or_else(|| fs::read(format!("{FLIGHTS}/airlines.parquet")).unwrap(), Vec::from))
        .unwrap();
}

fn rows(folder: &Path, sql: &str) -> String {
    let out = csv(folder, &["--data", ".", "-c", sql]).success();
    out.lines().skip(1).collect::<Vec<_>>().join(" / ")
}

#[test]
fn hidden_files_in_a_table_are_no_part_of_it() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["t/a.parquet", "t/_b.parquet", "t/.c.parquet", "u/p=1/a.parquet", "u/p=1/_b.parquet"] {
        put(folder.path(), name, None);
    }
    assert_eq!(
        rows(folder.path(), "SELECT count(name) FROM (SELECT name FROM t UNION ALL SELECT name FROM u)"),
        "32"
    );
}

#[test]
fn folder_names_are_unescaped_and_typed() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["t/p=c%3Ad/day=2024-01-31/a.parquet", "t/p=e/day=2024-02-01/a.parquet"] {
        put(folder.path(), name, None);
    }
    let sql = "SELECT count(*), max(arrow_typeof(day)) FROM t WHERE p = 'c:d' AND day = DATE '2024-01-31' AND name > ''";
    assert_eq!(rows(folder.path(), sql), "16,Date32");
}

#[test]
fn text_files_as_people_save_them_are_tables() {
    for (name, text) in [
        ("t.csv", "k,v\n1,a\n2,\"b\nc\"\n"),
        ("t.csv", "\u{feff}k;v\r\n1;a\r\n2;b\r\n"),
        ("t.tsv", "k\tv\n1\ta\n2\tb"),
        ("t/part-0.csv", "k,v\n1,a\n\n2,b\n"),
        ("t.json", "[{\"k\": 1}, {\"k\": 2}]"),
        ("t.json", "[\n  {\n    \"k\": 1\n  },\n  {\n    \"k\": 2\n  }\n]\n"),
        ("T.CSV", "v, k \na,1\nb,2\n"),
        ("t.jsonl", "{\"k\": 1}\n{\"k\": 2}\n"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        put(folder.path(), name, Some(text));
        assert_eq!(rows(folder.path(), "SELECT count(*), sum(k) FROM t"), "2,3", "{text:?}");
    }
}

#[test]
fn data_can_be_repeated_and_can_name_one_file() {
    let folder = tempfile::tempdir().unwrap();
    put(folder.path(), "wanted.csv", Some("carrier\nUA\n"));
    let sql = "SELECT count(*) AS n FROM wanted JOIN airlines USING (carrier)";
    assert_eq!(
        csv(folder.path(), &["--data", "wanted.csv", "--data", FLIGHTS, "-c", sql]).success(),
        "n\n1\n"
    );
}

#[test]
fn text_beside_parquet_never_stands_in_its_way() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("t.parquet", None), ("t.csv", Some("k\n1\n")), ("notes.json", Some("not JSON"))] {
        put(folder.path(), name, text);
    }
    assert_eq!(rows(folder.path(), "SELECT count(*) FROM t"), "16");
    assert_contains(&csv(folder.path(), &["--data", "notes.json", "-c", "SELECT 1"]).failure(), "notes.json");
}

#[test]
fn a_file_that_is_all_footer_is_named() {
    for bytes in ["PAR1PAR1", "PAR", "PAR1 and a length past its end PAR1"] {
        let folder = tempfile::tempdir().unwrap();
        put(folder.path(), "x.parquet", Some(bytes));
        assert_contains(&csv(folder.path(), &["--data", ".", "-c", "SELECT 1"]).failure(), "x.parquet");
    }
}

#[test]
fn text_that_would_be_misread_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("titled.csv", "Report,,\na,b,c\n"), ("t/a.csv", "k\n1\n"), ("t/b.CSV", "k\n2\n")] {
        put(folder.path(), name, Some(text));
    }
    let failure = |data: &str| csv(folder.path(), &["--data", data, "-c", "SELECT 1"]).failure();
    assert_contains(&failure("titled.csv"), "titled.csv must give each column a name of its own");
    put(folder.path(), "t/_SUCCESS", Some(""));
    assert_contains(&failure("t"), "as the other files of its table do");
}
