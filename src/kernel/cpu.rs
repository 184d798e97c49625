//! Prefetching, and choosing vector instructions at run time.

/// How many rows ahead a loop asks for memory. Skewed probes miss the cache on few rows, so the
/// distance must cover a memory access even when most rows cost next to nothing.
pub(super) const PREFETCH_ROWS: usize = 192;

/// Data below this size stays in cache, where prefetching only costs.
pub(super) const CACHED_BYTES: usize = 256 << 10;

/// Starts loading `values[index]`. An index out of bounds is harmless.
#[inline(always)]
pub(super) fn prefetch<T>(values: &[T], index: usize) {
    let address = values.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly));
    }
    let _ = address;
}

/// An instruction set that this processor is known to have.
#[derive(Debug, Clone, Copy)]
pub(super) struct Simd {
    avx2: bool,
}

impl Simd {
    /// Works everywhere.
    pub const PORTABLE: Simd = Simd { avx2: false };

    /// The best that this processor offers.
    pub fn detect() -> Simd {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt")
        {
            return Simd { avx2: true };
        }
        Simd::PORTABLE
    }

    /// Runs `body` compiled for this instruction set. Mark the closure `#[inline(always)]`; the
    /// `Simd` that it receives is then a constant.
    #[inline(always)]
    pub fn run<R>(self, body: impl FnOnce(Simd) -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
            fn with_avx2<R>(body: impl FnOnce(Simd) -> R) -> R {
                body(Simd { avx2: true })
            }
            // SAFETY: `avx2` is only set once `detect` has seen these features.
            return unsafe { with_avx2(body) };
        }
        body(Simd::PORTABLE)
    }

    /// Bit `i` is set if `codes[i] == code`.
    #[inline(always)]
    pub fn matches(self, codes: &[u64; 5], code: u64) -> u32 {
        let last = u32::from(codes[4] == code) << 4;
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            use std::arch::x86_64::*;
            // SAFETY: AVX2 was detected, and the load reads four of the five codes.
            return unsafe {
                let four = _mm256_loadu_si256(codes.as_ptr().cast());
                let equal = _mm256_cmpeq_epi64(four, _mm256_set1_epi64x(code as i64));
                _mm256_movemask_pd(_mm256_castsi256_pd(equal)) as u32 | last
            };
        }
        (0..4).fold(last, |mask, i| mask | u32::from(codes[i] == code) << i)
    }
}
