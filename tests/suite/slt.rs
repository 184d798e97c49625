//! Our own sqllogictest files, under each way of running a join.

use std::path::Path;
use std::sync::{Arc, Mutex};

use datafusion::common::Result;
use datafusion::prelude::*;
use datafusion_skewjoin::{JoinReport, Strategy, join_reports};
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::join_pool::JoinPool;
use crate::support::*;

struct Database {
    ctx: SessionContext,
    /// Stands for `$SCRATCH` in the files.
    scratch: tempfile::TempDir,
    /// The reports of the joins that have run.
    joins: Arc<Mutex<Vec<JoinReport>>>,
}

#[async_trait::async_trait]
impl AsyncDB for Database {
    type Error = datafusion::common::DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        let ran =
            try_run(&self.ctx, &sql.replace("$SCRATCH", &self.scratch.path().to_string_lossy())).await?;
        self.joins.lock().unwrap().extend(join_reports(&ran.plan));
        Ok(DBOutput::Rows {
            types: Vec::new(),
            rows: ran.ordered().into_iter().map(|row| vec![row]).collect(),
        })
    }

    async fn shutdown(&mut self) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn our_own_files_pass_under_every_strategy() {
    let salting =
        format!("{NO_BROADCAST}; SET skewjoin.skew_min_bytes = 0; SET datafusion.execution.batch_size = 3");
    let modes = [
        ("", Strategy::Broadcast),
        (SORT_MERGE, Strategy::Broadcast),
        (&salting, Strategy::ShuffledHash),
        (&format!("{salting}; {SORT_MERGE}"), Strategy::SortMerge),
        ("", Strategy::Partitioned),
    ];
    let files = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/slt")).unwrap();
    let files: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    for (script, strategy) in modes {
        let joins = Arc::new(Mutex::new(Vec::new()));
        let memory = if strategy == Strategy::Partitioned { 0 } else { usize::MAX };
        for file in &files {
            let mut runner = Runner::new(|| async {
                let ctx = session_on(limited(JoinPool::new(memory, false)), script).await;
                Ok(Database { ctx, scratch: tempfile::tempdir()?, joins: Arc::clone(&joins) })
            });
            let outcome = runner.run_file_async(file).await;
            outcome.unwrap_or_else(|error| panic!("under {script:?}, as {strategy}\n{error}"));
        }
        // Some joins have a hint, no equality or an empty side.
        let joins = joins.lock().unwrap();
        let as_meant = joins.iter().filter(|join| join.strategy == Some(strategy)).count();
        assert!(as_meant * 2 > joins.len(), "{as_meant} of {} joins ran as {strategy}", joins.len());
        let salted = joins.iter().flat_map(|join| &join.salting).any(|salting| salting.salted_keys > 0);
        assert!(salted || !script.starts_with(&salting), "nothing was salted under {script:?}");
    }
}
