//! How large a graph's inputs are, and how many of their pairs each condition keeps.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, NullArray};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::{ColumnStatistics, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, conjunction};
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};
use foldhash::quality::FixedState;

use super::definition::{JoinGraph, Term};
use super::links::Link;
use super::sample::{KeyCounts, Sample, unnamed_batch};
use crate::join::{Key, Nulls};
use crate::kernel::pick_rows;
use crate::side::{PerSide, Side};

/// The share of rows that a term is taken to keep where it can't be tried.
const UNTRIED_SHARE: f64 = 0.5;
/// Terms are tried on this many random combinations of sampled rows.
const TRIALS: usize = 1024;

/// All that the choice of an order depends on, besides the graph.
#[derive(Debug)]
pub(crate) struct Facts {
    /// For each input.
    pub rows: Vec<f64>,
    /// Each with the share of all pairs of its two inputs whose keys match.
    pub links: Vec<(Link, f64)>,
    /// For each term, the share of rows that it keeps.
    pub terms: Vec<f64>,
}

impl Facts {
    /// From a sample of each input. Unlike a count of distinct keys, that shows the hot ones.
    pub fn observed(graph: &JoinGraph, links: Vec<Link>, samples: &[Sample]) -> Result<Self> {
        let mut counted: HashMap<_, Rc<KeyCounts>> = HashMap::new();
        let mut shares = Vec::new();
        for link in &links {
            let counts = PerSide::try_from_fn(|side| -> Result<_> {
                let keys =
                    link.keys.iter().map(|key| (Arc::clone(&key.exprs[side]), key.nulls == Nulls::Equal));
                let keys = (link.ends[side], keys.collect::<Vec<_>>());
                let counts = match counted.get(&keys) {
                    Some(counts) => Rc::clone(counts),
                    None => Rc::new(samples[keys.0].count(&keys.1)?),
                };
                counted.insert(keys, Rc::clone(&counts));
                Ok(counts)
            })?;
            shares.push(matching_share(link.ends.map(|input| &samples[input]), &counts));
        }
        // The two ends of a range are far from independent, so terms of the same inputs are tried together.
        let is_alike =
            |a: &Term, b: &Term| (a.test.needs, a.owner) == (b.test.needs, b.owner) && !b.test.can_fail;
        let share =
            |(at, term): (usize, &Term)| match graph.terms[..at].iter().any(|other| is_alike(term, other)) {
                _ if term.test.can_fail => UNTRIED_SHARE,
                true => 1.0,
                false => {
                    let terms = graph.terms.iter().filter(|other| is_alike(term, other));
                    let test = conjunction(terms.map(|term| Arc::clone(&term.test.expr)));
                    passing_share(graph, &test, samples).unwrap_or(UNTRIED_SHARE)
                }
            };
        Ok(Self {
            rows: samples.iter().map(|sample| sample.rows.max(1.0)).collect(),
            links: links.into_iter().zip(shares).collect(),
            terms: graph.terms.iter().enumerate().map(share).collect(),
        })
    }

    /// From statistics alone; `None` if the size of some input is unknown.
    pub fn estimated(graph: &JoinGraph) -> Result<Option<Self>> {
        let rows = graph.nodes.iter().map(|node| Some(node.estimate.size?.rows.max(1) as f64));
        let Some(rows) = rows.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let statistics = graph
            .inputs
            .iter()
            .map(|input| StatisticsContext::new().compute(input.as_ref(), &StatisticsArgs::new()));
        let statistics = statistics.collect::<Result<Vec<_>>>()?;
        // A key is taken to range over the values of whichever end has fewer, before any filter.
        let values = |link: &Link, side: Side| {
            let input = link.ends[side];
            let of_key = |key: &Key| {
                let column = key.exprs[side].downcast_ref::<Column>()?;
                distinct_values(statistics[input].column_statistics.get(column.index())?)
            };
            let table_rows = graph.nodes[input].table_rows.map_or(rows[input], |rows| rows.max(1) as f64);
            link.keys
                .iter()
                .map(of_key)
                .product::<Option<f64>>()
                .map_or(table_rows, |values| values.min(table_rows))
        };
        let with_share = |link: Link| {
            let share = 1.0 / values(&link, Side::Left).min(values(&link, Side::Right));
            (link, share)
        };
        let links = graph.links()?.into_iter().map(with_share).collect();
        Ok(Some(Self { links, terms: vec![UNTRIED_SHARE; graph.terms.len()], rows }))
    }
}

fn distinct_values(column: &ColumnStatistics) -> Option<f64> {
    let span = || {
        let least = column.min_value.get_value().filter(|least| least.data_type().is_integer())?;
        Some(least.distance_u64(column.max_value.get_value()?)? as f64 + 1.0)
    };
    column.distinct_count.get_value().map(|count| *count.max(&1) as f64).or_else(span)
}

fn matching_share(samples: PerSide<&Sample>, counts: &PerSide<Rc<KeyCounts>>) -> f64 {
    let drawn = samples.map(|sample| sample.batch.num_rows().max(1) as f64);
    // The chance that two rows of one side have the same key, counting a row with itself.
    let repeats = PerSide::from_fn(|side| {
        counts[side].twins() / drawn[side].powi(2) + 1.0 / samples[side].rows.max(1.0)
    });
    let matches = counts.left.matches(&counts.right);
    let most =
        Side::BOTH.into_iter().filter(|side| counts[*side].twins() == 0.0).map(|unique| repeats[unique]);
    let most = most.fold((repeats.left * repeats.right).sqrt(), f64::min);
    match matches > 0.0 || samples.left.is_even && samples.right.is_even {
        true => (matches.max(0.5) / (drawn.left * drawn.right)).min(most),
        // A sorted input may have its partners further on.
        false => repeats.left.min(repeats.right),
    }
}

fn passing_share(graph: &JoinGraph, test: &PhysicalExprRef, samples: &[Sample]) -> Result<f64> {
    let sources = graph.sources();
    let unused: ArrayRef = Arc::new(NullArray::new(TRIALS));
    let mut columns = vec![unused; sources.len()];
    let mut fewest = f64::MAX;
    for column in collect_columns(test) {
        let (input, at) = sources[column.index()];
        let Sample { batch, rows, .. } = &samples[input];
        let draw =
            |trial: usize| FixedState::default().hash_one((input, trial)) % batch.num_rows().max(1) as u64;
        columns[column.index()] =
            pick_rows(batch.column(at), &(0..TRIALS).map(|trial| draw(trial) as u32).collect::<Vec<_>>())?;
        fewest = fewest.min(rows.max(1.0));
    }
    let verdicts = test.evaluate(&unnamed_batch(columns, TRIALS)?)?.into_array(TRIALS)?;
    let least = 0.5 / TRIALS as f64;
    Ok(match as_boolean_array(&verdicts)?.true_count() {
        // Somewhere between what the trials could have missed, and one partner a row.
        0 => (least / fewest).sqrt().min(least),
        passed => passed as f64 / TRIALS as f64,
    })
}
