//! The course of one join: observe, decide, and post the work.

use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use datafusion::common::{Result, exec_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::metrics::{SpillMetrics, Time};
use datafusion::physical_plan::{ExecutionPlan, SpillManager};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::decide::{Next, Room, decide};
use super::dynamic_filter::DynamicFilters;
use super::input::{Input, catching};
use super::memory::{Budget, Lease};
use super::not_in::NotIn;
use super::policy::Policy;
use super::router::Router;
use super::run::{Job, Round, Rounds};
use super::stats::{Outcome, Stats};
use super::store::{Batches, Store};
use crate::kernel::{Emit, JoinSpec, MAX_ROWS, Prober, Resources};
use crate::report::Strategy;
use crate::side::{PerSide, Side};
use crate::size::Size;

/// A table that is being probed.
pub(super) struct Stage {
    pub prober: Prober,
    /// Set if some probe rows belong to partitions on disk.
    pub router: Option<Arc<Router>>,
    _memory: Lease,
}

/// All that one execution of a join knows.
pub(super) struct Director {
    pub join: Arc<HashJoinExec>,
    pub spec: Arc<JoinSpec>,
    pub emit: Emit,
    pub policy: Arc<Policy>,
    /// Whether this is one partition of a shuffled join.
    pub pinned: bool,
    pub context: Arc<TaskContext>,
    pub budget: Arc<Budget>,
    pub stats: Arc<Stats>,
    pub spill_metrics: SpillMetrics,
    pub build_time: Time,
    pub filters: DynamicFilters,
    pub not_in: NotIn,
    /// The inputs, until the director starts.
    pub streams: Mutex<PerSide<Vec<Batches>>>,
    /// The plan whose partitions the workers run instead, if the join comes to shuffle.
    pub shuffle: OnceLock<Arc<dyn ExecutionPlan>>,
}

/// A strategy that is ready to emit rows.
enum Prepared {
    Broadcast(Arc<Stage>, Input),
    Partitioned(Side, PerSide<Input>),
    Shuffle(PerSide<Input>, String),
}

impl Director {
    pub fn batch_size(&self) -> usize {
        self.context.session_config().batch_size()
    }

    pub fn workers(&self) -> usize {
        self.policy.partitions
    }

    pub fn store(&self, side: Side) -> Store {
        let schema = Arc::clone(&self.spec.inputs[side]);
        let spills = SpillManager::new(self.context.runtime_env(), self.spill_metrics.clone(), schema);
        Store::new(
            spills.with_compression_type(self.context.session_config().spill_compression()),
            &self.budget,
        )
    }

    pub async fn direct(&self, rounds: &mut Rounds) -> Result<()> {
        self.filters.reset()?;
        let limit =
            self.policy.config.broadcast_timeout.filter(|_| !self.pinned && !self.policy.must_shuffle());
        let prepared = match limit {
            None => self.prepare().await?,
            Some(limit) => match tokio::time::timeout(limit, self.prepare()).await {
                Ok(prepared) => prepared?,
                Err(_) => {
                    let limit = humantime::format_duration(limit);
                    return exec_err!(
                        "a broadcast was not built within skewjoin.broadcast_timeout ({limit})"
                    );
                }
            },
        };
        self.filters.complete();
        match prepared {
            Prepared::Broadcast(stage, probe) => {
                // A partition of a shuffle must be read even so, or the shuffle buffers its rows.
                let needless =
                    stage.prober.yields_nothing() && !self.pinned && !self.policy.config.diagnostics;
                let streams = if needless { Vec::new() } else { probe.into_streams(self.workers())? };
                self.probe(stage, streams, rounds).await;
                Ok(())
            }
            Prepared::Partitioned(build, inputs) => self.join_partitioned(build, inputs, rounds).await,
            Prepared::Shuffle(inputs, reason) => self.plan_shuffle(inputs, reason).await,
        }
    }

    async fn prepare(&self) -> Result<Prepared> {
        let streams = std::mem::take(&mut *self.streams.lock());
        let mut inputs = PerSide::new(
            Input::new(self.store(Side::Left), streams.left),
            Input::new(self.store(Side::Right), streams.right),
        );
        let mut refused = !self.not_in.attach(&self.spec, &mut inputs).await?;
        loop {
            let room = Room { ceiling: self.budget.ceiling(), refused, can_spill: self.budget.can_spill() };
            match decide(&self.policy, PerSide::from_fn(|side| inputs[side].seen()), room) {
                Next::Read { side, weight, bytes } => {
                    refused =
                        !inputs[side].read(move |size| size.weight() > weight || size.bytes > bytes).await?;
                }
                Next::Spill(side) => {
                    inputs[side].spill()?;
                    refused = false;
                }
                Next::Broadcast(side, reason) => {
                    let size = inputs[side].seen().size;
                    let Some(mut memory) = self.reserve_build(size, size.bytes) else {
                        refused = true;
                        continue;
                    };
                    self.conclude(Strategy::Broadcast, Some(side), reason);
                    let (build, probe) = inputs.split(side);
                    let (batches, held) = build.into_parts().0.into_resident();
                    memory.absorb(held);
                    let keys = self.filters.wanted_keys(&self.spec, side, &batches)?;
                    let stage = self.build(self.emit, (side, batches), memory, None).await?;
                    let probed = PerSide::new(self.join.left(), self.join.right())[side.other()];
                    self.filters.publish(&self.spec, (side.other(), probed.as_ref()), &keys, &stage)?;
                    return Ok(Prepared::Broadcast(stage, probe));
                }
                Next::Partitioned(side, reason) => {
                    self.conclude(Strategy::Partitioned, Some(side), reason);
                    return Ok(Prepared::Partitioned(side, inputs));
                }
                Next::Shuffle(reason) => return Ok(Prepared::Shuffle(inputs, reason)),
            }
        }
    }

    pub fn conclude(&self, strategy: Strategy, build: Option<Side>, mut reason: String) {
        if let Some(hint) = self.policy.broadcast_hint().filter(|_| strategy != Strategy::Broadcast) {
            reason = format!("fell back despite hint {hint}: {reason}");
            log::warn!("a join {reason}");
        }
        let mut facts = self.stats.facts.lock();
        // Of the partitions of a shuffled join, one that spilled speaks for all.
        if !self.pinned || facts.outcome.is_none() || strategy == Strategy::Partitioned {
            facts.outcome = Some(Outcome { strategy, build, reason });
        }
    }

    /// Reserves what building a table of this size takes, beyond the `held` bytes of its rows.
    pub fn reserve_build(&self, size: Size, held: usize) -> Option<Lease> {
        // With no disk to turn to, ask only for the finished table, as stock DataFusion does.
        let needed = if self.budget.can_spill() { size.build_peak() } else { size.weight() };
        let mut lease = self.budget.lease();
        (size.rows <= MAX_ROWS && lease.try_grow(needed.saturating_sub(held))).then_some(lease)
    }

    pub async fn build(
        &self,
        emit: Emit,
        rows: (Side, Vec<RecordBatch>),
        mut memory: Lease,
        router: Option<Arc<Router>>,
    ) -> Result<Arc<Stage>> {
        let _timer = self.build_time.timer();
        let (spec, tally) = (Arc::clone(&self.spec), Arc::clone(&self.stats.tally));
        let resources = Resources { workers: self.workers(), spare_bytes: self.budget.spare() };
        let prober = Prober::build(spec, emit, rows, self.batch_size(), resources, tally).await?;
        memory.settle(prober.bytes());
        Ok(Arc::new(Stage { prober, router, _memory: memory }))
    }

    /// Has the workers probe a table, then emit its remaining rows. Returns when they are done.
    pub async fn probe(&self, stage: Arc<Stage>, streams: Vec<Batches>, rounds: &mut Rounds) {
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
