//! From a join's plan and records to its [`JoinReport`].

use std::sync::atomic::Ordering::Relaxed;

use datafusion::physical_plan::metrics::MetricsSet;

use super::join::Join;
use crate::driver::{INPUT_ROWS, Stats};
use crate::fold::Folds;
use crate::join::PlannedStrategy;
use crate::report::{InputReport, JoinReport, PartitionReport, Strategy};
use crate::side::{PerSide, Side};
use crate::size::Size;

/// Hot keys to list for each input.
const HOT_KEYS: usize = 5;

impl Join {
    pub fn report(&self) -> JoinReport {
        let (planning, condition) = (&self.planning, &self.definition.condition);
        let (planned, planned_build) = match self.strategy {
            PlannedStrategy::Broadcast(choice) | PlannedStrategy::Lanes(choice) => {
                (Strategy::Broadcast, Some(choice.first))
            }
            PlannedStrategy::Adaptive(choice) if condition.can_shuffle() => {
                (choice.otherwise.strategy(), None)
            }
            PlannedStrategy::Adaptive(_) => (Strategy::Broadcast, None),
            PlannedStrategy::Shuffle(algorithm) | PlannedStrategy::Copartitioned(algorithm) => {
                (algorithm.strategy(), None)
            }
        };
        let planned = if condition.keys.is_empty() { Strategy::NestedLoop } else { planned };
        let pinned = matches!(self.strategy, PlannedStrategy::Copartitioned(_));
        let mut report = JoinReport::new(self.name(), self.definition.join_type, condition, planned);
        report.planned_build = planned_build;
        report.salting = self.salting.clone().map(|salting| salting.report);
        for side in Side::BOTH {
            report.inputs[side].estimate = planning.estimates[side].size;
        }
        let facts = self.stats.facts.lock();
        let Some(outcome) = facts.outcome.clone() else { return report };
        let (mut sizes, inner) = (sizes_of(&self.stats), facts.shuffled.clone());
        report.salting = report.salting.or(facts.salting.clone().map(|salting| salting.report));
        drop(facts);

        // The join that did the work: this one, or the one beneath a shuffle that this one planned.
        let worker: &Stats = inner.as_deref().unwrap_or(&self.stats);
        let facts = worker.facts.lock();
        let copies = PerSide::from_fn(|side| worker.inputs[side].copies.load(Relaxed));
        let last = facts.outcome.clone().unwrap_or(outcome.clone());
        let joined = sizes_of(worker);
        drop(facts);
        report.strategy = Some(if pinned { planned } else { outcome.strategy });
        report.build = last.build;
        report.reason = match (&planning.hint, pinned) {
            (Some(hint), true) => format!("hint {hint}"),
            (None, true) => "the inputs are shuffled".to_owned(),
            (_, false) => outcome.reason,
        };
        if let Some(salting) = &mut report.salting {
            salting.copied_rows = copies.left + copies.right;
        }

        let emit = self.definition.emit();
        let counted = PerSide::from_fn(|side| {
            (planning.config.diagnostics || emit.keep[side].is_some()) && !condition.is_null_aware()
        });
        for side in Side::BOTH {
            if pinned {
                sizes[side].rows -= copies[side];
            }
            let profile =
                self.stats.sketches[side].lock().profile().ok().filter(|profile| profile.rows() > 0);
            // Exact unless some copy of a hot key's row found no match.
            let unmatched = joined[side].rows.saturating_sub(worker.tally.matched[side].load(Relaxed));
            let unmatched = (unmatched as f64 / sizes[side].rows as f64).min(1.0);
            report.inputs[side] = InputReport {
                size: Some(sizes[side]),
                hot_keys: profile.as_ref().map(|profile| profile.heaviest(HOT_KEYS)).unwrap_or_default(),
                null_share: profile.map(|profile| profile.null_share()),
                unmatched_share: (counted[side] && sizes[side].rows > 0).then_some(unmatched),
                ..std::mem::take(&mut report.inputs[side])
            };
        }
        report.pairs_tested = worker.tally.pairs_tested.load(Relaxed);
        report.searched = worker.tally.searched.load(Relaxed);
        let metrics = self.stats.metrics();
        report.measure(&metrics);
        report.folded = Folds::report(&metrics);
        let taken = worker.metrics.clone_inner();
        let partition = |partition| PartitionReport {
            input_rows: rows(&taken, INPUT_ROWS, partition),
            output_rows: rows(&metrics, "output_rows", partition),
        };
        report.partitions = (0..self.partitions()).map(partition).collect();
        // Matches were counted among folded rows.
        Side::BOTH
            .iter()
            .for_each(|side| _ = report.inputs[*side].unmatched_share.take_if(|_| report.folded.is_some()));
        let explodes = report.fan_out().is_some_and(|fan_out| fan_out >= 2.0);
        report.unfolded = (explodes && report.folded.is_none()).then(|| self.why_unfolded().to_owned());
        report
    }

    /// The report, and what the plans beneath tell of their tables.
    pub fn report_with_tables(&self) -> JoinReport {
        let mut report = self.report();
        Side::BOTH.into_iter().for_each(|side| report.inputs[side].add_tables(&self.definition.inputs[side]));
        report
    }

    fn why_unfolded(&self) -> &'static str {
        match &self.planning.config {
            config if !config.fold => "skewjoin.fold is off",
            _ if self.folding.is_some() => "too few rows agree in all the columns that are still needed",
            _ => "it doesn't feed just count, sum, avg, min, max or DISTINCT",
        }
    }
}

fn sizes_of(stats: &Stats) -> PerSide<Size> {
    PerSide::from_fn(|side| stats.inputs[side].size())
}

fn rows(metrics: &MetricsSet, name: &str, partition: usize) -> usize {
    let rows = metrics.sum(|metric| metric.partition() == Some(partition) && metric.value().name() == name);
    rows.map_or(0, |rows| rows.as_usize())
}
