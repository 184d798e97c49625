//! One side of a running join: what has been read, and the streams that hold the rest.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use futures::future::{Either, select};
use futures::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::decide::Seen;
use super::store::{Batches, Store};
use crate::size::Size;

pub(super) struct Input {
    store: Arc<Mutex<Store>>,
    /// Those that haven't ended.
    streams: Vec<Batches>,
}

impl Input {
    pub fn new(store: Store, streams: Vec<Batches>) -> Self {
        Self { store: Arc::new(Mutex::new(store)), streams }
    }

    pub fn seen(&self) -> Seen {
        let store = self.store.lock();
        Seen { size: store.size(), ended: self.streams.is_empty(), spilled: store.is_spilled() }
    }

    /// Some of the batches that were read and are still in memory.
    pub fn peek(&self, batches: usize) -> Vec<RecordBatch> {
        self.store.lock().resident().take(batches).cloned().collect()
    }

    pub fn spill(&mut self) -> Result<()> {
        self.store.lock().spill()
    }

    pub fn map_streams(&mut self, wrap: impl FnMut(Batches) -> Batches) {
        self.streams = std::mem::take(&mut self.streams).into_iter().map(wrap).collect();
    }

    /// Reads until the input ends or `enough` holds. Returns false if memory ran out first.
    pub async fn read(&mut self, enough: impl Fn(Size) -> bool + Send + Sync + 'static) -> Result<bool> {
        let refused = Arc::new(AtomicBool::new(false));
        let (store, flag) = (Arc::clone(&self.store), Arc::clone(&refused));
        let keep = move |batch| {
            let mut store = store.lock();
            let granted = store.push(batch)?;
            flag.fetch_or(!granted, Relaxed);
            Ok(granted && !enough(store.size()))
        };
        self.streams = drain(std::mem::take(&mut self.streams), keep).await?;
        Ok(!refused.load(Relaxed))
    }

    pub fn into_parts(self) -> (Store, Vec<Batches>) {
        let store = Arc::into_inner(self.store).expect("readers end before `read` returns");
        (store.into_inner(), self.streams)
    }

    /// All of the input, read and unread, on at least `count` streams.
    pub fn into_streams(self, count: usize) -> Result<Vec<Batches>> {
        let (store, rest) = self.into_parts();
        // An unread stream may be waiting for its siblings, so replays go in front of all alike.
        let replays = store.into_streams(if rest.is_empty() { count } else { rest.len() })?;
        let mut rest = rest.into_iter();
        Ok(replays
            .into_iter()
            .map(|replay| match rest.next() {
                Some(rest) => replay.chain(rest).boxed(),
                None => replay,
            })
            .collect())
    }
}

/// Feeds every stream to `consume`, all at once, until it returns false for any batch. Returns the
/// streams that haven't ended.
///
/// Each stream is polled at least once and none is waited for after the stop: partitions of one
/// operator can depend on each other.
pub(super) async fn drain(
    streams: Vec<Batches>,
    consume: impl Fn(RecordBatch) -> Result<bool> + Send + Sync + 'static,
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
                if !consume(batch?)? {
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
            false => SpawnedTask::spawn(reader)
                .join_unwind()
                .map(|joined| joined.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?)
                .right_future(),
        }
    });
    // Awaited in order of completion, so that an error doesn't wait behind a slow sibling.
    let readers: futures::stream::FuturesUnordered<_> = readers.collect();
    let unended: Vec<Option<Batches>> = futures::TryStreamExt::try_collect(readers).await?;
    Ok(unended.into_iter().flatten().collect())
}

/// Turns a panic into an error, which every partition of the join can then report.
pub(super) fn catching<T>(stream: impl Stream<Item = Result<T>>) -> impl Stream<Item = Result<T>> {
    AssertUnwindSafe(stream).catch_unwind().map(|item| item.unwrap_or_else(|panic| Err(panic_error(panic))))
}

pub(super) fn panic_error(panic: Box<dyn Any + Send>) -> DataFusionError {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    exec_datafusion_err!("panic while running a join: {text}")
}
