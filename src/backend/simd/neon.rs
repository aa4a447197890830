//! The NEON vectors. Their types are private, so a kernel can get them only from the `run*` functions.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::float_dot::WideningDot;
use super::{CacheLine, Int8Dot, IntVector, IntegerKernel, Kernel, Lanes, Vector};

/// This is safe to call without detection, because every 64-bit Arm CPU has NEON.
pub fn run<const IS_BF16: bool, K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<WideningDot<Neon, IS_BF16>>()
}

#[target_feature(enable = "dotprod")]
pub fn run_dot_product(kernel: impl IntegerKernel) {
    kernel.run::<NeonInt8Dot<true>>();
}

pub fn run_integers(kernel: impl IntegerKernel) {
    kernel.run::<NeonInt8Dot<false>>();
}

#[derive(Clone, Copy)]
struct Neon([float32x4_t; 4]);

/// Builds an array by evaluating an expression for each of a vector's four registers.
macro_rules! quarters {
    (|$at:ident| $value:expr) => {
        quarters!($at, $value, 0 1 2 3)
    };
    ($at:ident, $value:expr, $($index:literal)*) => {
        [$({ let $at = $index; $value }),*]
    };
}

impl Vector for Neon {
    type Int = NeonInt;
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
        fn splat(value: f32) -> Self { Self([vdupq_n_f32(value); 4]) }
        fn from_integers(words: NeonInt) -> Self { Self(quarters!(|at| vcvtq_f32_s32(cast(words.0[at])))) }
        fn add(self, other: Self) -> Self { Self(quarters!(|at| vaddq_f32(self.0[at], other.0[at]))) }
        fn sub(self, other: Self) -> Self { Self(quarters!(|at| vsubq_f32(self.0[at], other.0[at]))) }
        fn mul(self, other: Self) -> Self { Self(quarters!(|at| vmulq_f32(self.0[at], other.0[at]))) }
        fn div(self, other: Self) -> Self { Self(quarters!(|at| vdivq_f32(self.0[at], other.0[at]))) }
        fn max(self, other: Self) -> Self {
            Self(quarters!(|at| vbslq_f32(vcgtq_f32(self.0[at], other.0[at]), self.0[at], other.0[at])))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(quarters!(|at| vfmaq_f32(addend.0[at], self.0[at], factor.0[at])))
        }
        fn widen_bf16(line: &CacheLine, half: usize) -> Self {
            let pairs: [uint32x4_t; 4] = cast(*line);
            Self(cast(match half {
                0 => quarters!(|at| vshlq_n_u32::<16>(pairs[at])),
                _ => quarters!(|at| vandq_u32(pairs[at], vdupq_n_u32(!0xffff))),
            }))
        }
        fn widen_f16(line: &CacheLine, half: usize) -> Self {
            let fours = cast::<_, [[uint16x4_t; 4]; 2]>(*line)[half];
            Self(quarters!(|at| {
                let wide: float32x4_t;
                asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) fours[at], options(pure, nomem, nostack));
                wide
            }))
        }
        fn low_bits_as_exponent(self) -> Self { Self(quarters!(|at| cast(vshlq_n_u32::<23>(cast(self.0[at]))))) }
        fn zero_where_below(self, value: Self, floor: Self) -> Self {
            Self(quarters!(|at| cast(vbicq_u32(cast(self.0[at]), vcltq_f32(value.0[at], floor.0[at])))))
        }
        fn mask_above(self, bound: Self) -> u16 {
            const LANE_BITS: [u32; 16] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768];
            let bits: [uint32x4_t; 4] = cast(LANE_BITS);
            let [a, b, c, d] = quarters!(|at| vbicq_u32(bits[at], vcleq_f32(self.0[at], bound.0[at])));
            vaddvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d))) as u16
        }
    }
}

#[derive(Clone, Copy)]
struct NeonInt([uint32x4_t; 4]);

impl IntVector for NeonInt {
    #[inline(always)]
    fn load(line: &CacheLine) -> Self {
        Self(cast(*line))
    }

    #[inline(always)]
    fn line(self) -> CacheLine {
        cast(self.0)
    }

    intrinsic_methods! {
        fn splat(word: u32) -> Self { Self([vdupq_n_u32(word); 4]) }
        fn shift_left(self, bits: usize) -> Self {
            Self(quarters!(|at| vshlq_u32(self.0[at], vdupq_n_s32(bits as i32))))
        }
        fn shift_right(self, bits: usize) -> Self {
            Self(quarters!(|at| vshlq_u32(self.0[at], vdupq_n_s32(-(bits as i32)))))
        }
        fn and(self, other: Self) -> Self { Self(quarters!(|at| vandq_u32(self.0[at], other.0[at]))) }
        fn or(self, other: Self) -> Self { Self(quarters!(|at| vorrq_u32(self.0[at], other.0[at]))) }
        fn add(self, other: Self) -> Self { Self(quarters!(|at| vaddq_u32(self.0[at], other.0[at]))) }
        fn lookup(self, table: &[u8; 16]) -> Self {
            Self(quarters!(|at| cast(vqtbl1q_u8(cast(*table), cast(self.0[at])))))
        }
    }
}

/// Multiplies with `sdot` if `HAS_DOT_PRODUCT`, and otherwise with widening multiplies. Both take signed weights, so
/// low-bit unsigned weights need no conversion.
struct NeonInt8Dot<const HAS_DOT_PRODUCT: bool>;

impl<const HAS_DOT_PRODUCT: bool> Int8Dot for NeonInt8Dot<HAS_DOT_PRODUCT> {
    type Vector = Neon;
    type Weights = NeonInt;
    const MAX_ROWS: usize = if HAS_DOT_PRODUCT { 6 } else { 4 };

    #[inline(always)]
    fn dot(sums: NeonInt, weights: NeonInt, activations: i32) -> NeonInt {
        Self::dot_low_bit(sums, weights, activations)
    }

    intrinsic_methods! {
        fn init_sums(_correction: i32) -> NeonInt { NeonInt([vdupq_n_u32(0); 4]) }
        fn prepare(weights: NeonInt) -> NeonInt {
            NeonInt(quarters!(|at| veorq_u32(weights.0[at], vdupq_n_u32(0x8080_8080))))
        }
        fn dot_low_bit(sums: NeonInt, weights: NeonInt, activations: i32) -> NeonInt {
            let quad = vdupq_n_s32(activations);
            NeonInt(quarters!(|at| {
                let (sums, weights): (int32x4_t, int8x16_t) = (cast(sums.0[at]), cast(weights.0[at]));
                cast(if HAS_DOT_PRODUCT {
                    signed_dot(sums, weights, quad)
                } else {
                    // No activation is -128, so a sum of two products fits in 16 bits.
                    let low = vmull_s8(vget_low_s8(weights), vget_low_s8(cast(quad)));
                    vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, cast(quad))))
                })
            }))
        }
    }
}

/// The `sdot` instruction, for which stable Rust has no intrinsic.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, weights: int8x16_t, activations: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers, and this function enables the feature that it needs.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) weights, in(vreg) activations, options(pure, nomem, nostack)
        );
    }
    sums
}
