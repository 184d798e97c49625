//! Moving each hint from its `SELECT` onto the relation that it names.
//!
//! A relation planner is the only hook into DataFusion's SQL planner, and it sees one relation at a
//! time. So we put each hinted relation in parentheses, under a label by which [`Hinted`] knows it.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    Ident, Join, JoinConstraint, JoinOperator, Select, TableAlias, TableFactor, TableWithJoins, VisitorMut,
};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Whitespace};

use super::hint_parser::{Parsed, parse_all};
use super::{rewrite, stop_on_error};
use crate::hints::Marker;

/// Labels the relations that the hints in `tokens` name, and has `state` mark them as it plans.
pub(super) fn attach_hints(
    statement: &mut Statement,
    tokens: &[TokenWithSpan],
    state: &mut SessionState,
) -> Result<()> {
    let mut attach = Attach { comments: hint_comments(tokens), hinted: Hinted::default() };
    rewrite(statement, &mut attach)?;
    state.register_relation_planner(Arc::new(attach.hinted))
}

/// The hint comments after the `SELECT` at each place. The parser keeps them only in some dialects,
/// and not in Spark's.
fn hint_comments(tokens: &[TokenWithSpan]) -> HashMap<Location, Vec<String>> {
    let is_select =
        |token: &TokenWithSpan| matches!(&token.token, Token::Word(word) if word.keyword == Keyword::SELECT);
    let hint = |token: &TokenWithSpan| match &token.token {
        Token::Whitespace(Whitespace::MultiLineComment(comment)) => {
            comment.strip_prefix('+').map(str::to_owned)
        }
        _ => None,
    };
    let selects = tokens.iter().enumerate().filter(|(_, token)| is_select(token));
    let comments = selects.map(|(i, select)| {
        let blanks = tokens[i + 1..].iter().take_while(|token| matches!(token.token, Token::Whitespace(_)));
        (select.span.start, blanks.filter_map(hint).collect())
    });
    comments.collect()
}

/// The markers of one statement, by the label of their relation.
#[derive(Debug, Default)]
struct Hinted(HashMap<Ident, Vec<Marker>>);

impl Hinted {
    fn label(&mut self, joins: TableWithJoins, markers: Vec<Marker>) -> TableFactor {
        // No alias that a user writes is equal to this: it has a space, but no quotes.
        let name = Ident::new(format!("hinted {}", self.0.len()));
        self.0.insert(name.clone(), markers);
        parenthesize(joins, Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None }))
    }

    fn label_in_place(&mut self, relation: &mut TableFactor, markers: Vec<Marker>) {
        if !markers.is_empty() {
            *relation = self.label(TableWithJoins { relation: relation.clone(), joins: Vec::new() }, markers);
        }
    }
}

impl RelationPlanner for Hinted {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        match relation {
            TableFactor::NestedJoin { table_with_joins, alias: Some(alias) }
                if let Some(markers) = self.0.get(&alias.name) =>
            {
                let plan = context.plan(parenthesize(*table_with_joins, None))?;
                let marked = Marker::attach_all(markers.clone(), plan)?;
                Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(marked, None))))
            }
            other => Ok(RelationPlanning::Original(Box::new(other))),
        }
    }
}

struct Attach {
    comments: HashMap<Location, Vec<String>>,
    hinted: Hinted,
}

impl Attach {
    fn attach(&mut self, select: &mut Select) -> Result<()> {
        let hints = parse_all(self.comments.remove(&select.select_token.0.span.start).unwrap_or_default())?;
        if select.from.is_empty() {
            hints.iter().for_each(|hint| log::warn!("hint {} is ignored: its SELECT has no FROM", hint.text));
            return Ok(());
        }
        let mut relations: Vec<_> = select.from.iter_mut().flat_map(relations).collect();
        let (mut on_whole, mut ignored) = (Vec::new(), Vec::new());
        for hint in &hints {
            if hint.hint.is_none() {
                ignored.push(hint.marker()?);
            } else if hint.relation.is_empty() {
                on_whole.push(hint.marker()?);
            } else if !relations.iter().any(|relation| names(hint, relation)) {
                ignored.push(hint.ignored("its SELECT has no such relation"));
            }
        }
        for relation in &mut relations {
            let markers = hints.iter().filter(|hint| names(hint, relation)).map(Parsed::marker);
            let markers = markers.collect::<Result<_>>()?;
            self.hinted.label_in_place(relation, markers);
        }
        // These only have to be reported, so any relation can carry them.
        self.hinted.label_in_place(&mut select.from[0].relation, ignored);
        if !on_whole.is_empty() {
            // From the FROM clause, they climb through the rest of their SELECT.
            let relation = self.hinted.label(cross_join(std::mem::take(&mut select.from)), on_whole);
            select.from.push(TableWithJoins { relation, joins: Vec::new() });
        }
        Ok(())
    }
}

impl VisitorMut for Attach {
    type Break = DataFusionError;

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<DataFusionError> {
        stop_on_error(self.attach(select))
    }
}

/// The relations that a hint can name. Parentheses hide those inside only if they have an alias.
fn relations(from: &mut TableWithJoins) -> Vec<&mut TableFactor> {
    let joined = from.joins.iter_mut().map(|join| &mut join.relation);
    let flattened = std::iter::once(&mut from.relation).chain(joined).flat_map(|relation| match relation {
        TableFactor::NestedJoin { table_with_joins, alias: None } => relations(table_with_joins),
        _ => vec![relation],
    });
    flattened.collect()
}

/// Whether the hint's relation is a suffix of this one's name.
fn names(hint: &Parsed, relation: &TableFactor) -> bool {
    let written = written_name(relation);
    let same = |(written, wanted): (&&Ident, &String)| written.value.to_lowercase() == wanted.to_lowercase();
    (1..=written.len()).contains(&hint.relation.len())
        && written.iter().rev().zip(hint.relation.iter().rev()).all(same)
}

/// The alias if there is one, else the name. A lateral relation has none: it can't be set apart.
fn written_name(relation: &TableFactor) -> Vec<&Ident> {
    match relation {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { lateral: false, alias: Some(alias), .. }
        | TableFactor::NestedJoin { alias: Some(alias), .. } => vec![&alias.name],
        TableFactor::Table { name, .. } => name.0.iter().filter_map(|part| part.as_ident()).collect(),
        _ => Vec::new(),
    }
}

/// A non-empty `FROM` clause as one chain of joins.
fn cross_join(mut from: Vec<TableWithJoins>) -> TableWithJoins {
    let mut whole = from.remove(0);
    whole.joins.extend(from.into_iter().map(|next| Join {
        relation: if next.joins.is_empty() { next.relation } else { parenthesize(next, None) },
        global: false,
        join_operator: JoinOperator::CrossJoin(JoinConstraint::None),
    }));
    whole
}

fn parenthesize(joins: TableWithJoins, alias: Option<TableAlias>) -> TableFactor {
    TableFactor::NestedJoin { table_with_joins: Box::new(joins), alias }
}
