//! LoRA adapters on the GPU. Each target has one buffer with a slot for every adapter that a step can have, so one
//! shrink and one expand serve all adapters, and their launches do not depend on which ones these are.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::device::{Buffer, Device};
use super::ops::{Cost, List, Lora, Op, Precision, View};
use super::padding::pad_rows;
use super::queue::Queue;
use crate::backend::lora::{MAX_PARTS, PartHeader, SlotTable};
use crate::backend::simd::LANES;
use crate::backend::{Capacity, DType, LoraGroup, LoraShape};

/// The most rows that share one read of an adapter's factors.
pub const TILE_ROWS: usize = 8;
/// The threads of a block in both kernels.
pub const THREADS: usize = 256;
/// A kernel's grid has at most this many blocks along the tiles, each of which loops over its share of them.
const MAX_TILE_BLOCKS: usize = 256;

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub fn shrink_grid(input: View, lora: Lora, parts: usize) -> [usize; 2] {
    [input.rows.min(MAX_TILE_BLOCKS), parts * lora.rank_stride / LANES]
}

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub fn expand_grid(sums: View, outputs: usize) -> [usize; 2] {
    [sums.rows.min(MAX_TILE_BLOCKS), outputs.div_ceil(THREADS)]
}

/// Consecutive rows that use the same adapter.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    slot: u32,
    first_row: u32,
    rows: u32,
}

/// The words that a step stages for each row: it may be a tile of its own, and again among the last layer's rows.
pub const LIST_WORDS_PER_ROW: usize = 2 * size_of::<Tile>() / 4;

pub struct Adapters {
    shape: LoraShape,
    table: SlotTable,
    /// The slots of each target.
    buffers: Vec<Buffer>,
    /// The results of shrink: for each row and part, [`rank_stride`] values.
    shrunk: Buffer,
    /// The current step's adapters, and the list of its tiles.
    groups: Vec<LoraGroup>,
    tiles: Option<List>,
}

fn rank_stride(shape: &LoraShape) -> usize {
    shape.max_rank.next_multiple_of(LANES)
}

fn shrunk_bytes(shape: &LoraShape, capacity: Capacity) -> usize {
    pad_rows(capacity.tokens) * MAX_PARTS * rank_stride(shape) * size_of::<f32>()
}

impl Adapters {
    pub fn bytes(shape: &LoraShape, capacity: Capacity) -> usize {
        let slot_bytes: usize = shape.targets.iter().map(|target| target.packed_bytes(shape.max_rank)).sum();
        shape.slots * slot_bytes + shrunk_bytes(shape, capacity)
    }

    pub fn new(device: &Arc<dyn Device>, shape: &LoraShape, capacity: Capacity) -> Result<Self> {
        let allocate = |bytes| {
            ensure!(
                bytes <= device.properties().max_buffer_bytes,
                "the adapters do not fit the device's largest buffer; lower --max-loras or --max-lora-rank"
            );
            Buffer::zeroed(device, bytes)
        };
        let buffers = shape.targets.iter().map(|target| allocate(shape.slots * target.packed_bytes(shape.max_rank)));
        Ok(Self {
            buffers: buffers.collect::<Result<_>>()?,
            shrunk: allocate(shrunk_bytes(shape, capacity))?,
            table: SlotTable::new(shape.slots),
            shape: shape.clone(),
            groups: Vec::new(),
            tiles: None,
        })
    }

    /// Uploads the adapters that are not on the device yet, and stages the tiles.
    pub fn begin(&mut self, queue: &mut Queue, groups: Vec<LoraGroup>) -> Result<()> {
        let LoraShape { max_rank, slots, .. } = self.shape;
        let slots = self.table.assign(&groups, |slot, adapter| {
            self.buffers.iter().zip(&adapter.matrices).try_for_each(|(buffer, matrix)| {
                let start = slot * (buffer.bytes / slots);
                let Some(matrix) = matrix else { return buffer.write(start, &[PartHeader::zeroed(); MAX_PARTS]) };
                let fits = (0..MAX_PARTS).all(|part| matrix.header(part).rank as usize <= max_rank);
                ensure!(fits && matrix.dtype == DType::BF16, "an adapter does not fit its slot");
                buffer.write(start, &matrix.lines)
            })
        })?;
        let mut tiles = Vec::new();
        for (group, slot) in groups.iter().zip(slots) {
            let runs = group.rows.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(TILE_ROWS));
            tiles.extend(runs.map(|rows| Tile { slot: slot as u32, first_row: rows[0], rows: rows.len() as u32 }));
        }
        self.tiles = (!tiles.is_empty()).then(|| queue.list(&tiles)).transpose()?;
        self.groups = groups;
        Ok(())
    }

    /// Queues the addition of each row's adapter to `sums`, the product of `input` and the target with this index.
    /// For a gated matrix, `gate_run` is as in [`Op::Activate`].
    ///
    /// # Safety
    ///
    /// Both views must live until the queue has run, and `sums` must have the columns of all the target's parts.
    pub unsafe fn add(&self, queue: &mut Queue, input: View, index: usize, sums: View, gate_run: Option<usize>) {
        let used = || self.groups.iter().filter_map(|group| group.adapter.matrices[index].as_ref());
        let Some(tiles) = self.tiles.filter(|_| used().next().is_some()) else { return };
        let (target, buffer) = (&self.shape.targets[index], &self.buffers[index]);
        assert!((input.width, input.precision, sums.precision) == (target.inputs, Precision::Half, Precision::F32));
        assert!(self.groups.iter().all(|group| group.rows.iter().all(|&row| (row as usize) < input.rows)));
        let lora = Lora {
            slots: buffer.start(),
            slot_bytes: buffer.bytes / self.shape.slots,
            tiles,
            shrunk: self.shrunk.start(),
            rank_stride: rank_stride(&self.shape),
        };
        let part_ends = std::array::from_fn(|part| target.parts.iter().take(part + 1).sum());
        let half_cost = Cost::bytes(used().map(|matrix| size_of_val(&matrix.lines[..])).sum::<usize>() / 2);
        // SAFETY: the tiles' rows exist, every adapter fits its slot, and the caller guarantees the views.
        unsafe {
            queue.push(Op::LoraShrink { input, lora, parts: target.parts.len() }, half_cost);
            queue.push(Op::LoraExpand { lora, part_ends, gate_run, sums }, half_cost);
        }
    }
}
