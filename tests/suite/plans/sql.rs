//! The query tree as SQL text.

use std::fmt::{Display, Formatter, Result};

use super::query::*;

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn when(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

/// As Arrow prints it, which for all but text is also its literal.
impl Display for Value {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Value::Int(value) => write!(f, "{value}"),
            Value::Float(Float(value)) => write!(f, "{value:?}"),
            Value::Text(value) => write!(f, "{value}"),
            Value::Bool(value) => write!(f, "{value}"),
            Value::Null => write!(f, "NULL"),
        }
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter) -> Result {
        f.write_str(match self {
            Op::Eq => "=",
            Op::NotDistinct => "IS NOT DISTINCT FROM",
            Op::NotEq => "<>",
            Op::Lt => "<",
            Op::LtEq => "<=",
            Op::Gt => ">",
            Op::GtEq => ">=",
            Op::And => "AND",
            Op::Or => "OR",
            Op::Plus => "+",
            Op::Modulo => "%",
        })
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Expr::Column(_, Column { table: Some(table), name, .. }) => write!(f, "{table}.{name}"),
            Expr::Column(_, column) => write!(f, "{}", column.name),
            Expr::Literal(Value::Text(text)) => write!(f, "'{text}'"),
            Expr::Literal(value) => write!(f, "{value}"),
            Expr::Unfoldable(truth) => write!(f, "(random() {} 2)", if *truth { "<" } else { ">" }),
            Expr::Cast(value, to) => write!(f, "CAST({value} AS {to})"),
            Expr::Binary(left, op, right) => write!(f, "({left} {op} {right})"),
            Expr::Not(value) => write!(f, "(NOT {value})"),
            Expr::IsNull(value) => write!(f, "({value} IS NULL)"),
            Expr::Coalesce(values) => write!(f, "coalesce({})", list(values.iter())),
            Expr::Case(parts) => write!(f, "CASE WHEN {} THEN {} ELSE {} END", parts[0], parts[1], parts[2]),
            Expr::Between(parts) => write!(f, "({} BETWEEN {} AND {})", parts[0], parts[1], parts[2]),
            Expr::InList(value, values) => write!(f, "({value} IN ({}))", list(values)),
            Expr::Exists { select, negated } => write!(f, "({}EXISTS ({select}))", when(*negated, "NOT ")),
            Expr::In { operands, select, negated } => match &operands[..] {
                [operand] => write!(f, "({operand} {}IN ({select}))", when(*negated, "NOT ")),
                _ => write!(f, "(({}) {}IN ({select}))", list(operands), when(*negated, "NOT ")),
            },
            Expr::Scalar(select) => write!(f, "({select})"),
        }
    }
}

impl Display for Aggregate {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Aggregate::CountRows => write!(f, "count(*)"),
            Aggregate::Count(value) => write!(f, "count({value})"),
            Aggregate::Sum(value) => write!(f, "sum({value})"),
            Aggregate::Min(value) => write!(f, "min({value})"),
            Aggregate::Max(value) => write!(f, "max({value})"),
        }
    }
}

impl Display for Item {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            Item::Value(value) => write!(f, "{value}"),
            Item::Aggregate(aggregate) => write!(f, "{aggregate}"),
            Item::Window { aggregate, partition, order } => {
                let order = order.as_ref().map(|order| format!(" ORDER BY {order} NULLS LAST"));
                write!(f, "{aggregate} OVER (PARTITION BY {partition}{})", order.unwrap_or_default())
            }
        }
    }
}

impl Display for Select {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let items = self.items.iter().zip(&self.columns).map(|(item, column)| match item {
            _ if self.widened && column.kind == Kind::Int => {
                format!("CAST({item} AS BIGINT) AS {}", column.name)
            }
            Item::Value(Expr::Column(_, own)) if own.name == column.name => item.to_string(),
            _ => format!("{item} AS {}", column.name),
        });
        let items = if self.star { "*".to_owned() } else { list(items) };
        let hints = format!("/*+ {} */ ", list(&self.hints));
        let (hints, distinct) = (when(!self.hints.is_empty(), &hints), when(self.distinct, "DISTINCT "));
        write!(f, "SELECT {hints}{distinct}{items} FROM {}", self.from)?;
        if let Some(filter) = &self.filter {
            write!(f, " WHERE {filter}")?;
        }
        // Positions, since a name could mean a column of the input or an alias of the output.
        let keys: Vec<_> =
            (1..).zip(&self.items).filter(|(_, item)| !matches!(item, Item::Aggregate(_))).collect();
        if !keys.is_empty() && keys.len() < self.items.len() {
            write!(f, " GROUP BY {}", list(keys.iter().map(|(position, _)| position)))?;
        }
        Ok(())
    }
}

impl Display for SortKey {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let nulls = if self.nulls_first { "FIRST" } else { "LAST" };
        write!(f, "{}{} NULLS {nulls}", self.column + 1, when(self.descending, " DESC"))
    }
}

impl Display for Query {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let selects: Vec<_> = self.selects.iter().map(Select::to_string).collect();
        f.write_str(&selects.join(if self.union_all { " UNION ALL " } else { " UNION " }))?;
        if !self.order.is_empty() {
            write!(f, " ORDER BY {}", list(&self.order))?;
        }
        self.limit.map_or(Ok(()), |limit| write!(f, " LIMIT {limit}"))
    }
}

impl Display for Join {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let join_type = match self.join_type {
            JoinType::Inner => "INNER",
            JoinType::Left => "LEFT",
            JoinType::Right => "RIGHT",
            JoinType::Full => "FULL",
            JoinType::LeftSemi => "LEFT SEMI",
            JoinType::RightSemi => "RIGHT SEMI",
            JoinType::LeftAnti => "LEFT ANTI",
            JoinType::RightAnti => "RIGHT ANTI",
            JoinType::Cross => "CROSS",
        };
        let natural = when(matches!(self.constraint, Constraint::Natural(_)), "NATURAL ");
        write!(f, "{} {natural}{join_type} JOIN ", self.left)?;
        match &self.right.source {
            Source::Join(join) => write!(f, "({join})")?,
            _ => write!(f, "{}", self.right)?,
        }
        match &self.constraint {
            Constraint::On(condition) => write!(f, " ON {condition}"),
            Constraint::Using(names) => write!(f, " USING ({})", list(names)),
            Constraint::None | Constraint::Natural(_) => Ok(()),
        }
    }
}

impl Display for Relation {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match &self.source {
            Source::Table { name, alias } => write!(f, "{name} {alias}"),
            Source::Derived { query, alias } => write!(f, "({query}) {alias}"),
            Source::Join(join) => write!(f, "{join}"),
        }
    }
}
