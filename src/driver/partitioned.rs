//! The hybrid hash join: keep what fits, spill the rest, and join the spilled pairs in turn.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, resources_err};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::director::{Director, Stage};
use super::input::{Input, drain};
use super::run::Rounds;
use crate::join::Emit;
use crate::kernel::joined;
use crate::side::{PerSide, Side};
use crate::size::{Size, human_bytes};
use crate::spill::{Batches, Lease, Router, Routes, Spilled, Staging, Store, size_alone};

/// Batches of the probe side to look at for hot keys.
const SAMPLE_BATCHES: usize = 8;

const MEMORY_PER_BUCKET: usize = 32 << 10;

/// The rows of both sides for some keys.
struct Pair {
    sides: PerSide<Spilled>,
    depth: u64,
    /// The weight of the build side that this pair was split from.
    parent_weight: usize,
}

/// A pair whose table is built.
struct BuiltPair {
    stage: Arc<Stage>,
    probe: Spilled,
}

impl Director {
    pub(super) async fn join_partitioned(
        &self,
        build: Side,
        inputs: PerSide<Input>,
        rounds: &mut Rounds,
    ) -> Result<()> {
        self.check_limit(&inputs[build])?;
        let seen = inputs[build].seen();
        let estimate = self.planning.estimates[build].size.filter(|estimate| estimate.rows > seen.size.rows);
        let expected = match estimate {
            _ if seen.ended => seen.size.build_peak(),
            // Rows are estimated better than their width, which has now been seen.
            Some(estimate) => (seen.size.build_peak() / seen.size.rows.max(1)).saturating_mul(estimate.rows),
            None => seen.size.build_peak().saturating_mul(16),
        };
        let pairs = self.split(build, inputs, expected, 0, rounds).await?;
        self.join_pairs(pairs, rounds).await
    }

    /// Joins two stores that hold all the rows of some keys, in memory if the smaller fits.
    pub(super) async fn join_stores(&self, stores: PerSide<Store>, rounds: &mut Rounds) -> Result<()> {
        let Some(build) = self.side_to_build(PerSide::from_fn(|side| stores[side].size())) else {
            return Ok(());
        };
        let size = stores[build].size();
        let Some(mut memory) = self.reserve_build(size, size.bytes).filter(|_| !stores[build].is_spilled())
        else {
            let sides = PerSide::new(stores.left.into_spilled().await?, stores.right.into_spilled().await?);
            return self.join_pairs(vec![Pair { sides, depth: 0, parent_weight: usize::MAX }], rounds).await;
        };
        let (built, probed) = stores.split(build);
        let (batches, held) = built.into_resident();
        memory.absorb(held);
        let stage = self.build(self.emit(), (build, batches), memory, None).await?;
        self.probe(stage, probed.drain(self.workers()), rounds).await;
        Ok(())
    }

    /// The lighter side; `None` if the join of these sides gives no row.
    fn side_to_build(&self, sizes: PerSide<Size>) -> Option<Side> {
        let is_void =
            Side::BOTH.iter().any(|side| sizes[*side].rows == 0 && !self.emit().preserves(side.other()));
        (!is_void).then(|| if sizes.right.weight() < sizes.left.weight() { Side::Right } else { Side::Left })
    }

    /// While one pair is probed, the next is read and built, if memory allows both.
    async fn join_pairs(&self, mut pairs: Vec<Pair>, rounds: &mut Rounds) -> Result<()> {
        let mut ready = None;
        // Depth first, which keeps the least on disk.
        while let Some(pair) = pairs.pop() {
            let sizes = PerSide::from_fn(|side| pair.sides[side].size);
            let Some(build) = self.side_to_build(sizes) else { continue };
            if let Some(memory) = self.reserve_build(sizes[build], 0) {
                let building = SpawnedTask::spawn(self.clone().build_pair(build, pair, memory));
                self.probe_pair(ready.take(), rounds).await;
                ready = Some(joined(building).await??);
            } else if ready.is_some() {
                self.probe_pair(ready.take(), rounds).await;
                pairs.push(pair);
            } else if sizes[build].weight() < pair.parent_weight / 4 * 3
                && sizes[build].rows > self.batch_size()
            {
                let inputs = self.inputs(PerSide::from_fn(|side| pair.sides[side].read(self.workers())));
                drop(pair.sides);
                pairs.extend(self.split(build, inputs, sizes[build].build_peak(), pair.depth, rounds).await?);
            } else {
                self.join_in_blocks(build, &pair.sides, rounds).await?;
            }
        }
        self.probe_pair(ready, rounds).await;
        Ok(())
    }

    async fn build_pair(self, build: Side, pair: Pair, memory: Lease) -> Result<BuiltPair> {
        let (built, probe) = pair.sides.split(build);
        let read =
            |rows: Batches| joined(SpawnedTask::spawn(rows.try_collect::<Vec<_>>())).map(Result::flatten);
        let batches = try_join_all(built.read(self.workers()).into_iter().map(read)).await?;
        let stage =
            self.build(self.emit(), (build, batches.into_iter().flatten().collect()), memory, None).await?;
        Ok(BuiltPair { stage, probe })
    }

    async fn probe_pair(&self, pair: Option<BuiltPair>, rounds: &mut Rounds) {
        if let Some(BuiltPair { stage, probe }) = pair {
            self.probe(stage, probe.read(self.workers()), rounds).await;
        }
    }

    fn check_limit(&self, build: &Input) -> Result<()> {
        let batch = build.peek(1).first().map_or(0, |batch| size_alone(batch).bytes);
        match self.budget.pool_limit() {
            Some(limit) if limit < 2 * batch => resources_err!(
                "a join needs room for a few batches of {}, but datafusion.runtime.memory_limit is {}: \
                 raise it, or lower datafusion.execution.batch_size",
                human_bytes(batch),
                human_bytes(limit)
            ),
            _ => Ok(()),
        }
    }

