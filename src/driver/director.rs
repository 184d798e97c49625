//! The course of one join: observe, decide, and post the work.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::common::{Result, exec_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{MetricBuilder, SpillMetrics, Time};
use futures::{StreamExt, TryStreamExt};

use super::decide::{Next, Room, decide};
use super::input::{Input, catching};
use super::run::{Job, Round, Rounds};
use super::shuffle::ShufflePlanner;
use super::stats::{Outcome, Stats};
use crate::filters::DynamicFilters;
use crate::fold::{Folding, Weigher, Wide};
use crate::join::{Choice, Emit, JoinDefinition, Planning};
use crate::kernel::{JoinSpec, MAX_ROWS, Prober, Resources};
use crate::report::Strategy;
use crate::side::{PerSide, Side};
use crate::size::Size;
use crate::spill::{Batches, Budget, Lease, Router, Store};

/// The streams of both inputs.
pub(crate) type Inputs = PerSide<Vec<Batches>>;

/// A table that is being probed.
pub(super) struct Stage {
    pub prober: Arc<Prober>,
    /// Set if some probe rows belong to partitions on disk.
    router: Option<Arc<Router>>,
    /// Set if the table holds wide rows. Probe rows are then routed and widened as they are read.
    pub wide: Option<Wide>,
    _memory: Lease,
}

impl Stage {
    /// Sets aside the probe rows that belong to partitions on disk.
    pub fn resident_part(&self, batch: RecordBatch) -> Result<RecordBatch> {
        self.router.as_ref().map_or(Ok(batch.clone()), |router| router.keep_resident(batch))
    }
}

/// All that one execution of a join knows.
#[derive(Clone)]
pub(crate) struct Director {
    pub(super) spec: Arc<JoinSpec>,
    pub(super) planning: Arc<Planning>,
    /// Set if the join may fold, with what makes its output where it doesn't.
    pub(super) folding: Option<Arc<Folding>>,
    pub(super) weigher: Option<Arc<Weigher>>,
    /// Set if this directs just one partition of the operator.
    pub(super) partition: Option<usize>,
    pub(super) context: Arc<TaskContext>,
    pub(super) budget: Arc<Budget>,
    pub(super) stats: Arc<Stats>,
    pub(super) filters: DynamicFilters,
    pub(super) spill_metrics: SpillMetrics,
    pub(super) build_time: Time,
    /// The director's own part of `elapsed_compute`.
    pub(super) compute_time: Time,
    /// The longest that reading and building a broadcast may take.
    pub timeout: Option<Duration>,
}

/// A strategy that is ready to emit rows.
pub(super) enum Prepared {
    Broadcast(Arc<Stage>, Input),
    Partitioned(Side, PerSide<Input>),
    Shuffle(PerSide<Input>, String),
}

impl Director {
    pub fn new(
        spec: Arc<JoinSpec>,
        planning: Arc<Planning>,
        context: Arc<TaskContext>,
        budget: Arc<Budget>,
        stats: Arc<Stats>,
        filters: DynamicFilters,
    ) -> Self {
        let spill_metrics = SpillMetrics::new(&stats.metrics, 0);
        let build_time = MetricBuilder::new(&stats.metrics).subset_time("build_time", 0);
        let compute_time = MetricBuilder::new(&stats.metrics).elapsed_compute(0);
        let (folding, weigher, partition) = (None, None, None);
        Self {
            spec,
            planning,
            folding,
            weigher,
            partition,
            context,
            budget,
            stats,
            filters,
            spill_metrics,
            build_time,
            compute_time,
            timeout: None,
        }
    }

    /// The director of a join that gives rows as `folding` says.
    pub fn folding(self, folding: Option<Arc<Folding>>) -> Self {
        let weigher = folding.as_ref().map(|folding| Arc::new(folding.narrow(&mut self.spec.join.clone())));
        Self { folding, weigher, ..self }
    }

    /// The director of one of so many partitions, each of which runs a join of its own.
    pub fn for_partition(&self, partition: usize, partitions: usize) -> Self {
        Self {
            planning: Arc::new(self.planning.share(partitions)),
            partition: Some(partition),
            budget: self.budget.share(partitions),
            filters: DynamicFilters::default(),
            ..self.clone()
        }
    }

