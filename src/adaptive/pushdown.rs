//! Passing filters through a join, and placing the join's own.
//!
//! DataFusion moves a filter from node to node by column name, which picks the wrong column where
//! two share a name. We map by position, and send a filter only where names stay unambiguous.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{NullEquality, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter_pushdown::{
    ChildFilterDescription, FilterDescription, FilterPushdownPhase, PushedDownPredicate,
};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::dynamic_filter::DynamicFilters;
use super::exec::{Join, as_join};
use super::key_filter::KeyFilterExec;
use crate::columns::replace_columns;
use crate::kernel::{Emit, JoinSpec};
use crate::side::{PerSide, Side};

impl Join {
    pub(super) fn gather_filters(
        &self,
        phase: FilterPushdownPhase,
        filters: &[PhysicalExprRef],
        pinned: bool,
        options: &ConfigOptions,
    ) -> Result<FilterDescription> {
        let (spec, emit) = (self.spec()?, Emit::of(*self.definition.join_type()));
        let dynamic = phase == FilterPushdownPhase::Post;
        let mut description = FilterDescription::new();
        for side in Side::BOTH {
            let child = self.child(side);
            // Dropping a row of this side early must not make a padded row of the other appear.
            let open = !emit.preserves(side.other()) && self.definition.fetch().is_none();
            let mut moved = Vec::new();
            for filter in filters {
                let filter =
                    if open { move_to(side, filter, &spec, dynamic && !emit.preserves(side))? } else { None };
                moved.push(
                    filter.filter(|filter| travels_safely(child, &names(std::slice::from_ref(filter)))),
                );
            }
            let mut filters = describe(moved, child)?;
            let wanted = dynamic
                && options.optimizer.enable_join_dynamic_filter_pushdown
                && !(pinned || self.policy.config.diagnostics || self.definition.null_aware)
                && self.definition.null_equality() == NullEquality::NullEqualsNothing
                && self.filters.0[side].is_none()
                && self.may_probe(side)
                && !emit.preserves(side);
            // A computed key could fail on a row that would never have reached the join.
            let plain = spec.keys[side].iter().all(|key| cannot_fail(key, &spec.inputs[side]));
            if wanted && plain && travels_safely(child, &names(&spec.keys[side])) {
                filters = filters.with_self_filter(Arc::new(DynamicFilterPhysicalExpr::new(
                    spec.keys[side].clone(),
                    lit(true),
                )));
            }
            description = description.with_child(filters);
        }
        Ok(description)
    }

    /// The definition and the filters of the join once it knows which of its own filters, one a
    /// side at most, were taken up beneath it. `None` if it offered none.
    pub(super) fn adopt_filters(
        &self,
        offered: &[Vec<PushedDownPredicate>],
    ) -> Result<Option<(Arc<HashJoinExec>, DynamicFilters)>> {
        if offered.iter().all(Vec::is_empty) {
            return Ok(None);
        }
        let mut filters = self.filters.clone();
        let mut children = PerSide::from_fn(|side| Arc::clone(self.child(side)));
        for (side, offered) in Side::BOTH.into_iter().zip(offered) {
            let Some(PushedDownPredicate { predicate, .. }) = offered.first() else { continue };
            if let Some(key_filter) = children[side].downcast_ref::<KeyFilterExec>() {
                children[side] = key_filter.beneath(predicate);
            }
            // A scan that only prunes by a filter says that it didn't take it, so look for ourselves.
            if is_held(&children[side], predicate) {
                filters.0[side] = Arc::downcast(Arc::clone(predicate) as _).ok();
            }
        }
        let definition =
            self.definition.builder().with_new_children(vec![children.left, children.right])?.build()?;
        Ok(Some((Arc::new(definition), filters)))
    }

    /// Whether the other side is at all likely to be broadcast. Even an empty filter costs a scan
    /// some time for each file.
    fn may_probe(&self, side: Side) -> bool {
        let estimates = self.policy.estimates;
        let surely_built = side == self.policy.first && estimates.left.exact && estimates.right.exact;
        self.policy.limits[side.other()].is_some() && !surely_built
    }
}

