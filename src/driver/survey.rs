//! Looking at the inputs of a graph before it is given an order.
//!
//! Inputs are read from the smallest table up, and each that ends filters its neighbours. Of the largest
//! only the start is read. What was read is then replayed, so no input is read twice.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::metrics::SpillMetrics;
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};

use super::input::Input;
use super::replay::replay;
use crate::filters::{DynamicFilters, Inlets, MAX_PASSING, Sieve};
use crate::graph::{Facts, InputSet, JoinGraph, Link, Role, Sample};
use crate::join::{Condition, Estimate, JoinDefinition, Key, Plan, Planning};
use crate::kernel::{JoinSpec, Prober, Resources, joined};
use crate::side::{PerSide, Side};
use crate::size::Size;
use crate::spill::{Batches, Budget, Lease, Store};

/// No more of one input is held. Beyond this, the join that takes it decides whether to build it.
const MAX_HELD_BYTES: usize = 256 << 20;

/// Holding this much costs too little to matter.
const CHEAP_BYTES: usize = 32 << 20;

/// A table of up to so many rows is too small to wait for a filter.
fn small_rows(planning: &Planning) -> usize {
    planning.batch_size.saturating_mul(16)
}

/// The inputs that are read at once, side by side: the small ones, but never the largest.
pub(crate) fn first_wave(graph: &JoinGraph, planning: &Planning) -> InputSet {
    let inputs = 0..graph.inputs.len();
    let largest = inputs.clone().max_by_key(|input| graph.nodes[*input].table_rows.unwrap_or(usize::MAX));
    let is_small =
        |input: &usize| graph.nodes[*input].table_rows.is_some_and(|rows| rows <= small_rows(planning));
    inputs.filter(|input| is_small(input) && Some(*input) != largest).map(InputSet::of).collect()
}

/// The keys of an input that has ended, for others to be filtered by.
struct KeyTable {
    prober: Arc<Prober>,
    _memory: Lease,
}

impl KeyTable {
    /// `None` if memory is short.
    async fn build(
        spec: &Arc<JoinSpec>,
        batches: &[RecordBatch],
        resources: Resources,
        budget: &Arc<Budget>,
    ) -> Result<Option<Arc<Self>>> {
        let (rows, mut memory) = (batches.iter().map(RecordBatch::num_rows).sum(), budget.lease());
        let peak = Size { rows, bytes: 0 }.build_peak();
        if peak > budget.ceiling() / 8 || !memory.try_grow(peak) {
            return Ok(None);
        }
        let rows = (Side::Left, batches.to_vec());
        let prober =
            Prober::build(Arc::clone(spec), spec.join.emit(), rows, resources, Arc::default()).await?;
        memory.settle(prober.bytes());
        Ok(Some(Arc::new(Self { prober: Arc::new(prober), _memory: memory })))
    }
}

pub(crate) struct Survey {
    graph: Arc<JoinGraph>,
    links: Vec<Link>,
    inlets: Inlets,
    planning: Arc<Planning>,
    budget: Arc<Budget>,
    inputs: Vec<Input>,
    /// For each input, the tables that filter it. They go when it ends.
    tables: Vec<Vec<Arc<KeyTable>>>,
    /// The inputs that have ended, and told the others.
    done: InputSet,
    /// Whether an input is read no further, unless a filter reaches it.
    is_waiting: Vec<bool>,
}

/// What a survey found.
pub(crate) struct Findings {
    pub facts: Facts,
    pub sizes: Vec<Estimate>,
    /// Each input from its start.
    pub replays: Vec<Plan>,
}

impl Survey {
    pub fn try_new(
        (graph, inlets, planning): (Arc<JoinGraph>, Inlets, Arc<Planning>),
        streams: Vec<Vec<Batches>>,
        context: &TaskContext,
        budget: Arc<Budget>,
        metrics: &SpillMetrics,
    ) -> Result<Self> {
        let open = |(plan, streams): (&Plan, _)| {
            Input::new(
                Store::open(context, metrics.clone(), plan.schema(), &budget),
                streams,
                budget.ceiling(),
            )
        };
        let inputs: Vec<Input> = graph.inputs.iter().zip(streams).map(open).collect();
        let (links, tables, done) = (graph.links()?, vec![Vec::new(); inputs.len()], InputSet::default());
        Ok(Self {
            is_waiting: vec![false; inputs.len()],
            graph,
            links,
            inlets,
            planning,
            budget,
            inputs,
            tables,
            done,
        })
    }

