//! The memory of a sort that runs within a join.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::RecordBatch;
use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{MemoryPool, MemoryReservation};
use parking_lot::Mutex;

use super::budget::{Budget, Lease};

/// DataFusion's sort spills when it is refused memory for more rows, and fails when it is refused
/// anything else. So this pool refuses just that, from a third of the join's budget: the sort of the
/// other side, and the merge, need as much.
pub(super) struct SortPool {
    budget: Arc<Budget>,
    lease: Mutex<Lease>,
    /// Whether the next request is for a batch of the input.
    expects_rows: AtomicBool,
}

impl SortPool {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: Arc::clone(budget), lease: Mutex::new(budget.lease()), expects_rows: false.into() }
    }

    /// Tells the pool that the sort is being handed this batch.
    pub fn expect(&self, batch: &RecordBatch) {
        self.expects_rows.store(batch.num_rows() > 0, Relaxed);
    }

    fn resize(&self, change: impl FnOnce(usize) -> usize) {
        let mut lease = self.lease.lock();
        let bytes = change(lease.bytes());
        lease.settle(bytes);
    }
}

impl fmt::Debug for SortPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for SortPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for SortPool {
    fn name(&self) -> &str {
        "a join's share of the memory pool"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.resize(|held| held + bytes);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.resize(|held| held - bytes);
    }

    fn try_grow(&self, _: &MemoryReservation, bytes: usize) -> Result<()> {
        let mut lease = self.lease.lock();
        let total = lease.bytes() + bytes;
        // A sort that holds nothing has nothing to spill.
        if !self.expects_rows.swap(false, Relaxed) || lease.bytes() == 0 {
            lease.settle(total);
        } else if total > self.budget.ceiling() / 3 || !lease.try_grow(bytes) {
            return resources_err!("a sort has used up {self}");
        }
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.lease.lock().bytes()
    }
}
