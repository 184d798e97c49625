//! The answers, by nested loops.

use std::collections::BTreeMap;

use datafusion::common::JoinType;

#[derive(Debug, Clone)]
pub struct Row {
    pub id: i64,
    pub key: Vec<Option<i64>>,
    pub v: Option<i64>,
}

/// A row of a join.
pub struct Joined<'a> {
    pub left: Option<&'a Row>,
    pub right: Option<&'a Row>,
    pub mark: Option<bool>,
}

pub fn join<'a>(
    left: &'a [Row],
    right: &'a [Row],
    join_type: JoinType,
    null_safe: bool,
    residual: bool,
) -> Vec<Joined<'a>> {
    let matches = |l: &Row, r: &Row| {
        l.key == r.key
            && (null_safe || !l.key.contains(&None))
            && (!residual || l.v.zip(r.v).is_some_and(|(l, r)| l + 1 < r))
    };
    let pairs = left.iter().flat_map(|l| {
        right.iter().filter(move |r| matches(l, r)).map(move |r| Joined {
            left: Some(l),
            right: Some(r),
            mark: None,
        })
    });
    let lefts = left.iter().map(|l| Joined {
        left: Some(l),
        right: None,
        mark: Some(right.iter().any(|r| matches(l, r))),
    });
    let rights = right.iter().map(|r| Joined {
        left: None,
        right: Some(r),
        mark: Some(left.iter().any(|l| matches(l, r))),
    });
    let having =
        |mark: bool| move |row: Joined<'a>| (row.mark == Some(mark)).then_some(Joined { mark: None, ..row });
    match join_type {
        JoinType::Inner => pairs.collect(),
        JoinType::Left => pairs.chain(lefts.filter_map(having(false))).collect(),
        JoinType::Right => pairs.chain(rights.filter_map(having(false))).collect(),
        JoinType::Full => pairs.chain(lefts.chain(rights).filter_map(having(false))).collect(),
        JoinType::LeftSemi => lefts.filter_map(having(true)).collect(),
        JoinType::RightSemi => rights.filter_map(having(true)).collect(),
        JoinType::LeftAnti => lefts.filter_map(having(false)).collect(),
        JoinType::RightAnti => rights.filter_map(having(false)).collect(),
        JoinType::LeftMark => lefts.collect(),
        JoinType::RightMark => rights.collect(),
    }
}

/// What a query does with the join's rows. `k` is the first key column of one side.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Above {
    Nothing,
    CountAll,
    GroupBy,
    Window,
    OrderBy,
    /// Another join on `k`, with the table that `k` came from.
    Join,
}

impl Above {
    pub const ALL: [Above; 8] = [
        Self::Nothing,
        Self::Nothing,
        Self::Nothing,
        Self::CountAll,
        Self::GroupBy,
        Self::Window,
        Self::OrderBy,
        Self::Join,
    ];

    pub fn sql(self, keyed_table: &str) -> String {
        match self {
            Above::Nothing => "SELECT lid, rid, mark, ltext, rtext FROM j".to_owned(),
            Above::CountAll => "SELECT count(*) FROM j".to_owned(),
            Above::GroupBy => "SELECT count(*), min(lid), max(rid) FROM j GROUP BY k".to_owned(),
            Above::Window => "SELECT lid, rid, count(*) OVER (PARTITION BY k) FROM j".to_owned(),
            Above::OrderBy => {
                "SELECT lid, rid FROM j ORDER BY rid DESC NULLS LAST, lid NULLS FIRST LIMIT 20".to_owned()
            }
            Above::Join => {
                format!("SELECT lid, rid, t.id FROM j JOIN {keyed_table} t ON j.k = t.k0 AND t.id % 16 = 0")
            }
        }
    }

    pub fn apply(self, mut rows: Vec<Joined>, keyed_left: bool, keyed_table: &[Row]) -> Vec<String> {
        fn show(value: Option<impl ToString>) -> String {
            value.map_or("NULL".to_owned(), |value| value.to_string())
        }
        let id = |row: Option<&Row>| row.map(|row| row.id);
        let ids = |row: &Joined| format!("{} {}", show(id(row.left)), show(id(row.right)));
        let key = |row: &Joined| if keyed_left { row.left } else { row.right }.and_then(|row| row.key[0]);
        if self == Above::OrderBy {
            rows.sort_by_key(|row| (std::cmp::Reverse(id(row.right)), id(row.left)));
            return rows.iter().take(20).map(ids).collect();
        }
        let mut groups: BTreeMap<Option<i64>, Vec<&Joined>> = BTreeMap::new();
        rows.iter().for_each(|row| groups.entry(key(row)).or_default().push(row));
        match self {
            Above::CountAll => vec![rows.len().to_string()],
            Above::GroupBy => {
                let summary = |group: &Vec<&Joined>| {
                    let (least, greatest) = (
                        group.iter().filter_map(|row| id(row.left)).min(),
                        group.iter().filter_map(|row| id(row.right)).max(),
                    );
                    format!("{} {} {}", group.len(), show(least), show(greatest))
                };
                groups.values().map(summary).collect()
            }
            Above::Window => {
                rows.iter().map(|row| format!("{} {}", ids(row), groups[&key(row)].len())).collect()
            }
            Above::Join => {
                let partners = |row: &Joined| {
                    let found = keyed_table
                        .iter()
                        .filter(|other| other.id % 16 == 0 && key(row).is_some() && other.key[0] == key(row));
                    found.map(|other| format!("{} {}", ids(row), other.id)).collect::<Vec<_>>()
                };
                rows.iter().flat_map(partners).collect()
            }
            _ => {
                let text = |row: Option<&Row>| show(row.and_then(payload));
                rows.iter()
                    .map(|row| {
                        format!("{} {} {} {}", ids(row), show(row.mark), text(row.left), text(row.right))
                    })
                    .collect()
            }
        }
    }
}

/// A string that travels with a row.
pub fn payload(row: &Row) -> Option<String> {
    (row.id % 7 != 3).then(|| format!("{}-{}", "x".repeat(row.id as usize % 20), row.id))
}
