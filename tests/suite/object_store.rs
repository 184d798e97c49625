//! Joins over object stores.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::prelude::*;
use datafusion_skewjoin::Strategy;
use futures::stream::BoxStream;
use object_store::aws::AmazonS3Builder;
use object_store::memory::InMemory;
use object_store::path::Path as Key;
use object_store::*;

use crate::shell::{FLIGHTS, Outcome, shell, skewjoin};
use crate::support::*;

const TABLES: [&str; 2] = ["flights", "planes"];
const JOIN: &str = "SELECT manufacturer, count(*), sum(distance) FROM flights f JOIN planes p ON f.tailnum = p.tailnum GROUP BY 1 ORDER BY 1";

/// Records the ranges that are read, and fails from some read on.
#[derive(Debug)]
struct Watched {
    inner: Arc<dyn ObjectStore>,
    reads: Mutex<Vec<(Key, Range<u64>)>>,
    fail_after: Mutex<usize>,
}

impl std::fmt::Display for Watched {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Watched {
    async fn get_opts(&self, key: &Key, options: GetOptions) -> Result<GetResult> {
        let head = options.head;
        let found = self.inner.get_opts(key, options).await?;
        let mut reads = self.reads.lock().unwrap();
        reads.extend((!head).then(|| (key.clone(), found.range.clone())));
        match reads.len() > *self.fail_after.lock().unwrap() {
            true => Err(Error::Generic { store: "watched", source: "the store went away".into() }),
            false => Ok(found),
        }
    }

    async fn put_opts(&self, key: &Key, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.inner.put_opts(key, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        key: &Key,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(key, options).await
    }

    fn delete_stream(&self, keys: BoxStream<'static, Result<Key>>) -> BoxStream<'static, Result<Key>> {
        self.inner.delete_stream(keys)
    }

    fn list(&self, prefix: Option<&Key>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Key>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Key, to: &Key, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

/// Uploads the tables, registers them, and has their footers read and cached.
async fn open(inner: Arc<dyn ObjectStore>, script: &str) -> (SessionContext, Arc<Watched>) {
    let store = Arc::new(Watched { inner, reads: Mutex::default(), fail_after: Mutex::new(usize::MAX) });
    let ctx = session(&format!("SET datafusion.execution.batch_size = 8192; {script}")).await;
    ctx.register_object_store(&"s3://skewjoin".parse().unwrap(), store.clone());
    for table in TABLES {
        let bytes = std::fs::read(format!("{FLIGHTS}/{table}.parquet")).unwrap();
        store.put(&format!("data/{table}.parquet").into(), bytes.into()).await.unwrap();
        ctx.register_parquet(
            table,
            format!("s3://skewjoin/data/{table}.parquet"),
            ParquetReadOptions::default(),
        )
        .await
        .unwrap();
    }
    plan(&ctx, JOIN).await;
    store.reads.lock().unwrap().clear();
    (ctx, store)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_that_fails_mid_scan_fails_the_query() {
    for script in ["", NO_BROADCAST] {
        let (ctx, store) = open(Arc::new(InMemory::new()), script).await;
        run(&ctx, JOIN).await;
        let reads = std::mem::take(&mut *store.reads.lock().unwrap()).len();
        assert!(reads > 2);
        for good in [0, 1, reads - 1] {
            *store.fail_after.lock().unwrap() = good;
            assert_contains(&error(&ctx, JOIN).await, "the store went away");
            assert_all_released(&ctx.runtime_env()).await;
            store.reads.lock().unwrap().clear();
        }
    }
}

/// `.ci/run` starts such a server.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server on loopback at SKEWJOIN_S3_ENDPOINT, with a bucket `skewjoin`"]
async fn s3_gives_the_same_rows_and_a_broadcast_reads_no_byte_twice() {
    let endpoint = std::env::var("SKEWJOIN_S3_ENDPOINT").unwrap();
    let settings = [
        ("AWS_ENDPOINT", endpoint.as_str()),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "dummy"),
        ("AWS_SECRET_ACCESS_KEY", "dummy-secret"),
        ("AWS_DEFAULT_REGION", "us-east-1"),
    ];
    let s3 = settings.iter().fold(AmazonS3Builder::new(), |s3, (key, value)| {
        s3.with_config(key.to_lowercase().parse().unwrap(), *value)
    });
    let s3 = Arc::new(s3.with_bucket_name("skewjoin").build().unwrap());
    // The second time, the switch happens at run time and replays what it has read.
    for script in ["", &format!("{SORT_MERGE}; SET skewjoin.broadcast_threshold = 1")] {
        let (ctx, store) = open(s3.clone(), script).await;
        assert_eq!(run(&ctx, JOIN).await.join().strategy, Some(Strategy::Broadcast));
        let mut reads = store.reads.lock().unwrap().clone();
        reads.sort_by_key(|(key, range)| (key.clone(), range.start));
        assert!(
            reads.len() > 2
                && reads.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].1.end <= pair[1].1.start),
            "{reads:?}"
        );
    }
    let query = ["-q", "--format", "csv", "-c", JOIN, "--data"];
    let remote = Outcome::of(skewjoin().envs(settings).args(query).arg("s3://skewjoin/data"), "").success();
    assert_eq!(remote, shell(Path::new(FLIGHTS), &[&query[..], &["."]].concat()).success());
}
