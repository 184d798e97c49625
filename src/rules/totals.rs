//! Keeping a join's condition from slipping beneath a total.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::config::SkewJoinConfig;

/// Takes the place, and the name, of DataFusion's logical `push_down_filter`, but leaves a filter
/// above an aggregate that gives a row even for no input.
///
/// DataFusion moves a term without columns beneath any aggregate. Then
/// `LEFT JOIN (SELECT count(*) FROM t) ON false` matches a count of 0, where it should match nothing.
#[derive(Debug, Default)]
pub struct KeepFiltersAboveTotals(PushDownFilter);

fn is_total(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Filter(filter) => is_total(&filter.input),
        LogicalPlan::Aggregate(aggregate) => matches!(aggregate.group_expr[..], [] | [Expr::GroupingSet(_)]),
        _ => false,
    }
}

impl OptimizerRule for KeepFiltersAboveTotals {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        match is_total(&plan) && SkewJoinConfig::of(&config.options()).enabled {
            true => Ok(Transformed::no(plan)),
            false => self.0.rewrite(plan, config),
        }
    }
}
