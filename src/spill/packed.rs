//! Any number of spill files, packed into a few real ones.
//!
//! DataFusion keeps each spill file open for as long as it exists, and every bucket of every
//! partition of every join has its own. So a query's spill files are lists of extents in shared
//! segments. Those come from the session's disk manager, whose directories and size limit apply.
//! A segment is deleted with the last file that has an extent in it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::{DiskManager, SpillFile, SpillWriter, TempFileFactory};
use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;

/// A segment is full at this size, or at an eighth of all that is on disk if that is more. So the
/// number of segments grows with just the logarithm of the bytes.
const SEGMENT_BYTES: u64 = 64 << 20;

/// The most that is written or read at a time, and so held in memory by each writer and reader.
const EXTENT_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(super) struct Packer {
    disk: Arc<DiskManager>,
    /// The segments that have room, and that nobody is writing to.
    idle: Arc<Mutex<Vec<Weak<dyn SpillFile>>>>,
}

type Extent = (Arc<dyn SpillFile>, Range<u64>);

impl Packer {
    /// A disk manager whose files are packed into those of `disk`, and whose sorts merge up to
    /// `fan_in` files at a time.
    pub fn in_front_of(disk: Arc<DiskManager>, fan_in: usize) -> Result<Arc<DiskManager>> {
        let packing =
            DiskManager::builder().with_temp_file_factory(Arc::new(Self { disk, idle: Arc::default() }));
        Ok(Arc::new(packing.with_max_spill_merge_fan_in(fan_in).build()?))
    }

    /// A segment for the caller alone.
    fn take(&self) -> Result<Arc<dyn SpillFile>> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find_map(|segment| segment.upgrade());
        idle.map_or_else(|| self.disk.create_tmp_file("spilling").map_err(name_the_disk), Ok)
    }

    fn put_back(&self, segment: &Arc<dyn SpillFile>) {
        if segment.size() < Some(SEGMENT_BYTES.max(self.disk.used_disk_space() / 8)) {
            self.idle.lock().push(Arc::downgrade(segment));
        }
    }

    fn append(&self, bytes: &[u8]) -> Result<Extent> {
        let segment = self.take()?;
        let start = segment.size().unwrap_or(0);
        segment.open_writer().and_then(|mut writer| Ok(writer.write_all(bytes)?)).map_err(name_the_disk)?;
        self.put_back(&segment);
        Ok((segment, start..start + bytes.len() as u64))
    }
}

/// Only lack of room counts as exhausted resources: a broken disk isn't mended by waiting.
fn name_the_disk(error: DataFusionError) -> DataFusionError {
    let context = "could not spill to datafusion.runtime.temp_directory";
    let text = error.strip_backtrace();
    let full = [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded];
    let is_full = match &error {
        // DataFusion's writer wraps the system's error in one of its own.
        DataFusionError::IoError(outer) => match outer.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(DataFusionError::IoError(inner)) => full.contains(&inner.kind()),
            _ => full.contains(&outer.kind()) || text.contains("max_temp_directory_size"),
        },
        _ => false,
    };
    if is_full {
        DataFusionError::ResourcesExhausted(format!("{context}: {text}"))
    } else {
        error.context(context)
    }
}

impl TempFileFactory for Packer {
    fn create_temp_file(&self, _: &str) -> Result<Arc<dyn SpillFile>> {
        let segment = self.take()?;
        // Only a local file can be read from the middle. Any other is the user's own, or packed already.
        if segment.path().is_none() {
            return Ok(segment);
        }
        self.put_back(&segment);
        Ok(Arc::new(PackedFile { packer: self.clone(), extents: Arc::default(), _first_segment: segment }))
    }
}

/// Its bytes can be read once its writer has finished.
struct PackedFile {
    packer: Packer,
    extents: Arc<Mutex<Vec<Extent>>>,
    _first_segment: Arc<dyn SpillFile>,
}

impl SpillFile for PackedFile {
    fn size(&self) -> Option<u64> {
        Some(self.extents.lock().iter().map(|(_, bytes)| bytes.end - bytes.start).sum())
    }

    fn read_stream(&self) -> Result<Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>> {
        Ok(stream::iter(self.extents.lock().clone()).map(read).boxed())
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        let (packer, extents) = (self.packer.clone(), Arc::clone(&self.extents));
        Ok(Box::new(PackedWriter { packer, extents, buffer: Vec::new(), outcome: Ok(()) }))
    }
}

fn read((segment, range): Extent) -> Result<Bytes> {
    let mut file =
        File::open(segment.path().ok_or_else(|| internal_datafusion_err!("a segment has no path"))?)?;
    file.seek(SeekFrom::Start(range.start))?;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact(&mut bytes)?;
    Ok(bytes.into())
}

struct PackedWriter {
    packer: Packer,
    extents: Arc<Mutex<Vec<Extent>>>,
    buffer: Vec<u8>,
    /// Reported by `finish`, since an error from `write` would lose its kind on the way up.
    outcome: Result<()>,
}

impl PackedWriter {
    fn drain(&mut self) {
        if self.outcome.is_ok() && !self.buffer.is_empty() {
            self.outcome = self.packer.append(&self.buffer).map(|extent| self.extents.lock().push(extent));
        }
        self.buffer.clear();
    }
}

impl Write for PackedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == EXTENT_BYTES {
            self.drain();
        }
        let taken = bytes.len().min(EXTENT_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for PackedWriter {
    fn finish(&mut self) -> Result<()> {
        self.drain();
        std::mem::replace(&mut self.outcome, Ok(()))
    }
}
