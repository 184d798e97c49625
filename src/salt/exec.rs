//! The plan nodes that give rows their salts.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext, TryEmitter, async_try_stream};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExprRef};
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
    apply_expression_roots,
};
use foldhash::HashMap;
use futures::TryStreamExt;

use super::dealer::Dealer;
use super::layout::{COLD, Grid, NULL_SALTS, SaltLayout};
use crate::kernel::{Duplicates, KeyEncoder, Resources, Table, take_rows};
use crate::side::{PerSide, Side};

/// Adds a salt column. The rows of a hot key take that key's salts in turn; rows whose key is NULL
/// and can't match are spread over many salts; all others get zero.
pub type SaltExec = SaltingExec<step::Spread>;

/// Copies the rows of a hot key, once for each further salt over which the other side of the join
/// spreads that key. Its input is a [`SaltExec`].
pub type ReplicateExec = SaltingExec<step::Replicate>;

/// What tells the two salting nodes apart.
mod step {
    pub(super) mod sealed {
        pub trait Step: std::fmt::Debug + Send + Sync + 'static {
            const NAME: &'static str;
            const SPREADS: bool;
        }
    }

    #[derive(Debug)]
    pub struct Spread;

    #[derive(Debug)]
    pub struct Replicate;

    impl sealed::Step for Spread {
        const NAME: &'static str = "SaltExec";
        const SPREADS: bool = true;
    }

    impl sealed::Step for Replicate {
        const NAME: &'static str = "ReplicateExec";
        const SPREADS: bool = false;
    }
}

use step::sealed::Step;

pub(super) fn salt_name(side: Side) -> &'static str {
    PerSide::new("__left_salt", "__right_salt")[side]
}

/// A step in salting one input of a shuffle join: [`SaltExec`] or [`ReplicateExec`].
#[derive(Debug)]
pub struct SaltingExec<S> {
    input: Arc<dyn ExecutionPlan>,
    pub(crate) side: Side,
    pub(crate) keys: Vec<PhysicalExprRef>,
    pub(crate) layout: Arc<SaltLayout>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    step: PhantomData<S>,
}

impl<S: Step> SaltingExec<S> {
    pub(crate) fn new(
        input: Arc<dyn ExecutionPlan>,
        side: Side,
        keys: Vec<PhysicalExprRef>,
        layout: Arc<SaltLayout>,
    ) -> Self {
        let schema = input.schema();
        let salt = S::SPREADS.then(|| Arc::new(Field::new(salt_name(side), DataType::UInt32, false)));
        let fields: Vec<_> = schema.fields().iter().cloned().chain(salt).collect();
        // No order and no partitioning: nothing above may rely on either across the shuffle.
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(Schema::new_with_metadata(
                fields,
                schema.metadata().clone(),
            ))),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Self {
            input,
            side,
            keys,
            layout,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
            step: PhantomData,
        }
    }
}

impl<S: Step> DisplayAs for SaltingExec<S> {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let side = if S::SPREADS { self.side } else { self.side.other() };
        let fan_outs = self.layout.grids.iter().map(|grid| grid.lines[side]).filter(|lines| *lines > 1);
        let (keys, most) = (fan_outs.clone().count(), fan_outs.max().unwrap_or(1));
        match format {
            DisplayFormatType::TreeRender => writeln!(f, "keys={keys}\nmax_fan_out={most}"),
            _ => write!(f, "{}: keys={keys}, max_fan_out={most}", S::NAME),
        }
    }
}

