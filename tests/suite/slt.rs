//! Our own sqllogictest files, under each way of running a join.

use std::path::Path;

use datafusion::common::Result;
use datafusion::prelude::*;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::join_pool::JoinPool;
use crate::support::*;

struct Database {
    ctx: SessionContext,
    /// Stands for `$SCRATCH` in the files.
    scratch: tempfile::TempDir,
}

#[async_trait::async_trait]
impl AsyncDB for Database {
    type Error = datafusion::common::DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        let ran =
            try_run(&self.ctx, &sql.replace("$SCRATCH", &self.scratch.path().to_string_lossy())).await?;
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
        ("", false),
        (SORT_MERGE, false),
        (&salting, false),
        (&format!("{salting}; {SORT_MERGE}"), false),
        ("", true),
    ];
    let files = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/slt")).unwrap();
    let files: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty());
    for file in files {
        for (script, spills) in modes {
            let mut runner = Runner::new(|| async {
                let ctx =
                    session_on(limited(JoinPool::new(if spills { 0 } else { usize::MAX }, false)), script)
                        .await;
                Ok(Database { ctx, scratch: tempfile::tempdir()? })
            });
            runner
                .run_file_async(&file)
                .await
                .unwrap_or_else(|error| panic!("under {script:?}, spilling: {spills}\n{error}"));
        }
    }
}
