//! Moving a filter from a node to its children, by the positions of its columns.
//!
//! DataFusion does this by name, and so picks the wrong column wherever two share one.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{DynamicFilterPhysicalExpr, cast};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::filter_pushdown::{FilterPushdownPhase, PushedDown};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};

use crate::graph::{JoinGraph, Role};
use crate::join::{JoinDefinition, Plan, column, has_expr, replace_columns};
use crate::operators::{Graph, Join, NarrowExec};
use crate::side::Side;

/// For each child of `node`, the filter in terms of that child's columns, if it may be applied there.
pub(super) fn route(
    node: &Plan,
    filter: &PhysicalExprRef,
    phase: FilterPushdownPhase,
    options: &ConfigOptions,
) -> Result<Vec<Option<PhysicalExprRef>>> {
    let children = node.children();
    if node.fetch().is_some() {
        return Ok(vec![None; children.len()]);
    }
    if let Some(join) = Join::of(node.as_ref()) {
        return through_join(&join.definition, &join.columns(), filter);
    }
    if let Some(graph) = Graph::of(node.as_ref()) {
        return through_graph(&graph.definition, filter);
    }
    if node.is::<HashJoinExec>()
        && let Some(join) = JoinDefinition::of_stock(node)?
    {
        return through_join(&join, &join.columns(), filter);
    }
    let same_place = |child: &Plan| substitute(filter, |index| Some(column(&child.schema(), index)));
    if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        return Ok(vec![substitute(filter, |index| Some(Arc::clone(&projection.expr()[index].expr)))?]);
    }
    if node.is::<NarrowExec>() {
        let (wide, narrow) = (children[0].schema(), node.schema());
        // Only at a scan are the values sure to fit the narrow type, and only dynamic filters get there.
        let as_narrow = |index: usize| {
            let (column, data_type) = (column(&wide, index), narrow.field(index).data_type());
            let is_sure = phase == FilterPushdownPhase::Post || wide.field(index).data_type() == data_type;
            is_sure.then(|| cast(column, &wide, data_type.clone()).ok()).flatten()
        };
        return Ok(vec![substitute(filter, as_narrow)?]);
    }
    if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        let groups = aggregate.group_expr();
        // A grouping set that leaves a key out makes one group of all its values.
        let is_in_all_sets =
            |index: usize| groups.groups().iter().all(|nulls| nulls.get(index) == Some(&false));
        let key = |index: usize| groups.expr().get(index).filter(|_| is_in_all_sets(index));
        return Ok(vec![substitute(filter, |index| key(index).map(|(key, _)| Arc::clone(key)))?]);
    }
    if let Some(kept) = node.downcast_ref::<FilterExec>().and_then(|stock| stock.projection().as_ref()) {
        return Ok(vec![substitute(filter, |index| Some(column(&children[0].schema(), kept[index])))?]);
    }
    if node.is::<UnionExec>() || node.is::<InterleaveExec>() {
        return children.into_iter().map(same_place).collect();
    }
    // Any other node says for itself whether the filter may pass.
    let answers =
        node.gather_filters_for_pushdown(phase, vec![Arc::clone(filter)], options)?.parent_filters();
    let moved = children.into_iter().zip(answers).map(|(child, mut answer)| {
        let Some(answer) = answer.pop().filter(|answer| matches!(answer.discriminant, PushedDown::Yes))
        else {
            return Ok(None);
        };
        if child.schema().fields() == node.schema().fields() {
            return same_place(child);
        }
        Ok((names_are_unique(node, filter) && names_are_unique(child, &answer.predicate))
            .then_some(answer.predicate))
    });
    moved.collect()
}

fn through_join(
    join: &JoinDefinition,
    columns: &[Option<(Side, usize)>],
    filter: &PhysicalExprRef,
) -> Result<Vec<Option<PhysicalExprRef>>> {
    let emit = join.emit();
    let is_dynamic = filter.exists(|node| Ok(node.is::<DynamicFilterPhysicalExpr>()))?;
    let to_side = |side: Side| {
        // Dropping a row of this side early must not make a row of the other come out unmatched.
        if emit.preserves(side.other()) {
            return Ok(None);
        }
        let source = |index: usize| match columns[index]? {
            (owner, index) if owner == side => Some(index),
            // Rows whose key fails can only match rows that fail too. The logical optimizer has
            // made use of that for the filters that it saw.
            (owner, index) => join.twin(owner, index).filter(|_| is_dynamic && !emit.preserves(side)),
        };
        substitute(filter, |index| Some(column(&join.inputs[side].schema(), source(index)?)))
    };
    Side::BOTH.into_iter().map(to_side).collect()
}

fn through_graph(graph: &JoinGraph, filter: &PhysicalExprRef) -> Result<Vec<Option<PhysicalExprRef>>> {
    let is_dynamic = filter.exists(|node| Ok(node.is::<DynamicFilterPhysicalExpr>()))?;
    let sources = graph.sources();
    let to_input = |(input, plan): (usize, &Plan)| {
        let source = |index: usize| {
            let own = graph.source_of(index).filter(|_| graph.nodes[input].role == Role::Inner)?;
            let twins =
                std::iter::once_with(|| if is_dynamic { graph.twins(own) } else { Vec::new() }).flatten();
            let (_, at) =
                [own].into_iter().chain(twins).map(|own| sources[own]).find(|(owner, _)| *owner == input)?;
            Some(column(&plan.schema(), at))
        };
        substitute(filter, source)
    };
    graph.inputs.iter().enumerate().map(to_input).collect()
}

/// The filter with each column replaced by its source, if it has columns and all have a source
/// that gives the same value each time.
fn substitute(
    filter: &PhysicalExprRef,
    source: impl Fn(usize) -> Option<PhysicalExprRef>,
) -> Result<Option<PhysicalExprRef>> {
    let mut is_complete = !collect_columns(filter).is_empty();
    let moved = replace_columns(filter, |column| {
        let source = source(column.index()).filter(|source| !is_volatile(source));
        is_complete &= source.is_some();
        Ok(source.unwrap_or_else(|| Arc::new(column.clone())))
    })?;
    Ok(is_complete.then_some(moved))
}

/// Whether `node` has just one column with the name of each column of the filter.
pub(super) fn names_are_unique(node: &Plan, filter: &PhysicalExprRef) -> bool {
    let schema = node.schema();
    let count = |name: &str| schema.fields().iter().filter(|field| field.name() == name).count();
    collect_columns(filter).iter().all(|column| count(column.name()) == 1)
}

/// Whether a leaf may be offered filters. One that computes a volatile column would compute it
/// once for the filter, and again for its output.
pub(super) fn may_filter(leaf: &Plan) -> Result<bool> {
    has_expr(leaf, |expr| expr.is_volatile_node()).map(|is_volatile| !is_volatile)
}
