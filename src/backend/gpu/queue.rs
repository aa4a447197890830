//! Collects a step's operations and their input data, and hands them to the device.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;

use super::device::{Buffer, Device, Submission};
use super::ops::{Cost, List, Location, Op};

const STAGING_IS_FULL: &str = "the step is larger than was planned for";

/// The size of the largest step.
#[derive(Clone, Copy)]
pub struct StepLimits {
    pub rows: usize,
    pub array_words: usize,
    pub list_words: usize,
    pub download_bytes: usize,
}

/// The input data is staged in one buffer of 32-bit words.
///
/// Arrays, whose sizes depend only on the padded row count, grow down from the middle, so their places repeat from step
/// to step. Lists, which have any length, grow up from the middle, and kernels find them by offset. The used words thus
/// form one range, which a single copy uploads.
pub struct Queue {
    pub device: Arc<dyn Device>,
    pub limits: StepLimits,
    ops: Vec<Op>,
    costs: Vec<Cost>,
    host: Vec<u32>,
    staged: Buffer,
    used: Range<usize>,
    /// The part of `used` that running work may read, if any work is running.
    submitted: Option<Range<usize>>,
}

impl Queue {
    pub fn new(device: &Arc<dyn Device>, limits: StepLimits) -> Result<Self> {
        let (middle, words) = (limits.array_words, limits.array_words + limits.list_words);
        device.reserve_transfers(4 * words + limits.download_bytes)?;
        Ok(Self {
            device: Arc::clone(device),
            limits,
            ops: Vec::new(),
            costs: Vec::new(),
            host: vec![0; words],
            staged: Buffer::zeroed(device, 4 * words)?,
            used: middle..middle,
            submitted: None,
        })
    }

    /// Stages an array, padded to `length` items with `padding`.
    pub fn array<T: Pod>(&mut self, items: &[T], length: usize, padding: T) -> Result<Location> {
        let start = self.used.start.checked_sub(length * size_of::<T>() / 4).context(STAGING_IS_FULL)?;
        let array: &mut [T] = bytemuck::cast_slice_mut(&mut self.host[start..self.used.start]);
        let (filled, rest) = array.split_at_mut(items.len());
        filled.copy_from_slice(items);
        rest.fill(padding);
        self.used.start = start;
        Ok(self.staged.at(4 * start))
    }

    /// Stages any number of items, and returns their offset in words from [`Queue::data`].
    pub fn append<T: Pod>(&mut self, items: &[T]) -> Result<u32> {
        let (words, start): (&[u32], _) = (bytemuck::cast_slice(items), self.used.end);
        ensure!(start + words.len() <= self.host.len(), STAGING_IS_FULL);
        self.used.end += words.len();
        self.host[start..self.used.end].copy_from_slice(words);
        Ok((start - self.limits.array_words) as u32)
    }

    /// Stages a list with its header.
    pub fn list<T: Pod>(&mut self, items: &[T]) -> Result<List> {
        let header = [self.append(items)?, items.len() as u32];
        Ok(List { data: self.data(), header: self.array(&header, header.len(), 0)? })
    }

    pub fn data(&self) -> Location {
        self.staged.at(4 * self.limits.array_words)
    }

    /// # Safety
    ///
    /// All memory that the operation touches must lie within buffers, which must live until [`Queue::wait`].
    pub unsafe fn push(&mut self, op: Op, cost: Cost) {
        self.ops.push(op);
        self.costs.push(cost);
    }

    /// Starts the operations that have been pushed since the last call, and then the download. It does not wait.
    pub fn submit(&mut self, download: Option<(&Buffer, usize)>) -> Result<()> {
        let new = match self.submitted.replace(self.used.clone()) {
            Some(old) => [self.used.start..old.start, old.end..self.used.end],
            None => [self.used.clone(), 0..0],
        };
        let upload = |words: Range<usize>| (self.staged.at(4 * words.start), bytemuck::cast_slice(&self.host[words]));
        let uploads: Vec<_> = new.into_iter().filter(|words| !words.is_empty()).map(upload).collect();
        let download = download.map(|(buffer, bytes)| (buffer.start(), bytes.min(buffer.bytes)));
        let submission = Submission { uploads: &uploads, ops: &self.ops, costs: &self.costs, download };
        // SAFETY: the callers of `push` guaranteed the operations, and the transfers lie within their buffers.
        let outcome = unsafe { self.device.submit(submission) };
        self.ops.clear();
        self.costs.clear();
        outcome
    }

    /// Waits for what has been submitted, and fills `downloaded`. It drops all staged data, and any operations that a
    /// failed step has left behind.
    pub fn wait<T: Pod>(&mut self, downloaded: &mut [T]) -> Result<()> {
        self.ops.clear();
        self.costs.clear();
        self.used = self.limits.array_words..self.limits.array_words;
        self.submitted.take().map_or(Ok(()), |_| self.device.wait(bytemuck::cast_slice_mut(downloaded)))
    }
}
