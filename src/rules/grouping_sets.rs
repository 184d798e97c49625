//! Keeping what a join knows of its columns from outliving a `ROLLUP`.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};

use super::candidate::has_join;
use super::session::{Session, physical_rule};
use crate::join::Plan;
use crate::operators::NarrowExec;

/// DataFusion takes `a.k = b.k` to hold after `GROUP BY ROLLUP (a.k, b.k)`, which sets just one of
/// them to NULL, and then sorts and groups by only one. This puts a node that knows no such facts
/// above the aggregate.
///
/// ```text
/// AggregateExec: Partial, ROLLUP         NarrowExec
///   AdaptiveJoinExec: a.k = b.k    =>      AggregateExec: Partial, ROLLUP
///                                            AdaptiveJoinExec: a.k = b.k
/// ```
///
/// It declines where no join lies beneath. It runs before `EnsureRequirements`.
#[derive(Debug, Default)]
pub struct IsolateGroupingSets;

physical_rule!(IsolateGroupingSets, "isolate_grouping_sets");

fn rewrite(plan: Plan, session: &Session) -> Result<Plan> {
    if !session.runs_our_nodes() {
        return Ok(plan);
    }
    let isolate = |node: Plan| {
        let blanks_keys = node.downcast_ref::<AggregateExec>().is_some_and(|aggregate| {
            *aggregate.mode() == AggregateMode::Partial && aggregate.group_expr().has_grouping_set()
        });
        Ok(match blanks_keys && has_join(&node)? {
            true => Transformed::yes(Arc::new(NarrowExec::new(Arc::clone(&node), node.schema())) as Plan),
            false => Transformed::no(node),
        })
    };
    plan.transform_up(isolate).data()
}
