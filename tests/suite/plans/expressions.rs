//! Draws values, filters and join conditions.
//!
//! A float is only ever compared with a float of the other side, and is otherwise carried along.
//! Anywhere else, DataFusion's treatment of NaN and of the two zeros would decide the answer.

use rand::prelude::*;

use super::forms::{Equality, Keys, Operand, Range, Term};
use super::generate::Generator;
use super::query::*;
use super::tables::TEXTS;

/// The columns that an expression may use, each with its position.
pub type Scope = [(usize, Column)];

pub fn scope(columns: &[Column], first: usize) -> Vec<(usize, Column)> {
    (first..).zip(columns.iter().cloned()).collect()
}

fn int(value: i64) -> Expr {
    Expr::Literal(Value::Int(value))
}

fn has(scope: &Scope, kind: Kind) -> bool {
    scope.iter().any(|(_, column)| column.kind == kind)
}

impl Generator<'_> {
    /// A kind that all the scopes have. Every relation has an integer.
    pub fn kind(&mut self, scopes: &[&Scope], floats: bool) -> Kind {
        let kind =
            self.pick(&[Kind::Int, Kind::Int, Kind::Int, Kind::Int, Kind::Text, Kind::Float, Kind::Bool]);
        let usable = scopes.iter().all(|scope| has(scope, kind)) && (floats || kind != Kind::Float);
        if usable { kind } else { Kind::Int }
    }

    pub fn literal(&mut self, kind: Kind) -> Expr {
        Expr::Literal(match kind {
            Kind::Int => Value::Int(self.pick(&[0, 1, 1, 2, 3, 7, 20])),
            Kind::Float => Value::Float(Float(100.0)),
            Kind::Text => Value::Text(self.pick(&TEXTS).into()),
            Kind::Bool => Value::Bool(self.rng.random()),
        })
    }

    /// A column of the kind, or a literal if there is none. Hot keys, merged keys and constants
    /// are preferred, since the plan treats them specially.
    pub fn column(&mut self, scope: &Scope, kind: Kind) -> Expr {
        let weight = |(_, column): &(usize, Column)| match column {
            _ if column.kind != kind => 0,
            Column { table: None, .. } => 12,
            _ if column.constant || column.name == "k" => 4,
            _ => 1,
        };
        match scope.choose_weighted(&mut self.rng, weight) {
            Ok((at, column)) => Expr::Column(*at, column.clone()),
            Err(_) => self.literal(kind),
        }
    }

    pub fn value(&mut self, scope: &Scope, kind: Kind) -> Expr {
        let column = self.column(scope, kind);
        if kind != Kind::Int {
            return column;
        }
        match self.draw() {
            Operand::Column => column,
            Operand::Cast => Expr::Cast(Box::new(column), self.pick(&["INT", "BIGINT"])),
            Operand::Plus => column.op(Op::Plus, int(1)),
            Operand::Modulo => column.op(Op::Modulo, int(self.pick(&[3, 7]))),
            Operand::Coalesce => Expr::Coalesce(Box::new([column, self.literal(kind)])),
        }
    }

    /// A condition on the rows of one scope.
    pub fn filter(&mut self, scope: &Scope) -> Expr {
        let kind = self.kind(&[scope], false);
        let value = self.value(scope, kind);
        match self.rng.random_range(0..10) {
            0 => Expr::IsNull(Box::new(value)),
            1 => Expr::Not(Box::new(Expr::IsNull(Box::new(value)))),
            2 => Expr::InList(Box::new(value), (0..4).map(|_| self.literal(kind)).collect()),
            3 => self.filter(scope).op(Op::Or, Expr::IsNull(Box::new(value))),
            4 => value.op(self.pick(&[Op::Eq, Op::LtEq]), self.column(scope, kind)),
            _ => value.op(self.pick(&[Op::Eq, Op::Eq, Op::NotEq, Op::Lt, Op::GtEq]), self.literal(kind)),
        }
    }

    /// Two values that can be compared, one of each scope.
    pub fn comparable(&mut self, left: &Scope, right: &Scope) -> (Expr, Expr) {
        if has(right, Kind::Text) && self.chance(0.04) {
            let digits = Expr::Cast(Box::new(self.column(left, Kind::Int)), "VARCHAR");
            return (digits, self.column(right, Kind::Text));
        }
        let kind = self.kind(&[left, right], true);
        (self.value(left, kind), self.value(right, kind))
    }

    pub fn equality(&mut self, left: &Scope, right: &Scope) -> Expr {
        let (left, right) = self.comparable(left, right);
        let op = match self.draw() {
            Equality::Plain => Op::Eq,
            Equality::NullSafe => Op::NotDistinct,
        };
        if self.chance(0.7) { left.op(op, right) } else { right.op(op, left) }
    }

    pub fn inequality(&mut self, left: &Scope, right: &Scope) -> Expr {
        let (left, right) = self.comparable(left, right);
        left.op(self.pick(&[Op::Lt, Op::LtEq, Op::Gt, Op::GtEq, Op::NotEq]), right)
    }

    /// The ends of an interval: a table's own if the scope has them, and otherwise any two columns.
    fn interval(&mut self, scope: &Scope, kind: Kind) -> (Expr, Expr) {
        let starts = |pair: &&Scope| {
            ["lo", "f", "s"].contains(&&*pair[0].1.name) && pair.iter().all(|(_, column)| column.kind == kind)
        };
        match scope.windows(2).filter(starts).choose(&mut self.rng) {
            Some(pair) => (self.column(&pair[..1], kind), self.column(&pair[1..], kind)),
            None => (self.column(scope, kind), self.column(scope, kind)),
        }
    }

    fn range(&mut self, left: &Scope, right: &Scope) -> Expr {
        let (points, intervals) = if self.chance(0.5) { (left, right) } else { (right, left) };
        let kind = self.pick(&[Kind::Int, Kind::Int, Kind::Float, Kind::Text]);
        let kind = if has(left, kind) && has(right, kind) { kind } else { Kind::Int };
        let (point, (low, high)) = (self.column(points, kind), self.interval(intervals, kind));
        let [below, above] = [(); 2].map(|_| self.pick(&[Op::Lt, Op::LtEq]));
        let from_low = low.clone().op(below, point.clone());
        match self.draw() {
            Range::Bound => from_low,
            Range::NotEqual => point.op(Op::NotEq, low),
            Range::Band => {
                let start = self.column(intervals, Kind::Int);
                let end = start.clone().op(Op::Plus, int(self.pick(&[0, 1, 4])));
                Expr::Between(Box::new([self.column(points, Kind::Int), start, end]))
            }
            Range::Point => from_low.op(Op::And, point.op(above, high)),
            Range::Overlap => {
                let (start, end) = self.interval(points, kind);
                low.op(below, end).op(Op::And, start.op(above, high))
            }
            Range::OpenByOr => {
                from_low.op(Op::And, point.op(above, high.clone()).op(Op::Or, Expr::IsNull(Box::new(high))))
            }
            Range::OpenByCoalesce => {
                let high = Expr::Coalesce(Box::new([high, self.literal(kind)]));
                from_low.op(Op::And, point.op(above, high))
            }
        }
    }

    fn term(&mut self, left: &Scope, right: &Scope) -> Expr {
        match self.draw() {
            Term::Range => self.range(left, right),
            Term::Residual if self.chance(0.5) => self.filter(left).op(Op::Or, self.filter(right)),
            Term::Residual => {
                let sum = self.column(left, Kind::Int).op(Op::Plus, self.column(right, Kind::Int));
                sum.op(Op::Modulo, int(3)).op(self.pick(&[Op::Eq, Op::NotEq]), int(0))
            }
            Term::LeftOnly => self.filter(left),
            Term::RightOnly => self.filter(right),
            Term::NoColumns => Expr::Unfoldable(self.chance(0.5)),
        }
    }

    pub fn join_condition(&mut self, left: &Scope, right: &Scope) -> Expr {
        let mut terms = match self.draw() {
            Keys::None => vec![self.term(left, right)],
            Keys::One => vec![self.equality(left, right)],
            Keys::Two => vec![self.equality(left, right), self.equality(left, right)],
            Keys::EitherOfTwo => vec![self.equality(left, right).op(Op::Or, self.equality(left, right))],
            Keys::InList => {
                let kind = self.kind(&[left, right], false);
                let list = vec![self.column(right, kind), self.column(right, kind)];
                vec![Expr::InList(Box::new(self.column(left, kind)), list)]
            }
        };
        for _ in 0..self.pick(&[0, 0, 0, 1, 1, 2]) {
            terms.push(self.term(left, right));
        }
        terms.shuffle(&mut self.rng);
        terms.into_iter().reduce(|all, term| all.op(Op::And, term)).unwrap()
    }
}
