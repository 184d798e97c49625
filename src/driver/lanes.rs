//! A broadcast in which each output partition probes with just one input partition, in order.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::UInt64Array;
use arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result};
use datafusion::physical_plan::empty::EmptyExec;
use futures::{FutureExt, StreamExt, TryFutureExt, stream};

use super::director::{Director, Inputs, Prepared, Stage};
use super::input::panic_error;
use super::replay::{with_column, with_field, without_last_column};
use crate::join::{Choice, Limit, Plan};
use crate::report::Strategy;
use crate::side::{PerSide, Side};
use crate::spill::{Batches, Spilled};

/// The build side, which all lanes share.
#[derive(Clone)]
enum Built {
    Table(Arc<Stage>),
    TooLarge(Spilled),
}

impl Director {
    /// One output partition for each stream of the probe side. Whichever is polled first builds the
    /// first side of `choice`, so each gives its rows whether or not the others ever run.
    pub fn lanes(self, mut choice: Choice, streams: Inputs) -> Vec<Batches> {
        choice.limits[choice.first.other()] = Limit::Never;
        let (build, (built, probes)) = (choice.first, streams.split(choice.first));
        let building = AssertUnwindSafe(self.clone().build_for_lanes(choice, built)).catch_unwind();
        let built =
            building.map(|built| built.map_err(panic_error).flatten().map_err(Arc::new)).boxed().shared();
        let count = probes.len();
        let lane = |(partition, probe): (usize, Batches)| {
            let director = self.for_partition(partition, count);
            let rows = built.clone().map_err(DataFusionError::Shared).map(move |built| match built? {
                Built::Table(stage) => Ok(director.probe_in_order(stage, probe)),
                Built::TooLarge(spilled) if !director.spec.ordered => {
                    let streams = PerSide::with(build, spilled.read(1), vec![probe]);
                    Ok(stream::select_all(director.choose(Choice::build(build, true), streams, None)).boxed())
                }
                Built::TooLarge(spilled) => director.join_and_restore_order((build, spilled), probe),
            });
            rows.try_flatten_stream().boxed()
        };
        probes.into_iter().enumerate().map(lane).collect()
    }

    async fn build_for_lanes(self, choice: Choice, streams: Vec<Batches>) -> Result<Built> {
        let inputs = match self.prepare(&choice, PerSide::with(choice.first, streams, Vec::new())).await? {
            Prepared::Broadcast(stage, _) => return Ok(Built::Table(stage)),
            Prepared::Partitioned(_, inputs) => inputs,
            Prepared::Shuffle(inputs, reason) => {
                self.conclude(Strategy::Partitioned, Some(choice.first), reason);
                self.filters.complete();
                inputs
            }
        };
        let (mut input, _) = inputs.split(choice.first);
        input.spill().await?;
        input.read(|_| false).await?;
        input.into_store().into_spilled().await.map(Built::TooLarge)
    }

    fn probe_in_order(self, stage: Arc<Stage>, probe: Batches) -> Batches {
        let mut workers = self.run(move |director, mut rounds| async move {
            director.probe(stage, vec![probe], &mut rounds).await;
            Ok(None)
        });
        workers.remove(0)
    }

    /// Numbers the probe rows, joins them in whatever order spilling gives, and sorts by the numbers.
    fn join_and_restore_order(self, (build, built): (Side, Spilled), probe: Batches) -> Result<Batches> {
        let (join, side) = (&self.spec.join, build.other());
        let schema = with_field(&self.spec.inputs[side], "row_number", DataType::UInt64);
        let numbered: Plan = Arc::new(EmptyExec::new(Arc::clone(&schema)));
        let mut wider =
            join.with_wider_inputs(PerSide::with(side, numbered, Arc::clone(&join.inputs[build])));
        wider.select(&[join.columns(), vec![Some((side, schema.fields().len() - 1))]].concat());

        let mut end = 0;
        let probe = probe.map(move |batch| {
            let batch = batch?;
            let first = end;
            end += batch.num_rows() as u64;
            with_column(&batch, &schema, Arc::new(UInt64Array::from_iter_values(first..end)))
        });
        let director = self.for_join(wider)?;
        let output = Arc::clone(&director.spec.schema);
        let streams = PerSide::with(build, built.read(1), vec![probe.boxed()]);
        let joined = stream::select_all(director.choose(Choice::build(build, true), streams, None));
        Ok(self
            .sort_by_last_column(&output, joined.boxed())?
            .map(|batch| without_last_column(&batch?))
            .boxed())
    }
}
