//! Telling the probe side's scan which keys a finished build holds.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::{ColumnStatistics, HashSet, Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::{Accumulator, ColumnarValue, Operator};
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr, in_list, lit};
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef, conjunction, split_conjunction};
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_plan::{ExecutionPlan, StatisticsArgs, StatisticsContext};

use super::director::Stage;
use crate::kernel::JoinSpec;
use crate::side::{PerSide, Side};

/// Beyond this many rows, finding the least and greatest string costs more than it tends to save.
const MAX_ROWS_FOR_STRING_BOUNDS: usize = 1 << 17;

/// Beyond this many rows, the keys aren't searched for a short list of distinct values.
const MAX_ROWS_FOR_LIST: usize = 1024;

/// The filter on each side's scans, where the planner could place one.
#[derive(Debug, Clone, Default)]
pub(super) struct DynamicFilters(pub PerSide<Option<Arc<DynamicFilterPhysicalExpr>>>);

/// Whether comparing values of this type agrees with the join's equality, everywhere in a scan.
/// It doesn't for floats, which have two zeros, and isn't dependable for dictionaries.
pub(super) fn is_comparable(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_integer()
        || data_type.is_decimal()
        || data_type.is_string()
        || matches!(data_type, Date32 | Date64 | Timestamp(..))
}

impl DynamicFilters {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<DynamicFilterPhysicalExpr>> {
        self.0.left.iter().chain(&self.0.right)
    }

    /// The scans keep a filter when their plan is reset, so each run starts by clearing it.
    pub fn reset(&self) -> Result<()> {
        let published = self.iter().filter(|filter| filter.snapshot_generation() > 1);
        published.into_iter().try_for_each(|filter| filter.update(lit(true)))
    }

    /// A filter that wasn't published stays `true`.
    pub fn complete(&self) {
        self.iter().for_each(|filter| filter.mark_complete());
    }

    /// The key columns of each batch, if there is a filter to publish them in.
    pub fn wanted_keys(
        &self,
        spec: &JoinSpec,
        build: Side,
        batches: &[RecordBatch],
    ) -> Result<Vec<Vec<ArrayRef>>> {
        let batches = batches.iter().filter(|_| self.0[build.other()].is_some());
        batches.map(|batch| spec.key_columns(build, batch)).collect()
    }

    /// Tells the plan of side `probe` about a table, whose `columns` of keys are all of the other side.
    pub fn publish(
        &self,
        spec: &JoinSpec,
        (probe, plan): (Side, &dyn ExecutionPlan),
        columns: &[Vec<ArrayRef>],
        stage: &Arc<Stage>,
    ) -> Result<()> {
        let Some(filter) = &self.0[probe] else { return Ok(()) };
        let keys = &spec.keys[probe];
        let rows: usize = columns.iter().map(|columns| columns[0].len()).sum();
        let statistics = StatisticsContext::new().compute(plan, &StatisticsArgs::new())?;
        let mut conditions = Vec::new();
        for (position, key) in keys.iter().enumerate() {
            let chunks: Vec<&ArrayRef> = columns.iter().map(|columns| &columns[position]).collect();
            let data_type = key.data_type(&spec.inputs[probe])?;
            if !is_comparable(&data_type)
                || chunks.iter().any(|chunk| *chunk.data_type() != data_type)
                || data_type.is_string() && rows > MAX_ROWS_FOR_STRING_BOUNDS
            {
                continue;
            }
            // Such a key is its own code, so the build has found its range already.
            let range = match stage
                .prober
                .code_range()
                .filter(|_| keys.len() == 1 && data_type.is_signed_integer())
            {
                Some(codes) => {
                    let [least, greatest] = codes.map(|code| ScalarValue::from(code).cast_to(&data_type));
                    [least?, greatest?]
                }
                None => range(&data_type, &chunks)?,
            };
            let known =
                key.downcast_ref::<Column>().and_then(|key| statistics.column_statistics.get(key.index()));
            conditions.extend(bounds(key, range, known));
            if rows <= MAX_ROWS_FOR_LIST {
                conditions.extend(list(key, &spec.inputs[probe], &chunks)?);
            }
        }
        conditions.push(Arc::new(InTable { keys: keys.clone(), stage: Arc::downgrade(stage) }));
        filter.update(conjunction(conditions))
    }
}