    /// Fails with the number of an input that is empty, and so leaves the graph no row to give.
    pub async fn run(mut self) -> Result<Result<Findings, usize>> {
        self.inlets.all().try_for_each(|filter| filter.reset())?;
        self.read_first_wave().await?;
        self.read_in_turn().await?;
        self.inlets.all().for_each(|filter| filter.complete());
        for input in 0..self.inputs.len() {
            self.peek(input).await?;
        }
        self.empty_input().map_or_else(|| self.conclude().map(Ok), |input| Ok(Err(input)))
    }

    fn empty_input(&self) -> Option<usize> {
        let is_vital = |input: usize| matches!(self.graph.nodes[input].role, Role::Inner | Role::Semi);
        let seen = self.inputs.iter().map(Input::seen);
        seen.enumerate().position(|(input, seen)| seen.ended && seen.size.rows == 0 && is_vital(input))
    }

    /// The bytes that may still be read. What is held can't be spilled before its join starts.
    fn room(&self) -> usize {
        let held: usize = self.inputs.iter().map(|input| input.seen().size.bytes).sum();
        (self.budget.ceiling() / 3).saturating_sub(held).min(MAX_HELD_BYTES)
    }

    async fn read_first_wave(&mut self) -> Result<()> {
        let wave = first_wave(&self.graph, &self.planning);
        let (rows, bytes) = (small_rows(&self.planning), self.room() / self.inputs.len());
        let read = |(number, mut input): (usize, Input)| match wave.has(number) {
            true => {
                let read = async move {
                    input.read(move |size| size.rows > rows || size.bytes > bytes).await.map(|_| input)
                };
                joined(SpawnedTask::spawn(read)).map(Result::flatten).left_future()
            }
            false => std::future::ready(Ok(input)).right_future(),
        };
        self.inputs =
            try_join_all(std::mem::take(&mut self.inputs).into_iter().enumerate().map(read)).await?;

        self.publish_all().await
    }

    /// Reads enough of an input to judge it by.
    async fn peek(&mut self, input: usize) -> Result<()> {
        let rows = self.planning.batch_size.saturating_mul(self.planning.partitions.min(4)) / 2;
        if self.empty_input().is_none() && self.inputs[input].seen().size.rows <= rows {
            let most = self.inputs[input].seen().size.bytes + self.room() / self.inputs.len();
            self.inputs[input].read(move |size| size.rows > rows || size.bytes > most).await?;
        }
        Ok(())
    }

    /// Reads the input that looks the smallest until it ends or looks larger than the next.
    async fn read_in_turn(&mut self) -> Result<()> {
        while self.empty_input().is_none() {
            let mut open: Vec<usize> =
                (0..self.inputs.len()).filter(|input| !self.done.has(*input)).collect();
            open.sort_by_key(|input| {
                let node = &self.graph.nodes[*input];
                (
                    self.is_waiting[*input],
                    self.least_rows(*input),
                    node.role != Role::Inner,
                    node.estimate.size.map(|size| size.rows),
                )
            });
            let Some(&[input, next]) = open.first_chunk().filter(|[input, _]| !self.is_waiting[*input])
            else {
                break;
            };
            let next_rows = self.expected_rows(next);
            let rival = open[1..].iter().map(|other| self.expected_rows(*other)).max().unwrap_or(0);
            self.peek(input).await?;
            let before = self.inputs[input].seen().size;
            let until = next_rows.max(2 * before.rows).max(self.planning.batch_size);
            let most = (before.bytes + self.room()).min(MAX_HELD_BYTES);
            let has_room = self.is_worth_holding(input, rival)
                && self.inputs[input].read(move |size| size.rows > until || size.bytes > most).await?;
            match self.inputs[input].seen() {
                seen if seen.ended => self.publish_all().await?,
                seen => self.is_waiting[input] = !has_room || seen.size.bytes > most || self.is_waiting[next],
            }
        }
        Ok(())
    }

