//! Planning the relations that carry a hint or a `USING` join.
//!
//! A relation planner is the only hook into DataFusion's SQL planner, and it sees one relation at a
//! time. So we put a relation in parentheses, and write our message in their alias: a [`Tag`].

use datafusion::common::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::sqlparser::ast::{Ident, TableAlias, TableFactor, TableWithJoins};
use serde::{Deserialize, Serialize};

use super::hint_parser::parse;
use super::using;
use crate::config::SkewJoinConfig;
use crate::hint::{Marker, Message};

/// Starts the alias that holds a tag.
const TAG: &str = "skewjoin:";

#[derive(Serialize, Deserialize)]
pub(super) enum Tag {
    /// The text of one hint.
    Hint(String),
    /// The text of a hint that names no relation of its `SELECT`.
    Unmatched(String),
    /// The last join in the parentheses has merged keys. The number is unique in the statement.
    Using(usize),
    /// The last relation in the parentheses carries the `WHERE` condition for the others.
    Where,
}

impl Tag {
    pub fn of(alias: &TableAlias) -> Option<Tag> {
        serde_json::from_str(alias.name.value.strip_prefix(TAG)?).ok()
    }
}

/// Puts joins in parentheses.
pub(super) fn nest(joins: TableWithJoins, tag: Option<&Tag>) -> TableFactor {
    let alias = tag.map(|tag| TableAlias {
        explicit: true,
        name: Ident::with_quote('"', format!("{TAG}{}", serde_json::json!(tag))),
        columns: Vec::new(),
        at: None,
    });
    TableFactor::NestedJoin { table_with_joins: Box::new(joins), alias }
}

pub(super) fn tag(relation: &mut TableFactor, tag: &Tag) {
    *relation = nest(TableWithJoins { relation: relation.clone(), joins: Vec::new() }, Some(tag));
}

/// Plans tagged relations, and tables written as `t WITH (BROADCAST)`.
#[derive(Debug)]
pub(crate) struct Relations;

impl RelationPlanner for Relations {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let plan = match relation {
            TableFactor::NestedJoin { table_with_joins, alias: Some(alias) }
                if let Some(tag) = Tag::of(&alias) =>
            {
                match tag {
                    Tag::Using(number) => using::plan(*table_with_joins, number, context)?,
                    Tag::Where => using::filter(*table_with_joins, context)?,
                    Tag::Hint(text) => mark(context.plan(nest(*table_with_joins, None))?, &text)?,
                    Tag::Unmatched(text) => {
                        let marker =
                            Marker::new(Message::Ignored("its SELECT has no such relation".to_owned()), text);
                        marker.attach(context.plan(nest(*table_with_joins, None))?)?
                    }
                }
            }
            TableFactor::Table { ref mut with_hints, .. }
                if !with_hints.is_empty()
                    && SkewJoinConfig::of(context.context_provider().options()).enabled =>
            {
                let hints = std::mem::take(with_hints);
                hints
                    .iter()
                    .rev()
                    .try_fold(context.plan(relation)?, |plan, hint| mark(plan, &hint.to_string()))?
            }
            other => return Ok(RelationPlanning::Original(Box::new(other))),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }
}

fn mark(plan: LogicalPlan, text: &str) -> Result<LogicalPlan> {
    parse(text)?.into_iter().try_fold(plan, |plan, parsed| match parsed.hint {
        Some(hint) => Marker::hint(hint, parsed.text)?.attach(plan),
        None => Marker::new(Message::Ignored("there is no such hint".to_owned()), parsed.text).attach(plan),
    })
}
