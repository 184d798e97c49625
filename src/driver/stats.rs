//! What a join records as it runs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use datafusion::common::Result;
use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricValue, MetricsSet,
};
use parking_lot::Mutex;

use crate::kernel::{JoinSpec, Tally};
use crate::report::Strategy;
use crate::salt::{KeySketch, Salting, is_copy};
use crate::side::{PerSide, Side};
use crate::size::Size;
use crate::spill::{Footprint, Meter, Strings};

/// The strategy that ran.
#[derive(Debug, Clone)]
pub(crate) struct Outcome {
    pub strategy: Strategy,
    pub build: Option<Side>,
    pub reason: String,
}

/// Facts that are set once.
#[derive(Debug, Default)]
pub(crate) struct Facts {
    pub outcome: Option<Outcome>,
    /// The join's salt, or why it has none, if it chose to shuffle while running.
    pub salting: Option<Salting>,
    /// The record of the join beneath that shuffle.
    pub shuffled: Option<Arc<Stats>>,
}

/// What has come in on one side.
#[derive(Debug, Default)]
pub(crate) struct Intake {
    rows: AtomicUsize,
    bytes: AtomicUsize,
    /// Rows that a `ReplicateExec` added.
    pub copies: AtomicUsize,
}

impl Intake {
    pub fn size(&self) -> Size {
        Size { rows: self.rows.load(Relaxed), bytes: self.bytes.load(Relaxed) }
    }
}

/// The metric that counts the input rows that each partition has handled.
pub(crate) const INPUT_ROWS: &str = "input_rows";

/// Shared by all partitions of one operator. Holds no data of the join but a sample of its keys.
#[derive(Debug, Default)]
pub(crate) struct Stats {
    pub metrics: ExecutionPlanMetricsSet,
    pub tally: Arc<Tally>,
    pub facts: Mutex<Facts>,
    pub inputs: PerSide<Intake>,
    pub sketches: PerSide<Mutex<KeySketch>>,
    /// Whether no decision depends any more on the rows that come in.
    is_settled: AtomicBool,
}

/// Notes the batches of one partition of one input. Once the join is settled that takes no lock, unless
/// diagnostics are on.
pub(crate) struct Tap {
    pub side: Side,
    /// Set for a join that is pinned to this partition.
    pub input_rows: Option<Count>,
    /// The column of salts, if there is one.
    pub salt: Option<usize>,
    /// Set if keys are to be sampled.
    pub sketch: Option<Arc<JoinSpec>>,
    pub is_diagnosed: bool,
    pub meter: Meter,
}

impl Tap {
    pub fn record(&mut self, stats: &Stats, batch: &RecordBatch) -> Result<()> {
        let is_rough = !self.is_diagnosed && self.input_rows.is_none() && stats.is_settled.load(Relaxed);
        let size =
            self.meter.add(&Footprint::of(batch, if is_rough { Strings::Rough } else { Strings::Exact }));
        let intake = &stats.inputs[self.side];
        if let Some(spec) = self.sketch.as_ref().filter(|_| !is_rough) {
            let keys = spec.keys.columns(self.side, batch)?;
            stats.sketches[self.side].lock().add(&keys, size)?;
        }
        if let Some(salts) = self.salt.map(|salt| batch.column(salt).as_primitive::<UInt32Type>().values()) {
            intake.copies.fetch_add(salts.iter().filter(|salt| is_copy(**salt, self.side)).count(), Relaxed);
        }
        intake.rows.fetch_add(size.rows, Relaxed);
        intake.bytes.fetch_add(size.bytes, Relaxed);
        self.input_rows.iter().for_each(|rows| rows.add(size.rows));
        Ok(())
    }
}

impl Stats {
    pub(super) fn settle(&self) {
        self.is_settled.store(true, Relaxed);
    }

    pub fn input_rows(&self, partition: usize) -> Count {
        MetricBuilder::new(&self.metrics).counter(INPUT_ROWS, partition)
    }

    /// Our metrics, with the time and the spills of a shuffle that we started.
    pub fn metrics(&self) -> MetricsSet {
        let mut metrics = self.metrics.clone_inner();
        let shuffled = self.facts.lock().shuffled.clone();
        metrics.extend(shuffled.into_iter().flat_map(|shuffled| costs(shuffled.metrics())));
        metrics
    }
}

/// The metrics that an operator adds to those of the operator that runs it.
pub(crate) fn costs(metrics: MetricsSet) -> MetricsSet {
    use MetricValue::*;
    let is_cost = |value: &MetricValue| {
        matches!(value, ElapsedCompute(_) | SpillCount(_) | SpilledBytes(_) | SpilledRows(_))
    };
    metrics.into_iter().filter(|metric| is_cost(metric.value())).collect()
}