    /// The director of another join, which lives on the same budget.
    pub(super) fn for_join(&self, join: JoinDefinition) -> Result<Self> {
        Ok(Self {
            spec: Arc::new(JoinSpec::try_new(join)?),
            filters: DynamicFilters::default(),
            ..self.clone()
        })
    }

    pub(super) fn emit(&self) -> Emit {
        let emit = self.spec.join.emit();
        if self.planning.config.diagnostics { emit.counting() } else { emit }
    }

    pub(super) fn batch_size(&self) -> usize {
        self.context.session_config().batch_size()
    }

    pub(super) fn workers(&self) -> usize {
        self.planning.partitions
    }

    pub(super) fn resources(&self) -> Resources {
        Resources { workers: self.workers(), spare_bytes: self.budget.spare(), batch_size: self.batch_size() }
    }

    pub(super) fn store(&self, side: Side) -> Store {
        Store::open(
            &self.context,
            self.spill_metrics.clone(),
            Arc::clone(&self.spec.inputs[side]),
            &self.budget,
        )
    }

    pub(super) fn inputs(&self, mut streams: Inputs) -> PerSide<Input> {
        PerSide::from_fn(|side| {
            Input::new(self.store(side), std::mem::take(&mut streams[side]), self.budget.ceiling())
        })
    }

    /// The output partitions of a join that builds a side as `choice` allows. It calls `planner` if
    /// it comes to shuffle.
    pub fn choose(self, choice: Choice, streams: Inputs, planner: Option<ShufflePlanner>) -> Vec<Batches> {
        self.run(move |director, mut rounds| async move {
            match (director.prepare(&choice, streams).await?, planner) {
                (Prepared::Broadcast(stage, probe), _) => {
                    // A partition of a shuffle must be read even so, or the shuffle buffers its rows.
                    let needless = stage.prober.yields_nothing() && director.partition.is_none();
                    let streams = if needless { Vec::new() } else { probe.into_streams(director.workers()) };
                    director.probe(stage, streams, &mut rounds).await;
                }
                (Prepared::Partitioned(build, inputs), _) => {
                    director.join_partitioned(build, inputs, &mut rounds).await?
                }
                (Prepared::Shuffle(inputs, reason), Some(planner)) => {
                    return director.plan_shuffle(inputs, choice.otherwise, reason, planner).await.map(Some);
                }
                (Prepared::Shuffle(inputs, reason), None) => {
                    director.conclude(Strategy::Partitioned, Some(choice.first), reason);
                    director.join_partitioned(choice.first, inputs, &mut rounds).await?;
                }
            }
            Ok(None)
        })
    }