    /// Whether to read on, beside an input of `rival` rows. A large input that nothing thins would filter
    /// no other, and is better streamed past whatever is left of the rest.
    fn is_worth_holding(&self, input: usize, rival: usize) -> bool {
        let size = self.projected(input).filter(|_| rival > 0);
        size.is_none_or(|Size { rows, bytes }| {
            let is_cheap = bytes <= CHEAP_BYTES || rows.saturating_mul(8) <= rival;
            rows <= rival && bytes <= MAX_HELD_BYTES && (is_cheap || self.is_thinned(input, rows))
        })
    }

    /// Whether so few of its tables' rows are left that a neighbour's rows are likely to miss them.
    fn is_thinned(&self, input: usize, rows: usize) -> bool {
        self.graph.nodes[input].table_rows.is_none_or(|all| (rows as f64) < all as f64 * MAX_PASSING)
    }

    fn expected_rows(&self, input: usize) -> usize {
        let seen = self.is_waiting[input].then(|| self.size(input).size).flatten();
        seen.map_or(self.least_rows(input), |size| size.rows)
    }

    /// The rows that reading all of an input is known to go through.
    fn least_rows(&self, input: usize) -> usize {
        self.graph.nodes[input].table_rows.unwrap_or(0).max(self.inputs[input].seen().size.rows)
    }

    /// Has each input that has ended tell its keys, the smallest first, until none has anything new to tell.
    async fn publish_all(&mut self) -> Result<()> {
        loop {
            let untold = (0..self.inputs.len())
                .filter(|input| self.inputs[*input].seen().ended && !self.done.has(*input));
            let Some(input) = untold.min_by_key(|input| self.inputs[*input].seen().size.rows) else {
                return Ok(());
            };
            self.publish(input).await?;
        }
    }

    /// Whether thinning an input that has told its keys already would give it more to tell.
    fn would_tell_more(&self, input: usize, source_rows: usize) -> bool {
        let other_end = |link: &Link| {
            Side::BOTH.into_iter().find(|side| link.ends[*side] == input).map(|side| link.ends[side.other()])
        };
        source_rows < self.inputs[input].seen().size.rows
            && self.links.iter().filter_map(other_end).any(|other| !self.inputs[other].seen().ended)
    }

    /// Tells the keys of an input that has ended to its neighbours.
    async fn publish(&mut self, source: usize) -> Result<()> {
        self.done = self.done | InputSet::of(source);
        self.tables[source].clear();
        let (batches, rows) = (self.inputs[source].peek(usize::MAX), self.inputs[source].seen().size.rows);
        let wants_table = self.is_thinned(source, rows) || rows <= self.planning.batch_size;
        let Planning { partitions: workers, batch_size, .. } = *self.planning;
        let resources = Resources { workers, spare_bytes: self.budget.spare(), batch_size };
        let mut tables = HashMap::new();
        for link in &self.links {
            let Some(side) = Side::BOTH.into_iter().find(|side| link.ends[*side] == source) else { continue };
            let target = link.ends[side.other()];
            let filter = self.inlets.find(link, side.other()).filter(|_| link.may_filter(side, &self.graph));
            let is_of_use = |filter: &DynamicFilters| match self.inputs[target].seen().ended {
                true => wants_table && self.would_tell_more(target, rows),
                false => wants_table || !filter.is_published(),
            };
            let Some(filter) = filter.filter(is_of_use) else { continue };
            let spec = self.semi_join(link, side)?;
            let keys = (spec.keys.exprs.left.clone(), spec.join.condition.null_safety());
            if wants_table && !tables.contains_key(&keys) {
                tables.insert(keys.clone(), KeyTable::build(&spec, &batches, resources, &self.budget).await?);
            }
            let table = tables.get(&keys).cloned().flatten();
            let keys = filter.wanted_keys(&spec, Side::Left, &batches)?;
            filter
                .publish(&spec, Side::Right, &keys, table.as_ref().map(|table| &table.prober), resources)
                .await?;
            if let Some(table) = table {
                let mut sieve =
                    Sieve::new(filter.iter().map(|filter| Arc::clone(filter) as _).collect(), None);
                let before = self.inputs[target].seen().size.rows;
                self.inputs[target].rewrite(|batch| sieve.sift(batch))?;
                let after = self.inputs[target].seen();
                if after.size.rows < before / 2 {
                    self.done = self.done.without(target);
                }
                self.tables[target].extend((!after.ended).then_some(table));
                self.is_waiting[target] = false;
            }
        }
        Ok(())
    }