    /// Splits both sides by key, joins the buckets that stay in memory, and returns the others.
    /// Building all of side `build` is expected to take `expected` bytes.
    async fn split(
        &self,
        build: Side,
        inputs: PerSide<Input>,
        expected: usize,
        depth: u64,
        rounds: &mut Rounds,
    ) -> Result<Vec<Pair>> {
        let (mut build_input, mut probe_input) = inputs.split(build);
        let probe = build.other();
        // A pool that doesn't tell its limit has just shown it.
        let shown = build_input.seen().size.build_peak().max(expected / 16);
        let budget = Arc::clone(&self.budget);
        let ceiling = move || budget.pool_limit().map_or(shown, |_| budget.ceiling());

        // More buckets would make the writes too small.
        let most = (ceiling() / MEMORY_PER_BUCKET).clamp(8, 128);
        // Buckets well below the ceiling make up for a low estimate, and their tables stay in cache.
        let fan_out = (expected.saturating_mul(6) / ceiling().max(1)).clamp(4, most);
        let rows = SAMPLE_BATCHES * self.batch_size();
        probe_input.read(move |size| size.rows >= rows).await?;
        let sample = probe_input.peek(SAMPLE_BATCHES);
        let routes = Arc::new(Routes::new(Arc::clone(&self.spec), depth, fan_out, (probe, &sample))?);
        drop(sample);
        if probe_input.seen().size.bytes > ceiling() / 16 {
            probe_input.spill().await?;
        }

        // Where next to nothing could stay in memory anyway, larger writes are the better use of it.
        let hopeless = expected / 16 > ceiling();
        if hopeless {
            build_input.spill().await?;
        }
        let share = if hopeless { ceiling() / 3 * 2 } else { ceiling() / 4 };
        let (mut staging, mut staged) =
            (Staging::within(share, fan_out, self.workers()), self.budget.lease());
        while staging.bytes > 0 && !staged.try_grow(staging.bytes) {
            staging = Staging::within(staging.bytes / 2, fan_out, self.workers());
        }
        let room = move || ceiling().saturating_sub(staging.bytes) / 16 * 15;

        let stores = (0..routes.count()).map(|_| self.store(build)).collect();
        let router = Arc::new(Router::new(Arc::clone(&routes), build, stores, staging));
        let (adding, room_now) = (Arc::clone(&router), room.clone());
        drain(build_input.into_streams(self.workers()), move |batch| {
            let (router, room) = (Arc::clone(&adding), room_now.clone());
            async move { router.add(batch, room).await.map(|()| true) }
        })
        .await?;
        router.flush()?;
        router.shed(room()).await?;
        let mut memory = loop {
            let resident = router.resident_size();
            match self.reserve_build(resident, resident.bytes) {
                Some(memory) => break memory,
                None if resident.rows == 0 => break self.budget.lease(),
                None => router.shed(resident.build_peak() / 2).await?,
            }
        };

        let (mut batches, mut spilled, mut probe_stores) = (Vec::new(), Vec::new(), Vec::new());
        let mut total = Size::default();
        for store in router.into_stores() {
            total += store.size();
            let probe_store = self.store(probe);
            if store.is_spilled() {
                probe_store.evict();
                spilled.push(Some(store.into_spilled().await?));
            } else {
                let (resident, held) = store.into_resident();
                batches.extend(resident);
                memory.absorb(held);
                spilled.push(None);
            }
            probe_stores.push(probe_store);
        }
        let router = Arc::new(Router::new(routes, probe, probe_stores, staging));
        let stage = self.build(self.emit(), (build, batches), memory, Some(Arc::clone(&router))).await?;
        self.probe(stage, probe_input.into_streams(self.workers()), rounds).await;
        router.flush()?;

        let mut pairs = Vec::new();
        for (built, probed) in spilled.into_iter().zip(router.into_stores()) {
            let Some(built) = built else { continue };
            let sides = PerSide::with(build, built, probed.into_spilled().await?);
            pairs.push(Pair { sides, depth: depth + 1, parent_weight: total.weight() });
        }
        Ok(pairs)
    }

    /// Joins sides that hashing can't split: a block of one at a time, against all of the other.
    ///
    /// A block knows which of its own rows matched, but nothing final about the other side's. So if
    /// those are kept too, a second pass with the roles swapped emits just them.
    async fn join_in_blocks(
        &self,
        smaller: Side,
        sides: &PerSide<Spilled>,
        rounds: &mut Rounds,
    ) -> Result<()> {
        for build in [smaller, smaller.other()] {
            let emit = Emit {
                pairs: self.emit().pairs && build == smaller,
                keep: PerSide::with(build, self.emit().keep[build], None),
            };
            if !emit.pairs && emit.keep[build].is_none() {
                continue;
            }
            let mut rows = sides[build].read(1).remove(0);
            let mut next = rows.next().await.transpose()?;
            while let Some(first) = next.take() {
                let mut memory =
                    self.reserve_build(size_alone(&first), 0).unwrap_or_else(|| self.budget.lease());
                let mut block = vec![first];
                while let Some(batch) = rows.next().await.transpose()? {
                    let Some(more) = self.reserve_build(size_alone(&batch), 0) else {
                        next = Some(batch);
                        break;
                    };
                    memory.absorb(more);
                    block.push(batch);
                }
                let stage = self.build(emit, (build, block), memory, None).await?;
                self.probe(stage, sides[build.other()].read(self.workers()), rounds).await;
            }
        }
        Ok(())
    }
}
