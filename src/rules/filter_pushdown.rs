//! DataFusion's filter pushdown, with columns followed by position.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::filter_pushdown::{
    ChildFilterPushdownResult, ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation,
    PushedDown,
};

use super::candidate::has_join;
use super::route::{may_filter, names_are_unique, route};
use crate::config::SkewJoinConfig;
use crate::join::Plan;
use crate::operators::is_our_join;

/// Takes the place, and the name, of each of DataFusion's two `FilterPushdown` rules. Nodes offer and
/// take up filters as they do there, but a filter on `b.v` can't end up on `a.v`.
///
/// Our joins let filters pass only under this rule. It leaves a plan without joins to DataFusion's.
#[derive(Debug)]
pub struct PushFiltersByPosition {
    phase: FilterPushdownPhase,
    stock: FilterPushdown,
}

impl PushFiltersByPosition {
    /// The rule for one of the two phases.
    pub fn new(phase: FilterPushdownPhase) -> Self {
        let stock = match phase {
            FilterPushdownPhase::Pre => FilterPushdown::new(),
            FilterPushdownPhase::Post => FilterPushdown::new_post_optimization(),
        };
        Self { phase, stock }
    }

    /// The node with the filters pushed into it, and whether each is now applied there in full.
    fn push(
        &self,
        node: &Plan,
        filters: &[PhysicalExprRef],
        options: &ConfigOptions,
    ) -> Result<(Plan, Vec<PushedDown>)> {
        let closed = node.children().is_empty() && !filters.is_empty() && !may_filter(node)?;
        // A filter that projects looks up by name the columns of the filters that it takes on.
        let reads_names = self.phase == FilterPushdownPhase::Pre
            && node.downcast_ref::<FilterExec>().is_some_and(|filter| filter.projection().is_some());
        let may_enter = |filter: &PhysicalExprRef| {
            !closed && !is_volatile(filter) && (!reads_names || names_are_unique(node.children()[0], filter))
        };
        let entering: Vec<usize> = (0..filters.len()).filter(|index| may_enter(&filters[*index])).collect();
        let routes = entering.iter().map(|index| route(node, &filters[*index], self.phase, options));
        let routes = routes.collect::<Result<Vec<_>>>()?;
        let own = node.gather_filters_for_pushdown(self.phase, Vec::new(), options)?.self_filters();

        let result = |index: &usize| ChildFilterPushdownResult {
            filter: Arc::clone(&filters[*index]),
            child_results: Vec::new(),
        };
        let mut result = ChildPushdownResult {
            parent_filters: entering.iter().map(result).collect(),
            self_filters: Vec::new(),
        };
        let mut children = Vec::new();
        for (number, (child, own)) in node.children().into_iter().zip(own).enumerate() {
            let passing = routes.iter().filter_map(|route| route[number].as_ref());
            let (child, answers) =
                self.push(child, &own.iter().chain(passing).cloned().collect::<Vec<_>>(), options)?;
            let mut answers = answers.into_iter();
            let own =
                own.into_iter().zip(&mut answers).map(|(filter, answer)| answer.wrap_expression(filter));
            result.self_filters.push(own.collect());
            for (parent, route) in result.parent_filters.iter_mut().zip(&routes) {
                parent
                    .child_results
                    .push(route[number].as_ref().and_then(|_| answers.next()).unwrap_or(PushedDown::No));
            }
            children.push(child);
        }
        let node = replace_children_if_necessary(Arc::clone(node), children)?;
        let handled = match is_our_join(&node) {
            true => FilterPushdownPropagation::if_any(result),
            false => node.handle_child_pushdown_result(self.phase, result, options)?,
        };
        let mut answers = vec![PushedDown::No; filters.len()];
        entering.into_iter().zip(handled.filters).for_each(|(index, answer)| answers[index] = answer);
        Ok((handled.updated_node.unwrap_or(node), answers))
    }
}

impl PhysicalOptimizerRule for PushFiltersByPosition {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        match SkewJoinConfig::of(options).enabled && has_join(&plan)? {
            true => Ok(self.push(&plan, &[], options)?.0),
            false => self.stock.optimize(plan, options),
        }
    }

    fn name(&self) -> &str {
        self.stock.name()
    }

    fn schema_check(&self) -> bool {
        true
    }
}
