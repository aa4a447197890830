//! Activations on the GPU. Their row count is padded to one of a few sizes, so that steps can reuse CUDA graphs.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::gpu::{Address, Buffer, Gpu};
use crate::backend::device_logits::Download;

/// The sentinel for "none" in the kernels' data. It marks, for example, the rows and queries that only pad a step.
pub const PADDING: u32 = u32::MAX;
pub const PADDED_ROWS: [usize; 12] = [16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 1536, 2048];
pub const MAX_GEMM_ROWS: usize = PADDED_ROWS[PADDED_ROWS.len() - 1];

/// Rounds up to the next of [`PADDED_ROWS`]. A larger count becomes a multiple of [`MAX_GEMM_ROWS`] plus one of those
/// sizes.
pub fn pad_rows(rows: usize) -> usize {
    let rest = rows % MAX_GEMM_ROWS;
    rows - rest + PADDED_ROWS.into_iter().find(|&size| rest > 0 && size >= rest).unwrap_or(0)
}

pub fn pad_width(width: usize) -> usize {
    width.next_multiple_of(64)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Precision {
    /// The precision of the residual and of matmul outputs.
    #[default]
    F32,
    /// The precision of matmul inputs: bf16 or f16.
    Half,
}

/// The address and the shape of a matrix on the GPU.
#[derive(Clone, Copy, Default)]
pub struct View {
    pub address: Address,
    /// The padded row count. Padding rows may hold anything, and no other row depends on them.
    pub rows: usize,
    /// The number of rows that are not padding.
    pub used_rows: usize,
    pub width: usize,
    pub precision: Precision,
}

impl View {
    /// The distance between rows, in elements.
    pub fn stride(&self) -> usize {
        pad_width(self.width)
    }

    pub fn row_bytes(&self) -> usize {
        self.stride() * if self.precision == Precision::F32 { 4 } else { 2 }
    }

    /// Checks a kernel's input: panics unless the view has been written, and has the precision that the kernel assumes.
    #[track_caller]
    pub fn expect(self, precision: Precision) -> Self {
        assert!(self.address != 0 && self.precision == precision);
        self
    }
}

/// A reusable activation matrix. It keeps a separate buffer for each width and precision and frees none, so the padding
/// columns of 16-bit rows stay zero, and addresses in queued launches stay valid.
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
