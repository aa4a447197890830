//! The AVX-512 vectors, with 16 lanes in one register, and the bf16 and VNNI dot products.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use crate::backend::simd::float_dot::WideningDot;
use crate::backend::simd::{
    CacheLine, Dot, FloatDot, HalfType, Int8Dot, IntVector, IntegerKernel, Kernel, LANES, Lanes, Vector,
};

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1")]
pub fn run_avx512<const IS_BF16: bool, K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<WideningDot<Avx512, IS_BF16>>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1,avx512bf16")]
pub fn run_avx512_bf16<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx512Bf16Dot>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub fn run_avx512_vnni(kernel: impl IntegerKernel) {
    kernel.run::<Avx512>();
}

#[derive(Clone, Copy)]
struct Avx512(__m512);

impl Vector for Avx512 {
    type Int = Avx512Int;
    const REGISTERS: usize = 32;

    // Each `transmute` in these methods is between 64-byte types for which any bits are valid.
    intrinsic_methods! {
        fn load(lanes: &Lanes) -> Self { Self(transmute::<Lanes, __m512>(*lanes)) }
        fn lanes(self) -> Lanes { transmute::<__m512, Lanes>(self.0) }
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn from_integers(words: Avx512Int) -> Self { Self(_mm512_cvtepi32_ps(words.0)) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(_mm512_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm512_div_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn widen_bf16(line: &CacheLine, half: usize) -> Self {
            let pairs = _mm512_castps_si512(<Self as Vector>::load(bytemuck::cast_ref(line)).0);
            Self(_mm512_castsi512_ps(match half {
                0 => _mm512_slli_epi32::<16>(pairs),
                _ => _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)),
            }))
        }
        fn widen_f16(line: &CacheLine, half: usize) -> Self {
            Self(_mm512_cvtph_ps(cast::<_, [__m256i; 2]>(*line)[half]))
        }
        fn low_bits_as_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn zero_where_below(self, value: Self, floor: Self) -> Self {
            Self(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(value.0, floor.0), self.0))
        }
        fn mask_above(self, bound: Self) -> u16 { _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(self.0, bound.0) }
    }
}

/// Multiplies two depths in one instruction.
struct Avx512Bf16Dot;

impl Dot for Avx512Bf16Dot {
    const FORMAT: HalfType = HalfType::Bf16;

    #[inline(always)]
    fn to_pairs(values: &Lanes, pairs: &mut [u32; LANES / 2]) {
        let rounded = <Avx512 as Vector>::load(values).round_to_bf16();
        // SAFETY: the type is used only under `run_avx512_bf16`, and any 32 bytes are eight `u32`.
        *pairs = unsafe { transmute::<__m256bh, [u32; 8]>(_mm512_cvtneps_pbh(rounded.0)) };
    }
}

impl FloatDot for Avx512Bf16Dot {
    type Vector = Avx512;
    type Pair = u32;

    #[inline(always)]
    fn fma<const R: usize, const P: usize>(sums: &mut [[Avx512; P]; R], pairs: [&u32; R], lines: [&CacheLine; P]) {
        unrolled!(r, R, {
            unrolled!(p, P, {
                // SAFETY: the type is used only under `run_avx512_bf16`, and any 64 bytes are 32 bf16 values.
                sums[r][p].0 = unsafe {
                    let activations = transmute::<__m512i, __m512bh>(_mm512_set1_epi32(*pairs[r] as i32));
                    _mm512_dpbf16_ps(sums[r][p].0, activations, transmute::<CacheLine, __m512bh>(*lines[p]))
                };
            });
        });
    }
}

#[derive(Clone, Copy)]
struct Avx512Int(__m512i);

impl IntVector for Avx512Int {
    intrinsic_methods! {
        fn load(line: &CacheLine) -> Self { Self(transmute::<CacheLine, __m512i>(*line)) }
        fn line(self) -> CacheLine { transmute::<__m512i, CacheLine>(self.0) }
        fn splat(word: u32) -> Self { Self(_mm512_set1_epi32(word as i32)) }
        fn shift_left(self, bits: usize) -> Self { Self(_mm512_sllv_epi32(self.0, Self::splat(bits as u32).0)) }
        fn shift_right(self, bits: usize) -> Self { Self(_mm512_srlv_epi32(self.0, Self::splat(bits as u32).0)) }
        fn and(self, other: Self) -> Self { Self(_mm512_and_si512(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_si512(self.0, other.0)) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_epi32(self.0, other.0)) }
        fn lookup(self, table: &[u8; 16]) -> Self {
            Self(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), self.0))
        }
    }
}

/// An optimisation barrier that keeps a tile's additions in source order, as `in_register` does for AVX2.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_wide_register(mut sums: __m512i) -> __m512i {
    // SAFETY: the assembly contains no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

impl Int8Dot for Avx512 {
    type Vector = Self;
    type Weights = Avx512Int;
    const MAX_ROWS: usize = 6;

    #[inline(always)]
    fn prepare(weights: Avx512Int) -> Avx512Int {
        weights
    }

    intrinsic_methods! {
        fn dot(sums: Avx512Int, weights: Avx512Int, activations: i32) -> Avx512Int {
            let quad = Avx512Int::splat(activations as u32).0;
            Avx512Int(in_wide_register(_mm512_dpbusd_epi32(sums.0, weights.0, quad)))
        }
    }
}
