//! Finding the stock joins that a rule may replace.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_expr::{LexRequirement, PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_optimizer::PhysicalOptimizerContext;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode, SortMergeJoinExec};
use datafusion::physical_plan::operator_statistics::StatisticsRegistry;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, StatisticsArgs, StatisticsContext};

use super::estimate::estimate;
use crate::adaptive::{Algorithm, Policy, can_sort_merge, has_float_key, supported};
use crate::config::SkewJoinConfig;
use crate::side::{PerSide, Side};

pub(super) type Plan = Arc<dyn ExecutionPlan>;

/// What a rule knows of the session.
pub(super) struct Session<'a> {
    pub options: &'a ConfigOptions,
    pub config: &'a SkewJoinConfig,
    registry: Option<StatisticsRegistry>,
}

impl<'a> Session<'a> {
    pub fn new(context: &'a dyn PhysicalOptimizerContext) -> Self {
        let options = context.config_options();
        let registry = options.optimizer.use_statistics_registry.then(|| {
            context
                .statistics_registry()
                .cloned()
                .unwrap_or_else(StatisticsRegistry::default_with_builtin_providers)
        });
        Self { options, config: SkewJoinConfig::of(options), registry }
    }

    /// On a cluster a task sees only a slice of each input, so a shared table would lose rows.
    pub fn is_cluster(&self) -> bool {
        self.options.extensions.iter().any(|(prefix, _)| prefix == "distributed")
    }

    pub fn plans_locally(&self) -> bool {
        self.config.enabled && !self.is_cluster()
    }
}

/// A stock equi-join that our kernel can run.
pub(super) struct Candidate {
    pub definition: HashJoinExec,
    /// Allows any strategy that the settings do.
    pub policy: Policy,
}

impl Candidate {
    pub fn of(plan: &Plan, session: &Session) -> Result<Option<Self>> {
        let (builder, algorithm) = if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
            (join.builder().reset_state(), Algorithm::Hash)
        } else if let Some(join) = plan.downcast_ref::<SortMergeJoinExec>() {
            let builder = HashJoinExecBuilder::new(
                Arc::clone(join.left()),
                Arc::clone(join.right()),
                join.on().to_vec(),
                join.join_type(),
            );
            (
                builder.with_filter(join.filter().clone()).with_null_equality(join.null_equality()),
                Algorithm::SortMerge,
            )
        } else {
            return Ok(None);
        };
        let definition = builder.build()?;
        if plan.boundedness().is_unbounded() || !supported(&definition) {
            return Ok(None);
        }
        let children = PerSide::new(definition.left(), definition.right());
        let estimates = PerSide::try_from_fn(|side| estimate(children[side], session.registry.as_ref()))?;
        let algorithm = if can_sort_merge(&definition) { algorithm } else { Algorithm::Hash };
        let mut policy = Policy::new(session.options, algorithm, estimates);
        if definition.null_aware {
            // One partition's NULL decides the fate of all rows, so the list can't be shuffled.
            policy.limits = PerSide::from_fn(|_| Some(usize::MAX));
        }
        Ok(Some(Self { definition, policy }))
    }

    /// Gives up the output partitions that even the largest possible result couldn't fill.
    pub fn fit_partitions(&mut self) {
        let rows = most_rows(self.definition.left()).zip(most_rows(self.definition.right()));
        let few = self.policy.batch_size.saturating_mul(8);
        if !self.policy.must_shuffle()
            && rows.is_some_and(|(left, right)| left.max(1).saturating_mul(right.max(1)) <= few)
        {
            self.policy.partitions = 1;
        }
    }

    /// The lighter side, if its estimate is within the threshold and it may be broadcast.
    pub fn small_side(&self, allowed: PerSide<bool>) -> Option<Side> {
        let (policy, first) = (&self.policy, self.policy.first);
        let threshold = policy.config.broadcast_threshold.bytes()?.min(policy.config.broadcast_cap());
        let is_small = |side: &Side| {
            allowed[*side] && policy.estimates[*side].size.is_some_and(|size| size.bytes <= threshold)
        };
        [first, first.other()].into_iter().find(is_small)
    }
}

/// The product of the exact sizes of the tables that a plan reads.
fn most_rows(plan: &Plan) -> Option<usize> {
    if plan.children().is_empty() {
        let rows = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new()).ok()?.num_rows;
        return rows.get_value().copied().filter(|_| rows.is_exact() == Some(true));
    }
    plan.children()
        .into_iter()
        .try_fold(1usize, |product, child| product.checked_mul(most_rows(child)?.max(1)))
}

