//! Draws a query from the leaves up. The oracle evaluates each step as it is drawn, and a step that
//! has too many rows, or none, is drawn again.

use std::rc::Rc;

use rand::prelude::*;

use super::expressions::{Scope, scope};
use super::forms::{Chain, Correlation, Ending, Form, Hint, Link, Place, Shape, Test};
use super::query::*;
use super::tables::{COLUMNS, Table};

/// The most rows of a join. It keeps the oracle's nested loops quick.
const MAX_ROWS: usize = 500;

/// Recorded where an outer join may pad a column that is a constant beneath it.
pub const PADDED_CONSTANT: &str = "a constant on a padded side";

pub struct Generator<'a> {
    pub rng: StdRng,
    /// The names of the forms that the query has.
    pub forms: Vec<String>,
    tables: &'a [Table],
    aliases: usize,
    hinted: bool,
}

/// What the surroundings of a `SELECT` ask of its columns.
#[derive(Clone, Copy)]
enum Wanted<'a> {
    Any,
    /// They will be sorted or deduplicated, so none may be a float.
    Comparable,
    /// They continue a union.
    Like(&'a [Column]),
}

fn aliases(relation: &Relation) -> Vec<&str> {
    match &relation.source {
        Source::Table { alias, .. } | Source::Derived { alias, .. } => vec![alias],
        Source::Join(join) => [aliases(&join.left), aliases(&join.right)].concat(),
    }
}

fn has_union(relation: &Relation) -> bool {
    match &relation.source {
        Source::Table { .. } => false,
        Source::Derived { query, .. } => query.selects.len() > 1 || has_union(&query.selects[0].from),
        Source::Join(join) => has_union(&join.left) || has_union(&join.right),
    }
}

fn output(name: &str, kind: Kind) -> Column {
    Column { table: None, name: name.to_owned(), kind, constant: false }
}

impl Select {
    fn new(from: Rc<Relation>, outputs: impl IntoIterator<Item = (Item, Column)>) -> Self {
        let (items, columns) = outputs.into_iter().unzip();
        Self {
            hints: vec![],
            distinct: false,
            star: false,
            widened: false,
            items,
            columns,
            from,
            filter: None,
        }
    }

    fn into_query(self) -> Query {
        Query { selects: vec![self], union_all: true, order: vec![], limit: None }
    }
}

impl<'a> Generator<'a> {
    pub fn new(seed: u64, tables: &'a [Table]) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        Self { hinted: rng.random_bool(0.5), rng, forms: vec![], tables, aliases: 0 }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.rng).unwrap()
    }

    pub fn draw<T: Form>(&mut self) -> T {
        let form = T::WEIGHTS.choose_weighted(&mut self.rng, |(_, weight)| *weight).unwrap().0;
        self.forms.push(form.name());
        form
    }

    /// Repeats a step until it gives a result, and forgets the forms of the others. The step is told
    /// whether a result without rows will do, as it must in the end if an input is empty.
    fn retry<T>(&mut self, mut step: impl FnMut(&mut Self, bool) -> Option<T>) -> T {
        let forms = self.forms.len();
        let attempt = |tries: usize| {
            self.forms.truncate(forms);
            let may_be_empty = tries > 8 || self.chance(0.04);
            step(self, may_be_empty)
        };
        (0..1000).find_map(attempt).expect("some form is small enough")
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("a{}", self.aliases)
    }

    fn table(&mut self) -> Rc<Relation> {
        let weight = |table: &Table| if table.rows.len() > 1 { 4 } else { 1 };
        let (table, alias) = (self.tables.choose_weighted(&mut self.rng, weight).unwrap(), self.alias());
        let columns = COLUMNS.map(|(name, kind)| Column { table: Some(alias.clone()), ..output(name, kind) });
        let source = Source::Table { name: table.name.clone(), alias };
        Rc::new(Relation { source, columns: columns.into(), rows: table.rows.clone() })
    }

    fn derived(&mut self, query: Query) -> Rc<Relation> {
        let alias = self.alias();
        let qualify = |column: &Column| Column { table: Some(alias.clone()), ..column.clone() };
        let columns = query.selects[0].columns.iter().map(qualify).collect();
        Rc::new(Relation { columns, rows: query.rows(), source: Source::Derived { query, alias } })
    }

