//! Telling the probe side's scan which keys a finished build holds.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::{ColumnStatistics, HashSet, Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::{Accumulator, Operator};
use datafusion::physical_expr::expressions::{
    self, BinaryExpr, Column, DynamicFilterPhysicalExpr, in_list, lit,
};
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef, conjunction};
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};

use super::in_table::InTable;
use crate::join::value_type;
use crate::kernel::{JoinSpec, Prober, Resources, morsels, parallel};
use crate::side::{PerSide, Side};

/// Beyond this many rows, finding the least and greatest string costs more than it tends to save.
const MAX_ROWS_FOR_STRING_BOUNDS: usize = 1 << 17;

/// Beyond this many rows, the keys aren't searched for a short list of distinct values.
const MAX_ROWS_FOR_LIST: usize = 1024;

/// The filter on each side's scans, where the planner could place one.
#[derive(Debug, Clone, Default)]
pub(crate) struct DynamicFilters(pub PerSide<Option<Arc<DynamicFilterPhysicalExpr>>>);

/// Whether a scan can be pruned by the least and the greatest value of this type.
fn has_bounds(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_numeric()
        || data_type.is_string()
        || matches!(data_type, Boolean | Binary | LargeBinary | BinaryView)
        || matches!(data_type, Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..))
}

impl DynamicFilters {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<DynamicFilterPhysicalExpr>> {
        self.0.left.iter().chain(&self.0.right)
    }

    pub fn reaches(&self, side: Side) -> bool {
        self.0[side].is_some()
    }

    /// Whether some filter says more than `true`.
    pub fn is_published(&self) -> bool {
        self.iter().any(|filter| filter.current().is_ok_and(|test| !test.eq(&lit(true))))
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
        let batches = batches.iter().filter(|_| self.reaches(build.other()));
        batches.map(|batch| spec.keys.columns(build, batch)).collect()
    }

    /// Tells the scans of side `probe` about all keys of the other side, and about their table if
    /// there is one.
    pub async fn publish(
        &self,
        spec: &JoinSpec,
        probe: Side,
        columns: &[Vec<ArrayRef>],
        table: Option<&Arc<Prober>>,
        resources: Resources,
    ) -> Result<()> {
        let Some(filter) = &self.0[probe] else { return Ok(()) };
        let (keys, schema) = (&spec.keys.exprs[probe], &spec.inputs[probe]);
        let rows: usize = columns.iter().map(|columns| columns[0].len()).sum();
        let statistics =
            StatisticsContext::new().compute(spec.join.inputs[probe].as_ref(), &StatisticsArgs::new())?;
        let mut conditions = Vec::new();
        for (position, (key, null_safe)) in keys.iter().zip(spec.join.condition.null_safety()).enumerate() {
            let key_type = key.data_type(schema)?;
            let data_type = value_type(&key_type);
            if null_safe
                || !has_bounds(data_type)
                || !data_type.is_primitive() && rows > MAX_ROWS_FOR_STRING_BOUNDS
            {
                continue;
            }
            let chunks: Vec<ArrayRef> =
                columns.iter().map(|columns| Arc::clone(&columns[position])).collect();
            // Such a key is its own code, so the build has found its range already.
            let is_code = keys.len() == 1 && data_type.is_signed_integer();
            let range = match table.and_then(|table| table.code_range()).filter(|_| is_code) {
                Some(codes) => {
                    let [least, greatest] = codes.map(|code| ScalarValue::from(code).cast_to(data_type));
                    [least?, greatest?]
                }
                None => range(data_type, chunks.clone(), resources).await?,
            };
            let known =
                key.downcast_ref::<Column>().and_then(|key| statistics.column_statistics.get(key.index()));
            let key = expressions::cast(Arc::clone(key), schema, data_type.clone())?;
            // A scan's statistics leave NaN out.
            if data_type.is_floating() && range.iter().any(is_nan) {
                continue;
            }
            conditions.extend(bounds(&key, range, known));
            // DataFusion's list test tells the two zeros apart.
            if rows <= MAX_ROWS_FOR_LIST && !data_type.is_floating() {
                conditions.extend(list(&key, schema, &chunks)?);
            }
        }
        conditions.extend(table.map(|table| Arc::new(InTable::new(keys.clone(), table)) as _));
        filter.update(conjunction(conditions))
    }
}

fn is_nan(value: &ScalarValue) -> bool {
    matches!(value.cast_to(&DataType::Float64), Ok(ScalarValue::Float64(Some(value))) if value.is_nan())
}

/// The least and the greatest value, found on all workers.
async fn range(
    data_type: &DataType,
    chunks: Vec<ArrayRef>,
    resources: Resources,
) -> Result<[ScalarValue; 2]> {
    let (morsels, own_type) = (morsels(chunks, |chunk| chunk.len(), resources), data_type.clone());
    let ranges = parallel(resources.workers, morsels, move |morsel| range_of(&own_type, &morsel)).await?;
    let ends = ranges.into_iter().map(|range| ScalarValue::iter_to_array(range?));
    range_of(data_type, &ends.collect::<Result<Vec<_>>>()?)
}

fn range_of(data_type: &DataType, chunks: &[ArrayRef]) -> Result<[ScalarValue; 2]> {
    let (mut least, mut greatest) =
        (MinAccumulator::try_new(data_type)?, MaxAccumulator::try_new(data_type)?);
    for chunk in chunks {
        let values = [cast(chunk, data_type)?];
        least.update_batch(&values)?;
        greatest.update_batch(&values)?;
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
fn list(key: &PhysicalExprRef, schema: &Schema, chunks: &[ArrayRef]) -> Result<Option<PhysicalExprRef>> {
    /// DataFusion prunes by no longer list.
    const MAX_VALUES: usize = 20;
    let mut seen = HashSet::new();
    let mut values = Vec::new();
    for chunk in chunks {
        let chunk = &cast(chunk, &key.data_type(schema)?)?;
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
