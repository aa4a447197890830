//! The recurrent states on the GPU, and the operation of a gated delta layer.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::device::{Buffer, Device};
use super::layer_buffers::LayerBuffers;
use super::ops::{Cost, List, Op, View};
use super::padding::PADDING;
use super::queue::Queue;
use crate::backend::{Capacity, DeltaShape, Plan, StoredDelta};

/// The bytes of one state in one layer.
pub fn layer_state_bytes(shape: &DeltaShape) -> usize {
    let DeltaShape { value_heads, key_size, value_size, conv_kernel_size, .. } = *shape;
    4 * value_heads * ((conv_kernel_size - 1) * (2 * key_size + value_size) + key_size * value_size)
}

/// The maximum number of 32-bit words that a step stages for its spans and saves.
pub fn list_words(capacity: Capacity) -> usize {
    4 * capacity.sequences.min(capacity.tokens) + 2 * capacity.tokens
}

/// Uploads a layer's weights as f32: the convolution, the rates, `dt_bias`, the norm and its epsilon.
pub fn load(device: &Arc<dyn Device>, stored: &StoredDelta) -> Result<Buffer> {
    let StoredDelta { convolution, dt_bias, norm, epsilon, .. } = stored;
    let parts = [convolution.values()?, stored.rates()?, dt_bias.values()?, norm.values()?, vec![*epsilon]];
    Buffer::from_slice(device, &parts.concat())
}

pub struct States {
    pub shape: DeltaShape,
    pub values: LayerBuffers,
    /// The step's spans, and the number of states that they read and write.
    step: Option<(List, usize)>,
}

impl States {
    pub fn new(device: &Arc<dyn Device>, shape: DeltaShape, count: usize) -> Result<Self> {
        Ok(Self {
            values: LayerBuffers::new(device, shape.layers, layer_state_bytes(&shape), count)?,
            shape,
            step: None,
        })
    }

    pub fn begin(&mut self, queue: &mut Queue, plan: &Plan) -> Result<()> {
        plan.check_recurrences(self.values.max_slots)?;
        let read = plan.spans.iter().filter_map(|span| span.recurrence.from);
        let written = plan.spans.iter().flat_map(|span| &span.recurrence.saves).map(|&(_, id)| id);
        self.values.reserve(read.chain(written))?;
        let mut spans = Vec::new();
        for span in &plan.spans {
            let first_row = span.rows.start as u32;
            let saves: Vec<_> =
                span.recurrence.saves.iter().map(|&(count, id)| [first_row + count as u32, id]).collect();
            spans.push([first_row, span.recurrence.from.unwrap_or(PADDING), queue.append(&saves)?, saves.len() as u32]);
        }
        let states: usize =
            plan.spans.iter().map(|span| span.recurrence.from.iter().len() + span.recurrence.saves.len()).sum();
        self.step = Some((queue.list(&spans)?, states));
        Ok(())
    }

    pub fn run(&self, queue: &mut Queue, layer: usize, weights: &Buffer, input: View, output: View) -> Result<()> {
        let (shape, state_bytes) = (&self.shape, self.values.slot_bytes);
        assert!(layer < shape.layers && input.width == shape.input_width());
        let (spans, count) = self.step.context("the step has not begun")?;
        let (weights, states) = (weights.start(), self.values.layer(layer));
        let cost = Cost::bytes(input.bytes() + count * state_bytes + output.bytes());
        // SAFETY: `begin` checked the states, the spans lie in the step's rows, and the width was checked above.
        unsafe { queue.push(Op::GatedDelta { spans, weights, input, states, state_bytes, output }, cost) };
        Ok(())
    }
}
