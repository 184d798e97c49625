//! Making a [`Prober`]: choosing how each part of the filter is applied, and building the table.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use datafusion::common::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, lit};
use datafusion::physical_expr::{PhysicalExprRef, split_conjunction};

use super::Resources;
use super::bind::{Binder, PerRow};
use super::bits::SharedMarks;
use super::keys::Keys;
use super::output::Source;
use super::parallel::{morsels, parallel};
use super::probe::{Prober, Shortcut};
use super::residual::Residual;
use super::search::{Axes, BranchIndex, Extremes, SortedRuns};
use super::spec::{JoinSpec, KeySpec, Tally};
use super::table::{Duplicates, Table};
use crate::join::{Emit, Parts};
use crate::side::{PerSide, Side};

/// The way to find a probe row's partners that the filter allows, with the test that then remains.
enum Finder {
    /// Tests all rows of the key.
    Runs(Option<Residual>),
    Extremes(Axes),
    Sorted(Axes, Option<Residual>),
    Branches(Vec<(KeySpec, Option<Residual>)>),
}

/// A join bound to a build side.
struct Binding {
    output: Vec<Source>,
    per_row: PerSide<PerRow>,
    pairwise: Option<Residual>,
    finder: Option<Finder>,
}

impl Binding {
    /// Only if `early` is any part of the filter evaluated before a row has met a partner.
    fn try_new(spec: &JoinSpec, emit: Emit, build: Side, early: bool) -> Result<Self> {
        let mut binder = Binder::new(spec, emit, build);
        let source =
            |column: Option<(Side, usize)>| column.map_or(Source::Mark, |(side, i)| binder.column(side, i));
        let output = spec.join.columns().into_iter().map(source).collect();
        let (mut pairwise, mut finder) = (None, None);
        if let Some(parts) = &spec.parts {
            let early = early && !parts.is_opaque;
            if early {
                Side::BOTH.into_iter().try_for_each(|side| binder.test_early(parts, side))?;
                finder = Some(Finder::try_new(spec, parts, emit, &mut binder)?);
            }
            if !matches!(finder, Some(Finder::Extremes(_))) {
                // In the order written, in which one term may guard the next.
                let terms = split_conjunction(parts.filter.expression()).into_iter();
                let terms = terms.filter(|term| !(early && parts.terms[build].contains(term))).cloned();
                pairwise = binder.residual(parts, terms, PerSide::with(build, early, false))?;
            }
        }
        Ok(Self { output, per_row: binder.per_row, pairwise, finder })
    }

    /// The keys of each batch, NULL where a row can match nothing, and the columns to store.
    async fn evaluate(
        &self,
        spec: &Arc<JoinSpec>,
        (build, batches): (Side, &[RecordBatch]),
        resources: Resources,
    ) -> Result<(Vec<Keys>, Vec<Vec<ArrayRef>>)> {
        let (spec, per_row) = (Arc::clone(spec), self.per_row[build].clone());
        let evaluate = move |batch: &RecordBatch| {
            let keys = spec.keys.encode(build, batch)?;
            let live =
                || keys.valid().map_or(BooleanBuffer::new_set(keys.len()), |valid| valid.inner().clone());
            let (values, passed) = per_row.evaluate(batch, live)?;
            Ok((keys.restricted(passed.as_ref()), values))
        };
        let morsels = morsels(batches.to_vec(), RecordBatch::num_rows, resources);
        let evaluate =
            move |morsel: Vec<RecordBatch>| -> Vec<Result<_>> { morsel.iter().map(&evaluate).collect() };
        parallel(resources.workers, morsels, evaluate).await?.into_iter().flatten().collect()
    }
}

