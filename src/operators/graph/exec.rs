//! A graph of joins as a plan node.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::projection::{EmbeddedProjection, ProjectionExec, try_embed_projection};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, apply_expression_roots,
};

use super::run::Course;
use crate::driver::costs;
use crate::filters::Inlets;
use crate::graph::JoinGraph;
use crate::join::{Algorithm, Plan, Planning};
use crate::operators::deliver::deliver;
use crate::operators::launch::Launcher;

/// All that the planner settles.
#[derive(Debug, Clone)]
pub(crate) struct Graph {
    pub definition: Arc<JoinGraph>,
    pub planning: Arc<Planning>,
    /// What a join runs as if settings forbid it a broadcast.
    pub otherwise: Algorithm,
    pub inlets: Inlets,
    /// As for a single join.
    pub may_run_apart: bool,
    pub feeds_sort: bool,
}

impl Graph {
    pub fn new(definition: JoinGraph, planning: Arc<Planning>, otherwise: Algorithm) -> Self {
        let (definition, inlets) = (Arc::new(definition), Inlets::default());
        Self { definition, planning, otherwise, inlets, may_run_apart: false, feeds_sort: false }
    }

    pub fn of(plan: &dyn ExecutionPlan) -> Option<&Self> {
        plan.downcast_ref::<JoinGraphExec>().map(|exec| &exec.graph)
    }

    pub fn redefined(&self, change: impl FnOnce(&mut JoinGraph)) -> Self {
        let mut graph = self.clone();
        change(Arc::make_mut(&mut graph.definition));
        graph
    }

    pub fn into_plan(self) -> Plan {
        Arc::new(JoinGraphExec::new(self))
    }
}

/// Joins three or more inputs, in an order that it chooses once it has looked at them: their sizes,
/// whether their keys are unique, and how many partners a row finds. It reads each input once.
///
/// [`OrderJoins`](crate::OrderJoins) creates it. Each partition can be executed once; run a plan again
/// through DataFusion's `reset_plan_states`.
#[derive(Debug)]
pub struct JoinGraphExec {
    pub(super) graph: Graph,
    /// Set once the order is chosen.
    pub(super) course: Arc<OnceLock<Course>>,
    pub(super) metrics: ExecutionPlanMetricsSet,
    properties: Arc<PlanProperties>,
    launcher: Launcher,
}

impl JoinGraphExec {
    fn new(graph: Graph) -> Self {
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&graph.definition.schema)),
            Partitioning::UnknownPartitioning(graph.planning.partitions),
            EmissionType::Both,
            Boundedness::Bounded,
        ));
        let (course, metrics, launcher) = Default::default();
        Self { graph, course, metrics, properties, launcher }
    }
}

impl EmbeddedProjection for JoinGraphExec {
    fn with_projection(&self, kept: Option<Vec<usize>>) -> Result<Self> {
        let Some(kept) = kept else { return Ok(Self::new(self.graph.clone())) };
        let schema = Arc::new(self.schema().project(&kept)?);
        Ok(Self::new(self.graph.redefined(|graph| {
            (graph.output, graph.schema) = (kept.iter().map(|index| graph.output[*index]).collect(), schema);
        })))
    }
}

impl DisplayAs for JoinGraphExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        crate::operators::display::write(
            self.name(),
            &self.fields(format == DisplayFormatType::TreeRender),
            format,
            f,
        )
    }
}

impl ExecutionPlan for JoinGraphExec {
    fn name(&self) -> &str {
        "JoinGraphExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.graph.definition.inputs.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.graph.definition.inputs.len()]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let tests = self.graph.definition.operands().map(|operand| Arc::clone(&operand.expr));
        apply_expression_roots(tests.chain(self.dynamic_expressions_produced()), f)
    }

    fn dynamic_expressions_produced(&self) -> Vec<PhysicalExprRef> {
        (0..self.graph.definition.inputs.len()).flat_map(|input| self.graph.inlets.on(input)).collect()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(self.graph.redefined(|graph| graph.inputs = children).into_plan())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = self.launcher.launch(self.name(), partition, || self.start(&context))?;
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        Ok(deliver(rows, self.schema(), context.session_config().batch_size(), None, metrics))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut metrics = self.metrics.clone_inner();
        let joins = self.course.get().into_iter().flat_map(Course::joins);
        metrics.extend(joins.flat_map(|step| costs(step.join.stats.metrics())));
        Some(metrics)
    }

    fn try_swapping_with_projection(&self, projection: &ProjectionExec) -> Result<Option<Plan>> {
        if self.graph.definition.folding.is_some() {
            Ok(None)
        } else {
            try_embed_projection(projection, self)
        }
    }
}
