//! One side of a running join: what has been read, and the streams that hold the rest.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use futures::future::{Either, ready, select};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::watch;

use super::decide::Seen;
use crate::kernel::joined;
use crate::size::Size;
use crate::spill::{Batches, Store, size_alone};

pub(super) struct Input {
    store: Arc<Store>,
    /// Those that haven't ended.
    streams: Vec<Batches>,
}

impl Input {
    /// Batches that would take much of the join's `ceiling` are cut into smaller ones.
    pub fn new(store: Store, streams: Vec<Batches>, ceiling: usize) -> Self {
        const NEVER_CUT_BYTES: usize = 16 << 10;
        let most = (ceiling / 8).max(NEVER_CUT_BYTES);
        let cut = |batches: Batches| {
            batches
                .map_ok(move |batch| stream::iter(cut(batch, most).into_iter().map(Ok)))
                .try_flatten()
                .boxed()
        };
        Self { store: Arc::new(store), streams: streams.into_iter().map(cut).collect() }
    }

    pub fn seen(&self) -> Seen {
        Seen { size: self.store.size(), ended: self.streams.is_empty(), spilled: self.store.is_spilled() }
    }

    /// Some of the batches that were read and are still in memory.
    pub fn peek(&self, batches: usize) -> Vec<RecordBatch> {
        self.store.peek(batches)
    }

    /// Replaces each batch that was read, of an input that hasn't spilled, by one no larger.
    pub fn rewrite(&mut self, mut change: impl FnMut(RecordBatch) -> Result<RecordBatch>) -> Result<()> {
        let batches = self.peek(usize::MAX);
        drop(self.store.drain(1));
        batches.into_iter().try_for_each(|batch| self.store.push(change(batch)?).map(drop))
    }

    pub async fn spill(&mut self) -> Result<()> {
        self.store.spill().await
    }

    /// Reads until the input ends or `enough` holds. Returns false if memory ran out first.
    pub async fn read(&mut self, enough: impl Fn(Size) -> bool + Send + Sync + 'static) -> Result<bool> {
        let refused = Arc::new(AtomicBool::new(false));
        let (store, flag) = (Arc::clone(&self.store), Arc::clone(&refused));
        let keep = move |batch| {
            ready(store.push(batch).map(|granted| {
                flag.fetch_or(!granted, Relaxed);
                granted && !enough(store.size())
            }))
        };
        self.streams = drain(std::mem::take(&mut self.streams), keep).await?;
        Ok(!refused.load(Relaxed))
    }

    /// What was read.
    pub fn into_store(self) -> Store {
        Arc::into_inner(self.store).expect("readers end before `read` returns")
    }

    /// All of the input, read and unread, on up to `count` streams or on as many as haven't ended.
    pub fn into_streams(self, count: usize) -> Vec<Batches> {
        let rest = self.streams;
        if rest.is_empty() {
            return self.store.drain(count.min(self.store.batches()).max(1));
        }
        // An unread stream may be waiting for its siblings, so replays go in front of all alike.
        let replays = self.store.drain(rest.len());
        replays.into_iter().zip(rest).map(|(replay, rest)| replay.chain(rest).boxed()).collect()
    }
}

/// Halves a batch until each piece has one row, or at most so many bytes.
fn cut(batch: RecordBatch, most: usize) -> Vec<RecordBatch> {
    let rows = batch.num_rows();
    if rows <= 1 || batch.get_array_memory_size() <= most || size_alone(&batch).bytes <= most {
        return vec![batch];
    }
    [cut(batch.slice(0, rows / 2), most), cut(batch.slice(rows / 2, rows - rows / 2), most)].concat()
}

/// Feeds every stream to `consume`, all at once, until it returns false for any batch. Returns the
/// streams that haven't ended.
///
/// Each stream is polled at least once and none is waited for after the stop: partitions of one
/// operator can depend on each other.
pub(super) async fn drain<F: Future<Output = Result<bool>> + Send>(
    streams: Vec<Batches>,
    consume: impl Fn(RecordBatch) -> F + Send + Sync + 'static,
) -> Result<Vec<Batches>> {
    let shared = Arc::new((consume, watch::Sender::new(false)));
    let alone = streams.len() == 1;
    let readers = streams.into_iter().map(|mut stream| {
        let shared = Arc::clone(&shared);
        let reader = async move {
            let (consume, stop) = &*shared;
            let mut stopping = stop.subscribe();
            let mut stopped = std::pin::pin!(stopping.wait_for(|stop| *stop).map(drop));
            while let Either::Left((next, _)) = select(stream.next(), &mut stopped).await {
                let Some(batch) = next else { return Ok(None) };
                if !consume(batch?).await? {
                    stop.send_replace(true);
                }
                if *stop.borrow() {
                    break;
                }
                tokio::task::coop::consume_budget().await;
            }
            Ok::<_, DataFusionError>(Some(stream))
        };
        match alone {
            true => reader.left_future(),
            false => joined(SpawnedTask::spawn(reader)).map(Result::flatten).right_future(),
        }
    });
    // Awaited in order of completion, so that an error doesn't wait behind a slow sibling.
    let readers: futures::stream::FuturesUnordered<_> = readers.collect();
    let unended: Vec<Option<Batches>> = readers.try_collect().await?;
    Ok(unended.into_iter().flatten().collect())
}

/// Turns a panic into an error, which every partition of the join can then report.
pub(super) fn catching<T>(stream: impl Stream<Item = Result<T>>) -> impl Stream<Item = Result<T>> {
    AssertUnwindSafe(stream).catch_unwind().map(|item| item.unwrap_or_else(|panic| Err(panic_error(panic))))
}

pub(crate) fn panic_error(panic: Box<dyn Any + Send>) -> DataFusionError {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    exec_datafusion_err!("panic while running a join: {text}")
}
