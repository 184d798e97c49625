//! Three worker processes on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::{displayable, execute_stream};
use datafusion::prelude::*;
use datafusion_distributed::{DistributedExt, SessionStateBuilderExt, WorkerResolver};
use datafusion_skewjoin::prelude::*;
use datafusion_skewjoin::{JoinReport, SkewJoinClusterExt, Strategy, diagnose, join_reports};
use futures::{StreamExt, TryStreamExt};
use url::Url;

use crate::shell::{shell, skewjoin};
use crate::support::*;

#[derive(Clone)]
struct Urls(Vec<Url>);

impl WorkerResolver for Urls {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

struct Cluster {
    workers: Vec<Child>,
    urls: Urls,
    folder: tempfile::TempDir,
}

/// Spreads even these small files over all workers.
const SPREAD: &str = "SET distributed.file_scan_config_bytes_per_partition = 1";

impl Cluster {
    async fn start(worker_args: &[&str]) -> Self {
        let spawn = |_| {
            skewjoin()
                .args(["worker", "--listen", "127.0.0.1:0"])
                .args(worker_args)
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let mut workers: Vec<Child> = (0..3).map(spawn).collect();
        let url = |worker: &mut Child| {
            let line = BufReader::new(worker.stdout.take().unwrap()).lines().next().unwrap().unwrap();
            line.strip_prefix("listening on ").unwrap().parse().unwrap()
        };
        let (urls, folder) = (Urls(workers.iter_mut().map(url).collect()), tempfile::tempdir().unwrap());
        let ctx = session(TABLES).await;
        for table in ["facts", "dims", "tiny"] {
            let file = folder.path().join(format!("{table}.parquet"));
            execute(&ctx, &format!("COPY (SELECT * FROM {table} ORDER BY k) TO '{}' OPTIONS ('format.max_row_group_size' '100')", file.display())).await;
        }
        Self { workers, urls, folder }
    }

    /// `order` is what the tables declare; their files are sorted by `k` either way.
    async fn session_with(
        &self,
        set_up: impl FnOnce(SessionStateBuilder, Urls) -> SessionStateBuilder,
        order: &str,
        script: &str,
    ) -> SessionContext {
        let builder = SessionStateBuilder::new()
            .with_default_features()
            .with_config(SessionConfig::new().with_target_partitions(2));
        let ctx = SessionContext::new_with_state(set_up(builder, self.urls.clone()).build());
        for table in ["facts", "dims", "tiny"] {
            let file = self.folder.path().join(format!("{table}.parquet"));
            execute(
                &ctx,
                &format!(
                    "CREATE EXTERNAL TABLE {table} STORED AS PARQUET {order} LOCATION '{}'",
                    file.display()
                ),
            )
            .await;
        }
        execute(&ctx, &format!("{SPREAD}; {script}")).await;
        ctx
    }

    async fn session(&self, script: &str) -> SessionContext {
        self.session_with(SessionStateBuilder::with_skew_join_coordinator, "", script).await
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for worker in &mut self.workers {
            worker.kill().and_then(|()| worker.wait()).unwrap();
        }
    }
}

/// Checks the rows against one machine's, and returns the report of the join.
async fn check(ctx: &SessionContext, sql: &str) -> JoinReport {
    run_checked(ctx, sql).await;
    diagnose(ctx.sql_with_hints(sql).await.unwrap()).await.unwrap().remove(0)
}

fn every_join_type() -> Vec<String> {
    let outer = ["INNER", "LEFT", "RIGHT", "FULL"].map(|kind| {
        format!("SELECT count(*), sum(f.id), sum(d.k) FROM facts f {kind} JOIN dims d ON f.k = d.k + 5")
    });
    let tests = ["EXISTS", "NOT EXISTS", "a.k = 3 OR EXISTS"].into_iter().flat_map(|test| {
        [("facts", "dims"), ("dims", "facts")].map(|(a, b)| format!("SELECT count(*), sum(k) FROM {a} a WHERE {test} (SELECT 1 FROM {b} b WHERE b.k = a.k AND b.k < 900)"))
    });
    outer.into_iter().chain(tests).collect()
}

const JOIN: &str = "SELECT f.k, count(*), max(name) FROM facts f JOIN dims d ON f.k = d.k GROUP BY f.k";

#[tokio::test(flavor = "multi_thread")]
async fn what_is_planned_for_one_partition_sees_the_rows_of_all_tasks() {
    let cluster = Cluster::start(&[]).await;
    let ctx = cluster
        .session(&format!("{NO_BROADCAST}; SET datafusion.optimizer.enable_round_robin_repartition = false"))
        .await;
    for input in [
        "SELECT k FROM dims ORDER BY k DESC LIMIT 40 OFFSET 9",
        "SELECT k FROM dims LIMIT 40",
        "SELECT DISTINCT k % 7 AS k FROM dims",
        "SELECT k FROM dims QUALIFY row_number() OVER (PARTITION BY k % 7 ORDER BY k) = 1",
    ] {
        let sql =
            format!("SELECT count(*) FROM ({input}) a WHERE EXISTS (SELECT 1 FROM dims b WHERE b.k = a.k)");
        assert_eq!(check(&ctx, &sql).await.strategy, Some(Strategy::ShuffledHash), "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_join_type_gives_one_machines_rows_on_several_tasks() {
    let cluster = Cluster::start(&[]).await;
    for (order, script) in [
        ("", String::new()),
        ("", NO_BROADCAST.to_owned()),
        ("WITH ORDER (k)", format!("{NO_BROADCAST}; {SORT_MERGE}")),
    ] {
        let ctx = cluster.session_with(SessionStateBuilder::with_skew_join_coordinator, order, &script).await;
        for sql in every_join_type().iter().map(String::as_str).chain([JOIN]) {
            assert_eq!(check(&ctx, sql).await.tasks.len(), 3, "{sql}");
        }
        let ordered = "SELECT f.k FROM facts f JOIN dims d ON f.k = d.k ORDER BY f.k";
        assert!(run(&ctx, ordered).await.ordered().iter().map(|k| k.parse::<i64>().unwrap()).is_sorted());
        run_checked(&ctx, "SELECT a.k, count(*) FROM tiny a FULL JOIN tiny b ON a.k = 9 - b.k GROUP BY 1")
            .await;
        run_checked(&ctx, "SELECT count(*) FROM facts WHERE k NOT IN (SELECT nullif(k, -1) FROM tiny)").await;
        assert_eq!(
            check(&ctx, &JOIN.replace("SELECT", "SELECT /*+ MERGE(d) */")).await.strategy,
            Some(Strategy::SortMerge)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn hot_keys_are_spread_over_the_tasks() {
    let cluster = Cluster::start(&[]).await;
    let ctx = cluster.session(NO_BROADCAST).await;
    for hint in ["", "/*+ SKEW('f', 'k', (7)) */"] {
        let join = check(&ctx, &JOIN.replace("SELECT", &format!("SELECT {hint}"))).await;
        assert!(
            join.salting.as_ref().unwrap().salted_keys == 1 && join.balance().unwrap() < 1.25,
            "{join:?}"
        );
        assert!(join.tasks.iter().all(|task| task.input.bytes > 0));
    }
    execute(&ctx, "SET skewjoin.skew_split = false").await;
    assert!(check(&ctx, JOIN).await.balance().unwrap() > 2.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_in_the_last_of_many_files_is_found() {
    let cluster = Cluster::start(&[]).await;
    let folder = cluster.folder.path().join("late/").display().to_string();
    let rows = "SELECT CASE WHEN i < 3000000 THEN i % 100000 ELSE 7 END AS k, i * 7919 % 1000003 AS v, \
                100 + i / 10000 AS part FROM range(4200000) t(i)";
    execute(
        &session("").await,
        &format!("COPY ({rows}) TO '{folder}' STORED AS PARQUET PARTITIONED BY (part)"),
    )
    .await;
    let table = format!("CREATE EXTERNAL TABLE late STORED AS PARQUET LOCATION '{folder}'");
    let ctx = cluster.session(&format!("{NO_BROADCAST}; {table}")).await;
    let plan = plan(&ctx, "SELECT count(*) FROM late l JOIN dims d ON l.k = d.k").await;
    assert_contains(&displayable(plan.as_ref()).indent(false).to_string(), "SaltExec: keys=1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_side_that_proves_small_is_broadcast_and_one_that_costs_too_much_is_not() {
    let cluster = Cluster::start(&[]).await;
    let ctx = cluster.session(&format!("{SORT_MERGE}; SET skewjoin.broadcast_threshold = 100")).await;
    let filtered = "SELECT sum(id) FROM facts f JOIN dims d ON f.k = d.k WHERE name LIKE '%77'";
    assert_eq!(check(&ctx, filtered).await.strategy, Some(Strategy::Broadcast));
    execute(&ctx, "RESET skewjoin.broadcast_threshold").await;
    let alike = "SELECT count(*) FROM dims a JOIN dims b ON a.k = b.k";
    assert_eq!(check(&ctx, alike).await.strategy, Some(Strategy::ShuffledHash));
    assert_eq!(
        check(&ctx, &alike.replace("SELECT", "SELECT /*+ BROADCAST(b) */")).await.strategy,
        Some(Strategy::Broadcast)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn tasks_join_on_our_kernel_and_spill() {
    let cluster = Cluster::start(&["--memory-limit", "500k"]).await;
    let sql = "SELECT sum(a.v + b.v) FROM facts a JOIN facts b ON a.id = b.id";
    assert!(check(&cluster.session(NO_BROADCAST).await, sql).await.spilled_bytes > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_repartition_on_either_end_keeps_a_spill_file_open() {
    let worker = SessionStateBuilder::new().with_skew_join_worker().build();
    assert_eq!(worker.config_options().execution.max_spill_file_size_bytes.get(), 1);
    let cluster = Cluster::start(&[]).await;
    assert_contains(&run_checked(&cluster.session(NO_BROADCAST).await, JOIN).await.text(), "SpillScopeExec");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_engines_own_set_up_gives_right_rows_or_names_our_call() {
    let cluster = Cluster::start(&[]).await;
    let theirs = |builder: SessionStateBuilder, urls: Urls| {
        builder.with_distributed_worker_resolver(urls).with_distributed_planner()
    };
    for ours_first in [true, false] {
        let set_up = |builder: SessionStateBuilder, urls| {
            if ours_first {
                theirs(builder.with_skew_join(), urls)
            } else {
                theirs(builder, urls).with_skew_join()
            }
        };
        let ctx = cluster.session_with(set_up, "WITH ORDER (k)", "").await;
        for sql in every_join_type() {
            let hinted =
                run_checked(&ctx, &sql.replacen("SELECT", "SELECT /*+ BROADCAST(d) SKEW('a') */", 1)).await;
            assert_eq!(join_reports(&hinted.plan)[0].operator, "HashJoinExec");
        }
        execute(&ctx, SORT_MERGE).await;
        assert_contains(&error(&ctx, JOIN).await, "with_skew_join_coordinator");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_killed_mid_query_fails_it() {
    let mut cluster = Cluster::start(&[]).await;
    let ctx = cluster.session(NO_BROADCAST).await;
    // 324 million rows: far more than can be on their way when the first arrive.
    let plan = plan(&ctx, "SELECT a.id, b.id FROM facts a JOIN facts b ON a.k = b.k").await;
    let mut rows = execute_stream(plan, ctx.task_ctx()).unwrap();
    rows.next().await.unwrap().unwrap();
    cluster.workers[1].kill().unwrap();
    assert!(rows.try_for_each(async |_| Ok(())).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shell_and_compare_take_workers() {
    let cluster = Cluster::start(&[]).await;
    let urls = cluster.urls.0.iter().map(Url::as_str).collect::<Vec<_>>().join(",");
    let on_cluster = |args: &[&str]| {
        shell(
            cluster.folder.path(),
            &[args, &["--workers", &urls, "--data", ".", "-c", SPREAD, NO_BROADCAST, JOIN]].concat(),
        )
    };
    assert_eq!(on_cluster(&["compare", "--runs", "1", "--format", "json"]).json()[0]["same_rows"], true);
    assert_contains(&on_cluster(&["explain"]).success(), "input rows per task: least");
    assert_contains(&on_cluster(&[]).success(), "2000 row(s) fetched");
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_are_folded_before_they_are_shuffled() {
    let cluster = Cluster::start(&[]).await;
    let ctx = cluster.session(NO_BROADCAST).await;
    let sql = "SELECT count(*), sum(a.v), avg(b.v) FROM facts a JOIN facts b ON a.k = b.k AND b.id < 500";
    let join = check(&ctx, sql).await;
    let sent: usize = join.tasks.iter().map(|task| task.input.rows).sum();
    assert!(join.folded.is_some() && join.tasks.len() == 3 && sent < 4000, "{join:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broadcast_runs_on_our_kernel_in_every_task() {
    let cluster = Cluster::start(&[]).await;
    let join = check(&cluster.session("").await, JOIN).await;
    assert_eq!((join.operator.as_str(), join.tasks.len()), ("BroadcastHashJoinExec", 3));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_coordinator_puts_a_join_that_expands_last() {
    let cluster = Cluster::start(&[]).await;
    let ctx = cluster.session("").await;
    let sql = "SELECT a.id, b.id FROM facts a JOIN facts b ON a.v = b.v JOIN tiny t ON a.id = t.k JOIN dims d ON b.id = d.k";
    run_checked(&ctx, sql).await;
    let joins = diagnose(ctx.sql(sql).await.unwrap()).await.unwrap();
    assert!(joins.iter().all(|join| join.output_rows.unwrap() <= 2000), "{joins:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn unions_of_joins_and_scalar_subqueries_in_conditions_run() {
    let cluster = Cluster::start(&[]).await;
    for script in ["", NO_BROADCAST] {
        let ctx = cluster.session(script).await;
        let branch = |table: &str| format!("SELECT f.k FROM facts f JOIN {table} d ON f.k = d.k");
        run_checked(&ctx, &format!("{} UNION ALL {}", branch("dims"), branch("tiny"))).await;
        let grouped = |table: &str| format!("{} GROUP BY f.k", branch(table));
        run_checked(&ctx, &format!("{} UNION ALL {}", grouped("dims"), grouped("tiny"))).await;
        run_checked(&ctx, &format!("{} AND f.v + d.k > (SELECT max(k) FROM tiny)", branch("dims"))).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn plain_explain_shows_the_stages() {
    let cluster = Cluster::start(&[]).await;
    assert_contains(
        &run(&cluster.session("").await, &format!("EXPLAIN {JOIN}")).await.rows().concat(),
        "Stage 1",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_extension_off_workers_run_stock_joins() {
    let cluster = Cluster::start(&[]).await;
    let join = check(&cluster.session("SET skewjoin.enabled = false").await, JOIN).await;
    assert_eq!((join.operator.as_str(), join.tasks.len()), ("HashJoinExec", 3));
}
