//! The register tile that linear layers and attention share: a few rows times a few panels.

use crate::backend::cpu::activations::Activations;
use crate::backend::cpu::prefetch::Lookahead;
use crate::backend::cpu::tile::{Strided, TILE_PANELS, TILE_ROWS, across};
use crate::backend::simd::{CacheLine, Lanes, Step, Vector};

/// Rows that hold activations in the form that `D` reads.
#[inline(always)]
pub fn pairs<D: Step>(rows: &Activations) -> Strided<'_, D::Pair> {
    Strided {
        data: bytemuck::cast_slice(rows.vectors()),
        stride: rows.stride() * size_of::<Lanes>() / size_of::<D::Pair>(),
    }
}

/// The product of `rows` rows of activations and `panels` panels, over `depth` lines.
pub struct MicroKernel<'a, D: Step> {
    pub activations: Strided<'a, D::Pair>,
    pub rows: usize,
    pub weights: Strided<'a, CacheLine>,
    pub panels: usize,
    pub depth: usize,
}

impl<D: Step> MicroKernel<'_, D> {
    /// Adds the product of row `r` and panel `p` to `sums[r * stride + p]`. There are at most [`TILE_ROWS`] rows.
    #[inline(always)]
    pub fn add_to(&self, sums: &mut [Lanes], stride: usize, lookahead: &mut impl Lookahead) {
        match self.rows {
            1 => self.add_rows::<1>(sums, stride, lookahead),
            2 => self.add_rows::<2>(sums, stride, lookahead),
            3 => self.add_rows::<3>(sums, stride, lookahead),
            4 => self.add_rows::<4>(sums, stride, lookahead),
            5 => self.add_rows::<5>(sums, stride, lookahead),
            _ => self.add_rows::<TILE_ROWS>(sums, stride, lookahead),
        }
    }

    /// Takes as many panels at once as leave registers for the operands.
    #[inline(always)]
    fn add_rows<const R: usize>(&self, sums: &mut [Lanes], stride: usize, lookahead: &mut impl Lookahead) {
        let mut panel = 0;
        while panel < self.panels {
            let (left, sums) = (self.panels - panel, &mut sums[panel..]);
            panel += if const { R * TILE_PANELS < D::Vector::REGISTERS } && left >= TILE_PANELS {
                self.add_tile::<R, TILE_PANELS>(panel, sums, stride, lookahead)
            } else if const { R * 2 + 2 < D::Vector::REGISTERS } && left >= 2 {
                self.add_tile::<R, 2>(panel, sums, stride, lookahead)
            } else {
                self.add_tile::<R, 1>(panel, sums, stride, lookahead)
            };
        }
    }

    #[inline(always)]
    fn add_tile<const R: usize, const P: usize>(
        &self,
        panel: usize,
        sums: &mut [Lanes],
        stride: usize,
        lookahead: &mut impl Lookahead,
    ) -> usize {
        let depth = self.depth;
        let rows = self.activations.first::<R>(depth);
        let panels = self.weights.from(panel, 0).first::<P>(depth);
        lookahead.begin(panel, P * depth);
        let mut tile = [[D::Vector::splat(0.0); P]; R];
        for r in 0..R {
            for p in 0..P {
                tile[r][p] = D::Vector::load(&sums[r * stride + p]);
            }
        }
        for k in 0..depth {
            let (pairs, lines) = (across(rows, k), across(panels, k));
            lookahead.step::<P>();
            D::step(&mut tile, pairs, lines);
        }
        for r in 0..R {
            for p in 0..P {
                sums[r * stride + p] = tile[r][p].lanes();
            }
        }
        P
    }
}
