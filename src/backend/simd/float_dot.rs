//! Multiply-accumulate operations on packed float weights, and the trait for kernels that use them.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::Pod;

use super::{CacheLine, HalfType, LANES, Lanes, Vector};

/// Multiplies activations by cache lines of float weights, with one instruction set and one weight type.
pub trait FloatDot {
    type Vector: Vector;
    /// The activations for one cache line, in the form that [`FloatDot::fma`] reads: two values for 16-bit weights, and
    /// one for f32.
    type Pair: Pod + Send + Sync;

    /// Adds `pairs[r] · lines[p]` to `sums[r][p]`.
    fn fma<const R: usize, const P: usize>(
        sums: &mut [[Self::Vector; P]; R],
        pairs: [&Self::Pair; R],
        lines: [&CacheLine; P],
    );
}

/// A [`FloatDot`] for bf16 or f16 weights.
pub trait Dot: FloatDot {
    const FORMAT: HalfType;

    /// Converts 16 activations to 8 pairs. For bf16 weights, it rounds them with [`Vector::round_to_bf16`].
    fn to_pairs(values: &Lanes, pairs: &mut [Self::Pair; LANES / 2]);
}

/// Multiplies f32 weights, of which a cache line holds one depth.
pub struct F32Dot<V>(PhantomData<V>);

impl<V: Vector> FloatDot for F32Dot<V> {
    type Vector = V;
    type Pair = f32;

    #[inline(always)]
    fn fma<const R: usize, const P: usize>(sums: &mut [[V; P]; R], activations: [&f32; R], lines: [&CacheLine; P]) {
        unrolled!(r, R, {
            unrolled!(p, P, {
                sums[r][p] = V::splat(*activations[r]).mul_add(V::load(bytemuck::cast_ref(lines[p])), sums[r][p]);
            });
        });
    }
}

/// Widens bf16 or f16 weights to f32 in registers, and multiplies in f32. The odd depth of a pair comes first.
/// `IS_ROUNDED` says that the activations are bf16 values.
pub struct WideningDot<V, const IS_BF16: bool, const IS_ROUNDED: bool = IS_BF16>(PhantomData<V>);

impl<V: Vector, const IS_BF16: bool> Dot for WideningDot<V, IS_BF16> {
    const FORMAT: HalfType = if IS_BF16 { HalfType::Bf16 } else { HalfType::F16 };

    #[inline(always)]
    fn to_pairs(values: &Lanes, pairs: &mut [[f32; 2]; LANES / 2]) {
        *pairs = bytemuck::cast(if IS_BF16 { V::load(values).round_to_bf16().lanes() } else { *values });
    }
}

impl<V: Vector, const IS_BF16: bool, const IS_ROUNDED: bool> FloatDot for WideningDot<V, IS_BF16, IS_ROUNDED> {
    type Vector = V;
    type Pair = [f32; 2];

    #[inline(always)]
    fn fma<const R: usize, const P: usize>(sums: &mut [[V; P]; R], pairs: [&[f32; 2]; R], lines: [&CacheLine; P]) {
        Self::fma_half(sums, pairs, lines, 1);
        if const { 8 * R * P >= 5 * V::REGISTERS } {
            // The fence makes the compiler reload the lines. Keeping them in registers would spill accumulators.
            compiler_fence(Ordering::SeqCst);
        }
        Self::fma_half(sums, pairs, lines, 0);
    }
}

impl<V: Vector, const IS_BF16: bool, const IS_ROUNDED: bool> WideningDot<V, IS_BF16, IS_ROUNDED> {
    #[inline(always)]
    fn fma_half<const R: usize, const P: usize>(
        sums: &mut [[V; P]; R],
        pairs: [&[f32; 2]; R],
        lines: [&CacheLine; P],
        half: usize,
    ) {
        let mut weights = [V::splat(0.0); P];
        unrolled!(p, P, {
            weights[p] = if IS_BF16 { V::widen_bf16(lines[p], half) } else { V::widen_f16(lines[p], half) };
        });
        unrolled!(r, R, {
            let activation = V::splat(pairs[r][half]);
            unrolled!(p, P, {
                sums[r][p] = match IS_ROUNDED {
                    true => activation.mul_add_bf16(weights[p], sums[r][p]),
                    false => activation.mul_add(weights[p], sums[r][p]),
                };
            });
        });
    }
}

/// A computation that is compiled once for each instruction set and 16-bit weight type.
pub trait Kernel {
    type Output;

    fn run<D: Dot>(self) -> Self::Output;
}
