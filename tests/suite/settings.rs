//! Our settings, and Spark's names for them.

use datafusion::prelude::*;
use datafusion_skewjoin::Strategy;

use crate::support::*;

const JOIN: &str = "SELECT count(*) FROM facts JOIN dims ON facts.k = dims.k";

async fn show(ctx: &SessionContext, key: &str) -> String {
    run(ctx, &format!("SHOW {key}")).await.rows().concat().split_once(' ').unwrap().1.to_owned()
}

#[tokio::test]
async fn set_and_show_work_through_plain_sql() {
    let ctx = session("").await;
    ctx.sql("SET skewjoin.broadcast_threshold = '64MB'").await.unwrap();
    let shown = run_frame(ctx.sql("SHOW skewjoin.broadcast_threshold").await.unwrap()).await.unwrap();
    assert_eq!(shown.rows(), ["skewjoin.broadcast_threshold 64MB"]);
    execute(&ctx, "RESET skewjoin.broadcast_threshold").await;
    assert_eq!(show(&ctx, "skewjoin.broadcast_threshold").await, "10MB");
}

#[tokio::test]
async fn sizes_are_binary_in_any_case_quoted_or_not() {
    let ctx = session("").await;
    let forms =
        ["10MB", "10m", "10MiB", "10mb", "10485760", "10485760b", "10240K"].map(|form| (form, "10MB"));
    for (form, shown) in
        forms.into_iter().chain([("-1", "-1"), ("0", "-1"), ("1500", "1500B"), ("8g", "8GB")])
    {
        for value in [form.to_owned(), format!("'{form}'")] {
            execute(
                &ctx,
                &format!(
                    "SET skewjoin.broadcast_threshold = 1k; SET spark.sql.autoBroadcastJoinThreshold={value}"
                ),
            )
            .await;
            assert_eq!(show(&ctx, "skewjoin.broadcast_threshold").await, shown, "{value}");
        }
    }
}

#[tokio::test]
async fn sparks_names_are_other_names_for_the_same_values() {
    let ctx = session("").await;
    for (spark, value, ours, shown) in [
        ("adaptive.autoBroadcastJoinThreshold", "1g", "skewjoin.adaptive_broadcast_threshold", "1GB"),
        ("adaptive.enabled", "false", "skewjoin.adaptive", "false"),
        ("adaptive.skewJoin.enabled", "FALSE", "skewjoin.skew_split", "false"),
        ("adaptive.skewJoin.skewedPartitionFactor", "2.5", "skewjoin.skew_factor", "2.5"),
        ("adaptive.skewJoin.skewedPartitionThresholdInBytes", "256MB", "skewjoin.skew_min_bytes", "256MB"),
        ("shuffle.partitions", "200", "datafusion.execution.target_partitions", "200"),
        ("session.timeZone", "America/New_York", "datafusion.execution.time_zone", "America/New_York"),
        ("broadcastTimeout", "300", "skewjoin.broadcast_timeout", "5m"),
        ("broadcastTimeout", "-1", "skewjoin.broadcast_timeout", "off"),
        ("broadcastTimeout", "5min", "skewjoin.broadcast_timeout", "5m"),
        ("maxBroadcastTableSize", "8GB", "skewjoin.max_broadcast_size", "8GB"),
    ] {
        execute(&ctx, &format!("SET spark.sql.{spark} = {value}")).await;
        assert_eq!([show(&ctx, ours).await, show(&ctx, &format!("spark.sql.{spark}")).await], [shown; 2]);
    }
    execute(&ctx, "SET spark.sql.join.preferSortMergeJoin = true").await;
    assert_eq!(show(&ctx, "datafusion.optimizer.prefer_hash_join").await, "false");
    assert_eq!(show(&ctx, "spark.sql.join.preferSortMergeJoin").await, "true");
}

