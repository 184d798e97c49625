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

/// How much waits on its way to the buckets, so that each gets batches of a useful size.
///
/// Rows are first gathered into a lot, which one worker sorts by bucket. With many workers a lot must be
/// small, so each bucket then gathers its pieces once more.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Staging {
    lot_bytes: usize,
    piece_bytes: usize,
    /// All that may be waiting at once.
    pub bytes: usize,
}

impl Staging {
    /// Within about `bytes`.
    pub fn within(bytes: usize, buckets: usize, workers: usize) -> Self {
        /// The bytes to write to a bucket at a time, memory permitting.
        const WRITE_BYTES: usize = 96 << 10;
        // One lot is being gathered while each worker holds another, and a copy of it.
        let lots = 1 + 2 * workers;
        let piece_bytes = (WRITE_BYTES / 2).min(bytes / 11 / buckets);
        let lot_bytes = (buckets * WRITE_BYTES).min((bytes - buckets * piece_bytes) / lots);
        Self { lot_bytes, piece_bytes, bytes: lots * lot_bytes + buckets * piece_bytes }
    }
}

/// Rows that wait, with their buckets unless all have the same.
#[derive(Default)]
struct Staged {
    batches: Vec<RecordBatch>,
    buckets: Vec<u8>,
    bytes: usize,
}

impl Staged {
    /// Adds rows, and takes all out once they have `enough` bytes.
    fn add(staged: &Mutex<Self>, batch: RecordBatch, buckets: &[u8], enough: usize) -> Option<Self> {
        let bytes = size_alone(&batch).bytes + buckets.len();
        let mut staged = staged.lock();
        staged.batches.push(batch);
        staged.buckets.extend(buckets);
        staged.bytes += bytes;
        (staged.bytes >= enough).then(|| std::mem::take(&mut *staged))
    }

    fn into_batch(self) -> Result<Option<(RecordBatch, Vec<u8>)>> {
        let Some(first) = self.batches.first() else { return Ok(None) };
        Ok(Some((concat_batches(first.schema_ref(), &self.batches)?, self.buckets)))
    }
}

/// The buckets of one side. Any thread can add rows, and none keeps any to itself.
pub(crate) struct Router {
    routes: Arc<Routes>,
    side: Side,
    stores: Vec<Store>,
    /// For the probe side: the buckets whose build rows are in memory. The last is for NULL keys.
    resident: [bool; 256],
    lot: Mutex<Staged>,
    /// For each bucket.
    pieces: Vec<Mutex<Staged>>,
    staging: Staging,
}

impl Router {
    pub fn new(routes: Arc<Routes>, side: Side, stores: Vec<Store>, staging: Staging) -> Self {
        let resident =
            std::array::from_fn(|bucket| stores.get(bucket).is_none_or(|store| !store.is_spilled()));
        let pieces = stores.iter().map(|_| Mutex::default()).collect();
        Self { routes, side, stores, resident, lot: Mutex::default(), pieces, staging }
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

    /// Returns whether that completed a lot.
    fn stage(&self, batch: RecordBatch, buckets: Vec<u8>) -> Result<bool> {
        let lot = Staged::add(&self.lot, batch, &buckets, self.staging.lot_bytes);
        lot.map_or(Ok(false), |lot| self.sort(lot).map(|()| true))
    }

    fn sort(&self, lot: Staged) -> Result<()> {
        let Some((batch, buckets)) = lot.into_batch()? else { return Ok(()) };
        let expected = buckets.len() / (self.stores.len() - 1) * 9 / 8;
        let mut rows: Vec<Vec<u32>> = self.stores.iter().map(|_| Vec::with_capacity(expected)).collect();
        buckets.iter().zip(0..).for_each(|(bucket, row)| rows[*bucket as usize].push(row));
        for (bucket, rows) in rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let piece = take_rows(&batch, &rows)?;
            Staged::add(&self.pieces[bucket], piece, &[], self.staging.piece_bytes)
                .map_or(Ok(()), |pieces| self.store(bucket, pieces))?;
        }
        Ok(())
    }

    fn store(&self, bucket: usize, pieces: Staged) -> Result<()> {
        if let Some((batch, _)) = pieces.into_batch()?
            && !self.stores[bucket].push(batch)?
        {
            self.stores[bucket].evict();
        }
        Ok(())
    }

    /// Gives the buckets all that waits.
    pub fn flush(&self) -> Result<()> {
        let take = |staged: &Mutex<Staged>| std::mem::take(&mut *staged.lock());
        self.sort(take(&self.lot))?;
        self.pieces.iter().enumerate().try_for_each(|(bucket, pieces)| self.store(bucket, take(pieces)))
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
