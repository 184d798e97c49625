//! Some rows of an input, and what they tell of its keys.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, NullArray, RecordBatch, new_empty_array};
use arrow::compute::interleave;
use arrow::datatypes::{Field, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use foldhash::fast::FixedState;

use super::definition::JoinGraph;
use crate::join::Estimate;
use crate::kernel::{KeyEncoder, batch_of, sample_places};

/// Rows drawn evenly from all that was read of an input. Only the tested columns have values.
pub(crate) struct Sample {
    pub(super) batch: RecordBatch,
    /// The rows of the whole input.
    pub(super) rows: f64,
    /// Whether all of the input was read. The start of one may be unlike the rest.
    pub(super) is_even: bool,
}

impl Sample {
    /// Takes 8√n of n rows, so that two samples share dozens of keys where one side's are unique.
    pub fn of(graph: &JoinGraph, input: usize, read: &[RecordBatch], size: Estimate) -> Result<Self> {
        let rows = size.size.map_or(0, |size| size.rows);
        let places = sample_places(read, (8 * rows.isqrt()).clamp(512, 4096), input as u64);
        let (schema, tested) = (graph.inputs[input].schema(), graph.tested(input));
        let column = |index: usize| -> Result<ArrayRef> {
            let chunks: Vec<&dyn Array> = read.iter().map(|batch| batch.column(index).as_ref()).collect();
            Ok(match tested.contains(&index) {
                true if places.is_empty() => new_empty_array(schema.field(index).data_type()),
                true => interleave(&chunks, &places)?,
                false => Arc::new(NullArray::new(places.len())),
            })
        };
        let columns = (0..schema.fields().len()).map(column).collect::<Result<Vec<_>>>()?;
        Ok(Self { batch: unnamed_batch(columns, places.len())?, rows: rows as f64, is_even: size.exact })
    }

    /// Takes each key with whether two of its NULLs match.
    pub(super) fn count(&self, keys: &[(PhysicalExprRef, bool)]) -> Result<KeyCounts> {
        let columns = evaluate_expressions_to_arrays(keys.iter().map(|(key, _)| key), &self.batch)?;
        let types =
            columns.iter().zip(keys).map(|(column, (_, null_safe))| (column.data_type().clone(), *null_safe));
        let keys = KeyEncoder::new(types).encode(&columns)?;
        let mut counts = HashMap::with_capacity_and_hasher(keys.len(), FixedState::default());
        for (row, code) in keys.codes(0).iter().enumerate() {
            if keys.valid().is_none_or(|valid| valid.is_valid(row)) {
                *counts.entry(*code).or_default() += 1;
            }
        }
        Ok(KeyCounts(counts))
    }
}

/// A batch whose columns are known by their places alone.
pub(super) fn unnamed_batch(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let field = |column: &ArrayRef| Field::new("", column.data_type().clone(), true);
    let schema = Schema::new(columns.iter().map(field).collect::<Vec<_>>());
    batch_of(&Arc::new(schema), columns, rows)
}

/// How often each key that can match is in a sample.
pub(super) struct KeyCounts(HashMap<u64, u32, FixedState>);

impl KeyCounts {
    /// The pairs that a join of the two samples gives.
    pub fn matches(&self, other: &KeyCounts) -> f64 {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        few.0.iter().filter_map(|(key, count)| Some(f64::from(count * many.0.get(key)?))).sum()
    }

    /// The ordered pairs of different rows that have the same key.
    pub fn twins(&self) -> f64 {
        self.0.values().map(|count| f64::from(count * (count - 1))).sum()
    }
}
