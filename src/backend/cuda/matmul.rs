//! Weight matrices on the GPU, and batch-invariant matmuls: a row's result does not depend on the number of rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::activations::{MAX_GEMM_ROWS, PADDED_ROWS, pad_width};
use super::cublas::Gemm;
use super::gpu::{Address, Buffer, Gpu, Kernel};
use super::queue::Queue;
use crate::backend::{Activation, StoredLinear, StoredTensor, q8};

/// How the parts of a fused matrix lie in memory: as one weight of shape `[outputs, inputs]`, with both dimensions
/// padded with zeros. Only q8_0 stays quantised, with its block scales after all its bytes. Every other encoding is
/// converted to the GPU's 16-bit type.
pub struct WeightLayout<'a> {
    parts: Vec<&'a StoredTensor>,
    inputs: usize,
    outputs: usize,
    is_quantized: bool,
}

impl<'a> WeightLayout<'a> {
    pub fn new(parts: impl IntoIterator<Item = &'a StoredLinear>) -> Self {
        let parts: Vec<_> = parts.into_iter().map(|part| &part.weight).collect();
        let (inputs, outputs) = (parts[0].columns(), parts.iter().map(|part| part.rows()).sum());
        Self { is_quantized: q8::is_uniform(parts.iter().copied()), parts, inputs, outputs }
    }

    fn padded_count(&self) -> usize {
        pad_width(self.inputs) * pad_width(self.outputs)
    }

    /// The size in memory, which is a multiple of 256.
    pub fn bytes(&self) -> usize {
        let count = self.padded_count();
        if self.is_quantized { count + 2 * count / q8::BLOCK } else { 2 * count }
    }

    /// Uploads the weight to the byte `offset` of a zeroed buffer. Returns the address of its scales, or null.
    pub fn upload(&self, gpu: &Gpu, buffer: &Buffer, offset: usize) -> Result<Address> {
        let (stride, scales_offset, mut at) = (pad_width(self.inputs), offset + self.padded_count(), 0);
        for part in &self.parts {
            for slab in part.slabs()? {
                if self.is_quantized {
                    let blocks = q8::read_blocks(&slab)?;
                    let blocks = pad_rows_to(stride / q8::BLOCK, blocks.chunks(self.inputs.div_ceil(q8::BLOCK)));
                    let (scales, bytes): (Vec<_>, Vec<_>) = blocks.into_iter().unzip();
                    buffer.write(offset + at, &bytes)?;
                    buffer.write(scales_offset + 2 * at / q8::BLOCK, &scales)?;
                } else {
                    let bits = slab.read_bits(gpu.half_type)?;
                    buffer.write(offset + 2 * at, &pad_rows_to(stride, bits.chunks(self.inputs)))?;
                }
                at += slab.rows() * stride;
            }
        }
        Ok(if self.is_quantized { buffer.address + scales_offset as u64 } else { 0 })
    }
}

/// A weight in a [`WeightLayout`], and its bias.
pub struct Matrix {
    pub weight: Buffer,
    /// For q8_0, the address of the block scales. Otherwise this is null.
    pub scales: Address,
    pub bias: Option<Buffer>,
    pub inputs: usize,
    pub outputs: usize,
    /// For a fused gate and up projection, the activation of the gate.
    pub activation: Option<Activation>,
}

impl Matrix {
    /// Uploads `parts` as one fused matrix.
    pub fn load(gpu: &Arc<Gpu>, parts: &[StoredLinear]) -> Result<Self> {
        let layout = WeightLayout::new(parts);
        let weight = Buffer::zeroed(gpu, layout.bytes())?;
        let scales = layout.upload(gpu, &weight, 0)?;
        let (mut bias, mut first) = (Vec::<f32>::new(), 0);
        for part in parts {
            if let Some(stored) = &part.bias {
                bias.resize(pad_width(layout.outputs), 0.0);
                bias[first..][..stored.rows()].copy_from_slice(&stored.values()?);
            }
            first += part.weight.rows();
        }
        let bias = (!bias.is_empty()).then(|| Buffer::from_slice(gpu, &bias)).transpose()?;
        Ok(Self { weight, scales, bias, inputs: layout.inputs, outputs: layout.outputs, activation: None })
    }
}

