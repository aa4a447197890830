//! Times kernels with the GPU's own clock, for the choice of tiles and for `SCONCE_WGPU_PROFILE`.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use wgpu::BufferUsages;

use super::commands::Recorder;
use super::connection::Connection;
use super::dispatch::{Dispatch, Share};
use crate::backend::gpu::ops::{Cost, Op};

/// The most passes that are timed in one command buffer.
const MAX_PASSES: usize = 128;

/// Runs each list of dispatches as a pass of its own, waits, and returns the time of each.
pub fn time_passes(recorder: &Recorder, passes: &[&[Dispatch]]) -> Result<Vec<Duration>> {
    let connection @ Connection { device, queue, .. } = recorder.connection;
    ensure!(device.features().contains(wgpu::Features::TIMESTAMP_QUERY), "the GPU has no timestamps");
    let (count, bytes) = (2 * passes.len() as u32, 16 * passes.len());
    let query_set =
        &device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count });
    let mut encoder = device.create_command_encoder(&Default::default());
    for (first, dispatches) in (0..).step_by(2).zip(passes) {
        let (beginning_of_pass_write_index, end_of_pass_write_index) = (Some(first), Some(first + 1));
        let writes =
            wgpu::ComputePassTimestampWrites { query_set, beginning_of_pass_write_index, end_of_pass_write_index };
        recorder.pass(&mut encoder, dispatches, Some(writes))?;
    }
    queue.submit([encoder.finish()]);
    // On Metal, the last timestamps are not there until the work has finished.
    connection.finish()?;
    let resolved = connection.buffer(bytes, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
    let readback = connection.readback_buffer(bytes);
    queue.submit([connection.record(|encoder| {
        encoder.resolve_query_set(query_set, 0..count, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &readback, 0, bytes as u64);
    })]);
    let ticks: Vec<[u64; 2]> = connection.read(&readback, bytes, bytemuck::pod_collect_to_vec)?;
    let nanoseconds =
        |[start, end]: [u64; 2]| end.saturating_sub(start) as f64 * f64::from(queue.get_timestamp_period());
    Ok(ticks.into_iter().map(|pair| Duration::from_nanos(nanoseconds(pair) as u64)).collect())
}

pub struct Profile(File);

impl Profile {
    pub fn start(mut file: File) -> Result<Self> {
        writeln!(file, "# sconce wgpu profile 1\n# kernel\tdispatches\tµs\tbytes\toperations")?;
        Ok(Self(file))
    }

    /// Runs the operations one by one, and appends a line for each kernel.
    pub fn run(&mut self, recorder: &Recorder, ops: &[Op], costs: &[Cost]) -> Result<()> {
        let dispatches: Vec<_> = ops.iter().map(|op| recorder.dispatch(op, Share::WHOLE)).collect::<Result<_>>()?;
        let mut times = Vec::new();
        for some in dispatches.chunks(MAX_PASSES) {
            times.extend(time_passes(recorder, &Vec::from_iter(some.chunks(1)))?);
        }
        let mut totals = BTreeMap::<String, (usize, Duration, Cost)>::new();
        for (((op, dispatch), cost), time) in ops.iter().zip(&dispatches).zip(costs).zip(times) {
            let mut name = recorder.pipelines.get(dispatch.kernel)?.name.clone();
            if let Op::Matmul(matmul) = op {
                let outputs = matmul.weights.outputs << usize::from(matmul.activation.is_some());
                let grouped = matmul.groups.map_or("", |_| " grouped");
                write!(name, "{grouped} {}x{}x{outputs}", matmul.output.rows, matmul.input.width)?;
            }
            let total = totals.entry(name).or_default();
            let sum = Cost { bytes: total.2.bytes + cost.bytes, operations: total.2.operations + cost.operations };
            *total = (total.0 + 1, total.1 + time, sum);
        }
        let mut lines = String::new();
        for (name, (count, time, Cost { bytes, operations })) in totals {
            writeln!(lines, "{name}\t{count}\t{:.2}\t{bytes}\t{operations}", 1e6 * time.as_secs_f64())?;
        }
        Ok(self.0.write_all(lines.as_bytes())?)
    }
}
