//! The layout of a panel of quantised weights, which takes about as many bytes as the weights do in a file.
//!
//! A *quad* is 4 consecutive depths, a *sub-block* 32 and a *superblock* 256. A panel is a sequence of superblocks.
//! Each has a header, followed by the codes of its sub-blocks. The header holds the float scales and offsets of the
//! scheme's blocks, and then the integer scales and offsets of its groups. A column is in the same lane throughout.

use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::encoding::{MAX_BLOCK, Offset, Scheme, Values};
use crate::backend::simd::{CacheLine, WEIGHT_OFFSET};
use crate::backend::{DType, q8};

pub const SUBBLOCK: usize = q8::BLOCK;
pub const QUADS: usize = SUBBLOCK / 4;
pub const SUPERBLOCK: usize = MAX_BLOCK;
pub const SUBBLOCKS: usize = SUPERBLOCK / SUBBLOCK;

#[derive(Clone, Copy)]
pub struct Layout {
    pub scheme: Scheme,
    /// The scheme's code book, with `zero` added to each entry to make it unsigned.
    pub codebook: Option<[u8; 16]>,
    /// The zero point, which a kernel subtracts from each unsigned weight in integer arithmetic.
    pub zero: u8,
    pub float_lines: usize,
    pub header_lines: usize,
}

impl Layout {
    #[inline(always)]
    pub const fn new(scheme: Scheme) -> Self {
        let (codebook, zero) = match scheme.values {
            Values::Integer { zero } => (None, if scheme.bits == 8 { WEIGHT_OFFSET as u8 } else { zero }),
            Values::E4M3 => (None, 0),
            Values::Codebook(values) => {
                let (mut largest, mut at) = (0, 0);
                while at < 16 {
                    largest = if values[at].unsigned_abs() > largest { values[at].unsigned_abs() } else { largest };
                    at += 1;
                }
                let (zero, mut codebook) = (if largest < 16 { largest } else { WEIGHT_OFFSET as u8 }, [0; 16]);
                while at > 0 {
                    at -= 1;
                    codebook[at] = zero.wrapping_add_signed(values[at]);
                }
                (Some(codebook), zero)
            }
        };
        let float_bits = if matches!(scheme.float, DType::F32) { 32 } else { 16 };
        let float_lines = (SUPERBLOCK / scheme.block * scheme.floats() * float_bits).div_ceil(32);
        let [scale_bits, offset_bits] = scheme.group_bits();
        let integer_bits = SUPERBLOCK / scheme.group * (scale_bits + offset_bits);
        assert!(integer_bits <= 128, "the integers of a superblock are packed as one number");
        let header_lines = float_lines + integer_bits.div_ceil(32);
        Self { scheme, codebook, zero, float_lines, header_lines }
    }

    /// The bits per unsigned weight that this layout's kernel is compiled for. Schemes share a kernel with more bits
    /// than they need where that costs no speed.
    pub const fn weight_bits(&self) -> usize {
        match (self.zero as i32, self.has_offsets()) {
            (WEIGHT_OFFSET, _) => 8,
            (_, false) if self.group() < SUBBLOCK => 6,
            (_, false) => 5,
            (_, true) if self.scheme.bits < 4 => 4,
            (_, true) => self.scheme.bits,
        }
    }

    /// The number of depths that a kernel sums as integers before it applies a scale.
    #[inline(always)]
    pub const fn group(&self) -> usize {
        if self.scheme.group < SUBBLOCK { self.scheme.group } else { SUBBLOCK }
    }

    #[inline(always)]
    pub const fn has_offsets(&self) -> bool {
        !matches!(self.scheme.offset, Offset::None)
    }

    #[inline(always)]
    pub fn superblock_lines(&self) -> usize {
        self.header_lines + SUBBLOCKS * self.scheme.bits
    }

    pub fn panel_lines(&self, inputs: usize) -> usize {
        inputs.div_ceil(SUPERBLOCK) * self.header_lines + inputs.div_ceil(SUBBLOCK) * self.scheme.bits
    }

    /// Locates the float scale (`which` 0) or offset (`which` 1) of the quantisation block at `depth`. Returns its line
    /// and, for 16-bit floats, which of the column's two values in that line it is.
    #[inline(always)]
    pub fn float_position(&self, depth: usize, which: usize) -> (usize, usize) {
        let slot = ((depth % SUPERBLOCK) >> self.scheme.block.trailing_zeros()) * self.scheme.floats() + which;
        let first = depth / SUPERBLOCK * self.superblock_lines();
        if self.scheme.float == DType::F32 { (first + slot, 0) } else { (first + slot / 2, slot % 2) }
    }

    /// Locates the integer scale and offset of the group at `depth`. Returns a line and the first bit in the column's
    /// word. The scale comes first, and bits that do not fit in the word continue in the next line.
    #[inline(always)]
    pub fn integer_position(&self, depth: usize) -> (usize, usize) {
        let [scale_bits, offset_bits] = self.scheme.group_bits();
        let bit = ((depth % SUPERBLOCK) >> self.scheme.group.trailing_zeros()) * (scale_bits + offset_bits);
        (depth / SUPERBLOCK * self.superblock_lines() + self.float_lines + bit / 32, bit % 32)
    }
}

/// A view of the codes in a block of panels, either packed or unpacked.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    lines: &'a [CacheLine],
    header_lines: usize,
    /// The index of the first sub-block in `lines`.
    first_subblock: usize,
}

impl<'a> Panels<'a> {
    #[inline(always)]
    pub fn packed(layout: &Layout, block: &'a [CacheLine]) -> Self {
        Self { lines: block, header_lines: layout.header_lines, first_subblock: 0 }
    }

    /// Views the output of [`super::codes::Unpack`], which has no headers and 8 bits per code.
    #[inline(always)]
    pub fn unpacked(lines: &'a [CacheLine], first_subblock: usize) -> Self {
        Self { lines, header_lines: 0, first_subblock }
    }

    /// Returns the `bits` lines that hold the codes of one sub-block of one panel.
    #[inline(always)]
    pub fn subblock(&self, bits: usize, panel: usize, subblock: usize) -> &'a [CacheLine] {
        let within = (subblock / SUBBLOCKS + 1) * self.header_lines + (subblock - self.first_subblock) * bits;
        &self.lines[panel * (self.lines.len() / TILE_PANELS) + within..][..bits]
    }
}
