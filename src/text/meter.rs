//! Counts the memory that tokenizing holds, before it is allocated.

use anyhow::Result;

/// The bytes of text that are worked on at once, and between two calls of the meter.
pub(super) const WINDOW: usize = 8 << 10;
/// Covers the allocations that are too small to count, and saves a call of the meter for each word.
const SLACK: usize = 16 << 10;
/// A block that grows may be copied. Allocators remap larger ones than this.
const LARGEST_COPIED_BLOCK: usize = 32 << 20;

/// Is told how much memory tokenizing needs, and can stop it.
pub trait Meter {
    /// Called before each window with the bytes that tokenizing will hold at most, the result so far included. An error
    /// stops the work.
    fn hold(&self, bytes: usize) -> Result<()>;
}

pub struct Unmetered;

impl Meter for Unmetered {
    fn hold(&self, _: usize) -> Result<()> {
        Ok(())
    }
}

/// The memory of one call.
pub(super) struct Usage<'a> {
    meter: &'a dyn Meter,
    held: usize,
    /// What the meter was last told, and the bytes of text since then.
    announced: usize,
    progress: usize,
}

impl<'a> Usage<'a> {
    pub fn new(meter: &'a dyn Meter) -> Self {
        Self { meter, held: 0, announced: 0, progress: 0 }
    }

    /// Precedes work on `length` bytes of text, which allocates `scratch` bytes and frees them again.
    pub fn work(&mut self, length: usize, scratch: usize) -> Result<()> {
        let needed = self.held + scratch;
        self.progress += length;
        if needed + SLACK / 2 > self.announced || self.progress >= WINDOW {
            (self.announced, self.progress) = (needed + SLACK, 0);
            self.meter.hold(self.announced)?;
        }
        Ok(())
    }

    pub fn acquire(&mut self, bytes: usize) -> Result<()> {
        self.held += bytes;
        self.work(0, 0)
    }

    pub fn release(&mut self, bytes: usize) {
        self.held -= bytes;
    }

    /// Makes room for `more` items in a list that grows only here.
    pub fn reserve<T>(&mut self, list: &mut Vec<T>, more: usize) -> Result<()> {
        if list.len() + more > list.capacity() {
            let capacity = (list.len() + more).max(list.capacity() / 4 * 5 + 64);
            let old = list.capacity() * size_of::<T>();
            self.held += capacity * size_of::<T>() - old;
            self.work(0, old.min(LARGEST_COPIED_BLOCK))?;
            list.reserve_exact(capacity - list.len());
        }
        Ok(())
    }

    pub fn extend<T: Copy>(&mut self, list: &mut Vec<T>, items: &[T]) -> Result<()> {
        self.reserve(list, items.len())?;
        list.extend_from_slice(items);
        Ok(())
    }

    pub fn free<T>(&mut self, list: Vec<T>) {
        self.release(list.capacity() * size_of::<T>());
    }
}