    /// A relation with exactly so many joins, those that subqueries become among them.
    fn relation(&mut self, joins: usize) -> Rc<Relation> {
        if self.chance(0.3) {
            let query = self.query(joins);
            return self.derived(query);
        }
        if joins == 0 {
            return self.table();
        }
        let on_right = if self.chance(0.3) { self.rng.random_range(0..joins) } else { 0 };
        let (left, right) = (self.relation(joins - 1 - on_right), self.relation(on_right));
        let scopes = (scope(&left.columns, 0), scope(&right.columns, left.columns.len()));
        self.retry(|this, may_be_empty| {
            let join_type = this.draw();
            let constraint = match join_type {
                JoinType::Cross => Constraint::None,
                _ => Constraint::On(this.join_condition(&scopes.0, &scopes.1)),
            };
            let pads = |side: &Relation, outer| {
                [outer, JoinType::Full].contains(&join_type)
                    && side.columns.iter().any(|column| column.constant)
            };
            if pads(&left, JoinType::Right) || pads(&right, JoinType::Left) {
                this.forms.push(PADDED_CONSTANT.to_owned());
            }
            let join = Join { left: Rc::clone(&left), right: Rc::clone(&right), join_type, constraint };
            join.relation(MAX_ROWS).filter(|joined| may_be_empty || !joined.rows.is_empty()).map(Rc::new)
        })
    }

    /// A table that shares no names with another but the keys, which come last and so must move.
    fn keyed(&mut self, keys: &[String]) -> Rc<Relation> {
        let table = self.table();
        let (columns, own) = (scope(&table.columns, 0), format!("p{}", self.aliases));
        let names = std::iter::once(&own).chain(keys);
        let outputs: Vec<_> = names
            .map(|name| (Item::Value(self.column(&columns, Kind::Int)), output(name, Kind::Int)))
            .collect();
        self.derived(Select::new(table, outputs).into_query())
    }

    /// A chain of `USING` or `NATURAL` joins.
    fn chain(&mut self, joins: usize) -> Rc<Relation> {
        let form = self.draw();
        let keys: &[&str] = self.pick(&[&["k"][..], &["k"], &["id"], &["k", "j"]]);
        let keys: Vec<String> = keys.iter().map(|key| key.to_string()).collect();
        let operand = |this: &mut Self| if form == Chain::Using { this.table() } else { this.keyed(&keys) };
        let mut chain = operand(self);
        for _ in 0..joins {
            chain = self.retry(|this, may_be_empty| {
                let join_type = match this.draw() {
                    Link::Inner => JoinType::Inner,
                    Link::Left => JoinType::Left,
                    Link::Right => JoinType::Right,
                    Link::Full => JoinType::Full,
                };
                let constraint = match form {
                    Chain::Using | Chain::UsingUnderStar => Constraint::Using(keys.clone()),
                    Chain::Natural | Chain::NaturalUnderStar => Constraint::Natural(keys.clone()),
                };
                let join = Join { left: Rc::clone(&chain), right: operand(this), join_type, constraint };
                join.relation(MAX_ROWS).filter(|joined| may_be_empty || !joined.rows.is_empty()).map(Rc::new)
            });
        }
        if matches!(form, Chain::Using | Chain::Natural) {
            return chain;
        }
        let mut shown = scope(&chain.columns, 0);
        shown.retain(|(_, column)| column.table.is_none() || !keys.contains(&column.name));
        let outputs =
            shown.into_iter().map(|(at, column)| (Item::Value(Expr::Column(at, column.clone())), column));
        let select = Select { hints: self.hints(&chain), star: true, ..Select::new(chain, outputs) };
        self.derived(select.into_query())
    }

    fn hints(&mut self, from: &Relation) -> Vec<String> {
        let count = if self.hinted { self.pick(&[0, 1, 1, 2, 3]) } else { 0 };
        let hint = |_| {
            let alias = self.pick(&aliases(from));
            match self.draw() {
                Hint::Broadcast => format!("BROADCAST({alias})"),
                Hint::Merge => format!("MERGE({alias})"),
                Hint::ShuffleHash => format!("SHUFFLE_HASH({alias})"),
                Hint::NestedLoop => format!("SHUFFLE_REPLICATE_NL({alias})"),
                Hint::NoBroadcast => format!("NO_BROADCAST({alias})"),
                Hint::Skew => format!("SKEW('{alias}')"),
                Hint::SkewWithKeys => format!("SKEW('{alias}', 'k', (0, 1))"),
            }
        };
        (0..count).map(hint).collect()
    }

