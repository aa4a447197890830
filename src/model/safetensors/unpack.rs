//! Unpacks the codes, scales and zero points of quantised safetensors. A word has 32 bits, and its low bits come first.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::shards::RawTensor;
use crate::backend::Region;
use crate::backend::encoding::{Decode, QuantizedRows, Scheme};

/// The nibble of an AWQ word that holds each of its eight outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Clone, Copy, PartialEq)]
pub enum CodeLayout {
    /// Each output has a row of words, and a word holds consecutive inputs.
    Words,
    SignedBytes,
    Fp8,
    /// A word holds consecutive inputs of one output, and a row has such a word for each output.
    Gptq,
    /// Each input has a row of words, and a word holds eight outputs.
    Awq,
}

#[derive(Clone, Copy)]
pub enum ZeroLayout {
    /// Each group has a row of words, and a word holds consecutive outputs.
    Gptq {
        is_v1: bool,
    },
    Awq,
    /// A word holds consecutive outputs, and a row has such a word for each group.
    RowsInWords,
    /// One byte for each scale, in the same order as the scales.
    SignedBytes,
}

#[derive(Clone)]
pub enum Offsets {
    None,
    /// MLX's `biases`, in the same order as the scales.
    Floats(RawTensor),
    ZeroPoints(Region, ZeroLayout),
}

/// A quantised matrix on disk. The shapes of its tensors have been checked against `shape`.
#[derive(Clone)]
pub struct PackedMatrix {
    pub scheme: Scheme,
    pub shape: [usize; 2],
    pub codes: Region,
    pub code_layout: CodeLayout,
    /// The inputs sorted by group, or `None` if that is their natural order.
    pub input_order: Option<Vec<u32>>,
    pub scales: RawTensor,
    /// The rows and the columns that share one scale.
    pub group_shape: [usize; 2],
    pub offsets: Offsets,
}

impl PackedMatrix {
    /// The number of scales along the outputs and along the inputs.
    fn scale_grid(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.shape[axis].div_ceil(self.group_shape[axis]))
    }

    fn codes_per_word(&self) -> usize {
        32 / self.scheme.bits
    }

    fn is_transposed(&self) -> bool {
        matches!(self.code_layout, CodeLayout::Gptq | CodeLayout::Awq)
    }

    fn code_in(&self, word: u32, position: usize) -> u8 {
        (word >> (position * self.scheme.bits) & ((1 << self.scheme.bits) - 1)) as u8
    }

    fn load(&self) -> Result<BufferedMatrix> {
        let ([outputs, inputs], [rows, groups], per_word) = (self.shape, self.scale_grid(), self.codes_per_word());
        let scales = match self.scales.floats(&[rows, groups]) {
            Ok(floats) => floats.values()?,
            Err(_) => self.scales.region.read::<u8>(0..rows * groups)?.into_iter().map(decode_e8m0).collect(),
        };
        let (mut offsets, mut zeros) = (vec![0.0; scales.len()], vec![0; scales.len()]);
        match &self.offsets {
            Offsets::None => {}
            Offsets::Floats(tensor) => offsets = tensor.floats(&[rows, groups])?.values()?,
            Offsets::ZeroPoints(region, layout) => zeros = self.read_zeros(region, *layout)?,
        }
        let word_count = match self.code_layout {
            CodeLayout::Gptq => inputs.div_ceil(per_word) * outputs,
            CodeLayout::Awq => inputs * outputs.div_ceil(per_word),
            _ => 0,
        };
        Ok(BufferedMatrix { matrix: self.clone(), words: self.codes.read(0..word_count)?, scales, offsets, zeros })
    }

    /// Returns the zero points in the same order as the scales.
    fn read_zeros(&self, region: &Region, layout: ZeroLayout) -> Result<Vec<u8>> {
        let ([rows, groups], per_word) = (self.scale_grid(), self.codes_per_word());
        if let ZeroLayout::SignedBytes = layout {
            return Ok(region.read::<u8>(0..rows * groups)?.iter().map(|zero| zero ^ 128).collect());
        }
        let row_words = rows.div_ceil(per_word);
        let words: Vec<u32> = region.read(0..row_words * groups)?;
        // GPTQ version 1 subtracts the 1s from whole words, so a zero point of 0 has borrowed from its neighbour.
        // Adding them back to the whole word undoes that.
        let ones = u32::MAX / ((1 << self.scheme.bits) - 1);
        let zero = |at: usize| {
            let (group, row) = if self.is_transposed() { (at / rows, at % rows) } else { (at % groups, at / groups) };
            let by_group = || words[group * row_words + row / per_word];
            match layout {
                ZeroLayout::Gptq { is_v1: true } => self.code_in(by_group().wrapping_add(ones), row % per_word),
                ZeroLayout::Gptq { .. } => self.code_in(by_group(), row % per_word),
                ZeroLayout::Awq => self.code_in(by_group(), AWQ_NIBBLES[row % per_word]),
                _ => self.code_in(words[row / per_word * groups + group], row % per_word),
            }
        };
        Ok((0..rows * groups).map(zero).collect())
    }
}

