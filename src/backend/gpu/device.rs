//! The `Device` trait, which is all that the host side knows of a GPU, and buffers that free themselves.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::Pod;

use super::attention_jobs::Tilings;
use super::ops::{BufferId, Cost, FormatId, Location, Op};
use super::tiles::Tile;
use crate::backend::HalfType;
use crate::backend::encoding::Encoding;

/// Work for a device, which it does in the order of these fields.
#[derive(Default)]
pub struct Submission<'a> {
    pub uploads: &'a [(Location, &'a [u8])],
    pub ops: &'a [Op],
    /// The cost of each of `ops`.
    pub costs: &'a [Cost],
    /// The bytes that [`Device::wait`] will return.
    pub download: Option<(Location, usize)>,
}

/// What the host side must know of a device and of its kernels.
#[derive(Clone, Copy)]
pub struct Properties {
    /// The type of float weights. On CUDA a matmul's inputs have it too, and on wgpu they are scaled f16.
    pub half_type: HalfType,
    pub cache_type: HalfType,
    pub attention_tilings: Tilings,
    /// The size of the largest buffer that a kernel can use.
    pub max_buffer_bytes: usize,
    /// The most rows that one operation can have.
    pub max_rows: usize,
    /// Whether the device runs [`Op::Blas`], which needs float weights to be row-major.
    pub has_blas: bool,
    /// Whether the cache and the recurrent states take memory as they fill, and not all at once.
    pub grows_cache: bool,
}

/// A GPU with kernels for one model. It does all work in the order in which it was asked for.
pub trait Device: Send + Sync {
    fn properties(&self) -> Properties;
    /// The rows of `tile` in a matmul of `rows` rows.
    fn tile_height(&self, tile: Tile, rows: usize) -> usize;
    /// Names the card and the software that decide the bits of the results. `blas` is given if [`Op::Blas`] is in use.
    fn variant(&self, blas: Option<&str>) -> String;
    /// A text that changes whenever the speed of this format's matmuls may.
    fn timing_key(&self, format: FormatId) -> String;
    /// Prepares the kernels for weights in this encoding, unless it has done so before.
    fn load_format(&self, encoding: Encoding) -> Result<FormatId>;

    /// Allocates a buffer of zeros.
    fn allocate(&self, bytes: usize) -> Result<BufferId>;
    /// Waits for all work, and frees a buffer.
    ///
    /// # Safety
    ///
    /// The buffer must not be used again.
    unsafe fn free(&self, buffer: BufferId);
    /// Copies to the device, and waits for the copy.
    ///
    /// # Safety
    ///
    /// The bytes must lie within a buffer.
    unsafe fn write(&self, to: Location, bytes: &[u8]) -> Result<()>;
    /// Copies from the device, and waits for the copy.
    ///
    /// # Safety
    ///
    /// The bytes must lie within a buffer.
    unsafe fn read(&self, from: Location, bytes: &mut [u8]) -> Result<()>;
    /// Copies the first `bytes` of one buffer to the start of another.
    ///
    /// # Safety
    ///
    /// Both buffers must have that many bytes.
    unsafe fn copy(&self, from: BufferId, to: BufferId, bytes: usize) -> Result<()>;

    /// Makes room for this many bytes of uploads, and of downloads, between two calls of [`Device::wait`].
    fn reserve_transfers(&self, bytes: usize) -> Result<()>;
    /// Starts the work, and returns without waiting for it.
    ///
    /// # Safety
    ///
    /// All memory that the work touches must lie within buffers, which must live until it is done.
    unsafe fn submit(&self, submission: Submission) -> Result<()>;
    /// Waits for all work, and fills `downloaded` from the start of the latest download.
    fn wait(&self, downloaded: &mut [u8]) -> Result<()>;
    /// Runs `ops`, and returns the time that they took on the device.
    ///
    /// # Safety
    ///
    /// As for [`Device::submit`].
    unsafe fn time(&self, ops: &[Op]) -> Result<Duration>;
}

/// An allocation of device memory.
pub struct Buffer {
    device: Arc<dyn Device>,
    id: BufferId,
    pub bytes: usize,
}

impl Buffer {
    pub fn zeroed(device: &Arc<dyn Device>, bytes: usize) -> Result<Self> {
        let id = device.allocate(bytes).with_context(|| format!("cannot allocate {} MiB on the GPU", bytes >> 20))?;
        tracing::trace!(bytes, "allocated on the device");
        Ok(Self { device: Arc::clone(device), id, bytes })
    }

    pub fn from_slice<T: Pod>(device: &Arc<dyn Device>, values: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(device, size_of_val(values))?;
        buffer.write(0, values).map(|()| buffer)
    }

    /// Moves the contents into a larger buffer, whose other bytes are 0. No queued operation may name this one.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        assert!(bytes >= self.bytes);
        let larger = Self::zeroed(&self.device, bytes)?;
        // SAFETY: neither buffer is smaller than this one.
        unsafe { self.device.copy(self.id, larger.id, self.bytes) }?;
        tracing::trace!(bytes, "grew a buffer");
        *self = larger;
        Ok(())
    }

    pub fn at(&self, offset: usize) -> Location {
        Location { buffer: self.id, offset }
    }

    pub fn start(&self) -> Location {
        self.at(0)
    }

    /// Uploads `values` to the byte `offset`, after all earlier work.
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        // SAFETY: the range is in bounds.
        unsafe { self.device.write(self.at(offset), bytemuck::cast_slice(values)) }
    }

    /// Downloads `values` from the byte `offset`, after all earlier work.
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        // SAFETY: the range is in bounds.
        unsafe { self.device.read(self.at(offset), bytemuck::cast_slice_mut(values)) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer is dropped, and whoever queues an operation keeps its buffers until it has run.
        unsafe { self.device.free(self.id) }
    }
}
