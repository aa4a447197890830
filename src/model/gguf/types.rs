//! ggml's tensor types, and a decoder for the block layout of each quantised type.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use half::f16;

use crate::backend::encoding::{Block, Decode, Encoding, QuantizedRows, Scheme};
use crate::backend::{DType, Region, StoredTensor};

#[derive(Clone, Copy)]
pub enum TensorType {
    Float(DType),
    Blocks { scheme: Scheme, bytes: usize, decode: fn(&[u8], Block) },
}

/// The ids and names of the unsupported types, for error messages.
#[rustfmt::skip]
const UNSUPPORTED_TYPES: [(u32, &str); 20] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"),
    (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"),
    (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"), (42, "Q2_0"), (43, "F8_E4M3"),
];

impl TensorType {
    pub fn from_id(id: u32) -> Result<Self> {
        let blocks = |scheme, bytes, decode| Self::Blocks { scheme, bytes, decode };
        Ok(match id {
            0 => Self::Float(DType::F32),
            1 => Self::Float(DType::F16),
            30 => Self::Float(DType::BF16),
            2 => blocks(Scheme::Q4_0, 18, block_of_32::<1, false>),
            3 => blocks(Scheme::Q4_1, 20, block_of_32::<2, false>),
            6 => blocks(Scheme::Q5_0, 22, block_of_32::<1, true>),
            7 => blocks(Scheme::Q5_1, 24, block_of_32::<2, true>),
            8 => blocks(Scheme::Q8_0, 34, q8_0),
            10 => blocks(Scheme::Q2_K, 84, q2_k),
            11 => blocks(Scheme::Q3_K, 110, q3_k),
            12 => blocks(Scheme::Q4_K, 144, q4_k_or_q5_k::<false>),
            13 => blocks(Scheme::Q5_K, 176, q4_k_or_q5_k::<true>),
            14 => blocks(Scheme::Q6_K, 210, q6_k),
            20 => blocks(Scheme::IQ4_NL, 18, block_of_32::<1, false>),
            23 => blocks(Scheme::IQ4_XS, 136, iq4_xs),
            39 => blocks(Scheme::MXFP4, 17, mxfp4),
            _ => {
                let name = UNSUPPORTED_TYPES.iter().find(|other| other.0 == id).map(|other| other.1.into());
                let name = name.unwrap_or_else(|| format!("of the unknown type {id}"));
                bail!("it is {name}, which is not supported; use a file in Q4_K_M, or Q2_K or Q3_K_M for less memory")
            }
        })
    }

    pub fn bytes(self, shape: &[usize]) -> Result<u64> {
        let (block, bytes) = match self {
            Self::Float(dtype) => (1, Encoding::Float(dtype).bytes(1)),
            Self::Blocks { scheme, bytes, .. } => (scheme.block, bytes),
        };
        ensure!(shape.last().unwrap_or(&1).is_multiple_of(block), "its rows are not whole blocks of {block}");
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        count.and_then(|count| (count / block).checked_mul(bytes)).map(|bytes| bytes as u64).context("it is too large")
    }

    /// The caller must have checked `shape` with [`TensorType::bytes`].
    pub fn stored(self, region: Region, shape: &[usize]) -> Result<StoredTensor> {
        match (self, shape) {
            (Self::Float(dtype), _) => Ok(StoredTensor::float(region, dtype, shape)),
            (Self::Blocks { scheme, bytes, decode }, &[_, columns]) => {
                let name = region.name.clone();
                Ok(StoredTensor::quantized(&name, Blocks { region, scheme, columns, bytes, decode }, scheme, shape))
            }
            _ => bail!("it is quantised, but is no matrix"),
        }
    }
}

struct Blocks {
    region: Region,
    scheme: Scheme,
    columns: usize,
    bytes: usize,
    decode: fn(&[u8], Block),
}

impl Decode for Blocks {
    fn decode(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let row_bytes = self.columns / self.scheme.block * self.bytes;
        let stored: Vec<u8> = self.region.read(rows.start * row_bytes..rows.end * row_bytes)?;
        let mut decoded = QuantizedRows::zeroed(self.scheme, rows.len(), self.columns);
        for (bytes, block) in stored.chunks_exact(self.bytes).zip(decoded.blocks_mut()) {
            (self.decode)(bytes, block);
        }
        Ok(decoded)
    }
}

#[inline(always)]
fn read_f16(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// Unpacks bit fields of `BITS` bits, and ORs each into one of `codes`, shifted left by `shift`. A run of `RUN` bytes
/// gives `RUN` consecutive codes from its lowest fields, then `RUN` more from the next fields, and so on.
#[inline(always)]
fn unpack_bits<const BITS: usize, const RUN: usize>(bytes: &[u8], codes: &mut [u8], shift: usize) {
    for (run, codes) in bytes.as_chunks::<RUN>().0.iter().zip(codes.chunks_exact_mut(8 / BITS * RUN)) {
        for (field, codes) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            for (code, byte) in codes.iter_mut().zip(*run) {
                *code |= (byte >> (field * BITS) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}

/// Decodes Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL. A block has a scale, an offset if `FLOATS` is 2, the fifth bits of the
/// 5-bit types, and then the low nibbles of its 32 weights.
fn block_of_32<const FLOATS: usize, const HAS_HIGH_BITS: bool>(bytes: &[u8], block: Block) {
    (0..FLOATS).for_each(|which| block.floats[which] = read_f16(&bytes[2 * which..]));
    let (high_bits, nibbles) = bytes[2 * FLOATS..].split_at(if HAS_HIGH_BITS { 4 } else { 0 });
    unpack_bits::<4, 16>(&nibbles[..16], &mut block.codes[..32], 0);
    unpack_bits::<1, 1>(high_bits, &mut block.codes[..32], 4);
}

fn q8_0(bytes: &[u8], block: Block) {
    block.floats[0] = read_f16(bytes);
    block.codes[..32].iter_mut().zip(&bytes[2..34]).for_each(|(code, byte)| *code = byte ^ 128);
}

fn q2_k(bytes: &[u8], block: Block) {
    block.integers.iter_mut().zip(&bytes[..16]).for_each(|(integers, byte)| *integers = [byte & 15, byte >> 4]);
    unpack_bits::<2, 32>(&bytes[16..80], block.codes, 0);
    *block.floats = [read_f16(&bytes[80..]), -read_f16(&bytes[82..])];
}

fn q3_k(bytes: &[u8], block: Block) {
    unpack_bits::<1, 32>(&bytes[..32], block.codes, 2);
    unpack_bits::<2, 32>(&bytes[32..96], block.codes, 0);
    let mut scales = [0; 16];
    unpack_bits::<4, 8>(&bytes[96..104], &mut scales, 0);
    unpack_bits::<2, 4>(&bytes[104..108], &mut scales, 4);
    block.integers.copy_from_slice(&scales.map(|scale| [scale, 0]));
    block.floats[0] = read_f16(&bytes[108..]);
}

fn q4_k_or_q5_k<const HAS_HIGH_BITS: bool>(bytes: &[u8], block: Block) {
    *block.floats = [read_f16(bytes), -read_f16(&bytes[2..])];
    // Scales and mins have 6 bits. Those of groups 0 to 3 are the low bits of a byte each. Those of groups 4 to 7 are
    // made of the top two bits of the same bytes and a nibble.
    for group in 0..4 {
        let (scale, offset, nibbles) = (bytes[4 + group], bytes[8 + group], bytes[12 + group]);
        block.integers[group] = [scale & 63, offset & 63];
        block.integers[4 + group] = [scale >> 6 << 4 | nibbles & 15, offset >> 6 << 4 | nibbles >> 4];
    }
    let (high_bits, nibbles) = bytes[16..].split_at(if HAS_HIGH_BITS { 32 } else { 0 });
    unpack_bits::<4, 32>(nibbles, block.codes, 0);
    unpack_bits::<1, 32>(high_bits, block.codes, 4);
}

fn q6_k(bytes: &[u8], block: Block) {
    unpack_bits::<4, 64>(&bytes[..128], block.codes, 0);
    unpack_bits::<2, 32>(&bytes[128..192], block.codes, 4);
    block.integers.iter_mut().zip(&bytes[192..208]).for_each(|(integers, byte)| integers[0] = byte ^ 128);
    block.floats[0] = read_f16(&bytes[208..]);
}

fn iq4_xs(bytes: &[u8], block: Block) {
    block.floats[0] = read_f16(bytes);
    let mut scales = [0; 8];
    unpack_bits::<2, 1>(&bytes[2..4], &mut scales, 4);
    unpack_bits::<4, 1>(&bytes[4..8], &mut scales, 0);
    block.integers.copy_from_slice(&scales.map(|scale| [scale, 0]));
    unpack_bits::<4, 16>(&bytes[8..], block.codes, 0);
}

fn mxfp4(bytes: &[u8], block: Block) {
    // The scale is 2^(e - 128), where e is the first byte. It is subnormal for an e of 0 or 1.
    block.floats[0] = f32::from_bits(if bytes[0] < 2 { 1 << (21 + bytes[0]) } else { u32::from(bytes[0] - 1) << 23 });
    unpack_bits::<4, 16>(&bytes[1..], block.codes, 0);
}
