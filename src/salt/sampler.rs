//! Sampling the keys of an input without reading all of it, for one machine and for a cluster.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::runtime::SpawnedTask;
use datafusion::datasource::physical_plan::{FileGroupPartitioner, FileScanConfig, FileScanConfigBuilder};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{PhysicalExprRef, conjunction};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::{KeyProfile, KeySketch};
use crate::join::{Plan, can_move, column, has_expr, replace_columns, table_rows};
use crate::kernel::joined;
use crate::spill::{size_alone, with_own_partitions};

/// A table with no more rows is read whole. So is one of no more bytes, if its rows aren't known.
const WHOLE_ROWS: usize = 1 << 19;
const WHOLE_BYTES: u64 = 32 << 20;
/// The rows to read of each stretch.
const STRETCH_ROWS: usize = 512;

/// The keys of an input that is a table with filters and projections on it. A copy of the scan reads just
/// the columns that they need, at the start of equal stretches of its files. So a sorted or clustered
/// table shows all its heavy keys.
pub(crate) struct KeySampler {
    /// Gives the keys, and then whether the row passes the filters.
    scan: Plan,
    table_rows: Option<usize>,
    /// `None` to read all.
    stretches: Option<usize>,
    partitions: usize,
}

/// What a sample shows.
pub(crate) struct Sampled {
    pub profile: KeyProfile,
    /// The rows that pass the filters, if that can be told.
    #[cfg_attr(not(feature = "distributed"), expect(dead_code, reason = "only a coordinator asks"))]
    pub rows: Option<usize>,
    /// Whether it is fine enough to balance by. A stretch starts at a row group, and there may be few.
    pub is_fine: bool,
}

impl KeySampler {
    /// For a shuffle into `partitions`. `None` unless the input can be run again with the same rows.
    pub fn of(input: &Plan, keys: Vec<PhysicalExprRef>, partitions: usize) -> Result<Option<Self>> {
        let Some((leaf, exprs)) = on_the_table(input, keys, Vec::new())? else { return Ok(None) };
        let table_rows = table_rows(&leaf);
        let projection = ProjectionExec::try_new(
            exprs.into_iter().zip(0..).map(|(expr, at)| (expr, format!("key{at}"))),
            reset_plan_states(leaf)?,
        )?;
        let scan =
            projection.input().try_swapping_with_projection(&projection)?.unwrap_or(Arc::new(projection));
        let files = scan
            .downcast_ref::<DataSourceExec>()
            .and_then(|scan| scan.data_source().downcast_ref::<FileScanConfig>());
        let Some(files) = files else {
            return Ok(Some(Self { scan, table_rows, stretches: None, partitions }));
        };
        let sizes =
            || files.file_groups.iter().flat_map(|group| group.iter()).map(|file| file.effective_size());
        // A pipe has no size, and can be read only once.
        if sizes().any(|size| size == 0) {
            return Ok(None);
        }
        if table_rows.map_or(sizes().sum::<u64>() <= WHOLE_BYTES, |rows| rows <= WHOLE_ROWS) {
            return Ok(Some(Self { scan, table_rows, stretches: None, partitions }));
        }
        // A key that fills an eighth of a partition then fills a stretch.
        let stretches = partitions.saturating_mul(8).clamp(16, 512);
        let cutter =
            FileGroupPartitioner::new().with_target_partitions(stretches).with_repartition_file_min_size(0);
        let can_cut =
            files.file_source().supports_repartitioning() && !files.file_compression_type.is_compressed();
        let groups = can_cut.then(|| cutter.repartition_file_groups(&files.file_groups)).flatten();
        let files = FileScanConfigBuilder::from(files.clone())
            .with_file_groups(groups.unwrap_or(files.file_groups.clone()))
            .with_output_ordering(Vec::new())
            .with_output_partitioning(None)
            .with_batch_size(Some(STRETCH_ROWS));
        let scan = DataSourceExec::from_data_source(files.build());
        Ok(Some(Self { scan, table_rows, stretches: Some(stretches), partitions }))
    }

