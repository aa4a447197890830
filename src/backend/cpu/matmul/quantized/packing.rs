//! Packs quantised weights into a panel when they are loaded, and unpacks single columns.

use super::codes;
use super::layout::{Layout, Panels, QUADS, SUBBLOCK, SUPERBLOCK};
use crate::backend::encoding::{QuantizedRows, Scheme};
use crate::backend::simd::{CacheLine, HalfType, LANES};

impl Layout {
    /// Packs each of `rows` into one lane of a zeroed panel, from `first_lane` on.
    pub fn pack(&self, rows: &QuantizedRows, panel: &mut [CacheLine], first_lane: usize) {
        let (Scheme { block, group, bits, float, .. }, padded) = (self.scheme, rows.padded_columns());
        let (mut narrow, floats) = (vec![0; 2 * rows.floats.len()], rows.floats.as_flattened());
        HalfType::of(float).into_iter().for_each(|format| format.narrow(floats, &mut narrow));
        let (row_blocks, row_groups) = (padded / block, padded / group);
        // All lanes of a superblock are written together, while it is in the L1 cache.
        for (lines, start) in panel.chunks_mut(self.superblock_lines()).zip((0..padded).step_by(SUPERBLOCK)) {
            let end = padded.min(start + SUPERBLOCK);
            let (blocks, groups) = (start / block..end / block, start / group..end / group);
            let depths = start..end.min(rows.columns.next_multiple_of(SUBBLOCK));
            for (row, lane) in (0..rows.rows()).zip(first_lane..) {
                for (number, index) in blocks.clone().map(|index| row * row_blocks + index).enumerate() {
                    for which in 0..self.scheme.floats() {
                        let (line, half) = self.float_position(number * block, which);
                        match HalfType::of(float) {
                            Some(format) => lines[line].0[format.index(lane, half)] = narrow[2 * index + which],
                            None => words_mut(lines)[line][lane] = floats[2 * index + which].to_bits(),
                        }
                    }
                }
                let (header, words) = words_mut(lines).split_at_mut(self.header_lines);
                let integers = &rows.integers[row * row_groups..][groups.clone()];
                self.pack_integers(integers, &mut header[self.float_lines..], lane);
                let subblocks = rows.codes[row * padded..][depths.clone()].as_chunks().0;
                match bits {
                    2 => pack_codes::<2>(subblocks, words, lane),
                    3 => pack_codes::<3>(subblocks, words, lane),
                    4 => pack_codes::<4>(subblocks, words, lane),
                    5 => pack_codes::<5>(subblocks, words, lane),
                    6 => pack_codes::<6>(subblocks, words, lane),
                    _ => pack_codes::<8>(subblocks, words, lane),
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
        let word = |line: &CacheLine| bytemuck::cast_ref::<_, [u32; LANES]>(line)[lane];
        for (index, floats) in row.floats.iter_mut().enumerate() {
            for (which, value) in floats[..self.scheme.floats()].iter_mut().enumerate() {
                let (line, half) = self.float_position(index * block, which);
                *value = match HalfType::of(float) {
                    Some(format) => format.widen(panel[line].0[format.index(lane, half)]),
                    None => f32::from_bits(word(&panel[line])),
                };
            }
        }
        let [scale_bits, offset_bits] = self.scheme.group_bits();
        for (index, integers) in row.integers.iter_mut().enumerate() {
            let (line, bit) = self.integer_position(index * group);
            let both = (u64::from(word(&panel[line])) | u64::from(word(&panel[line + 1])) << 32) >> bit;
            *integers = [both % (1 << scale_bits), (both >> scale_bits) % (1 << offset_bits)].map(|value| value as u8);
        }
        for (index, quad) in row.codes[..inputs.next_multiple_of(SUBBLOCK)].as_chunks_mut().0.iter_mut().enumerate() {
            let lines = Panels::packed(self, panel).subblock(bits, 0, index / QUADS);
            *quad = codes::unpack_word(bits, index % QUADS, |line| word(&lines[line])).to_ne_bytes();
        }
        row
    }
}

fn pack_codes<const BITS: usize>(subblocks: &[[u8; SUBBLOCK]], lines: &mut [[u32; LANES]], lane: usize) {
    for (lines, &subblock) in lines.as_chunks_mut::<BITS>().0.iter_mut().zip(subblocks) {
        lines.iter_mut().zip(codes::pack::<BITS>(bytemuck::cast(subblock))).for_each(|(line, word)| line[lane] = word);
    }
}

fn words_mut(panel: &mut [CacheLine]) -> &mut [[u32; LANES]] {
    bytemuck::cast_slice_mut(panel)
}
