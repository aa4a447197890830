//! Mixtures of experts on the GPU: their weights, and the operations that route, group, multiply and sum.
//!
//! The host never learns the routes during a step. Every operation depends only on the padded row count, and the
//! kernels read from device memory how much work there is.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::activations::Activations;
use super::device::{Buffer, Device};
use super::matrix::Matrix;
use super::ops::{Cost, FormatId, Groups, Location, Matmul, Op, Precision, Routing, View, Weights};
use super::padding::{PADDING, ROW_MULTIPLE, pad_each, pad_rows, pad_width};
use super::queue::Queue;
use super::tiles::Tile;
use super::upload::{Fused, Uploader, can_share_matmul, encoding_on_device, fill_buffers};
use crate::backend::{Activation, Capacity, ExpertId, ExpertsShape, StoredExperts, StoredMlp, StoredTensor};

/// The offsets of the experts' matrices count units of this many bytes.
const OFFSET_UNIT: usize = 16;

/// The number of logits of a token: one for each routed expert, and then the gate of the shared expert.
fn logit_count(shape: &ExpertsShape) -> usize {
    shape.num_experts + usize::from(shape.shared_intermediate_size.is_some())
}

/// The most tiles of `tile_rows` that the assignments of `rows` tokens can form. Each expert may leave one partly
/// empty.
fn max_tiles(shape: &ExpertsShape, rows: usize, tile_rows: usize) -> usize {
    (rows * shape.top_k).min(rows * shape.top_k / tile_rows + shape.num_experts)
}

/// The buffers between the operations, which all layers share.
pub struct Scratch {
    shape: ExpertsShape,
    rows: usize,
    buffers: Vec<Buffer>,
    /// The input of a projection, in the order of each expert's columns.
    permuted: Activations,
}

impl Scratch {
    /// The sizes of the logits, the assignments, their sorted indices, the tiles, the tile count, the outputs of SwiGLU
    /// and the experts' results. Before the results, their buffer may hold the gate and the up projection.
    fn buffer_bytes(shape: &ExpertsShape, rows: usize) -> [usize; 7] {
        let count = rows * shape.top_k;
        let logits = 4 * rows.next_multiple_of(ROW_MULTIPLE) * logit_count(shape);
        let tiles = 12 * max_tiles(shape, rows, 1);
        let swiglu = 2 * pad_width(shape.intermediate_size);
        let results = 4 * pad_width(shape.hidden_size.max(2 * shape.intermediate_size));
        [logits, 8 * count, 4 * count, tiles, 4, count * swiglu, count * results]
    }

    pub fn new(device: &Arc<dyn Device>, shape: ExpertsShape, rows: usize) -> Result<Self> {
        let buffers = Self::buffer_bytes(&shape, rows).into_iter().map(|bytes| Buffer::zeroed(device, bytes));
        Ok(Self { shape, rows, buffers: buffers.collect::<Result<_>>()?, permuted: Activations::default() })
    }

    pub fn fits(&self, shape: &ExpertsShape, rows: usize) -> bool {
        self.shape == *shape && rows <= self.rows
    }
}

/// The bytes of the [`Scratch`], and of the shared expert's activations.
pub fn scratch_bytes(shape: &ExpertsShape, capacity: Capacity) -> usize {
    let shared_row = |width| 4 * pad_width(2 * width) + 2 * pad_width(width) + 4 * pad_width(shape.hidden_size);
    let permuted_row = 2 * shape.top_k * (pad_width(shape.hidden_size) + pad_width(shape.intermediate_size));
    let rows = pad_rows(capacity.tokens);
    Scratch::buffer_bytes(shape, rows).iter().sum::<usize>()
        + rows * (permuted_row + shape.shared_intermediate_size.map_or(0, shared_row))
}

/// The largest row of the [`Scratch`], for one token.
pub fn scratch_row_bytes(shape: &ExpertsShape) -> usize {
    Scratch::buffer_bytes(shape, ROW_MULTIPLE).into_iter().max().unwrap_or(0) / ROW_MULTIPLE
}

