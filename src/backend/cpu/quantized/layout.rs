//! A panel of quantised weights, which takes about as many bytes as they do in a file.
//!
//! A *quad* is four depths, a *stripe* 32, and a *superblock* 256. A panel is a run of superblocks. Each has the floats
//! of its blocks, then the integers of its groups, and then the codes of its stripes. In all of these a column keeps
//! its lane.

use super::codes;
use crate::backend::cpu::microkernel::TILE_PANELS;
use crate::backend::encoding::{LARGEST_BLOCK, Offset, QuantizedRows, Scheme, Values};
use crate::backend::simd::{CacheLine, HalfType, LANES, WEIGHT_OFFSET};
use crate::backend::{DType, q8};

pub const STRIPE: usize = q8::BLOCK;
pub const QUADS: usize = STRIPE / 4;
pub const SUPERBLOCK: usize = LARGEST_BLOCK;
pub const STRIPES: usize = SUPERBLOCK / STRIPE;

#[derive(Clone, Copy)]
pub struct Layout {
    pub scheme: Scheme,
    /// The scheme's code book, with `zero` added.
    pub book: Option<[u8; 16]>,
    /// What a kernel takes off each unsigned weight, in integers.
    pub zero: u8,
    float_lines: usize,
    pub header_lines: usize,
}

impl Layout {
    #[inline(always)]
    pub const fn new(scheme: Scheme) -> Self {
        let (book, zero) = match scheme.values {
            Values::Integer { zero } => (None, if scheme.bits == 8 { WEIGHT_OFFSET as u8 } else { zero }),
            Values::E4M3 => (None, 0),
            Values::Book(values) => {
                let (mut largest, mut at) = (0, 0);
                while at < 16 {
                    largest = if values[at].unsigned_abs() > largest { values[at].unsigned_abs() } else { largest };
                    at += 1;
                }
                let (zero, mut book) = (if largest < 16 { largest } else { WEIGHT_OFFSET as u8 }, [0; 16]);
                while at > 0 {
                    at -= 1;
                    book[at] = zero.wrapping_add_signed(values[at]);
                }
                (Some(book), zero)
            }
        };
        let float_bits = if matches!(scheme.float, DType::F32) { 32 } else { 16 };
        let float_lines = (SUPERBLOCK / scheme.block * scheme.floats() * float_bits).div_ceil(32);
        let [scale_bits, offset_bits] = scheme.group_bits();
        let integer_bits = SUPERBLOCK / scheme.group * (scale_bits + offset_bits);
        assert!(integer_bits <= 128, "the integers of a superblock are packed as one number");
        let header_lines = float_lines + integer_bits.div_ceil(32);
        Self { scheme, book, zero, float_lines, header_lines }
    }

    /// The bits that a kernel allows for an unsigned weight. Schemes share a kernel where more bits cost nothing.
    pub const fn weight_bits(&self) -> usize {
        match (self.zero as i32, self.has_offsets()) {
            (WEIGHT_OFFSET, _) => 8,
            (_, false) if self.group() < STRIPE => 6,
            (_, false) => 5,
            (_, true) if self.scheme.bits < 4 => 4,
            (_, true) => self.scheme.bits,
        }
    }

    /// The depths that a kernel sums before it scales them.
    #[inline(always)]
    pub const fn group(&self) -> usize {
        if self.scheme.group < STRIPE { self.scheme.group } else { STRIPE }
    }

    #[inline(always)]
    pub const fn has_offsets(&self) -> bool {
        !matches!(self.scheme.offset, Offset::None)
    }

    #[inline(always)]
    pub fn superblock_lines(&self) -> usize {
        self.header_lines + STRIPES * self.scheme.bits
    }

    pub fn panel_lines(&self, inputs: usize) -> usize {
        inputs.div_ceil(SUPERBLOCK) * self.header_lines + inputs.div_ceil(STRIPE) * self.scheme.bits
    }

    /// Where the scale (`which` 0) or the offset of the block at `depth` is: its line, and its half of a 16-bit line.
    #[inline(always)]
    pub fn float_place(&self, depth: usize, which: usize) -> (usize, usize) {
        let slot = ((depth % SUPERBLOCK) >> self.scheme.block.trailing_zeros()) * self.scheme.floats() + which;
        let first = depth / SUPERBLOCK * self.superblock_lines();
        if self.scheme.float == DType::F32 { (first + slot, 0) } else { (first + slot / 2, slot % 2) }
    }

    /// Where the integers of the group at `depth` start: a line, and a bit of the column's word. The scale comes first,
    /// and bits that do not fit the word go on in the next line.
    #[inline(always)]
    pub fn integer_place(&self, depth: usize) -> (usize, usize) {
        let [scale_bits, offset_bits] = self.scheme.group_bits();
        let bit = ((depth % SUPERBLOCK) >> self.scheme.group.trailing_zeros()) * (scale_bits + offset_bits);
        (depth / SUPERBLOCK * self.superblock_lines() + self.float_lines + bit / 32, bit % 32)
    }

    #[inline(always)]
    fn code_line(&self, stripe: usize) -> usize {
        (stripe / STRIPES + 1) * self.header_lines + stripe * self.scheme.bits
    }

