//! The two 16-bit float types, and their conversions to and from f32.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::LANES;
use crate::backend::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HalfType {
    Bf16,
    F16,
}

impl HalfType {
    /// Returns `None` if `dtype` is neither bf16 nor f16.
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

    /// Returns the index in a cache line of a column's value at `depth`. A column's two bf16 values are adjacent, as
    /// the bf16 dot product instruction requires. The 16 f16 values of one depth are adjacent, so that they can be
    /// widened together.
    #[inline(always)]
    pub fn index(self, column: usize, depth: usize) -> usize {
        match self {
            Self::Bf16 => 2 * column + depth % 2,
            Self::F16 => LANES * (depth % 2) + column,
        }
    }

    /// Rounds f32 values to this type, and writes their bits.
    #[inline(always)]
    pub fn narrow(self, values: &[f32], bits: &mut [u16]) {
        match self {
            Self::Bf16 => bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
            Self::F16 => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
        }
    }

    /// Converts the bits of a value of this type to f32.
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
