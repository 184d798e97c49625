//! How much of the memory pool a join takes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use datafusion::physical_plan::metrics::Gauge;
use parking_lot::Mutex;

/// One operator's reservation. It is registered as unspillable, because a fair pool would give a
/// table that serves every partition the share of one; instead the join holds itself back.
struct Account {
    pool: Arc<dyn MemoryPool>,
    reservation: MemoryReservation,
    can_spill: bool,
    peak: Gauge,
}

/// An equal share of an [`Account`], for one director.
pub(crate) struct Budget {
    account: Arc<Account>,
    shares: usize,
    held: AtomicUsize,
    /// The part of that which the pool didn't grant. Forcing it on the pool would put the pool over
    /// its limit, and then even requests for no memory at all fail.
    unreserved: Mutex<usize>,
}

impl Budget {
    /// All that a join of this name may take from the context's pool.
    pub fn open(name: &str, context: &TaskContext, peak: Gauge) -> Arc<Self> {
        let pool = Arc::clone(context.memory_pool());
        let reservation = MemoryConsumer::new(name).register(&pool);
        let can_spill = context.runtime_env().disk_manager.tmp_files_enabled();
        Self::new(Arc::new(Account { pool, reservation, can_spill, peak }), 1)
    }

    /// One of so many equal shares of the same account.
    pub fn share(&self, shares: usize) -> Arc<Self> {
        Self::new(Arc::clone(&self.account), shares)
    }

    fn new(account: Arc<Account>, shares: usize) -> Arc<Self> {
        Arc::new(Self { account, shares, held: AtomicUsize::new(0), unreserved: Mutex::new(0) })
    }

    pub fn can_spill(&self) -> bool {
        self.account.can_spill
    }

    pub fn pool_limit(&self) -> Option<usize> {
        match self.account.pool.memory_limit() {
            MemoryLimit::Finite(limit) => Some(limit),
            _ => None,
        }
    }

    /// The most that this budget should hold now. A join that can spill takes three fifths of what
    /// others have left, and leaves a fifth of the pool to operators that can't.
    pub fn ceiling(&self) -> usize {
        let Some(limit) = self.pool_limit() else { return usize::MAX };
        if !self.can_spill() {
            return limit;
        }
        let others = self.account.pool.reserved().saturating_sub(self.account.reservation.size());
        let polite = (limit.saturating_sub(others) / 5 * 3).min((limit / 5 * 4).saturating_sub(others));
        polite.max(limit / 32) / self.shares
    }

    /// What the join works with even if the pool is full, rather than fail.
    fn floor(&self) -> usize {
        self.pool_limit().filter(|_| self.can_spill()).map_or(0, |limit| limit / 64 / self.shares)
    }

    /// What a table may take beyond its estimate, to be faster.
    pub fn spare(&self) -> usize {
        self.pool_limit().map_or(usize::MAX, |_| self.ceiling() / 32)
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        Lease { budget: Arc::clone(self), bytes: 0 }
    }
}

/// Bytes reserved for one purpose, until dropped.
pub(crate) struct Lease {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Lease {
    /// Reserves more, if that stays under the ceiling and the pool grants it.
    #[must_use]
    pub fn try_grow(&mut self, more: usize) -> bool {
        let (budget, account) = (&self.budget, &self.budget.account);
        let total = budget.held.load(Relaxed).saturating_add(more);
        if total > budget.ceiling() {
            return false;
        }
        if account.reservation.try_grow(more).is_err() {
            if total > budget.floor() {
                return false;
            }
            *budget.unreserved.lock() += more;
        }
        self.add(more);
        true
    }

    /// Sets the lease to memory that is in use already, whatever the pool says.
    pub fn settle(&mut self, bytes: usize) {
        match bytes.checked_sub(self.bytes) {
            Some(more) => {
                if self.budget.account.reservation.try_grow(more).is_err() {
                    *self.budget.unreserved.lock() += more;
                }
                self.add(more);
            }
            None => {
                let mut unreserved = self.budget.unreserved.lock();
                let forgiven = (self.bytes - bytes).min(*unreserved);
                *unreserved -= forgiven;
                self.budget.account.reservation.shrink(self.bytes - bytes - forgiven);
                self.budget.held.fetch_sub(self.bytes - bytes, Relaxed);
                self.bytes = bytes;
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes over what `other` holds.
    pub fn absorb(&mut self, mut other: Lease) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    fn add(&mut self, more: usize) {
        self.bytes += more;
        self.budget.held.fetch_add(more, Relaxed);
        self.budget.account.peak.set_max(self.budget.account.reservation.size());
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.settle(0);
        }
    }
}