    /// Puts `rows` side by side into a zeroed panel, from `first_lane` on.
    pub fn pack(&self, rows: &QuantizedRows, panel: &mut [CacheLine], first_lane: usize) {
        let (Scheme { block, group, bits, float, .. }, padded) = (self.scheme, rows.padded_columns());
        let (mut narrow, floats) = (vec![0; 2 * rows.floats.len()], rows.floats.as_flattened());
        HalfType::of(float).into_iter().for_each(|format| format.narrow(floats, &mut narrow));
        let (row_blocks, row_groups) = (padded / block, padded / group);
        // A superblock gets all its lanes while it is in the first-level cache.
        for (lines, start) in panel.chunks_mut(self.superblock_lines()).zip((0..padded).step_by(SUPERBLOCK)) {
            let end = padded.min(start + SUPERBLOCK);
            let (blocks, groups) = (start / block..end / block, start / group..end / group);
            let depths = start..end.min(rows.columns.next_multiple_of(STRIPE));
            for (row, lane) in (0..rows.rows()).zip(first_lane..) {
                for (number, index) in blocks.clone().map(|index| row * row_blocks + index).enumerate() {
                    for which in 0..self.scheme.floats() {
                        let (line, half) = self.float_place(number * block, which);
                        match HalfType::of(float) {
                            Some(format) => lines[line].0[format.place(lane, half)] = narrow[2 * index + which],
                            None => words_mut(lines)[line][lane] = floats[2 * index + which].to_bits(),
                        }
                    }
                }
                let (header, words) = words_mut(lines).split_at_mut(self.header_lines);
                let integers = &rows.integers[row * row_groups..][groups.clone()];
                self.pack_integers(integers, &mut header[self.float_lines..], lane);
                let stripes = rows.codes[row * padded..][depths.clone()].as_chunks().0;
                match bits {
                    2 => pack_codes::<2>(stripes, words, lane),
                    3 => pack_codes::<3>(stripes, words, lane),
                    4 => pack_codes::<4>(stripes, words, lane),
                    5 => pack_codes::<5>(stripes, words, lane),
                    6 => pack_codes::<6>(stripes, words, lane),
                    _ => pack_codes::<8>(stripes, words, lane),
                }
            }
        }
    }

    fn pack_integers(&self, integers: &[[u8; 2]], lines: &mut [[u32; LANES]], lane: usize) {
        let [scale_bits, offset_bits] = self.scheme.group_bits();
        if scale_bits + offset_bits == 0 {
            return;
        }
        let push = |all: u128, &[scale, offset]: &[u8; 2]| {
            all << (scale_bits + offset_bits) | u128::from(u32::from(offset) << scale_bits | u32::from(scale))
        };
        let all = integers.iter().rev().fold(0, push);
        lines.iter_mut().zip(0..).for_each(|(line, word)| line[lane] = (all >> (32 * word)) as u32);
    }

    /// The inverse of [`Layout::pack`], for one column.
    pub fn unpack(&self, panel: &[CacheLine], lane: usize, inputs: usize) -> QuantizedRows {
        let (Scheme { block, group, bits, float, .. }, mut row) =
            (self.scheme, QuantizedRows::zeroed(self.scheme, 1, inputs));
        let word = |line: usize| bytemuck::cast_ref::<_, [u32; LANES]>(&panel[line])[lane];
        for (index, floats) in row.floats.iter_mut().enumerate() {
            for (which, value) in floats[..self.scheme.floats()].iter_mut().enumerate() {
                let (line, half) = self.float_place(index * block, which);
                *value = match HalfType::of(float) {
                    Some(format) => format.widen(panel[line].0[format.place(lane, half)]),
                    None => f32::from_bits(word(line)),
                };
            }
        }
        let [scale_bits, offset_bits] = self.scheme.group_bits();
        for (index, integers) in row.integers.iter_mut().enumerate() {
            let (line, bit) = self.integer_place(index * group);
            let both = (u64::from(word(line)) | u64::from(word(line + 1)) << 32) >> bit;
            *integers = [both % (1 << scale_bits), (both >> scale_bits) % (1 << offset_bits)].map(|value| value as u8);
        }
        for (index, quad) in row.codes[..inputs.next_multiple_of(STRIPE)].as_chunks_mut().0.iter_mut().enumerate() {
            let first = self.code_line(index / QUADS);
            *quad = codes::unpack_word(bits, index % QUADS, |line| word(first + line)).to_ne_bytes();
        }
        row
    }
}

fn pack_codes<const BITS: usize>(stripes: &[[u8; STRIPE]], lines: &mut [[u32; LANES]], lane: usize) {
    for (lines, &stripe) in lines.as_chunks_mut::<BITS>().0.iter_mut().zip(stripes) {
        lines.iter_mut().zip(codes::pack::<BITS>(bytemuck::cast(stripe))).for_each(|(line, word)| line[lane] = word);
    }
}

fn words_mut(panel: &mut [CacheLine]) -> &mut [[u32; LANES]] {
    bytemuck::cast_slice_mut(panel)
}

/// The codes of a block's panels.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    lines: &'a [CacheLine],
    header_lines: usize,
    /// The stripe that `lines` starts with.
    first_stripe: usize,
}

impl<'a> Panels<'a> {
    #[inline(always)]
    pub fn packed(layout: &Layout, block: &'a [CacheLine]) -> Self {
        Self { lines: block, header_lines: layout.header_lines, first_stripe: 0 }
    }

    /// What [`codes::Expand`] wrote.
    #[inline(always)]
    pub fn expanded(lines: &'a [CacheLine], first_stripe: usize) -> Self {
        Self { lines, header_lines: 0, first_stripe }
    }

    #[inline(always)]
    pub fn stripe(&self, bits: usize, panel: usize, stripe: usize) -> &'a [CacheLine] {
        let within = (stripe / STRIPES + 1) * self.header_lines + (stripe - self.first_stripe) * bits;
        &self.lines[panel * (self.lines.len() / TILE_PANELS) + within..][..bits]
    }
}