    /// The join that keeps the rows of a link's other end that have a partner in `source`, on its left.
    fn semi_join(&self, link: &Link, source: Side) -> Result<Arc<JoinSpec>> {
        fn source_first<T>(source: Side, ends: PerSide<T>) -> PerSide<T> {
            let (own, other) = ends.split(source);
            PerSide::new(own, other)
        }
        let keys = link
            .keys
            .iter()
            .map(|key| Key { exprs: source_first(source, key.exprs.clone()), nulls: key.nulls });
        let inputs = source_first(source, link.ends.map(|input| Arc::clone(&self.graph.inputs[input])));
        let join = JoinDefinition::new(
            inputs,
            JoinType::RightSemi,
            Condition { keys: keys.collect(), filter: None },
        );
        JoinSpec::try_new(join).map(Arc::new)
    }

    /// The size that an input is heading for, if its progress through its table is known.
    fn projected(&self, input: usize) -> Option<Size> {
        let (all, scanned) =
            self.graph.nodes[input].table_rows.zip(rows_scanned(&self.graph.inputs[input]))?;
        let seen = self.inputs[input].seen().size;
        Some(seen.scaled_to((seen.rows as f64 * all.max(scanned) as f64 / scanned as f64) as usize))
    }

    fn size(&self, input: usize) -> Estimate {
        let seen = self.inputs[input].seen();
        let guess = || {
            let largest = self.inputs.iter().map(|input| input.seen().size.rows).max().unwrap_or(0);
            let estimate = self.graph.nodes[input].estimate.size;
            seen.size.scaled_to(estimate.map_or(4 * largest, |size| size.rows.max(2 * seen.size.rows)))
        };
        let size = if seen.ended { seen.size } else { self.projected(input).unwrap_or_else(guess) };
        Estimate { size: Some(size), exact: seen.ended }
    }

    fn conclude(self) -> Result<Findings> {
        let sizes: Vec<Estimate> = (0..self.inputs.len()).map(|input| self.size(input)).collect();
        let sample = |(input, size): (usize, &Estimate)| {
            Sample::of(&self.graph, input, &self.inputs[input].peek(usize::MAX), *size)
        };
        let samples = sizes.iter().enumerate().map(sample).collect::<Result<Vec<_>>>()?;
        let facts = Facts::observed(&self.graph, self.links, &samples)?;
        let replay = |((input, tables), plan): ((Input, Vec<Arc<KeyTable>>), &Plan)| {
            let keeping = |rows: Batches| {
                let tables = tables.clone();
                rows.inspect(move |_| {
                    let _kept_until_the_input_ends = &tables;
                })
                .boxed()
            };
            replay(
                &plan.schema(),
                input.into_streams(self.planning.partitions).into_iter().map(keeping).collect(),
            )
        };
        let replays = self.inputs.into_iter().zip(self.tables).zip(&self.graph.inputs).map(replay);
        Ok(Findings { facts, sizes, replays: replays.collect::<Result<_>>()? })
    }
}

/// How many rows its table has given so far, for a plan that passes them on as they come.
fn rows_scanned(plan: &Plan) -> Option<usize> {
    match plan.children()[..] {
        [] => plan.metrics()?.output_rows().filter(|rows| *rows > 0),
        [child] if plan.pipeline_behavior() == EmissionType::Incremental => rows_scanned(child),
        _ => None,
    }
}
