//! Moving each hint from its `SELECT` onto the relation that it names.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{
    Ident, Join, JoinConstraint, JoinOperator, Select, TableFactor, TableWithJoins, VisitorMut,
};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Whitespace};

use super::hint_parser::{Parsed, parse};
use super::relations::{Tag, nest, tag};
use super::using;

/// Rewrites each `SELECT` of a statement, so that [`Relations`](super::Relations) gets to see its
/// hints and its `USING` joins.
pub(super) struct Attach {
    /// The hint comments after the `SELECT` at each place. The parser keeps them only in some
    /// dialects, and not in Spark's.
    comments: HashMap<Location, Vec<String>>,
    using_joins: usize,
}

impl Attach {
    pub fn new(tokens: &[TokenWithSpan]) -> Self {
        let is_select = |token: &TokenWithSpan| matches!(&token.token, Token::Word(word) if word.keyword == Keyword::SELECT);
        let hint = |token: &TokenWithSpan| match &token.token {
            Token::Whitespace(Whitespace::MultiLineComment(comment)) => {
                comment.strip_prefix('+').map(str::to_owned)
            }
            _ => None,
        };
        let selects = tokens.iter().enumerate().filter(|(_, token)| is_select(token));
        let comments = selects.map(|(i, select)| {
            let blanks =
                tokens[i + 1..].iter().take_while(|token| matches!(token.token, Token::Whitespace(_)));
            (select.span.start, blanks.filter_map(hint).collect())
        });
        Self { comments: comments.collect(), using_joins: 0 }
    }

    fn rewrite(&mut self, select: &mut Select) -> Result<()> {
        let comments = self.comments.remove(&select.select_token.0.span.start).unwrap_or_default();
        let hints: Vec<Vec<Parsed>> = comments.iter().map(|comment| parse(comment)).collect::<Result<_>>()?;
        let mut whole = Vec::new();
        // The outermost tag takes precedence, so the first hint is attached last.
        for Parsed { hint, relation, text } in hints.into_iter().flatten().rev() {
            if hint.is_none() || relation.is_empty() {
                whole.push((hint.is_some(), Tag::Hint(text)));
            } else if select.from.iter_mut().map(|from| tag_relations(from, &relation, &text)).sum::<usize>()
                == 0
            {
                whole.push((false, Tag::Unmatched(text)));
            }
        }
        let merges_keys = select.from.iter().any(using::has_merged_keys);
        for from in &mut select.from {
            using::tag_joins(from, &mut self.using_joins);
        }
        for (applies, hint) in whole {
            match &mut select.from[..] {
                [] => log::warn!("a hint is ignored: its SELECT has no FROM"),
                [first, ..] if !applies => tag(&mut first.relation, &hint),
                _ => tag_whole(&mut select.from, &hint),
            }
        }
        if let Some(condition) = select.selection.take_if(|_| merges_keys) {
            select.from.push(using::carry(condition));
            tag_whole(&mut select.from, &Tag::Where);
        }
        Ok(())
    }
}

impl VisitorMut for Attach {
    type Break = DataFusionError;

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<DataFusionError> {
        self.rewrite(select).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

/// Returns how many relations answer to `name`.
fn tag_relations(from: &mut TableWithJoins, name: &[String], text: &str) -> usize {
    let relations =
        std::iter::once(&mut from.relation).chain(from.joins.iter_mut().map(|join| &mut join.relation));
    relations.map(|relation| tag_relation(relation, name, text)).sum()
}

fn tag_relation(relation: &mut TableFactor, name: &[String], text: &str) -> usize {
    let written = written_name(relation);
    let same = |(written, wanted): (&&Ident, &String)| written.value.to_lowercase() == wanted.to_lowercase();
    if name.len() <= written.len() && written.iter().rev().zip(name.iter().rev()).all(same) {
        tag(relation, &Tag::Hint(text.to_owned()));
        return 1;
    }
    match relation {
        TableFactor::NestedJoin { table_with_joins, alias: None } => {
            tag_relations(table_with_joins, name, text)
        }
        _ => 0,
    }
}

/// The alias if there is one, else the name. A lateral relation has none: it can't be set apart.
fn written_name(relation: &TableFactor) -> Vec<&Ident> {
    match relation {
        TableFactor::NestedJoin { table_with_joins, alias: Some(alias) } if Tag::of(alias).is_some() => {
            written_name(&table_with_joins.relation)
        }
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { lateral: false, alias: Some(alias), .. }
        | TableFactor::NestedJoin { alias: Some(alias), .. } => vec![&alias.name],
        TableFactor::Table { name, .. } => name.0.iter().filter_map(|part| part.as_ident()).collect(),
        _ => Vec::new(),
    }
}

/// Tags a whole, non-empty `FROM` clause. The hint then climbs through the rest of its `SELECT`.
fn tag_whole(from: &mut Vec<TableWithJoins>, hint: &Tag) {
    let mut whole = from.remove(0);
    whole.joins.extend(from.drain(..).map(|next| Join {
        relation: if next.joins.is_empty() { next.relation } else { nest(next, None) },
        global: false,
        join_operator: JoinOperator::CrossJoin(JoinConstraint::None),
    }));
    from.push(TableWithJoins { relation: nest(whole, Some(hint)), joins: Vec::new() });
}
