//! Mixtures of experts on the GPU: their weights, and the launches of `kernels/routing.cu` and `kernels/experts.cu`.
//!
//! The host never learns the routes during a step. Every grid depends only on the padded row count, and the kernels
//! read from device memory how much of it has work.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::activations::{View, pad_rows, pad_width};
use super::gpu::{Buffer, Gpu, Kernel};
use super::matmul::{Matrix, WeightLayout, pad_rows_to};
use super::queue::Queue;
use crate::backend::{Capacity, ExpertId, ExpertsShape, StoredExperts};

/// `group_by_expert` has a counter for each expert in shared memory.
pub const MAX_EXPERTS: usize = 1024;
/// `route_tokens` gives each of a token's experts to one lane of a warp.
const MAX_TOP_K: usize = 32;
/// The number of rows for which one warp computes a logit.
pub const ROUTER_ROWS: usize = 8;
/// A grouped matmul has up to this many thread blocks, which fill the GPU and loop over the rest of its work.
const MAX_BLOCKS: usize = 2048;
const BLOCK_WARPS: usize = 4;
const THREADS: usize = 32 * BLOCK_WARPS;

pub fn check_shape(&ExpertsShape { num_experts, top_k, .. }: &ExpertsShape) -> Result<()> {
    ensure!(
        num_experts <= MAX_EXPERTS && (1..=num_experts.min(MAX_TOP_K)).contains(&top_k),
        "they route a token to up to {MAX_TOP_K} of {MAX_EXPERTS} experts, and this model has {top_k} of {num_experts}"
    );
    Ok(())
}

/// The number of logits of a token: one for each routed expert, and then the gate of the shared expert.
fn router_outputs(shape: &ExpertsShape) -> usize {
    shape.num_experts + usize::from(shape.shared_intermediate_size.is_some())
}

/// The most tiles of `tile_rows` that the assignments of `rows` tokens can form. Each expert may leave one partly
/// empty.
fn max_tiles(shape: &ExpertsShape, rows: usize, tile_rows: usize) -> usize {
    (rows * shape.top_k).min(rows * shape.top_k / tile_rows + shape.num_experts)
}

/// The buffers between the kernels, which all layers share.
pub struct Scratch {
    shape: ExpertsShape,
    rows: usize,
    buffers: Vec<Buffer>,
}

impl Scratch {
    /// The sizes of the logits, the assignments, their sorted indices, the tiles, the tile count, the outputs of SwiGLU
    /// and the experts' results.
    fn buffer_bytes(shape: &ExpertsShape, rows: usize) -> [usize; 7] {
        let count = rows * shape.top_k;
        let (logits, tiles) = (4 * rows * router_outputs(shape), 12 * max_tiles(shape, rows, 16));
        let (swiglu, results) = (2 * pad_width(shape.intermediate_size), 4 * pad_width(shape.hidden_size));
        [logits, 8 * count, 4 * count, tiles, 4, count * swiglu, count * results]
    }

    pub fn new(gpu: &Arc<Gpu>, shape: ExpertsShape, rows: usize) -> Result<Self> {
        let buffers = Self::buffer_bytes(&shape, rows).into_iter().map(|bytes| Buffer::zeroed(gpu, bytes));
        Ok(Self { shape, rows, buffers: buffers.collect::<Result<_>>()? })
    }

    pub fn fits(&self, shape: &ExpertsShape, rows: usize) -> bool {
        self.shape == *shape && rows <= self.rows
    }
}

/// The bytes of the [`Scratch`], and of the shared expert's activations.
pub fn scratch_bytes(shape: &ExpertsShape, capacity: Capacity) -> usize {
    let shared_row = |width| 4 * pad_width(2 * width) + 2 * pad_width(width) + 4 * pad_width(shape.hidden_size);
    let rows = pad_rows(capacity.tokens);
    Scratch::buffer_bytes(shape, rows).iter().sum::<usize>()
        + rows * shape.shared_intermediate_size.map_or(0, shared_row)
}

/// A record of routes, with the shape `[tokens, layers, top_k]`.
pub struct Routes {
    ids: Buffer,
    layers: usize,
    top_k: usize,
    tokens: usize,
}

impl Routes {
    pub fn new(gpu: &Arc<Gpu>, layers: usize, top_k: usize, tokens: usize) -> Result<Self> {
        Ok(Self { ids: Buffer::zeroed(gpu, tokens * layers * top_k * size_of::<ExpertId>())?, layers, top_k, tokens })
    }

    pub fn download(&self, tokens: usize) -> Result<Vec<ExpertId>> {
        let mut ids = vec![0; tokens * self.layers * self.top_k];
        tracing::trace!(bytes = size_of_val(&ids[..]), "downloaded routes");
        self.ids.read(0, &mut ids).map(|()| ids)
    }
}

pub struct Experts {
    pub shape: ExpertsShape,
    /// An f32 matrix with a row for each of a token's logits.
    router: Buffer,
    /// The `ExpertMatrix` of each expert's fused gate and up projection, and then of each one's down projection.
    matrices: Buffer,
    /// What `matrices` point into. It is one allocation, because the driver rounds each one up to megabytes.
    _weights: Buffer,
    /// The shared expert's gated and down projections, which run as a dense MLP.
    pub shared: Option<[Matrix; 2]>,
}