#[tokio::test]
async fn sparks_settings_steer_the_join() {
    let off = "SET spark.sql.autoBroadcastJoinThreshold = -1";
    let skew = |setting: &str| format!("{off}; SET spark.sql.adaptive.skewJoin.{setting}");
    let shuffled = |keys| ("AdaptiveJoinExec", Strategy::ShuffledHash, Some(keys));
    for (script, expected) in [
        (
            "SET spark.sql.autoBroadcastJoinThreshold = 16000".to_owned(),
            ("BroadcastHashJoinExec", Strategy::Broadcast, None),
        ),
        (
            "SET spark.sql.autoBroadcastJoinThreshold = 15999".to_owned(),
            ("AdaptiveJoinExec", Strategy::Broadcast, None),
        ),
        ("SET spark.sql.autoBroadcastJoinThreshold = 0".to_owned(), shuffled(1)),
        (
            format!("{off}; SET spark.sql.adaptive.autoBroadcastJoinThreshold = 1m"),
            ("AdaptiveJoinExec", Strategy::Broadcast, None),
        ),
        (
            format!("{off}; SET spark.sql.join.preferSortMergeJoin = true"),
            ("AdaptiveJoinExec", Strategy::SortMerge, Some(1)),
        ),
        (
            format!("{off}; SET spark.sql.adaptive.enabled = false; {SORT_MERGE}"),
            ("AdaptiveJoinExec", Strategy::SortMerge, Some(0)),
        ),
        (skew("enabled = false"), shuffled(0)),
        (skew("skewedPartitionFactor = 5"), shuffled(1)),
        (skew("skewedPartitionFactor = 500"), shuffled(0)),
        (skew("skewedPartitionThresholdInBytes = 256MB"), shuffled(0)),
        (skew("skewedPartitionThresholdInBytes = 64KB"), shuffled(1)),
    ] {
        let join = run_checked(&session(&format!("{TABLES}; {script}")).await, JOIN).await.join();
        assert_eq!(
            (join.operator.as_str(), join.strategy.unwrap(), join.salting.map(|salting| salting.salted_keys)),
            expected,
            "{script}"
        );
    }
}

#[tokio::test]
async fn a_bad_value_or_key_shows_the_accepted_forms() {
    let ctx = session("").await;
    for (setting, forms) in [
        ("skewjoin.broadcast_threshold = lots", "'10MB', '10m', '10MiB' or 10485760, or -1"),
        ("skewjoin.broadcast_threshold = -5", "or -1 for never"),
        ("skewjoin.broadcast_threshold = 99999999999999999999p", "a size such as"),
        ("skewjoin.skew_split = maybe", "true or false"),
        ("skewjoin.skew_factor = 0", "a positive number"),
        ("spark.sql.broadcastTimeout = soon", "'5min'"),
        ("spark.sql.join.preferSortMergeJoin = 3", "true or false"),
        ("skewjoin.treshold = 1", "expected one of skewjoin.enabled, "),
    ] {
        assert_contains(&error(&ctx, &format!("SET {setting}")).await, forms);
    }
}

#[tokio::test]
async fn with_adaptive_off_only_a_skew_hint_salts() {
    let ctx = session(&format!("{TABLES}; SET spark.sql.adaptive.enabled = false")).await;
    for (hint, salted) in [("MERGE(dims)", 0), ("SKEW('facts')", 1)] {
        let join = run_checked(&ctx, &JOIN.replace("SELECT", &format!("SELECT /*+ {hint} */"))).await.join();
        assert_eq!(join.salting.unwrap().salted_keys, salted);
    }
}

#[tokio::test]
async fn sparks_bare_semi_and_anti_joins_and_temporary_views_work() {
    let ctx = session(&format!("{TABLES}; CREATE OR REPLACE TEMP VIEW few AS SELECT k FROM tiny")).await;
    for (from, rows) in
        [("dims SEMI JOIN few USING (k)", "10"), ("(dims d ANTI JOIN few f ON d.k = f.k)", "1990")]
    {
        assert_eq!(run(&ctx, &format!("SELECT count(*) FROM {from}")).await.rows(), [rows]);
    }
}