/// A record of routes, with the shape `[tokens, layers, top_k]`. On the device, an id has 32 bits.
pub struct Routes {
    ids: Buffer,
    layers: usize,
    top_k: usize,
    tokens: usize,
}

impl Routes {
    pub fn new(device: &Arc<dyn Device>, layers: usize, top_k: usize, tokens: usize) -> Result<Self> {
        Ok(Self { ids: Buffer::zeroed(device, tokens * layers * top_k * size_of::<u32>())?, layers, top_k, tokens })
    }

    pub fn download(&self, tokens: usize) -> Result<Vec<ExpertId>> {
        let mut ids = vec![0u32; tokens * self.layers * self.top_k];
        tracing::trace!(bytes = size_of_val(&ids[..]), "downloaded routes");
        self.ids.read(0, &mut ids).map(|()| ids.into_iter().map(|id| id as ExpertId).collect())
    }

    /// A layer's part of the first token's routes, and the number of ids for each token.
    pub fn layer(&self, layer: usize, top_k: usize, tokens: usize) -> (Location, usize) {
        assert!(layer < self.layers && top_k == self.top_k && tokens <= self.tokens);
        (self.ids.at(layer * top_k * size_of::<u32>()), self.layers * top_k)
    }
}

/// One matrix of every expert.
struct Projection {
    /// Each has some of the matrices, and then their offsets. They are as few as the device allows, because a driver
    /// rounds each up to megabytes.
    buffers: Vec<Buffer>,
    /// A grouped matmul for each buffer and each format in it: its weights, and the offsets of [`Groups`].
    matmuls: Vec<(Weights, Location)>,
    /// The input that each column of each matrix multiplies, unless all are in order.
    orders: Option<Buffer>,
    outputs: usize,
    activation: Option<Activation>,
    smallest_matrix_bytes: usize,
}

impl Projection {
    fn load(uploader: &Uploader, matrices: &[Fused]) -> Result<Self> {
        let inputs = matrices[0].inputs();
        let orders = || matrices.iter().map(|matrix| matrix.parts[0].input_order());
        let upload_orders = || {
            let columns =
                orders().flat_map(|order| (0..inputs).map(move |at| order.map_or(at as u32, |order| order[at])));
            Buffer::from_slice(&uploader.device, &Vec::from_iter(columns))
        };
        let mut projection = Self {
            buffers: Vec::new(),
            matmuls: Vec::new(),
            orders: orders().any(|order| order.is_some()).then(upload_orders).transpose()?,
            outputs: matrices[0].outputs(),
            activation: matrices[0].is_interleaved.then_some(Activation::Silu),
            smallest_matrix_bytes: matrices.iter().map(Fused::bytes).min().unwrap_or(0),
        };
        // Each matrix may have a format, and so a table of offsets, of its own.
        let (limit, mut first) = (uploader.device.properties().max_buffer_bytes, 0);
        for some in fill_buffers(matrices, limit, |matrix| matrix.bytes() + 4 * matrices.len()) {
            projection.add_buffer(uploader, some, first, matrices.len())?;
            first += some.len();
        }
        Ok(projection)
    }

    /// Uploads the matrices of the experts from `first` on.
    fn add_buffer(&mut self, uploader: &Uploader, matrices: &[Fused], first: usize, experts: usize) -> Result<()> {
        let (device, mut tables, mut bytes) = (&uploader.device, Vec::<(FormatId, Vec<u32>)>::new(), 0);
        for (expert, matrix) in (first..).zip(matrices) {
            let format = device.load_format(encoding_on_device(matrix.parts[0], device.properties().half_type))?;
            let (_, offsets) = match tables.iter().position(|(known, _)| *known == format) {
                Some(index) => &mut tables[index],
                None => tables.push_mut((format, vec![PADDING; experts])),
            };
            offsets[expert] = u32::try_from(bytes / OFFSET_UNIT)?;
            bytes += matrix.bytes();
        }
        let buffer = self.buffers.push_mut(Buffer::zeroed(device, bytes + 4 * experts * tables.len())?);
        for (at, (format, offsets)) in (bytes..).step_by(4 * experts).zip(tables) {
            buffer.write(at, &offsets)?;
            self.matmuls.push((Weights { at: buffer.start(), format, outputs: self.outputs }, buffer.at(at)));
        }
        let upload =
            |at, matrix: &Fused| uploader.upload(matrix, 0..matrix.rows(), buffer, at).map(|()| at + matrix.bytes());
        matrices.iter().try_fold(0, upload).map(|_| ())
    }
}

