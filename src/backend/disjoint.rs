//! Lets the threads of a pool write separate parts of one slice.

use std::marker::PhantomData;
use std::ops::Range;

/// A slice of which several threads write separate parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: callers keep the parts that they write apart from all others. That is like sending each a `&mut [T]`, and
// sharing asks for `T: Sync` where it happens.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub fn address(&self, at: usize) -> *const u8 {
        self.start.wrapping_add(at).cast()
    }

    /// # Safety
    ///
    /// No result of [`Disjoint::slice`] that overlaps `range` may be in use while this one is.
    #[inline(always)]
    pub unsafe fn shared(&self, range: Range<usize>) -> &'a [T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is in bounds, and the caller vouches that nobody writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    ///
    /// No other slice that overlaps `range` may be in use while the result is.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is in bounds, and the caller vouches that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
