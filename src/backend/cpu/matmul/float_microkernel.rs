//! The float micro-kernel: the inner loop of the matmul and of attention. It multiplies a few rows by a few panels,
//! with the accumulators in registers.

use crate::backend::cpu::activations::Activations;
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tile::{Strided, TILE_PANELS, TILE_ROWS, column};
use crate::backend::simd::{CacheLine, FloatDot, Lanes, Vector};

/// Views activations as rows of `D::Pair`. The rows must already be in the form that `D` reads.
#[inline(always)]
pub fn pairs<D: FloatDot>(rows: &Activations) -> Strided<'_, D::Pair> {
    Strided::new(bytemuck::cast_slice(rows.vectors()), rows.stride() * size_of::<Lanes>() / size_of::<D::Pair>())
}

/// The product of `rows` rows of activations and `panels` panels of weights, over `depth` cache lines of each panel.
pub struct MicroKernel<'a, D: FloatDot> {
    pub activations: Strided<'a, D::Pair>,
    pub rows: usize,
    pub weights: Strided<'a, CacheLine>,
    pub panels: usize,
    pub depth: usize,
}

impl<D: FloatDot> MicroKernel<'_, D> {
    /// Adds the product of row `r` and panel `p` to `sums[r * stride + p]`. There are at most [`TILE_ROWS`] rows.
    #[inline(always)]
    pub fn add_to(&self, sums: &mut [Lanes], stride: usize, prefetcher: &mut impl Prefetcher) {
        match self.rows {
            1 => self.add_rows::<1>(sums, stride, prefetcher),
            2 => self.add_rows::<2>(sums, stride, prefetcher),
            3 => self.add_rows::<3>(sums, stride, prefetcher),
            4 => self.add_rows::<4>(sums, stride, prefetcher),
            5 => self.add_rows::<5>(sums, stride, prefetcher),
            _ => self.add_rows::<TILE_ROWS>(sums, stride, prefetcher),
        }
    }

    /// Multiplies `R` rows by all panels, taking as many panels at once as leaves enough registers for the operands.
    #[inline(always)]
    fn add_rows<const R: usize>(&self, sums: &mut [Lanes], stride: usize, prefetcher: &mut impl Prefetcher) {
        let mut panel = 0;
        while panel < self.panels {
            let (left, sums) = (self.panels - panel, &mut sums[panel..]);
            panel += if const { R * TILE_PANELS < D::Vector::REGISTERS } && left >= TILE_PANELS {
                self.add_tile::<R, TILE_PANELS>(panel, sums, stride, prefetcher)
            } else if const { R * 2 + 2 < D::Vector::REGISTERS } && left >= 2 {
                self.add_tile::<R, 2>(panel, sums, stride, prefetcher)
            } else {
                self.add_tile::<R, 1>(panel, sums, stride, prefetcher)
            };
        }
    }

    /// The inner loop, for a tile of `R` rows and the `P` panels from `panel` on. Returns `P`.
    #[inline(always)]
    fn add_tile<const R: usize, const P: usize>(
        &self,
        panel: usize,
        sums: &mut [Lanes],
        stride: usize,
        prefetcher: &mut impl Prefetcher,
    ) -> usize {
        let depth = self.depth;
        let rows = self.activations.rows::<R>(depth);
        let panels = self.weights.offset(panel, 0).rows::<P>(depth);
        prefetcher.begin(panel, P * depth);
        let mut acc = [[D::Vector::splat(0.0); P]; R];
        unrolled!(r, R, {
            unrolled!(p, P, {
                acc[r][p] = D::Vector::load(&sums[r * stride + p]);
            });
        });
        for k in 0..depth {
            let (pairs, lines) = (column(rows, k), column(panels, k));
            prefetcher.step::<P>();
            D::fma(&mut acc, pairs, lines);
        }
        unrolled!(r, R, {
            unrolled!(p, P, {
                sums[r * stride + p] = acc[r][p].lanes();
            });
        });
        P
    }
}
