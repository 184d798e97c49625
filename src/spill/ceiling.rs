//! The limit that joins keep to where the session's memory pool has none.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};

use crate::size::human_bytes;

/// What all joins of the process hold under a ceiling: sessions share the machine.
static HELD: AtomicUsize = AtomicUsize::new(0);

/// A limit in front of an unlimited pool, which still learns of every reservation.
#[derive(Debug)]
pub(super) struct CeilingPool {
    pub unlimited: Arc<dyn MemoryPool>,
    pub limit: usize,
}

impl fmt::Display for CeilingPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.name(), human_bytes(self.limit))
    }
}

impl MemoryPool for CeilingPool {
    fn name(&self) -> &str {
        "half of skewjoin.machine_memory"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.unlimited.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.unlimited.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        HELD.fetch_add(bytes, Relaxed);
        self.unlimited.grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        HELD.fetch_sub(bytes, Relaxed);
        self.unlimited.shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let grow = |held: usize| held.checked_add(bytes).filter(|total| bytes == 0 || *total <= self.limit);
        if HELD.fetch_update(Relaxed, Relaxed, grow).is_err() {
            let name = reservation.consumer().name();
            return resources_err!("{name} needs {} more than {self} has left", human_bytes(bytes));
        }
        self.unlimited.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        HELD.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}
