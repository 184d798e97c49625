//! Rebuilding the nodes between an aggregate and its joins, so that they pass weights up.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::demand::{Carried, Demand, Want};
use super::shuffle::Shuffled;
use crate::fold::{Folding, Merge, Output};
use crate::graph::{GraphFolding, InputSet, JoinGraph};
use crate::join::{JoinDefinition, Plan, PlannedStrategy, can_move, column, project};
use crate::operators::{Graph, Join, NarrowExec};
use crate::side::{PerSide, Side};

/// Whether the node only moves batches about.
pub(super) fn passes_batches(plan: &Plan) -> bool {
    let repartition = plan.downcast_ref::<RepartitionExec>();
    repartition.is_some_and(|node| matches!(node.partitioning(), Partitioning::RoundRobinBatch(_)))
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<CooperativeExec>()
}

/// Whether the rows of `plan` come from a join that can fold, through nodes that can pass weights.
pub(super) fn reaches_a_join(plan: &Plan) -> bool {
    if plan.fetch().is_some() {
        return false;
    }
    if let Some(graph) = Graph::of(plan.as_ref()) {
        return graph.definition.folding.is_none();
    }
    let Some(join) = Join::of(plan.as_ref()) else {
        let passes = passes_batches(plan)
            || plan.is::<FilterExec>()
            || plan.is::<ProjectionExec>()
            || plan.is::<NarrowExec>();
        return passes && reaches_a_join(plan.children()[0]);
    };
    let condition = &join.definition.condition;
    join.ordered_side().is_none()
        && join.folding.is_none()
        && !condition.is_null_aware()
        && condition.exprs().iter().all(can_move)
}

/// The same rows, perhaps folded, with the columns of `demand` and a weight.
pub(super) fn weighted(plan: &Plan, demand: &Demand) -> Result<Option<Plan>> {
    if !reaches_a_join(plan) {
        return Ok(None);
    }
    if let Some(join) = Join::of(plan.as_ref()) {
        return folding_join(join, demand);
    }
    if let Some(graph) = Graph::of(plan.as_ref()) {
        let definition = Arc::new(folding_graph(JoinGraph::clone(&graph.definition), demand)?);
        return Ok(Some(Graph { definition, ..graph.clone() }.into_plan()));
    }
    let input = plan.children()[0];
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        return through(plan, demand, |index| Arc::clone(&projection.expr()[index].expr), None);
    }
    if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        let source = |index: usize| {
            column(&input.schema(), filter.projection().as_ref().map_or(index, |kept| kept[index]))
        };
        return through(plan, demand, source, Some(filter));
    }
    if plan.is::<NarrowExec>() {
        return narrowed(plan, demand);
    }
    weighted(input, demand)?
        .map(|input| replace_children_if_necessary(Arc::clone(plan), vec![input]))
        .transpose()
}

/// For a projection or a filter, whose output columns are `source` of its input.
fn through(
    plan: &Plan,
    demand: &Demand,
    source: impl Fn(usize) -> PhysicalExprRef,
    filter: Option<&FilterExec>,
) -> Result<Option<Plan>> {
    let input = plan.children()[0];
    let wants = demand.0.iter().map(|carried| carried.want(source(carried.column), &input.schema()));
    let wants = wants.chain(filter.map(|filter| Ok(Want::needed(Arc::clone(filter.predicate())))));
    let Some((mut input, mut exprs)) = Demand::meet(input, wants.collect::<Result<_>>()?)? else {
        return Ok(None);
    };
    if let Some((filter, predicate)) = filter.zip(exprs.pop_if(|_| filter.is_some())) {
        input =
            Arc::new(FilterExecBuilder::new(predicate, input).with_batch_size(filter.batch_size()).build()?);
    }
    let (before, after) = (plan.schema(), input.schema());
    let names = demand.0.iter().map(|carried| before.field(carried.column).name().clone());
    let weight = (column(&after, after.fields().len() - 1), Folding::weight_field().name().clone());
    project(input, exprs.into_iter().zip(names).chain([weight]).collect()).map(Some)
}

fn narrowed(plan: &Plan, demand: &Demand) -> Result<Option<Plan>> {
    let (input, narrow) = (plan.children()[0], plan.schema());
    let as_wide = |carried: &Carried| match carried.data_type == *narrow.field(carried.column).data_type() {
        true => {
            Carried { data_type: input.schema().field(carried.column).data_type().clone(), ..carried.clone() }
        }
        false => carried.clone(),
    };
    let input = weighted(input, &Demand(demand.0.iter().map(as_wide).collect()))?;
    Ok(input.map(|input| Arc::new(NarrowExec::new(input, schema_of(demand, &narrow))) as _))
}

