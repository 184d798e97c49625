//! Folding the rows of one input.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, NullArray, RecordBatch, make_array};
use arrow::compute::{cast, is_null};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;

use super::merge;
use super::plan::{Folding, Merge};
use super::repeats::{Repeats, are_hot};
use crate::join::value_type;
use crate::kernel::{Groups, Resources, batch_of, merge_groups, ones, positions, take_rows};

/// It works on *wide* batches. Those have the input's columns in their places, blank unless they are
/// of use as they are; then one for each sum, minimum and maximum; and then the weight.
pub(crate) struct Folder {
    input: SchemaRef,
    is_weighted: bool,
    schema: SchemaRef,
    /// For each wide column but the weight, its input column and its use; `None` if it is blank.
    columns: Vec<Option<(usize, Merge)>>,
}

impl Folder {
    pub(super) fn new(input: SchemaRef, is_weighted: bool) -> Self {
        let blanks = input.fields().iter().map(|field| Field::new(field.name(), DataType::Null, true));
        let schema = Arc::new(Schema::new(blanks.chain([Folding::weight_field()]).collect::<Vec<_>>()));
        Self { columns: vec![None; input.fields().len()], input, is_weighted, schema }
    }

    /// Keeps an input column, and tells which wide column it is. One that is combined is first cast
    /// to `data_type`.
    pub(super) fn carry(&mut self, column: usize, merge: Merge, data_type: &DataType) -> usize {
        let (mut fields, field) = (self.schema.fields().to_vec(), self.input.field(column).clone());
        let at = if merge.combines() { self.columns.len() } else { column };
        if merge.combines() {
            fields.insert(at, Arc::new(field.with_data_type(data_type.clone())));
            self.columns.push(Some((column, merge)));
        } else if self.columns[at] != Some((column, Merge::Needed)) {
            (fields[at], self.columns[at]) = (Arc::new(field), Some((column, merge)));
        }
        self.schema = Arc::new(Schema::new(fields));
        at
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub fn widen(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let columns = self.columns.iter().zip(self.schema.fields()).map(|(column, field)| match column {
            Some((column, _)) => Ok(cast(batch.column(*column), field.data_type())?),
            None => Ok(Arc::new(NullArray::new(rows)) as _),
        });
        let weights =
            batch.columns().last().filter(|_| self.is_weighted).map_or_else(|| ones(rows), Arc::clone);
        batch_of(&self.schema, columns.chain([Ok(weights)]).collect::<Result<_>>()?, rows)
    }

    fn columns_where(&self, chosen: impl Fn(Merge) -> bool) -> Vec<usize> {
        (0..self.columns.len())
            .filter(|at| self.columns[*at].is_some_and(|(_, merge)| chosen(merge)))
            .collect()
    }

    /// Folds wide batches, unless too few of their rows repeat.
    pub async fn fold(
        self: &Arc<Self>,
        batches: &[RecordBatch],
        resources: Resources,
    ) -> Result<Option<Vec<RecordBatch>>> {
        let needed = self.columns_where(|merge| merge == Merge::Needed);
        // Inside a list or a struct, the two zeros of a float could be taken for one.
        if needed.iter().any(|column| value_type(self.schema.field(*column).data_type()).is_nested()) {
            return Ok(None);
        }
        let hot = match Repeats::of(batches, &needed)? {
            Repeats::Few => return Ok(None),
            Repeats::Many => return self.merge(batches, &needed, resources).await.map(Some),
            Repeats::Hot(hot) => hot,
        };
        let (mut repeating, mut unique) = (Vec::new(), Vec::new());
        for batch in batches {
            let is_hot = are_hot(&hot, batch.project(&needed)?.columns())?;
            repeating.push(take_rows(batch, &positions(&is_hot))?);
            unique.push(take_rows(batch, &positions(&!&is_hot))?);
            tokio::task::coop::consume_budget().await;
        }
        Ok(Some([self.merge(&repeating, &needed, resources).await?, unique].concat()))
    }

    /// Makes one row of those that agree in the `needed` columns, and in which others are NULL.
    async fn merge(
        self: &Arc<Self>,
        batches: &[RecordBatch],
        needed: &[usize],
        resources: Resources,
    ) -> Result<Vec<RecordBatch>> {
        let mut with_nulls = self.columns_where(|merge| merge != Merge::Needed);
        with_nulls
            .retain(|column| batches.iter().any(|batch| batch.column(*column).logical_null_count() > 0));
        let keys = |batch: &RecordBatch| {
            let values = needed.iter().map(|column| as_bits(batch.column(*column)));
            let nulls = with_nulls.iter().map(|column| Ok(Arc::new(is_null(batch.column(*column))?) as _));
            let constant = needed.is_empty().then(|| Ok(ones(batch.num_rows())));
            values.chain(nulls).chain(constant).collect::<Result<Vec<_>>>()
        };
        let (keys, folder) = (batches.iter().map(keys).collect::<Result<_>>()?, Arc::clone(self));
        merge_groups(batches, keys, resources, move |groups| folder.row_of_each(&groups)).await
    }

    fn row_of_each(&self, groups: &Groups) -> Result<RecordBatch> {
        let rows = groups.each().len();
        let columns = self.columns.iter().enumerate().map(|(at, column)| match column {
            Some((_, how)) => merge::column(groups, at, *how),
            None => Ok(Arc::new(NullArray::new(rows)) as _),
        });
        let weights = merge::weights(groups, self.columns.len());
        batch_of(&self.schema, columns.chain([weights]).collect::<Result<_>>()?, rows)
    }
}

/// Floats as their bits: a key takes the two zeros for one, but what is computed from them may not.
fn as_bits(column: &ArrayRef) -> Result<ArrayRef> {
    let float = value_type(column.data_type());
    let bits = match float {
        DataType::Float16 => DataType::UInt16,
        DataType::Float32 => DataType::UInt32,
        DataType::Float64 => DataType::UInt64,
        _ => return Ok(Arc::clone(column)),
    };
    Ok(make_array(cast(column, float)?.to_data().into_builder().data_type(bits).build()?))
}
