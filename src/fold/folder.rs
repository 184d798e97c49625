//! Folding the rows of one input.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, AsArray, Int64Array, PrimitiveArray, RecordBatch,
    downcast_primitive_array, make_array, make_comparator,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{SortOptions, cast, concat, is_null};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Field, Schema, SchemaRef};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::physical_plan::aggregates::group_values::new_group_values;
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use futures::future::try_join_all;

use super::plan::{Folding, Merge};
use super::repeats::{Repeats, are_hot};
use super::weights::values;
use crate::join::value_type;
use crate::kernel::{batch_of, joined, ones, pick_rows, positions, take_rows};

/// It works on *wide* batches: the input's columns, then one for each sum, minimum and maximum, and
/// then the weight. Of the input's columns a folded row has the values of its first row.
pub(crate) struct Folder {
    schema: SchemaRef,
    /// Rows are folded only if they agree in these.
    needed: Vec<usize>,
    /// And in whether these are NULL.
    counted: Vec<usize>,
    /// The input column behind each added column.
    combined: Vec<(usize, Merge)>,
    is_weighted: bool,
}

impl Folder {
    pub(super) fn new(input: SchemaRef, needed: Vec<usize>, is_weighted: bool) -> Self {
        let schema =
            Arc::new(Schema::new([input.fields(), &[Arc::new(Folding::weight_field())][..]].concat()));
        Self { schema, needed, counted: Vec::new(), combined: Vec::new(), is_weighted }
    }

    /// Keeps an input column for the output, and tells which column of a wide batch it is.
    pub(super) fn carry(&mut self, column: usize, merge: Merge, data_type: &DataType) -> usize {
        let kept = if merge == Merge::Needed { &mut self.needed } else { &mut self.counted };
        if !kept.contains(&column) {
            kept.push(column);
        }
        if !merge.combines() {
            return column;
        }
        self.combined.push((column, merge));
        let mut fields = self.schema.fields().to_vec();
        let at = fields.len() - 1;
        fields.insert(at, Arc::new(Field::new(format!("{merge:?}"), data_type.clone(), true)));
        self.schema = Arc::new(Schema::new(fields));
        at
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn input_width(&self) -> usize {
        self.schema.fields().len() - self.combined.len() - 1
    }

    pub fn widen(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = batch.columns().to_vec();
        let weights = columns.last().filter(|_| self.is_weighted).cloned();
        for (column, _) in &self.combined {
            columns.push(cast(batch.column(*column), self.schema.field(columns.len()).data_type())?);
        }
        columns.push(weights.unwrap_or_else(|| ones(batch.num_rows())));
        batch_of(&self.schema, columns, batch.num_rows())
    }

    /// Folds wide batches on so many tasks, unless too few of their rows repeat.
    pub async fn fold(
        self: &Arc<Self>,
        batches: &[RecordBatch],
        tasks: usize,
    ) -> Result<Option<Vec<RecordBatch>>> {
        // Arrow's row format would make one of the two zeros, in a list or a struct.
        if self.needed.iter().any(|column| value_type(self.schema.field(*column).data_type()).is_nested()) {
            return Ok(None);
        }
        let repeats = Arc::new(Repeats::of(batches, &self.needed)?);
        if matches!(*repeats, Repeats::Few) {
            return Ok(None);
        }
        let fold_share = |share: &[RecordBatch]| {
            let (folder, repeats, share) = (Arc::clone(self), Arc::clone(&repeats), share.to_vec());
            joined(SpawnedTask::spawn(async move {
                let (repeating, unique) = folder.set_apart(share, &repeats).await?;
                Ok::<_, DataFusionError>((folder.merge(repeating).await?, unique))
            }))
        };
        let shares = try_join_all(batches.chunks(batches.len().div_ceil(tasks)).map(fold_share)).await?;
        let (folded, unique): (Vec<_>, Vec<_>) = shares.into_iter().collect::<Result<_>>()?;
        let folded = if folded.len() > 1 { self.merge(folded.concat()).await? } else { folded.concat() };
        Ok(Some([folded, unique.concat()].concat()))
    }

    /// The rows that are worth folding, and the others.
    async fn set_apart(
        &self,
        batches: Vec<RecordBatch>,
        repeats: &Repeats,
    ) -> Result<(Vec<RecordBatch>, Vec<RecordBatch>)> {
        let Repeats::Hot(hot) = repeats else { return Ok((batches, Vec::new())) };
        let (mut repeating, mut unique) = (Vec::new(), Vec::new());
        for batch in batches {
            let is_hot = are_hot(hot, batch.project(&self.needed)?.columns())?;
            repeating.push(take_rows(&batch, &positions(&is_hot))?);
            unique.push(take_rows(&batch, &positions(&!&is_hot))?);
            tokio::task::coop::consume_budget().await;
        }
        Ok((repeating, unique))
    }

    /// Makes one row of each group of rows that agree.
    async fn merge(&self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let Some(groups) = self.group(&batches).await? else { return Ok(Vec::new()) };
        let chunks =
            |column: usize| batches.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<_>>();
        let mut added = Vec::new();
        for ((_, merge), column) in self.combined.iter().zip(self.input_width()..) {
            added.push(match merge {
                Merge::Sum => groups.sums(&chunks(column))?,
                _ => groups.extremes(&chunks(column), *merge == Merge::Least)?,
            });
            tokio::task::yield_now().await;
        }
        let mut weights = vec![0i64; groups.count];
        for (batch, members) in batches.iter().zip(&groups.of_rows) {
            for (weight, group) in values(batch.column(batch.num_columns() - 1)).iter().zip(members) {
                weights[*group as usize] = weights[*group as usize].saturating_add(*weight);
            }
        }
        added.push(Arc::new(Int64Array::from(weights)));
        let mut done = 0;
        let folded = batches.iter().zip(&groups.firsts).filter(|(_, firsts)| !firsts.is_empty()).map(
            |(batch, firsts)| {
                let own =
                    batch.columns()[..self.input_width()].iter().map(|column| pick_rows(column, firsts));
                let first = done;
                done += firsts.len();
                let columns = own.chain(added.iter().map(|column| Ok(column.slice(first, firsts.len()))));
                batch_of(&self.schema, columns.collect::<Result<_>>()?, firsts.len())
            },
        );
        folded.collect()
    }

    /// `None` if there are no batches.
    async fn group(&self, batches: &[RecordBatch]) -> Result<Option<Groups>> {
        let has_nulls =
            |column: &&usize| batches.iter().any(|batch| batch.column(**column).logical_null_count() > 0);
        let counted: Vec<usize> = self.counted.iter().filter(has_nulls).copied().collect();
        let keys = |batch: &RecordBatch| {
            let needed = self.needed.iter().map(|column| comparable(batch.column(*column)));
            let nulls =
                counted.iter().map(|column| Ok(Arc::new(is_null(batch.column(*column))?) as ArrayRef));
            let keys = needed.chain(nulls).collect::<Result<Vec<_>>>()?;
            Ok::<_, DataFusionError>(if keys.is_empty() { vec![ones(batch.num_rows())] } else { keys })
        };
        let Some(first) = batches.first() else { return Ok(None) };
        let fields: Vec<Field> =
            keys(first)?.iter().map(|key| Field::new("", key.data_type().clone(), true)).collect();
        let mut known = new_group_values(Arc::new(Schema::new(fields)), &GroupOrdering::None)?;
        let (mut groups, mut numbers, mut renumbered) = (Groups::default(), Vec::new(), Vec::new());
        for batch in batches {
            known.intern(&keys(batch)?, &mut numbers)?;
            renumbered.resize(known.len(), u32::MAX);
            let mut firsts = Vec::new();
            let in_order = numbers.iter().zip(0..).map(|(number, row)| {
                if renumbered[*number] == u32::MAX {
                    renumbered[*number] = (groups.count + firsts.len()) as u32;
                    firsts.push(row);
                }
                renumbered[*number]
            });
            let members = in_order.collect();
            groups.of_rows.push(members);
            groups.count += firsts.len();
            groups.firsts.push(firsts);
            tokio::task::coop::consume_budget().await;
        }
        Ok(Some(groups))
    }
}

/// The column without a dictionary, and with floats as their bits: grouping takes the two zeros for one.
fn comparable(column: &ArrayRef) -> Result<ArrayRef> {
    let column = cast(column, value_type(column.data_type()))?;
    let bits = match column.data_type() {
        DataType::Float16 => DataType::UInt16,
        DataType::Float32 => DataType::UInt32,
        DataType::Float64 => DataType::UInt64,
        _ => return Ok(column),
    };
    Ok(make_array(column.to_data().into_builder().data_type(bits).build()?))
}

/// Groups of the rows of some batches, numbered in the order of their first rows. In a column to
/// combine, a group's rows are all NULL or none is.
#[derive(Default)]
struct Groups {
    count: usize,
    /// For each batch, the group of each row.
    of_rows: Vec<Vec<u32>>,
    /// For each batch, the rows that are the first of their groups.
    firsts: Vec<Vec<u32>>,
}

impl Groups {
    fn sums(&self, chunks: &[&dyn Array]) -> Result<ArrayRef> {
        let first = chunks[0];
        downcast_primitive_array! {
            first => Ok(self.sums_like(first, chunks)),
            other => internal_err!("{other} can't be summed"),
        }
    }

