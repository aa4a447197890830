//! The layout of weights in a GPU's memory. One layout serves all row counts.
//!
//! A matrix is divided into *strips* of 16 rows, and its rows are padded to a multiple of 64 columns. Floats are
//! row-major if the device has a BLAS library. Otherwise their strip has the first eight columns of all its rows, then
//! the next eight, and so on, so that neighbouring threads read neighbouring memory. A quantised strip has a *record*
//! for each *slice* of 32 columns, and then a *header* for each block.
//!
//! As in Marlin, a record holds its codes in the order in which the 32 lanes of a warp pass them to the tensor cores.
//! Lane `l` has eight pairs of neighbouring codes. Pair `p` is in row `l / 4 + p % 2 * 8`, and starts at column
//! `p / 2 * 8 + l % 4 * 2`. The codes are split into one or two *planes* of 8, 4, 2 or 1 bits, the low bits first. A
//! plane has each lane's bits in turn, as words whose low half has the first codes of some pairs and whose high half
//! has their second codes. So one shift and one mask put a pair into two 16-bit floats.
//!
//! The integer scales and offsets of the slice's groups follow the planes. Like a header's floats, they are in the row
//! order 0, 8, 1, 9 and so on, so that a lane loads those of both its rows at once.

use half::{bf16, f16};

use super::padding::pad_width;
use crate::backend::DType;
use crate::backend::encoding::{Encoding, Offset, QuantizedRows, Scheme, Values};

pub const STRIP: usize = 16;
pub const SLICE: usize = 32;
const LANES: usize = 32;

/// The bytes of this many columns of one strip. They must be whole slices.
pub fn strip_bytes(encoding: Encoding, columns: usize) -> usize {
    match encoding {
        Encoding::Float(_) => 2 * STRIP * columns,
        Encoding::Quantized(scheme) => {
            columns / SLICE * record_bytes(&scheme) + columns.div_ceil(scheme.block) * header_bytes(&scheme)
        }
    }
}

pub fn matrix_bytes(encoding: Encoding, rows: usize, columns: usize) -> usize {
    rows.div_ceil(STRIP) * strip_bytes(encoding, pad_width(columns))
}

/// The bits of a group's integer scale and offset in a record. A zero point belongs to a block, and is in its header.
fn integer_bits(scheme: &Scheme) -> [usize; 2] {
    if scheme.offset == Offset::ZeroPoint { [0; 2] } else { scheme.group_bits() }
}

/// The constants that describe a scheme to a device's kernels.
pub fn scheme_constants(scheme: &Scheme) -> Vec<(&'static str, usize)> {
    // The kernel looks up unsigned bytes, so a codebook's values are stored with 128 added.
    let (zero, codebook) = match scheme.values {
        Values::Integer { zero } => (zero, None),
        Values::Codebook(values) => (128, Some(values.map(|value| value as u8 ^ 128))),
        Values::E4M3 => (0, None),
    };
    let words: [u32; 4] = bytemuck::cast(codebook.unwrap_or_default());
    let [scale_bits, offset_bits] = integer_bits(scheme);
    let mut constants = vec![
        ("BITS", scheme.bits),
        ("BLOCK", scheme.block),
        ("GROUP_SIZE", scheme.group),
        ("CODE_ZERO", zero.into()),
        ("IS_FP8", (scheme.values == Values::E4M3).into()),
        ("HAS_CODEBOOK", codebook.is_some().into()),
        ("SCALE_BITS", scale_bits),
        ("SCALE_ZERO", scheme.group_scale.map_or(0, |scale| scale.zero.into())),
        ("OFFSET_BITS", offset_bits),
        ("HAS_OFFSET", (scheme.floats() == 2).into()),
        ("HAS_ZERO_POINT", (scheme.offset == Offset::ZeroPoint).into()),
        ("FLOAT_BYTES", scheme.float.size_in_bytes()),
        ("FLOAT_IS_BF16", (scheme.float == DType::BF16).into()),
    ];
    constants.extend(
        ["CODEBOOK_0", "CODEBOOK_1", "CODEBOOK_2", "CODEBOOK_3"].into_iter().zip(words.map(|word| word as usize)),
    );
    constants
}

/// A group's scale and offset share a byte if they fit. The offset is then its high half.
fn group_bytes(scheme: &Scheme) -> usize {
    integer_bits(scheme).iter().sum::<usize>().div_ceil(8)
}

fn record_bytes(scheme: &Scheme) -> usize {
    STRIP * (SLICE * scheme.bits / 8 + SLICE.div_ceil(scheme.group) * group_bytes(scheme))
}

