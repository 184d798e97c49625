//! `IN` and `NOT IN`: anti and mark joins in which a NULL key may equal anything.
//!
//! Such a join is two plain ones in a row. The first looks for a row of the list that is equal for
//! certain. The second looks for one that may be equal, because either has a NULL. The list is read
//! once: as it passes into the first join, its witnesses are set aside for the second.
//!
//! Each row of the list is a witness for the outer rows that have a NULL, and if it has a NULL
//! itself, also for those that have none. A further key tells the two kinds apart.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{BinaryExpr, IsNullExpr, lit};
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_plan::empty::EmptyExec;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::director::{Director, Inputs};
use super::replay::{with_column, with_field};
use crate::join::{Choice, JoinDefinition, Keep, Key, Nulls, Plan, Planning, column};
use crate::kernel::{batch_of, positions, take_rows};
use crate::side::{PerSide, Side};
use crate::spill::{Batches, Store};

fn binary(left: PhysicalExprRef, op: Operator, right: PhysicalExprRef) -> PhysicalExprRef {
    Arc::new(BinaryExpr::new(left, op, right))
}

/// Whether a row of `side` has a NULL in any of the compared values.
fn has_null(join: &JoinDefinition, side: Side) -> PhysicalExprRef {
    let compared = join.condition.keys.iter().filter(|key| key.nulls == Nulls::Unknown);
    let nulls = compared.map(|key| Arc::new(IsNullExpr::new(Arc::clone(&key.exprs[side]))) as _);
    nulls.reduce(|a, b| binary(a, Operator::Or, b)).unwrap_or(lit(false))
}

struct Witnesses {
    store: Store,
    schema: SchemaRef,
    has_null: PhysicalExprRef,
    /// Whether any witness of a kind is as good as any other.
    one_will_do: bool,
    /// Whether there is a witness for the outer rows without a NULL, and for those with one.
    found: [AtomicBool; 2],
    /// From this size they go to disk, to leave the memory to the first join.
    most_resident: usize,
}

impl Witnesses {
    async fn add(&self, batch: &RecordBatch) -> Result<()> {
        let has_null = self.has_null.evaluate(batch)?.into_array(batch.num_rows())?;
        for (rows, for_nulls) in
            [(batch.clone(), true), (filter_record_batch(batch, as_boolean_array(&has_null)?)?, false)]
        {
            if rows.num_rows() == 0
                || self.found[usize::from(for_nulls)].swap(true, Relaxed) && self.one_will_do
            {
                continue;
            }
            let rows = if self.one_will_do { take_rows(&rows, &[0])? } else { rows };
            let kind = Arc::new(BooleanArray::from(vec![for_nulls; rows.num_rows()]));
            if !self.store.push(with_column(&rows, &self.schema, kind)?)?
                || self.store.size().bytes > self.most_resident
            {
                self.store.spill().await?;
            }
        }
        Ok(())
    }

    /// For `NOT IN` of one value, uncorrelated: once the list has a row, no outer NULL can pass.
    fn without_doomed_nulls(&self, batch: RecordBatch, has_null: &PhysicalExprRef) -> Result<RecordBatch> {
        let has_null = has_null.evaluate(&batch)?.into_array(batch.num_rows())?;
        let has_null = as_boolean_array(&has_null)?;
        match self.found[1].load(Relaxed) && has_null.true_count() > 0 {
            true => take_rows(&batch, &positions(&!has_null.values())),
            false => Ok(batch),
        }
    }
}

