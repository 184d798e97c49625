//! Choosing salts so that each cell lands on the partition that it is meant for.
//!
//! Left to chance, 16 cells on 16 partitions leave the fullest with about three. So we put salts
//! to DataFusion's own partitioner until one leads where we want.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::UInt32Type;
use datafusion::common::Result;
use datafusion::physical_plan::metrics::Time;
use datafusion::physical_plan::repartition::BatchPartitioner;

use super::layout::{COLD, Grid, NULL_SALTS, copy_bit};
use super::sketch::as_batch;
use crate::join::column;
use crate::side::{PerSide, Side};

/// The partition to which a hash repartition on these columns sends each row.
pub(super) fn partitions_of(columns: &[ArrayRef], partitions: usize) -> Result<Vec<usize>> {
    let numbers = Arc::new(UInt32Array::from_iter_values(0..columns[0].len() as u32));
    let batch = as_batch([columns, &[numbers]].concat())?;
    let keys = (0..columns.len()).map(|index| column(batch.schema_ref(), index)).collect();
    let mut places = vec![0; batch.num_rows()];
    BatchPartitioner::new_hash_partitioner(keys, partitions, Time::new())?.partition(
        batch,
        |partition, rows| {
            let numbers = rows.column(columns.len()).as_primitive::<UInt32Type>().values();
            numbers.iter().for_each(|row| places[*row as usize] = partition);
            Ok(())
        },
    )?;
    Ok(places)
}

/// Fills the least loaded partitions first.
pub(super) struct Placer {
    loads: Vec<f64>,
    /// Salts are tried in order and never reused, so a salt names one cell.
    next_salt: u32,
    exact: bool,
}

impl Placer {
    pub fn new(partitions: usize) -> Self {
        Self { loads: vec![0.0; partitions], next_salt: COLD + 4, exact: true }
    }

    /// Whether every cell is where it was meant to be.
    pub fn is_exact(&self) -> bool {
        self.exact
    }

    pub fn add_cold(&mut self, keys: &[ArrayRef], loads: impl Iterator<Item = f64>) -> Result<()> {
        let mut columns = keys.to_vec();
        columns.push(Arc::new(UInt32Array::from_value(COLD, keys[0].len())));
        for (partition, load) in partitions_of(&columns, self.loads.len())?.into_iter().zip(loads) {
            self.loads[partition] += load;
        }
        Ok(())
    }

    /// Gives each cell of the key in row `row` of `keys` a partition of its own.
    pub fn place(
        &mut self,
        keys: &[ArrayRef],
        row: usize,
        lines: PerSide<usize>,
        cell_load: f64,
    ) -> Result<Grid> {
        let (cells, partitions) = (lines.left * lines.right, self.loads.len());
        let mut lightest: Vec<usize> = (0..partitions).collect();
        lightest.select_nth_unstable_by(cells - 1, |a, b| self.loads[*a].total_cmp(&self.loads[*b]));
        let mut wanted: Vec<Option<usize>> = vec![None; partitions];
        for (cell, partition) in lightest[..cells].iter().enumerate() {
            self.loads[*partition] += cell_load;
            wanted[*partition] = Some(cell);
        }

        // A side's rows are originals in the first line across them, and copies in the others.
        let bits = |cell: usize| {
            let at = PerSide::new(cell / lines.right, cell % lines.right);
            Side::BOTH.iter().filter(|side| at[side.other()] > 0).map(|side| copy_bit(*side)).sum::<u32>()
        };
        let tries = partitions.max(64) * 4;
        let repeat = UInt32Array::from_value(0, tries);
        let key =
            keys.iter().map(|key| take(&key.slice(row, 1), &repeat, None)).collect::<Result<Vec<_>, _>>()?;
        let mut salts = vec![COLD; cells];
        for _ in 0..64 {
            if !salts.contains(&COLD) || self.next_salt >= NULL_SALTS / 2 {
                break;
            }
            let candidates = self.next_salt..self.next_salt + tries as u32;
            self.next_salt = candidates.end;
            let columns =
                [key.clone(), vec![Arc::new(UInt32Array::from_iter_values(candidates.clone()))]].concat();
            for (salt, partition) in candidates.zip(partitions_of(&columns, partitions)?) {
                if let Some(cell) = wanted[partition].take_if(|cell| bits(*cell) == salt & 3) {
                    salts[cell] = salt;
                }
            }
        }
        // Any unused salt is correct, since the join then compares salts; it only balances worse.
        for (cell, salt) in salts.iter_mut().enumerate().filter(|(_, salt)| **salt == COLD) {
            *salt = self.next_salt | bits(cell);
            self.next_salt += 4;
            self.exact = false;
        }
        Ok(Grid { lines, salts })
    }
}