impl Experts {
    pub fn load(gpu: &Arc<Gpu>, stored: &StoredExperts, shared: Option<[Matrix; 2]>) -> Result<Self> {
        let StoredExperts { shape, experts, .. } = stored;
        let (hidden, width) = (shape.hidden_size, shape.intermediate_size);
        check_shape(shape)?;
        let router = stored.router_values()?;
        let has_shape = experts.len() == shape.num_experts
            && shared.is_some() == shape.shared_intermediate_size.is_some()
            && router.len() == router_outputs(shape) * hidden
            && experts.iter().all(|mlp| {
                [&mlp.gate, &mlp.up, &mlp.down].map(|part| (part.weight.rows(), part.weight.columns()))
                    == [(width, hidden), (width, hidden), (hidden, width)]
            });
        ensure!(has_shape, "the experts' weights do not have the stated shape");

        let gated = experts.iter().map(|mlp| WeightLayout::new([&mlp.gate, &mlp.up]));
        let layouts: Vec<_> = gated.chain(experts.iter().map(|mlp| WeightLayout::new([&mlp.down]))).collect();
        let weights = Buffer::zeroed(gpu, layouts.iter().map(WeightLayout::bytes).sum())?;
        let (mut matrices, mut offset) = (Vec::new(), 0);
        for layout in &layouts {
            matrices.push([weights.address + offset as u64, layout.upload(gpu, &weights, offset)?]);
            offset += layout.bytes();
        }
        Ok(Self {
            shape: *shape,
            router: Buffer::from_slice(gpu, &pad_rows_to(pad_width(hidden), router.chunks(hidden)))?,
            matrices: Buffer::from_slice(gpu, &matrices)?,
            _weights: weights,
            shared,
        })
    }

    /// Queues the routing, the routed experts and the weighted sum. `shared` is the shared expert's output.
    pub fn run(
        &self,
        queue: &mut Queue,
        scratch: &Scratch,
        routes: Option<(&mut Routes, usize)>,
        input: View,
        shared: Option<View>,
        output: View,
    ) -> Result<()> {
        let (shape, rows) = (&self.shape, input.rows);
        assert!(scratch.fits(shape, rows) && shared.is_some() == self.shared.is_some());
        assert!([input, output].iter().chain(&shared).all(|view| (view.rows, view.width) == (rows, shape.hidden_size)));
        let (routes, routes_stride) = routes.map_or((0, 0), |(routes, layer)| {
            assert!(layer < routes.layers && routes.top_k == shape.top_k && input.used_rows <= routes.tokens);
            let offset = layer * routes.top_k * size_of::<ExpertId>();
            (routes.ids.address + offset as u64, (routes.layers * routes.top_k) as u64)
        });
        // The tile follows the mean number of tokens of an expert. Small tiles fill the GPU even with one token.
        let (matmul, tile_rows, tile_columns) = match rows * shape.top_k / shape.num_experts {
            ..=8 => (Kernel::GroupedMatmul16x8, 16, 8),
            9..=32 => (Kernel::GroupedMatmul32x32, 32, 32),
            _ => (Kernel::GroupedMatmul64x64, 64, 64),
        };
        let matmul_grid = |n: u64| [(max_tiles(shape, rows, tile_rows) * n as usize / tile_columns).min(MAX_BLOCKS), 1];

        let tokens = queue.array(&[input.used_rows as u32], 1, 0)?;
        let [logits, assignments, sorted, tiles, tile_count, swiglu, results] =
            std::array::from_fn(|index| scratch.buffers[index].address);
        let [experts, top_k, outputs, width] =
            [shape.num_experts, shape.top_k, router_outputs(shape), shape.intermediate_size].map(|size| size as u64);
        let [hidden, inner, gated] =
            [shape.hidden_size, shape.intermediate_size, 2 * shape.intermediate_size].map(|n| pad_width(n) as u64);
        let (gate_ups, downs) = (self.matrices.address, self.matrices.address + self.matrices.bytes as u64 / 2);
        let (renormalize, shared) = (u64::from(shape.renormalize), shared.map_or(0, |view| view.address));

        let router = [tokens, input.address, self.router.address, logits, outputs, hidden];
        let route = [tokens, logits, outputs, experts, top_k, renormalize, assignments, routes, routes_stride];
        let group = [tokens, assignments, experts, top_k, tile_rows as u64, sorted, tiles, tile_count];
        let up = [tiles, tile_count, sorted, gate_ups, input.address, swiglu, hidden, gated, top_k, width, inner];
        let down = [tiles, tile_count, sorted, downs, swiglu, results, inner, hidden, top_k, 0, hidden];
        let sum = [tokens, assignments, results, top_k, shared, logits, outputs, output.address, hidden];
        let router_grid = [rows / ROUTER_ROWS, router_outputs(shape).div_ceil(BLOCK_WARPS)];
        // SAFETY: the views and the scratch have the sizes checked above, and `load` checked the weights'. Whatever the
        // input holds, `route_tokens` chooses experts that exist.
        unsafe {
            queue.launch(Kernel::RouterLogits, router_grid, THREADS, &router);
            queue.launch(Kernel::RouteTokens, [rows / BLOCK_WARPS, 1], THREADS, &route);
            queue.launch(Kernel::GroupByExpert, [1, 1], (rows * shape.top_k).next_multiple_of(32).min(1024), &group);
            queue.launch(matmul, matmul_grid(gated), THREADS, &up);
            queue.launch(matmul, matmul_grid(hidden), THREADS, &down);
            queue.launch(Kernel::SumExperts, [rows, output.stride().div_ceil(THREADS)], THREADS, &sum);
        }
        Ok(())
    }
}
