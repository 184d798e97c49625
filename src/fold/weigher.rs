//! From the kernel's output to that of a folding join.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;

use super::plan::{Folding, Merge};
use super::weights::{plain_weights, product, scale};
use crate::join::JoinDefinition;
use crate::kernel::{batch_of, ones};
use crate::side::{PerSide, Side};

/// Multiplies each side's sums by the other side's weight, and the two weights by each other.
pub(crate) struct Weigher {
    /// Where each output is in the kernel's batch, and its side if it is a sum.
    columns: Vec<(usize, Option<Side>)>,
    weights: PerSide<Option<usize>>,
    schema: SchemaRef,
}

impl Weigher {
    /// Has `join` project each column that is called for, once.
    pub(super) fn select(join: &mut JoinDefinition, folding: &Folding) -> Self {
        let mut selected = Vec::new();
        let mut place = |source: Option<(Side, usize)>| {
            selected.iter().position(|own| *own == source).unwrap_or_else(|| {
                selected.push(source);
                selected.len() - 1
            })
        };
        let columns = folding.outputs.iter().map(|output| {
            (place(output.source), output.source.map(|(side, _)| side).filter(|_| output.merge == Merge::Sum))
        });
        let columns = columns.collect();
        let weights = PerSide::from_fn(|side| {
            let last = || join.inputs[side].schema().fields().len() - 1;
            (folding.weighted[side] && join.emit().outputs(side)).then(|| place(Some((side, last()))))
        });
        join.select(&selected);
        Self { columns, weights, schema: Arc::clone(&folding.schema) }
    }

    pub fn weigh(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let weights =
            self.weights.map(|at| at.map_or_else(|| ones(rows), |at| plain_weights(batch.column(at))));
        let outputs = self.columns.iter().zip(self.schema.fields()).map(|((at, summed), field)| {
            let column = batch.column(*at);
            let column = if column.data_type() == field.data_type() {
                Arc::clone(column)
            } else {
                cast(column, field.data_type())?
            };
            summed.map_or(Ok(Arc::clone(&column)), |side| scale(&column, &weights[side.other()]))
        });
        let columns = outputs.chain([Ok(product(&weights.left, &weights.right))]).collect::<Result<_>>()?;
        batch_of(&self.schema, columns, rows)
    }
}
