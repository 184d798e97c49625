//! Batches kept for later, in memory or on disk.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::utils::memory::{RecordBatchMemoryCounter, get_record_batch_memory_size};
use datafusion::execution::SpillFile;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::SpillMetrics;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::budget::{Budget, Lease};
use super::measure::{Footprint, Meter, Strings, compact};
use crate::size::Size;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Holds batches in memory until it is evicted, and on disk from then on. Any thread can push, and
/// none holds the lock while it writes.
pub(crate) struct Store {
    spills: SpillManager,
    budget: Arc<Budget>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// As the batches are held in memory.
    size: Size,
    /// As they would be read back from disk.
    size_alone: Size,
    meter: Meter,
    /// The buffers that the resident batches keep alive, until those prove wasteful.
    buffers: RecordBatchMemoryCounter,
    is_wasteful: bool,
    resident: Vec<(RecordBatch, Lease)>,
    is_evicted: bool,
    /// One for each batch. They are cheap: see [`super::packed`].
    files: Vec<Arc<dyn SpillFile>>,
}

impl Store {
    pub fn open(
        context: &TaskContext,
        metrics: SpillMetrics,
        schema: SchemaRef,
        budget: &Arc<Budget>,
    ) -> Self {
        let spills = SpillManager::new(context.runtime_env(), metrics, schema)
            .with_compression_type(context.session_config().spill_compression());
        Self { spills, budget: Arc::clone(budget), state: Mutex::default() }
    }

    pub fn size(&self) -> Size {
        let state = self.state.lock();
        if state.is_evicted { state.size_alone } else { state.size }
    }

    pub fn batches(&self) -> usize {
        let state = self.state.lock();
        state.resident.len() + state.files.len()
    }

    pub fn is_spilled(&self) -> bool {
        self.state.lock().is_evicted
    }

    /// Up to `count` of the batches that are in memory.
    pub fn peek(&self, count: usize) -> Vec<RecordBatch> {
        self.state.lock().resident.iter().take(count).map(|(batch, _)| batch.clone()).collect()
    }

    /// Keeps the batch. Returns false if no memory was granted for it: the caller must then spill
    /// something, or stop pushing.
    pub fn push(&self, mut batch: RecordBatch) -> Result<bool> {
        if batch.num_rows() == 0 {
            return Ok(true);
        }
        let footprint = Footprint::of(&batch, Strings::Exact);
        let mut state = self.state.lock();
        let (size, alone) = (state.meter.add(&footprint), footprint.alone());
        state.size += size;
        state.size_alone += alone;
        if state.is_evicted {
            drop(state);
            return self.write(&batch).map(|()| true);
        }
        let mut bytes = if state.is_wasteful { 0 } else { state.buffers.count_batch(&batch) };
        // Copying takes time, so it starts only where the waste matters.
        let tolerated = state.size.bytes.saturating_mul(2).max(self.budget.ceiling() / 16);
        state.is_wasteful |= state.buffers.memory_usage() > tolerated;
        if state.is_wasteful {
            batch = parking_lot::MutexGuard::unlocked(&mut state, || compact(&batch))?;
            bytes = get_record_batch_memory_size(&batch);
            state.size.bytes += alone.bytes - size.bytes;
        }
        let mut lease = self.budget.lease();
        let granted = lease.try_grow(bytes);
        state.resident.push((batch, lease));
        Ok(granted)
    }

    fn write(&self, batch: &RecordBatch) -> Result<()> {
        // Each file holds its own copy of a dictionary, so that is cut down to the values in use.
        let fields = batch.schema_ref().flattened_fields();
        let has_dictionary = fields.iter().any(|field| matches!(field.data_type(), DataType::Dictionary(..)));
        let batch = if has_dictionary { compact(batch)? } else { batch.clone() };
        let purpose = "spilling a join that exceeds datafusion.runtime.memory_limit";
        let file = self.spills.spill_record_batch_and_finish(&[batch], purpose)?;
        self.state.lock().files.extend(file);
        Ok(())
    }

    /// Sends later batches to disk. Those in memory stay until [`Self::write_evicted`].
    pub fn evict(&self) {
        self.state.lock().is_evicted = true;
    }

    pub async fn write_evicted(&self) -> Result<()> {
        let next = || Some(self.state.lock()).filter(|state| state.is_evicted)?.resident.pop();
        while let Some((batch, _memory)) = next() {
            self.write(&batch)?;
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    pub async fn spill(&self) -> Result<()> {
        self.evict();
        self.write_evicted().await
    }

    /// The batches of a store that hasn't spilled, and the memory reserved for them.
    pub fn into_resident(self) -> (Vec<RecordBatch>, Lease) {
        debug_assert!(!self.is_spilled());
        let (batches, leases): (Vec<_>, Vec<_>) = self.state.into_inner().resident.into_iter().unzip();
        let mut memory = self.budget.lease();
        leases.into_iter().for_each(|lease| memory.absorb(lease));
        (batches, memory)
    }

    pub async fn into_spilled(self) -> Result<Spilled> {
        self.spill().await?;
        let State { files, size_alone, .. } = self.state.into_inner();
        Ok(Spilled { spills: self.spills, files: files.into(), size: size_alone })
    }

    /// Takes the batches out, to replay them on `count` streams that give memory back as they go.
    pub fn drain(&self, count: usize) -> Vec<Batches> {
        let State { resident, files, size_alone, .. } = std::mem::take(&mut *self.state.lock());
        let mut shares: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
        // Each stream starts with the batches that were read last, which may still be in cache.
        resident.into_iter().rev().enumerate().for_each(|(i, held)| shares[i % count].push(held));
        let written =
            Spilled { spills: self.spills.clone(), files: files.into(), size: size_alone }.read(count);
        let replay =
            |(share, written)| stream::iter(share).map(|(batch, _)| Ok(batch)).chain(written).boxed();
        shares.into_iter().zip(written).map(replay).collect()
    }
}

/// Batches on disk, to be read any number of times. Each file goes with its last reader.
#[derive(Clone)]
pub(crate) struct Spilled {
    spills: SpillManager,
    files: Arc<[Arc<dyn SpillFile>]>,
    pub size: Size,
}

impl Spilled {
    /// Deals the batches out to `count` streams.
    pub fn read(&self, count: usize) -> Vec<Batches> {
        let share = |first: usize| {
            let (files, spills): (Vec<_>, _) =
                (self.files.iter().skip(first).step_by(count).cloned().collect(), self.spills.clone());
            stream::iter(files)
                .map(move |file| spills.read_spill_as_stream_unbuffered(file, None))
                .try_flatten()
                .boxed()
        };
        (0..count).map(share).collect()
    }
}
