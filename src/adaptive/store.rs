//! Batches kept for later, in memory or on disk.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::utils::memory::{RecordBatchMemoryCounter, get_record_batch_memory_size};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SpillFile;
use datafusion::physical_plan::SpillManager;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::memory::{Budget, Lease};
use crate::kernel::{own_strings, take_rows};
use crate::size::Size;

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Appends a batch or, given `None`, finishes the file. DataFusion's own writer type is private.
type Writer = Box<dyn FnMut(Option<&RecordBatch>) -> Result<Option<Arc<dyn SpillFile>>> + Send>;

/// Holds batches in memory until told to spill, and on disk from then on.
pub(super) struct Store {
    spills: SpillManager,
    size: Size,
    /// Each with the bytes reserved for it.
    resident: Vec<(RecordBatch, usize)>,
    lease: Lease,
    /// `None` once the batches have proved to keep much more alive than they use.
    shared_buffers: Option<RecordBatchMemoryCounter>,
    limited: bool,
    writer: Option<Writer>,
}

impl Store {
    pub fn new(spills: SpillManager, budget: &Arc<Budget>) -> Self {
        Self {
            spills,
            size: Size::default(),
            resident: Vec::new(),
            lease: budget.lease(),
            shared_buffers: Some(RecordBatchMemoryCounter::new()),
            limited: budget.pool_limit().is_some(),
            writer: None,
        }
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn is_spilled(&self) -> bool {
        self.writer.is_some()
    }

    pub fn resident(&self) -> impl Iterator<Item = &RecordBatch> {
        self.resident.iter().map(|(batch, _)| batch)
    }

    /// Keeps the batch. Returns false if no memory was granted for it: the caller must then spill
    /// something, or stop pushing.
    pub fn push(&mut self, mut batch: RecordBatch) -> Result<bool> {
        if batch.num_rows() == 0 {
            return Ok(true);
        }
        self.size += Size::of(&batch);
        if let Some(write) = &mut self.writer {
            return write(Some(&batch)).map(|_| true);
        }
        let shared =
            self.shared_buffers.as_mut().map(|counter| (counter.count_batch(&batch), counter.memory_usage()));
        let bytes = match shared {
            Some((bytes, total)) if !self.limited || total / 2 <= self.size.bytes => bytes,
            _ => {
                self.shared_buffers = None;
                batch = compact(&batch)?;
                get_record_batch_memory_size(&batch)
            }
        };
        let granted = self.lease.try_grow(bytes);
        self.resident.push((batch, if granted { bytes } else { 0 }));
        Ok(granted)
    }

    pub fn spill(&mut self) -> Result<()> {
        if self.is_spilled() {
            return Ok(());
        }
        let purpose = "spilling a join that exceeds datafusion.runtime.memory_limit";
        let mut file = self.spills.create_in_progress_file(purpose).map_err(name_the_disk)?;
        let write = self.writer.insert(Box::new(move |batch| {
            match batch {
                Some(batch) => file.append_batch(batch).map(|_| None),
                None => file.finish(),
            }
            .map_err(name_the_disk)
        }));
        for (batch, _) in std::mem::take(&mut self.resident) {
            write(Some(&batch))?;
        }
        self.lease.settle(0);
        Ok(())
    }

    /// The batches of a store that hasn't spilled, and the memory reserved for them.
    pub fn into_resident(self) -> (Vec<RecordBatch>, Lease) {
        debug_assert!(!self.is_spilled());
        (self.resident.into_iter().map(|(batch, _)| batch).collect(), self.lease)
    }

    pub fn into_spilled(mut self) -> Result<Spilled> {
        if !self.resident.is_empty() {
            self.spill()?;
        }
        let file = self.writer.map(|mut write| write(None)).transpose()?.flatten();
        Ok(Spilled { spills: self.spills, file, size: self.size })
    }

    /// Replays the batches on `count` streams, giving memory back as they go.
    pub fn into_streams(mut self, count: usize) -> Result<Vec<Batches>> {
        let mut shares: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
        // Each stream starts with the batches that were read last, which may still be in cache.
        for (i, (batch, bytes)) in std::mem::take(&mut self.resident).into_iter().rev().enumerate() {
            shares[i % count].push((batch, self.lease.split(bytes)));
        }
        let replay =
            |share: Vec<(RecordBatch, Lease)>| stream::iter(share).map(|(batch, _)| Ok(batch)).boxed();
        let mut streams: Vec<Batches> = shares.into_iter().map(replay).collect();
        if self.is_spilled() {
            streams[0] = self.into_spilled()?.read();
        }
        Ok(streams)
    }
}

/// Batches on disk, to be read any number of times. The file goes with its last reader.
#[derive(Clone)]
pub(super) struct Spilled {
    spills: SpillManager,
    file: Option<Arc<dyn SpillFile>>,
    pub size: Size,
}

impl Spilled {
    pub fn read(&self) -> Batches {
        let spills = self.spills.clone();
        stream::iter(self.file.clone())
            .map(move |file| spills.read_spill_as_stream(file, None))
            .try_flatten()
            .boxed()
    }
}

fn name_the_disk(error: DataFusionError) -> DataFusionError {
    match error {
        DataFusionError::ResourcesExhausted(_) => error,
        _ => DataFusionError::ResourcesExhausted(format!(
            "a join could not spill to datafusion.runtime.temp_directory: {}",
            error.strip_backtrace()
        )),
    }
}

/// A copy that shares no buffers with the rows around it.
fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let all: Vec<u32> = (0..batch.num_rows() as u32).collect();
    let columns = take_rows(batch, &all)?.columns().iter().map(own_strings).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)
}