impl<S: Step> ExecutionPlan for SaltingExec<S> {
    fn name(&self) -> &str {
        S::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(&self.keys, f)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = datafusion::common::utils::take_function_args(S::NAME, children)?;
        Ok(Arc::new(Self::new(input, self.side, self.keys.clone(), Arc::clone(&self.layout))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batch_size = context.session_config().batch_size();
        let input = self.input.execute(partition, context)?;
        let (side, keys) = (self.side, self.keys.clone());
        let task = Task {
            side,
            layout: Arc::clone(&self.layout),
            schema: self.schema(),
            metrics: BaselineMetrics::new(&self.metrics, partition),
        };
        let rows = async_try_stream(move |mut out| async move {
            match S::SPREADS {
                true => task.spread(input, &keys, &mut out).await,
                false => task.replicate(input, batch_size, &mut out).await,
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}

type Output = TryEmitter<RecordBatch, DataFusionError>;

/// One partition of a salting node.
struct Task {
    side: Side,
    layout: Arc<SaltLayout>,
    schema: SchemaRef,
    metrics: BaselineMetrics,
}

impl Task {
    fn batch(&self, columns: &[ArrayRef], salts: Vec<u32>) -> Result<RecordBatch> {
        let columns = columns.iter().cloned().chain([Arc::new(UInt32Array::from(salts)) as _]);
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns.collect())?.record_output(&self.metrics))
    }

    async fn spread(
        &self,
        mut input: SendableRecordBatchStream,
        keys: &[PhysicalExprRef],
        out: &mut Output,
    ) -> Result<()> {
        let layout = &self.layout;
        let types = keys.iter().map(|key| key.data_type(&self.schema)).collect::<Result<Vec<_>>>()?;
        let encoder = KeyEncoder::new(types.into_iter().zip(layout.null_safe.iter().copied()));
        let hot_keys = (!layout.grids.is_empty()).then(|| encoder.encode(&layout.keys)).transpose()?;
        let hot_keys = Table::build(
            encoder,
            hot_keys.into_iter().collect(),
            Duplicates::Aliases,
            Resources { workers: 1, spare_bytes: usize::MAX, batch_size: usize::MAX },
        )
        .await?;
        let originals = |grid: &Grid| {
            (0..grid.lines[self.side]).filter_map(|line| grid.line(self.side, line).next()).collect()
        };
        let mut dealers: Vec<Dealer> = layout.grids.iter().map(originals).map(Dealer::new).collect();
        let mut null_turn = 0u32;
        while let Some(batch) = input.try_next().await? {
            let timer = self.metrics.elapsed_compute().timer();
            let keys = evaluate_expressions_to_arrays(keys, &batch)?;
            let mut salts = vec![COLD; batch.num_rows()];
            let hits = hot_keys.lookup(&keys)?;
            if let [dealer] = &mut dealers[..] {
                // With one key, a whole turn is dealt at once.
                let mut rows = &hits.into_rows()[..];
                while !rows.is_empty() {
                    let (salt, count) = dealer.deal(rows.len());
                    rows[..count].iter().for_each(|row| salts[*row as usize] = salt);
                    rows = &rows[count..];
                }
            } else {
                for (hit, key) in hits.starts.iter().enumerate() {
                    salts[hits.row(hit) as usize] = dealers[*key as usize].deal(1).0;
                }
            }
            if layout.salting.report.spreads_nulls {
                let strict = keys.iter().zip(&layout.null_safe).filter(|(_, null_safe)| !**null_safe);
                let valid = strict.fold(None, |valid: Option<NullBuffer>, (key, _)| {
                    NullBuffer::union(valid.as_ref(), key.logical_nulls().as_ref())
                });
                for row in valid.map(|valid| !valid.inner()).iter().flat_map(|nulls| nulls.set_indices()) {
                    null_turn = null_turn.wrapping_add(4);
                    salts[row] = NULL_SALTS | null_turn;
                }
            }
            let batch = self.batch(batch.columns(), salts)?;
            timer.done();
            out.emit(batch).await;
        }
        Ok(())
    }

    async fn replicate(
        &self,
        mut input: SendableRecordBatchStream,
        batch_size: usize,
        out: &mut Output,
    ) -> Result<()> {
        let lines = self
            .layout
            .grids
            .iter()
            .flat_map(|grid| (0..grid.lines[self.side]).map(|line| grid.line(self.side, line)));
        let copies: HashMap<u32, Vec<u32>> =
            lines.filter_map(|mut salts| Some((salts.next()?, salts.collect()))).collect();
        while let Some(batch) = input.try_next().await? {
            let width = batch.num_columns() - 1;
            let salts = batch.column(width).as_primitive::<UInt32Type>().values();
            let hot = salts.iter().zip(0..).filter(|(salt, _)| **salt != COLD);
            let hot: Vec<(u32, &[u32])> =
                hot.filter_map(|(salt, row)| Some((row, &copies.get(salt)?[..]))).collect();
            let (mut rows, mut salts) = (Vec::new(), Vec::new());
            for (position, (row, copies)) in hot.iter().enumerate() {
                rows.extend(std::iter::repeat_n(*row, copies.len()));
                salts.extend_from_slice(copies);
                while rows.len() >= batch_size || position + 1 == hot.len() && !rows.is_empty() {
                    let rest = rows.len().saturating_sub(batch_size);
                    let copied = take_rows(&batch, &rows.split_off(rest))?;
                    out.emit(self.batch(&copied.columns()[..width], salts.split_off(rest))?).await;
                }
            }
            out.emit(batch.record_output(&self.metrics)).await;
        }
        Ok(())
    }
}
