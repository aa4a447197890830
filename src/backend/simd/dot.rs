//! The packed form of 16-bit values, and one step of a product with them.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{Pod, Zeroable};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::{LANES, Lanes, Vector};
use crate::backend::DType;

/// One cache line: two consecutive depths of 16 output columns. A run of lines is a *panel*.
///
/// A column stays in its lane, so a product needs no horizontal sum and adds its terms in depth order. That is why
/// neither the tile shape, nor the number of rows, nor the threads can change a bit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine(pub [u16; 2 * LANES]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HalfType {
    Bf16,
    F16,
}

impl HalfType {
    /// `None` for a type that has not 16 bits.
    #[inline(always)]
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::BF16 => Some(Self::Bf16),
            DType::F16 => Some(Self::F16),
            _ => None,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }

    /// Where in its line a column's value at `depth` is. bf16 pairs are adjacent, as the bf16 instructions want them;
    /// f16 values are widened a run at a time.
    #[inline(always)]
    pub fn place(self, column: usize, depth: usize) -> usize {
        match self {
            Self::Bf16 => 2 * column + depth % 2,
            Self::F16 => LANES * (depth % 2) + column,
        }
    }

    #[inline(always)]
    pub fn narrow(self, values: &[f32], bits: &mut [u16]) {
        match self {
            Self::Bf16 => bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
            Self::F16 => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
        }
    }

    pub fn widen(self, bits: u16) -> f32 {
        match self {
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
            Self::F16 => f16::from_bits(bits).to_f32(),
        }
    }

    pub fn largest_finite(self) -> f32 {
        match self {
            Self::Bf16 => bf16::MAX.to_f32(),
            Self::F16 => f16::MAX.to_f32(),
        }
    }
}

/// A way to multiply activations by lines of floats.
pub trait Step {
    type Vector: Vector;
    /// The activations at a line's depths, in the form that [`Step::step`] reads. A 16-bit line has two.
    type Pair: Pod + Send + Sync;

    /// Adds `pairs[r] · lines[p]` to `sums[r][p]`.
    fn step<const R: usize, const P: usize>(
        sums: &mut [[Self::Vector; P]; R],
        pairs: [&Self::Pair; R],
        lines: [&CacheLine; P],
    );
}

/// A [`Step`] for 16-bit values.
pub trait Dot: Step {
    const FORMAT: HalfType;

    /// Writes 16 activations as 8 pairs.
    fn to_pairs(values: &Lanes, pairs: &mut [Self::Pair; LANES / 2]);
}

/// Multiplies lines that hold one depth in f32.
pub struct Float32<V>(PhantomData<V>);

impl<V: Vector> Step for Float32<V> {
    type Vector = V;
    type Pair = f32;

    #[inline(always)]
    fn step<const R: usize, const P: usize>(sums: &mut [[V; P]; R], activations: [&f32; R], lines: [&CacheLine; P]) {
        for r in 0..R {
            for p in 0..P {
                sums[r][p] = V::splat(*activations[r]).mul_add(V::load(bytemuck::cast_ref(lines[p])), sums[r][p]);
            }
        }
    }
}

/// [`HalfType`] as a type.
pub trait Narrow {
    const FORMAT: HalfType;
}

pub struct Bf16;
pub struct F16;

impl Narrow for Bf16 {
    const FORMAT: HalfType = HalfType::Bf16;
}

impl Narrow for F16 {
    const FORMAT: HalfType = HalfType::F16;
}

/// Widens the packed values in registers and multiplies in f32.
pub struct Widening<V, N>(PhantomData<(V, N)>);

impl<V: Vector, N: Narrow> Dot for Widening<V, N> {
    const FORMAT: HalfType = N::FORMAT;

    #[inline(always)]
    fn to_pairs(values: &Lanes, pairs: &mut [[f32; 2]; LANES / 2]) {
        *pairs = bytemuck::cast(*values);
    }
}

impl<V: Vector, N: Narrow> Step for Widening<V, N> {
    type Vector = V;
    type Pair = [f32; 2];

    #[inline(always)]
    fn step<const R: usize, const P: usize>(sums: &mut [[V; P]; R], pairs: [&[f32; 2]; R], lines: [&CacheLine; P]) {
        Self::half_step(sums, pairs, lines, 0);
        if const { R * P >= 20 } {
            // This makes the compiler load the lines again. To keep them in registers, it would spill sums.
            compiler_fence(Ordering::SeqCst);
        }
        Self::half_step(sums, pairs, lines, 1);
    }
}

impl<V: Vector, N: Narrow> Widening<V, N> {
    #[inline(always)]
    fn half_step<const R: usize, const P: usize>(
        sums: &mut [[V; P]; R],
        pairs: [&[f32; 2]; R],
        lines: [&CacheLine; P],
        half: usize,
    ) {
        let mut weights = [V::splat(0.0); P];
        for p in 0..P {
            weights[p] = match N::FORMAT {
                HalfType::Bf16 => V::widen_bf16(lines[p], half),
                HalfType::F16 => V::widen_f16(lines[p], half),
            };
        }
        for r in 0..R {
            let activation = V::splat(pairs[r][half]);
            for p in 0..P {
                sums[r][p] = activation.mul_add(weights[p], sums[r][p]);
            }
        }
    }
}
