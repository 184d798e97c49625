//! What a join records as it runs.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use datafusion::common::Result;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricValue, MetricsSet};
use parking_lot::Mutex;

use crate::kernel::{JoinSpec, Tally};
use crate::report::Strategy;
use crate::salt::{KeySketch, Salting, is_copy};
use crate::side::{PerSide, Side};
use crate::size::Size;
use crate::spill::Meter;

/// The strategy that ran.
#[derive(Debug, Clone)]
pub(crate) struct Outcome {
    pub strategy: Strategy,
    pub build: Option<Side>,
    pub reason: String,
}

/// Facts that are set once, or once a batch.
#[derive(Debug, Default)]
pub(crate) struct Facts {
    pub outcome: Option<Outcome>,
    pub inputs: PerSide<Size>,
    /// Rows that a `ReplicateExec` added to the inputs.
    pub copies: PerSide<usize>,
    /// The input rows that each partition has handled.
    pub partition_rows: Vec<usize>,
    /// The join's salt, or why it has none, if it chose to shuffle while running.
    pub salting: Option<Salting>,
    /// The record of the join beneath that shuffle.
    pub shuffled: Option<Arc<Stats>>,
}

impl Facts {
    pub fn add_rows(&mut self, partition: usize, rows: usize) {
        self.partition_rows.resize(self.partition_rows.len().max(partition + 1), 0);
        self.partition_rows[partition] += rows;
    }
}

/// Shared by all partitions of one operator. Holds no data of the join but a sample of its keys.
#[derive(Debug, Default)]
pub(crate) struct Stats {
    pub metrics: ExecutionPlanMetricsSet,
    pub tally: Arc<Tally>,
    pub facts: Mutex<Facts>,
    pub sketches: PerSide<Mutex<KeySketch>>,
    meters: PerSide<Mutex<Meter>>,
}

/// What to note about each batch of one input.
#[derive(Clone)]
pub(crate) struct Tap {
    pub side: Side,
    /// Set for a join that is pinned to this partition.
    pub partition: Option<usize>,
    /// The column of salts, if there is one.
    pub salt: Option<usize>,
    /// Set if keys are to be sampled.
    pub sketch: Option<Arc<JoinSpec>>,
}

impl Stats {
    pub fn record(&self, tap: &Tap, batch: &RecordBatch) -> Result<()> {
        // Once a broadcast is settled, the bytes that stream past it are only for show.
        let settled = tap.partition.is_none() && tap.sketch.is_none() && self.facts.lock().outcome.is_some();
        let mut meter = self.meters[tap.side].lock();
        meter.is_rough = settled;
        let (size, _) = meter.measure(batch);
        drop(meter);
        if let Some(spec) = &tap.sketch {
            let keys = spec.keys.columns(tap.side, batch)?;
            self.sketches[tap.side].lock().add(&keys, size)?;
        }
        let salts = tap.salt.map(|salt| batch.column(salt).as_primitive::<UInt32Type>());
        let copies =
            salts.map_or(0, |salts| salts.values().iter().filter(|salt| is_copy(**salt, tap.side)).count());
        let mut facts = self.facts.lock();
        facts.inputs[tap.side] += size;
        facts.copies[tap.side] += copies;
        tap.partition.inspect(|partition| facts.add_rows(*partition, size.rows));
        Ok(())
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