pub(super) fn schema_of(demand: &Demand, before: &Schema) -> Arc<Schema> {
    let field = |carried: &Carried| {
        let field = before.field(carried.column).clone().with_data_type(carried.data_type.clone());
        // A sum that was multiplied by a function is nullable.
        if carried.merge == Merge::Sum { field.with_nullable(true) } else { field }
    };
    let fields: Vec<Field> = demand.0.iter().map(field).chain([Folding::weight_field()]).collect();
    Arc::new(Schema::new_with_metadata(fields, before.metadata().clone()))
}

fn folding_join(join: &Join, demand: &Demand) -> Result<Option<Plan>> {
    let (sources, schema) = (join.definition.columns(), schema_of(demand, &*join.definition.schema()?));
    let mut outputs: Vec<Output> = demand
        .0
        .iter()
        .map(|carried| Output { source: sources[carried.column], merge: carried.merge })
        .collect();
    if outputs.iter().any(|output| output.source.is_none() && output.merge != Merge::Needed) {
        return Ok(None);
    }
    let mut definition = JoinDefinition { projection: None, ..join.definition.clone() };
    let weighted = PerSide::try_from_fn(|side| {
        let is_shuffled = matches!(join.strategy, PlannedStrategy::Copartitioned(_));
        let shuffled = Shuffled { salt: join.salt(side), repeats: join.known[side].repeats() };
        let rebuild = |input: &Plan, demand: &Demand| {
            if is_shuffled { shuffled.weighted(input, demand) } else { weighted(input, demand) }
        };
        weigh_input(&mut definition, side, (&mut outputs, demand), rebuild)
    })?;
    let folding = Folding { outputs, weighted, schema };
    folding.narrow(&mut definition);
    let mut join = join.redefined(definition);
    join.folding = Some(Arc::new(folding));
    join.into_plan().map(Some)
}

/// Makes one input give folded rows too, if it can, and has the join's columns follow.
fn weigh_input(
    join: &mut JoinDefinition,
    side: Side,
    (outputs, demand): (&mut [Output], &Demand),
    rebuild: impl Fn(&Plan, &Demand) -> Result<Option<Plan>>,
) -> Result<bool> {
    let input = Arc::clone(&join.inputs[side]);
    let tested = join.condition.columns(side);
    let own = outputs.iter_mut().zip(&demand.0).filter_map(|(output, carried)| {
        let (_, index) = output.source.as_mut().filter(|(owner, _)| *owner == side)?;
        Some((Carried { column: *index, ..carried.clone() }, index))
    });
    let (given, places): (Vec<Carried>, Vec<&mut usize>) = own.unzip();
    let mut below = Demand::of_input(&tested, &given, &input.schema());
    let Some(input) = rebuild(&input, &below)? else { return Ok(false) };
    places.into_iter().zip(&given).for_each(|(index, carried)| *index = below.place(carried));
    join.inputs[side] = input;
    let inputs = join.input_schemas();
    join.condition.move_columns(side, &inputs, |index| tested.partition_point(|own| *own < index))?;
    Ok(true)
}

fn folding_graph(mut graph: JoinGraph, demand: &Demand) -> Result<JoinGraph> {
    graph.output = demand.0.iter().map(|carried| graph.output[carried.column]).collect();
    graph.schema = schema_of(demand, &graph.schema);
    let mut folding = GraphFolding {
        merges: demand.0.iter().map(|carried| carried.merge).collect(),
        weighted: InputSet::default(),
    };
    for (number, input) in graph.inputs.clone().iter().enumerate().filter(|(_, input)| reaches_a_join(input))
    {
        let (sources, tested) = (graph.sources(), graph.tested(number));
        let given = graph.output.iter().zip(&demand.0).map(|(column, carried)| {
            let (owner, column) = sources[*column];
            (owner == number).then(|| Carried { column, ..carried.clone() })
        });
        let given: Vec<Option<Carried>> = given.collect();
        let mut below =
            Demand::of_input(&tested, &given.iter().flatten().cloned().collect::<Vec<_>>(), &input.schema());
        let Some(input) = weighted(input, &below)? else { continue };
        let places: Vec<usize> =
            given.iter().map(|own| own.as_ref().map_or(0, |own| below.place(own))).collect();
        graph.replace_input(
            number,
            input,
            |column| tested.partition_point(|own| *own < column),
            |output| places[output],
        )?;
        folding.weighted = folding.weighted | InputSet::of(number);
    }
    Ok(JoinGraph { folding: Some(folding), ..graph })
}
