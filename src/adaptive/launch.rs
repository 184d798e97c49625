//! Starting the partitions of a join operator.

use std::sync::{Arc, OnceLock, Weak};

use arrow::compute::BatchCoalescer;
use arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext, async_try_stream};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, MetricBuilder, RecordOutput, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::director::Director;
use super::exec::{Join, spec};
use super::memory::{Account, Budget};
use super::not_in::NotIn;
use super::policy::{Algorithm, Policy};
use super::run::Run;
use super::shuffle::sort_merge;
use super::stats::{Outcome, Tap};
use super::store::Batches;
use crate::kernel::{Emit, JoinSpec};
use crate::report::Strategy;
use crate::side::{PerSide, Side};

/// What the partitions of one operator must share.
#[derive(Default)]
pub(super) struct Launcher {
    /// The current run, and the partitions that have joined it. It is held here only until all
    /// have: from then on the streams own it, and dropping them stops it.
    pending: Mutex<Option<(Arc<Run>, Vec<bool>)>>,
    account: Mutex<Weak<Account>>,
}

impl std::fmt::Debug for Launcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Launcher")
    }
}

impl Launcher {
    pub fn launch(
        &self,
        join: &Join,
        (name, pinned): (&str, bool),
        (partition, partitions): (usize, usize),
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if partition >= partitions {
            return internal_err!("{name} has no partition {partition}");
        }
        let metrics = BaselineMetrics::new(&join.stats.metrics, partition);
        let compute = metrics.elapsed_compute().clone();
        let rows = if pinned {
            if join.child(Side::Right).output_partitioning().partition_count() != partitions {
                return internal_err!("the inputs of {name} aren't partitioned alike");
            }
            let keys = join.definition.on().len();
            let implied =
                join.policy.salting.as_ref().is_some_and(|salting| salting.is_implied_on(partitions));
            let keys = keys - usize::from(implied);
            let spec = Arc::new(spec(&join.definition, keys)?);
            let mut streams = open(join, &spec, Some(partition), &context)?;
            if join.policy.algorithm == Algorithm::SortMerge {
                let outcome = Outcome { strategy: Strategy::SortMerge, build: None, reason: String::new() };
                join.stats.facts.lock().outcome = Some(outcome);
                let streams = PerSide::from_fn(|side| streams[side].remove(0));
                sort_merge(&join.definition, keys, streams, Arc::clone(&join.stats), Arc::clone(&context))?
            } else {
                let budget = Budget::new(self.account(join, name, &context), partitions);
                let policy = Arc::new(join.policy.pinned(partitions));
                start(join, spec, policy, Some(partition), budget, streams, &context).worker(0, compute)
            }
        } else {
            self.shared_run(join, name, partition, &context)?.worker(partition, compute)
        };
        let (schema, batch_size) = (join.definition.schema(), context.session_config().batch_size());
        Ok(deliver(rows, schema, batch_size, join.definition.fetch(), metrics))
    }

    /// A partition that is executed a second time starts a new run.
    fn shared_run(
        &self,
        join: &Join,
        name: &str,
        partition: usize,
        context: &Arc<TaskContext>,
    ) -> Result<Arc<Run>> {
        let mut pending = self.pending.lock();
        let (run, mut joined) = match pending.take() {
            Some((run, joined)) if !joined[partition] => (run, joined),
            _ => {
                let spec = Arc::new(join.spec()?);
                let streams = open(join, &spec, None, context)?;
                let budget = Budget::new(self.account(join, name, context), 1);
                let run = start(join, spec, Arc::clone(&join.policy), None, budget, streams, context);
                (run, vec![false; join.policy.partitions])
            }
        };
        joined[partition] = true;
        *pending = joined.contains(&false).then(|| (Arc::clone(&run), joined));
        Ok(run)
    }

    fn account(&self, join: &Join, name: &str, context: &TaskContext) -> Arc<Account> {
        let mut shared = self.account.lock();
        shared.upgrade().unwrap_or_else(|| {
            let peak = MetricBuilder::new(&join.stats.metrics).global_gauge("peak_mem_used");
            let account = Account::open(name, context, peak);
            *shared = Arc::downgrade(&account);
            account
        })
    }
}

