//! Adds LoRA adapters to the sums of a matmul. Like the matmul, shrink and expand add a row's terms in depth order, so
//! they are batch-invariant. Unlike it, they widen their bf16 weights on every CPU, and do not round the activations.

use super::activations::Activations;
use super::matmul::{Matmul, Matrix, MicroKernel, PartPlace, pairs};
use super::prefetch::{PrefetchPolicy, StreamPrefetcher};
use super::tile::{InputRows, Strided, TILE_ROWS, even_tiles, row_tiles};
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::lora::{LoraMatrix, PartHeader};
use crate::backend::simd::{Dot, Kernel, LANES, Lanes, Vector, WideningDot, prefetch_l1};
use crate::backend::{DType, LoraGroup, LoraTarget};

/// The most rows in one task. Its tiles read the same factors, which then stay in the CPU's cache.
const TASK_ROWS: usize = 4 * TILE_ROWS;
/// The panels of B that one call of the micro-kernel multiplies.
const EXPAND_PANELS: usize = 16;

pub struct Adapters {
    targets: Vec<LoraTarget>,
    /// The adapters of the current step.
    pub groups: Vec<LoraGroup>,
    /// A gated matrix's sums before the activation.
    gate_and_up: Activations,
}

impl Adapters {
    pub fn new(targets: &[LoraTarget]) -> Self {
        Self { targets: targets.to_vec(), groups: Vec::new(), gate_and_up: Activations::default() }
    }

    /// Multiplies `input` by `matrix`, which is the target with this index, and adds each row's adapter.
    pub fn multiply(
        &mut self,
        mut matmul: Matmul,
        input: &Activations,
        matrix: &Matrix,
        index: usize,
        output: &mut Activations,
    ) {
        let mut tasks = Vec::new();
        // Tasks that run at the same time should have different rows, since a row's parts can alternate in memory.
        for (part, columns) in self.targets[index].part_columns().enumerate() {
            let place = matrix.place_of_sums(part, columns);
            for LoraGroup { adapter, rows } in &self.groups {
                if let Some(factors) = adapter.matrices[index].as_ref().filter(|factors| factors.header(part).rank > 0)
                {
                    assert_eq!(factors.dtype, DType::BF16);
                    tasks.extend(even_tiles(rows.len(), TASK_ROWS).map(|own| (factors, part, &rows[own], place)));
                }
            }
        }
        if tasks.is_empty() {
            return matmul.multiply(input, matrix, output);
        }
        let sums = if matrix.activation.is_some() { &mut self.gate_and_up } else { &mut *output };
        matmul.multiply_without_activation(input, matrix, sums);
        let stride = sums.stride() * LANES;
        let shared = Disjoint::new(sums.vectors_mut().as_flattened_mut());
        matmul.pool.run(tasks.len(), |number| {
            let (factors, part, rows, place) = tasks[number];
            matmul.isa.run(AddLora {
                input,
                rows,
                factors,
                header: factors.header(part),
                place,
                sums: &shared,
                stride,
            });
        });
        if let Some(activation) = matrix.activation {
            matmul.activate(&self.gate_and_up, matrix, activation, output);
        }
    }
}

/// One task: some rows of one adapter, and one part of the matrix.
struct AddLora<'a> {
    input: &'a Activations,
    rows: &'a [u32],
    factors: &'a LoraMatrix,
    header: PartHeader,
    place: PartPlace,
    sums: &'a Disjoint<'a, f32>,
    stride: usize,
}

impl Kernel for AddLora<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        self.add::<D::Vector>();
    }
}

impl AddLora<'_> {
    #[inline(always)]
    fn add<V: Vector>(self) {
        let (PartHeader { rank, scale, a, b }, lines) = (self.header, &self.factors.lines);
        let (rank_panels, panels) = ((rank as usize).div_ceil(LANES), self.place.outputs.div_ceil(LANES));
        let (input_lines, rank_lines) = (self.input.width().div_ceil(2), (rank as usize).div_ceil(2));
        let mut shrunk = vec![[0.0; LANES]; TILE_ROWS * rank_panels];
        let mut expanded = [[0.0; LANES]; TILE_ROWS * EXPAND_PANELS];
        for tile in row_tiles(self.rows.len()) {
            let rows = &self.rows[tile];
            let mut prefetcher = StreamPrefetcher::new(PrefetchPolicy::new::<V>(), &lines[a as usize..]);
            shrunk.fill([0.0; LANES]);
            let shrink = MicroKernel::<WideningDot<V, true, false>> {
                activations: pairs::<WideningDot<V, true, false>>(self.input).select(InputRows::Listed(rows)),
                rows: rows.len(),
                weights: Strided::new(&lines[a as usize..], input_lines),
                panels: rank_panels,
                depth: input_lines,
            };
            shrink.add_to(&mut shrunk, rank_panels, &mut prefetcher);
            for values in &mut shrunk {
                *values = V::load(values).mul(V::splat(scale)).lanes();
            }
            for first in (0..panels).step_by(EXPAND_PANELS) {
                let expand = MicroKernel::<WideningDot<V, true, false>> {
                    activations: Strided::new(bytemuck::cast_slice(&shrunk), rank_panels * LANES / 2),
                    rows: rows.len(),
                    weights: Strided::new(&lines[b as usize + first * rank_lines..], rank_lines),
                    panels: EXPAND_PANELS.min(panels - first),
                    depth: rank_lines,
                };
                // The sums are often in another core's cache.
                for &row in rows {
                    let start = |panel| row as usize * self.stride + self.place.start(panel);
                    (first..first + expand.panels).for_each(|panel| prefetch_l1(self.sums.address(start(panel))));
                }
                expanded[..rows.len() * EXPAND_PANELS].fill([0.0; LANES]);
                expand.add_to(&mut expanded, EXPAND_PANELS, &mut prefetcher);
                for (&row, expanded) in rows.iter().zip(expanded.chunks(EXPAND_PANELS)) {
                    for (values, panel) in expanded[..expand.panels].iter().zip(first..) {
                        self.add_panel::<V>(row as usize, panel, values);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add_panel<V: Vector>(&self, row: usize, panel: usize, values: &Lanes) {
        let (start, length) = (row * self.stride + self.place.start(panel), self.place.outputs - panel * LANES);
        // SAFETY: a row has one adapter, and each of its parts belongs to one task.
        let sums = |length| unsafe { self.sums.slice(start..start + length) };
        if length >= LANES {
            let sums: &mut Lanes = sums(LANES).try_into().expect("it has a panel's length");
            *sums = V::load(sums).add(V::load(values)).lanes();
        } else {
            sums(length).iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
    }
}
