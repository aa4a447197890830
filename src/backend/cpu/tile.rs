//! The size of the micro-kernels' register tile, and strided views of its operands.

use std::ops::Range;

/// The maximum number of rows in a tile (MR in BLIS).
pub const TILE_ROWS: usize = 6;
/// The maximum number of panels in a tile. Each has 16 columns, so BLIS's NR is 64.
pub const TILE_PANELS: usize = 4;

/// Splits `rows` into the fewest tiles, whose sizes differ by at most one.
pub fn row_tiles(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    even_tiles(rows, TILE_ROWS)
}

pub fn even_tiles(rows: usize, max_rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let tiles = rows.div_ceil(max_rows);
    (0..tiles).map(move |tile| tile * rows / tiles..(tile + 1) * rows / tiles)
}

/// The rows of its input that a matmul multiplies.
#[derive(Clone, Copy)]
pub enum InputRows<'a> {
    /// Consecutive rows, from this one on.
    From(usize),
    /// These rows, such as the tokens that were routed to one expert.
    Listed(&'a [u32]),
}

/// Rows of `T` that start `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    data: &'a [T],
    stride: usize,
    /// If present, row `r` of the view is row `indices[r]` of the data.
    indices: Option<&'a [u32]>,
}

impl<'a, T> Strided<'a, T> {
    #[inline(always)]
    pub fn new(data: &'a [T], stride: usize) -> Self {
        Self { data, stride, indices: None }
    }

    /// Returns the view of some rows of this view, which must have all its rows.
    #[inline(always)]
    pub fn select(self, rows: InputRows<'a>) -> Self {
        match rows {
            InputRows::From(first) => self.offset(first, 0),
            InputRows::Listed(indices) => Self { indices: Some(indices), ..self },
        }
    }

    /// Returns the view that starts at `row` and skips the first `skip` elements of each row.
    #[inline(always)]
    pub fn offset(self, row: usize, skip: usize) -> Self {
        match self.indices {
            None => Self { data: &self.data[row * self.stride + skip..], ..self },
            Some(indices) => Self { data: &self.data[skip..], indices: Some(&indices[row..]), ..self },
        }
    }

    /// Returns the first `length` elements of each of the first `N` rows.
    #[inline(always)]
    pub fn rows<const N: usize>(self, length: usize) -> [&'a [T]; N] {
        let mut rows = [&self.data[..length]; N];
        unrolled!(row, N, {
            let index = if let Some(indices) = self.indices { indices[row] as usize } else { row };
            rows[row] = &self.data[index * self.stride..][..length];
        });
        rows
    }
}

/// Returns element `at` of each row.
#[inline(always)]
pub fn column<T, Row: AsRef<[T]> + ?Sized, const N: usize>(rows: [&Row; N], at: usize) -> [&T; N] {
    let mut elements = [&rows[0].as_ref()[at]; N];
    unrolled!(index, N, {
        elements[index] = &rows[index].as_ref()[at];
    });
    elements
}
