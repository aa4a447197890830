//! An open wgpu device. wgpu reports errors through callbacks and panics, and this turns them into results.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use wgpu::Features;

use super::adapter::Adapter;
use super::geometry::KernelSet;

/// The matmul has seven buffers, each in a bind group of its own.
const BIND_GROUPS: u32 = 7;

pub struct Connection {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// Whether the GPU's cooperative matrices are 8 × 8, so that tests must compose larger ones.
    #[cfg(test)]
    pub has_only_8x8: bool,
    /// The first error that [`Connection::run`] has not yet returned.
    error: Arc<Mutex<Option<String>>>,
    /// Why the device was lost. Nothing works after that.
    loss: Arc<OnceLock<String>>,
}

impl Connection {
    pub fn open(adapter: &Adapter, kernels: KernelSet) -> Result<Self> {
        #[cfg(test)]
        let has_only_8x8 = adapter.matrices().is_some_and(|matrices| matrices.size == 8);
        let Adapter(adapter) = adapter;
        let mut needed = Features::SHADER_F16 | Features::SUBGROUP | Features::IMMEDIATES;
        needed.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, kernels.matrices.is_some());
        let (missing, limits) = (needed - adapter.features(), adapter.limits());
        ensure!(missing.is_empty(), "the GPU lacks {missing}");
        ensure!(
            limits.max_compute_workgroup_storage_size >= 32 << 10
                && limits.max_compute_invocations_per_workgroup >= 256
                && limits.max_bind_groups >= BIND_GROUPS,
            "they need 32 KiB of workgroup memory, 256 threads in a workgroup and {BIND_GROUPS} bind groups"
        );
        let descriptor = wgpu::DeviceDescriptor {
            required_features: needed | adapter.features() & Features::TIMESTAMP_QUERY,
            required_limits: limits,
            // SAFETY: this allows cooperative matrices, whose results the start-up check verifies.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Larger blocks would hold memory that no budget counts.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        // wgpu panics if a driver refuses what it has listed, as one may do with cooperative matrices.
        let opened = catch_unwind(AssertUnwindSafe(|| pollster::block_on(adapter.request_device(&descriptor))));
        let (device, queue) = opened.ok().with_context(|| format!("the driver does not open with {needed}"))??;
        let connection = Self {
            device,
            queue,
            #[cfg(test)]
            has_only_8x8,
            error: Arc::default(),
            loss: Arc::default(),
        };
        let (error, loss) = (Arc::clone(&connection.error), Arc::clone(&connection.loss));
        let keep_first = move |new: wgpu::Error| _ = error.lock().get_or_insert_with(|| new.to_string());
        connection.device.on_uncaptured_error(Arc::new(keep_first));
        connection.device.set_device_lost_callback(move |_, text| _ = loss.set(text));
        Ok(connection)
    }

    /// Calls wgpu, and returns the error that it reported, if any.
    pub fn run<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = self.loss.get().is_none().then(|| catch_unwind(AssertUnwindSafe(call)));
        match (self.loss.get(), self.error.lock().take(), outcome) {
            (Some(loss), ..) => bail!("the GPU has been lost; wgpu says {loss:?}"),
            (_, Some(error), _) => bail!("{}", error.trim()),
            (_, _, Some(Ok(outcome))) => outcome,
            _ => bail!("wgpu has failed"),
        }
    }

    pub fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        })
    }

    /// A buffer that the device copies to, and [`Connection::read`] reads.
    pub fn readback_buffer(&self, bytes: usize) -> wgpu::Buffer {
        self.buffer(bytes, wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST)
    }

    pub fn record(&self, commands: impl FnOnce(&mut wgpu::CommandEncoder)) -> wgpu::CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        commands(&mut encoder);
        encoder.finish()
    }

    /// Waits for all work. Only this returns the memory of destroyed buffers.
    pub fn finish(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        Ok(())
    }

    /// Waits for all work, and shows the first `bytes` of a readback buffer.
    pub fn read<T>(&self, buffer: &wgpu::Buffer, bytes: usize, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let ((sender, receiver), slice) = (mpsc::channel(), buffer.slice(..bytes.next_multiple_of(4) as u64));
        slice.map_async(wgpu::MapMode::Read, move |outcome| _ = sender.send(outcome));
        self.finish()?;
        receiver.try_recv()??;
        let seen = slice.get_mapped_range().map(|view| look(&view[..bytes]));
        buffer.unmap();
        Ok(seen?)
    }
}
