//! Copies between the host and the device. A step's copies go through buffers that are kept from step to step.

use anyhow::{Result, ensure};
use wgpu::util::StagingBelt;

use super::connection::Connection;
use super::memory::Memory;
use crate::backend::gpu::ops::{BufferId, Location};

/// A download follows the count of finished passes, at this offset.
const DOWNLOAD_OFFSET: usize = 16;
/// The most bytes that [`Transfers::read`] copies at once.
const READ_BYTES: usize = 2 << 20;

pub struct Transfers {
    pub capacity: usize,
    uploads: StagingBelt,
    downloads: wgpu::Buffer,
    /// For the reads between steps.
    reads: wgpu::Buffer,
    /// The device counts the passes that it finishes in this buffer, because wgpu does not report a command buffer
    /// that macOS has aborted.
    pub pass_counter: BufferId,
    submitted_passes: u32,
}

impl Transfers {
    pub fn new(connection: &Connection, memory: &mut Memory) -> Result<Self> {
        Ok(Self {
            capacity: 0,
            uploads: StagingBelt::new(connection.device.clone(), 4),
            downloads: connection.readback_buffer(DOWNLOAD_OFFSET),
            reads: connection.readback_buffer(READ_BYTES),
            pass_counter: memory.allocate(connection, 4)?,
            submitted_passes: 0,
        })
    }

    /// Makes room for this many bytes in each direction.
    pub fn reserve(&mut self, connection: &Connection, bytes: usize) -> Result<()> {
        if self.capacity < bytes {
            self.downloads = connection.run(|| Ok(connection.readback_buffer(DOWNLOAD_OFFSET + bytes)))?;
            (self.uploads, self.capacity) = (StagingBelt::new(connection.device.clone(), bytes as u64), bytes);
        }
        Ok(())
    }

    pub fn upload(
        &mut self,
        connection: &Connection,
        memory: &Memory,
        uploads: &[(Location, &[u8])],
    ) -> wgpu::CommandBuffer {
        connection.record(|encoder| {
            for (to, bytes) in uploads {
                let Some(size) = wgpu::BufferSize::new(bytes.len() as u64) else { continue };
                self.uploads
                    .write_buffer(encoder, memory.buffer(to.buffer), to.offset as u64, size)
                    .copy_from_slice(bytes);
            }
            self.uploads.finish_and_recall_on_submit(encoder);
        })
    }

    /// Announces a pass that will add to [`Transfers::pass_counter`].
    pub fn count_pass(&mut self) {
        self.submitted_passes = self.submitted_passes.wrapping_add(1);
    }

    /// Records the end of a submission: the copies of the count of passes, and of the download.
    pub fn download(
        &self,
        connection: &Connection,
        memory: &Memory,
        download: Option<(Location, usize)>,
    ) -> wgpu::CommandBuffer {
        connection.record(|encoder| {
            encoder.copy_buffer_to_buffer(memory.buffer(self.pass_counter), 0, &self.downloads, 0, 4);
            if let Some((from, bytes)) = download {
                let (source, at) = (memory.buffer(from.buffer), DOWNLOAD_OFFSET as u64);
                encoder.copy_buffer_to_buffer(source, from.offset as u64, &self.downloads, at, bytes as u64);
            }
        })
    }

    /// Waits for all work, and fills `downloaded` from the start of the latest download.
    pub fn finish(&mut self, connection: &Connection, downloaded: &mut [u8]) -> Result<()> {
        let finished = connection.read(&self.downloads, DOWNLOAD_OFFSET + downloaded.len(), |bytes| {
            downloaded.copy_from_slice(&bytes[DOWNLOAD_OFFSET..]);
            bytemuck::pod_read_unaligned(&bytes[..4])
        })?;
        ensure!(
            std::mem::replace(&mut self.submitted_passes, finished) == finished,
            "the system has aborted the GPU's work"
        );
        Ok(())
    }

    /// Copies whole words from the device, and waits for the copy.
    pub fn read(&self, connection: &Connection, memory: &Memory, from: Location, bytes: &mut [u8]) -> Result<()> {
        for (offset, part) in (from.offset as u64..).step_by(READ_BYTES).zip(bytes.chunks_mut(READ_BYTES)) {
            let (source, size) = (memory.buffer(from.buffer), part.len() as u64);
            connection.queue.submit([
                connection.record(|encoder| encoder.copy_buffer_to_buffer(source, offset, &self.reads, 0, size))
            ]);
            connection.read(&self.reads, part.len(), |read| part.copy_from_slice(read))?;
        }
        Ok(())
    }
}
