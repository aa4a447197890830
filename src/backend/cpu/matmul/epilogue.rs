//! The matmul's epilogue, which applies a fused activation to the finished sums and stores them.

use std::ops::Range;

use crate::backend::Activation;
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::simd::{LANES, Lanes, Vector, prefetch_for_write};

/// The operation that turns a tile's sums into output values.
#[derive(Clone, Copy, PartialEq)]
pub enum Epilogue {
    Store,
    /// The panels alternate between gate and up weights, and the output is `activation(gate) * up`.
    Glu(Activation),
    /// The output already holds `gate`, the sums are `up`, and the output becomes `activation(gate) * up`.
    GluInPlace(Activation),
}

impl Epilogue {
    /// The number of output columns that one block of panels produces.
    pub fn block_outputs(self) -> usize {
        TILE_PANELS * LANES / if matches!(self, Self::Glu(_)) { 2 } else { 1 }
    }

    #[inline(always)]
    fn apply<V: Vector>(self, sums: &[Lanes; TILE_PANELS], vector: usize, output: &mut Lanes) {
        let (activation, gate, up) = match self {
            Self::Store => return *output = V::load(&sums[vector]).lanes(),
            Self::Glu(activation) => (activation, V::load(&sums[2 * vector]), V::load(&sums[2 * vector + 1])),
            Self::GluInPlace(activation) => (activation, V::load(output), V::load(&sums[vector])),
        };
        *output = glu(activation, gate, up).lanes();
    }
}

/// SwiGLU or GeGLU.
#[inline(always)]
pub fn glu<V: Vector>(activation: Activation, gate: V, up: V) -> V {
    let gate = match activation {
        Activation::Silu => gate.silu(),
        Activation::GeluTanh => gate.gelu_tanh(),
    };
    gate.mul(up)
}

/// The output columns that one block of panels writes, in all of its task's rows.
pub struct OutputTile<'a> {
    pub first_row: usize,
    pub columns: Range<usize>,
    pub epilogue: Epilogue,
    pub output: &'a Disjoint<'a, f32>,
    pub stride: usize,
}

impl OutputTile<'_> {
    #[inline(always)]
    fn range(&self, row: usize) -> Range<usize> {
        let start = (self.first_row + row) * self.stride;
        start + self.columns.start..start + self.columns.end
    }

    /// Prefetches the output of `rows` while their sums are computed. A long prompt's output is far larger than the
    /// CPU's caches.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>) {
        for range in rows.map(|row| self.range(row)) {
            range.step_by(LANES).for_each(|at| prefetch_for_write(self.output.address(at)));
        }
    }

    #[inline(always)]
    pub fn store<V: Vector>(&self, rows: Range<usize>, sums: &[[Lanes; TILE_PANELS]]) {
        for (row, sums) in rows.zip(sums) {
            // SAFETY: these columns belong to this block and these rows to its matrix, and each block is one task.
            let (vectors, rest) = unsafe { self.output.slice(self.range(row)) }.as_chunks_mut();
            // An explicit loop, because `copy_from_slice` would call `memcpy` for at most four vectors.
            for (vector, output) in vectors.iter_mut().enumerate() {
                self.epilogue.apply::<V>(sums, vector, output);
            }
            if !rest.is_empty() {
                let mut padded = [0.0; LANES];
                padded[..rest.len()].copy_from_slice(rest);
                self.epilogue.apply::<V>(sums, vectors.len(), &mut padded);
                rest.copy_from_slice(&padded[..rest.len()]);
            }
        }
    }
}
