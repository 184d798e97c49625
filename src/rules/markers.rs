//! Keeping markers in place, and out of the way, while the logical optimizer runs.
//!
//! As a filter, a marker would be folded away or pushed down. As an extension node it lets every
//! pushdown through and stays put, but no planner could plan it. So each pass of the optimizer
//! begins by raising markers to nodes, and ends by lowering them to filters again.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::utils::take_function_args;
use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Extension, Filter, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use crate::config::SkewJoinConfig;
use crate::hints::{Declarations, Marker, Message};

#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
struct MarkerNode {
    /// The condition of the filter that this node stands for.
    predicate: Expr,
    input: LogicalPlan,
}

impl UserDefinedLogicalNodeCore for MarkerNode {
    fn name(&self) -> &str {
        "JoinHint"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        HashSet::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "JoinHint: {}", self.predicate)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        let [input] = take_function_args("JoinHint", inputs)?;
        Ok(Self { predicate: self.predicate.clone(), input })
    }

    fn necessary_children_exprs(&self, columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![columns.to_vec()])
    }

    fn supports_limit_pushdown(&self) -> bool {
        true
    }
}

fn as_node(plan: &LogicalPlan) -> Option<&MarkerNode> {
    match plan {
        LogicalPlan::Extension(extension) => extension.node.as_any().downcast_ref(),
        _ => None,
    }
}

/// Looking is much cheaper than rewriting, and most queries have no hints.
pub(super) fn contains(plan: &LogicalPlan, wanted: impl Fn(&LogicalPlan) -> bool) -> Result<bool> {
    let stop_if_wanted = |node: &LogicalPlan| {
        Ok(if wanted(node) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    Ok(plan.apply_with_subqueries(stop_if_wanted)? == TreeNodeRecursion::Stop)
}

/// Makes each hint a node that other rules leave in place. It must be the first logical rule.
#[derive(Debug, Default)]
pub struct RaiseMarkers;

impl OptimizerRule for RaiseMarkers {
    fn name(&self) -> &str {
        "raise_join_hints"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if !contains(&plan, |node| Marker::of_plan(node).is_some())? {
            return Ok(Transformed::no(plan));
        }
        let enabled = SkewJoinConfig::of(&config.options()).enabled;
        plan.transform_up_with_subqueries(|plan| {
            let (LogicalPlan::Filter(filter), Some(markers)) = (&plan, Marker::of_plan(&plan)) else {
                return Ok(Transformed::no(plan));
            };
            let input = LogicalPlan::clone(&filter.input);
            if !enabled || markers.iter().all(|marker| matches!(marker.message, Message::Keys(_))) {
                return Ok(Transformed::yes(input));
            }
            let node = Arc::new(MarkerNode { predicate: filter.predicate.clone(), input });
            Ok(Transformed::yes(LogicalPlan::Extension(Extension { node })))
        })
    }
}

/// Undoes [`RaiseMarkers`], and so must be the last logical rule. It also marks the scans of tables
/// that have declared hot keys; those markers are dropped again, not raised.
#[derive(Debug, Default)]
pub struct LowerMarkers;

impl OptimizerRule for LowerMarkers {
    fn name(&self) -> &str {
        "lower_join_hints"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let options = config.options();
        let declared = options.extensions.get::<Declarations>().map_or(&[][..], |declared| &declared.0);
        let declaring = SkewJoinConfig::of(&options).enabled
            && !declared.is_empty()
            && contains(&plan, |node| matches!(node, LogicalPlan::Join(_)))?;
        if !declaring && !contains(&plan, |node| as_node(node).is_some())? {
            return Ok(Transformed::no(plan));
        }
        plan.transform_up_with_subqueries(|plan| {
            if let Some(node) = as_node(&plan) {
                let filter = Filter::try_new(node.predicate.clone(), Arc::new(node.input.clone()))?;
                return Ok(Transformed::yes(LogicalPlan::Filter(filter)));
            }
            let (LogicalPlan::TableScan(scan), true) = (&plan, declaring) else {
                return Ok(Transformed::no(plan));
            };
            let table = scan
                .table_name
                .clone()
                .resolve(&options.catalog.default_catalog, &options.catalog.default_schema);
            let mut declarations = declared.iter().filter(|(declared, _)| *declared == table);
            declarations.try_fold(Transformed::no(plan), |plan, (_, keys)| {
                let text = format!("hot keys of {}", keys.columns.join(", "));
                Marker::new(Message::Keys(Arc::clone(keys)), text).attach(plan.data).map(Transformed::yes)
            })
        })
    }
}
