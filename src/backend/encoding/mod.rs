//! Encodings: the float types and quantisation schemes of weights. Nothing here depends on a file format or on a back
//! end's layout.

mod quantize;
mod quantized_rows;
#[cfg(test)]
mod tests;

use std::fmt;

pub use quantize::{Q8_BLOCK, quantize, quantize_q8_block};
pub use quantized_rows::{Block, Decode, QuantizedRows};

use super::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// bf16, f16 or f32.
    Float(DType),
    Quantized(Scheme),
}

impl Encoding {
    /// The number of bytes that `weights` weights take, including their scales and offsets.
    pub fn bytes(&self, weights: usize) -> usize {
        match self {
            Self::Float(dtype) => weights * dtype.size_in_bytes(),
            Self::Quantized(scheme) => (weights.div_ceil(scheme.block) * scheme.block_bits()).div_ceil(8),
        }
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self, Self::Quantized(_))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Float(dtype) => dtype.as_str(),
            Self::Quantized(scheme) => scheme.name,
        })
    }
}

/// The maximum number of weights in a block. A wider block in a file is read as several blocks with the same scale.
pub const MAX_BLOCK: usize = 256;

/// A quantisation scheme. A row is divided into blocks, and a block into groups. In the k-quants, ggml calls these
/// super-blocks and blocks. A weight is
///
/// `block scale * group scale * value(code) + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scheme {
    /// The number of bits in a code, which is one quantised weight.
    pub bits: usize,
    pub values: Values,
    /// The number of weights that share a float scale: 32, 64, 128 or 256.
    pub block: usize,
    /// The number of weights that share an integer scale and an integer offset: 16, 32 or the whole block.
    pub group: usize,
    /// The type of a block's scale and offset.
    pub float: DType,
    pub group_scale: Option<GroupScale>,
    pub offset: Offset,
    pub name: &'static str,
}

/// How a code is mapped to its value before scaling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    /// The value is `code - zero`.
    Integer { zero: u8 },
    /// The 4-bit code is an index into a codebook.
    Codebook(&'static [i8; 16]),
    /// The code is an FP8 number with four exponent bits and no infinities.
    E4M3,
}

/// The format of a group's scale: an unsigned integer of `bits` bits, minus `zero`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupScale {
    pub bits: usize,
    pub zero: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offset {
    None,
    /// The offset is the block's float offset.
    Block,
    /// The offset is the block's float offset times the group's unsigned integer of `bits` bits.
    Group {
        bits: usize,
    },
    /// The offset is minus the scale times the group's zero point, which has as many bits as a code.
    ZeroPoint,
}

const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The values of FP4 (E2M1), doubled so that they are integers.
const E2M1_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Scheme {
    pub const Q4_0: Self = Self::symmetric("q4_0", 4, 32, DType::F16);
    pub const Q4_1: Self = Self::Q4_0.with_offset("q4_1", Offset::Block);
    pub const Q5_0: Self = Self::symmetric("q5_0", 5, 32, DType::F16);
    pub const Q5_1: Self = Self::Q5_0.with_offset("q5_1", Offset::Block);
    pub const Q8_0: Self = Self::symmetric("q8_0", 8, 32, DType::F16);
    pub const Q2_K: Self = Self::k_quant("q2_k", 2, 16, 4, 0).with_offset("q2_k", Offset::Group { bits: 4 });
    pub const Q3_K: Self = Self::k_quant("q3_k", 3, 16, 6, 32);
    pub const Q4_K: Self = Self::k_quant("q4_k", 4, 32, 6, 0).with_offset("q4_k", Offset::Group { bits: 6 });
    pub const Q5_K: Self = Self { name: "q5_k", bits: 5, ..Self::Q4_K };
    pub const Q6_K: Self = Self::k_quant("q6_k", 6, 16, 8, 128);
    pub const IQ4_NL: Self = Self { name: "iq4_nl", values: Values::Codebook(&IQ4_VALUES), ..Self::Q4_0 };
    pub const IQ4_XS: Self = Self { values: Values::Codebook(&IQ4_VALUES), ..Self::k_quant("iq4_xs", 4, 32, 6, 32) };
    /// MXFP4's scales are powers of two, which bf16 represents exactly.
    pub const MXFP4: Self =
        Self { name: "mxfp4", values: Values::Codebook(&E2M1_VALUES), float: DType::BF16, ..Self::Q4_0 };

    /// A scheme with one scale for each block, and integer values centred on zero.
    pub const fn symmetric(name: &'static str, bits: usize, block: usize, float: DType) -> Self {
        let values = Values::Integer { zero: 1 << (bits - 1) };
        Self { name, bits, values, block, group: block, float, group_scale: None, offset: Offset::None }
    }

    /// The asymmetric version of this scheme, whose codes are unsigned and count up from `offset`.
    pub const fn with_offset(self, name: &'static str, offset: Offset) -> Self {
        Self { name, offset, values: Values::Integer { zero: 0 }, ..self }
    }

    pub const fn fp8(block: usize, float: DType) -> Self {
        Self { values: Values::E4M3, ..Self::symmetric("fp8", 8, block, float) }
    }

    const fn k_quant(name: &'static str, bits: usize, group: usize, scale_bits: usize, scale_zero: u8) -> Self {
        let group_scale = Some(GroupScale { bits: scale_bits, zero: scale_zero });
        Self { group, group_scale, ..Self::symmetric(name, bits, MAX_BLOCK, DType::F16) }
    }

    /// The number of floats in a block: the scale, and the offset if there is one.
    #[inline(always)]
    pub const fn floats(&self) -> usize {
        if matches!(self.offset, Offset::Block | Offset::Group { .. }) { 2 } else { 1 }
    }

    /// The number of bits in a group's integer scale, and in its integer offset.
    #[inline(always)]
    pub const fn group_bits(&self) -> [usize; 2] {
        let offset = match self.offset {
            Offset::None | Offset::Block => 0,
            Offset::Group { bits } => bits,
            Offset::ZeroPoint => self.bits,
        };
        [if let Some(scale) = self.group_scale { scale.bits } else { 0 }, offset]
    }

    fn block_bits(&self) -> usize {
        let groups = self.block / self.group * self.group_bits().iter().sum::<usize>();
        self.block * self.bits + groups + self.floats() * 8 * self.float.size_in_bytes()
    }
}

impl Values {
    pub fn of(self, code: u8) -> f32 {
        match self {
            Self::Integer { zero } => f32::from(code) - f32::from(zero),
            Self::Codebook(codebook) => codebook[usize::from(code)].into(),
            Self::E4M3 => {
                let (exponent, mantissa) = (code >> 3 & 15, u32::from(code & 7));
                let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
                steps as f32 / if code < 128 { 512.0 } else { -512.0 }
            }
        }
    }
}
