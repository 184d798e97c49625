//! Salting at plan time.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};

use super::candidate::{Plan, Session, physical_rule};
use crate::adaptive::{AdaptiveJoinExec, shuffle_join};
use crate::salt::{SaltLayout, Salting};

/// Plans the salted shuffle at once, for a join that must shuffle and whose hot keys are known from
/// a hint or a declaration. Its inputs then stream, where an [`AdaptiveJoinExec`] would hold them
/// back to look for hot keys.
///
/// ```text
/// AdaptiveJoinExec        ShuffleJoinExec: on=[key, salt]
///   events         =>       RepartitionExec <- SaltExec <- events
///   users                   RepartitionExec <- ReplicateExec <- SaltExec <- users
/// ```
///
/// It declines if `skewjoin.skew_split` is off, or none of those keys can be split. It runs after
/// [`ApplyJoinHints`](crate::ApplyJoinHints), which hands it such joins with their keys.
#[derive(Debug, Default)]
pub struct SplitSkewedJoin;

physical_rule!(SplitSkewedJoin, "split_skewed_join");

fn rewrite(plan: Plan, _: &Session) -> Result<Plan> {
    let split = |plan: Plan| {
        let Some(join) = plan.downcast_ref::<AdaptiveJoinExec>().map(|exec| &exec.join) else {
            return Ok(Transformed::no(plan));
        };
        let policy = &join.policy;
        let known = policy.known.left.rows() + policy.known.right.rows() > 0;
        if !known || !policy.must_shuffle() || Salting::ruled_out(&policy.config, policy.partitions).is_some()
        {
            return Ok(Transformed::no(plan));
        }
        let layout =
            SaltLayout::choose(&join.definition, policy.known.clone(), &policy.config, policy.partitions)?;
        match layout.salting.has_column {
            true => shuffle_join(&join.definition, policy, layout).map(Transformed::yes),
            false => Ok(Transformed::no(plan)),
        }
    };
    plan.transform_up(split).data()
}
