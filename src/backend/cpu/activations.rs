//! The f32 activations that pass between operations.

use super::tile::TILE_PANELS;
use crate::backend::disjoint::Disjoint;
use crate::backend::simd::{CacheLine, LANES, Lanes};

/// Rows for one task of a row-by-row operation. Fewer are not worth waking a worker.
pub const ROWS_PER_TASK: usize = 16;

/// f32 activations, one row for each token.
///
/// Rows are padded so that kernels work on whole tiles. Whoever writes a row sets the rest of its last vector to zero.
#[derive(Default)]
pub struct Activations {
    storage: Vec<CacheLine>,
    count: usize,
    width: usize,
}

impl Activations {
    /// Leaves the contents unspecified.
    pub fn reshape(&mut self, count: usize, width: usize) {
        (self.count, self.width) = (count, width);
        let needed = count * self.stride();
        if self.storage.len() < needed {
            self.storage = bytemuck::zeroed_vec(needed);
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The distance between rows, in vectors. The extra one keeps rows out of each other's cache sets.
    pub fn stride(&self) -> usize {
        self.width.div_ceil(LANES).next_multiple_of(TILE_PANELS) + 1
    }

    /// All rows with their padding.
    pub fn vectors(&self) -> &[Lanes] {
        bytemuck::cast_slice(&self.storage[..self.count * self.stride()])
    }

    pub fn vectors_mut(&mut self) -> &mut [Lanes] {
        let length = self.count * self.stride();
        bytemuck::cast_slice_mut(&mut self.storage[..length])
    }

    /// The vectors that hold a row.
    pub fn row_vectors(&self, row: usize) -> &[Lanes] {
        &self.vectors()[row * self.stride()..][..self.width.div_ceil(LANES)]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.row_vectors(row).as_flattened()[..self.width]
    }

    /// Gives it this shape, for threads that write single values, and returns the distance between rows too.
    pub fn reshape_shared(&mut self, count: usize, width: usize) -> (Disjoint<'_, f32>, usize) {
        self.reshape(count, width);
        let stride = self.stride() * LANES;
        self.vectors_mut().as_flattened_mut().chunks_mut(stride).for_each(|row| row[width..].fill(0.0));
        (Disjoint::new(self.vectors_mut().as_flattened_mut()), stride)
    }

    /// Zeroes the padding and returns the rest.
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let (stride, width) = (self.stride(), self.width);
        let (values, padding) = self.vectors_mut()[row * stride..][..stride].as_flattened_mut().split_at_mut(width);
        padding.fill(0.0);
        values
    }
}

/// Fills `vectors` with `values` and then with zeros.
#[inline(always)]
pub fn copy_padded(values: &[f32], vectors: &mut [Lanes]) {
    let (own, padding) = vectors.as_flattened_mut().split_at_mut(values.len());
    own.copy_from_slice(values);
    padding.fill(0.0);
}
