//! Finding heavy hitters in bounded memory.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{Field, Schema};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::TryStreamExt;

use super::KeyProfile;
use crate::join::value_type;
use crate::kernel::take_rows;
use crate::size::Size;
use crate::spill::{own_buffers, size_alone};

/// The sample is halved when it passes either bound. At 32,768 rows, a key with a tenth of one
/// partition's rows is seen 50 times even among 64 partitions.
const MAX_SAMPLE: Size = Size { rows: 1 << 16, bytes: 4 << 20 };

/// A uniform sample of all the keys seen so far. Every row has the same chance of being in it, so
/// the order of the input, and how late a key first appears, make no difference.
#[derive(Debug, Default)]
pub(crate) struct KeySketch {
    seen: Size,
    sample: Vec<RecordBatch>,
    sampled: Size,
    /// One row in `1 << halvings` is sampled.
    halvings: u32,
    /// Rows to pass over before the next is taken.
    skip: usize,
    draws: u64,
}

impl KeySketch {
    /// Adds the key columns of rows whose whole size is `size`.
    pub fn add(&mut self, keys: &[ArrayRef], size: Size) -> Result<()> {
        self.seen += size;
        let mut rows = Vec::new();
        while self.skip < size.rows {
            rows.push(self.skip as u32);
            // Gaps vary, so that keys which repeat with some period aren't missed.
            self.skip += 1 + self.draw() as usize % ((2 << self.halvings) - 1);
        }
        self.skip -= size.rows;
        if !rows.is_empty() {
            self.keep(&as_batch(keys.to_vec())?, &rows)?;
        }
        while self.sampled.rows > MAX_SAMPLE.rows
            || self.sampled.bytes > MAX_SAMPLE.bytes && self.sampled.rows > 64
        {
            let all = self.all()?;
            let rows: Vec<u32> = (0..all.num_rows() as u32).filter(|_| self.draw() & 1 == 1).collect();
            (self.sample, self.sampled, self.halvings) = (Vec::new(), Size::default(), self.halvings + 1);
            self.keep(&all, &rows)?;
        }
        Ok(())
    }

    fn draw(&mut self) -> u64 {
        self.draws += 1;
        std::hash::BuildHasher::hash_one(&foldhash::quality::FixedState::default(), self.draws)
    }

    /// Copies the rows out, so that the sample keeps no batch or dictionary alive.
    fn keep(&mut self, keys: &RecordBatch, rows: &[u32]) -> Result<()> {
        let own = |column: &ArrayRef| own_buffers(&cast(column, value_type(column.data_type()))?);
        let kept = as_batch(take_rows(keys, rows)?.columns().iter().map(own).collect::<Result<_>>()?)?;
        self.sampled += size_alone(&kept);
        self.sample.push(kept);
        Ok(())
    }

    fn all(&self) -> Result<RecordBatch> {
        Ok(concat_batches(&self.sample[0].schema(), &self.sample)?)
    }

    pub fn profile(&self) -> Result<KeyProfile> {
        match self.sampled.rows {
            0 => Ok(KeyProfile::default()),
            _ => KeyProfile::of_sample(&self.all()?, self.seen),
        }
    }
}

pub(super) fn as_batch(columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    let field =
        |(i, column): (usize, &ArrayRef)| Field::new(format!("key{i}"), column.data_type().clone(), true);
    let schema = Schema::new(columns.iter().enumerate().map(field).collect::<Vec<_>>());
    Ok(RecordBatch::try_new(Arc::new(schema), columns)?)
}

/// Profiles all of a plan whose columns are a key.
pub(crate) async fn sample(plan: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<KeyProfile> {
    let mut batches = execute_stream(plan, context)?;
    let mut sketch = KeySketch::default();
    while let Some(batch) = batches.try_next().await? {
        sketch.add(batch.columns(), size_alone(&batch))?;
    }
    sketch.profile()
}
