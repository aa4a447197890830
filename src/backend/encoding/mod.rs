//! How a matrix's weights are stored. Nothing here knows a file format or a back end's layout.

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
    /// The bytes of so many weights, with their scales.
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

/// The most weights in a block. A file's wider blocks are read as several with the same scale.
pub const LARGEST_BLOCK: usize = 256;

/// A quantisation type. A row is cut into blocks and a block into groups, and a weight is
///
/// `block scale * group scale * value(code) + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scheme {
    /// The bits of a code.
    pub bits: usize,
    pub values: Values,
    /// The weights that share a float scale: 32, 64, 128 or 256.
    pub block: usize,
    /// The weights that share an integer scale and an integer offset: 16, 32 or the whole block.
    pub group: usize,
    /// The type of a block's scale and offset.
    pub float: DType,
    pub group_scale: Option<GroupScale>,
    pub offset: Offset,
    pub name: &'static str,
}

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    /// `code - zero`.
    Integer { zero: u8 },
    /// An entry of a code book, for codes of 4 bits.
    Book(&'static [i8; 16]),
    /// An 8-bit float with four bits of exponent and no infinities.
    E4M3,
}

/// An unsigned integer of so many bits, less `zero`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupScale {
    pub bits: usize,
    pub zero: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offset {
    None,
    /// The block's float.
    Block,
    /// The block's float times the group's unsigned integer of so many bits.
    Group {
        bits: usize,
    },
    /// Minus the scale times the group's zero point, which has the bits of a code.
    ZeroPoint,
}

const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of E2M1, which makes them integers.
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
    pub const IQ4_NL: Self = Self { name: "iq4_nl", values: Values::Book(&IQ4_VALUES), ..Self::Q4_0 };
    pub const IQ4_XS: Self = Self { values: Values::Book(&IQ4_VALUES), ..Self::k_quant("iq4_xs", 4, 32, 6, 32) };
    /// Its scales are powers of two, which bf16 holds exactly.
    pub const MXFP4: Self =
        Self { name: "mxfp4", values: Values::Book(&E2M1_VALUES), float: DType::BF16, ..Self::Q4_0 };

    /// One scale for each block, and integers around zero.
    pub const fn symmetric(name: &'static str, bits: usize, block: usize, float: DType) -> Self {
        let values = Values::Integer { zero: 1 << (bits - 1) };
        Self { name, bits, values, block, group: block, float, group_scale: None, offset: Offset::None }
    }

    /// The same, with codes that count up from an offset.
    pub const fn with_offset(self, name: &'static str, offset: Offset) -> Self {
        Self { name, offset, values: Values::Integer { zero: 0 }, ..self }
    }

    pub const fn fp8(block: usize, float: DType) -> Self {
        Self { values: Values::E4M3, ..Self::symmetric("fp8", 8, block, float) }
    }

    const fn k_quant(name: &'static str, bits: usize, group: usize, scale_bits: usize, scale_zero: u8) -> Self {
        let group_scale = Some(GroupScale { bits: scale_bits, zero: scale_zero });
        Self { group, group_scale, ..Self::symmetric(name, bits, LARGEST_BLOCK, DType::F16) }
    }

    /// The floats of a block: its scale, and perhaps its offset.
    #[inline(always)]
    pub const fn floats(&self) -> usize {
        if matches!(self.offset, Offset::Block | Offset::Group { .. }) { 2 } else { 1 }
    }

    /// The bits of a group's integer scale, and of its integer offset.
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
            Self::Book(codebook) => codebook[usize::from(code)].into(),
            Self::E4M3 => {
                let (exponent, mantissa) = (code >> 3 & 15, u32::from(code & 7));
                let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
                steps as f32 / if code < 128 { 512.0 } else { -512.0 }
            }
        }
    }
}