    fn aggregate(&mut self, scope: &Scope, kind: Kind) -> Aggregate {
        let value = self.column(scope, kind);
        match self.rng.random_range(0..if kind == Kind::Int { 6 } else { 2 }) {
            0 => Aggregate::Min(value),
            1 => Aggregate::Max(value),
            2 => Aggregate::Sum(value),
            3 => Aggregate::Count(value),
            _ => Aggregate::CountRows,
        }
    }

    /// A test of each row of `outer` against a subquery over `from`.
    fn subquery(&mut self, outer: &Relation, from: &Rc<Relation>) -> Expr {
        let (whole, inner) = (scope(&outer.columns, 0), scope(&from.columns, outer.columns.len()));
        // Inside the subquery, the bare name of a merged key would mean the subquery's own column.
        let mut visible = whole.clone();
        visible.retain(|(_, key)| key.table.is_some() || from.columns.iter().all(|own| own.name != key.name));

        let test = self.draw();
        let aggregated = matches!(test, Test::InAggregate | Test::NotInAggregate | Test::Scalar);
        let equality = |this: &mut Self| match this.comparable(&visible, &inner) {
            // DataFusion moves a correlation above an aggregate only if its inner side is a column.
            (outer, inner @ Expr::Column(..)) => inner.op(Op::Eq, outer),
            _ if aggregated => this.column(&inner, Kind::Int).op(Op::Eq, this.value(&visible, Kind::Int)),
            (outer, inner) => inner.op(Op::Eq, outer),
        };
        let mut terms = match if aggregated { Correlation::Equality } else { self.draw() } {
            Correlation::None => vec![],
            Correlation::Equality => vec![equality(self)],
            Correlation::Inequality => vec![self.inequality(&visible, &inner)],
            Correlation::Both => vec![equality(self), self.inequality(&visible, &inner)],
        };
        if self.chance(0.4) {
            terms.push(self.filter(&inner));
        }

        let (mut operands, mut outputs) = (vec![], vec![]);
        // DataFusion can't decorrelate a subquery whose output is named like a correlated column.
        for name in &["x", "y"][..if matches!(test, Test::PairIn | Test::PairNotIn) { 2 } else { 1 }] {
            let (operand, item) = if aggregated {
                (self.value(&whole, Kind::Int), Item::Aggregate(self.aggregate(&inner, Kind::Int)))
            } else {
                let (operand, value) = self.comparable(&whole, &inner);
                (operand, Item::Value(value))
            };
            operands.push(operand);
            outputs.push((item, output(name, Kind::Int)));
        }
        let filter = terms.into_iter().reduce(|all, term| all.op(Op::And, term));
        let select =
            Rc::new(Select { hints: self.hints(from), filter, ..Select::new(Rc::clone(from), outputs) });
        let negated = matches!(test, Test::NotExists | Test::NotIn | Test::PairNotIn | Test::NotInAggregate);
        match test {
            Test::Exists | Test::NotExists => Expr::Exists { select, negated },
            Test::Scalar => operands.remove(0).op(self.pick(&[Op::Eq, Op::GtEq]), Expr::Scalar(select)),
            _ => Expr::In { operands, select, negated },
        }
    }

    /// A select list. Its names are the tables' own, and often those of other columns.
    fn outputs(&mut self, columns: &Scope, shape: Shape, wanted: Wanted) -> Vec<(Item, Column)> {
        let floats = shape == Shape::Plain && matches!(wanted, Wanted::Any);
        let kinds: Vec<Kind> = match wanted {
            Wanted::Like(first) => first.iter().map(|column| column.kind).collect(),
            _ => (0..self.rng.random_range(2..6))
                .map(|at| if at == 0 { Kind::Int } else { self.kind(&[columns], floats) })
                .collect(),
        };
        let keys = match shape {
            Shape::Total => 0,
            Shape::Grouped => self.rng.random_range(1..kinds.len()),
            _ => kinds.len(),
        };
        let mut free: Vec<&str> = COLUMNS.map(|(name, _)| name).into();
        let mut outputs = vec![];
        for (at, &kind) in kinds.iter().enumerate() {
            let item = if at >= keys {
                Item::Aggregate(self.aggregate(columns, kind))
            } else if shape == Shape::Window && at == 1 {
                let (aggregate, partition) = (self.aggregate(columns, kind), self.column(columns, Kind::Int));
                Item::Window {
                    aggregate,
                    partition,
                    order: self.chance(0.6).then(|| self.column(columns, Kind::Int)),
                }
            } else if at > 0 && kind != Kind::Float && self.chance(0.2) {
                Item::Value(self.literal(kind))
            } else {
                match self.value(columns, kind) {
                    // DataFusion can't group by both a column and a cast of it.
                    Expr::Cast(column, _) if shape == Shape::Grouped => Item::Value(*column),
                    value => Item::Value(value),
                }
            };
            let (own, constant) = match &item {
                Item::Value(Expr::Column(_, own)) => {
                    (free.iter().position(|name| *name == own.name), own.constant)
                }
                item => (None, matches!(item, Item::Value(Expr::Literal(_)))),
            };
            let name = own.filter(|_| self.chance(0.6)).unwrap_or_else(|| self.rng.random_range(0..3));
            outputs.push((item, Column { constant, ..output(free.remove(name), kind) }));
        }
        outputs
    }

