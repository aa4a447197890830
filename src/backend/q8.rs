//! ggml's q8_0 format: blocks of 32 values, where each value is a signed byte times the block's scale.

use anyhow::Result;
use half::f16;

use super::StoredTensor;
use super::encoding::{Encoding, Scheme};
pub use super::encoding::{Q8_BLOCK as BLOCK, quantize_q8_block as quantize};

/// Whether all parts of a fused matrix are q8_0, and none has permuted inputs.
pub fn is_uniform<'a>(parts: impl IntoIterator<Item = &'a StoredTensor>) -> bool {
    parts.into_iter().all(|part| part.encoding() == Encoding::Quantized(Scheme::Q8_0) && part.input_order().is_none())
}

/// Reads the scale and the bytes of every block of a q8_0 matrix, in row-major order.
pub fn read_blocks(matrix: &StoredTensor) -> Result<Vec<(f16, [i8; BLOCK])>> {
    let rows = matrix.read_quantized()?;
    let blocks = rows.floats.iter().zip(rows.codes.as_chunks::<BLOCK>().0);
    Ok(blocks.map(|([scale, _], codes)| (f16::from_f32(*scale), codes.map(|code| (code ^ 128) as i8))).collect())
}
