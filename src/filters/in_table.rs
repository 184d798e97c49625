//! The test that a row's key is in a finished table.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef, split_conjunction};
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;

use crate::kernel::Prober;

/// True for the rows whose key is in a table, and for all rows once the table is gone.
#[derive(Debug, Clone)]
pub(super) struct InTable {
    keys: Vec<PhysicalExprRef>,
    table: Weak<Prober>,
}

impl InTable {
    pub fn new(keys: Vec<PhysicalExprRef>, table: &Arc<Prober>) -> Self {
        Self { keys, table: Arc::downgrade(table) }
    }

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
        self.table.upgrade().map(|table| table.find_keys(keys)).transpose()
    }
}

impl PartialEq for InTable {
    fn eq(&self, other: &Self) -> bool {
        self.keys == other.keys && self.table.ptr_eq(&other.table)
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
        Ok(Arc::new(Self { keys, table: Weak::clone(&self.table) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
