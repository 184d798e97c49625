//! A table provider whose partitions, statistics and faults a test chooses.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, exec_err, project_schema};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
};
use datafusion::prelude::SessionContext;
use futures::StreamExt;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Error,
    Panic,
    /// Never yields again.
    Stall,
}

#[derive(Debug, Clone)]
pub struct Source {
    schema: SchemaRef,
    partitions: Vec<Vec<RecordBatch>>,
    /// What the statistics say; nothing by default.
    pub claimed_rows: Precision<usize>,
    /// What happens in place of the batch with this number, counted over all partitions.
    pub fault: Option<(usize, Fault)>,
    pub unbounded: bool,
    pub batches_read: Arc<AtomicUsize>,
}

impl Source {
    /// Deals batches of `batch_rows` rows out to the partitions.
    pub fn new(rows: &RecordBatch, batch_rows: usize, partitions: usize) -> Self {
        let mut dealt = vec![Vec::new(); partitions];
        for (i, first) in (0..rows.num_rows()).step_by(batch_rows).enumerate() {
            dealt[i % partitions].push(rows.slice(first, batch_rows.min(rows.num_rows() - first)));
        }
        Self {
            schema: rows.schema(),
            partitions: dealt,
            claimed_rows: Precision::Absent,
            fault: None,
            unbounded: false,
            batches_read: Arc::default(),
        }
    }

    /// Columns `id` and `k`, in batches of 100 rows.
    pub fn keyed(rows: i64, partitions: usize, key: impl Fn(i64) -> i64) -> Self {
        let column = |values: Vec<i64>| Arc::new(Int64Array::from(values)) as ArrayRef;
        let columns = [("id", column((0..rows).collect())), ("k", column((0..rows).map(key).collect()))];
        Self::new(&RecordBatch::try_from_iter(columns).unwrap(), 100, partitions)
    }

    pub fn claiming(self, claimed_rows: Precision<usize>) -> Self {
        Self { claimed_rows, ..self }
    }

    pub fn register(&self, ctx: &SessionContext, name: &str) {
        ctx.deregister_table(name).unwrap();
        ctx.register_table(name, Arc::new(self.clone())).unwrap();
    }
}

#[async_trait]
impl TableProvider for Source {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        columns: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(project_schema(&self.schema, columns)?),
            Partitioning::UnknownPartitioning(self.partitions.len()),
            EmissionType::Incremental,
            if self.unbounded {
                Boundedness::Unbounded { requires_infinite_memory: false }
            } else {
                Boundedness::Bounded
            },
        );
        let columns = columns.cloned().unwrap_or((0..self.schema.fields().len()).collect());
        Ok(Arc::new(SourceExec { source: self.clone(), columns, properties: Arc::new(properties) }))
    }
}

#[derive(Debug)]
struct SourceExec {
    source: Source,
    columns: Vec<usize>,
    properties: Arc<PlanProperties>,
}

impl DisplayAs for SourceExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("SourceExec")
    }
}

impl ExecutionPlan for SourceExec {
    fn name(&self) -> &str {
        "SourceExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(self.source.claimed_rows)))
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (columns, fault, read) =
            (self.columns.clone(), self.source.fault, Arc::clone(&self.source.batches_read));
        let batches = futures::stream::iter(self.source.partitions[partition].clone()).then(move |batch| {
            let (batch, number) = (batch.project(&columns), read.fetch_add(1, Ordering::Relaxed));
            async move {
                match fault.filter(|(at, _)| *at == number) {
                    Some((_, Fault::Error)) => exec_err!("the source broke"),
                    Some((_, Fault::Panic)) => panic!("the source broke"),
                    Some((_, Fault::Stall)) => futures::future::pending().await,
                    None => Ok(batch?),
                }
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
