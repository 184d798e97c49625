//! Hints written as `t WITH (BROADCAST)`, which reach us through plain `ctx.sql` too.

use datafusion::common::Result;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::sqlparser::ast::TableFactor;

use super::hint_parser::{Parsed, parse_all};
use crate::config::SkewJoinConfig;
use crate::hints::Marker;

/// Plans a table that has hints, and marks it with them.
#[derive(Debug)]
pub struct TableHints;

impl RelationPlanner for TableHints {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        match &mut relation {
            TableFactor::Table { with_hints, .. }
                if !with_hints.is_empty()
                    && SkewJoinConfig::of(context.context_provider().options()).enabled =>
            {
                let hints = parse_all(with_hints.drain(..).map(|hint| hint.to_string()))?;
                let markers = hints.iter().map(Parsed::marker).collect::<Result<_>>()?;
                let marked = Marker::attach_all(markers, context.plan(relation)?)?;
                Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(marked, None))))
            }
            _ => Ok(RelationPlanning::Original(Box::new(relation))),
        }
    }
}
