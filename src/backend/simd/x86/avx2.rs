//! The AVX2 vectors, with 16 lanes in two registers, and int8 dot products with and without AVX-VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use crate::backend::simd::float_dot::WideningDot;
use crate::backend::simd::{CacheLine, Int8Dot, IntVector, IntegerKernel, Kernel, Lanes, Vector};

#[target_feature(enable = "avx2,fma,f16c,bmi1")]
pub fn run_avx2<const IS_BF16: bool, K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<WideningDot<Avx2, IS_BF16>>()
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run_avx2_integers(kernel: impl IntegerKernel) {
    kernel.run::<Avx2>();
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
pub fn run_avx_vnni(kernel: impl IntegerKernel) {
    kernel.run::<AvxVnni>();
}

#[derive(Clone, Copy)]
struct Avx2([__m256; 2]);

/// Applies an intrinsic to the low halves of its operands and to the high halves.
macro_rules! halves {
    ($intrinsic:expr, $($operand:expr),+) => {
        Self([$intrinsic($($operand.0[0]),+), $intrinsic($($operand.0[1]),+)])
    };
}

impl Vector for Avx2 {
    type Int = Avx2Int;
    const REGISTERS: usize = 8;

    #[inline(always)]
    fn load(lanes: &Lanes) -> Self {
        Self(cast(*lanes))
    }

    #[inline(always)]
    fn lanes(self) -> Lanes {
        cast(self.0)
    }

    intrinsic_methods! {
        fn splat(value: f32) -> Self { Self([_mm256_set1_ps(value); 2]) }
        fn from_integers(words: Avx2Int) -> Self { halves!(_mm256_cvtepi32_ps, words) }
        fn add(self, other: Self) -> Self { halves!(_mm256_add_ps, self, other) }
        fn sub(self, other: Self) -> Self { halves!(_mm256_sub_ps, self, other) }
        fn mul(self, other: Self) -> Self { halves!(_mm256_mul_ps, self, other) }
        fn div(self, other: Self) -> Self { halves!(_mm256_div_ps, self, other) }
        fn max(self, other: Self) -> Self { halves!(_mm256_max_ps, self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { halves!(_mm256_fmadd_ps, self, factor, addend) }
        fn widen_bf16(line: &CacheLine, half: usize) -> Self {
            let [low, high]: [__m256i; 2] = cast(*line);
            let upper = _mm256_set1_epi32(!0xffff);
            Self(cast(match half {
                0 => [_mm256_slli_epi32::<16>(low), _mm256_slli_epi32::<16>(high)],
                _ => [_mm256_and_si256(low, upper), _mm256_and_si256(high, upper)],
            }))
        }
        fn widen_f16(line: &CacheLine, half: usize) -> Self {
            let [low, high] = cast::<_, [[__m128i; 2]; 2]>(*line)[half];
            Self([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
        fn low_bits_as_exponent(self) -> Self {
            let [low, high]: [__m256i; 2] = cast(self.0);
            Self(cast([_mm256_slli_epi32::<23>(low), _mm256_slli_epi32::<23>(high)]))
        }
        fn zero_where_below(self, value: Self, floor: Self) -> Self {
            let below = halves!(_mm256_cmp_ps::<_CMP_LT_OQ>, value, floor);
            halves!(_mm256_andnot_ps, below, self)
        }
        fn mask_above(self, bound: Self) -> u16 {
            let [low, high] = halves!(_mm256_cmp_ps::<_CMP_NLE_UQ>, self, bound).0;
            (_mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8) as u16
        }
    }
}

#[derive(Clone, Copy)]
struct Avx2Int([__m256i; 2]);

impl IntVector for Avx2Int {
    #[inline(always)]
    fn load(line: &CacheLine) -> Self {
        Self(cast(*line))
    }

    #[inline(always)]
    fn line(self) -> CacheLine {
        cast(self.0)
    }

    intrinsic_methods! {
        fn splat(word: u32) -> Self { Self([_mm256_set1_epi32(word as i32); 2]) }
        fn shift_left(self, bits: usize) -> Self { halves!(_mm256_sllv_epi32, self, Self::splat(bits as u32)) }
        fn shift_right(self, bits: usize) -> Self { halves!(_mm256_srlv_epi32, self, Self::splat(bits as u32)) }
        fn and(self, other: Self) -> Self { halves!(_mm256_and_si256, self, other) }
        fn or(self, other: Self) -> Self { halves!(_mm256_or_si256, self, other) }
        fn add(self, other: Self) -> Self { halves!(_mm256_add_epi32, self, other) }
        fn lookup(self, table: &[u8; 16]) -> Self {
            halves!(_mm256_shuffle_epi8, Self([_mm256_broadcastsi128_si256(cast(*table)); 2]), self)
        }
    }
}

/// `maddubs` saturates each sum of two products at 16 bits. To stay within that, 8-bit weights are passed as
/// magnitudes, and their signs are moved to the activations.
impl Int8Dot for Avx2 {
    type Vector = Self;
    /// The signed weights, and their magnitudes.
    type Weights = [(__m256i, __m256i); 2];
    const MAX_ROWS: usize = 4;
    const HAS_I16_SUMS: bool = true;

    intrinsic_methods! {
        fn init_sums(_correction: i32) -> Avx2Int { Avx2Int([_mm256_setzero_si256(); 2]) }
        fn prepare(weights: Avx2Int) -> Self::Weights {
            let offset = _mm256_set1_epi8(i8::MIN);
            let (low, high) = (_mm256_xor_si256(weights.0[0], offset), _mm256_xor_si256(weights.0[1], offset));
            [(low, _mm256_abs_epi8(low)), (high, _mm256_abs_epi8(high))]
        }
        fn dot(mut sums: Avx2Int, weights: Self::Weights, activations: i32) -> Avx2Int {
            for half in 0..2 {
                let signed = _mm256_sign_epi8(_mm256_set1_epi32(activations), weights[half].0);
                let pairs = _mm256_maddubs_epi16(weights[half].1, signed);
                let quads = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                sums.0[half] = in_register(_mm256_add_epi32(sums.0[half], quads));
            }
            sums
        }
        fn dot_low_bit(mut sums: Avx2Int, weights: Avx2Int, activations: i32) -> Avx2Int {
            for half in 0..2 {
                let pairs = _mm256_maddubs_epi16(weights.0[half], _mm256_set1_epi32(activations));
                sums.0[half] = in_register(_mm256_add_epi16(sums.0[half], pairs));
            }
            sums
        }
        fn widen_sums(sums: Avx2Int) -> Avx2Int {
            let ones = _mm256_set1_epi16(1);
            Avx2Int([_mm256_madd_epi16(sums.0[0], ones), _mm256_madd_epi16(sums.0[1], ones)])
        }
    }
}

/// An optimisation barrier that keeps a tile's additions in source order. Without it, the compiler regroups them or
/// loads the activations of all rows first, and runs out of registers.
#[inline]
#[target_feature(enable = "avx")]
fn in_register(mut sums: __m256i) -> __m256i {
    // SAFETY: the assembly contains no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

struct AvxVnni;

impl Int8Dot for AvxVnni {
    type Vector = Avx2;
    type Weights = Avx2Int;
    const MAX_ROWS: usize = 6;

    #[inline(always)]
    fn prepare(weights: Avx2Int) -> Avx2Int {
        weights
    }

    intrinsic_methods! {
        fn dot(sums: Avx2Int, weights: Avx2Int, activations: i32) -> Avx2Int {
            let quad = Avx2Int::splat(activations as u32).0;
            let low = in_register(_mm256_dpbusd_avx_epi32(sums.0[0], weights.0[0], quad[0]));
            Avx2Int([low, in_register(_mm256_dpbusd_avx_epi32(sums.0[1], weights.0[1], quad[1]))])
        }
    }
}