impl Director {
    /// The output partitions. `choice` is for the first join, and must not allow a shuffle.
    pub fn null_aware(self, choice: Choice, mut streams: Inputs) -> Result<Vec<Batches>> {
        let join = &self.spec.join;
        let outer = if join.emit().outputs(Side::Left) { Side::Left } else { Side::Right };
        let list = outer.other();
        let certain =
            self.for_join(JoinDefinition { projection: None, three_valued: false, ..join.clone() })?;
        let possible = Director {
            planning: Arc::new(Planning {
                estimates: PerSide::default(),
                hint: None,
                ..Planning::clone(&self.planning)
            }),
            stats: Arc::default(),
            ..self.for_join(second_join(&certain.spec.join, outer)?)?
        };
        let output = output_columns(join, &possible.spec.schema);

        let condition = &possible.spec.join.condition;
        let witnesses = Arc::new(Witnesses {
            store: possible.store(list),
            schema: Arc::clone(&possible.spec.inputs[list]),
            has_null: has_null(join, list),
            one_will_do: condition.keys.len() == 1 && condition.filter.is_none(),
            found: Default::default(),
            most_resident: self.budget.ceiling() / 8,
        });
        let watch = |rows: Batches| {
            let witnesses = Arc::clone(&witnesses);
            let add = move |batch| {
                let witnesses = Arc::clone(&witnesses);
                async move { witnesses.add(&batch).await.map(|()| batch) }
            };
            rows.and_then(add).boxed()
        };
        streams[list] = std::mem::take(&mut streams[list]).into_iter().map(watch).collect();
        if witnesses.one_will_do && join.emit().keep[outer] == Some(Keep::Unmatched) {
            let thin = |rows: Batches| {
                let (witnesses, has_null) = (Arc::clone(&witnesses), has_null(join, outer));
                rows.map(move |batch| witnesses.without_doomed_nulls(batch?, &has_null)).boxed()
            };
            streams[outer] = std::mem::take(&mut streams[outer]).into_iter().map(thin).collect();
        }

        // Under every strategy, the first join gives no row before it has read the whole list. So a
        // partition goes on to the second join, which builds the witnesses, once it has a first batch.
        let firsts = certain.choose(choice, streams, None);
        let (senders, receivers): (Vec<_>, Vec<_>) =
            firsts.iter().map(|_| oneshot::channel::<Batches>()).unzip();
        let probes =
            receivers.into_iter().map(|rows| rows.map(stream::iter).flatten_stream().flatten().boxed());
        let built = stream::once(async move { stream::iter(witnesses.store.drain(1)).flatten() }).flatten();
        let streams = PerSide::with(outer, probes.collect(), vec![built.boxed()]);
        let seconds = possible.lanes(Choice::build(list, false), streams);
        let partition = |((mut first, sender), second): ((Batches, oneshot::Sender<Batches>), Batches)| {
            let rows = async move {
                let Some(batch) = first.try_next().await? else { return Ok(stream::empty().boxed()) };
                sender.send(stream::iter([Ok(batch)]).chain(first).boxed()).ok();
                Ok::<_, DataFusionError>(second)
            };
            let (output, schema) = (output.clone(), Arc::clone(&self.spec.schema));
            let finish = move |batch: Result<RecordBatch>| {
                let batch = batch?;
                batch_of(&schema, evaluate_expressions_to_arrays(&output, &batch)?, batch.num_rows())
            };
            rows.try_flatten_stream().map(finish).boxed()
        };
        Ok(firsts.into_iter().zip(senders).zip(seconds).map(partition).collect())
    }
}

/// The join of what `first` gives to the witnesses.
fn second_join(first: &JoinDefinition, outer: Side) -> Result<JoinDefinition> {
    let witnesses = with_field(&first.inputs[outer.other()].schema(), "for_nulls", DataType::Boolean);
    let kind = PerSide::with(outer, has_null(first, outer), column(&witnesses, witnesses.fields().len() - 1));
    let inputs = PerSide::with(outer, first.schema()?, witnesses)
        .map(|schema| Arc::new(EmptyExec::new(schema)) as Plan);
    let mut join = JoinDefinition { inputs, ..first.clone() };
    let is_compared = |key: &Key| key.nulls == Nulls::Unknown;
    match join.condition.keys.iter().filter(|key| is_compared(key)).count() {
        1 => join.condition.keys.retain(|key| !is_compared(key)),
        // With several values, a NULL in one leaves the others to tell the rows apart.
        _ => join.condition.demote_keys(&join.input_schemas(), is_compared)?,
    }
    join.condition.keys.push(Key { exprs: kind, nulls: Nulls::Unequal });
    Ok(join)
}

/// The columns of `join`, from those of the second join. A mark join's end with both marks.
fn output_columns(join: &JoinDefinition, second: &SchemaRef) -> Vec<PhysicalExprRef> {
    let mark = || {
        let [certain, possible] = [2, 1].map(|back| column(second, second.fields().len() - back));
        let doubt = lit(ScalarValue::Boolean((!join.three_valued).then_some(true)));
        binary(certain, Operator::Or, binary(possible, Operator::And, doubt))
    };
    join.columns()
        .into_iter()
        .map(|source| source.map_or_else(mark, |(_, index)| column(second, index)))
        .collect()
}
