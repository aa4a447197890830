//! The bit packing of quantised codes. A sub-block of `b`-bit codes takes `b` cache lines.
//!
//! The first `b` quads are in the low bits of the lines' bytes, so one mask extracts each. The other quads are split
//! into bit fields that fill the high bits.

use std::ops::Range;

use super::layout::{Layout, Panels, QUADS};
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::simd::{CacheLine, Dot, IntVector, Kernel, Vector};

/// A range of bits from each of a quad's four codes, and where it is stored.
#[derive(Clone, Copy)]
struct BitField {
    line: usize,
    /// How far the bits are shifted left from their position in the codes.
    shift: usize,
    /// The bits' position in the codes. An unused field has the mask 0.
    mask: u32,
}

/// The fields that make up each quad, indexed by the bits per code and then by the quad.
const BIT_FIELDS: [[[BitField; 3]; QUADS]; 9] = {
    const fn mask(bits: usize) -> u32 {
        ((1 << bits) - 1) * 0x0101_0101
    }
    let mut fields = [[[BitField { line: 0, shift: 0, mask: 0 }; 3]; QUADS]; 9];
    let mut index = 2 * QUADS;
    while index < 9 * QUADS {
        let (bits, quad) = (index / QUADS, index % QUADS);
        if quad < bits {
            fields[bits][quad][0] = BitField { line: quad, shift: 0, mask: mask(bits) };
        }
        let (spare, mut done, mut count) = (8 - bits, 0, 0);
        while quad >= bits && bits != 7 && done < bits {
            let at = (quad - bits) * bits + done;
            let length = if bits - done < spare - at % spare { bits - done } else { spare - at % spare };
            fields[bits][quad][count] =
                BitField { line: at / spare, shift: bits + at % spare - done, mask: mask(length) << done };
            (done, count) = (done + length, count + 1);
        }
        index += 1;
    }
    fields
};

/// Packs one column's sub-block into the first `BITS` words of the result.
#[inline(always)]
pub fn pack<const BITS: usize>(quads: [u32; QUADS]) -> [u32; QUADS] {
    let mut words = [0; QUADS];
    unrolled!(quad, 8, {
        for field in BIT_FIELDS[BITS][quad] {
            words[field.line] |= (quads[quad] & field.mask) << field.shift;
        }
    });
    words
}

/// The inverse of [`pack`], for one quad.
pub fn unpack_word(bits: usize, quad: usize, word: impl Fn(usize) -> u32) -> u32 {
    BIT_FIELDS[bits][quad].iter().fold(0, |codes, field| codes | word(field.line) >> field.shift & field.mask)
}

/// Unpacks one quad of all 16 columns, into one byte for each code.
#[inline(always)]
pub fn unpack<W: IntVector>(bits: usize, quad: usize, lines: &[CacheLine]) -> W {
    if bits == 8 {
        return W::load(&lines[quad]);
    }
    let [first, second, third] = BIT_FIELDS[bits][quad];
    let mut codes = first.read::<W>(lines);
    if second.mask != 0 {
        codes = codes.or(second.read(lines));
    }
    if third.mask != 0 {
        codes = codes.or(third.read(lines));
    }
    codes
}

impl BitField {
    #[inline(always)]
    fn read<W: IntVector>(self, lines: &[CacheLine]) -> W {
        W::load(&lines[self.line]).shift_right(self.shift).and(W::splat(self.mask))
    }
}

/// Unpacks a range of sub-blocks into one byte for each weight, for each panel of a block in turn.
pub struct Unpack<'a> {
    pub layout: &'a Layout,
    pub block: &'a [CacheLine],
    pub subblocks: Range<usize>,
    pub output: &'a mut [CacheLine],
}

impl Kernel for Unpack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        match (self.layout.scheme.bits, self.layout.codebook.is_some()) {
            (2, _) => self.unpack_all::<<D::Vector as Vector>::Int, 2, false>(),
            (3, _) => self.unpack_all::<<D::Vector as Vector>::Int, 3, false>(),
            (4, false) => self.unpack_all::<<D::Vector as Vector>::Int, 4, false>(),
            (4, true) => self.unpack_all::<<D::Vector as Vector>::Int, 4, true>(),
            (5, _) => self.unpack_all::<<D::Vector as Vector>::Int, 5, false>(),
            (6, _) => self.unpack_all::<<D::Vector as Vector>::Int, 6, false>(),
            (bits, _) => unreachable!("codes of {bits} bits are not unpacked"),
        }
    }
}

impl Unpack<'_> {
    #[inline(always)]
    fn unpack_all<W: IntVector, const BITS: usize, const HAS_CODEBOOK: bool>(self) {
        let (panels, codebook) = (Panels::packed(self.layout, self.block), self.layout.codebook.unwrap_or_default());
        let mut outputs = self.output.as_chunks_mut::<QUADS>().0.iter_mut();
        for panel in 0..TILE_PANELS {
            for (subblock, output) in self.subblocks.clone().zip(&mut outputs) {
                let lines = panels.subblock(BITS, panel, subblock);
                unrolled!(quad, 8, {
                    let codes = unpack::<W>(BITS, quad, lines);
                    output[quad] = if HAS_CODEBOOK { codes.lookup(&codebook) } else { codes }.line();
                });
            }
        }
    }
}