    fn sums_like<T: ArrowPrimitiveType>(&self, like: &PrimitiveArray<T>, chunks: &[&dyn Array]) -> ArrayRef {
        let mut sums = vec![T::Native::ZERO; self.count];
        for (chunk, groups) in chunks.iter().zip(&self.of_rows) {
            for (value, group) in chunk.as_primitive::<T>().values().iter().zip(groups) {
                sums[*group as usize] = sums[*group as usize].add_wrapping(*value);
            }
        }
        let firsts = chunks.iter().zip(&self.firsts);
        let valid = firsts.flat_map(|(chunk, rows)| rows.iter().map(|row| chunk.is_valid(*row as usize)));
        let valid = chunks.iter().any(|chunk| chunk.null_count() > 0).then(|| NullBuffer::from_iter(valid));
        Arc::new(PrimitiveArray::<T>::new(sums.into(), valid).with_data_type(like.data_type().clone()))
    }

    fn extremes(&self, chunks: &[&dyn Array], least: bool) -> Result<ArrayRef> {
        let whole = concat(chunks)?;
        let order = SortOptions { descending: !least, nulls_first: false };
        let compare = make_comparator(&whole, &whole, order)?;
        let mut best: Vec<u32> = Vec::with_capacity(self.count);
        for (group, row) in self.of_rows.iter().flatten().zip(0..) {
            match best.get_mut(*group as usize) {
                Some(best) if compare(row as usize, *best as usize).is_lt() => *best = row,
                Some(_) => {}
                None => best.push(row),
            }
        }
        pick_rows(&whole, &best)
    }
}
