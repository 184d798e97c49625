//! Asking the most selective of some finished tables whether they hold a row's keys.

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;

use super::in_table::InTable;
use crate::kernel::{pick_rows, take_rows};

/// A table must let through less than this share of the rows to be worth asking.
pub(crate) const MAX_PASSING: f64 = 0.4;

/// The tables are tried on a few rows of every so many batches, and when one is new.
const TRIAL_EVERY: usize = 32;
const TRIAL_ROWS: usize = 256;

/// One partition of a [`KeyFilterExec`](crate::KeyFilterExec).
pub(crate) struct Sieve {
    filters: Vec<PhysicalExprRef>,
    /// The filter of the join right above, which is no use on its own: the join asks the same next.
    parents: Option<u64>,
    /// The tables to ask, in order.
    chosen: Vec<InTable>,
    batches: usize,
    /// Changes whenever a filter does.
    generation: u64,
}

impl Sieve {
    pub fn new(filters: Vec<PhysicalExprRef>, parents: Option<u64>) -> Self {
        Self { filters, parents, chosen: Vec::new(), batches: 0, generation: 0 }
    }

    fn choose(&mut self, batch: &RecordBatch) -> Result<()> {
        // From all over the batch: neighbouring rows often share their keys.
        let rows: Vec<u32> =
            (0..batch.num_rows() as u32).step_by(batch.num_rows().div_ceil(TRIAL_ROWS)).collect();
        let mut selective = Vec::new();
        for filter in &self.filters {
            let Some(table) = InTable::of(filter)? else { continue };
            let passing = Self::ask(&table, batch, Some(&rows))?
                .map_or(1.0, |kept| kept.len() as f64 / rows.len() as f64);
            if passing < MAX_PASSING {
                selective.push((passing, filter.expression_id() == self.parents, table));
            }
        }
        selective.sort_by(|a, b| a.0.total_cmp(&b.0));
        selective.pop_if(|(_, is_parents, _)| *is_parents);
        self.chosen = selective.into_iter().map(|(.., table)| table).collect();
        Ok(())
    }

    /// Those of `rows`, or of all rows, that the table holds. `None` if it can't tell.
    fn ask(table: &InTable, batch: &RecordBatch, rows: Option<&[u32]>) -> Result<Option<Vec<u32>>> {
        // A key may fail on a row that would never reach its join.
        let Ok(mut keys) = table.keys(batch) else { return Ok(None) };
        if let Some(rows) = rows {
            keys = keys.iter().map(|key| pick_rows(key, rows)).collect::<Result<_>>()?;
        }
        let found = table.find(&keys)?;
        Ok(found
            .map(|found| rows.map(|rows| found.iter().map(|i| rows[*i as usize]).collect()).unwrap_or(found)))
    }

    pub fn sift(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        if batch.num_rows() == 0 {
            return Ok(batch);
        }
        let generation = self.filters.iter().map(|filter| filter.snapshot_generation()).sum();
        if std::mem::replace(&mut self.generation, generation) != generation
            || self.batches.is_multiple_of(TRIAL_EVERY)
        {
            self.choose(&batch)?;
        }
        self.batches += 1;
        let mut rows: Option<Vec<u32>> = None;
        for table in &self.chosen {
            rows = Self::ask(table, &batch, rows.as_deref())?.or(rows);
        }
        rows.map_or(Ok(batch.clone()), |rows| take_rows(&batch, &rows))
    }
}
