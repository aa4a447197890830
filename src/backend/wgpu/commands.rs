//! Records operations as command buffers. wgpu cannot replay one, so while the GPU runs a step, the host records the
//! same operations again for the next.

use anyhow::Result;

use super::connection::Connection;
use super::dispatch::{Dispatch, MAX_PARAMS, Share};
use super::memory::{Access, Memory};
use super::pipelines::Pipelines;
use crate::backend::gpu::ops::{BufferId, Cost, Op};

/// macOS ends a command buffer that runs for seconds, and other systems reset the GPU. So a command buffer gets about
/// [`UNITS_PER_BUFFER`] of these units of operations, which the smallest Mac should do in a fraction of a second.
pub const UNIT_OPERATIONS: usize = 1 << 32;
const UNITS_PER_BUFFER: usize = 64;
/// A GPU does about this many operations while it reads a byte.
const OPERATIONS_PER_BYTE: usize = 32;
/// The number of lists of operations that are remembered. A step with speculation has several.
const REMEMBERED_LISTS: usize = 16;

/// The operations of a submission, and the units of work of each.
#[derive(Clone, PartialEq)]
pub struct Work {
    ops: Vec<Op>,
    units: Vec<usize>,
}

impl Work {
    pub fn new(ops: &[Op], costs: &[Cost], unit_operations: usize) -> Self {
        // Rounding keeps the units equal from one decoding step to the next.
        let units = costs.iter().map(|cost| cost.operations.max(cost.bytes * OPERATIONS_PER_BYTE) / unit_operations);
        Self { ops: ops.to_vec(), units: units.collect() }
    }

    /// The dispatches of each command buffer.
    pub fn cut(&self) -> Vec<Vec<(&Op, Share)>> {
        let (mut buffers, mut room) = (Vec::<Vec<_>>::new(), 0);
        for (op, &units) in self.ops.iter().zip(&self.units) {
            let count = if let Op::Attention { .. } = op { units.div_ceil(UNITS_PER_BUFFER).max(1) } else { 1 };
            for index in 0..count {
                let dispatch = (op, Share { index, count });
                match buffers.last_mut() {
                    Some(last) if units / count <= room => last.push(dispatch),
                    _ => (_, room) = (buffers.push(vec![dispatch]), UNITS_PER_BUFFER),
                }
                room = room.saturating_sub(units / count);
            }
        }
        buffers
    }
}

/// What it takes to record dispatches.
pub struct Recorder<'a> {
    pub connection: &'a Connection,
    pub memory: &'a Memory,
    pub pipelines: &'a Pipelines,
}

impl Recorder<'_> {
    pub fn dispatch(&self, op: &Op, share: Share) -> Result<Dispatch> {
        Dispatch::new(&self.pipelines.sources, op, share)
    }

    /// Records one compute pass.
    pub fn pass(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        dispatches: &[Dispatch],
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
    ) -> Result<()> {
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        for Dispatch { kernel, grid: [x, y], reads, writes, params } in dispatches {
            pass.set_pipeline(&self.pipelines.get(*kernel)?.compiled);
            let reads = reads.iter().map(|&id| self.memory.bind_group(id, Access::Read));
            let writes = writes.iter().map(|&id| self.memory.bind_group(id, Access::Write));
            (0..).zip(reads.chain(writes)).for_each(|(index, group)| pass.set_bind_group(index, group, &[]));
            let mut immediates = [0; MAX_PARAMS];
            immediates[..params.len()].copy_from_slice(params);
            pass.set_immediates(0, bytemuck::cast_slice(&immediates));
            pass.dispatch_workgroups(*x as u32, *y as u32, 1);
        }
        Ok(())
    }

    /// Records a command buffer, which ends by adding 1 to `counter`.
    pub fn record(&self, ops: &[(&Op, Share)], counter: BufferId) -> Result<wgpu::CommandBuffer> {
        let dispatches = ops.iter().map(|&(op, share)| self.dispatch(op, share));
        let dispatches: Vec<_> = dispatches.chain([Ok(Dispatch::count_pass(counter))]).collect::<Result<_>>()?;
        let mut encoder = self.connection.device.create_command_encoder(&Default::default());
        self.pass(&mut encoder, &dispatches, None).map(|()| encoder.finish())
    }
}

struct Remembered {
    work: Work,
    has_repeated: bool,
    ready: Option<wgpu::CommandBuffer>,
}

/// The latest submissions that fit one command buffer, oldest first. Longer ones hide the time of their recording, and
/// Metal limits the number of command buffers that wait.
#[derive(Default)]
pub struct Recordings(Vec<Remembered>);

impl Recordings {
    /// Remembers `work`, and returns its command buffer if it has been submitted twice before.
    pub fn take(&mut self, work: &Work) -> Option<wgpu::CommandBuffer> {
        let earlier = self.0.iter().rposition(|one| one.work == *work).map(|index| self.0.remove(index));
        if work.cut().len() == 1 {
            self.0.drain(..self.0.len().saturating_sub(REMEMBERED_LISTS - 1));
            self.0.push(Remembered { work: work.clone(), has_repeated: earlier.is_some(), ready: None });
        }
        earlier?.ready
    }

    /// Records the work that has repeated, and so is likely to come again.
    pub fn record_ahead(&mut self, recorder: &Recorder, counter: BufferId) -> Result<()> {
        for one in self.0.iter_mut().filter(|one| one.has_repeated && one.ready.is_none()) {
            one.ready = Some(recorder.record(&one.work.cut()[0], counter)?);
        }
        Ok(())
    }
}
