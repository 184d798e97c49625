//! Starting the partitions of a join operator.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::metrics::MetricBuilder;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::join::{Join, plan_shuffle};
use crate::driver::{Director, Inputs, Tap};
use crate::fold::with_plain_weights;
use crate::join::{Algorithm, Choice, Limit, Plan, PlannedStrategy};
use crate::kernel::JoinSpec;
use crate::salt::Salting;
use crate::side::PerSide;
use crate::spill::{Batches, Budget, Meter, detached, join_context};

/// Holds the stream of each partition from when the first is executed until it is executed itself.
/// The streams own the running join, so dropping them stops it.
#[derive(Default)]
pub(super) struct Launcher(Mutex<Vec<Option<Batches>>>);

impl std::fmt::Debug for Launcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Launcher")
    }
}

impl Launcher {
    /// The stream of one partition. `start` gives those of all, if none was executed before.
    pub fn launch(
        &self,
        name: &str,
        partition: usize,
        start: impl FnOnce() -> Result<Vec<Batches>>,
    ) -> Result<Batches> {
        let mut partitions = self.0.lock();
        if partitions.is_empty() {
            partitions.extend(start()?.into_iter().map(Some));
        }
        // A second run would find its scans used up, or share the rows out differently.
        match partitions.get_mut(partition).map(Option::take) {
            Some(Some(rows)) => Ok(rows),
            Some(None) => exec_err!(
                "partition {partition} of {name} was executed already: plan the query anew, or call reset_plan_states"
            ),
            None => internal_err!("{name} has no partition {partition}"),
        }
    }
}

/// The streams of all partitions. None does anything until it is polled.
pub(super) fn start(join: &Join, schema: SchemaRef, context: &Arc<TaskContext>) -> Result<Vec<Batches>> {
    let (mut definition, partitions) = (join.definition.clone(), join.partitions());
    if join.salting.as_ref().is_some_and(|salting| salting.is_implied_on(partitions)) {
        definition.condition.keys.pop();
    }
    let spec =
        Arc::new(JoinSpec { ordered: join.ordered_side().is_some(), ..JoinSpec::try_new(definition)? });
    let inputs = open(join, &spec, context);
    let own_context = join_context(context, join.planning.config.machine_memory)?;
    let peak = MetricBuilder::new(&join.stats.metrics).global_gauge("peak_mem_used");
    let budget = Budget::open(join.name(), &own_context, peak);
    let (planning, stats) = (Arc::clone(&join.planning), Arc::clone(&join.stats));
    let mut director = Director::new(spec, planning, own_context, budget, stats, join.filters.clone())
        .folding(join.folding.clone());
    let is_broadcast = matches!(join.strategy, PlannedStrategy::Broadcast(_) | PlannedStrategy::Lanes(_));
    director.timeout = join.planning.config.broadcast_timeout.filter(|_| is_broadcast);
    let sharing = match join.strategy {
        PlannedStrategy::Lanes(choice) => {
            return Ok(for_sort(director.lanes(choice, inputs), join.feeds_sort, context));
        }
        PlannedStrategy::Copartitioned(algorithm) => {
            return Ok(for_sort(
                partition_by_partition(join, &director, algorithm, inputs)?,
                join.feeds_sort,
                context,
            ));
        }
        PlannedStrategy::Shuffle(algorithm) => director.shuffle(algorithm, inputs, plan_shuffle),
        PlannedStrategy::Broadcast(choice) | PlannedStrategy::Adaptive(choice) => {
            match join.definition.condition.is_null_aware() {
                true => director.null_aware(choice, inputs)?,
                false => director.choose(
                    choice,
                    inputs,
                    join.definition.condition.can_shuffle().then_some(plan_shuffle),
                ),
            }
        }
    };
    Ok(as_placed(sharing, schema, join.may_run_apart, join.feeds_sort, context))
}

/// Partitions that share their work, made fit for where they run and for what takes their rows.
pub(super) fn as_placed(
    sharing: Vec<Batches>,
    schema: SchemaRef,
    may_run_apart: bool,
    feeds_sort: bool,
    context: &TaskContext,
) -> Vec<Batches> {
    let may_share =
        !may_run_apart && context.session_config().options().execution.enable_file_stream_work_stealing;
    for_sort(
        if may_share || sharing.len() == 1 { sharing } else { all_from_the_first(sharing, schema) },
        feeds_sort,
        context,
    )
}

