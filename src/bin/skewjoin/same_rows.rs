//! Whether two results are both right answers to one query.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, LogicalPlanBuilder, SkipType};
use datafusion::prelude::SessionContext;
use datafusion_skewjoin::SkewJoinContext;

/// Sums of floats differ by about this much, relatively, when added in another order.
const TOLERANCE: f64 = 1e-6;

/// The floats of a row, and all its other values as text.
#[derive(Clone)]
struct Row {
    text: String,
    floats: Vec<f64>,
}

impl Row {
    fn compare(&self, other: &Row, tolerance: f64) -> Ordering {
        let floats = self.floats.iter().zip(&other.floats).map(|(a, b)| {
            let close = a == b
                || a.is_nan() && b.is_nan()
                || (a - b).abs() < tolerance * a.abs().max(b.abs()).max(1e-3);
            if close { Ordering::Equal } else { a.total_cmp(b) }
        });
        floats.fold(self.text.cmp(&other.text), Ordering::then)
    }

    fn matches(&self, other: &Row) -> bool {
        self.compare(other, TOLERANCE).is_eq()
    }
}

fn rows(batches: &[RecordBatch], columns: impl Fn(usize) -> bool) -> Result<Vec<Row>> {
    let mut all = Vec::new();
    for batch in batches {
        let mut rows = vec![Row { text: String::new(), floats: Vec::new() }; batch.num_rows()];
        for (_, column) in batch.columns().iter().enumerate().filter(|(i, _)| columns(*i)) {
            let floats =
                column.data_type().is_floating().then(|| cast(column, &DataType::Float64)).transpose()?;
            let (formatter, nulls) =
                (ArrayFormatter::try_new(column, &FormatOptions::new())?, column.logical_nulls());
            for (i, row) in rows.iter_mut().enumerate() {
                match &floats {
                    _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(i)) => row.text.push('-'),
                    Some(floats) => {
                        row.text.push('f');
                        row.floats.push(floats.as_primitive::<Float64Type>().value(i));
                    }
                    None => row.text += &format!("{:?}", formatter.value(i).try_to_string()?),
                }
            }
        }
        all.extend(rows);
    }
    Ok(all)
}

/// Whether each of `some` has a row of its own in `all`.
fn is_part_of(some: &[Row], all: &[Row]) -> bool {
    let sorted = |rows: &'_ [Row]| {
        let mut rows = rows.to_vec();
        rows.sort_by(|a, b| a.compare(b, 0.0));
        rows
    };
    let mut unused: std::collections::VecDeque<Row> = sorted(all).into();
    sorted(some).iter().all(|row| {
        // Rows whose first floats are all but equal may have sorted either way.
        while unused.front().is_some_and(|first| first.text < row.text) {
            unused.pop_front();
        }
        let found =
            unused.iter().take_while(|other| other.text == row.text).position(|other| other.matches(row));
        found.and_then(|position| unused.remove(position)).is_some()
    })
}

/// Compares `ours` with what `stock` gave. Where the query leaves a choice of rows or of order, it
/// is run again without its limit, to see what else was allowed.
pub async fn same_rows(
    stock_engine: &SessionContext,
    sql: &str,
    stock: &[RecordBatch],
    ours: &[RecordBatch],
) -> Result<bool> {
    let (stock, ours) = (rows(stock, |_| true)?, rows(ours, |_| true)?);
    if stock.len() != ours.len() {
        return Ok(false);
    }
    if stock.iter().zip(&ours).all(|(a, b)| a.matches(b)) {
        return Ok(true);
    }
    let query = stock_engine.sql_with_hints(sql).await?.into_unoptimized_plan();
    let width = query.schema().fields().len();
    let Some((skip, unlimited)) = with_sort_keys(query)? else { return Ok(is_part_of(&ours, &stock)) };
    let all = stock_engine.execute_logical_plan(unlimited).await?.collect().await?;
    let (values, keys) = (rows(&all, |i| i < width)?, rows(&all, |i| i >= width)?);
    // Each run of ties may be in any order, and a limit may cut it anywhere.
    let mut start = 0;
    let ties_agree = keys.chunk_by(Row::matches).all(|ties| {
        let range = start..start + ties.len();
        start = range.end;
        let place = |position: usize| position.saturating_sub(skip).min(ours.len());
        let taken = &ours[place(range.start)..place(range.end)];
        taken.is_empty() || is_part_of(taken, &values[range])
    });
    Ok(ties_agree && values.len() >= skip + ours.len())
}

/// The query's offset, and the query without its limit and with its sort keys as further columns.
/// `None` if it has neither a limit nor an order.
fn with_sort_keys(query: LogicalPlan) -> Result<Option<(usize, LogicalPlan)>> {
    let (skip, query) = match &query {
        LogicalPlan::Limit(limit) => match (limit.get_skip_type()?, limit.get_fetch_type()?) {
            (SkipType::Literal(skip), FetchType::Literal(_)) => (Some(skip), Arc::clone(&limit.input)),
            _ => return Ok(None),
        },
        _ => (None, Arc::new(query)),
    };
    let (columns, input) = match query.as_ref() {
        LogicalPlan::Projection(projection) => (projection.expr.clone(), &projection.input),
        other => (other.schema().columns().into_iter().map(Expr::Column).collect(), &query),
    };
    let LogicalPlan::Sort(sort) = input.as_ref() else {
        return Ok(skip.map(|skip| (skip, Arc::unwrap_or_clone(query))));
    };
    let keys = sort.expr.iter().enumerate().map(|(i, key)| key.expr.clone().alias(format!("__sort_key_{i}")));
    let plan =
        LogicalPlanBuilder::from(Arc::clone(input)).project(columns.into_iter().chain(keys))?.build()?;
    Ok(Some((skip.unwrap_or(0), plan)))
}