impl Finder {
    fn try_new(spec: &JoinSpec, parts: &Parts, emit: Emit, binder: &mut Binder) -> Result<Self> {
        let both = PerSide::new(true, true);
        if let ([bound], []) = (&parts.bounds[..], &parts.rest[..])
            && !emit.pairs
            && bound.open.is_none()
        {
            return Axes::single(bound, parts, binder).map(Finder::Extremes);
        }
        if let Some((axes, unsettled)) = Axes::choose(parts, binder)? {
            let terms = unsettled.into_iter().chain(parts.rest.iter().cloned());
            return Ok(Finder::Sorted(axes, binder.residual(parts, terms, both)?));
        }
        if parts.branches.is_empty() {
            let terms = parts.bounds.iter().map(|bound| &bound.term).chain(&parts.rest).cloned();
            return binder.residual(parts, terms, both).map(Finder::Runs);
        }
        let branch = |number: usize| {
            let (earlier, own) = (&parts.branches[..number], &parts.branches[number]);
            let is_not_true = |term: &PhysicalExprRef| {
                Arc::new(BinaryExpr::new(Arc::clone(term), Operator::IsDistinctFrom, lit(true))) as _
            };
            // A pair belongs to the first branch that holds for it, and so comes out once.
            let terms = earlier.iter().map(|earlier| is_not_true(&earlier.term));
            let more_than_keys = split_conjunction(&own.term).len() > own.keys.len();
            let terms =
                terms.chain(more_than_keys.then(|| Arc::clone(&own.term))).chain(parts.rest.iter().cloned());
            let keys = [&spec.join.condition.keys[..], &own.keys].concat();
            Ok((KeySpec::try_new(&keys, &spec.inputs)?, binder.residual(parts, terms, both)?))
        };
        (0..parts.branches.len()).map(branch).collect::<Result<_>>().map(Finder::Branches)
    }
}

impl Prober {
    /// Builds the table of side `build` from `batches`.
    pub async fn build(
        spec: Arc<JoinSpec>,
        emit: Emit,
        (build, mut batches): (Side, Vec<RecordBatch>),
        resources: Resources,
        tally: Arc<Tally>,
    ) -> Result<Self> {
        let mut binding = Binding::try_new(&spec, emit, build, true)?;
        let (keys, values) = match binding.evaluate(&spec, (build, &batches), resources).await {
            Ok(evaluated) => evaluated,
            // The row that failed may never meet a partner.
            Err(_) => {
                binding = Binding::try_new(&spec, emit, build, false)?;
                binding.evaluate(&spec, (build, &batches), resources).await?
            }
        };
        let Binding { output, per_row, pairwise, finder } = binding;
        if !matches!(finder, Some(Finder::Branches(_))) {
            batches.clear();
        }
        let (stored, per_probe_row) = per_row.split(build);
        let mut columns = Vec::new();
        for (index, value) in stored.values.iter().enumerate() {
            let chunks: Vec<ArrayRef> = values.iter().map(|values| Arc::clone(&values[index])).collect();
            columns.push((value.data_type(&spec.inputs[build])?, chunks));
        }
        drop(values);

        let duplicates =
            if emit.pairs || pairwise.is_some() { Duplicates::Runs } else { Duplicates::Aliases };
        let live: Vec<_> = keys.iter().map(|keys| keys.valid().cloned()).collect();
        let mut table = Table::build(spec.keys.encoder.clone(), keys, duplicates, resources).await?;
        let has_long_run = || table.runs().any(|run| run.len() >= resources.searched_run());
        let shortcut = match finder {
            Some(Finder::Extremes(axes)) => {
                let extremes = Extremes::build(
                    axes,
                    &columns,
                    &table,
                    emit.keep.map(|keep| keep.is_some()).split(build),
                )?;
                Some(Shortcut::Extremes(extremes))
            }
            Some(Finder::Sorted(axes, residual)) if has_long_run() => {
                let covers = !emit.pairs && residual.is_none() && emit.keep[build].is_some();
                let sorted = SortedRuns::build(axes, &columns, &mut table, covers, resources).await?;
                Some(Shortcut::Sorted(Box::new(sorted), residual))
            }
            Some(Finder::Branches(branches)) if has_long_run() && !spec.ordered => {
                let rows = (build, &batches[..], &live[..]);
                BranchIndex::build_all(branches, rows, &table, resources).await?.map(Shortcut::Branches)
            }
            Some(Finder::Runs(residual)) if table.has_runs() => Some(Shortcut::Runs(residual)),
            _ => None,
        };
        drop(batches);
        table.fill(columns, resources).await?;
        let searched = shortcut.as_ref().is_some_and(|shortcut| !matches!(shortcut, Shortcut::Runs(_)));
        tally.searched.fetch_or(searched, Relaxed);
        let copies = if table.has_runs() { 0 } else { resources.workers };
        let marks = emit.keep[build].map(|_| SharedMarks::new(table.rows(), copies, resources.spare_bytes));
        let batch_size = resources.batch_size;
        Ok(Self {
            spec,
            emit,
            build,
            table,
            output,
            pairwise,
            per_probe_row,
            shortcut,
            marks,
            batch_size,
            tally,
        })
    }
}
