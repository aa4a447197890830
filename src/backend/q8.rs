//! The q8_0 format: blocks of 32 values, each a signed byte times its block's scale.

use anyhow::Result;
use half::f16;

use super::Stored;
use super::encoding::{Encoding, Scheme};

pub const BLOCK: usize = 32;

/// A block's scale and bytes. The scale is not finite if a value is not. Fewer than 32 values are padded with zeros.
#[inline(always)]
pub fn quantize(values: &[f32]) -> (f32, [i8; BLOCK]) {
    // Adding this rounds to an integer and leaves it in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    let block = <[f32; BLOCK]>::try_from(values).unwrap_or_else(|_| {
        let mut padded = [0.0; BLOCK];
        padded[..values.len()].copy_from_slice(values);
        padded
    });
    // Magnitudes sort as their bits do, with NaN last.
    let mut largest = 0;
    for value in block {
        largest = largest.max(value.abs().to_bits() as i32);
    }
    let scale = f32::from_bits(largest as u32) / 127.0;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut bytes = [0; BLOCK];
    for (byte, value) in bytes.iter_mut().zip(block) {
        *byte = (value * inverse + ROUNDER).to_bits() as i8;
    }
    (scale, bytes)
}

/// Whether all parts of a matrix are q8_0, with their inputs in the natural order.
pub fn is_uniform<'a>(parts: impl IntoIterator<Item = &'a Stored>) -> bool {
    parts.into_iter().all(|part| part.encoding() == Encoding::Quantized(Scheme::Q8_0) && part.input_order().is_none())
}

/// The blocks of a q8_0 matrix, row after row.
pub fn read_blocks(matrix: &Stored) -> Result<Vec<(f16, [i8; BLOCK])>> {
    let rows = matrix.read_quantized()?;
    let blocks = rows.floats.iter().zip(rows.codes.as_chunks::<BLOCK>().0);
    Ok(blocks.map(|([scale, _], codes)| (f16::from_f32(*scale), codes.map(|code| (code ^ 128) as i8))).collect())
}
