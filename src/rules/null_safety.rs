//! Keeping `=` and `IS NOT DISTINCT FROM` apart while the logical optimizer runs.
//!
//! A logical join has one treatment of NULL for all its keys. `EliminateCrossJoin` gives a whole
//! chain of joins that of the top one, and an `=` that is pushed into a null-safe join becomes a
//! null-safe key. As terms of the join's filter, both kinds keep their meaning.

use datafusion::common::tree_node::Transformed;
use datafusion::common::{NullEquality, Result};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Operator, binary_expr};
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::markers::contains;
use crate::config::SkewJoinConfig;

/// Rewrites each join for which `wanted` holds.
fn rewrite_joins(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
    wanted: fn(&Join) -> bool,
    rewrite: impl Fn(Join) -> Result<Transformed<LogicalPlan>>,
) -> Result<Transformed<LogicalPlan>> {
    let is_wanted = |node: &LogicalPlan| matches!(node, LogicalPlan::Join(join) if wanted(join));
    if !contains(&plan, is_wanted)? || !SkewJoinConfig::of(&config.options()).enabled {
        return Ok(Transformed::no(plan));
    }
    plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::Join(join) if wanted(&join) => rewrite(join),
        other => Ok(Transformed::no(other)),
    })
}

/// Makes the keys of each null-safe join terms of its filter. It must run both right before and
/// right after `extract_equijoin_predicate`.
#[derive(Debug, Default)]
pub struct HideNullSafeKeys;

impl OptimizerRule for HideNullSafeKeys {
    fn name(&self) -> &str {
        "hide_null_safe_keys"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let hide = |join: Join| {
            let keys = join
                .on
                .into_iter()
                .map(|(left, right)| binary_expr(left, Operator::IsNotDistinctFrom, right));
            let (on, filter) = (Vec::new(), conjunction(keys.chain(join.filter)));
            Ok(Transformed::yes(LogicalPlan::Join(Join {
                on,
                filter,
                null_equality: NullEquality::NullEqualsNothing,
                ..join
            })))
        };
        rewrite_joins(plan, config, |join| join.null_equality == NullEquality::NullEqualsNull, hide)
    }
}

/// Gives a join that has no plain keys its null-safe ones back, for the operators of DataFusion's
/// that may run it. It must run after all of DataFusion's logical rules.
#[derive(Debug, Default)]
pub struct RestoreNullSafeKeys;

impl OptimizerRule for RestoreNullSafeKeys {
    fn name(&self) -> &str {
        "restore_null_safe_keys"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let restore = |join| ExtractEquijoinPredicate.rewrite(LogicalPlan::Join(join), config);
        let wanted = |join: &Join| {
            let mut terms = join.filter.iter().flat_map(split_conjunction);
            let is_null_safe = |term: &Expr| matches!(term, Expr::BinaryExpr(test) if test.op == Operator::IsNotDistinctFrom);
            join.on.is_empty() && terms.any(is_null_safe)
        };
        rewrite_joins(plan, config, wanted, restore)
    }
}
