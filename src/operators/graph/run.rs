//! Running a graph: survey the inputs, choose an order, and run that on single joins.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::metrics::{MetricBuilder, SpillMetrics};
use futures::{FutureExt, StreamExt, TryFutureExt, stream};
use parking_lot::Mutex;

use super::exec::{Graph, JoinGraphExec};
use crate::driver::{Findings, Survey, panic_error};
use crate::graph::{Assembly, Order, Step, best_order};
use crate::join::{Choice, Estimate, Limit, Plan, PlannedStrategy, Planning};
use crate::kernel::batch_of;
use crate::operators::join::Join;
use crate::operators::launch::{as_placed, lazily};
use crate::side::{PerSide, Side};
use crate::size::Size;
use crate::spill::{Batches, Budget, join_context};

/// What came of the survey.
#[derive(Debug)]
pub(super) enum Course {
    Joined(Order, Vec<Planned>),
    /// This input proved empty.
    Void(usize),
}

impl Course {
    pub fn joins(&self) -> &[Planned] {
        match self {
            Course::Joined(_, joins) => joins,
            Course::Void(_) => &[],
        }
    }
}

/// One join of an order. It has the join's records, but keeps no input alive.
#[derive(Debug)]
pub(super) struct Planned {
    pub join: Join,
    pub order: Order,
}

impl Graph {
    /// The tree of single joins, and each of them from the bottom up.
    pub(super) fn assemble(
        &self,
        order: &Order,
        inputs: &[Plan],
        sizes: &[Estimate],
    ) -> Result<(Plan, Vec<Planned>)> {
        let mut joins = Vec::new();
        let plan = Assembly::new(&self.definition).plan(order, inputs, &mut |step| {
            let (order, join) = (step.order.clone(), self.join(step, sizes));
            let mut record = join.clone();
            record.definition.inputs =
                join.definition.input_schemas().map(|schema| Arc::new(EmptyExec::new(schema)) as _);
            joins.push(Planned { join: record, order });
            join.into_plan()
        })?;
        Ok((plan, joins))
    }

    fn join(&self, Step { definition, folding, parts, .. }: Step, sizes: &[Estimate]) -> Join {
        let estimate = |side: Side| {
            let size = Size::of(&definition.inputs[side].schema(), parts[side].rows as usize);
            let expected = Estimate { size: Some(size), exact: false };
            parts[side].inputs.only().map_or(expected, |input| sizes[input])
        };
        let planning = Planning { estimates: PerSide::from_fn(estimate), ..Planning::clone(&self.planning) };
        let limit = match definition.condition.can_shuffle() {
            true => Limit::observed(&planning.config).max(Limit::planned(&planning.config)),
            false => Limit::Memory,
        };
        let choice = Choice {
            first: planning.smaller_side(),
            limits: PerSide::new(limit, limit),
            otherwise: self.otherwise,
        };
        let mut join = Join::new(definition, PlannedStrategy::Adaptive(choice), planning);
        join.folding = folding.map(Arc::new);
        join
    }
}

impl JoinGraphExec {
    /// The streams of all partitions. Whichever is polled first makes the survey.
    pub(super) fn start(&self, context: &Arc<TaskContext>) -> Result<Vec<Batches>> {
        let Graph { definition, planning, inlets, may_run_apart, feeds_sort, .. } = self.graph.clone();
        let own_context = join_context(context, planning.config.machine_memory)?;
        let budget = Budget::open(
            self.name(),
            &own_context,
            MetricBuilder::new(&self.metrics).global_gauge("peak_mem_used"),
        );
        let streams = definition.inputs.iter().map(|input| lazily(input, context)).collect();
        let (partitions, spills) = (planning.partitions, SpillMetrics::new(&self.metrics, 0));
        let survey = Survey::try_new((definition, inlets, planning), streams, &own_context, budget, &spills)?;

        let (graph, course) = (self.graph.clone(), Arc::clone(&self.course));
        let time = MetricBuilder::new(&self.metrics).subset_time("survey_time", 0);
        let starting = async move {
            let _timer = time.timer();
            let Findings { facts, sizes, replays } = match survey.run().await? {
                Ok(findings) => findings,
                Err(empty) => {
                    course.get_or_init(|| Course::Void(empty));
                    return Ok(Vec::new());
                }
            };
            let (order, _) = best_order(&graph.definition, &facts);
            let (plan, joins) = graph.assemble(&order, &replays, &sizes)?;
            course.get_or_init(|| Course::Joined(order, joins));
            let start = |partition| Ok(Mutex::new(Some(plan.execute(partition, Arc::clone(&own_context))?)));
            (0..partitions).map(start).collect::<Result<Vec<_>>>()
        };
        let started = AssertUnwindSafe(starting).catch_unwind();
        let started =
            started.map(|started| started.map_err(panic_error).flatten().map(Arc::new).map_err(Arc::new));
        let started = started.boxed().shared();
        let partition = |partition: usize| {
            let rows = started.clone().map_err(DataFusionError::Shared).map_ok(move |streams| {
                stream::iter(streams.get(partition).and_then(|rows| rows.lock().take())).flatten()
            });
            let schema = self.schema();
            let with_schema = move |batch: Result<RecordBatch>| {
                batch.and_then(|batch| batch_of(&schema, batch.columns().to_vec(), batch.num_rows()))
            };
            rows.try_flatten_stream().map(with_schema).boxed()
        };
        Ok(as_placed(
            (0..partitions).map(partition).collect(),
            self.schema(),
            may_run_apart,
            feeds_sort,
            context,
        ))
    }
}
