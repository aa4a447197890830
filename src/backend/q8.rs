//! The q8_0 format: blocks of 32 values, each a signed byte times its block's scale.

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

/// The bytes of so many weights, with their scales in f16.
pub fn bytes(weights: usize) -> usize {
    weights + 2 * weights.div_ceil(BLOCK)
}
