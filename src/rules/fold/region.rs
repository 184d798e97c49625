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

use super::demand::{Carried, Demand, Want, can_move};
use crate::fold::{Folding, Merge, Output};
use crate::join::{JoinDefinition, Plan, PlannedStrategy, column, project};
use crate::operators::{Join, NarrowExec};
use crate::side::{PerSide, Side};

/// Whether the node only moves batches about.
fn passes_batches(plan: &Plan) -> bool {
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
    let Some(join) = Join::of(plan.as_ref()) else {
        let passes = passes_batches(plan)
            || plan.is::<FilterExec>()
            || plan.is::<ProjectionExec>()
            || plan.is::<NarrowExec>();
        return passes && reaches_a_join(plan.children()[0]);
    };
    let condition = &join.definition.condition;
    let keys = condition.key_pairs().into_iter().flat_map(<[_; 2]>::from);
    !matches!(join.strategy, PlannedStrategy::Lanes(_) | PlannedStrategy::Copartitioned(_))
        && join.folding.is_none()
        && !condition.is_null_aware()
        && keys
            .chain(condition.filter.iter().map(|filter| Arc::clone(filter.expression())))
            .all(|expr| can_move(&expr))
}

/// The same rows, perhaps folded, with the columns of `demand` and a weight.
pub(super) fn weighted(plan: &Plan, demand: &Demand) -> Result<Option<Plan>> {
    if !reaches_a_join(plan) {
        return Ok(None);
    }
    if let Some(join) = Join::of(plan.as_ref()) {
        return folding_join(join, demand);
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

fn schema_of(demand: &Demand, before: &Schema) -> Arc<Schema> {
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
    let weighted = PerSide::try_from_fn(|side| weigh_input(&mut definition, side, &mut outputs, demand))?;
    let folding = Folding { outputs, weighted, schema };
    folding.narrow(&mut definition);
    join.folding_as(definition, folding).into_plan().map(Some)
}

/// Makes one input give folded rows too, if it can, and has the join's columns follow.
fn weigh_input(
    join: &mut JoinDefinition,
    side: Side,
    outputs: &mut [Output],
    demand: &Demand,
) -> Result<bool> {
    let input = Arc::clone(&join.inputs[side]);
    if !reaches_a_join(&input) {
        return Ok(false);
    }
    let (schema, tested) = (input.schema(), join.condition.columns(side));
    let own = outputs.iter_mut().zip(&demand.0).filter_map(|(output, carried)| {
        output.source.as_mut().filter(|(owner, _)| *owner == side).map(|(_, index)| (index, carried))
    });
    let own: Vec<(&mut usize, &Carried)> = own.collect();
    let needed = own.iter().filter(|(_, carried)| carried.merge == Merge::Needed).map(|(index, _)| **index);
    let needed = tested.iter().copied().chain(needed).map(|column| Carried {
        column,
        merge: Merge::Needed,
        data_type: schema.field(column).data_type().clone(),
    });
    let moved = |index: usize, carried: &Carried| Carried { column: index, ..carried.clone() };
    let mut below = Demand(Vec::new());
    for carried in needed.chain(own.iter().map(|(index, carried)| moved(**index, carried))) {
        if !below.0.contains(&carried) {
            below.0.push(carried);
        }
    }
    let Some(input) = weighted(&input, &below)? else { return Ok(false) };
    for (index, carried) in own {
        let carried = moved(*index, carried);
        *index = below.0.iter().position(|own| *own == carried).unwrap_or(*index);
    }
    join.inputs[side] = input;
    let inputs = join.input_schemas();
    join.condition.move_columns(side, &inputs, |index| tested.partition_point(|own| *own < index))?;
    Ok(true)
}
