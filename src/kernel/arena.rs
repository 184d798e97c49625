//! One large allocation that several tasks fill at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A vector under construction. Its [`Region`]s are filled independently, then it is frozen.
pub(super) struct Arena<T>(Arc<Storage<T>>);

struct Storage<T> {
    /// Has length zero until frozen.
    owner: Vec<T>,
    base: *mut T,
    len: usize,
    initialized: AtomicUsize,
}

// SAFETY: `base` is only written through regions, which don't overlap and are uniquely owned.
unsafe impl<T: Send> Send for Storage<T> {}
// SAFETY: as above; a shared `Storage` gives no access to the elements.
unsafe impl<T: Send> Sync for Storage<T> {}

/// Exclusive access to consecutive elements of an [`Arena`].
pub(super) struct Region<T> {
    storage: Arc<Storage<T>>,
    start: usize,
    len: usize,
    written: bool,
}

impl<T: Copy> Arena<T> {
    /// Allocates one region of each given length, back to back.
    pub fn with_regions(lens: impl IntoIterator<Item = usize>) -> (Self, Vec<Region<T>>) {
        let lens: Vec<usize> = lens.into_iter().collect();
        let len = lens.iter().sum();
        let mut owner = Vec::<T>::with_capacity(len);
        let base = owner.as_mut_ptr();
        advise_huge_pages(base.cast(), len * size_of::<T>());
        let storage = Arc::new(Storage { owner, base, len, initialized: AtomicUsize::new(0) });
        let mut end = 0;
        let regions = lens.into_iter().map(|len| {
            end += len;
            Region { storage: Arc::clone(&storage), start: end - len, len, written: false }
        });
        let regions = regions.collect();
        (Self(storage), regions)
    }

    /// Every region must have been filled and dropped.
    pub fn freeze(self) -> Vec<T> {
        let mut storage = Arc::into_inner(self.0).expect("a region outlived its task");
        assert_eq!(*storage.initialized.get_mut(), storage.len, "a region was left unfilled");
        // SAFETY: the regions tile `0..len`, and they report having written all of it.
        unsafe { storage.owner.set_len(storage.len) };
        storage.owner
    }
}

impl<T: Copy> Region<T> {
    /// Sets the whole region to `values` and lends it out.
    pub fn copy_from(&mut self, values: &[T]) -> &mut [T] {
        assert_eq!(values.len(), self.len);
        self.written = true;
        // SAFETY: the region is in bounds and exclusive, and is initialised before it is lent.
        unsafe {
            let first = self.storage.base.add(self.start);
            first.copy_from_nonoverlapping(values.as_ptr(), self.len);
            std::slice::from_raw_parts_mut(first, self.len)
        }
    }

    /// Sets the whole region to `value` and lends it out.
    pub fn fill(&mut self, value: T) -> &mut [T] {
        self.written = true;
        // SAFETY: the region is in bounds and exclusive, and is initialised before it is lent.
        unsafe {
            let first = self.storage.base.add(self.start);
            (0..self.len).for_each(|i| first.add(i).write(value));
            std::slice::from_raw_parts_mut(first, self.len)
        }
    }
}

impl<T> Drop for Region<T> {
    fn drop(&mut self) {
        if self.written {
            self.storage.initialized.fetch_add(self.len, Ordering::Relaxed);
        }
    }
}

/// Random access to a large table is bound by TLB misses unless it sits on huge pages.
#[cfg(target_os = "linux")]
fn advise_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skip = start.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: the range lies within our allocation, and the advice leaves its contents alone.
        unsafe { libc::madvise(start.add(skip).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages(_start: *mut u8, _bytes: usize) {}
