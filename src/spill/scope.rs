//! The contexts in which a query with our joins runs, and each join's own work.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::config::ConfigNonZeroUsize;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, TryStreamExt};

use super::Batches;
use super::budget::Budget;
use super::ceiling::CeilingPool;
use super::packed::Packer;
use super::sort_pool::SortPool;
use crate::config::MachineMemory;

/// Marks a context whose spill files are packed.
struct Packed;

/// For all operators of a plan in which up to `sorts` sorts run at once.
pub(crate) fn query_context(context: &TaskContext, sorts: usize) -> Result<Arc<TaskContext>> {
    let (mut config, runtime) = packed(context.session_config(), &context.runtime_env())?;
    // Each sort sets memory aside before it reads a row, 10 MB by default. Our joins feed all
    // partitions where stock's may feed one, so together the sorts get a quarter of the limit at most.
    if let MemoryLimit::Finite(limit) = runtime.memory_pool.memory_limit() {
        let reserve = &mut config.options_mut().execution.sort_spill_reservation_bytes;
        *reserve = (limit / 4 / sorts.max(1)).min(*reserve);
    }
    Ok(Arc::new(TaskContext::new(
        context.task_id(),
        context.session_id(),
        config,
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        Arc::new(runtime),
    )))
}

/// For a join, and any shuffle that it starts.
pub(crate) fn join_context(context: &TaskContext, memory: MachineMemory) -> Result<Arc<TaskContext>> {
    let (config, mut runtime) = packed(context.session_config(), &context.runtime_env())?;
    // Without a disk a ceiling could only fail a query that might have fitted.
    if matches!(runtime.memory_pool.memory_limit(), MemoryLimit::Infinite)
        && runtime.disk_manager.tmp_files_enabled()
        && let Some(bytes) = memory.bytes()
    {
        runtime.memory_pool = Arc::new(CeilingPool { unlimited: runtime.memory_pool, limit: bytes / 2 });
    }
    Ok(without_functions(context, config, runtime))
}

/// For a sort of `rows` within a join, which lives on the join's budget. The sort must read the rows that
/// come back with the context.
pub(crate) fn sort_context(
    context: &TaskContext,
    budget: &Arc<Budget>,
    schema: &Schema,
    mut rows: Batches,
) -> Result<(Arc<TaskContext>, Batches)> {
    /// The sorted runs to merge at a time, each of which has a batch or two in memory.
    const FAN_IN: usize = 8;
    /// The most that is sorted in one step, between which a query can be stopped.
    const RUN_BYTES: usize = 32 << 20;
    let (mut config, mut runtime) =
        (context.session_config().clone(), RuntimeEnv::clone(&context.runtime_env()));
    let options = &mut config.options_mut().execution;
    // A few long runs merge faster than thousands of short ones. But a sorted run is cut into batches, and
    // buffers that these share, as string views do, would be counted once for each.
    let shares_buffers = schema.fields().iter().any(|field| !field.data_type().is_primitive());
    let run_bytes = if shares_buffers { options.sort_in_place_threshold_bytes } else { RUN_BYTES };
    options.sort_in_place_threshold_bytes = run_bytes.min(budget.ceiling() / 16);
    if budget.can_spill() {
        // The pool grants what merging needs.
        options.sort_spill_reservation_bytes = 0;
        let pool = Arc::new(SortPool::new(budget));
        runtime.memory_pool = Arc::clone(&pool) as _;
        runtime.disk_manager = Packer::in_front_of(runtime.disk_manager, FAN_IN)?;
        rows = rows.inspect_ok(move |batch| pool.expect(batch)).boxed();
    }
    Ok((without_functions(context, config, runtime), rows))
}

/// For a scan each of whose partitions must read its own files, and not the next of a shared queue.
pub(crate) fn with_own_partitions(context: &TaskContext) -> Arc<TaskContext> {
    let mut config = context.session_config().clone();
    config.options_mut().execution.enable_file_stream_work_stealing = false;
    without_functions(context, config, RuntimeEnv::clone(&context.runtime_env()))
}

/// Functions are looked up only while planning, and copying their lists takes time.
fn without_functions(context: &TaskContext, config: SessionConfig, runtime: RuntimeEnv) -> Arc<TaskContext> {
    let (scalar, higher_order, aggregate, window) = Default::default();
    let (task, session) = (context.task_id(), context.session_id());
    Arc::new(TaskContext::new(
        task,
        session,
        config,
        scalar,
        higher_order,
        aggregate,
        window,
        Arc::new(runtime),
    ))
}

/// The same, with spill files that are packed, and that a `RepartitionExec` can't deadlock on.
pub(crate) fn packed(config: &SessionConfig, runtime: &RuntimeEnv) -> Result<(SessionConfig, RuntimeEnv)> {
    let (mut config, mut runtime) = (config.clone(), runtime.clone());
    if config.get_extension::<Packed>().is_none() && runtime.disk_manager.tmp_files_enabled() {
        let fan_in = runtime.disk_manager.max_spill_merge_fan_in();
        runtime.disk_manager = Packer::in_front_of(runtime.disk_manager, fan_in)?;
        // When two inputs of a `RepartitionExec` spill at once, each opens a file. The reader then
        // waits for more in the first file while its batch is in the second, and the writers wait
        // for the reader. It can't wait in a file that is closed after one batch.
        config.options_mut().execution.max_spill_file_size_bytes = ConfigNonZeroUsize::try_new(1)?;
        config.set_extension(Arc::new(Packed));
    }
    Ok((config, runtime))
}