/// The streams of both inputs: all partitions, or just the one that the join is pinned to.
fn open(
    join: &Join,
    spec: &Arc<JoinSpec>,
    pinned: Option<usize>,
    context: &Arc<TaskContext>,
) -> Result<PerSide<Vec<Batches>>> {
    let policy = &join.policy;
    let sketch =
        policy.config.diagnostics || pinned.is_none() && policy.config.skew_split && policy.may_shuffle();
    PerSide::try_from_fn(|side| {
        let child = join.child(side);
        let tap = Tap {
            side,
            partition: pinned,
            salted: policy.salting.as_ref().is_some_and(|salting| salting.has_column),
            sketch: (sketch && policy.salting.is_none()).then(|| Arc::clone(spec)),
        };
        let all = 0..child.output_partitioning().partition_count();
        let partitions = pinned.map_or(all, |partition| partition..partition + 1);
        let open = |partition| {
            let (child, context) = (Arc::clone(child), Arc::clone(context));
            let (stats, tap) = (Arc::clone(&join.stats), tap.clone());
            // Some operators set to work when executed, so wait until the rows are wanted.
            let stream = futures::stream::once(async move { child.execute(partition, context) });
            let record =
                move |batch: Result<_>| batch.and_then(|batch| stats.record(&tap, &batch).map(|()| batch));
            stream.try_flatten().map(record).boxed()
        };
        Ok(partitions.map(open).collect())
    })
}

fn start(
    join: &Join,
    spec: Arc<JoinSpec>,
    policy: Arc<Policy>,
    pinned: Option<usize>,
    budget: Arc<Budget>,
    streams: PerSide<Vec<Batches>>,
    context: &Arc<TaskContext>,
) -> Arc<Run> {
    let emit = Emit::of(*join.definition.join_type());
    let (metrics, partition) = (&join.stats.metrics, pinned.unwrap_or(0));
    Run::new(Director {
        join: Arc::clone(&join.definition),
        spec,
        emit: if policy.config.diagnostics { emit.counting() } else { emit },
        policy,
        pinned: pinned.is_some(),
        context: Arc::clone(context),
        budget,
        stats: Arc::clone(&join.stats),
        spill_metrics: SpillMetrics::new(metrics, partition),
        build_time: MetricBuilder::new(metrics).subset_time("build_time", partition),
        filters: join.filters.clone(),
        not_in: NotIn::new(join.definition.null_aware),
        streams: Mutex::new(streams),
        shuffle: OnceLock::new(),
    })
}

/// Merges small batches, keeping their order; stops at the fetch limit; and counts the output.
pub(super) fn deliver(
    mut rows: Batches,
    schema: SchemaRef,
    batch_size: usize,
    fetch: Option<usize>,
    metrics: BaselineMetrics,
) -> SendableRecordBatchStream {
    // Copying a batch that is a quarter full costs more than the operators above would save.
    let mut coalescer = BatchCoalescer::new(Arc::clone(&schema), batch_size)
        .with_biggest_coalesce_batch_size(Some(batch_size / 4));
    let mut wanted = fetch.unwrap_or(usize::MAX);
    let output = async_try_stream(move |mut emitter| async move {
        while wanted > 0
            && let Some(mut batch) = rows.try_next().await?
        {
            if batch.num_rows() > wanted {
                batch = batch.slice(0, wanted);
            }
            wanted -= batch.num_rows();
            coalescer.push_batch(batch)?;
            while let Some(batch) = coalescer.next_completed_batch() {
                emitter.emit(batch.record_output(&metrics)).await;
            }
        }
        drop(rows);
        coalescer.finish_buffered_batch()?;
        if let Some(batch) = coalescer.next_completed_batch() {
            emitter.emit(batch.record_output(&metrics)).await;
        }
        Ok(())
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, output))
}