    pub fn reads_all(&self) -> bool {
        self.stretches.is_none()
    }

    /// `None` if reading fails: a key or a filter may fail on a row that would never have reached it, and
    /// any other error is for the query itself to raise.
    pub async fn sample(&self, context: &TaskContext) -> Option<Sampled> {
        let (context, sketch) = (with_own_partitions(context), Arc::new(Mutex::new(KeySketch::default())));
        let batches = if self.reads_all() { usize::MAX } else { 1 };
        let read = |partition: usize| {
            let (scan, context, sketch) = (Arc::clone(&self.scan), Arc::clone(&context), Arc::clone(&sketch));
            let read = async move {
                let rows = scan.execute(partition, context)?.take(batches);
                rows.try_fold(0, async |read, batch| add(&sketch, &batch).map(|()| read + batch.num_rows()))
                    .await
            };
            joined(SpawnedTask::spawn(read)).map(Result::flatten)
        };
        let reads = stream::iter(0..self.scan.output_partitioning().partition_count()).map(read);
        let reads: Vec<usize> =
            reads.buffer_unordered(context.session_config().target_partitions()).try_collect().await.ok()?;
        let profile = sketch.lock().profile().ok()?;
        if self.reads_all() {
            return Some(Sampled { rows: Some(profile.rows()), profile, is_fine: true });
        }
        let reached = reads.iter().filter(|rows| **rows > 0).count();
        let scale = self.table_rows.map(|rows| rows as f64 / reads.iter().sum::<usize>().max(1) as f64);
        let rows = scale.map(|scale| ((profile.rows() + 1) as f64 * scale) as usize).filter(|_| reached >= 8);
        let is_fine = rows.is_some()
            && reached >= (2 * self.partitions).min(256)
            && profile.rows() >= reached * STRETCH_ROWS / 8;
        Some(Sampled { profile: profile.scaled_by(scale.unwrap_or(1.0).max(1.0)), rows, is_fine })
    }
}

fn add(sketch: &Mutex<KeySketch>, batch: &RecordBatch) -> Result<()> {
    let width = batch.num_columns() - 1;
    let kept = filter_record_batch(batch, as_boolean_array(batch.column(width))?)?;
    // Without keys, the verdicts stand in for one.
    sketch.lock().add(&kept.columns()[..width.max(1)], size_alone(&kept))
}

/// The table beneath `plan`, and in its terms the keys and then the conjunction of all filters.
fn on_the_table(
    plan: &Plan,
    mut keys: Vec<PhysicalExprRef>,
    mut filters: Vec<PhysicalExprRef>,
) -> Result<Option<(Plan, Vec<PhysicalExprRef>)>> {
    if plan.fetch().is_some() || has_expr(plan, |expr| !can_move(expr))? || !keys.iter().all(can_move) {
        return Ok(None);
    }
    let [input] = plan.children()[..] else {
        keys.push(conjunction(filters));
        return Ok(plan.is::<DataSourceExec>().then(|| (Arc::clone(plan), keys)));
    };
    let (projection, filter) = (plan.downcast_ref::<ProjectionExec>(), plan.downcast_ref::<FilterExec>());
    let passes =
        plan.is::<RepartitionExec>() || plan.is::<CooperativeExec>() || plan.name() == "KeyFilterExec";
    if projection.is_none() && filter.is_none() && !passes {
        return Ok(None);
    }
    let source = |index: usize| match (projection, filter.and_then(|filter| filter.projection().as_ref())) {
        (Some(projection), _) => Arc::clone(&projection.expr()[index].expr),
        (_, kept) => column(&input.schema(), kept.map_or(index, |kept| kept[index])),
    };
    for expr in keys.iter_mut().chain(&mut filters) {
        *expr = replace_columns(expr, |old| Ok(source(old.index())))?;
    }
    filters.splice(..0, filter.map(|filter| Arc::clone(filter.predicate())));
    on_the_table(input, keys, filters)
}
