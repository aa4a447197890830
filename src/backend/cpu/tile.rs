//! The register tile that linear layers and attention share: a few rows times a few panels.

use std::ops::Range;

use super::simd::{Dot, Lanes, Line, Vector, prefetch};

/// The most rows in a tile.
pub const TILE_ROWS: usize = 6;
/// The most panels in a tile.
pub const TILE_PANELS: usize = 4;

/// Cuts `rows` into the fewest tiles, as evenly as possible.
pub fn row_tiles(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    even_tiles(rows, TILE_ROWS)
}

pub fn even_tiles(rows: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let tiles = rows.div_ceil(most);
    (0..tiles).map(move |tile| tile * rows / tiles..(tile + 1) * rows / tiles)
}

/// Fetches what will be read next, a little for each line that is multiplied now, so that memory and arithmetic
/// overlap.
pub struct Lookahead {
    address: *const u8,
    bytes_per_line: usize,
}

impl Lookahead {
    /// Covers as many lines from `next` on as are now being read, when each of those is read `passes` times.
    #[inline(always)]
    pub fn new(next: *const Line, passes: usize) -> Self {
        Self { address: next.cast(), bytes_per_line: size_of::<Line>().div_ceil(passes) }
    }

    /// The part that goes with reading `count` runs of `lines` lines side by side.
    #[inline(always)]
    pub fn take(&mut self, count: usize, lines: usize) -> Runs {
        let runs = Runs { address: self.address, step: self.bytes_per_line, length: lines * self.bytes_per_line };
        self.address = self.address.wrapping_add(count * runs.length);
        runs
    }
}

/// Memory that is fetched in several runs at once, which an Intel core does faster than in one.
#[derive(Clone, Copy)]
pub struct Runs {
    /// How far the first run has come.
    address: *const u8,
    step: usize,
    length: usize,
}

impl Runs {
    #[inline(always)]
    pub fn advance<const COUNT: usize>(&mut self) {
        (0..COUNT).for_each(|run| prefetch(self.address.wrapping_add(run * self.length)));
        self.address = self.address.wrapping_add(self.step);
    }

    /// The runs from `run` on.
    #[inline(always)]
    pub fn from(self, run: usize) -> Self {
        Self { address: self.address.wrapping_add(run * self.length), ..self }
    }

    #[inline(always)]
    pub fn skip(&mut self, lines: usize) {
        self.address = self.address.wrapping_add(lines * self.step);
    }
}

/// Rows of `T` that start `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    pub data: &'a [T],
    pub stride: usize,
}

impl<'a, T> Strided<'a, T> {
    /// The same rows from `row` on, without their first `skip` elements.
    #[inline(always)]
    pub fn from(self, row: usize, skip: usize) -> Self {
        Self { data: &self.data[row * self.stride + skip..], stride: self.stride }
    }

    #[inline(always)]
    fn first<const N: usize>(self, length: usize) -> [&'a [T]; N] {
        let mut rows = [&self.data[..length]; N];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &self.data[index * self.stride..][..length];
        }
        rows
    }
}

/// The product of `rows` rows of activations and `panels` panels, over `depth` lines.
pub struct Product<'a, D: Dot> {
    pub activations: Strided<'a, D::Pair>,
    pub rows: usize,
    pub weights: Strided<'a, Line>,
    pub panels: usize,
    pub depth: usize,
}

impl<D: Dot> Product<'_, D> {
    /// Adds the product of row `r` and panel `p` to `sums[r * stride + p]`. There are at most [`TILE_ROWS`] rows.
    #[inline(always)]
    pub fn add_to(&self, sums: &mut [Lanes], stride: usize, lookahead: &mut Lookahead) {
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
    fn add_rows<const R: usize>(&self, sums: &mut [Lanes], stride: usize, lookahead: &mut Lookahead) {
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
        lookahead: &mut Lookahead,
    ) -> usize {
        let (depth, mut ahead) = (self.depth, lookahead.take(P, self.depth));
        let rows = self.activations.first::<R>(depth);
        let panels = self.weights.from(panel, 0).first::<P>(depth);
        let mut tile = [[D::Vector::splat(0.0); P]; R];
        for r in 0..R {
            for p in 0..P {
                tile[r][p] = D::Vector::load(&sums[r * stride + p]);
            }
        }
        for k in 0..depth {
            let (mut pairs, mut lines) = ([&rows[0][k]; R], [&panels[0][k]; P]);
            for r in 0..R {
                pairs[r] = &rows[r][k];
            }
            for p in 0..P {
                lines[p] = &panels[p][k];
            }
            ahead.advance::<P>();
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
