//! Turning a running join into a shuffle.

use std::sync::Arc;

use datafusion::common::Result;

use super::director::{Director, Inputs};
use super::input::Input;
use super::replay::replay;
use super::stats::Stats;
use crate::fold::{WINDOW_BATCHES, Weigher};
use crate::join::{Algorithm, Estimate, JoinDefinition, Plan, Planning};
use crate::salt::{KeyProfile, KeySampler, SaltLayout, Salting};
use crate::side::{PerSide, Side};
use crate::spill::Batches;

/// Of a larger side that must be read to find its hot keys, no more is kept in memory.
const HELD_BYTES: usize = 64 << 20;

/// A join to be planned as a shuffle.
pub(crate) struct Shuffle {
    pub join: JoinDefinition,
    pub algorithm: Algorithm,
    pub planning: Planning,
    pub layout: SaltLayout,
    /// What is known beforehand about each side's keys.
    pub known: PerSide<KeyProfile>,
}

/// The plan that a join goes on to, with what makes the join's output of its rows.
pub(super) struct Sequel {
    pub plan: Plan,
    pub weigher: Option<Arc<Weigher>>,
}

/// Gives the plan, and the record of the join in it.
pub(crate) type ShufflePlanner = fn(Shuffle) -> Result<(Plan, Arc<Stats>)>;

impl Director {
    /// The output partitions of a join that shuffles, whatever the sizes of its inputs.
    pub fn shuffle(self, algorithm: Algorithm, streams: Inputs, planner: ShufflePlanner) -> Vec<Batches> {
        self.run(move |director, _| async move {
            let reason = match &director.planning.hint {
                Some(hint) => format!("hint {hint}"),
                None if director.planning.config.adaptive => "broadcast is off".to_owned(),
                None => "as planned".to_owned(),
            };
            director.filters.reset()?;
            director.plan_shuffle(director.inputs(streams), algorithm, reason, planner).await.map(Some)
        })
    }

    /// Reads the smaller input and samples the larger, so that the hot keys are known, and frozen, before
    /// any row is routed; then returns a salted plan that replays what was read.
    pub(super) async fn plan_shuffle(
        &self,
        mut inputs: PerSide<Input>,
        algorithm: Algorithm,
        reason: String,
        planner: ShufflePlanner,
    ) -> Result<Sequel> {
        self.conclude(algorithm.strategy(), None, reason);
        let mut planning = Planning::clone(&self.planning);
        let unsalted = Salting::ruled_out_while_running(&planning);
        let first = planning.smaller_side();
        if self.folding.is_some() {
            let rows = WINDOW_BATCHES * self.batch_size();
            inputs[first].read(move |size| size.rows >= rows).await?;
        }
        let wide = self.wide_for(first, &inputs[first].peek(usize::MAX))?;
        if unsalted.is_none() || self.filters.reaches(first.other()) {
            self.read_ahead(&mut inputs[first], &mut planning.estimates[first], usize::MAX).await?;
            let seen = inputs[first].seen();
            if seen.ended && !seen.spilled {
                let keys = self.filters.wanted_keys(&self.spec, first, &inputs[first].peek(usize::MAX))?;
                self.filters.publish(&self.spec, first.other(), &keys, None, self.resources()).await?;
            }
        }
        self.filters.complete();
        let layout = match unsalted {
            Some(salting) => SaltLayout::plain(salting),
            None => {
                let other = first.other();
                let sampled = if inputs[other].seen().ended { None } else { self.sample(other).await? };
                if sampled.is_none() {
                    self.read_ahead(&mut inputs[other], &mut planning.estimates[other], HELD_BYTES).await?;
                }
                let mut profiles = PerSide::try_from_fn(|side| self.stats.sketches[side].lock().profile())?;
                sampled.into_iter().for_each(|profile| profiles[other] = profile);
                SaltLayout::choose(&self.spec.join, profiles, &planning.config, planning.partitions)?
            }
        };
        self.stats.settle();
        self.stats.facts.lock().salting = Some(layout.salting.clone());
        let spec = wide.as_ref().map_or(&self.spec, |wide| &wide.spec);
        let replay = |input: Input, side: Side| {
            let mut streams = input.into_streams(self.workers());
            if let Some(wide) = &wide {
                streams = self.fold_streams(wide, side, streams, 0);
            }
            replay(&spec.inputs[side], streams)
        };
        let inputs = PerSide::new(replay(inputs.left, Side::Left)?, replay(inputs.right, Side::Right)?);
        let join = JoinDefinition { inputs, fetch: None, ..spec.join.clone() };
        let (plan, stats) =
            planner(Shuffle { join, algorithm, planning, layout, known: PerSide::default() })?;
        self.stats.facts.lock().shuffled = Some(stats);
        Ok(Sequel { plan, weigher: wide.map(|wide| wide.weigher).or(self.weigher.clone()) })
    }

    /// The keys of a large table, if a sample of its files shows them well enough.
    async fn sample(&self, side: Side) -> Result<Option<KeyProfile>> {
        let join = &self.spec.join;
        let sampler = KeySampler::of(&join.inputs[side], join.condition.key_exprs(side), self.workers())?;
        let Some(sampler) = sampler.filter(|sampler| !sampler.reads_all()) else { return Ok(None) };
        let sampled = sampler.sample(&self.context).await.filter(|sampled| sampled.is_fine);
        Ok(sampled.map(|sampled| sampled.profile.with_width_of(self.planning.estimates[side].size)))
    }

    /// Reads an input to its end or, without a disk, as far as memory allows. It goes to disk once it
    /// passes `held_bytes`.
    async fn read_ahead(&self, input: &mut Input, estimate: &mut Estimate, held_bytes: usize) -> Result<()> {
        let can_spill = self.budget.can_spill();
        if !input.read(move |size| can_spill && size.bytes > held_bytes).await? && !can_spill {
            return Ok(());
        }
        while !input.seen().ended {
            input.spill().await?;
            input.read(|_| false).await?;
        }
        let seen = input.seen();
        if seen.ended {
            *estimate = Estimate { size: Some(seen.size), exact: true };
        }
        Ok(())
    }
}
