//! The f32 activations that pass between operations.

use super::tile::TILE_PANELS;
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::simd::{CacheLine, LANES, Lanes, Vector};

/// The rows in one task of a row-wise operation. Fewer rows are not worth waking a worker thread for.
pub const ROWS_PER_TASK: usize = 16;

/// A matrix of f32 activations, with one row for each token.
///
/// Rows are padded so that kernels can work on whole tiles. Code that writes a row must set the unused lanes of the
/// row's last vector to zero.
#[derive(Default)]
pub struct Activations {
    storage: Vec<CacheLine>,
    count: usize,
    width: usize,
}

impl Activations {
    /// Sets the number of rows and their width. The contents are unspecified afterwards.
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

    /// The distance between rows, in vectors. One extra vector keeps rows from mapping to the same CPU cache sets.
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

    /// The vectors that hold a row's values.
    pub fn row_vectors(&self, row: usize) -> &[Lanes] {
        &self.vectors()[row * self.stride()..][..self.width.div_ceil(LANES)]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.row_vectors(row).as_flattened()[..self.width]
    }

    /// Sets the shape and zeroes the unused lanes, so that several threads can fill in the values. Also returns the
    /// distance between rows, in values.
    pub fn reshape_shared(&mut self, count: usize, width: usize) -> (Disjoint<'_, f32>, usize) {
        self.reshape(count, width);
        let stride = self.stride() * LANES;
        let padding = width..width.next_multiple_of(LANES);
        self.vectors_mut().as_flattened_mut().chunks_mut(stride).for_each(|row| row[padding.clone()].fill(0.0));
        (Disjoint::new(self.vectors_mut().as_flattened_mut()), stride)
    }

    /// Becomes a copy of some rows of `input`.
    pub fn gather(&mut self, input: &Self, rows: impl ExactSizeIterator<Item = usize>) {
        self.reshape(rows.len(), input.width);
        rows.enumerate().for_each(|(index, row)| self.row_mut(index).copy_from_slice(input.row(row)));
    }

    /// Zeroes a row's padding and returns its values for writing.
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let (stride, width) = (self.stride(), self.width);
        let (values, padding) = self.vectors_mut()[row * stride..][..stride].as_flattened_mut().split_at_mut(width);
        padding.fill(0.0);
        values
    }
}

/// Copies `values` to the start of `vectors`, and fills the remainder with zeros.
#[inline(always)]
pub fn copy_padded(values: &[f32], vectors: &mut [Lanes]) {
    let (own, padding) = vectors.as_flattened_mut().split_at_mut(values.len());
    own.copy_from_slice(values);
    padding.fill(0.0);
}

/// Adds `scale * values` to `sums`.
#[inline(always)]
pub fn add_scaled<V: Vector>(sums: &mut [Lanes], values: &[Lanes], scale: f32) {
    for (sum, values) in sums.iter_mut().zip(values) {
        *sum = V::load(values).mul_add(V::splat(scale), V::load(sum)).lanes();
    }
}
