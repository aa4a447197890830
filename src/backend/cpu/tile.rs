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

/// Rows of `T` that start `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    pub data: &'a [T],
    pub stride: usize,
}

impl<'a, T> Strided<'a, T> {
    /// Returns the view that starts at `row` and skips the first `skip` elements of each row.
    #[inline(always)]
    pub fn offset(self, row: usize, skip: usize) -> Self {
        Self { data: &self.data[row * self.stride + skip..], stride: self.stride }
    }

    /// Returns the first `length` elements of each of the first `N` rows.
    #[inline(always)]
    pub fn rows<const N: usize>(self, length: usize) -> [&'a [T]; N] {
        let mut rows = [&self.data[..length]; N];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &self.data[index * self.stride..][..length];
        }
        rows
    }
}

/// Returns element `at` of each row.
#[inline(always)]
pub fn column<T, Row: AsRef<[T]> + ?Sized, const N: usize>(rows: [&Row; N], at: usize) -> [&T; N] {
    let mut elements = [&rows[0].as_ref()[at]; N];
    for index in 0..N {
        elements[index] = &rows[index].as_ref()[at];
    }
    elements
}
