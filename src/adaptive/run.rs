//! The output partitions of a running join.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::common::instant::Instant;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{TryEmitter, async_try_stream};
use datafusion::physical_plan::metrics::Time;
use futures::{StreamExt, TryStreamExt};

use super::director::{Director, Stage};
use super::input::{catching, panic_error};
use super::share::{self, Board, Work};
use super::store::Batches;
use crate::kernel::Expansion;

/// A batch to probe a table with.
pub(super) type Item = (Arc<Stage>, RecordBatch);

/// Work in steps of at most one output batch.
#[derive(Clone)]
pub(super) enum Job {
    Expand(Arc<Stage>, Arc<Expansion>),
    /// The build rows that are emitted on their own.
    Scan(Arc<Stage>),
}

pub(super) type Failure = Arc<DataFusionError>;
pub(super) type Round = share::Round<Item, Job, Failure>;
pub(super) type Rounds = TryEmitter<Round, DataFusionError>;

/// The longest that a worker goes without yielding, so that a dropped query stops promptly.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// One execution of a join. Everything that it holds goes when its last worker does.
pub(super) struct Run {
    director: Arc<Director>,
    board: Board<Item, Job, Failure>,
}

impl Run {
    pub fn new(director: Director) -> Arc<Self> {
        let director = Arc::new(director);
        let directing = Arc::clone(&director);
        let rounds = async_try_stream(|mut rounds| async move { directing.direct(&mut rounds).await });
        let board = Board::new(catching(rounds).map_err(Arc::new).boxed(), director.policy.partitions);
        Arc::new(Self { director, board })
    }

    /// The rows of one output partition.
    pub fn worker(self: Arc<Self>, worker: usize, compute: Time) -> Batches {
        let rows = async_try_stream(move |mut emitter| async move {
            self.work(worker, &compute, &mut emitter).await?;
            if let Some(shuffle) = self.director.shuffle.get() {
                let mut rows = shuffle.execute(worker, Arc::clone(&self.director.context))?;
                while let Some(batch) = rows.next().await {
                    emitter.emit(batch?).await;
                }
            }
            Ok(())
        });
        rows.boxed()
    }

    async fn work(
        &self,
        worker: usize,
        compute: &Time,
        emitter: &mut TryEmitter<RecordBatch, DataFusionError>,
    ) -> Result<()> {
        let mut output = Vec::new();
        let mut busy = Duration::ZERO;
        while let Some((work, claim)) =
            poll_fn(|cx| self.board.poll_claim(worker, cx)).await.map_err(DataFusionError::Shared)?
        {
            let start = Instant::now();
            let done = catch_unwind(AssertUnwindSafe(|| self.perform(worker, work, &mut output)));
            let mut woke_others = false;
            match done.unwrap_or_else(|panic| Err(panic_error(panic))) {
                Ok(jobs) => jobs
                    .into_iter()
                    .for_each(|(job, steps)| woke_others |= self.board.share(&claim, job, steps)),
                Err(error) => self.board.fail(Arc::new(error)),
            }
            drop(claim);
            let elapsed = start.elapsed();
            compute.add_duration(elapsed);
            busy += elapsed;
            if woke_others || busy > TIME_SLICE {
                busy = Duration::ZERO;
                step_aside().await;
            }
            for batch in output.drain(..).filter(|_| self.director.not_in.allows_output()) {
                emitter.emit(batch).await;
            }
        }
        Ok(())
    }

    /// Does one piece of work, and returns the jobs that it gave rise to.
    fn perform(
        &self,
        worker: usize,
        work: Work<Item, Job>,
        output: &mut Vec<RecordBatch>,
    ) -> Result<Vec<(Job, usize)>> {
        let mut jobs = Vec::new();
        match work {
            Work::Step(Job::Scan(stage), step) => stage.prober.scan(step, output)?,
            Work::Step(Job::Expand(stage, expansion), step) => {
                stage.prober.expand(&expansion, step, output)?
            }
            Work::Item((stage, batch)) => {
                if !self.director.pinned {
                    self.director.stats.facts.lock().add_rows(worker, batch.num_rows());
                }
                let batch = match &stage.router {
                    Some(router) => router.keep_resident(batch)?,
                    None => batch,
                };
                let batch_size = self.director.batch_size();
                for first in (0..batch.num_rows()).step_by(batch_size) {
                    let slice = batch.slice(first, batch_size.min(batch.num_rows() - first));
                    if let Some(expansion) = stage.prober.probe(slice, output)? {
                        let steps = expansion.steps();
                        jobs.push((Job::Expand(Arc::clone(&stage), Arc::new(expansion)), steps));
                    }
                }
            }
        }
        Ok(jobs)
    }
}

/// Goes to the back of the run queue, where an idle thread can take the task. Tokio's `yield_now`
/// would hold it back until this thread has nothing else to do.
async fn step_aside() {
    let mut stepped = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut stepped, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
