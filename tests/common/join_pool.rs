//! A memory pool that forces joins to spill, and leaves other operators alone.

use std::fmt;

use datafusion::common::Result;
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryLimit, MemoryPool, MemoryReservation};

#[derive(Debug)]
pub struct JoinPool {
    joins: GreedyMemoryPool,
    tells_limit: bool,
}

impl JoinPool {
    pub fn new(limit: usize, tells_limit: bool) -> Self {
        Self { joins: GreedyMemoryPool::new(limit), tells_limit }
    }

    fn pool(&self, reservation: &MemoryReservation) -> Option<&GreedyMemoryPool> {
        // DataFusion's cross join, which gives some expected rows, can't spill.
        let name = reservation.consumer().name();
        (name.ends_with("JoinExec") && name != "CrossJoinExec").then_some(&self.joins)
    }
}

impl fmt::Display for JoinPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.joins.fmt(f)
    }
}

impl MemoryPool for JoinPool {
    fn name(&self) -> &str {
        "joins"
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.pool(reservation).inspect(|pool| pool.grow(reservation, bytes));
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.pool(reservation).inspect(|pool| pool.shrink(reservation, bytes));
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        self.pool(reservation).map_or(Ok(()), |pool| pool.try_grow(reservation, bytes))
    }

    fn reserved(&self) -> usize {
        self.joins.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        if self.tells_limit { self.joins.memory_limit() } else { MemoryLimit::Unknown }
    }
}
