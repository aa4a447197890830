//! The intermediate form of quantised weights between a file format and a back end, with one byte for each code.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::{Offset, Scheme};

/// Reads a quantised matrix from one file format. Decoding only unpacks bits, so it is lossless.
pub trait Decode: Send + Sync {
    fn decode(&self, rows: Range<usize>) -> Result<QuantizedRows>;

    /// Returns a copy of the tensor in memory, if the format scatters each row across the whole tensor.
    fn buffered(&self) -> Result<Option<Arc<dyn Decode>>> {
        Ok(None)
    }
}

/// Rows of a quantised matrix. Each row is padded to a whole number of blocks.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedRows {
    pub scheme: Scheme,
    /// The number of weights in a row, without the padding.
    pub columns: usize,
    pub codes: Vec<u8>,
    /// The scale and the offset of each block.
    pub floats: Vec<[f32; 2]>,
    /// The integer scale and the integer offset of each group.
    pub integers: Vec<[u8; 2]>,
}

/// A mutable view of one block of [`QuantizedRows`].
pub struct Block<'a> {
    pub codes: &'a mut [u8],
    pub floats: &'a mut [f32; 2],
    pub integers: &'a mut [[u8; 2]],
}

impl QuantizedRows {
    pub fn zeroed(scheme: Scheme, rows: usize, columns: usize) -> Self {
        let weights = rows * columns.next_multiple_of(scheme.block);
        let (floats, integers) = (vec![[0.0; 2]; weights / scheme.block], vec![[0; 2]; weights / scheme.group]);
        Self { scheme, columns, codes: vec![0; weights], floats, integers }
    }

    pub fn padded_columns(&self) -> usize {
        self.columns.next_multiple_of(self.scheme.block)
    }

    pub fn rows(&self) -> usize {
        self.codes.len() / self.padded_columns()
    }

    /// Iterates over the blocks in row-major order.
    pub fn blocks_mut(&mut self) -> impl Iterator<Item = Block<'_>> {
        let integers = self.integers.chunks_exact_mut(self.scheme.block / self.scheme.group);
        let parts = self.codes.chunks_exact_mut(self.scheme.block).zip(&mut self.floats).zip(integers);
        parts.map(|((codes, floats), integers)| Block { codes, floats, integers })
    }

    /// Copies the given columns of the given rows. `columns` must start at a block boundary.
    pub fn select(&self, rows: impl Iterator<Item = usize>, columns: Range<usize>) -> Self {
        let Scheme { block, group, .. } = self.scheme;
        let mut selected = Self::zeroed(self.scheme, 0, columns.len());
        for start in rows.map(|row| row * self.padded_columns() + columns.start) {
            let end = start + selected.padded_columns();
            selected.codes.extend_from_slice(&self.codes[start..end]);
            selected.floats.extend_from_slice(&self.floats[start / block..end / block]);
            selected.integers.extend_from_slice(&self.integers[start / group..end / group]);
        }
        selected
    }

    /// Returns the weights as f32, in row-major order and without the padding.
    pub fn dequantize(&self) -> Vec<f32> {
        let (scheme, padded) = (&self.scheme, self.padded_columns());
        let table: Vec<f32> = (0..1 << scheme.bits).map(|code: usize| scheme.values.of(code as u8)).collect();
        let mut weights = Vec::with_capacity(self.rows() * self.columns);
        for (group, codes) in self.codes.chunks(scheme.group).enumerate() {
            let [group_scale, group_offset] = self.integers[group];
            let [scale, offset] = self.floats[group * scheme.group / scheme.block];
            let scale = scheme.group_scale.map_or(scale, |s| scale * (f32::from(group_scale) - f32::from(s.zero)));
            let (zero_point, offset) = match scheme.offset {
                Offset::None => (0.0, 0.0),
                Offset::Block => (0.0, offset),
                Offset::Group { .. } => (0.0, offset * f32::from(group_offset)),
                Offset::ZeroPoint => (f32::from(group_offset), 0.0),
            };
            let used = codes.iter().take(self.columns.saturating_sub(group * scheme.group % padded));
            weights.extend(used.map(|&code| scale * (table[usize::from(code)] - zero_point) + offset));
        }
        weights
    }
}

impl Decode for QuantizedRows {
    fn decode(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        Ok(self.select(rows, 0..self.columns))
    }
}
