//! RMSNorm, alone and fused with the residual addition.

use super::activations::{Activations, ROWS_PER_TASK};
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::simd::{Dot, Isa, Kernel, LANES, Lanes, Vector};
use crate::backend::thread_pool::ThreadPool;

pub struct Norm {
    /// The weights, padded with zeros to whole vectors.
    weight: Vec<Lanes>,
    width: usize,
    epsilon: f32,
}

impl Norm {
    pub fn new(values: &[f32], epsilon: f32) -> Self {
        let mut weight = vec![[0.0; LANES]; values.len().div_ceil(LANES)];
        weight.as_flattened_mut()[..values.len()].copy_from_slice(values);
        Self { weight, width: values.len(), epsilon }
    }

    /// Normalises one row in place. Its padding must be zero.
    #[inline(always)]
    pub fn apply<V: Vector>(&self, row: &mut [Lanes]) {
        let mut squares = V::splat(0.0);
        for values in &row[..self.weight.len()] {
            squares = V::load(values).mul_add(V::load(values), squares);
        }
        let scale = V::splat((squares.reduce_sum() / self.width as f32 + self.epsilon).sqrt().recip());
        for (values, weight) in row.iter_mut().zip(&self.weight) {
            *values = V::load(values).mul(scale).mul(V::load(weight)).lanes();
        }
    }

    /// Adds `update` to `residual`, and writes the normalised sum to `output`.
    pub fn add_and_apply(
        &self,
        isa: Isa,
        pool: &ThreadPool,
        residual: &mut Activations,
        update: Option<&Activations>,
        output: &mut Activations,
    ) {
        output.reshape(residual.count(), residual.width());
        let stride = residual.stride();
        let output = Disjoint::new(output.vectors_mut());
        pool.for_each_chunk(residual.vectors_mut(), ROWS_PER_TASK * stride, |task, residual| {
            let start = task * ROWS_PER_TASK * stride;
            let range = start..start + residual.len();
            let update = update.map(|update| &update.vectors()[range.clone()]);
            // SAFETY: the output's range is the same as that of the residual's chunk, and chunks do not overlap.
            isa.run(AddNorm { norm: self, residual, update, output: unsafe { output.slice(range) }, stride });
        });
    }
}

struct AddNorm<'a> {
    norm: &'a Norm,
    residual: &'a mut [Lanes],
    update: Option<&'a [Lanes]>,
    output: &'a mut [Lanes],
    stride: usize,
}

impl Kernel for AddNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        for start in (0..self.residual.len()).step_by(self.stride) {
            let row = start..start + self.norm.weight.len();
            let residual = &mut self.residual[row.clone()];
            if let Some(update) = self.update {
                for (sum, update) in residual.iter_mut().zip(&update[row.clone()]) {
                    *sum = D::Vector::load(sum).add(D::Vector::load(update)).lanes();
                }
            }
            let output = &mut self.output[row];
            output.copy_from_slice(residual);
            self.norm.apply::<D::Vector>(output);
        }
    }
}
