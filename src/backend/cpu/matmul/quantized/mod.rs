//! The matmul for quantised weights.
//!
//! Integer codes are multiplied by activations that are quantised to q8_0. The result is batch-invariant: each row is
//! quantised alone, the sum over a group is an exact integer, and the groups are scaled and added in depth order.
//!
//! A single row is memory-bound, so `gemv` unpacks codes and scales in registers. In `gemm`, several rows share one
//! unpacking into bytes and f32 scales.

mod activations;
mod codes;
mod fp8;
mod gemm;
mod gemv;
mod int8_microkernel;
mod layout;
mod packing;
mod scales;
#[cfg(test)]
mod tests;

pub use activations::QuantizedInput;
pub use fp8::multiply_fp8;
use gemv::{Gemv, StaticLayout};
use int8_microkernel::ConstParams;
pub use layout::Layout;

use super::gemm_loop::GemmTask;
use crate::backend::encoding::Scheme;
use crate::backend::simd::Isa;

/// Runs one task with integer codes, choosing the kernel that is compiled for their layout.
pub fn multiply(isa: Isa, layout: &Layout, input: &QuantizedInput, task: GemmTask) {
    // Decoding the scales is a third of a GEMV's work, so each GGUF type has a GEMV with its layout compiled in.
    macro_rules! static_layouts {
        ($($scheme:ident)*) => {$(
            if task.rows == 1 && layout.scheme == Scheme::$scheme {
                const LAYOUT: Layout = Layout::new(Scheme::$scheme);
                struct Compiled;
                impl StaticLayout for Compiled {
                    const LAYOUT: Option<Layout> = Some(LAYOUT);
                }
                type Params = ConstParams<{ LAYOUT.weight_bits() }, { LAYOUT.group() }, { LAYOUT.has_offsets() }>;
                return isa.run_integers(Gemv::<Params, Compiled, { LAYOUT.scheme.bits }>::new(layout, input, task));
            }
        )*};
    }
    static_layouts!(Q4_K Q6_K Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q5_K Q3_K Q2_K IQ4_XS IQ4_NL MXFP4);

    macro_rules! kernels {
        ($($bits:literal, $group:literal, $has_offsets:literal $(, one row: $code_bits:literal)?;)*) => {
            match (layout.weight_bits(), layout.group(), layout.has_offsets()) {
                $(($bits, $group, $has_offsets) => {
                    type Params = ConstParams<$bits, $group, $has_offsets>;
                    $(if task.rows == 1 && layout.scheme.bits == $code_bits {
                        return isa.run_integers(Gemv::<Params, (), $code_bits>::new(layout, input, task));
                    })?
                    gemm::multiply::<Params>(isa, layout, input, task)
                })*
                _ => unreachable!("no kernel takes {:?}", layout.scheme),
            }
        };
    }
    // Each line has the weight bits, the group size, whether there are offsets, and the code bits of its GEMV, if any.
    kernels! {
        4, 16, true;
        6, 16, false;
        4, 32, true, one row: 4;
        5, 32, false, one row: 4;
        5, 32, true;
        8, 32, false, one row: 8;
        8, 32, true, one row: 8;
    }
}
