//! A query as a tree, which `sql` prints and `oracle` evaluates.

use std::cmp::Ordering;
use std::rc::Rc;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Int,
    Float,
    Text,
    Bool,
}

/// The derived order is that of `ASC NULLS LAST`, and the derived equality that of `GROUP BY`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Int(i64),
    Float(Float),
    Text(Rc<str>),
    Bool(bool),
    Null,
}

/// A float whose two zeros are equal, and whose NaN equals itself and exceeds every number.
#[derive(Clone, Copy)]
pub struct Float(pub f64);

impl Ord for Float {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.0 + 0.0).total_cmp(&(other.0 + 0.0))
    }
}

impl PartialOrd for Float {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Float {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Float {}

pub type Row = Vec<Value>;

#[derive(Clone)]
pub struct Column {
    /// The merged key of `USING` belongs to no table.
    pub table: Option<String>,
    pub name: String,
    pub kind: Kind,
    /// Whether it began as a literal. An outer join may have padded it since.
    pub constant: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Eq,
    NotDistinct,
    NotEq,
    Lt,
    LtEq,
    Gt,
    GtEq,
    And,
    Or,
    Plus,
    Modulo,
}

#[derive(Clone)]
pub enum Expr {
    /// The position counts a join's left columns before its right ones, and a subquery's outer
    /// columns before its own.
    Column(usize, Column),
    Literal(Value),
    /// A condition with this value and no columns, which the planner can't fold away.
    Unfoldable(bool),
    /// Of an integer, to the SQL type of this name.
    Cast(Box<Expr>, &'static str),
    Binary(Box<Expr>, Op, Box<Expr>),
    Not(Box<Expr>),
    IsNull(Box<Expr>),
    Coalesce(Box<[Expr; 2]>),
    /// The condition, the value where it is true, and the value elsewhere.
    Case(Box<[Expr; 3]>),
    Between(Box<[Expr; 3]>),
    InList(Box<Expr>, Vec<Expr>),
    Exists {
        select: Rc<Select>,
        negated: bool,
    },
    In {
        operands: Vec<Expr>,
        select: Rc<Select>,
        negated: bool,
    },
    Scalar(Rc<Select>),
}

impl Expr {
    pub fn op(self, op: Op, right: Expr) -> Expr {
        Expr::Binary(Box::new(self), op, Box::new(right))
    }
}

#[derive(Clone)]
pub enum Aggregate {
    CountRows,
    Count(Expr),
    Sum(Expr),
    Min(Expr),
    Max(Expr),
}

pub enum Item {
    Value(Expr),
    Aggregate(Aggregate),
    /// The frame is the default one, which includes a row's peers, so ties can't change the result.
    Window {
        aggregate: Aggregate,
        partition: Expr,
        order: Option<Expr>,
    },
}

/// If any item is an aggregate, the rows are grouped by all the others.
pub struct Select {
    pub hints: Vec<String>,
    pub distinct: bool,
    /// Whether the items are left for `*` to find.
    pub star: bool,
    /// Whether integers are cast to `BIGINT`. DataFusion gives a subquery's reference to a union the
    /// type of the first branch, and fails if a later branch is wider.
    pub widened: bool,
    pub items: Vec<Item>,
    pub columns: Vec<Column>,
    pub from: Rc<Relation>,
    pub filter: Option<Expr>,
}

pub struct SortKey {
    pub column: usize,
    pub descending: bool,
    pub nulls_first: bool,
}

pub struct Query {
    /// More than one makes a union.
    pub selects: Vec<Select>,
    pub union_all: bool,
    /// Every column or none, so that a limit has only one right answer.
    pub order: Vec<SortKey>,
    pub limit: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum JoinType {
    Inner,
    Left,
    Right,
    Full,
    LeftSemi,
    RightSemi,
    LeftAnti,
    RightAnti,
    Cross,
}

pub enum Constraint {
    None,
    On(Expr),
    Using(Vec<String>),
    /// Holds the names that the sides share.
    Natural(Vec<String>),
}

pub struct Join {
    pub left: Rc<Relation>,
    pub right: Rc<Relation>,
    pub join_type: JoinType,
    pub constraint: Constraint,
}

pub enum Source {
    Table { name: String, alias: String },
    Derived { query: Query, alias: String },
    Join(Join),
}

/// An item of `FROM`. It keeps its rows, so that the generator can see how large it is without
/// evaluating it again.
pub struct Relation {
    pub source: Source,
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}
