//! Activations on the device, padded to a few sizes so that steps recur and can be replayed.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::gpu::{Address, Buffer, Gpu};
use crate::backend::device_logits::Download;

/// Marks a row or a query that only pads a step.
pub const PADDING: u32 = u32::MAX;
pub const PADDED_ROWS: [usize; 12] = [16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 1536, 2048];
pub const MAX_GEMM_ROWS: usize = PADDED_ROWS[PADDED_ROWS.len() - 1];

/// Beyond the largest size, rows are a multiple of it and then one of the sizes.
pub fn pad_rows(rows: usize) -> usize {
    let rest = rows % MAX_GEMM_ROWS;
    rows - rest + PADDED_ROWS.into_iter().find(|&size| rest > 0 && size >= rest).unwrap_or(0)
}

pub fn pad_width(width: usize) -> usize {
    width.next_multiple_of(64)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Precision {
    /// The residual, and the results of products.
    #[default]
    F32,
    /// The inputs of products.
    Half,
}

#[derive(Clone, Copy, Default)]
pub struct View {
    pub address: Address,
    /// Padded. Rows of padding hold anything, and no other row depends on them.
    pub rows: usize,
    pub width: usize,
    pub precision: Precision,
}

impl View {
    /// In values.
    pub fn stride(&self) -> usize {
        pad_width(self.width)
    }

    pub fn row_bytes(&self) -> usize {
        self.stride() * if self.precision == Precision::F32 { 4 } else { 2 }
    }

    /// For a kernel that reads this view: panics unless it has been written, with the precision that the kernel
    /// assumes.
    #[track_caller]
    pub fn expect(self, precision: Precision) -> Self {
        assert!(self.address != 0 && self.precision == precision);
        self
    }
}

/// Keeps a buffer for each width, so that the padding of narrow rows stays zero and no queued address goes stale.
#[derive(Default)]
pub struct Activations {
    buffers: Vec<((usize, Precision), Buffer)>,
    pub view: View,
}

impl Activations {
    /// Gives the activations the size and precision of `shape`, whose address is ignored. A new buffer gets room for
    /// `max_rows`, so that only the first step allocates.
    pub fn reshape(&mut self, gpu: &Arc<Gpu>, shape: View, max_rows: usize) -> Result<View> {
        let (layout, bytes) = ((shape.width, shape.precision), shape.rows * shape.row_bytes());
        let (_, buffer) = match self.buffers.iter().find(|(other, buffer)| *other == layout && buffer.bytes >= bytes) {
            Some(entry) => entry,
            None => self.buffers.push_mut((layout, Buffer::zeroed(gpu, bytes.max(max_rows * shape.row_bytes()))?)),
        };
        self.view = View { address: buffer.address, ..shape };
        Ok(self.view)
    }
}

impl Download for Activations {
    fn download(&self, row: usize, logits: &mut [f32]) -> Result<()> {
        tracing::trace!(bytes = size_of_val(logits), "downloaded a whole row");
        let current = self.buffers.iter().map(|(_, buffer)| buffer).find(|buffer| buffer.address == self.view.address);
        current.context("there are no logits")?.read(row * self.view.row_bytes(), logits)
    }
}
