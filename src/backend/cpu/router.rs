//! The router of a mixture of experts: an f32 matmul with few outputs, and the choice of each token's experts.

use std::ops::Range;

use anyhow::Result;

use super::activations::{Activations, ROWS_PER_TASK};
use super::matmul::{MicroKernel, pairs};
use super::prefetch::NoPrefetcher;
use super::tile::{Strided, TILE_PANELS, TILE_ROWS};
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::simd::{CacheLine, Dot, F32Dot, Isa, Kernel, LANES, Lanes};
use crate::backend::thread_pool::ThreadPool;
use crate::backend::{ExpertId, ExpertsShape, StoredExperts};

pub struct Router {
    shape: ExpertsShape,
    /// Panels of f32 with one column for each expert, and then one for the shared expert's gate.
    lines: Vec<CacheLine>,
    columns: usize,
}

/// The router's result for a step.
#[derive(Default)]
pub struct Routing {
    logits: Activations,
    /// The experts of each token, best first, and their weights.
    pub ids: Vec<ExpertId>,
    pub weights: Vec<f32>,
}

impl Router {
    pub fn load(weights: &StoredExperts) -> Result<Self> {
        let (shape, values) = (weights.shape, weights.router_values()?);
        let (depth, columns) = (shape.hidden_size, values.len() / shape.hidden_size);
        let mut lines: Vec<CacheLine> = bytemuck::zeroed_vec(columns.div_ceil(LANES) * depth);
        for (column, values) in values.chunks(depth).enumerate() {
            let panel: &mut [Lanes] = bytemuck::cast_slice_mut(&mut lines[column / LANES * depth..]);
            panel.iter_mut().zip(values).for_each(|(line, &value)| line[column % LANES] = value);
        }
        Ok(Self { shape, lines, columns })
    }

    pub fn route(&self, isa: Isa, pool: &ThreadPool, input: &Activations, routing: &mut Routing) {
        assert_eq!(input.width(), self.shape.hidden_size);
        let (Routing { logits, ids, weights }, top_k) = (routing, self.shape.top_k);
        self.compute_logits(isa, pool, input, logits);
        ids.resize(input.count() * top_k, 0);
        weights.resize(input.count() * top_k, 0.0);
        let weights = Disjoint::new(weights);
        pool.for_each_chunk(ids, ROWS_PER_TASK * top_k, |task, ids| {
            for (ids, row) in ids.chunks_mut(top_k).zip(task * ROWS_PER_TASK..) {
                // SAFETY: this is the same range as that of `ids`, and chunks do not overlap.
                let weights = unsafe { weights.slice(row * top_k..(row + 1) * top_k) };
                self.shape.route(&logits.row(row)[..self.shape.num_experts], ids, weights);
            }
        });
    }

    /// The weight of the shared expert for a row.
    pub fn shared_weight(&self, routing: &Routing, row: usize) -> f32 {
        (1.0 + libm::expf(-routing.logits.row(row)[self.shape.num_experts])).recip()
    }

    /// A linear layer's tasks are blocks of 64 columns, which would leave this matmul to one or two threads. Here a
    /// task is a tile of rows and, if there are few tiles, fewer panels.
    fn compute_logits(&self, isa: Isa, pool: &ThreadPool, input: &Activations, logits: &mut Activations) {
        let (tiles, panels) = (input.count().div_ceil(TILE_ROWS), self.columns.div_ceil(LANES));
        let task_panels = (tiles * panels / pool.threads()).clamp(1, TILE_PANELS);
        logits.reshape(input.count(), self.columns);
        let (stride, output) = (logits.stride(), &Disjoint::new(logits.vectors_mut()));
        pool.run(tiles * panels.div_ceil(task_panels), |task| {
            let (row, panel) = (task % tiles * TILE_ROWS, task / tiles * task_panels);
            let (rows, panels) = (row..input.count().min(row + TILE_ROWS), panel..panels.min(panel + task_panels));
            isa.run(LogitsTile { router: self, input, rows, panels, output, stride });
        });
    }
}

struct LogitsTile<'a> {
    router: &'a Router,
    input: &'a Activations,
    rows: Range<usize>,
    panels: Range<usize>,
    output: &'a Disjoint<'a, Lanes>,
    stride: usize,
}

impl Kernel for LogitsTile<'_> {
    type Output = ();

    #[inline(always)]
    fn run<D: Dot>(self) {
        let Self { router, input, rows, panels, output, stride } = self;
        let (depth, mut sums) = (input.width(), [[[0.0; LANES]; TILE_PANELS]; TILE_ROWS]);
        let kernel = MicroKernel::<F32Dot<D::Vector>> {
            activations: pairs::<F32Dot<D::Vector>>(input).offset(rows.start, 0),
            rows: rows.len(),
            weights: Strided::new(&router.lines, depth).offset(panels.start, 0),
            panels: panels.len(),
            depth,
        };
        kernel.add_to(sums.as_flattened_mut(), TILE_PANELS, &mut NoPrefetcher);
        for (row, sums) in rows.zip(&sums) {
            // SAFETY: each tile of rows and range of panels is one task.
            let output = unsafe { output.slice(row * stride + panels.start..row * stride + panels.end) };
            output.copy_from_slice(&sums[..panels.len()]);
        }
    }
}
