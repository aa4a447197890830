//! Times each kernel for `SCONCE_CUDA_PROFILE`, and compares the time with the card's measured limits.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, result, sys};

use super::geometry::{PEAK_CHAINS, WARP};
use super::launch::Launcher;
use super::module::Launch;
use crate::backend::gpu::ops::{Cost, Op};

/// A measurement of a limit grows until it takes this long.
const MEASUREMENT_TIME: Duration = Duration::from_millis(5);
/// Far more than any L2 cache holds.
const MAX_READ_BYTES: usize = 1 << 30;
const THREADS: usize = 8 * WARP;

fn mark(stream: &CudaStream) -> Result<CudaEvent> {
    Ok(stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))?)
}

fn between(start: &CudaEvent, end: &CudaEvent) -> Result<Duration> {
    Ok(Duration::try_from_secs_f32(start.elapsed_ms(end)? / 1e3)?)
}

/// The time that the card takes for what `start` puts on the stream.
pub fn time_on(stream: &CudaStream, start: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let before = mark(stream)?;
    start()?;
    between(&before, &mark(stream)?)
}

/// Doubles `size` up to `max_size` or [`MEASUREMENT_TIME`]. Returns it, and the least of some times in seconds.
///
/// # Safety
///
/// The launch of each size must be one that [`super::module::Module::launch`] can take.
unsafe fn measure(
    launcher: &mut Launcher,
    [mut size, max_size]: [usize; 2],
    launch: impl Fn(usize) -> Launch,
) -> Result<(usize, f64)> {
    let stream = Arc::clone(&launcher.stream);
    // SAFETY: the caller guarantees the launch.
    let mut time = |size| time_on(&stream, || unsafe { launcher.module.launch(&stream, &launch(size)) });
    // The first launch also loads the kernel.
    time(size)?;
    while size < max_size && time(size)? < MEASUREMENT_TIME {
        size *= 2;
    }
    Ok((size, (0..10).try_fold(f64::MAX, |least, _| time(size).map(|time| least.min(time.as_secs_f64())))?))
}

pub struct Profile {
    file: File,
    /// In bytes per second.
    bandwidth: f64,
    /// In operations per second.
    arithmetic: f64,
    /// Keeps the card busy while the host queues a step, so that no kernel waits for its launch.
    delay: Launch,
    /// The operations since the last report, with the events before and after each.
    running: Vec<(String, Cost, [Arc<CudaEvent>; 2])>,
}

impl Profile {
    pub fn start(mut file: File, launcher: &mut Launcher) -> Result<Self> {
        let (context, blocks) = (Arc::clone(launcher.stream.context()), 4 * launcher.multiprocessors);
        let bytes = MAX_READ_BYTES.min(context.mem_get_info()?.0.next_power_of_two() / 4);
        let multiply = |rounds: usize| Launch::new("multiply_in_registers", [blocks, 1], THREADS, &[rounds as u64, 0]);
        // SAFETY: the reads stay within the allocation, which is freed after they have been timed. Neither kernel
        // writes, since the memory is 0 and the sums are finite.
        let (read, (rounds, seconds)) = unsafe {
            let memory = result::malloc_sync(bytes)?;
            let zeroed = result::memset_d8_async(memory, 0, bytes, launcher.stream.cu_stream());
            let read = |bytes: usize| Launch::new("read_memory", [blocks, 1], THREADS, &[memory, bytes as u64 / 16, 0]);
            let read = zeroed.map_err(Into::into).and_then(|()| measure(launcher, [bytes.min(1 << 20), bytes], read));
            launcher.stream.synchronize().and_then(|()| result::free_sync(memory))?;
            (read?, measure(launcher, [1, usize::MAX], multiply)?)
        };
        let operations = blocks * THREADS / WARP * rounds * PEAK_CHAINS * 2 * 16 * 8 * 16;
        let (bandwidth, arithmetic) = (read.0 as f64 / read.1, operations as f64 / seconds);
        writeln!(
            file,
            "# sconce CUDA profile 1: the card reads {:.4} GB/s, and computes {:.4} TFLOP/s with mma",
            bandwidth / 1e9,
            arithmetic / 1e12
        )?;
        writeln!(file, "# kernel\tlaunches\tµs\tµs for its bytes\tµs for its operations")?;
        Ok(Self { file, bandwidth, arithmetic, delay: multiply(rounds), running: Vec::new() })
    }

    /// # Safety
    ///
    /// As for [`Launcher::run`].
    pub unsafe fn run(&mut self, launcher: &mut Launcher, ops: &[Op], costs: &[Cost]) -> Result<()> {
        // SAFETY: the delay touches no memory.
        unsafe { launcher.module.launch(&launcher.stream, &self.delay) }?;
        let mut before = Arc::new(mark(&launcher.stream)?);
        for (op, &cost) in ops.iter().zip(costs) {
            // SAFETY: the caller guarantees the operation.
            unsafe { launcher.run(op) }?;
            let after = Arc::new(mark(&launcher.stream)?);
            self.running.push((
                launcher.describe(op)?,
                cost,
                [std::mem::replace(&mut before, Arc::clone(&after)), after],
            ));
        }
        Ok(())
    }

    /// Appends a line for each kernel that has run since the last call. The probe of cuBLAS states no costs, and is
    /// left out.
    pub fn report(&mut self) -> Result<()> {
        let mut totals = BTreeMap::<String, (usize, [f64; 3])>::new();
        for (name, Cost { bytes, operations }, [before, after]) in
            self.running.drain(..).filter(|(_, cost, _)| cost.bytes > 0)
        {
            let (launches, times) = totals.entry(name).or_default();
            let own = [
                between(&before, &after)?.as_secs_f64(),
                bytes as f64 / self.bandwidth,
                operations as f64 / self.arithmetic,
            ];
            *launches += 1;
            times.iter_mut().zip(own).for_each(|(total, seconds)| *total += 1e6 * seconds);
        }
        let mut lines = String::new();
        for (name, (launches, [time, for_bytes, for_operations])) in totals {
            writeln!(lines, "{name}\t{launches}\t{time:.2}\t{for_bytes:.2}\t{for_operations:.2}")?;
        }
        Ok(self.file.write_all(lines.as_bytes())?)
    }
}
