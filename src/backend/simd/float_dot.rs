//! The packed form of 16-bit values, and one step of a product with them.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::Pod;

use super::{CacheLine, HalfType, LANES, Lanes, Vector};

/// A way to multiply activations by lines of floats.
pub trait FloatDot {
    type Vector: Vector;
    /// The activations at a line's depths, in the form that [`FloatDot::fma`] reads. A 16-bit line has two.
    type Pair: Pod + Send + Sync;

    /// Adds `pairs[r] · lines[p]` to `sums[r][p]`.
    fn fma<const R: usize, const P: usize>(
        sums: &mut [[Self::Vector; P]; R],
        pairs: [&Self::Pair; R],
        lines: [&CacheLine; P],
    );
}

/// A [`FloatDot`] for 16-bit values.
pub trait Dot: FloatDot {
    const FORMAT: HalfType;

    /// Writes 16 activations as 8 pairs.
    fn to_pairs(values: &Lanes, pairs: &mut [Self::Pair; LANES / 2]);
}

/// Multiplies lines that hold one depth in f32.
pub struct F32Dot<V>(PhantomData<V>);

impl<V: Vector> FloatDot for F32Dot<V> {
    type Vector = V;
    type Pair = f32;

    #[inline(always)]
    fn fma<const R: usize, const P: usize>(sums: &mut [[V; P]; R], activations: [&f32; R], lines: [&CacheLine; P]) {
        for r in 0..R {
            for p in 0..P {
                sums[r][p] = V::splat(*activations[r]).mul_add(V::load(bytemuck::cast_ref(lines[p])), sums[r][p]);
            }
        }
    }
}

/// Widens the packed values in registers and multiplies in f32.
pub struct WideningDot<V, const IS_BF16: bool>(PhantomData<V>);

impl<V: Vector, const IS_BF16: bool> Dot for WideningDot<V, IS_BF16> {
    const FORMAT: HalfType = if IS_BF16 { HalfType::Bf16 } else { HalfType::F16 };

    #[inline(always)]
    fn to_pairs(values: &Lanes, pairs: &mut [[f32; 2]; LANES / 2]) {
        *pairs = bytemuck::cast(*values);
    }
}

impl<V: Vector, const IS_BF16: bool> FloatDot for WideningDot<V, IS_BF16> {
    type Vector = V;
    type Pair = [f32; 2];

    #[inline(always)]
    fn fma<const R: usize, const P: usize>(sums: &mut [[V; P]; R], pairs: [&[f32; 2]; R], lines: [&CacheLine; P]) {
        Self::fma_half(sums, pairs, lines, 0);
        if const { R * P >= 20 } {
            // This makes the compiler load the lines again. To keep them in registers, it would spill sums.
            compiler_fence(Ordering::SeqCst);
        }
        Self::fma_half(sums, pairs, lines, 1);
    }
}

impl<V: Vector, const IS_BF16: bool> WideningDot<V, IS_BF16> {
    #[inline(always)]
    fn fma_half<const R: usize, const P: usize>(
        sums: &mut [[V; P]; R],
        pairs: [&[f32; 2]; R],
        lines: [&CacheLine; P],
        half: usize,
    ) {
        let mut weights = [V::splat(0.0); P];
        for p in 0..P {
            weights[p] = if IS_BF16 { V::widen_bf16(lines[p], half) } else { V::widen_f16(lines[p], half) };
        }
        for r in 0..R {
            let activation = V::splat(pairs[r][half]);
            for p in 0..P {
                sums[r][p] = activation.mul_add(weights[p], sums[r][p]);
            }
        }
    }
}

/// Work that is compiled once for each instruction set and weight format.
pub trait Kernel {
    type Output;

    fn run<D: Dot>(self) -> Self::Output;
}
