//! A filter that keeps the rows on which it fails.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef};

/// In a scan, a join's key is evaluated for rows that may never reach the join, and a cast can fail
/// on those. Such a batch passes whole: if the row does reach the join, the join raises the error.
#[derive(Debug, Eq)]
pub(crate) struct Lenient(pub PhysicalExprRef);

impl PartialEq for Lenient {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq(&other.0)
    }
}

impl Hash for Lenient {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Display for Lenient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl PhysicalExpr for Lenient {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.0.nullable(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        Ok(self.0.evaluate(batch).unwrap_or_else(|_| ScalarValue::from(true).into()))
    }

    fn children(&self) -> Vec<&PhysicalExprRef> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<PhysicalExprRef>) -> Result<PhysicalExprRef> {
        let [filter] = take_function_args("a lenient filter", children)?;
        Ok(Arc::new(Self(filter)))
    }

    /// Pruning works from snapshots, and keeps a file on which it fails anyway.
    fn snapshot(&self) -> Result<Option<PhysicalExprRef>> {
        Ok(Some(Arc::clone(&self.0)))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}
