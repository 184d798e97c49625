//! The output partitions of a running join.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::common::instant::Instant;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{TryEmitter, async_try_stream};
use datafusion::physical_plan::metrics::{MetricBuilder, Time};
use futures::FutureExt;
use futures::{StreamExt, TryStreamExt};
use futures_timer::Delay;

use super::board::{self, Board, Claimed, Work};
use super::director::{Director, Stage};
use super::input::{catching, panic_error};
use super::shuffle::Sequel;
use crate::kernel::{Expansion, Leftover};
use crate::spill::Batches;

/// A batch to probe a table with.
pub(super) type Item = (Arc<Stage>, RecordBatch);

/// Work in steps of at most one output batch.
#[derive(Clone)]
pub(super) enum Job {
    Expand(Arc<Stage>, Arc<Expansion>),
    /// The rest of a batch, in one step.
    Probe(Arc<Stage>, RecordBatch),
    /// The build rows that are emitted on their own.
    Scan(Arc<Stage>),
}

pub(super) type Failure = Arc<DataFusionError>;
pub(super) type Round = board::Round<Item, Job, Failure>;
pub(super) type Rounds = TryEmitter<Round, DataFusionError>;

/// The longest that a worker goes without yielding, so that a dropped query stops promptly.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// The longest that work waits for an idle worker.
const PATIENCE: Duration = Duration::from_millis(20);

/// One execution of a join. Everything that it holds goes when its last worker does.
struct Run {
    director: Arc<Director>,
    board: Board<Item, Job, Failure>,
    /// The plan whose partitions the workers go on to, if the join comes to shuffle.
    sequel: Arc<OnceLock<Sequel>>,
}

impl Director {
    /// The output partitions, which do the work that `direct` posts, and then run the plan that it
    /// returns, if any.
    pub(super) fn run<F>(self, direct: impl FnOnce(Arc<Self>, Rounds) -> F + Send + 'static) -> Vec<Batches>
    where
        F: Future<Output = Result<Option<Sequel>>> + Send,
    {
        let (director, sequel) = (Arc::new(self), Arc::new(OnceLock::new()));
        let (directing, found) = (Arc::clone(&director), Arc::clone(&sequel));
        let rounds = async_try_stream(|rounds| async move {
            direct(directing, rounds).await?.map(|plan| found.get_or_init(|| plan));
            Ok(())
        });
        let workers = director.workers();
        let board = Board::new(catching(rounds).map_err(Arc::new).boxed(), workers);
        let run = Arc::new(Run { director, board, sequel });
        (0..workers).map(|worker| Arc::clone(&run).worker(worker)).collect()
    }
}

impl Run {
    fn worker(self: Arc<Self>, worker: usize) -> Batches {
        let rows = async_try_stream(move |mut emitter| async move {
            let partition = self.director.partition.unwrap_or(worker);
            let compute = MetricBuilder::new(&self.director.stats.metrics).elapsed_compute(partition);
            self.work(worker, &compute, &mut emitter).await?;
            if let Some(sequel) = self.sequel.get() {
                let mut rows = sequel.plan.execute(worker, Arc::clone(&self.director.context))?;
                while let Some(batch) = rows.next().await {
                    let batch = batch?;
                    emitter
                        .emit(
                            sequel
                                .weigher
                                .as_ref()
                                .map_or(Ok(batch.clone()), |weigher| weigher.weigh(&batch))?,
                        )
                        .await;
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
        // A join that is pinned to a partition counts its rows as they come in.
        let input_rows = self.director.partition.is_none().then(|| self.director.stats.input_rows(worker));
        let mut patience = None;
        while let Some((work, claim)) =
            poll_fn(|cx| self.poll_claim(worker, &mut patience, cx)).await.map_err(DataFusionError::Shared)?
        {
            if let (Work::Item((_, batch)), Some(rows)) = (&work, &input_rows) {
                rows.add(batch.num_rows());
            }
            let start = Instant::now();
            let done = catch_unwind(AssertUnwindSafe(|| self.perform(work, &mut output)));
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
            for batch in output.drain(..) {
                emitter.emit(batch).await;
            }
        }
        Ok(())
    }

    /// The board wakes one worker for a piece of work, and that one may never be polled again. So an idle
    /// worker also looks for itself now and then.
    fn poll_claim(
        &self,
        worker: usize,
        patience: &mut Option<Delay>,
        cx: &mut Context,
    ) -> Poll<Claimed<'_, Item, Job, Failure>> {
        let claimed = self.board.poll_claim(worker, cx);
        if claimed.is_pending() && self.director.workers() > 1 {
            while patience.get_or_insert_with(|| Delay::new(PATIENCE)).poll_unpin(cx).is_ready() {
                *patience = None;
            }
        }
        claimed
    }

    /// Does one piece of work, and returns the jobs that it gave rise to.
    fn perform(&self, work: Work<Item, Job>, output: &mut Vec<RecordBatch>) -> Result<Vec<(Job, usize)>> {
        let (Work::Item((stage, _))
        | Work::Step(Job::Scan(stage) | Job::Expand(stage, _) | Job::Probe(stage, _), _)) = &work;
        let weigher =
            stage.wide.as_ref().map(|wide| &wide.weigher).or(self.director.weigher.as_ref()).cloned();
        let jobs = self.run_kernel(work, output)?;
        if let Some(weigher) = weigher {
            *output = output.iter().map(|batch| weigher.weigh(batch)).collect::<Result<_>>()?;
        }
        Ok(jobs)
    }

    fn run_kernel(&self, work: Work<Item, Job>, output: &mut Vec<RecordBatch>) -> Result<Vec<(Job, usize)>> {
        let (stage, batch) = match work {
            Work::Step(Job::Scan(stage), step) => {
                return stage.prober.scan(step, output).map(|()| Vec::new());
            }
            Work::Step(Job::Expand(stage, expansion), step) => {
                return stage.prober.expand(&expansion, step, output).map(|()| Vec::new());
            }
            Work::Step(Job::Probe(stage, batch), _) => (stage, batch),
            Work::Item((stage, batch)) => {
                let batch = if stage.wide.is_some() { batch } else { stage.resident_part(batch)? };
                (stage, batch)
            }
        };
        let Leftover { expansion, rows } = stage.prober.probe(batch, output)?;
        let expansion = expansion.map(|expansion| {
            let steps = expansion.steps();
            (Job::Expand(Arc::clone(&stage), Arc::new(expansion)), steps)
        });
        Ok(expansion.into_iter().chain(rows.map(|rows| (Job::Probe(stage, rows), 1))).collect())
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
