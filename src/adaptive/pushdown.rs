//! Passing filters through a join, and placing the join's own.
//!
//! DataFusion moves a filter from node to node by column name, which picks the wrong column where
//! two share a name. We map by position, and send a filter only where names stay unambiguous.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{NullEquality, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter_pushdown::{
    ChildFilterDescription, FilterDescription, FilterPushdownPhase,
};
use datafusion::physical_plan::projection::ProjectionExec;

use super::exec::{Join, as_join};
use crate::columns::replace_columns;
use crate::kernel::{Emit, JoinSpec};
use crate::side::Side;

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
                    filter.filter(|filter| names_are_unique(child, &names(std::slice::from_ref(filter)))),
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
            if wanted && names_are_unique(child, &names(&spec.keys[side])) {
                filters = filters.with_self_filter(Arc::new(DynamicFilterPhysicalExpr::new(
                    spec.keys[side].clone(),
                    lit(true),
                )));
            }
            description = description.with_child(filters);
        }
        Ok(description)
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

fn names(exprs: &[PhysicalExprRef]) -> HashSet<String> {
    exprs.iter().flat_map(collect_columns).map(|column| column.name().to_owned()).collect()
}

/// Whether a filter on these columns would meet each name at most once in every schema on its way
/// down, as far as the next join of ours, which checks for itself.
fn names_are_unique(plan: &Arc<dyn ExecutionPlan>, wanted: &HashSet<String>) -> bool {
    let schema = plan.schema();
    let present: Vec<&String> =
        schema.fields().iter().map(|field| field.name()).filter(|name| wanted.contains(*name)).collect();
    if present.iter().collect::<HashSet<_>>().len() < present.len() {
        return false;
    }
    if present.is_empty() || as_join(plan.as_ref()).is_some() {
        return true;
    }
    let renamed = plan.downcast_ref::<ProjectionExec>().map(|projection| {
        let used = projection.expr().iter().filter(|expr| wanted.contains(&expr.alias));
        names(&used.map(|expr| Arc::clone(&expr.expr)).collect::<Vec<_>>())
    });
    plan.children().into_iter().all(|child| names_are_unique(child, renamed.as_ref().unwrap_or(wanted)))
}

/// Whether some node of `plan` has taken up this dynamic filter.
pub(super) fn is_held(plan: &Arc<dyn ExecutionPlan>, filter: &PhysicalExprRef) -> bool {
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
