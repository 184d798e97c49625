//! Sizing an input from its statistics.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{ColumnStatistics, Result};
use datafusion::physical_plan::operator_statistics::StatisticsRegistry;
use datafusion::physical_plan::{ExecutionPlan, StatisticsArgs, StatisticsContext};

use crate::join::Estimate;
use crate::size::Size;

/// The bytes of a string, list or the like, where the statistics don't tell.
const ASSUMED_BYTES: usize = 16;

/// The rows left after the input's filters, times the width of the columns that it still carries.
/// A plan's own byte total is no use: it often counts columns that were projected away.
pub(crate) fn estimate(
    plan: &Arc<dyn ExecutionPlan>,
    registry: Option<&StatisticsRegistry>,
) -> Result<Estimate> {
    let statistics = match registry {
        Some(registry) => Arc::clone(registry.compute(plan.as_ref())?.base_arc()),
        None => StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new())?,
    };
    let size = statistics.num_rows.get_value().map(|&rows| {
        let schema = plan.schema();
        let columns = schema.fields().iter().enumerate();
        let width: usize = columns
            .map(|(i, field)| width(field.data_type(), statistics.column_statistics.get(i), rows))
            .sum();
        Size { rows, bytes: rows.saturating_mul(width) }
    });
    Ok(Estimate { size, exact: statistics.num_rows.is_exact() == Some(true) })
}

fn width(data_type: &DataType, statistics: Option<&ColumnStatistics>, rows: usize) -> usize {
    match data_type {
        DataType::Null | DataType::Boolean => 1,
        DataType::Dictionary(key, _) => width(key, None, rows),
        DataType::FixedSizeBinary(bytes) => *bytes as usize,
        DataType::Struct(fields) => fields.iter().map(|field| width(field.data_type(), None, rows)).sum(),
        other => other.primitive_width().unwrap_or_else(|| {
            let stated =
                statistics.and_then(|column| column.byte_size.get_value()).map(|bytes| bytes / rows.max(1));
            // A view, or an offset and some slack.
            16 + stated.unwrap_or(ASSUMED_BYTES).min(1 << 24)
        }),
    }
}
