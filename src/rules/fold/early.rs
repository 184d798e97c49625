//! Computing an aggregate's argument beneath the joins, where it has the columns of one input only.
//! Rows can then be folded whatever those columns hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::projection::ProjectionExec;

use super::region::reaches_a_join;
use crate::graph::{JoinGraph, Role};
use crate::join::{Plan, PlannedStrategy, can_fail, can_move, column, columns_of, project, replace_columns};
use crate::operators::{Graph, Join};
use crate::side::Side;

const NAME: &str = "argument";

/// `plan` with `expr`, which can't fail, as one more column; `None` unless that moves it beneath a join.
pub(super) fn computed_early(plan: &Plan, expr: &PhysicalExprRef) -> Result<Option<Plan>> {
    if !reaches_a_join(plan) {
        return Ok(None);
    }
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let inner = replace_columns(expr, |old| Ok(Arc::clone(&projection.expr()[old.index()].expr)))?;
        let is_plain = !can_fail(&inner, &projection.input().schema()) && can_move(&inner);
        let Some(input) = is_plain.then(|| computed_early(projection.input(), &inner)).transpose()?.flatten()
        else {
            return Ok(None);
        };
        let columns = projection.expr().iter().map(|own| (Arc::clone(&own.expr), own.alias.clone()));
        let last = column(&input.schema(), projection.input().schema().fields().len());
        return project(input, columns.chain([(last, NAME.to_owned())]).collect()).map(Some);
    }
    if let Some(graph) = Graph::of(plan.as_ref()) {
        let definition = in_graph(JoinGraph::clone(&graph.definition), expr)?;
        return Ok(definition
            .map(|definition| Graph { definition: Arc::new(definition), ..graph.clone() }.into_plan()));
    }
    let Some(join) =
        Join::of(plan.as_ref()).filter(|join| !matches!(join.strategy, PlannedStrategy::Copartitioned(_)))
    else {
        return Ok(None);
    };
    let (sources, mut inputs) = (join.definition.columns(), join.definition.inputs.clone());
    let sides = sources.iter().map(|source| source.map(|(side, at)| (side as usize, at)));
    let Some((side, input)) = on_its_input(expr, &sides.collect::<Vec<_>>(), &plan.children())? else {
        return Ok(None);
    };
    let side = Side::BOTH[side];
    if join.definition.emit().pads(side) {
        return Ok(None);
    }
    let added = Some((side, inputs[side].schema().fields().len()));
    inputs[side] = input;
    let mut definition = join.definition.with_wider_inputs(inputs);
    definition.select(&[sources, vec![added]].concat());
    join.redefined(definition).into_plan().map(Some)
}

fn in_graph(mut graph: JoinGraph, expr: &PhysicalExprRef) -> Result<Option<JoinGraph>> {
    let all = graph.sources();
    let sources: Vec<_> = graph.output.iter().map(|column| Some(all[*column])).collect();
    let found = on_its_input(expr, &sources, &graph.inputs.iter().collect::<Vec<_>>())?;
    let Some((number, input)) = found.filter(|(number, _)| graph.nodes[*number].role == Role::Inner) else {
        return Ok(None);
    };
    let added = Arc::clone(&input.schema().fields()[graph.inputs[number].schema().fields().len()]);
    graph.replace_input(number, input, |column| column, |output| sources[output].map_or(0, |(_, at)| at))?;
    graph.output.push(graph.first_column(number + 1) - 1);
    let fields = [&graph.schema.fields()[..], &[added]].concat();
    graph.schema = Arc::new(Schema::new_with_metadata(fields, graph.schema.metadata().clone()));
    Ok(Some(graph))
}

/// The one input that has the expression's columns, by number, and that input with it as a last column.
fn on_its_input(
    expr: &PhysicalExprRef,
    sources: &[Option<(usize, usize)>],
    inputs: &[&Plan],
) -> Result<Option<(usize, Plan)>> {
    let owners: BTreeSet<_> =
        collect_columns(expr).iter().map(|own| sources[own.index()].map(|(input, _)| input)).collect();
    let Some(Some(number)) = owners.first().copied().filter(|_| owners.len() == 1) else { return Ok(None) };
    let (input, schema) = (inputs[number], inputs[number].schema());
    let own = replace_columns(expr, |old| Ok(column(&schema, sources[old.index()].map_or(0, |(_, at)| at))))?;
    let wider = match computed_early(input, &own)? {
        Some(wider) => wider,
        None => project(Arc::clone(input), [columns_of(&schema), vec![(own, NAME.to_owned())]].concat())?,
    };
    Ok(Some((number, wider)))
}