    /// Reads the inputs until the strategy is clear, and builds the table if that is a broadcast.
    pub(super) async fn prepare(&self, choice: &Choice, streams: Inputs) -> Result<Prepared> {
        self.filters.reset()?;
        let observing = self.observe(choice, self.inputs(streams));
        let Some(limit) = self.timeout.filter(|_| self.partition.is_none()) else {
            return observing.await;
        };
        tokio::time::timeout(limit, observing).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(limit);
            exec_err!("a broadcast was not built within skewjoin.broadcast_timeout ({limit})")
        })
    }

    async fn observe(&self, choice: &Choice, mut inputs: PerSide<Input>) -> Result<Prepared> {
        let mut refused = false;
        loop {
            let room = Room { ceiling: self.budget.ceiling(), refused, can_spill: self.budget.can_spill() };
            let next = decide(choice, &self.planning, PerSide::from_fn(|side| inputs[side].seen()), room);
            if let (Next::Partitioned(_, reason) | Next::Shuffle(reason), Some(_)) =
                (&next, self.planning.fixing_hint())
            {
                log::warn!("a join {reason}");
            }
            match next {
                Next::Read { side, weight, limit } => {
                    let enough = move |size: Size| size.weight() > weight || !limit.admits(size.bytes);
                    refused = !inputs[side].read(enough).await?;
                }
                Next::Spill(side) => {
                    inputs[side].spill().await?;
                    refused = false;
                }
                Next::Broadcast(side, reason) => {
                    let size = inputs[side].seen().size;
                    let Some(mut memory) = self.reserve_build(size, size.bytes) else {
                        refused = true;
                        continue;
                    };
                    let keyless = self.spec.join.condition.keys.is_empty();
                    self.conclude(
                        if keyless { Strategy::NestedLoop } else { Strategy::Broadcast },
                        Some(side),
                        reason,
                    );
                    let (build, probe) = inputs.split(side);
                    let (batches, held) = build.into_store().into_resident();
                    memory.absorb(held);
                    let keys = self.filters.wanted_keys(&self.spec, side, &batches)?;
                    let stage = self.build(self.emit(), (side, batches), memory, None).await?;
                    self.filters
                        .publish(&self.spec, side.other(), &keys, Some(&stage.prober), self.resources())
                        .await?;
                    self.filters.complete();
                    return Ok(Prepared::Broadcast(stage, probe));
                }
                Next::Partitioned(side, reason) => {
                    self.conclude(Strategy::Partitioned, Some(side), reason);
                    self.filters.complete();
                    return Ok(Prepared::Partitioned(side, inputs));
                }
                Next::Shuffle(reason) => return Ok(Prepared::Shuffle(inputs, reason)),
            }
        }
    }

    pub(super) fn conclude(&self, strategy: Strategy, build: Option<Side>, reason: String) {
        // A shuffle has yet to look at the keys.
        if !matches!(strategy, Strategy::ShuffledHash | Strategy::SortMerge) {
            self.stats.settle();
        }
        let mut facts = self.stats.facts.lock();
        // Of the partitions of a shuffled join, one that spilled speaks for all.
        if facts.outcome.is_none() || strategy == Strategy::Partitioned && self.partition.is_some() {
            facts.outcome = Some(Outcome { strategy, build, reason });
        }
    }

    /// Reserves what building a table of this size takes, beyond the `held` bytes of its rows.
    pub(super) fn reserve_build(&self, size: Size, held: usize) -> Option<Lease> {
        // With no disk to turn to, ask only for the finished table, as stock DataFusion does.
        let needed = if self.budget.can_spill() { size.build_peak() } else { size.weight() };
        let mut lease = self.budget.lease();
        (size.rows <= MAX_ROWS && lease.try_grow(needed.saturating_sub(held))).then_some(lease)
    }

    pub(super) async fn build(
        &self,
        emit: Emit,
        (build, mut batches): (Side, Vec<RecordBatch>),
        mut memory: Lease,
        router: Option<Arc<Router>>,
    ) -> Result<Arc<Stage>> {
        let _timers = [self.build_time.timer(), self.compute_time.timer()];
        let wide = self.fold_build(build, &mut batches).await?;
        let (spec, tally) =
            (Arc::clone(wide.as_ref().map_or(&self.spec, |wide| &wide.spec)), Arc::clone(&self.stats.tally));
        let prober = Arc::new(Prober::build(spec, emit, (build, batches), self.resources(), tally).await?);
        memory.settle(prober.bytes());
        Ok(Arc::new(Stage { prober, router, wide, _memory: memory }))
    }

    /// Has the workers probe a table, then emit its remaining rows. Returns when they are done.
    pub(super) async fn probe(&self, stage: Arc<Stage>, mut streams: Vec<Batches>, rounds: &mut Rounds) {
        if let Some(wide) = &stage.wide {
            let routed = |stream: Batches| {
                let stage = Arc::clone(&stage);
                stream.map(move |batch| stage.resident_part(batch?)).boxed()
            };
            streams = self.fold_probe(wide, &stage.prober, streams.into_iter().map(routed).collect());
        }
        let items = |stream: Batches| {
            let stage = Arc::clone(&stage);
            catching(stream).map_ok(move |batch| (Arc::clone(&stage), batch)).map_err(Arc::new).boxed()
        };
        let inputs = Round::Inputs(streams.into_iter().map(items).collect());
        rounds.emit(inputs).await;
        let steps = stage.prober.finish_probing();
        if steps > 0 {
            rounds.emit(Round::Steps(Job::Scan(stage), steps)).await;
        }
    }
}
