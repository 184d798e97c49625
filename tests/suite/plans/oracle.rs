//! Evaluates the query tree by nested loops and three-valued logic, with no help from DataFusion.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::query::*;

/// The rows that an expression sees: a join's left and right, or a subquery's outer and own.
#[derive(Clone, Copy)]
struct Pair<'a>(&'a [Value], &'a [Value]);

fn not(value: Value) -> Value {
    if let Value::Bool(value) = value { Value::Bool(!value) } else { Value::Null }
}

/// `OR` of the values if `decisive` is true, and `AND` if it is false.
fn connect(decisive: bool, values: impl IntoIterator<Item = Value>) -> Value {
    let mut result = Value::Bool(!decisive);
    for value in values {
        match value {
            Value::Bool(truth) if truth == decisive => return value,
            Value::Null => result = Value::Null,
            _ => {}
        }
    }
    result
}

fn apply(left: &Value, op: Op, right: &Value) -> Value {
    match (left, op, right) {
        (_, Op::NotDistinct, _) => Value::Bool(left == right),
        (Value::Null, _, _) | (_, _, Value::Null) => Value::Null,
        (Value::Int(left), Op::Plus, Value::Int(right)) => Value::Int(left + right),
        (Value::Int(left), Op::Modulo, Value::Int(right)) => Value::Int(left % right),
        (_, Op::Eq, _) => Value::Bool(left == right),
        (_, Op::NotEq, _) => Value::Bool(left != right),
        (_, Op::Lt, _) => Value::Bool(left < right),
        (_, Op::LtEq, _) => Value::Bool(left <= right),
        (_, Op::Gt, _) => Value::Bool(left > right),
        (_, Op::GtEq, _) => Value::Bool(left >= right),
        _ => unreachable!("{left} {op} {right}"),
    }
}

impl Expr {
    fn holds(&self, pair: Pair) -> bool {
        matches!(self.value(pair), Value::Bool(true))
    }

    fn value(&self, pair: Pair) -> Value {
        let of = |expr: &Expr| expr.value(pair);
        match self {
            Expr::Column(at, _) if *at < pair.0.len() => pair.0[*at].clone(),
            Expr::Column(at, _) => pair.1[at - pair.0.len()].clone(),
            Expr::Literal(value) => value.clone(),
            Expr::Unfoldable(truth) => Value::Bool(*truth),
            Expr::Cast(value, to) => match of(value) {
                Value::Int(value) if *to == "VARCHAR" => Value::Text(value.to_string().into()),
                value => value,
            },
            Expr::Binary(left, op @ (Op::And | Op::Or), right) => match (of(left), *op == Op::Or) {
                (Value::Bool(truth), decisive) if truth == decisive => Value::Bool(truth),
                (left, decisive) => connect(decisive, [left, of(right)]),
            },
            Expr::Binary(left, op, right) => apply(&of(left), *op, &of(right)),
            Expr::Not(value) => not(of(value)),
            Expr::IsNull(value) => Value::Bool(of(value) == Value::Null),
            Expr::Coalesce(values) => match of(&values[0]) {
                Value::Null => of(&values[1]),
                value => value,
            },
            Expr::Case(parts) => of(&parts[if parts[0].holds(pair) { 1 } else { 2 }]),
            Expr::Between(parts) => {
                let [value, low, high] = parts.each_ref().map(of);
                connect(false, [apply(&value, Op::GtEq, &low), apply(&value, Op::LtEq, &high)])
            }
            Expr::InList(value, list) => {
                connect(true, list.iter().map(|item| apply(&of(value), Op::Eq, &of(item))))
            }
            Expr::Exists { select, negated } => {
                Value::Bool(select.rows(&[pair.0, pair.1].concat()).is_empty() == *negated)
            }
            Expr::In { operands, select, negated } => {
                let operands: Row = operands.iter().map(of).collect();
                let equals = |row: &Row| {
                    connect(false, operands.iter().zip(row).map(|(left, right)| apply(left, Op::Eq, right)))
                };
                let found = connect(true, select.rows(&[pair.0, pair.1].concat()).iter().map(equals));
                if *negated { not(found) } else { found }
            }
            Expr::Scalar(select) => select.rows(&[pair.0, pair.1].concat())[0][0].clone(),
        }
    }
}

impl Aggregate {
    fn over(&self, rows: &[Pair]) -> Value {
        let values = |expr: &Expr| -> Vec<Value> {
            rows.iter().map(|row| expr.value(*row)).filter(|value| *value != Value::Null).collect()
        };
        let result = match self {
            Aggregate::CountRows => Some(Value::Int(rows.len() as i64)),
            Aggregate::Count(expr) => Some(Value::Int(values(expr).len() as i64)),
            Aggregate::Sum(expr) => {
                values(expr).into_iter().reduce(|sum, value| apply(&sum, Op::Plus, &value))
            }
            Aggregate::Min(expr) => values(expr).into_iter().min(),
            Aggregate::Max(expr) => values(expr).into_iter().max(),
        };
        result.unwrap_or(Value::Null)
    }
}

impl Item {
    /// `rows` is the row's group for an aggregate, and the whole input for a window.
    fn value(&self, row: Pair, rows: &[Pair]) -> Value {
        match self {
            Item::Value(expr) => expr.value(row),
            Item::Aggregate(aggregate) => aggregate.over(rows),
            Item::Window { aggregate, partition, order } => {
                let own = partition.value(row);
                let in_frame = |other: &Pair| {
                    partition.value(*other) == own
                        && order.as_ref().is_none_or(|order| order.value(*other) <= order.value(row))
                };
                aggregate.over(&rows.iter().copied().filter(in_frame).collect::<Vec<_>>())
            }
        }
    }
}

