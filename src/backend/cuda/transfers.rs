//! Copies between the host and the card that the host does not wait for. They go through pinned (page-locked) memory.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::cuda::cudarc::driver::{CudaStream, result};

use crate::backend::gpu::ops::Location;

/// A buffer's id is its address on the card.
pub fn address(location: Location) -> u64 {
    location.buffer.0 + location.offset as u64
}

pub struct Transfers {
    stream: Arc<CudaStream>,
    start: *mut u8,
    pub capacity: usize,
    /// Copies may be using this many bytes from the start.
    used: usize,
    download: Range<usize>,
}

// SAFETY: `Transfers` owns its memory, like a `Vec`.
unsafe impl Send for Transfers {}

impl Transfers {
    pub fn new(stream: &Arc<CudaStream>, capacity: usize) -> Result<Self> {
        stream.context().bind_to_thread()?;
        // SAFETY: the memory is zeroed here, and freed only by `drop`. No flags are passed, because write-combined
        // memory is slow to read.
        let start = unsafe {
            let start = result::malloc_host(capacity, 0)?.cast::<u8>();
            start.write_bytes(0, capacity);
            start
        };
        Ok(Self { stream: Arc::clone(stream), start, capacity, used: 0, download: 0..0 })
    }

    /// Takes bytes that no copy is using, until the next [`Transfers::finish`].
    fn take(&mut self, bytes: usize) -> Result<&mut [u8]> {
        ensure!(bytes <= self.capacity - self.used, "a step transfers more than was planned for");
        self.used += bytes;
        // SAFETY: the range lies within the allocation, which is initialised.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start.add(self.used - bytes), bytes) })
    }

    /// # Safety
    ///
    /// The bytes must lie within a buffer, which must live until the copy is done.
    pub unsafe fn upload(&mut self, to: Location, bytes: &[u8]) -> Result<()> {
        let (stream, pinned) = (self.stream.cu_stream(), self.take(bytes.len())?);
        pinned.copy_from_slice(bytes);
        // SAFETY: the caller guarantees the target, and nothing touches the source until the stream is synchronised.
        Ok(unsafe { result::memcpy_htod_async(address(to), pinned, stream) }?)
    }

    /// # Safety
    ///
    /// As for [`Transfers::upload`].
    pub unsafe fn download(&mut self, from: Location, bytes: usize) -> Result<()> {
        let (stream, start) = (self.stream.cu_stream(), self.used);
        // SAFETY: the caller guarantees the source, and nothing touches the target until the stream is synchronised.
        unsafe { result::memcpy_dtoh_async(self.take(bytes)?, address(from), stream) }?;
        self.download = start..self.used;
        Ok(())
    }

    /// Waits for the stream, and fills `downloaded` from the latest download.
    pub fn finish(&mut self, downloaded: &mut [u8]) -> Result<()> {
        let download = std::mem::take(&mut self.download);
        self.used = 0;
        self.stream.synchronize()?;
        ensure!(downloaded.len() <= download.len(), "less was downloaded than is wanted");
        // SAFETY: the range lies within the allocation, and the stream has no copy left.
        downloaded
            .copy_from_slice(unsafe { std::slice::from_raw_parts(self.start.add(download.start), downloaded.len()) });
        Ok(())
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // SAFETY: once the stream is synchronised, no copy uses the memory. `drop` cannot report a failure.
        let _ = self.stream.synchronize().and_then(|()| unsafe { result::free_host(self.start.cast()) });
    }
}
