//! The joins to time. Each differs from one base case in one way.

use crate::data::{Storage, Workload};

const TOTALS: &str = "SELECT count(*), sum(b.v), sum(p.v)";
const JOIN: &str = "FROM probe p JOIN build b ON p.k = b.k";
const SPARSE: &str = "n * 2654435761 + 12345 AS k";

/// Twenty columns of mixed types.
const WIDE: &str = ", i AS c0, i + 1 AS c1, i * 3 AS c2, i % 7 AS c3, CAST(i AS INT) AS c4, CAST(i % 100 AS SMALLINT) AS c5, \
    i / 3.0 AS c6, i * 0.5 AS c7, CAST(i AS REAL) AS c8, i % 2 = 0 AS c9, 'a' || (i % 50) AS c10, 'tag ' || i AS c11, \
    'a longer piece of text ' || (i % 1000) AS c12, CAST(CAST(i % 9000 AS INT) AS DATE) AS c13, to_timestamp(i) AS c14, \
    CAST(i AS DECIMAL(18, 2)) AS c15, nullif(i % 5, 0) AS c16, nullif(i % 3, 0) / 2.0 AS c17, CAST(i % 100 AS TINYINT) AS c18, -i AS c19";

pub fn all() -> Vec<Workload> {
    let base = Workload {
        name: String::new(),
        build_rows: 500_000,
        probe_rows: 4_000_000,
        key: SPARSE,
        payload: ["", ""],
        duplicates: 1,
        matching: 1.0,
        skew: ["n", "n"],
        storage: Storage::OneFile,
        partitions: 2,
        sql: format!("{TOTALS} {JOIN}"),
    };
    let mut all = Vec::new();
    let mut add = |name: &str, change: &dyn Fn(&mut Workload)| {
        let mut workload = Workload { name: name.to_owned(), ..base.clone() };
        change(&mut workload);
        all.push(workload);
    };

    for (name, key, more) in [
        ("sparse", SPARSE, ""),
        ("dense", "n AS k", ""),
        ("date", "CAST(CAST(n AS INT) AS DATE) AS k", ""),
        ("decimal", "CAST(n * 31 AS DECIMAL(24, 2)) AS k", ""),
        ("short_string", "'k' || n AS k", ""),
        ("long_string", "'https://example.org/catalogue/items/' || n AS k", ""),
        ("two_columns", "n / 1000 AS k, n % 1000 AS k2", " AND p.k2 = b.k2"),
        (
            "three_columns",
            "n / 1000 AS k, CAST(n % 100 AS INT) AS k2, 's' || (n / 100 % 10) AS k3",
            " AND p.k2 = b.k2 AND p.k3 = b.k3",
        ),
    ] {
        add(&format!("keys/{name}"), &|w| (w.key, w.sql) = (key, format!("{TOTALS} {JOIN}{more}")));
    }
    add("keys/dictionary", &|w| {
        (w.key, w.build_rows) = ("arrow_cast('name ' || n, 'Dictionary(Int32, Utf8)') AS k", 2000)
    });

    let hot = ["n", "CASE WHEN u < 0.9 THEN 0 ELSE n END"];
    let zipf = ["n", "CAST(pow(500000.0, pow(u, 1.5)) AS BIGINT) - 1"];
    let nulls = ["n", "CASE WHEN u >= 0.8 THEN n END"];
    let both = ["CASE WHEN i % 100 = 0 THEN 0 ELSE n END", "CASE WHEN i % 800 = 0 THEN 0 ELSE n END"];
    let exists = |test: &str| {
        format!("SELECT count(*), sum(v) FROM build b WHERE {test} (SELECT 1 FROM probe p WHERE p.k = b.k)")
    };
    for (name, skew, sql) in [
        ("hot_key", hot, format!("{TOTALS} {JOIN}")),
        ("zipf", zipf, format!("{TOTALS} {JOIN}")),
        ("null_keys_left", nulls, format!("{TOTALS} {}", JOIN.replace("JOIN", "LEFT JOIN"))),
        ("hot_key_full", hot, format!("{TOTALS} {}", JOIN.replace("JOIN", "FULL JOIN"))),
        ("both_sides", both, format!("{TOTALS} {JOIN}")),
        ("both_sides_residual", both, format!("{TOTALS} {JOIN} AND p.v BETWEEN b.v AND b.v + 5")),
        ("both_sides_semi", both, exists("EXISTS")),
        ("hot_key_anti", hot, exists("NOT EXISTS")),
    ] {
        add(&format!("skew/{name}"), &|w| (w.skew, w.sql) = (skew, sql.clone()));
    }
    // No two rows of a key agree in `id`, so these pairs can't be folded.
    let unfoldable = format!("SELECT sum(b.id ^ p.id) {JOIN}");
    let numbered = [", i AS id"; 2];
    add("skew/both_sides_unfoldable", &|w| (w.skew, w.payload, w.sql) = (both, numbered, unfoldable.clone()));
    add("skew/zipf_strings", &|w| (w.skew, w.key) = (zipf, "'customer number ' || n AS k"));

    add("payload/none", &|w| w.sql = format!("SELECT count(*) {JOIN}"));
    for (name, payload, select) in [
        ("wide_build", [WIDE, ""], "b.*"),
        ("wide_probe", ["", WIDE], "p.*"),
        ("long_strings", [", repeat('x', 200) || i AS text", ""], "b.text"),
        (
            "nested",
            [", [i, i + 1, i + 2] AS list, {'a': i, 'b': 'n' || i} AS record", ""],
            "b.list, b.record",
        ),
    ] {
        add(&format!("payload/{name}"), &|w| {
            (w.payload, w.build_rows, w.probe_rows, w.sql) =
                (payload, 200_000, 1_000_000, format!("SELECT {select} {JOIN}"))
        });
    }

    for matching in [0.001, 0.05, 0.5] {
        add(&format!("matching/{matching}"), &|w| w.matching = matching);
    }
    for duplicates in [4, 100, 10_000] {
        for (group, payload, sql) in [("duplicates", numbered, &unfoldable), ("folded", ["", ""], &base.sql)]
        {
            add(&format!("{group}/{duplicates}"), &|w| {
                (w.duplicates, w.probe_rows) = (duplicates, 8_000_000 / duplicates.min(400));
                (w.payload, w.sql) = (payload, sql.clone());
            });
        }
    }

    for (name, build_rows, duplicates, probe_rows, on) in [
        ("range_in_key", 500_000, 500, 100_000, "p.k = b.k AND p.id BETWEEN b.id AND b.id + 1000"),
        ("range_alone", 2000, 1, 20_000, "p.id BETWEEN b.id * 10 AND b.id * 10 + 5"),
        ("either_key", 2000, 1, 20_000, "p.k = b.k OR p.id = b.id"),
    ] {
        add(&format!("searched/{name}"), &|w| {
            (w.build_rows, w.duplicates, w.probe_rows) = (build_rows, duplicates, probe_rows);
            (w.payload, w.sql) = (numbered, format!("{TOTALS} FROM probe p JOIN build b ON {on}"));
        });
    }
    for (name, probe_rows, joins) in [
        ("coarse_key_first", 20_000, "JOIN build b ON p.v = b.v JOIN build c ON c.id = p.id AND c.k = b.k"),
        ("filter_last", 4_000_000, "JOIN build b ON p.k = b.k JOIN build c ON c.id = b.id WHERE c.v = 7"),
    ] {
        add(&format!("ordered/{name}"), &|w| {
            (w.probe_rows, w.payload) = (probe_rows, numbered);
            w.sql = format!("SELECT sum(b.id ^ p.id) FROM probe p {joins}");
        });
    }

    // `build` is the smaller table, so each type is timed with either of its sides built.
    for (outer, inner) in [("probe", "build"), ("build", "probe")] {
        let test = |test: &str, residual: &str| {
            format!(
                "SELECT count(*), sum(v) FROM {outer} o WHERE {test} (SELECT 1 FROM {inner} i WHERE i.k = o.k{residual})"
            )
        };
        for (name, sql) in [
            (
                "left",
                format!(
                    "SELECT count(*), sum(o.v), sum(i.v) FROM {outer} o LEFT JOIN {inner} i ON o.k = i.k"
                ),
            ),
            ("semi", test("EXISTS", "")),
            ("anti", test("NOT EXISTS", "")),
            ("mark", test("v = 0 OR EXISTS", "")),
            ("semi_residual", test("EXISTS", " AND i.v < o.v")),
            (
                "not_in",
                format!("SELECT count(*) FROM {outer} WHERE k NOT IN (SELECT nullif(k, -1) FROM {inner})"),
            ),
        ] {
            add(&format!("types/{name}_{outer}"), &|w| {
                (w.matching, w.duplicates, w.sql) = (0.5, 2, sql.clone())
            });
        }
    }
    add("types/full", &|w| {
        (w.matching, w.sql) = (0.5, format!("{TOTALS} FROM probe p FULL JOIN build b ON p.k = b.k"))
    });
    add("types/inner_residual", &|w| (w.duplicates, w.sql) = (4, format!("{TOTALS} {JOIN} AND p.v < b.v")));

    add("size/ten_by_ten", &|w| (w.build_rows, w.probe_rows, w.storage) = (10, 10, Storage::Memory));
    for rows in [10, 10_000, 4_000_000, 40_000_000] {
        add(&format!("size/{rows}"), &|w| (w.build_rows, w.probe_rows) = (rows, rows.max(4_000_000) * 5 / 4));
    }
    for (name, storage) in [
        ("thousand_files", Storage::ThousandFiles),
        ("one_row_group", Storage::OneRowGroup),
        ("sorted", Storage::Sorted),
        ("memory", Storage::Memory),
    ] {
        add(&format!("storage/{name}"), &|w| w.storage = storage);
    }
    add("storage/sorted_dense", &|w| (w.storage, w.key) = (Storage::Sorted, "n AS k"));
    for partitions in [1, 16, 64] {
        add(&format!("partitions/{partitions}"), &|w| w.partitions = partitions);
    }

    for (name, sql) in [
        (
            "star",
            format!("{TOTALS} {JOIN} JOIN (SELECT DISTINCT v FROM build WHERE v % 50 = 0) d ON p.v = d.v"),
        ),
        ("chain", format!("{TOTALS} {JOIN} JOIN build c ON b.k = c.k JOIN build d ON c.k = d.k")),
        ("group_by_key", format!("SELECT p.k, count(*), sum(b.v) {JOIN} GROUP BY p.k")),
        ("top_ten", format!("SELECT p.k, p.v, b.v {JOIN} ORDER BY p.v + b.v DESC, p.k LIMIT 10")),
        ("bare_limit", format!("SELECT p.k, b.v {JOIN} LIMIT 10")),
    ] {
        add(&format!("plans/{name}"), &|w| w.sql = sql.clone());
    }
    add("plans/pruned_scan", &|w| {
        (w.storage, w.key, w.sql) =
            (Storage::Sorted, "n AS k", format!("{TOTALS} {JOIN} WHERE b.k + b.v < 5000"))
    });
    all
}
