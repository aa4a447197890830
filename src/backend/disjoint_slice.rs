//! Lets the threads of a pool write separate parts of one slice.

use std::marker::PhantomData;
use std::ops::Range;

/// A mutable slice that several threads share. Each must keep to its own ranges.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: callers never write a range that another thread uses, which is like sending each thread its own `&mut [T]`.
// Reading one range from several threads needs `shared`, which requires `T: Sync`.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub fn address(&self, at: usize) -> *const u8 {
        self.start.wrapping_add(at).cast()
    }

    /// Returns a range for reading.
    ///
    /// # Safety
    ///
    /// No overlapping result of [`Disjoint::slice`] may be in use at the same time.
    #[inline(always)]
    pub unsafe fn shared(&self, range: Range<usize>) -> &'a [T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is in bounds, and the caller guarantees that no thread writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// Returns a range for writing.
    ///
    /// # Safety
    ///
    /// No other slice that overlaps `range` may be in use at the same time.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is in bounds, and the caller guarantees exclusive access to it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
