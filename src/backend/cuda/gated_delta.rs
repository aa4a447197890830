//! The recurrent states on the GPU, and the launch of `kernels/gated_delta.cu`.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::activations::{PADDING, View};
use super::gpu::{Address, Buffer, Gpu, Kernel};
use super::queue::Queue;
use crate::backend::{Capacity, DeltaShape, Plan, StoredDelta};

/// The shape that is compiled in when a model has no gated delta layer, so that all kernels always compile.
pub const PLACEHOLDER_SHAPE: DeltaShape =
    DeltaShape { layers: 2, key_heads: 1, value_heads: 1, key_size: 16, value_size: 16, conv_kernel_size: 2 };

/// Checks that the kernel supports the shape. A head's state matrix must fit in the registers of one thread block.
pub fn check_shape(&DeltaShape { key_size, value_size, conv_kernel_size, .. }: &DeltaShape) -> Result<()> {
    ensure!(
        [key_size, value_size].iter().all(|size| size.is_multiple_of(16) && *size <= 128) && conv_kernel_size <= 8,
        "they take gated delta heads of 16, 32, … 128 values and up to 8 taps, and this model has {key_size}, \
         {value_size} and {conv_kernel_size}"
    );
    Ok(())
}

pub fn state_bytes(shape: &DeltaShape) -> usize {
    let DeltaShape { layers, value_heads, key_size, value_size, conv_kernel_size, .. } = *shape;
    4 * layers * value_heads * ((conv_kernel_size - 1) * (2 * key_size + value_size) + key_size * value_size)
}

/// The maximum number of 32-bit words that a step stages for its spans and saves.
pub fn list_words(capacity: Capacity) -> usize {
    4 * capacity.sequences.min(capacity.tokens) + 2 * capacity.tokens
}

/// Uploads a layer's weights in the layout of the kernel's `DeltaWeights`.
pub fn load(gpu: &Arc<Gpu>, stored: &StoredDelta) -> Result<Buffer> {
    let StoredDelta { convolution, dt_bias, norm, epsilon, .. } = stored;
    let parts = [convolution.values()?, stored.rates()?, dt_bias.values()?, norm.values()?, vec![*epsilon]];
    Buffer::from_slice(gpu, &parts.concat())
}

pub struct States {
    pub shape: DeltaShape,
    values: Buffer,
    /// The device address of two words: the offset and the length of the step's list of spans.
    list: Address,
}

impl States {
    pub fn new(gpu: &Arc<Gpu>, shape: DeltaShape, count: usize) -> Result<Self> {
        Ok(Self { values: Buffer::zeroed(gpu, count * state_bytes(&shape))?, shape, list: 0 })
    }

    pub fn begin(&mut self, queue: &mut Queue, plan: &Plan) -> Result<()> {
        plan.check_recurrences(self.values.bytes / state_bytes(&self.shape))?;
        let mut spans = Vec::new();
        for span in &plan.spans {
            let first_row = span.rows.start as u32;
            let saves: Vec<_> =
                span.recurrence.saves.iter().map(|&(count, id)| [first_row + count as u32, id]).collect();
            spans.push([first_row, span.recurrence.from.unwrap_or(PADDING), queue.list(&saves)?, saves.len() as u32]);
        }
        let list = [queue.list(&spans)?, spans.len() as u32];
        self.list = queue.array(&list, list.len(), 0)?;
        Ok(())
    }

    pub fn run(&self, queue: &mut Queue, layer: usize, weights: &Buffer, input: View, output: View) {
        let (shape, bytes) = (&self.shape, state_bytes(&self.shape));
        assert!(layer < shape.layers && input.width == shape.input_width() && self.list != 0);
        let arguments = [
            queue.lists(),
            self.list,
            weights.address,
            input.address,
            input.stride() as u64,
            self.values.address + (layer * bytes / shape.layers) as u64,
            bytes as u64 / 4,
            output.address,
            output.stride() as u64,
        ];
        let grid = [input.rows.min(256), shape.value_heads];
        // SAFETY: `begin` checked the states, the spans lie in the step's rows, and the width was checked above.
        unsafe { queue.launch(Kernel::GatedDelta, grid, 4 * shape.value_size, &arguments) };
    }
}