/// Offers `replace` each candidate, from the top down, but for those that stock DataFusion runs
/// without a sort that ours would need.
pub(super) fn replace_joins(
    plan: Plan,
    session: &Session,
    replace: &dyn Fn(Candidate) -> Result<Option<Plan>>,
) -> Result<Plan> {
    walk(plan, false, session, replace)
}

/// `order_matters` if something above relies on the order that `plan` has now.
fn walk(
    mut plan: Plan,
    order_matters: bool,
    session: &Session,
    replace: &dyn Fn(Candidate) -> Result<Option<Plan>>,
) -> Result<Plan> {
    plan = hash_float_keys(plan, session)?;
    // With this setting DataFusion takes files that are split by value for hash partitions, and its
    // own joins lose rows.
    let stock_is_unsafe = session.options.optimizer.preserve_file_partitions > 0;
    if (stock_is_unsafe || !order_matters && !merges_sorted_inputs(&plan)?)
        && let Some(candidate) = Candidate::of(&plan, session)?
        && let Some(replacement) = replace(candidate)?
    {
        plan = replacement;
    }
    let mut required: Vec<Option<LexRequirement>> = plan
        .required_input_ordering()
        .into_iter()
        .map(|order| order.map(|order| order.into_single()))
        .collect();
    if let Some(sort) = plan.downcast_ref::<SortExec>() {
        required = vec![Some(sort.expr().clone().into())];
    }
    let mut children = Vec::new();
    for ((child, required), maintained) in
        plan.children().into_iter().zip(required).zip(plan.maintains_input_order())
    {
        let order_matters = child.output_ordering().is_some()
            && match required {
                Some(required) => child.equivalence_properties().ordering_satisfy_requirement(required)?,
                None => order_matters && maintained,
            };
        children.push(walk(Arc::clone(child), order_matters, session, replace)?);
    }
    replace_children_if_necessary(plan, children)
}

/// Turns a sort-merge join on floats into a stock hash join. It loses rows, so it must go even where
/// nothing of ours takes its place.
pub(super) fn hash_float_keys(plan: Plan, session: &Session) -> Result<Plan> {
    if let Some(join) = plan.downcast_ref::<SortMergeJoinExec>()
        && has_float_key(join.on(), &join.left().schema())
        && let Some(candidate) = Candidate::of(&plan, session)?
    {
        return candidate.definition.builder().with_partition_mode(PartitionMode::Partitioned).build_exec();
    }
    Ok(plan)
}

fn merges_sorted_inputs(plan: &Plan) -> Result<bool> {
    let Some(join) = plan.downcast_ref::<SortMergeJoinExec>() else { return Ok(false) };
    let sorted = |input: &Plan, key: fn(&(PhysicalExprRef, PhysicalExprRef)) -> &PhysicalExprRef| {
        let keys = join.on().iter().zip(join.sort_options());
        let order = keys.map(|(pair, options)| PhysicalSortExpr::new(Arc::clone(key(pair)), *options));
        Ok::<_, datafusion::common::DataFusionError>(
            input.output_ordering().is_some() && input.equivalence_properties().ordering_satisfy(order)?,
        )
    };
    Ok(sorted(join.left(), |pair| &pair.0)? && sorted(join.right(), |pair| &pair.1)?)
}

/// The boilerplate of a physical rule whose work is `fn rewrite(plan, &Session)`.
macro_rules! physical_rule {
    ($rule:ident, $name:literal) => {
        impl datafusion::physical_optimizer::PhysicalOptimizerRule for $rule {
            fn optimize(
                &self,
                plan: Plan,
                options: &datafusion::common::config::ConfigOptions,
            ) -> Result<Plan> {
                self.optimize_with_context(
                    plan,
                    &datafusion::physical_optimizer::optimizer::ConfigOnlyContext::new(options),
                )
            }

            fn optimize_with_context(
                &self,
                plan: Plan,
                context: &dyn datafusion::physical_optimizer::PhysicalOptimizerContext,
            ) -> Result<Plan> {
                rewrite(plan, &Session::new(context))
            }

            fn name(&self) -> &str {
                $name
            }

            fn schema_check(&self) -> bool {
                true
            }
        }
    };
}

pub(super) use physical_rule;
