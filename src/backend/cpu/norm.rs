//! RMSNorm, alone and fused with the residual addition.

use super::activations::{Activations, ROWS_PER_TASK, add_scaled};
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

    /// Adds the update's rows to `residual`, after their own norm and scale, and writes the normalised sum to `output`.
    pub fn add_and_apply(
        &self,
        isa: Isa,
        pool: &ThreadPool,
        residual: &mut Activations,
        update: Option<(&Activations, Option<&Self>, f32)>,
        output: &mut Activations,
    ) {
        output.reshape(residual.count(), residual.width());
        let stride = residual.stride();
        let output = Disjoint::new(output.vectors_mut());
        pool.for_each_chunk(residual.vectors_mut(), ROWS_PER_TASK * stride, |task, residual| {
            let start = task * ROWS_PER_TASK * stride;
            let range = start..start + residual.len();
            let update = update.map(|(rows, norm, scale)| (&rows.vectors()[range.clone()], norm, scale));
            // SAFETY: the output's range is the same as that of the residual's chunk, and chunks do not overlap.
            isa.run(AddNorm { norm: self, residual, update, output: unsafe { output.slice(range) }, stride });
        });
    }
}

struct AddNorm<'a> {
    norm: &'a Norm,
    residual: &'a mut [Lanes],
    update: Option<(&'a [Lanes], Option<&'a Norm>, f32)>,
    output: &'a mut [Lanes],
    stride: usize,
}

impl Kernel for AddNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        for start in (0..self.residual.len()).step_by(self.stride) {
            let row = start..start + self.norm.weight.len();
            let (residual, output) = (&mut self.residual[row.clone()], &mut self.output[row.clone()]);
            match self.update {
                Some((update, Some(norm), scale)) => {
                    output.copy_from_slice(&update[row]);
                    norm.apply::<D::Vector>(output);
                    add_scaled::<D::Vector>(residual, output, scale);
                }
                Some((update, None, scale)) => add_scaled::<D::Vector>(residual, &update[row], scale),
                None => {}
            }
            output.copy_from_slice(residual);
            self.norm.apply::<D::Vector>(output);
        }
    }
}
