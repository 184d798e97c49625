//! Runs DataFusion's own sqllogictest files, from the datafusion-sqllogictest crate, with the
//! extension installed. By default only the files with joins; with `SKEWJOIN_SLT=all`, every file;
//! with any other value, the files whose path contains it.
//!
//! It is a binary of its own because the files need a working directory of their own.

#[path = "common/join_pool.rs"]
mod join_pool;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::ast::Statement;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion_skewjoin::SkewJoinExt;
use datafusion_sqllogictest::{
    DataFusion, TestContext, df_value_validator, read_dir_recursive, setup_scratch_dir, value_normalizer,
};
use futures::FutureExt;
use indicatif::ProgressBar;
use sqllogictest::{Normalizer, Record, Runner, parse_file, strict_column_validator};

use join_pool::JoinPool;

struct Mode {
    name: &'static str,
    settings: &'static [(&'static str, &'static str)],
    spills: bool,
}

const OFF: (&str, &str) = ("skewjoin.broadcast_threshold", "-1");

const MODES: [Mode; 5] = [
    Mode { name: "default", settings: &[], spills: false },
    Mode {
        name: "sort-merge",
        settings: &[("datafusion.optimizer.prefer_hash_join", "false")],
        spills: false,
    },
    Mode { name: "broadcast off", settings: &[OFF], spills: false },
    Mode { name: "salting and spilling", settings: &[OFF, ("skewjoin.skew_min_bytes", "0")], spills: true },
    Mode { name: "spilling", settings: &[], spills: true },
];

#[derive(Default, Debug)]
struct Counts {
    run: usize,
    failed: usize,
    skipped_plans_and_settings: usize,
    skipped_failing_on_stock: usize,
}

fn crate_directory() -> PathBuf {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let output = cargo
        .args(["metadata", "--format-version", "1", "--filter-platform", "host-tuple"])
        .output()
        .unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let package = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == "datafusion-sqllogictest");
    Path::new(package.unwrap()["manifest_path"].as_str().unwrap()).parent().unwrap().to_owned()
}

/// A directory that looks like the crate's, where the files can write.
fn enter_scratch_copy(original: &Path) -> tempfile::TempDir {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("datafusion/sqllogictest");
    for file in
        ["data", "test_files"].iter().flat_map(|folder| read_dir_recursive(original.join(folder)).unwrap())
    {
        let copy = root.join(file.strip_prefix(original).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
    std::env::set_current_dir(root).unwrap();
    scratch
}

fn is_plan_or_settings(sql: &str) -> bool {
    let sql = sql.trim_start().to_lowercase();
    sql.starts_with("explain")
        || sql.starts_with("show all")
        || sql.starts_with("show datafusion")
        || sql.contains("df_settings")
}

fn gives_an_order(sql: &str) -> bool {
    let statements = Parser::parse_sql(&GenericDialect, sql).unwrap_or_default();
    !matches!(&statements[..], [Statement::Query(query)] if query.order_by.is_none())
}

fn same_in_any_order(normalizer: Normalizer, actual: &[Vec<String>], expected: &[String]) -> bool {
    let (mut rows, mut lines) = (actual.to_vec(), expected.to_vec());
    rows.sort_by_key(|row| row.join(" ").trim_end().to_owned());
    lines.sort_by_key(normalizer);
    df_value_validator(normalizer, actual, expected) || df_value_validator(normalizer, &rows, &lines)
}

fn install(ctx: &SessionContext, mode: &Mode) {
    let ctx = ctx.clone().with_skew_join();
    if mode.spills {
        let runtime = RuntimeEnvBuilder::from_runtime_env(&ctx.runtime_env())
            .with_memory_pool(Arc::new(JoinPool::new(0, false)));
        let state = SessionStateBuilder::new_from_existing(ctx.state())
            .with_runtime_env(runtime.build_arc().unwrap())
            .build();
        *ctx.state_ref().write() = state;
    }
}

/// Returns the numbers of the records that failed. `mode` is `None` for stock DataFusion.
async fn run_file(
    path: &Path,
    mode: Option<&Mode>,
    stock_failures: &HashSet<usize>,
    counts: &mut Counts,
) -> HashSet<usize> {
    let relative = path.strip_prefix("test_files").unwrap();
    let mut failures = HashSet::new();
    // Setting up panics where a file needs data that the crate lacks.
    let context =
        std::panic::AssertUnwindSafe(TestContext::try_new_for_test_file(relative)).catch_unwind().await;
    let context = context.ok().flatten().unwrap_or_else(|| TestContext::new(SessionContext::new()));
    let ctx = context.session_ctx();
    mode.inspect(|mode| install(ctx, mode));
    setup_scratch_dir(relative).unwrap();
    let mut runner = Runner::new(|| async {
        Ok(DataFusion::new(ctx.clone(), relative.to_owned(), ProgressBar::hidden()))
    });
    runner.add_label("Datafusion");
    runner.with_column_validator(strict_column_validator);
    runner.with_normalizer(value_normalizer);
    for (number, record) in parse_file(path).unwrap().into_iter().enumerate() {
        let sql = match &record {
            Record::Halt { .. } => break,
            Record::Query { sql, .. } | Record::Statement { sql, .. } => sql,
            _ => {
                runner.run_async(record).await.unwrap();
                continue;
            }
        };
        if is_plan_or_settings(sql) {
            counts.skipped_plans_and_settings += 1;
            continue;
        }
        // Again for each record, since the files set options too.
        for (key, value) in mode.map_or(&[][..], |mode| mode.settings) {
            ctx.state_ref().write().config_mut().options_mut().set(key, value).unwrap();
        }
        runner.with_validator(if gives_an_order(sql) { df_value_validator } else { same_in_any_order });
        let outcome = runner.run_async(record).await;
        if stock_failures.contains(&number) {
            counts.skipped_failing_on_stock += 1;
            continue;
        }
        counts.run += 1;
        if let Err(error) = outcome {
            failures.insert(number);
            counts.failed += 1;
            mode.inspect(|mode| println!("FAILED ({}): {}", mode.name, error.display(false)));
        }
    }
    failures
}

#[tokio::test(flavor = "multi_thread")]
async fn datafusions_own_suite_passes() {
    let _scratch = enter_scratch_copy(&crate_directory());
    let filter = std::env::var("SKEWJOIN_SLT").ok();
    let is_wanted = |path: &PathBuf| match filter.as_deref() {
        Some("all") => true,
        Some(part) => path.to_string_lossy().contains(part),
        None => std::fs::read_to_string(path)
            .unwrap()
            .to_lowercase()
            .split_whitespace()
            .any(|word| word == "join"),
    };
    let mut files = read_dir_recursive("test_files").unwrap();
    files.retain(|path| path.extension().is_some_and(|extension| extension == "slt") && is_wanted(path));
    files.sort();
    let mut counts: [Counts; MODES.len()] = Default::default();
    for file in &files {
        let stock_failures = run_file(file, None, &HashSet::new(), &mut Counts::default()).await;
        for (mode, counts) in MODES.iter().zip(&mut counts) {
            run_file(file, Some(mode), &stock_failures, counts).await;
        }
    }
    for (mode, counts) in MODES.iter().zip(&counts) {
        println!("{} files, {}: {counts:?}", files.len(), mode.name);
    }
    assert!(counts.iter().all(|counts| counts.run > 0 && counts.failed == 0));
}
