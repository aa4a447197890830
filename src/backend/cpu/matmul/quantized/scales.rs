//! Unpacks the scales and offsets of groups of weights to f32, for every scheme.

use std::ops::Range;

use bytemuck::Zeroable;

use super::layout::{Layout, SUBBLOCK, SUPERBLOCK};
use crate::backend::DType;
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::encoding::{Offset, Scheme};
use crate::backend::simd::{CacheLine, Dot, IntVector, Kernel, Lanes, Vector};

/// One group's scales and offsets, for each panel of a block. A weight is its scale times the integer that the kernel
/// multiplies, plus its offset.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct GroupScales {
    pub scales: [Lanes; TILE_PANELS],
    pub offsets: [Lanes; TILE_PANELS],
}

/// Unpacks the scales and offsets of a range of sub-blocks, for all panels of a block.
pub struct Unpack<'a> {
    pub layout: &'a Layout,
    pub block: &'a [CacheLine],
    pub subblocks: Range<usize>,
    pub output: &'a mut Vec<GroupScales>,
}

impl Kernel for Unpack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        // With few rows this is much of the work, so the commonest schemes get branch-free code for their layout.
        macro_rules! static_layouts {
            ($($scheme:ident)*) => {$(
                if self.layout.scheme == Scheme::$scheme {
                    return self.unpack_all::<D::Vector>(&const { Layout::new(Scheme::$scheme) });
                }
            )*};
        }
        static_layouts!(Q4_K Q6_K Q8_0 Q4_0 Q5_0 Q5_K);
        let layout = *self.layout;
        self.unpack_all::<D::Vector>(&layout);
    }
}

impl Unpack<'_> {
    #[inline(always)]
    fn unpack_all<V: Vector>(self, layout: &Layout) {
        let groups = self.subblocks.len() * (SUBBLOCK / layout.group());
        self.output.resize(self.output.len().max(groups), GroupScales::zeroed());
        for (index, output) in self.output[..groups].iter_mut().enumerate() {
            let depth = self.subblocks.start * SUBBLOCK + index * layout.group();
            for panel in 0..TILE_PANELS {
                let first_line =
                    panel * (self.block.len() / TILE_PANELS) + depth / SUPERBLOCK * layout.superblock_lines();
                let [scale, offset] =
                    read::<V>(layout, &self.block[first_line..][..layout.header_lines], depth % SUPERBLOCK);
                output.scales[panel] = scale.lanes();
                if layout.has_offsets() {
                    output.offsets[panel] = offset.lanes();
                }
            }
        }
    }
}

/// Reads the scales and offsets of all 16 columns, for the group at `depth` within a superblock.
#[inline(always)]
pub fn read<V: Vector>(layout: &Layout, header: &[CacheLine], depth: usize) -> [V; 2] {
    let (scheme, (line, bit)) = (&layout.scheme, layout.integer_position(depth));
    let [scale_bits, offset_bits] = scheme.group_bits();
    let mut integers = V::Int::splat(0);
    if scale_bits + offset_bits > 0 {
        integers = V::Int::load(&header[line]).shift_right(bit);
        if !(scale_bits + offset_bits).is_power_of_two() && bit + scale_bits + offset_bits > 32 {
            integers = integers.or(V::Int::load(&header[line + 1]).shift_left(32 - bit));
        }
    }
    let mut scale = float::<V>(layout, header, depth, 0);
    if let Some(group) = scheme.group_scale {
        let signed = low_bits(integers, group.bits).add(V::Int::splat(u32::from(group.zero).wrapping_neg()));
        scale = scale.mul(V::from_integers(signed));
    }
    let integer = V::from_integers(low_bits(integers.shift_right(scale_bits), offset_bits));
    // The kernel subtracts the zero point from each weight, but codes with an offset count up from 0, so the offset
    // must add it back.
    let zero = V::splat(layout.zero.into());
    let offset = match scheme.offset {
        Offset::None => V::splat(0.0),
        Offset::Block if layout.zero == 0 => float(layout, header, depth, 1),
        Offset::Block => scale.mul(zero).add(float(layout, header, depth, 1)),
        Offset::Group { .. } => integer.mul(float(layout, header, depth, 1)),
        Offset::ZeroPoint => scale.mul(zero.sub(integer)),
    };
    [scale, offset]
}

#[inline(always)]
fn low_bits<W: IntVector>(words: W, bits: usize) -> W {
    words.and(W::splat((1 << bits) - 1))
}

#[inline(always)]
fn float<V: Vector>(layout: &Layout, panel: &[CacheLine], depth: usize, which: usize) -> V {
    let (line, half) = layout.float_position(depth, which);
    match layout.scheme.float {
        DType::F16 => V::widen_f16(&panel[line], half),
        DType::BF16 => V::widen_bf16(&panel[line], half),
        _ => V::load(bytemuck::cast_ref(&panel[line])),
    }
}
