//! The columns that a `FROM` clause offers, and how a join merges its keys.

use datafusion::common::{Column, DFSchema, JoinType, Result, plan_err};
use datafusion::sql::sqlparser::ast::Expr;

use super::syntax;

/// A column as `*` and bare names see it.
#[derive(Clone)]
pub(super) struct Visible {
    pub name: String,
    /// Its value is the first of these that isn't NULL. Only a full join's key has several.
    sources: Vec<Column>,
    /// Whether it is the merged key of a `USING` or `NATURAL` join.
    pub is_key: bool,
    /// Other columns that inner joins have found equal to it.
    pub equals: Vec<Column>,
}

impl Visible {
    pub fn plain(column: Column) -> Self {
        Self { name: column.name.clone(), sources: vec![column], is_key: false, equals: Vec::new() }
    }

    /// The one column that a join makes of its two keys.
    fn merged(left: &Self, right: &Self, join_type: JoinType) -> Self {
        let mut key = match join_type {
            JoinType::Right | JoinType::RightSemi | JoinType::RightAnti => right.clone(),
            _ => left.clone(),
        };
        key.is_key = true;
        if join_type == JoinType::Full {
            key.sources.extend_from_slice(&right.sources);
            key.equals.clear();
        } else if let (JoinType::Inner, [column]) = (join_type, &right.sources[..]) {
            key.equals.push(column.clone());
        }
        key
    }

    pub fn expr(&self) -> Expr {
        match &self.sources[..] {
            [column] => syntax::column(column),
            columns => syntax::call("coalesce", columns.iter().map(syntax::column)),
        }
    }
}

/// The columns of some joined relations.
#[derive(Clone)]
pub(super) struct Scope {
    /// What `*` stands for, in order.
    pub columns: Vec<Visible>,
    /// What qualified names can reach. Each side's own key is still here.
    pub schema: DFSchema,
}

impl Scope {
    pub fn of(schema: DFSchema) -> Self {
        Self { columns: schema.columns().into_iter().map(Visible::plain).collect(), schema }
    }

    pub fn has_keys(&self) -> bool {
        self.columns.iter().any(|column| column.is_key)
    }

    pub fn named(&self, name: &str) -> Vec<&Visible> {
        self.columns.iter().filter(|column| column.name == name).collect()
    }

    /// Whether DataFusion could not tell some column of one from a column of the other.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.schema.join(&other.schema).is_err()
    }

    /// The columns of both, as after a cross join.
    pub fn beside(&self, right: &Self) -> Self {
        let mut both = self.clone();
        both.columns.extend_from_slice(&right.columns);
        both.schema.merge(&right.schema);
        both
    }

    /// The columns that remain after a join: its merged keys first, and then the others.
    pub fn join(&self, right: &Self, join_type: JoinType, keys: &[KeyPair]) -> Self {
        let mut joined = match join_type {
            JoinType::LeftSemi | JoinType::LeftAnti => self.clone(),
            JoinType::RightSemi | JoinType::RightAnti => right.clone(),
            _ => self.beside(right),
        };
        joined.columns.retain(|column| keys.iter().all(|key| key.left.name != column.name));
        joined.columns.splice(..0, keys.iter().map(|key| Visible::merged(key.left, key.right, join_type)));
        joined
    }
}

/// The two columns that a join compares under one name.
pub(super) struct KeyPair<'a> {
    pub left: &'a Visible,
    pub right: &'a Visible,
}

impl<'a> KeyPair<'a> {
    pub fn find(name: &str, left: &'a Scope, right: &'a Scope) -> Result<Self> {
        let only = |scope: &'a Scope, side: &str| match scope.named(name)[..] {
            [column] => Ok(column),
            [] => {
                let names: Vec<&str> = scope.columns.iter().map(|column| column.name.as_str()).collect();
                plan_err!("the join's {side} side has no column '{name}'; it has {}", names.join(", "))
            }
            _ => plan_err!("the join key '{name}' is ambiguous: the {side} side has several such columns"),
        };
        Ok(Self { left: only(left, "left")?, right: only(right, "right")? })
    }
}
