//! Salting at plan time.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};

use super::session::{Session, physical_rule};
use crate::driver::Shuffle;
use crate::join::{Plan, PlannedStrategy, Planning};
use crate::operators::{Join, plan_shuffle};
use crate::salt::{SaltLayout, Salting};

/// Plans the salted shuffle at once, for a join that must shuffle and whose hot keys are known from
/// a hint or a declaration. Both inputs then stream, where an
/// [`AdaptiveJoinExec`](crate::AdaptiveJoinExec) would first read the smaller and sample the larger.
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
        let Some(join @ Join { strategy: PlannedStrategy::Shuffle(algorithm), .. }) = Join::of(plan.as_ref())
        else {
            return Ok(Transformed::no(plan));
        };
        let Planning { config, partitions, .. } = join.planning.as_ref();
        if join.known.left.rows() + join.known.right.rows() == 0
            || Salting::ruled_out(config, *partitions).is_some()
        {
            return Ok(Transformed::no(plan));
        }
        let layout = SaltLayout::choose(&join.definition, join.known.clone(), config, *partitions)?;
        if !layout.salting.has_column {
            return Ok(Transformed::no(plan));
        }
        let (planning, known, join) =
            (Planning::clone(&join.planning), join.known.clone(), join.definition.clone());
        Ok(Transformed::yes(
            plan_shuffle(Shuffle { join, algorithm: *algorithm, planning, layout, known })?.0,
        ))
    };
    plan.transform_up(split).data()
}
