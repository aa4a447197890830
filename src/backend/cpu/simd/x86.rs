//! AVX2 and AVX-512 vectors. Their types are private, so only the `run_*` functions can give them to a kernel.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use bytemuck::cast;

use super::dot::{Narrow, Widening};
use super::{Dot, Format, IntegerKernel, Integers, Kernel, LANES, Lanes, Line, Step, Vector, Words};

/// The vendor's name starts in this register.
pub static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("bmi1")
}

pub fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

pub fn has_avx_vnni() -> bool {
    has_avx2() && is_x86_feature_detected!("avxvnni")
}

pub fn has_avx512_vnni() -> bool {
    has_avx512() && is_x86_feature_detected!("avx512vnni")
}

pub fn has_avx512_bf16() -> bool {
    has_avx512_vnni() && is_x86_feature_detected!("avx512bf16")
}

#[target_feature(enable = "avx2,fma,f16c,bmi1")]
pub fn run_avx2<N: Narrow, K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Widening<Avx2, N>>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1")]
pub fn run_avx512<N: Narrow, K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Widening<Avx512, N>>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1,avx512bf16")]
pub fn run_avx512_bf16<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<NativeBf16>()
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run_avx2_integers(kernel: impl IntegerKernel) {
    kernel.run::<Avx2>();
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
pub fn run_avx_vnni(kernel: impl IntegerKernel) {
    kernel.run::<AvxVnni>();
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub fn run_avx512_vnni(kernel: impl IntegerKernel) {
    kernel.run::<Avx512>();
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
    type Words = Avx2Words;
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
        fn from_integers(words: Avx2Words) -> Self { halves!(_mm256_cvtepi32_ps, words) }
        fn add(self, other: Self) -> Self { halves!(_mm256_add_ps, self, other) }
        fn sub(self, other: Self) -> Self { halves!(_mm256_sub_ps, self, other) }
        fn mul(self, other: Self) -> Self { halves!(_mm256_mul_ps, self, other) }
        fn div(self, other: Self) -> Self { halves!(_mm256_div_ps, self, other) }
        fn max(self, other: Self) -> Self { halves!(_mm256_max_ps, self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { halves!(_mm256_fmadd_ps, self, factor, addend) }
        fn widen_bf16(line: &Line, half: usize) -> Self {
            let [low, high]: [__m256i; 2] = cast(*line);
            let upper = _mm256_set1_epi32(!0xffff);
            Self(cast(match half {
                0 => [_mm256_slli_epi32::<16>(low), _mm256_slli_epi32::<16>(high)],
                _ => [_mm256_and_si256(low, upper), _mm256_and_si256(high, upper)],
            }))
        }
        fn widen_f16(line: &Line, half: usize) -> Self {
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
        fn exceeds(self, bound: Self) -> u16 {
            let [low, high] = halves!(_mm256_cmp_ps::<_CMP_NLE_UQ>, self, bound).0;
            (_mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8) as u16
        }
    }
}

#[derive(Clone, Copy)]
struct Avx512(__m512);

impl Vector for Avx512 {
    type Words = Avx512Words;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn load(lanes: &Lanes) -> Self {
        // SAFETY: any 16 `f32` are a vector.
        Self(unsafe { transmute::<Lanes, __m512>(*lanes) })
    }

    #[inline(always)]
    fn lanes(self) -> Lanes {
        // SAFETY: a vector is 16 `f32`.
        unsafe { transmute::<__m512, Lanes>(self.0) }
    }

    intrinsic_methods! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn from_integers(words: Avx512Words) -> Self { Self(_mm512_cvtepi32_ps(words.0)) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(_mm512_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm512_div_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn widen_bf16(line: &Line, half: usize) -> Self {
            let pairs = _mm512_castps_si512(<Self as Vector>::load(bytemuck::cast_ref(line)).0);
            Self(_mm512_castsi512_ps(match half {
                0 => _mm512_slli_epi32::<16>(pairs),
                _ => _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)),
            }))
        }
        fn widen_f16(line: &Line, half: usize) -> Self { Self(_mm512_cvtph_ps(cast::<_, [__m256i; 2]>(*line)[half])) }
        fn low_bits_as_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn zero_where_below(self, value: Self, floor: Self) -> Self {
            Self(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(value.0, floor.0), self.0))
        }
        fn exceeds(self, bound: Self) -> u16 { _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(self.0, bound.0) }
    }
}

/// Rounds activations to bf16 and multiplies two depths in one instruction.
struct NativeBf16;

impl Dot for NativeBf16 {
    const FORMAT: Format = Format::Bf16;

    #[inline(always)]
    fn to_pairs(values: &Lanes, pairs: &mut [u32; LANES / 2]) {
        // SAFETY: the type is used only under `run_avx512_bf16`, and any 32 bytes are eight `u32`.
        *pairs = unsafe { transmute::<__m256bh, [u32; 8]>(_mm512_cvtneps_pbh(<Avx512 as Vector>::load(values).0)) };
    }
}

impl Step for NativeBf16 {
    type Vector = Avx512;
    type Pair = u32;

    #[inline(always)]
    fn step<const R: usize, const P: usize>(sums: &mut [[Avx512; P]; R], pairs: [&u32; R], lines: [&Line; P]) {
        for r in 0..R {
            for p in 0..P {
                // SAFETY: the type is used only under `run_avx512_bf16`, and any 64 bytes are 32 bf16 values.
                sums[r][p].0 = unsafe {
                    let activations = transmute::<__m512i, __m512bh>(_mm512_set1_epi32(*pairs[r] as i32));
                    _mm512_dpbf16_ps(sums[r][p].0, activations, transmute::<Line, __m512bh>(*lines[p]))
                };
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Avx2Words([__m256i; 2]);

impl Words for Avx2Words {
    #[inline(always)]
    fn load(line: &Line) -> Self {
        Self(cast(*line))
    }

    #[inline(always)]
    fn line(self) -> Line {
        cast(self.0)
    }

    intrinsic_methods! {
        fn splat(word: u32) -> Self { Self([_mm256_set1_epi32(word as i32); 2]) }
        fn shift_left(self, bits: usize) -> Self { halves!(_mm256_sllv_epi32, self, Self::splat(bits as u32)) }
        fn shift_right(self, bits: usize) -> Self { halves!(_mm256_srlv_epi32, self, Self::splat(bits as u32)) }
        fn and(self, other: Self) -> Self { halves!(_mm256_and_si256, self, other) }
        fn or(self, other: Self) -> Self { halves!(_mm256_or_si256, self, other) }
        fn add(self, other: Self) -> Self { halves!(_mm256_add_epi32, self, other) }
        fn look_up(self, table: &[u8; 16]) -> Self {
            halves!(_mm256_shuffle_epi8, Self([_mm256_broadcastsi128_si256(cast(*table)); 2]), self)
        }
    }
}

#[derive(Clone, Copy)]
struct Avx512Words(__m512i);

impl Words for Avx512Words {
    intrinsic_methods! {
        fn load(line: &Line) -> Self { Self(transmute::<Line, __m512i>(*line)) }
        fn line(self) -> Line { transmute::<__m512i, Line>(self.0) }
        fn splat(word: u32) -> Self { Self(_mm512_set1_epi32(word as i32)) }
        fn shift_left(self, bits: usize) -> Self { Self(_mm512_sllv_epi32(self.0, Self::splat(bits as u32).0)) }
        fn shift_right(self, bits: usize) -> Self { Self(_mm512_srlv_epi32(self.0, Self::splat(bits as u32).0)) }
        fn and(self, other: Self) -> Self { Self(_mm512_and_si512(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_si512(self.0, other.0)) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_epi32(self.0, other.0)) }
        fn look_up(self, table: &[u8; 16]) -> Self {
            Self(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), self.0))
        }
    }
}

/// Sums of two products must fit 16 bits, so 8-bit weights go in as magnitudes and pass their signs to the activations.
impl Integers for Avx2 {
    type Vector = Self;
    /// The signed weights, and their magnitudes.
    type Weights = [(__m256i, __m256i); 2];
    const ROWS: usize = 4;
    const HAS_SHORT_SUMS: bool = true;

    intrinsic_methods! {
        fn start(_correction: i32) -> Avx2Words { Avx2Words([_mm256_setzero_si256(); 2]) }
        fn prepare(weights: Avx2Words) -> Self::Weights {
            let offset = _mm256_set1_epi8(i8::MIN);
            let (low, high) = (_mm256_xor_si256(weights.0[0], offset), _mm256_xor_si256(weights.0[1], offset));
            [(low, _mm256_abs_epi8(low)), (high, _mm256_abs_epi8(high))]
        }
        fn add(mut sums: Avx2Words, weights: Self::Weights, activations: i32) -> Avx2Words {
            for half in 0..2 {
                let signed = _mm256_sign_epi8(_mm256_set1_epi32(activations), weights[half].0);
                let pairs = _mm256_maddubs_epi16(weights[half].1, signed);
                let quads = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                sums.0[half] = in_register(_mm256_add_epi32(sums.0[half], quads));
            }
            sums
        }
        fn add_small(mut sums: Avx2Words, weights: Avx2Words, activations: i32) -> Avx2Words {
            for half in 0..2 {
                let pairs = _mm256_maddubs_epi16(weights.0[half], _mm256_set1_epi32(activations));
                sums.0[half] = in_register(_mm256_add_epi16(sums.0[half], pairs));
            }
            sums
        }
        fn finish_small(sums: Avx2Words) -> Avx2Words {
            let ones = _mm256_set1_epi16(1);
            Avx2Words([_mm256_madd_epi16(sums.0[0], ones), _mm256_madd_epi16(sums.0[1], ones)])
        }
    }
}

/// Keeps a tile's additions in the order in which they are written. Otherwise the compiler regroups them, or loads the
/// activations of all rows first, and runs out of registers.
#[inline]
#[target_feature(enable = "avx")]
fn in_register(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

#[inline]
#[target_feature(enable = "avx512f")]
fn in_wide_register(mut sums: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

/// VNNI adds four products of any unsigned weights to a 32-bit sum.
macro_rules! vnni_methods {
    ($words:ident, |$sums:ident, $weights:ident, $four:ident| $product:expr) => {
        type Weights = $words;

        #[inline(always)]
        fn start(correction: i32) -> $words {
            $words::splat(correction as u32)
        }

        #[inline(always)]
        fn prepare(weights: $words) -> $words {
            weights
        }

        #[inline(always)]
        fn add_small(sums: $words, weights: $words, activations: i32) -> $words {
            <Self as Integers>::add(sums, weights, activations)
        }

        intrinsic_methods! {
            fn add(sums: $words, weights: $words, activations: i32) -> $words {
                let ($sums, $weights, $four) = (sums.0, weights.0, $words::splat(activations as u32).0);
                $words($product)
            }
        }
    };
}

struct AvxVnni;

impl Integers for AvxVnni {
    type Vector = Avx2;
    const ROWS: usize = 6;

    vnni_methods!(Avx2Words, |sums, weights, four| [
        in_register(_mm256_dpbusd_avx_epi32(sums[0], weights[0], four[0])),
        in_register(_mm256_dpbusd_avx_epi32(sums[1], weights[1], four[1])),
    ]);
}

impl Integers for Avx512 {
    type Vector = Self;
    const ROWS: usize = 6;

    vnni_methods!(Avx512Words, |sums, weights, four| in_wide_register(_mm512_dpbusd_epi32(sums, weights, four)));
}