/// What the grouped matmuls of one layer in one step share.
struct Grouping<'a> {
    queue: &'a mut Queue,
    permuted: &'a mut Activations,
    max_assignments: usize,
    routing: Routing,
    tile_rows: usize,
    max_tiles: usize,
}

impl Grouping<'_> {
    /// The input has a row for each token or for each assignment, and the output for each assignment.
    ///
    /// # Safety
    ///
    /// The views must fit the projection and the routing, and all must live until the queue has run.
    unsafe fn multiply(
        &mut self,
        mut input: View,
        projection: &Projection,
        output: View,
        first_column: usize,
    ) -> Result<()> {
        let Self { routing, tile_rows, max_tiles, .. } = *self;
        let Projection { outputs, activation, .. } = *projection;
        if let Some(orders) = projection.orders.as_ref().map(Buffer::start) {
            let permuted =
                self.permuted.reshape_like(self.queue, View { rows: output.rows, ..input }, self.max_assignments)?;
            let op = Op::PermuteColumns { input, orders, routing: Some(routing), output: permuted };
            // SAFETY: each order is a permutation of the input's columns, and the output has a row for each assignment.
            unsafe { self.queue.push(op, Cost::bytes(input.bytes() + permuted.bytes())) };
            input = permuted;
        }
        // A token reads `top_k` matrices. How many more the other tokens read is not known here.
        let mut cost = Cost {
            bytes: input.bytes()
                + routing.top_k * projection.smallest_matrix_bytes
                + View { width: outputs, ..output }.bytes(),
            operations: (2 * output.rows * input.width * outputs) << usize::from(activation.is_some()),
        };
        for &(weights, offsets) in &projection.matmuls {
            let (bias, groups) = (None, Some(Groups { routing, max_tiles, offsets }));
            let matmul = Matmul { input, weights, bias, activation, output, first_column, tile_rows, groups };
            // SAFETY: the caller guarantees the views, and the offsets lie within the projection's buffers.
            unsafe { self.queue.push(Op::Matmul(matmul), std::mem::take(&mut cost)) };
        }
        Ok(())
    }
}

pub struct Experts {
    pub shape: ExpertsShape,
    /// An f32 matrix with a row for each of a token's logits.
    router: Buffer,
    /// One projection that interleaves the gate and the up projection, or one for each if they cannot share a matmul.
    gate_and_up: Vec<Projection>,
    down: Projection,
    /// The shared expert's gated and down projections, which run as a dense MLP.
    pub shared: Option<[Matrix; 2]>,
}

/// The activations of one layer of experts.
pub struct ExpertsViews {
    pub input: View,
    /// The number of rows that are not padding.
    pub tokens: usize,
    /// The shared expert's output.
    pub shared: Option<View>,
    pub output: View,
}

impl Experts {
    pub fn load(uploader: &Uploader, stored: &StoredExperts, shared: Option<[Matrix; 2]>) -> Result<Self> {
        let StoredExperts { shape, experts, .. } = stored;
        let (hidden, width) = (shape.hidden_size, shape.intermediate_size);
        let router = stored.router_values()?;
        let has_shape = experts.len() == shape.num_experts
            && shared.is_some() == shape.shared_intermediate_size.is_some()
            && router.len() == logit_count(shape) * hidden
            && experts.iter().all(|mlp| {
                [&mlp.gate, &mlp.up, &mlp.down].map(|part| (part.weight.rows(), part.weight.columns()))
                    == [(width, hidden), (width, hidden), (hidden, width)]
            });
        ensure!(has_shape, "the experts' weights do not have the stated shape");

        let load = |parts_of: fn(&StoredMlp) -> Vec<&StoredTensor>| {
            let fused = experts.iter().map(parts_of).map(|parts| Fused { is_interleaved: parts.len() == 2, parts });
            Projection::load(uploader, &fused.collect::<Vec<_>>())
        };
        let gate_and_up = match experts.iter().all(|mlp| can_share_matmul(&mlp.gate.weight, &mlp.up.weight)) {
            true => vec![load(|mlp| vec![&mlp.gate.weight, &mlp.up.weight])?],
            false => vec![load(|mlp| vec![&mlp.gate.weight])?, load(|mlp| vec![&mlp.up.weight])?],
        };
        let router = Buffer::from_slice(&uploader.device, &pad_each(pad_width(hidden), router.chunks(hidden)))?;
        Ok(Self { shape: *shape, router, gate_and_up, down: load(|mlp| vec![&mlp.down.weight])?, shared })
    }

