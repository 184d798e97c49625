//! The hybrid hash join: keep what fits, spill the rest, and join the spilled pairs one by one.

use std::sync::Arc;

use datafusion::common::{Result, resources_err};
use futures::{StreamExt, TryStreamExt};

use super::director::Director;
use super::input::{Input, drain};
use super::router::{Router, Routes};
use super::run::Rounds;
use super::store::{Spilled, Store};
use crate::kernel::Emit;
use crate::side::{PerSide, Side};
use crate::size::{Size, human_bytes};

/// Batches of the probe side to look at for hot keys.
const SAMPLE_BATCHES: usize = 8;

/// The bytes to write to a bucket at a time, memory permitting.
const WRITE_BYTES: usize = 96 << 10;

/// The rows of both sides for some keys.
struct Pair {
    sides: PerSide<Spilled>,
    depth: u64,
    /// The weight of the build side that this pair was split from.
    parent_weight: usize,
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
        let estimate = self.policy.estimates[build].size.filter(|estimate| estimate.rows > seen.size.rows);
        let expected = match estimate {
            _ if seen.ended => seen.size.build_peak(),
            // Rows are estimated better than their width, which has now been seen.
            Some(estimate) => (seen.size.build_peak() / seen.size.rows.max(1)).saturating_mul(estimate.rows),
            None => seen.size.build_peak().saturating_mul(16),
        };
        let mut pairs = self.split(build, inputs, expected, 0, rounds).await?;
        // Depth first, which keeps few files open.
        while let Some(pair) = pairs.pop() {
            let sizes = PerSide::from_fn(|side| pair.sides[side].size);
            if Side::BOTH.iter().any(|side| sizes[*side].rows == 0 && !self.emit.preserves(side.other())) {
                continue;
            }
            let build = if sizes.right.weight() < sizes.left.weight() { Side::Right } else { Side::Left };
            if let Some(memory) = self.reserve_build(sizes[build], 0) {
                let batches = pair.sides[build].read().try_collect().await?;
                let stage = self.build(self.emit, (build, batches), memory, None).await?;
                self.probe(stage, vec![pair.sides[build.other()].read()], rounds).await;
            } else if sizes[build].weight() < pair.parent_weight / 4 * 3
                && sizes[build].rows > self.batch_size()
            {
                let inputs =
                    PerSide::from_fn(|side| Input::new(self.store(side), vec![pair.sides[side].read()]));
                drop(pair.sides);
                pairs.extend(self.split(build, inputs, sizes[build].build_peak(), pair.depth, rounds).await?);
            } else {
                self.join_in_blocks(build, &pair.sides, rounds).await?;
            }
        }
        Ok(())
    }

    fn check_limit(&self, build: &Input) -> Result<()> {
        let batch = build.peek(1).first().map_or(0, |batch| Size::of(batch).bytes);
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

        // Every bucket of both sides holds a file open, in every partition of a shuffled join.
        let most = if self.pinned { 8 } else { 128 };
        // Buckets well below the ceiling make up for a low estimate, and their tables stay in cache.
        let fan_out = (expected.saturating_mul(6) / ceiling().max(1)).clamp(4, most);
        let rows = SAMPLE_BATCHES * self.batch_size();
        probe_input.read(move |size| size.rows >= rows).await?;
        let sample = probe_input.peek(SAMPLE_BATCHES);
        let routes = Arc::new(Routes::new(Arc::clone(&self.spec), depth, fan_out, (probe, &sample))?);
        drop(sample);
        if probe_input.seen().size.bytes > ceiling() / 16 {
            probe_input.spill()?;
        }

        // One lot is being staged while each writer holds another, and a copy of it.
        let lots = 1 + 2 * self.workers().min(datafusion::common::utils::get_available_parallelism());
        // Where next to nothing could stay in memory anyway, larger writes are the better use of it.
        let hopeless = expected / 16 > ceiling();
        if hopeless {
            build_input.spill()?;
        }
        let share = if hopeless { ceiling() / 3 * 2 } else { ceiling() / 4 };
        let mut stage_bytes = (fan_out * WRITE_BYTES).min(share / lots);
        let mut staging = self.budget.lease();
        while stage_bytes > 0 && !staging.try_grow(stage_bytes * lots) {
            stage_bytes /= 2;
        }
        let room = move || ceiling().saturating_sub(stage_bytes * lots) / 16 * 15;

        let stores = (0..routes.count()).map(|_| self.store(build)).collect();
        let router = Arc::new(Router::new(Arc::clone(&routes), build, stores, stage_bytes));
        let (adding, room_now) = (Arc::clone(&router), room.clone());
        drain(build_input.into_streams(self.workers())?, move |batch| {
            adding.add(batch, &room_now).map(|()| true)
        })
        .await?;
        router.flush()?;
        router.shed(room())?;
        let mut memory = loop {
            let resident = router.resident_size();
            match self.reserve_build(resident, resident.bytes) {
                Some(memory) => break memory,
                None if resident.rows == 0 => break self.budget.lease(),
                None => router.shed(resident.build_peak() / 2)?,
            }
        };

        let (mut batches, mut spilled, mut probe_stores) = (Vec::new(), Vec::new(), Vec::new());
        let mut total = Size::default();
        for store in router.into_stores() {
            total += store.size();
            let mut probe_store = self.store(probe);
            if store.is_spilled() {
                probe_store.spill()?;
                spilled.push(Some(store.into_spilled()?));
            } else {
                let (resident, held) = store.into_resident();
                batches.extend(resident);
                memory.absorb(held);
                spilled.push(None);
            }
            probe_stores.push(probe_store);
        }
        let router = Arc::new(Router::new(routes, probe, probe_stores, stage_bytes));
        let stage = self.build(self.emit, (build, batches), memory, Some(Arc::clone(&router))).await?;
        self.probe(stage, probe_input.into_streams(self.workers())?, rounds).await;
        router.flush()?;

        let pairs = spilled
            .into_iter()
            .zip(router.into_stores())
            .filter_map(|(built, probed)| Some((built?, probed)));
        let pair = |(built, probed): (Spilled, Store)| {
            let sides = PerSide::with(build, built, probed.into_spilled()?);
            Ok(Pair { sides, depth: depth + 1, parent_weight: total.weight() })
        };
        pairs.map(pair).collect()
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
                pairs: self.emit.pairs && build == smaller,
                keep: PerSide::with(build, self.emit.keep[build], None),
            };
            if !emit.pairs && emit.keep[build].is_none() {
                continue;
            }
            let mut rows = sides[build].read();
            let mut next = rows.next().await.transpose()?;
            while let Some(first) = next.take() {
                let mut memory =
                    self.reserve_build(Size::of(&first), 0).unwrap_or_else(|| self.budget.lease());
                let mut block = vec![first];
                while let Some(batch) = rows.next().await.transpose()? {
                    let Some(more) = self.reserve_build(Size::of(&batch), 0) else {
                        next = Some(batch);
                        break;
                    };
                    memory.absorb(more);
                    block.push(batch);
                }
                let stage = self.build(emit, (build, block), memory, None).await?;
                self.probe(stage, vec![sides[build.other()].read()], rounds).await;
            }
        }
        Ok(())
    }
}
