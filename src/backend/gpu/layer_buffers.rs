//! The memory of the cache's pages, or of the recurrent states. Each layer has a buffer of its own, so that none is too
//! large for a kernel, and so that they can grow one at a time.

use std::sync::Arc;

use anyhow::Result;

use super::device::{Buffer, Device, Properties};
use super::ops::Location;
use crate::backend::interface::check_length;

/// A buffer that grows starts with about this size.
const FIRST_BYTES: usize = 256 << 10;

/// A page or a state is a *slot*, and has `slot_bytes` in each layer.
pub struct LayerBuffers {
    buffers: Vec<Buffer>,
    pub slot_bytes: usize,
    pub max_slots: usize,
}

impl LayerBuffers {
    /// The memory to plan for each slot. While a buffer grows, its old one exists too.
    pub fn planned_bytes(properties: Properties, layers: usize, slot_bytes: usize) -> usize {
        (layers + usize::from(properties.grows_cache)) * slot_bytes
    }

    pub fn new(device: &Arc<dyn Device>, layers: usize, slot_bytes: usize, max_slots: usize) -> Result<Self> {
        let slots = if device.properties().grows_cache { FIRST_BYTES.div_ceil(slot_bytes) } else { max_slots };
        let buffers = (0..layers).map(|_| Buffer::zeroed(device, slots.min(max_slots) * slot_bytes));
        Ok(Self { buffers: buffers.collect::<Result<_>>()?, slot_bytes, max_slots })
    }

    pub fn layer(&self, index: usize) -> Location {
        self.buffers[index].start()
    }

    /// Downloads a slot's part in each of the first `layers`.
    pub fn read(&self, slot: u32, layers: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; layers * self.slot_bytes];
        for (buffer, part) in self.buffers.iter().zip(bytes.chunks_mut(self.slot_bytes)) {
            buffer.read(slot as usize * self.slot_bytes, part)?;
        }
        Ok(bytes)
    }

    /// The inverse of [`LayerBuffers::read`]. No queued operation may name the buffers.
    pub fn write(&mut self, slot: u32, layers: usize, bytes: &[u8]) -> Result<()> {
        check_length(bytes, layers * self.slot_bytes)?;
        self.reserve([slot].into_iter())?;
        let mut parts = self.buffers.iter().zip(bytes.chunks(self.slot_bytes));
        parts.try_for_each(|(buffer, part)| buffer.write(slot as usize * self.slot_bytes, part))
    }

    /// Makes sure that these slots have memory. No queued operation may name the buffers.
    pub fn reserve(&mut self, slots: impl Iterator<Item = u32>) -> Result<()> {
        let count = slots.max().map_or(0, |last| last as usize + 1);
        assert!(count <= self.max_slots);
        let bytes = (count + count / 2).min(self.max_slots) * self.slot_bytes;
        let mut small = self.buffers.iter_mut().filter(|buffer| buffer.bytes < count * self.slot_bytes);
        small.try_for_each(|buffer| buffer.grow(bytes))
    }
}
