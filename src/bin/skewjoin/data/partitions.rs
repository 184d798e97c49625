//! The columns whose values are in folder names, such as `year=2013`.

use std::sync::Arc;

use arrow::compute::kernels::cast_utils::Parser;
use arrow::datatypes::{DataType, Date32Type, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{ScanArgs, ScanResult, Session, TableProvider};
use datafusion::common::{Result, exec_err};
use datafusion::datasource::TableType;
use datafusion::datasource::listing::ListingTable;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;

use super::File;

/// What Hive and Spark write for a partition whose value is NULL.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// As in Spark, a column is an integer, or a date, if all its values are.
pub fn columns(files: &[File]) -> Result<Vec<(String, DataType)>> {
    let names: Vec<&str> =
        files[0].folders.iter().map(|folder| folder.split('=').next().unwrap_or_default()).collect();
    let mut columns = vec![Vec::new(); names.len()];
    for file in files {
        let values = file
            .folders
            .iter()
            .zip(&names)
            .map(|(folder, name)| folder.strip_prefix(name)?.strip_prefix('='));
        let Some(values) =
            values.collect::<Option<Vec<&str>>>().filter(|_| file.folders.len() == names.len())
        else {
            return exec_err!(
                "{} doesn't fit its table's layout: folders must be named column=value, alike for every file",
                file.meta.location
            );
        };
        columns
            .iter_mut()
            .zip(values)
            .for_each(|(column, value)| column.extend((value != NULL_PARTITION).then_some(value)));
    }
    Ok(names.into_iter().zip(columns).map(|(name, values)| (name.to_owned(), type_of(&values))).collect())
}

fn type_of(values: &[&str]) -> DataType {
    if values.iter().all(|value| value.parse::<i64>().is_ok_and(|number| number.to_string() == *value)) {
        return DataType::Int64;
    }
    let is_date = |value: &&str| {
        value.len() == 10 && value.matches('-').count() == 2 && Date32Type::parse(value).is_some()
    };
    if values.iter().all(is_date) { DataType::Date32 } else { DataType::Utf8 }
}

/// A table whose folders may spell a value with escapes, as `p=c%3Ad`. For `p = 'c:d'`, DataFusion would
/// list only the folder `p=c:d`. It lists them all for `(p = 'c:d') IS TRUE`, and keeps the same files.
#[derive(Debug)]
pub struct Escaped(pub ListingTable);

#[async_trait]
impl TableProvider for Escaped {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn table_type(&self) -> TableType {
        self.0.table_type()
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        self.0.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let filters: Vec<Expr> = filters.iter().cloned().map(Expr::is_true).collect();
        let args = ScanArgs::default()
            .with_projection(projection.map(Vec::as_slice))
            .with_filters(Some(&filters))
            .with_limit(limit);
        self.0.scan_with_args(state, args).await.map(ScanResult::into_inner)
    }

    async fn insert_into(
        &self,
        state: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        op: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.insert_into(state, input, op).await
    }
}