    fn select(&mut self, mut joins: usize, wanted: Wanted) -> Select {
        let mut lists = vec![];
        while joins > 0 && self.chance(0.3) {
            let within = usize::from(joins > 1 && self.chance(0.2));
            lists.push(self.relation(within));
            joins -= 1 + within;
        }
        let from = if (1..=3).contains(&joins) && self.chance(0.25) {
            self.chain(joins)
        } else {
            self.relation(joins)
        };
        let columns = scope(&from.columns, 0);
        self.retry(|this, may_be_empty| {
            let shape = this.draw();
            let mut outputs = this.outputs(&columns, shape, wanted);
            // DataFusion can't sort a union for a window by two columns that are equal in one branch.
            let is_ordered = |(item, _): &(Item, Column)| matches!(item, Item::Window { order: Some(_), .. });
            if has_union(&from) && outputs.iter().any(is_ordered) {
                return None;
            }
            let mut terms: Vec<Expr> = this.chance(0.4).then(|| this.filter(&columns)).into_iter().collect();
            for list in &lists {
                let test = this.subquery(&from, list);
                match this.draw() {
                    Place::Where => terms.push(test),
                    Place::UnderOr => terms.push(this.filter(&columns).op(Op::Or, test)),
                    Place::UnderNot => terms.push(Expr::Not(Box::new(test))),
                    Place::UnderCase => {
                        terms.push(Expr::Case(Box::new([
                            test,
                            this.filter(&columns),
                            this.filter(&columns),
                        ])));
                    }
                    Place::UnderIsNull => terms.push(Expr::IsNull(Box::new(test))),
                    Place::SelectList if shape != Shape::Plain || matches!(wanted, Wanted::Like(_)) => {
                        return None;
                    }
                    Place::SelectList => {
                        outputs.push((Item::Value(test), output(&format!("m{}", outputs.len()), Kind::Bool)));
                    }
                }
            }
            let select = Select {
                hints: this.hints(&from),
                distinct: shape == Shape::Distinct,
                filter: terms.into_iter().reduce(|all, term| all.op(Op::And, term)),
                ..Select::new(Rc::clone(&from), outputs)
            };
            (may_be_empty || !select.rows(&[]).is_empty()).then_some(select)
        })
    }

    pub fn query(&mut self, joins: usize) -> Query {
        let ending = self.draw();
        match ending {
            Ending::Nothing => self.select(joins, Wanted::Any).into_query(),
            Ending::Union | Ending::UnionAll => {
                let in_second = self.rng.random_range(0..=joins / 2);
                let first = Select { widened: true, ..self.select(joins - in_second, Wanted::Comparable) };
                let second = self.select(in_second, Wanted::Like(&first.columns));
                Query {
                    selects: vec![first, second],
                    union_all: ending == Ending::UnionAll,
                    order: vec![],
                    limit: None,
                }
            }
            Ending::Order | Ending::OrderAndLimit => {
                let select = self.select(joins, Wanted::Comparable);
                let key =
                    |column| SortKey { column, descending: self.chance(0.3), nulls_first: self.chance(0.3) };
                let mut order: Vec<_> = (0..select.columns.len()).map(key).collect();
                order.shuffle(&mut self.rng);
                let limit = (ending == Ending::OrderAndLimit).then(|| self.pick(&[1, 5, 30, 200]));
                Query { order, limit, ..select.into_query() }
            }
        }
    }
}