fn for_sort(partitions: Vec<Batches>, feeds_sort: bool, context: &TaskContext) -> Vec<Batches> {
    match feeds_sort && matches!(context.memory_pool().memory_limit(), MemoryLimit::Finite(_)) {
        true => partitions.into_iter().map(|rows| rows.map(|batch| detached(batch?)).boxed()).collect(),
        false => partitions,
    }
}

/// The streams of all partitions. Some operators set to work when executed, so each waits until its rows
/// are wanted.
pub(super) fn lazily(input: &Plan, context: &Arc<TaskContext>) -> Vec<Batches> {
    let open = |partition| {
        let (input, context) = (Arc::clone(input), Arc::clone(context));
        stream::once(async move { input.execute(partition, context) }).try_flatten().boxed()
    };
    (0..input.output_partitioning().partition_count()).map(open).collect()
}

fn partition_by_partition(
    join: &Join,
    director: &Director,
    algorithm: Algorithm,
    inputs: Inputs,
) -> Result<Vec<Batches>> {
    let partitions = inputs.left.len();
    if inputs.right.len() != partitions {
        return internal_err!("the inputs of {} aren't partitioned alike", join.name());
    }
    let start = |(partition, (left, right))| {
        let (director, inputs) = (director.for_partition(partition, partitions), PerSide::new(left, right));
        let Algorithm::Hash { build } = algorithm else { return director.merge(inputs) };
        let choice = Choice::build(build.unwrap_or(join.planning.smaller_side()), build.is_none());
        director.choose(choice, inputs.map(|input| vec![input]), None)
    };
    Ok(inputs.left.into_iter().zip(inputs.right).enumerate().flat_map(start).collect())
}

/// Partitions that share work get any part of the rows, and all of them if the others run elsewhere.
/// So where they may, the first runs all workers, on tasks of their own, and the others are empty.
fn all_from_the_first(workers: Vec<Batches>, schema: SchemaRef) -> Vec<Batches> {
    let partitions = workers.len();
    let all = stream::once(async move {
        let mut merged = RecordBatchReceiverStreamBuilder::new(schema, partitions);
        for mut worker in workers {
            let sender = merged.tx();
            merged.spawn(async move {
                while let Some(batch) = worker.try_next().await?
                    && sender.send(Ok(batch)).await.is_ok()
                {}
                Ok(())
            });
        }
        merged.build()
    });
    [all.flatten().boxed()].into_iter().chain((1..partitions).map(|_| stream::empty().boxed())).collect()
}

/// The streams of all partitions of both inputs, which record what passes through them.
fn open(join: &Join, spec: &Arc<JoinSpec>, context: &Arc<TaskContext>) -> Inputs {
    let may_shuffle = match join.strategy {
        PlannedStrategy::Broadcast(choice) | PlannedStrategy::Adaptive(choice) => {
            choice.limits.left.max(choice.limits.right) != Limit::Memory
        }
        PlannedStrategy::Shuffle(_) => true,
        PlannedStrategy::Copartitioned(_) | PlannedStrategy::Lanes(_) => false,
    };
    let may_salt = may_shuffle && Salting::ruled_out_while_running(&join.planning).is_none();
    let has_keys = !join.definition.condition.keys.is_empty();
    let sketch = (may_salt || join.planning.config.diagnostics) && has_keys && join.salting.is_none();
    PerSide::from_fn(|side| {
        let input = &join.definition.inputs[side];
        let is_own_to_partition = match join.strategy {
            PlannedStrategy::Lanes(choice) => side != choice.first,
            strategy => matches!(strategy, PlannedStrategy::Copartitioned(_)),
        };
        let is_weighted = join.folding.as_ref().is_some_and(|folding| folding.weighted[side]);
        let open = |(partition, rows): (usize, Batches)| {
            let mut tap = Tap {
                side,
                input_rows: is_own_to_partition.then(|| join.stats.input_rows(partition)),
                is_diagnosed: join.planning.config.diagnostics,
                meter: Meter::default(),
                salt: join.salt(side),
                sketch: sketch.then(|| Arc::clone(spec)),
            };
            let stats = Arc::clone(&join.stats);
            let record = move |batch: Result<_>| {
                let batch = if is_weighted { with_plain_weights(&batch?)? } else { batch? };
                tap.record(&stats, &batch).map(|()| batch)
            };
            rows.map(record).boxed()
        };
        lazily(input, context).into_iter().enumerate().map(open).collect()
    })
}