fn range(data_type: &DataType, chunks: &[&ArrayRef]) -> Result<[ScalarValue; 2]> {
    let (mut least, mut greatest) =
        (MinAccumulator::try_new(data_type)?, MaxAccumulator::try_new(data_type)?);
    for chunk in chunks {
        least.update_batch(std::slice::from_ref(chunk))?;
        greatest.update_batch(std::slice::from_ref(chunk))?;
    }
    Ok([least.evaluate()?, greatest.evaluate()?])
}

/// Leaves out a bound that all keys are `known` to meet: a scan would test it anew for each file.
fn bounds(
    key: &PhysicalExprRef,
    [least, greatest]: [ScalarValue; 2],
    known: Option<&ColumnStatistics>,
) -> Vec<PhysicalExprRef> {
    if least.is_null() {
        return vec![lit(false)];
    }
    let min = known.and_then(|known| known.min_value.get_value()).filter(|min| !min.is_null());
    let max = known.and_then(|known| known.max_value.get_value()).filter(|max| !max.is_null());
    let bounds = [
        (min.is_some_and(|min| *min >= least), Operator::GtEq, least),
        (max.is_some_and(|max| *max <= greatest), Operator::LtEq, greatest),
    ];
    let cutting = bounds.into_iter().filter(|(met, ..)| !met);
    cutting.map(|(_, op, bound)| Arc::new(BinaryExpr::new(Arc::clone(key), op, lit(bound))) as _).collect()
}

/// A short list lets a scan skip row groups that lie between the keys, and use its Bloom filters.
fn list(key: &PhysicalExprRef, schema: &Schema, chunks: &[&ArrayRef]) -> Result<Option<PhysicalExprRef>> {
    /// DataFusion prunes by no longer list.
    const MAX_VALUES: usize = 20;
    let mut seen = HashSet::new();
    let mut values = Vec::new();
    for chunk in chunks {
        for row in (0..chunk.len()).filter(|row| chunk.is_valid(*row)) {
            let value = ScalarValue::try_from_array(chunk, row)?;
            if seen.insert(value.clone()) {
                values.push(lit(value));
            }
            if values.len() > MAX_VALUES {
                return Ok(None);
            }
        }
    }
    (!values.is_empty()).then(|| in_list(Arc::clone(key), values, &false, schema)).transpose()
}

/// True for the rows whose key is in a table, and for all rows once the table is gone.
#[derive(Debug, Clone)]
pub(super) struct InTable {
    keys: Vec<PhysicalExprRef>,
    stage: Weak<Stage>,
}

impl InTable {
    /// The table behind a dynamic filter, once a join of ours has published it.
    pub fn of(filter: &PhysicalExprRef) -> Result<Option<Self>> {
        let Some(filter) = filter.downcast_ref::<DynamicFilterPhysicalExpr>() else { return Ok(None) };
        Ok(split_conjunction(&filter.current()?).into_iter().find_map(|part| part.downcast_ref().cloned()))
    }

    pub fn keys(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        evaluate_expressions_to_arrays(&self.keys, batch)
    }

    /// The positions of the keys that the table holds; `None` once it is gone.
    pub fn find(&self, keys: &[ArrayRef]) -> Result<Option<Vec<u32>>> {
        self.stage.upgrade().map(|stage| stage.prober.find_keys(keys)).transpose()
    }
}

impl PartialEq for InTable {
    fn eq(&self, other: &Self) -> bool {
        self.keys == other.keys && self.stage.ptr_eq(&other.stage)
    }
}

impl Eq for InTable {}

impl Hash for InTable {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.keys.hash(state);
    }
}

impl fmt::Display for InTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys: Vec<String> = self.keys.iter().map(ToString::to_string).collect();
        write!(f, "in_join_table({})", keys.join(", "))
    }
}

impl PhysicalExpr for InTable {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, _: &Schema) -> Result<bool> {
        Ok(false)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let Some(rows) = self.find(&self.keys(batch)?)? else { return Ok(ScalarValue::from(true).into()) };
        let mut found = vec![false; batch.num_rows()];
        rows.into_iter().for_each(|row| found[row as usize] = true);
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::from(found))))
    }

    fn children(&self) -> Vec<&PhysicalExprRef> {
        self.keys.iter().collect()
    }

    fn with_new_children(self: Arc<Self>, keys: Vec<PhysicalExprRef>) -> Result<PhysicalExprRef> {
        Ok(Arc::new(Self { keys, stage: Weak::clone(&self.stage) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