/// A row has its block's scale, and then its offset or its zero point, if there is one.
fn header_floats(scheme: &Scheme) -> usize {
    1 + usize::from(scheme.offset != Offset::None)
}

fn header_bytes(scheme: &Scheme) -> usize {
    STRIP * header_floats(scheme) * scheme.float.size_in_bytes()
}

/// Reorders row-major strips of floats for a device without a BLAS library.
pub fn interleave_float_rows(packed: &[u8], columns: usize) -> Vec<u8> {
    let (pieces, row_pieces) = (packed.as_chunks::<16>().0, pad_width(columns) / 8);
    let source =
        |at: usize| at / (STRIP * row_pieces) * STRIP * row_pieces + at % STRIP * row_pieces + at / STRIP % row_pieces;
    Vec::from_iter((0..pieces.len()).map(|at| pieces[source(at)])).into_flattened()
}

/// One row of a quantised matrix. The default is a row of padding, whose weights are 0.
#[derive(Clone, Copy, Default)]
pub struct QuantizedRow<'a> {
    codes: &'a [u8],
    floats: &'a [[f32; 2]],
    integers: &'a [[u8; 2]],
}

impl<'a> QuantizedRow<'a> {
    pub fn of(rows: &'a QuantizedRows, row: usize) -> Self {
        let (Scheme { block, group, .. }, width) = (rows.scheme, rows.padded_columns());
        Self {
            codes: &rows.codes[row * width..][..width],
            floats: &rows.floats[row * width / block..][..width / block],
            integers: &rows.integers[row * width / group..][..width / group],
        }
    }
}

/// Appends one strip to `packed`.
pub fn pack_strip(scheme: &Scheme, columns: usize, rows: &[QuantizedRow; STRIP], packed: &mut Vec<u8>) {
    let by_lane = || (0..STRIP).map(|at| &rows[at / 2 + at % 2 * 8]);
    let (columns, group_bytes) = (pad_width(columns), group_bytes(scheme));
    for start in (0..columns).step_by(SLICE) {
        let codes = rows.map(|row| row.codes.get(start..).and_then(<[u8]>::first_chunk).unwrap_or(&[0; SLICE]));
        match scheme.bits {
            8 => pack_plane::<8>(&codes, 0, packed),
            4.. => pack_plane::<4>(&codes, 0, packed),
            _ => pack_plane::<2>(&codes, 0, packed),
        }
        match scheme.bits {
            6 => pack_plane::<2>(&codes, 4, packed),
            3 | 5 => pack_plane::<1>(&codes, scheme.bits - 1, packed),
            bits => assert!(bits.is_power_of_two(), "no layout takes {bits} bits"),
        }
        for row in by_lane().filter(|_| group_bytes > 0) {
            for group in start / scheme.group..(start + SLICE) / scheme.group {
                let [scale, offset] = row.integers.get(group).copied().unwrap_or_default().map(u16::from);
                packed.extend(&(scale | offset << (4 * group_bytes)).to_le_bytes()[..group_bytes]);
            }
        }
    }
    for block in 0..columns.div_ceil(scheme.block) {
        for row in by_lane() {
            let mut floats = row.floats.get(block).copied().unwrap_or_default();
            if scheme.offset == Offset::ZeroPoint {
                floats[1] = row.integers.get(block).map_or(0.0, |&[_, zero_point]| zero_point.into());
            }
            for &float in &floats[..header_floats(scheme)] {
                match scheme.float {
                    DType::F16 => packed.extend(f16::from_f32(float).to_le_bytes()),
                    DType::BF16 => packed.extend(bf16::from_f32(float).to_le_bytes()),
                    _ => packed.extend(float.to_le_bytes()),
                }
            }
        }
    }
}

/// Appends `WIDTH` bits of each code, from bit `shift` on.
fn pack_plane<const WIDTH: usize>(codes: &[&[u8; SLICE]; STRIP], shift: usize, packed: &mut Vec<u8>) {
    // A plane of one bit has words of 16 bits, and the others of 32.
    let (word_pairs, mask) = ((16 / WIDTH).min(8), (1 << WIDTH) - 1);
    for lane in 0..LANES {
        for first in (0..8).step_by(word_pairs) {
            let mut word = 0u32;
            for at in 0..word_pairs {
                let pair = first + at;
                let (row, column) = (codes[lane / 4 + pair % 2 * 8], pair / 2 * 8 + lane % 4 * 2);
                let bits = |code: u8| u32::from(code) >> shift & mask;
                word |= (bits(row[column]) | bits(row[column + 1]) << (word_pairs * WIDTH)) << (at * WIDTH);
            }
            packed.extend_from_slice(&word.to_le_bytes()[..word_pairs * WIDTH / 4]);
        }
    }
}
