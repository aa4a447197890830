//! Activations on the GPU, whose buffers are kept from step to step.

use anyhow::{Context, Result};

use super::device::Buffer;
use super::ops::{Precision, View};
use super::padding::{ROW_MULTIPLE, pad_rows};
use super::queue::Queue;
use crate::backend::device_logits::Download;

/// A reusable activation matrix. It keeps a separate buffer for each width and precision and frees none, so the padding
/// columns of 16-bit rows stay zero, and queued operations stay valid.
#[derive(Default)]
pub struct Activations {
    buffers: Vec<((usize, Precision), Buffer)>,
    pub view: View,
    /// The number of rows that are not padding.
    pub used_rows: usize,
}

impl Activations {
    /// Gives the activations a row for each of `used_rows` tokens, and padding.
    pub fn reshape(&mut self, queue: &Queue, used_rows: usize, width: usize, precision: Precision) -> Result<View> {
        self.used_rows = used_rows;
        self.reshape_like(queue, View { rows: pad_rows(used_rows), width, precision, ..self.view }, queue.limits.rows)
    }

    /// Gives the activations the size and precision of `shape`. A new buffer gets room for `max_rows`, so that only the
    /// first step allocates.
    pub fn reshape_like(&mut self, queue: &Queue, shape: View, max_rows: usize) -> Result<View> {
        let layout = (shape.width, shape.precision);
        let (_, buffer) = match self.buffers.iter().find(|(other, old)| *other == layout && old.bytes >= shape.bytes())
        {
            Some(entry) => entry,
            None => {
                let bytes = max_rows.max(shape.rows).next_multiple_of(ROW_MULTIPLE) * shape.row_bytes();
                self.buffers.push_mut((layout, Buffer::zeroed(&queue.device, bytes)?))
            }
        };
        self.view = View { at: buffer.start(), ..shape };
        Ok(self.view)
    }

    /// Checks an operation's input: panics unless it has been written, and has the precision that the kernel assumes.
    #[track_caller]
    pub fn expect(&self, precision: Precision) -> View {
        assert!(!self.buffers.is_empty() && self.view.precision == precision);
        self.view
    }

    /// Copies the f32 rows that are not padding to the host.
    pub fn read_rows(&self) -> Result<Vec<f32>> {
        let view = self.expect(Precision::F32);
        let mut padded = vec![0.0; self.used_rows * view.stride()];
        self.current()?.read(0, &mut padded)?;
        Ok(Vec::from_iter(padded.chunks(view.stride()).map(|row| &row[..view.width])).concat())
    }

    fn current(&self) -> Result<&Buffer> {
        let mut buffers = self.buffers.iter().map(|(_, buffer)| buffer);
        buffers.find(|buffer| buffer.start() == self.view.at).context("the rows have not been computed")
    }
}

impl Download for Activations {
    fn download(&self, row: usize, logits: &mut [f32]) -> Result<()> {
        tracing::trace!(bytes = size_of_val(logits), "downloaded a whole row");
        self.current()?.read(row * self.view.row_bytes(), logits)
    }
}
