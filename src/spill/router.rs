//! Sorting the rows of one side into buckets by key, for a join that exceeds memory.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat_batches;
use datafusion::common::Result;
use parking_lot::Mutex;

use super::measure::size_alone;
use super::store::Store;
use crate::kernel::{JoinSpec, positions, take_rows};
use crate::side::Side;
use crate::size::Size;

/// Keys hash to this many slots, and each slot belongs to a bucket.
const SLOTS: usize = 1 << 16;

/// At most so many slots are hot, so that few other keys ride along.
const HOT_SLOTS: usize = 256;

/// The bucket of the slots that most probe rows fall in. It is the last to leave memory.
const HOT: u8 = 0;

/// Which bucket each key belongs to. Both sides use the same.
pub(crate) struct Routes {
    spec: Arc<JoinSpec>,
    seed: u64,
    buckets: Box<[u8; SLOTS]>,
    count: usize,
}

impl Routes {
    /// `fan_out` buckets, of at most 255, and one more for the keys that are frequent in `sample`.
    pub fn new(
        spec: Arc<JoinSpec>,
        seed: u64,
        fan_out: usize,
        (side, sample): (Side, &[RecordBatch]),
    ) -> Result<Self> {
        let mut counts = vec![0usize; SLOTS];
        let mut rows = 0;
        for batch in sample {
            let keys = spec.keys.encode(side, batch)?;
            for (row, hash) in keys.hashes(seed).into_iter().enumerate() {
                counts[slot(hash)] += usize::from(keys.valid().is_none_or(|valid| valid.is_valid(row)));
            }
            rows += batch.num_rows();
        }
        let mut hot: Vec<usize> = (0..SLOTS).filter(|slot| counts[*slot] >= 4 + rows * 8 / SLOTS).collect();
        hot.sort_by_key(|slot| std::cmp::Reverse(counts[*slot]));
        let mut buckets = Box::new([HOT; SLOTS]);
        buckets.iter_mut().zip((1..=fan_out as u8).cycle()).for_each(|(place, bucket)| *place = bucket);
        hot.iter().take(HOT_SLOTS).for_each(|slot| buckets[*slot] = HOT);
        Ok(Self { spec, seed, buckets, count: fan_out + 1 })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The bucket of each row, where `null(row)` is that of a key that can't match.
    fn of(&self, side: Side, batch: &RecordBatch, null: impl Fn(usize) -> u8) -> Result<Vec<u8>> {
        let keys = self.spec.keys.encode(side, batch)?;
        let mut buckets: Vec<u8> =
            keys.hashes(self.seed).into_iter().map(|hash| self.buckets[slot(hash)]).collect();
        if let Some(valid) = keys.valid() {
            (!valid.inner()).set_indices().for_each(|row| buckets[row] = null(row));
        }
        Ok(buckets)
    }
}

fn slot(hash: u64) -> usize {
    (hash >> 48) as usize
}

/// Rows waiting to be written, so that each bucket gets them in batches of a useful size.
#[derive(Default)]
struct Staged {
    batches: Vec<RecordBatch>,
    buckets: Vec<u8>,
    bytes: usize,
}

/// The buckets of one side. Any thread can add rows, and none keeps any to itself.
pub(crate) struct Router {
    routes: Arc<Routes>,
    side: Side,
    stores: Vec<Store>,
    /// For the probe side: the buckets whose build rows are in memory. The last is for NULL keys.
    resident: [bool; 256],
    staged: Mutex<Staged>,
    stage_bytes: usize,
}

impl Router {
    pub fn new(routes: Arc<Routes>, side: Side, stores: Vec<Store>, stage_bytes: usize) -> Self {
        let resident =
            std::array::from_fn(|bucket| stores.get(bucket).is_none_or(|store| !store.is_spilled()));
        Self { routes, side, stores, resident, staged: Mutex::default(), stage_bytes }
    }

    /// Adds build rows, and spills buckets until building those that remain takes at most `room`.
    pub async fn add(&self, batch: RecordBatch, room: impl Fn() -> usize) -> Result<()> {
        let spread = |row: usize| (1 + row % (self.routes.count - 1)) as u8;
        let buckets = self.routes.of(self.side, &batch, spread)?;
        if self.stage(batch, buckets)? {
            self.shed(room()).await?;
        }
        Ok(())
    }

    /// Returns the probe rows whose build rows are in memory, and sends the others to disk.
    pub fn keep_resident(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let buckets = self.routes.of(self.side, &batch, |_| u8::MAX)?;
        let resident = BooleanBuffer::collect_bool(buckets.len(), |row| self.resident[buckets[row] as usize]);
        let sent = positions(&!&resident);
        if sent.is_empty() {
            return Ok(batch);
        }
        let kept = take_rows(&batch, &positions(&resident))?;
        match kept.num_rows() {
            0 => self.stage(batch, buckets)?,
            _ => self
                .stage(take_rows(&batch, &sent)?, sent.iter().map(|row| buckets[*row as usize]).collect())?,
        };
        Ok(kept)
    }

    /// Returns whether that led to a write.
    fn stage(&self, batch: RecordBatch, buckets: Vec<u8>) -> Result<bool> {
        let bytes = size_alone(&batch).bytes + buckets.len();
        let mut staged = self.staged.lock();
        staged.batches.push(batch);
        staged.buckets.extend(buckets);
        staged.bytes += bytes;
        if staged.bytes < self.stage_bytes {
            return Ok(false);
        }
        let full = std::mem::take(&mut *staged);
        drop(staged);
        self.write(full).map(|()| true)
    }

    fn write(&self, staged: Staged) -> Result<()> {
        let Some(first) = staged.batches.first() else { return Ok(()) };
        let batch = concat_batches(&first.schema(), &staged.batches)?;
        drop(staged.batches);
        let expected = staged.buckets.len() / (self.stores.len() - 1) * 9 / 8;
        let mut rows: Vec<Vec<u32>> = self.stores.iter().map(|_| Vec::with_capacity(expected)).collect();
        staged.buckets.iter().zip(0..).for_each(|(bucket, row)| rows[*bucket as usize].push(row));
        for (store, rows) in self.stores.iter().zip(rows).filter(|(_, rows)| !rows.is_empty()) {
            if !store.push(take_rows(&batch, &rows)?)? {
                store.evict();
            }
        }
        Ok(())
    }

    /// Writes what is staged.
    pub fn flush(&self) -> Result<()> {
        let staged = std::mem::take(&mut *self.staged.lock());
        self.write(staged)
    }

    /// The size of the buckets that are in memory.
    pub fn resident_size(&self) -> Size {
        let stores = self.stores.iter().filter(|store| !store.is_spilled());
        stores.fold(Size::default(), |total, store| total + store.size())
    }

    /// Spills buckets until building the rest takes at most `room`. The hot one goes last, unless
    /// it is too large on its own.
    pub async fn shed(&self, room: usize) -> Result<()> {
        let hot = &self.stores[HOT as usize];
        if hot.size().build_peak() > room {
            hot.evict();
        }
        let victims = self.stores.iter().rev().filter(|victim| victim.size().rows > 0);
        victims.take_while(|_| self.resident_size().build_peak() > room).for_each(Store::evict);
        for store in &self.stores {
            store.write_evicted().await?;
        }
        Ok(())
    }

    pub fn into_stores(self: Arc<Self>) -> Vec<Store> {
        let router = Arc::into_inner(self).expect("a round's work is dropped before the round ends");
        router.stores
    }
}