    /// Queues the routing, the routed experts and the weighted sum. `record` comes from [`Routes::layer`].
    pub fn run(
        &self,
        queue: &mut Queue,
        scratch: &mut Scratch,
        ExpertsViews { input, tokens, shared, output }: ExpertsViews,
        record: Option<(Location, usize)>,
        tile: Option<Tile>,
    ) -> Result<()> {
        let (shape, rows) = (&self.shape, input.rows);
        let ExpertsShape { num_experts: experts, top_k, hidden_size, intermediate_size, renormalize, .. } = *shape;
        assert!(scratch.fits(shape, rows) && shared.is_some() == self.shared.is_some() && tokens <= rows);
        assert!([input, output].iter().chain(&shared).all(|view| (view.rows, view.width) == (rows, hidden_size)));
        // The tile holds somewhat more than the mean number of an expert's tokens, so most experts are read once.
        let busy_rows = rows.min(3 * rows * top_k / experts / 2 + 4);
        let tile_rows = queue.device.tile_height(tile.unwrap_or(Tile::fitting(busy_rows)), busy_rows);

        let [logits, assignments, sorted, tiles, tile_count, swiglu, results] =
            std::array::from_fn(|index| scratch.buffers[index].start());
        let (tokens, logit_count) = (queue.array(&[tokens as u32], 1, 0)?, logit_count(shape));
        let routing = Routing { tokens, experts, top_k, logits, logit_count, assignments, sorted, tiles, tile_count };
        let view = |at, width, precision| View { at, rows: rows * top_k, width, precision };
        let swiglu = view(swiglu, intermediate_size, Precision::Half);
        let [gate_and_up, results] =
            [2 * intermediate_size, hidden_size].map(|width| view(results, width, Precision::F32));
        let (max_assignments, max_tiles) = (scratch.rows * top_k, max_tiles(shape, rows, tile_rows));
        let mut grouping =
            Grouping { queue, permuted: &mut scratch.permuted, max_assignments, routing, tile_rows, max_tiles };
        // SAFETY: the views and the scratch have the sizes checked above, and `load` checked the weights'. Whatever the
        // input holds, the routing chooses experts that exist.
        unsafe {
            let router = Op::RouterLogits { input, router: self.router.start(), routing };
            grouping.queue.push(router, Cost::bytes(input.bytes() + self.router.bytes));
            grouping
                .queue
                .push(Op::RouteTokens { rows, routing, renormalize, record }, Cost::bytes(4 * rows * logit_count));
            grouping.queue.push(Op::GroupByExpert { rows, routing, tile_rows }, Cost::bytes(12 * rows * top_k));
            if let [gate, up] = &self.gate_and_up[..] {
                grouping.multiply(input, gate, gate_and_up, 0)?;
                grouping.multiply(input, up, gate_and_up, intermediate_size)?;
                let op = Op::Activate {
                    input: gate_and_up,
                    run: intermediate_size,
                    activation: Activation::Silu,
                    output: swiglu,
                };
                grouping.queue.push(op, Cost::bytes(gate_and_up.bytes() + swiglu.bytes()));
            } else {
                grouping.multiply(input, &self.gate_and_up[0], swiglu, 0)?;
            }
            grouping.multiply(swiglu, &self.down, results, 0)?;
            let sum = Op::SumExperts { routing, results: results.at, shared: shared.map(|view| view.at), output };
            queue.push(sum, Cost::bytes(results.bytes() + output.bytes()));
        }
        Ok(())
    }
}