/// An E8M0 code is a biased exponent, and the largest code is NaN.
fn decode_e8m0(code: u8) -> f32 {
    if code == u8::MAX { f32::NAN } else { libm::ldexpf(1.0, i32::from(code) - 127) }
}

impl Decode for PackedMatrix {
    fn decode(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        self.load()?.decode(rows)
    }

    fn buffered(&self) -> Result<Option<Arc<dyn Decode>>> {
        Ok(Some(Arc::new(self.load()?)))
    }
}

/// A matrix whose scales and offsets have been read into memory. Transposed codes are in memory too, in `words`.
struct BufferedMatrix {
    matrix: PackedMatrix,
    words: Vec<u32>,
    scales: Vec<f32>,
    offsets: Vec<f32>,
    zeros: Vec<u8>,
}

impl BufferedMatrix {
    /// Unpacks the codes of `rows` into `codes`, which has `stride` bytes for each row.
    fn read_codes(&self, rows: Range<usize>, codes: &mut [u8], stride: usize) -> Result<()> {
        let (matrix, per_word) = (&self.matrix, self.matrix.codes_per_word());
        let [outputs, inputs] = matrix.shape;
        let unpack_word = |word: u32, codes: &mut [u8]| match per_word {
            4 => codes.copy_from_slice(&word.to_le_bytes()),
            _ => codes[..8].iter_mut().enumerate().for_each(|(index, code)| *code = (word >> (4 * index)) as u8 & 15),
        };
        match matrix.code_layout {
            CodeLayout::Words => {
                let row_words = inputs.div_ceil(per_word);
                let words: Vec<u32> = matrix.codes.read(rows.start * row_words..rows.end * row_words)?;
                for (codes, words) in codes.chunks_mut(stride).zip(words.chunks(row_words)) {
                    codes.chunks_exact_mut(per_word).zip(words).for_each(|(codes, &word)| unpack_word(word, codes));
                }
            }
            CodeLayout::SignedBytes | CodeLayout::Fp8 => {
                let bytes: Vec<u8> = matrix.codes.read(rows.start * inputs..rows.end * inputs)?;
                let is_fp8 = matrix.code_layout == CodeLayout::Fp8;
                let has_nan = is_fp8 && bytes.iter().fold(false, |found, byte| found | (byte & 127 == 127));
                ensure!(!has_nan, "the tensor {} has weights that are not finite", matrix.codes.name);
                let flip = if is_fp8 { 0 } else { 128 };
                for (codes, bytes) in codes.chunks_mut(stride).zip(bytes.chunks(inputs)) {
                    codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte ^ flip);
                }
            }
            CodeLayout::Gptq => {
                for (index, words) in self.words.chunks(outputs).enumerate() {
                    for (codes, &word) in codes.chunks_mut(stride).zip(&words[rows.clone()]) {
                        unpack_word(word, &mut codes[index * per_word..][..per_word]);
                    }
                }
            }
            CodeLayout::Awq => {
                for (input, words) in self.words.chunks(outputs.div_ceil(8)).enumerate() {
                    for (at, row) in rows.clone().enumerate() {
                        codes[at * stride + input] = (words[row / 8] >> (4 * AWQ_NIBBLES[row % 8])) as u8 & 15;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Decode for BufferedMatrix {
    fn decode(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let (matrix, [scale_rows, groups]) = (&self.matrix, self.matrix.scale_grid());
        let mut decoded = QuantizedRows::zeroed(matrix.scheme, rows.len(), matrix.shape[1]);
        let stride = decoded.padded_columns();
        self.read_codes(rows.clone(), &mut decoded.codes, stride)?;
        if let Some(order) = &matrix.input_order {
            for codes in decoded.codes.chunks_mut(stride) {
                let natural = codes.to_vec();
                codes.iter_mut().zip(order).for_each(|(code, &input)| *code = natural[input as usize]);
            }
        }
        let starts = rows.flat_map(|row| (0..stride).step_by(matrix.scheme.block).map(move |column| (row, column)));
        for (block, (row, column)) in decoded.blocks_mut().zip(starts) {
            let (row, group) = (row / matrix.group_shape[0], column / matrix.group_shape[1]);
            let at = if matrix.is_transposed() { group * scale_rows + row } else { row * groups + group };
            (*block.floats, block.integers[0]) = ([self.scales[at], self.offsets[at]], [0, self.zeros[at]]);
        }
        Ok(decoded)
    }
}
