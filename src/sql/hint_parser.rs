//! The text of a hint comment.

use std::iter::Peekable;

use datafusion::common::{DataFusionError, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::hints::{JoinHint, Marker, Message};

/// Real hints nest two deep.
const MAX_DEPTH: usize = 8;

/// The most hints that one `SELECT` or table may have. Settling conflicts compares every pair.
const MAX_HINTS: usize = 1000;

/// One hint for one relation.
pub(super) struct Parsed {
    /// `None` if the name is unknown.
    pub hint: Option<JoinHint>,
    /// The parts of the relation's name; empty for the whole result.
    pub relation: Vec<String>,
    /// The hint written out again, with this relation alone.
    pub text: String,
}

impl Parsed {
    pub fn marker(&self) -> Result<Marker> {
        match &self.hint {
            Some(hint) => Marker::hint(hint.clone(), self.text.clone()),
            None => Ok(self.ignored(
                match self.text.split('(').next().unwrap_or_default().to_ascii_uppercase().as_str() {
                    "REPARTITION" | "REPARTITION_BY_RANGE" | "COALESCE" | "REBALANCE" => {
                        "it is skipped, since spark.sql.shuffle.partitions alone sets the partitions here"
                    }
                    "RANGE_JOIN" => "it is skipped, since ranges are searched without it",
                    _ => "there is no such hint",
                },
            )),
        }
    }

    pub fn ignored(&self, why: &str) -> Marker {
        Marker::new(Message::Ignored(why.to_owned()), self.text.clone())
    }
}

enum Argument {
    Name(Vec<String>),
    Text(String),
    Number(String),
    List(Vec<Argument>),
}

/// An argument, and how it was written.
type Written = (Argument, String);

struct Parser {
    tokens: Peekable<std::vec::IntoIter<Token>>,
}

/// Reads all the hints of one `SELECT` or table, in the order written.
pub(super) fn parse_all(texts: impl IntoIterator<Item = String>) -> Result<Vec<Parsed>> {
    let mut hints = Vec::new();
    for text in texts {
        hints.extend(parse(&text)?);
    }
    if hints.len() > MAX_HINTS {
        return plan_err!(
            "{} hints are too many: a SELECT or a table takes at most {MAX_HINTS}",
            hints.len()
        );
    }
    Ok(hints)
}

/// Reads hints such as `BROADCAST(a, b), MERGE(c) SKEW('d')`.
fn parse(text: &str) -> Result<Vec<Parsed>> {
    let malformed = |why: String| -> DataFusionError {
        plan_datafusion_err!("malformed hint /*+ {} */: {why}", text.trim())
    };
    let tokens =
        Tokenizer::new(&GenericDialect, text).tokenize().map_err(|error| malformed(error.message))?;
    let tokens: Vec<Token> =
        tokens.into_iter().filter(|token| !matches!(token, Token::Whitespace(_))).collect();
    Parser { tokens: tokens.into_iter().peekable() }.hints().map_err(malformed)
}

impl Parser {
    fn hints(&mut self) -> Result<Vec<Parsed>, String> {
        let mut hints = Vec::new();
        loop {
            let Some(Token::Word(name)) = self.tokens.next() else {
                return Err("expected the name of a hint".to_owned());
            };
            let arguments = match self.tokens.next_if_eq(&Token::LParen) {
                Some(_) => self.list(0)?,
                None => Vec::new(),
            };
            hints.extend(interpret(&name.value, &name.to_string(), arguments)?);
            if self.tokens.next_if_eq(&Token::Comma).is_none() && self.tokens.peek().is_none() {
                return Ok(hints);
            }
        }
    }

    /// The rest of a list whose opening parenthesis has been read.
    fn list(&mut self, depth: usize) -> Result<Vec<Written>, String> {
        let mut items = Vec::new();
        loop {
            items.push(self.argument(depth)?);
            match self.tokens.next() {
                Some(Token::Comma) => {}
                Some(Token::RParen) => return Ok(items),
                other => return Err(format!("expected ',' or ')', found {}", other.unwrap_or(Token::EOF))),
            }
        }
    }

    fn argument(&mut self, depth: usize) -> Result<Written, String> {
        Ok(match self.tokens.next().unwrap_or(Token::EOF) {
            Token::LParen if depth < MAX_DEPTH => {
                let items = self.list(depth + 1)?;
                let text = parenthesized(&items);
                (Argument::List(items.into_iter().map(|(item, _)| item).collect()), text)
            }
            Token::Word(first) => {
                let mut words = vec![first];
                while self.tokens.next_if_eq(&Token::Period).is_some() {
                    let Some(Token::Word(word)) = self.tokens.next() else {
                        return Err("expected a name after '.'".to_owned());
                    };
                    words.push(word);
                }
                let written = words.iter().map(|word| match word.quote_style {
                    Some(_) => format!("`{}`", word.value.replace('`', "``")),
                    None => word.value.clone(),
                });
                let text = written.collect::<Vec<_>>().join(".");
                (Argument::Name(words.into_iter().map(|word| word.value).collect()), text)
            }
            Token::SingleQuotedString(text) | Token::UnicodeStringLiteral(text) => {
                let written = format!("'{}'", text.replace('\'', "''"));
                (Argument::Text(text), written)
            }
            Token::Number(digits, _) => (Argument::Number(digits.clone()), digits),
            Token::Minus if let Some(Token::Number(digits, _)) = self.tokens.next() => {
                (Argument::Number(format!("-{digits}")), format!("-{digits}"))
            }
            other => return Err(format!("expected an argument, found {other}")),
        })
    }
}

fn parenthesized(items: &[Written]) -> String {
    format!("({})", items.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join(", "))
}

fn interpret(name: &str, written: &str, arguments: Vec<Written>) -> Result<Vec<Parsed>, String> {
    let whole = if arguments.is_empty() {
        written.to_owned()
    } else {
        format!("{written}{}", parenthesized(&arguments))
    };
    let hint = match name.to_ascii_uppercase().as_str() {
        "BROADCAST" | "BROADCASTJOIN" | "MAPJOIN" => JoinHint::Broadcast,
        "MERGE" | "SHUFFLE_MERGE" | "MERGEJOIN" => JoinHint::Merge,
        "SHUFFLE_HASH" => JoinHint::ShuffleHash,
        "SHUFFLE_REPLICATE_NL" => JoinHint::ShuffleReplicateNl,
        "NO_BROADCAST" => JoinHint::NoBroadcast,
        "SKEW" => return skew(arguments, whole).map(|parsed| vec![parsed]),
        _ => return Ok(vec![Parsed { hint: None, relation: Vec::new(), text: whole }]),
    };
    if arguments.is_empty() {
        return Ok(vec![Parsed { hint: Some(hint), relation: Vec::new(), text: whole }]);
    }
    let parsed = |(argument, text)| {
        Ok(Parsed {
            hint: Some(hint.clone()),
            relation: relation(argument)?,
            text: format!("{written}({text})"),
        })
    };
    arguments.into_iter().map(parsed).collect()
}

fn relation(argument: Argument) -> Result<Vec<String>, String> {
    match argument {
        Argument::Name(parts) => Ok(parts),
        Argument::Text(name) => Ok(name.split('.').map(str::to_owned).collect()),
        _ => Err("expected the name of a relation".to_owned()),
    }
}

/// A list's items, or a lone item.
fn items(argument: Option<Argument>) -> Vec<Argument> {
    match argument {
        Some(Argument::List(items)) => items,
        other => other.into_iter().collect(),
    }
}

/// `SKEW(relation [, column or columns [, keys]])`. Values stay text until the key's type is known.
fn skew(arguments: Vec<Written>, text: String) -> Result<Parsed, String> {
    if arguments.len() > 3 {
        return Err("SKEW takes a relation, its columns and their hot values".to_owned());
    }
    let mut arguments = arguments.into_iter().map(|(argument, _)| argument);
    let relation = arguments.next().map(relation).transpose()?.unwrap_or_default();
    let column = |argument| match argument {
        Argument::Text(name) => Ok(name),
        Argument::Name(parts) if parts.len() == 1 => Ok(parts.concat()),
        _ => Err("expected the name of a column".to_owned()),
    };
    let columns: Vec<String> = items(arguments.next()).into_iter().map(column).collect::<Result<_, _>>()?;
    let value = |argument| match argument {
        Argument::Text(value) | Argument::Number(value) => Ok(ScalarValue::from(value)),
        Argument::Name(word) => match word.concat().to_ascii_lowercase().as_str() {
            "null" => Ok(ScalarValue::Utf8(None)),
            truth @ ("true" | "false") => Ok(ScalarValue::from(truth)),
            other => Err(format!("expected a value, found {other}")),
        },
        Argument::List(_) => Err("expected a value, found a list".to_owned()),
    };
    let mut keys = items(arguments.next());
    if columns.len() > 1 && keys.first().is_some_and(|key| !matches!(key, Argument::List(_))) {
        keys = vec![Argument::List(keys)];
    }
    let key = |key| match items(Some(key)) {
        values if values.len() == columns.len() => values.into_iter().map(value).collect(),
        _ => Err(format!("each hot key needs {} values, one for each column", columns.len())),
    };
    let keys = keys.into_iter().map(key).collect::<Result<_, String>>()?;
    Ok(Parsed { hint: Some(JoinHint::Skew { columns, keys }), relation, text })
}