pub fn pad_rows_to<T: Copy + Default>(width: usize, rows: std::slice::Chunks<T>) -> Vec<T> {
    let mut padded = vec![T::default(); rows.len() * width];
    padded.chunks_mut(width).zip(rows).for_each(|(padded, row)| padded[..row.len()].copy_from_slice(row));
    padded
}

/// Which code multiplies 16-bit matrices: cuBLAS, or the kernels in `kernels/matmul.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GemmProvider {
    Cublas,
    Custom,
}

/// # Safety
///
/// The operands must have the sizes that `gemm` states, and must live until the queue has run or been cleared.
pub unsafe fn enqueue(gemm: Gemm, provider: GemmProvider, queue: &mut Queue) {
    // A large GEMM is split by rows, so that every piece has one of the row counts at which cuBLAS was probed.
    for first in (0..gemm.m).step_by(MAX_GEMM_ROWS) {
        let Gemm { weight, scales, k, n, .. } = gemm;
        let (input, output) = (gemm.input + (2 * first * k) as u64, gemm.output + (4 * first * n) as u64);
        let m = MAX_GEMM_ROWS.min(gemm.m - first);
        // With few rows, small tiles give enough thread blocks to fill the GPU. With many, large tiles reuse their
        // loads.
        let (kernel, tile_m, tile_n) = match (m, scales) {
            (..=32, 0) => (Kernel::Matmul16x8, 16, 8),
            (..=256, 0) => (Kernel::Matmul32x32, 32, 32),
            (_, 0) => (Kernel::Matmul64x64, 64, 64),
            (..=32, _) => (Kernel::MatmulQ8_16x8, 16, 8),
            (..=256, _) => (Kernel::MatmulQ8_32x32, 32, 32),
            _ => (Kernel::MatmulQ8_64x32, 64, 32),
        };
        let arguments = [input, weight, scales, output, k as u64, n as u64];
        // SAFETY: the piece lies within the caller's operands, and the padded sizes are multiples of the tile.
        unsafe {
            match provider {
                GemmProvider::Cublas => queue.launch_blas(Gemm { input, output, m, ..gemm }),
                GemmProvider::Custom => queue.launch(kernel, [n / tile_n, m / tile_m], 128, &arguments),
            }
        }
    }
}

/// Maps the `(k, n)` of each of a model's matrices to the maximum number of rows that it is multiplied with.
pub type Shapes = BTreeMap<(usize, usize), usize>;

/// Probes whether cuBLAS is batch-invariant on this GPU: for each shape, a row must get the same bits at every padded
/// row count and at several places in the batch.
pub fn cublas_is_batch_invariant(gpu: &Arc<Gpu>, queue: &mut Queue, shapes: &Shapes) -> Result<bool> {
    let random_bits = |count: usize| {
        let values: Vec<f32> = (0..count).map(|_| rand::random_range(-1.0..1.0)).collect();
        let mut bits = vec![0; count];
        gpu.half_type.narrow(&values, &mut bits);
        bits
    };
    for (&(k, n), &max_rows) in shapes {
        let weight = Buffer::from_slice(gpu, &random_bits(pad_width(1) * k).repeat(n / pad_width(1)))?;
        let input = Buffer::from_slice(gpu, &random_bits(k).repeat(max_rows))?;
        let output = Buffer::zeroed(gpu, 4 * max_rows * n)?;
        let mut first_seen = None;
        for m in PADDED_ROWS.into_iter().filter(|&m| m <= max_rows) {
            let [input, weight, output_address] = [&input, &weight, &output].map(|buffer| buffer.address);
            let gemm = Gemm { input, weight, scales: 0, output: output_address, m, k, n };
            // SAFETY: the three buffers have these sizes, and the queue runs at once.
            unsafe { queue.launch_blas(gemm) };
            queue.run(|| Ok(()))?;
            for row in [0, 1, m / 2, m - 1] {
                let mut bits = vec![0u32; n];
                output.read(4 * row * n, &mut bits)?;
                if *first_seen.get_or_insert_with(|| bits.clone()) != bits {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}