/// The filter in terms of the columns of `side`, if it has them all. With `twins`, a key of the
/// other side counts as ours: rows of ours that fail can only match rows that fail too.
fn move_to(
    side: Side,
    filter: &PhysicalExprRef,
    spec: &JoinSpec,
    twins: bool,
) -> Result<Option<PhysicalExprRef>> {
    let place = |column: &Column| match (*spec.columns.get(column.index())?)? {
        (owner, index) if owner == side => Some(index),
        (owner, index) => spec.twin(owner, index).filter(|_| twins),
    };
    let columns = collect_columns(filter);
    if columns.is_empty() || columns.iter().any(|column| place(column).is_none()) {
        return Ok(None);
    }
    let moved = replace_columns(filter, |column| {
        let index = place(column).unwrap_or_default();
        Ok(Arc::new(Column::new(spec.inputs[side].field(index).name(), index)))
    });
    moved.map(Some)
}

/// DataFusion accepts a filter only after looking its columns up by name, and turns down one with
/// an unknown name.
fn describe(
    filters: Vec<Option<PhysicalExprRef>>,
    child: &Arc<dyn ExecutionPlan>,
) -> Result<ChildFilterDescription> {
    let unknown = || Arc::new(Column::new("", usize::MAX)) as PhysicalExprRef;
    let filters: Vec<_> = filters.into_iter().map(|filter| filter.unwrap_or_else(unknown)).collect();
    ChildFilterDescription::from_child(&filters, child)
}

/// A column, or one cast to a wider type.
fn cannot_fail(key: &PhysicalExprRef, schema: &Schema) -> bool {
    match key.downcast_ref::<CastExpr>() {
        Some(cast) => {
            cast.expr().data_type(schema).is_ok_and(|from| cast.is_bigger_cast(&from))
                && cannot_fail(cast.expr(), schema)
        }
        None => key.is::<Column>(),
    }
}

fn names(exprs: &[PhysicalExprRef]) -> HashSet<String> {
    exprs.iter().flat_map(collect_columns).map(|column| column.name().to_owned()).collect()
}

/// Whether a filter on these columns keeps its meaning all the way down to the next join of ours,
/// which checks for itself. It doesn't where a name occurs twice, past a limit, or past a group key
/// that is named after a column but computed from it; nor may a computed column be evaluated for
/// rows that wouldn't have come that far.
fn travels_safely(plan: &Arc<dyn ExecutionPlan>, wanted: &HashSet<String>) -> bool {
    let schema = plan.schema();
    let present: Vec<&String> =
        schema.fields().iter().map(|field| field.name()).filter(|name| wanted.contains(*name)).collect();
    if present.iter().collect::<HashSet<_>>().len() < present.len() {
        return false;
    }
    if present.is_empty() || as_join(plan.as_ref()).is_some() {
        return true;
    }
    let is_computed = |(key, name): &(PhysicalExprRef, String)| {
        wanted.contains(name) && key.downcast_ref::<Column>().is_none_or(|column| column.name() != name)
    };
    let regroups = plan
        .downcast_ref::<AggregateExec>()
        .is_some_and(|aggregate| aggregate.group_expr().expr().iter().any(is_computed));
    if regroups || plan.fetch().is_some() {
        return false;
    }
    let Some(projection) = plan.downcast_ref::<ProjectionExec>() else {
        return plan.children().into_iter().all(|child| travels_safely(child, wanted));
    };
    let used = projection.expr().iter().filter(|expr| wanted.contains(&expr.alias));
    let used: Vec<_> = used.map(|expr| Arc::clone(&expr.expr)).collect();
    let (input, schema) = (projection.input(), projection.input().schema());
    let evaluated_early = || input.exists(|node| Ok(node.is::<KeyFilterExec>())).unwrap_or(true);
    (used.iter().all(|expr| cannot_fail(expr, &schema)) || !evaluated_early())
        && travels_safely(input, &names(&used))
}

/// Whether some node of `plan` has taken up this dynamic filter.
fn is_held(plan: &Arc<dyn ExecutionPlan>, filter: &PhysicalExprRef) -> bool {
    let holds = |node: &Arc<dyn ExecutionPlan>| {
        let mut found = false;
        node.apply_expressions(&mut |expr| {
            found |= expr.exists(|part| Ok(part.expression_id() == filter.expression_id()))?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    };
    plan.exists(holds).unwrap_or(true)
}