fn deduplicate(rows: &mut Vec<Row>) {
    rows.sort();
    rows.dedup();
}

impl Select {
    pub fn rows(&self, outer: &[Value]) -> Vec<Row> {
        let passes = |row: &Pair| self.filter.as_ref().is_none_or(|filter| filter.holds(*row));
        let input: Vec<_> = self.from.rows.iter().map(|row| Pair(outer, row)).filter(passes).collect();
        let output = |row: Pair, rows: &[Pair]| self.items.iter().map(|item| item.value(row, rows)).collect();
        let keys: Vec<_> = self.items.iter().filter(|item| !matches!(item, Item::Aggregate(_))).collect();
        let mut rows: Vec<Row> = if keys.len() == self.items.len() {
            input.iter().map(|row| output(*row, &input)).collect()
        } else if keys.is_empty() {
            vec![output(Pair(outer, &[]), &input)]
        } else {
            let mut groups = BTreeMap::<Row, Vec<Pair>>::new();
            for row in &input {
                groups.entry(keys.iter().map(|key| key.value(*row, &[])).collect()).or_default().push(*row);
            }
            groups.values().map(|group| output(group[0], group)).collect()
        };
        if self.distinct {
            deduplicate(&mut rows);
        }
        rows
    }
}

impl SortKey {
    fn compare(&self, a: &Row, b: &Row) -> Ordering {
        let (a, b) = (&a[self.column], &b[self.column]);
        let reversed =
            if *a == Value::Null || *b == Value::Null { self.nulls_first } else { self.descending };
        if reversed { b.cmp(a) } else { a.cmp(b) }
    }
}

impl Query {
    pub fn rows(&self) -> Vec<Row> {
        let mut rows: Vec<Row> = self.selects.iter().flat_map(|select| select.rows(&[])).collect();
        if self.selects.len() > 1 && !self.union_all {
            deduplicate(&mut rows);
        }
        rows.sort_by(|a, b| {
            self.order.iter().fold(Ordering::Equal, |so_far, key| so_far.then(key.compare(a, b)))
        });
        rows.truncate(self.limit.unwrap_or(usize::MAX));
        rows
    }
}

impl Join {
    /// The positions of each key of `USING`, on the left and on the right. A merged key comes first
    /// in its relation, so it is found before the columns that it stands for.
    fn keys(&self) -> Vec<(usize, usize)> {
        let (Constraint::Using(names) | Constraint::Natural(names)) = &self.constraint else { return vec![] };
        let find =
            |side: &Relation, name: &str| side.columns.iter().position(|column| column.name == name).unwrap();
        names.iter().map(|name| (find(&self.left, name), find(&self.right, name))).collect()
    }

    /// Evaluates the join, unless it has more rows than `limit`.
    pub fn relation(self, limit: usize) -> Option<Relation> {
        use JoinType::*;
        let (left, right, keys) = (&self.left, &self.right, self.keys());
        let matches = |l: &Row, r: &Row| match &self.constraint {
            Constraint::On(condition) => condition.holds(Pair(l, r)),
            _ => keys.iter().all(|&(i, j)| apply(&l[i], Op::Eq, &r[j]) == Value::Bool(true)),
        };
        // Keys that the left side merged give way to those of this join.
        let replaced = left.columns.iter().take_while(|column| column.table.is_none()).count();
        let combine = |l: &Row, r: &Row| -> Row {
            let merged = keys.iter().map(|&(i, j)| if l[i] == Value::Null { &r[j] } else { &l[i] });
            merged.chain(&l[replaced..]).chain(r).cloned().collect()
        };

        let (mut left_matched, mut right_matched) =
            (vec![false; left.rows.len()], vec![false; right.rows.len()]);
        let emits_pairs = matches!(self.join_type, Inner | Left | Right | Full | Cross);
        let mut rows = Vec::new();
        for (i, l) in left.rows.iter().enumerate() {
            for (j, r) in right.rows.iter().enumerate() {
                if matches(l, r) {
                    (left_matched[i], right_matched[j]) = (true, true);
                    rows.extend(emits_pairs.then(|| combine(l, r)));
                }
            }
            if rows.len() > limit {
                return None;
            }
        }

        let those = |side: &Relation, matched: &[bool], wanted: bool| -> Vec<Row> {
            side.rows
                .iter()
                .zip(matched)
                .filter(|(_, is)| **is == wanted)
                .map(|(row, _)| row.clone())
                .collect()
        };
        let nulls = |side: &Relation| vec![Value::Null; side.columns.len()];
        if matches!(self.join_type, Left | Full) {
            rows.extend(those(left, &left_matched, false).iter().map(|l| combine(l, &nulls(right))));
        }
        if matches!(self.join_type, Right | Full) {
            rows.extend(those(right, &right_matched, false).iter().map(|r| combine(&nulls(left), r)));
        }
        let (columns, rows) = match self.join_type {
            LeftSemi | LeftAnti => {
                (left.columns.clone(), those(left, &left_matched, self.join_type == LeftSemi))
            }
            RightSemi | RightAnti => {
                (right.columns.clone(), those(right, &right_matched, self.join_type == RightSemi))
            }
            _ => {
                let merged = keys.iter().map(|&(i, _)| Column { table: None, ..left.columns[i].clone() });
                (merged.chain(left.columns[replaced..].iter().chain(&right.columns).cloned()).collect(), rows)
            }
        };
        (rows.len() <= limit).then_some(Relation { source: Source::Join(self), columns, rows })
    }
}
