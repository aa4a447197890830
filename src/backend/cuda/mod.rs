//! The tuned CUDA back end. Operations only queue kernel launches. The step runs when its result is needed, as one CUDA
//! graph if the same launches have run before.

mod activations;
mod attention;
mod cublas;
mod experts;
mod gated_delta;
mod gpu;
mod logits_reduce;
mod matmul;
mod queue;
mod self_check;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use activations::{Activations, MAX_GEMM_ROWS, Precision, View, pad_rows, pad_width};
use anyhow::{Context, Result, bail, ensure};
use attention::{Cache, Step};
use candle_core::Device;
use cublas::Gemm;
use experts::{Experts, Routes};
use gpu::{Address, Buffer, Gpu, Kernel, float_argument};
pub use gpu::{KernelConfig, check_driver};
use logits_reduce::LogitsReducer;
use matmul::{GemmProvider, Matrix, Shapes};
use queue::Queue;

use super::device_logits::DeviceLogits;
use super::{
    Activation, AttentionLayer, AttentionShape, Backend, CacheSpec, Capacity, DeltaShape, ExpertId, ExpertsShape,
    HalfType, Isa, LogitsRow, MAX_REQUESTED_IDS, Plan, Query, Rotary, StoredDelta, StoredExperts, StoredLinear,
    StoredMlp, StoredTensor, Update,
};

const HEAD_SIZES: [usize; 3] = [64, 128, 256];
const ROW_THREADS: usize = 256;

pub struct Cuda {
    gpu: Arc<Gpu>,
    /// The instruction set with which the host reduces the rows of logits that it downloads.
    isa: Isa,
    card: String,
    queue: RefCell<Queue>,
    /// `SCONCE_CUDA_MATMUL` sets this. Otherwise `finish_loading` sets it, by probing cuBLAS.
    provider: Option<GemmProvider>,
    /// The shapes of the 16-bit matrices, with which cuBLAS is probed.
    shapes: RefCell<Shapes>,
    /// The padded row count of the largest step.
    max_rows: Cell<usize>,
    gate_and_up: RefCell<Activations>,
    /// The shared expert's intermediate activations and output.
    shared_expert: RefCell<[Activations; 2]>,
    /// Like the buffers of [`Activations`], none of these is freed, so addresses in queued launches stay valid.
    experts_scratch: RefCell<Vec<experts::Scratch>>,
    logits: Activations,
    reducer: LogitsReducer,
    device_logits: Vec<DeviceLogits>,
}

/// The macros with which the kernels are compiled.
fn macros(KernelConfig { attention: shape, delta, half_type, .. }: KernelConfig) -> [(&'static str, usize); 14] {
    let delta = delta.unwrap_or(gated_delta::PLACEHOLDER_SHAPE);
    [
        ("IS_BF16", usize::from(half_type == HalfType::Bf16)),
        ("HEAD_SIZE", shape.head_size),
        ("QUERY_HEADS", shape.query_heads),
        ("KV_HEADS", shape.kv_heads),
        ("KEY_HEADS", delta.key_heads),
        ("VALUE_HEADS", delta.value_heads),
        ("KEY_SIZE", delta.key_size),
        ("VALUE_SIZE", delta.value_size),
        ("CONV_SIZE", delta.conv_kernel_size),
        ("SEGMENT_PAGES", attention::SEGMENT_PAGES),
        ("MAX_EXPERTS", experts::MAX_EXPERTS),
        ("ROUTER_ROWS", experts::ROUTER_ROWS),
        ("MAX_SHORTLIST", logits_reduce::MAX_SHORTLIST),
        ("MAX_REQUESTED", MAX_REQUESTED_IDS),
    ]
}

impl Cuda {
    /// Compiles the kernels for `config`, and checks them against the portable back end.
    pub fn open(device: &Device, config: KernelConfig, isa: Isa) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let ((major, minor), size) = (stream.context().compute_capability()?, config.attention.head_size);
        ensure!(major >= 8, "they need compute capability 8.0, and this card has {major}.{minor}");
        ensure!(HEAD_SIZES.contains(&size), "they take head sizes of {HEAD_SIZES:?}, and this model has {size}");
        config.delta.as_ref().map_or(Ok(()), gated_delta::check_shape)?;
        config.experts.as_ref().map_or(Ok(()), experts::check_shape)?;
        let gpu = Gpu::open(stream.context(), gpu::compile(&macros(config))?, config.half_type)?;
        let for_check = |provider| Self::new(&gpu, isa, Some(provider), true);
        self_check::run([for_check(GemmProvider::Cublas)?, for_check(GemmProvider::Custom)?], config, isa)?;
        let provider = match std::env::var("SCONCE_CUDA_MATMUL").as_deref() {
            Ok("cublas") => Some(GemmProvider::Cublas),
            Ok("own") => Some(GemmProvider::Custom),
            Ok("") | Err(_) => None,
            Ok(other) => bail!("SCONCE_CUDA_MATMUL is {other:?}; use cublas or own"),
        };
        Self::new(&gpu, isa, provider, std::env::var("SCONCE_CUDA_GRAPHS").as_deref() != Ok("0"))
    }

    fn new(gpu: &Arc<Gpu>, isa: Isa, provider: Option<GemmProvider>, uses_graphs: bool) -> Result<Self> {
        Ok(Self {
            card: gpu.stream.context().name()?.to_lowercase().replace(' ', "-"),
            queue: RefCell::new(Queue::new(
                gpu,
                uses_graphs,
                Self::array_words(0),
                Self::MAX_LOGIT_ROWS * MAX_REQUESTED_IDS,
            )?),
            reducer: LogitsReducer::new(gpu, Self::MAX_LOGIT_ROWS)?,
            gpu: Arc::clone(gpu),
            isa,
            provider,
            shapes: RefCell::default(),
            max_rows: Cell::new(0),
            gate_and_up: RefCell::default(),
            shared_expert: RefCell::default(),
            experts_scratch: RefCell::default(),
            logits: Activations::default(),
            device_logits: Vec::new(),
        })
    }

    /// The number of 32-bit words that a step with `rows` rows may stage as arrays, besides those of attention. Each
    /// row takes a token id and three indices for `select`. Each query takes eight words and one such index. The rest
    /// is for small arrays.
    fn array_words(rows: usize) -> usize {
        4 * rows + 9 * Self::MAX_LOGIT_ROWS + 4096
    }

    fn load(&self, parts: &[StoredLinear], max_rows: usize) -> Result<Matrix> {
        let matrix = Matrix::load(&self.gpu, parts)?;
        if matrix.scales == 0 {
            let mut shapes = self.shapes.borrow_mut();
            let rows = shapes.entry((pad_width(matrix.inputs), pad_width(matrix.outputs))).or_default();
            *rows = max_rows.max(*rows);
        }
        Ok(matrix)
    }

    fn reshape(&self, output: &mut Activations, used_rows: usize, width: usize, precision: Precision) -> Result<View> {
        let shape = View { address: 0, rows: pad_rows(used_rows), used_rows, width, precision };
        output.reshape(&self.gpu, shape, self.max_rows.get())
    }

    /// Gathers `rows` of a table as f32, times `factor`. The table is q8_0 if `scales` is not null, and 16-bit
    /// otherwise.
    fn gather_to_f32(
        &self,
        table: View,
        scales: Address,
        rows: &[u32],
        factor: f32,
        output: &mut Activations,
    ) -> Result<()> {
        ensure!(rows.iter().all(|&row| (row as usize) < table.rows), "a token or a row does not exist");
        let output = self.reshape(output, rows.len(), table.width, Precision::F32)?;
        let queue = &mut self.queue.borrow_mut();
        let rows = queue.array(rows, output.rows, 0)?;
        let arguments = [table.address, scales, rows, float_argument(factor), output.address, output.stride() as u64];
        // SAFETY: the rows are in the table, which has the output's stride.
        unsafe { queue.launch(Kernel::Embed, [output.rows, 1], ROW_THREADS, &arguments) };
        Ok(())
    }

    /// Queues `input × matrix + bias`. `output` must have the input's row count and the matrix's output width.
    fn matmul(&self, input: &Activations, matrix: &Matrix, output: View) {
        let (input, queue) = (input.view.expect(Precision::Half), &mut self.queue.borrow_mut());
        assert!(input.width == matrix.inputs && (output.rows, output.width) == (input.rows, matrix.outputs));
        let (m, k, n) = (input.rows, input.stride(), output.stride());
        let (weight, scales) = (matrix.weight.address, matrix.scales);
        let gemm = Gemm { input: input.address, weight, scales, output: output.address, m, k, n };
        // SAFETY: the sizes were checked, and the decoder keeps weights and rows for as long as the back end.
        unsafe {
            matmul::enqueue(gemm, self.provider.filter(|_| matrix.scales == 0).unwrap_or(GemmProvider::Custom), queue);
            if let Some(bias) = &matrix.bias {
                queue.launch(Kernel::AddBias, [m, 1], ROW_THREADS, &[output.address, bias.address, n as u64]);
            }
        }
    }
}

impl Backend for Cuda {
    type Matrix = Matrix;
    /// The buffer holds the weight, followed by the epsilon.
    type Norm = Buffer;
    type Activations = Activations;
    type Cache = Cache;
    type Step = Step;
    type Delta = Buffer;
    type States = gated_delta::States;
    type Experts = Experts;
    type Routes = Routes;
    const MAX_LOGIT_ROWS: usize = 256;
    const USES_LOGITS_HINTS: bool = true;

    fn variant(&self) -> String {
        format!("{}-{}", self.card, if self.provider == Some(GemmProvider::Cublas) { "cublas" } else { "own-matmul" })
    }

    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Matrix> {
        self.load(parts, MAX_GEMM_ROWS)
    }

    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear, activation: Activation) -> Result<Matrix> {
        Ok(Matrix { activation: Some(activation), ..self.load_linear(&[gate.clone(), up.clone()])? })
    }

    fn load_head(&self, weight: &StoredTensor) -> Result<Matrix> {
        self.load(&[weight.into()], Self::MAX_LOGIT_ROWS)
    }

    fn load_embedding(&self, weight: &StoredTensor) -> Result<Matrix> {
        Matrix::load(&self.gpu, &[weight.into()])
    }

    fn load_norm(&self, weight: &StoredTensor, epsilon: f32) -> Result<Buffer> {
        Buffer::from_slice(&self.gpu, &[weight.values()?, vec![epsilon]].concat())
    }

    fn load_delta(&self, _: &DeltaShape, weights: &StoredDelta) -> Result<Buffer> {
        gated_delta::load(&self.gpu, weights)
    }

    fn load_experts(&self, weights: &StoredExperts) -> Result<Experts> {
        let load_mlp = |StoredMlp { gate, up, down }: &StoredMlp| -> Result<_> {
            Ok([self.load_gated(gate, up, Activation::Silu)?, self.load_linear(std::slice::from_ref(down))?])
        };
        Experts::load(&self.gpu, weights, weights.shared.as_ref().map(|shared| load_mlp(&shared.mlp)).transpose()?)
    }

    fn finish_loading(&mut self) -> Result<()> {
        let (queue, shapes) = (self.queue.get_mut(), self.shapes.get_mut());
        queue.clear_graphs();
        if shapes.is_empty() {
            self.provider = Some(GemmProvider::Custom);
        } else if self.provider.is_none() {
            let is_invariant = matmul::cublas_is_batch_invariant(&self.gpu, queue, shapes)?;
            self.provider = Some(if is_invariant { GemmProvider::Cublas } else { GemmProvider::Custom });
        }
        Ok(())
    }

    fn page_bytes(&self, shape: &AttentionShape) -> usize {
        attention::page_bytes(shape)
    }

    fn attention_scratch_bytes(&self, spec: &CacheSpec, capacity: Capacity) -> usize {
        attention::scratch_bytes(spec, capacity)
    }

    fn new_cache(&self, spec: &CacheSpec, capacity: Capacity) -> Result<Cache> {
        self.max_rows.set(pad_rows(capacity.tokens));
        let list_words = attention::list_words(spec, capacity)
            + gated_delta::list_words(capacity)
            + Self::MAX_LOGIT_ROWS * MAX_REQUESTED_IDS;
        let array_words = Self::array_words(self.max_rows.get()) + attention::array_words(spec, capacity);
        self.queue.borrow_mut().resize(array_words, list_words)?;
        Cache::new(&self.gpu, spec, capacity)
    }

    fn state_bytes(&self, shape: &DeltaShape) -> usize {
        gated_delta::state_bytes(shape)
    }

    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<gated_delta::States> {
        gated_delta::States::new(&self.gpu, *shape, count)
    }

    fn experts_scratch_bytes(&self, shape: &ExpertsShape, capacity: Capacity) -> usize {
        experts::scratch_bytes(shape, capacity)
    }

    fn new_routes(&self, layers: usize, top_k: usize, capacity: Capacity) -> Result<Routes> {
        Routes::new(&self.gpu, layers, top_k, capacity.tokens)
    }

    fn read_routes(&self, routes: &Routes, tokens: usize) -> Result<Vec<ExpertId>> {
        routes.download(tokens)
    }

    fn begin(&self, plan: &Plan, rotaries: &[Rotary], cache: &mut Cache) -> Result<Step> {
        let queue = &mut self.queue.borrow_mut();
        queue.clear();
        cache.begin(queue, plan, rotaries)
    }

    fn begin_recurrences(&self, plan: &Plan, states: &mut gated_delta::States) -> Result<()> {
        states.begin(&mut self.queue.borrow_mut(), plan)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32, output: &mut Activations) -> Result<()> {
        let (address, precision) = (table.weight.address, Precision::Half);
        let view = View { address, rows: table.outputs, used_rows: table.outputs, width: table.inputs, precision };
        self.gather_to_f32(view, table.scales, tokens, scale, output)
    }

    fn add_norm(
        &self,
        residual: &mut Activations,
        update: Option<Update<Self>>,
        norm: &Buffer,
        output: &mut Activations,
    ) -> Result<()> {
        let View { address, rows, used_rows, width, .. } = residual.view.expect(Precision::F32);
        let norm_address = |norm: &Buffer| {
            assert!(norm.bytes == 4 * (width + 1));
            norm.address
        };
        let [update, update_norm, scale] = update.map_or([0; 3], |update| {
            let view = update.rows.view.expect(Precision::F32);
            assert!((view.rows, view.width) == (rows, width));
            [view.address, update.norm.map_or(0, norm_address), float_argument(update.scale)]
        });
        let output = self.reshape(output, used_rows, width, Precision::Half)?;
        let (norm, stride) = (norm_address(norm), output.stride() as u64);
        let arguments = [address, update, update_norm, scale, norm, output.address, width as u64, stride];
        // SAFETY: the residual, the update, the norms and the output have the same width, as checked above.
        unsafe { self.queue.borrow_mut().launch(Kernel::AddRmsNorm, [rows, 1], ROW_THREADS, &arguments) };
        Ok(())
    }

    fn linear(&self, input: &Activations, matrix: &Matrix, output: &mut Activations) -> Result<()> {
        self.matmul(input, matrix, self.reshape(output, input.view.used_rows, matrix.outputs, Precision::F32)?);
        Ok(())
    }

    fn gated_linear(&self, input: &Activations, matrix: &Matrix, output: &mut Activations) -> Result<()> {
        let is_gelu = matrix.activation.context("the matrix is not gated")? == Activation::GeluTanh;
        let gate_up = &mut self.gate_and_up.borrow_mut();
        self.linear(input, matrix, gate_up)?;
        let output = self.reshape(output, input.view.used_rows, matrix.outputs / 2, Precision::Half)?;
        let [width, input_stride, stride] = [output.width, gate_up.view.stride(), output.stride()].map(|n| n as u64);
        let arguments = [gate_up.view.address, output.address, width, input_stride, stride, is_gelu.into()];
        let grid = [output.rows, output.width.div_ceil(ROW_THREADS)];
        // SAFETY: the input is twice as wide as the output, and has as many rows.
        unsafe { self.queue.borrow_mut().launch(Kernel::ActivationAndMul, grid, ROW_THREADS, &arguments) };
        Ok(())
    }

    fn experts(
        &self,
        input: &Activations,
        weights: &Experts,
        routes: Option<(&mut Routes, usize)>,
        output: &mut Activations,
    ) -> Result<()> {
        let [intermediate, shared] = &mut *self.shared_expert.borrow_mut();
        if let Some([gated, down]) = &weights.shared {
            self.gated_linear(input, gated, intermediate)?;
            self.linear(intermediate, down, shared)?;
        }
        let (input, shared) = (input.view.expect(Precision::Half), weights.shared.as_ref().map(|_| shared.view));
        let output = self.reshape(output, input.used_rows, input.width, Precision::F32)?;
        let (all, max_rows) = (&mut *self.experts_scratch.borrow_mut(), self.max_rows.get().max(input.rows));
        let scratch = match all.iter().find(|scratch| scratch.fits(&weights.shape, input.rows)) {
            Some(scratch) => scratch,
            None => all.push_mut(experts::Scratch::new(&self.gpu, weights.shape, max_rows)?),
        };
        weights.run(&mut self.queue.borrow_mut(), scratch, routes, input, shared, output)
    }

    fn attention(
        &self,
        step: &Step,
        cache: &mut Cache,
        layer: &AttentionLayer<Buffer>,
        qkv: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        let output = self.reshape(output, qkv.view.used_rows, cache.shape.output_width(), Precision::Half)?;
        cache.attend(&mut self.queue.borrow_mut(), step, layer, qkv.view.expect(Precision::F32), output);
        Ok(())
    }

    fn gated_delta(
        &self,
        states: &mut gated_delta::States,
        layer: usize,
        weights: &Buffer,
        input: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        let output = self.reshape(output, input.view.used_rows, states.shape.output_width(), Precision::Half)?;
        states.run(&mut self.queue.borrow_mut(), layer, weights, input.view.expect(Precision::F32), output);
        Ok(())
    }

    fn select(&self, input: &Activations, rows: &[u32], output: &mut Activations) -> Result<()> {
        let input = input.view;
        ensure!(rows.iter().all(|&row| (row as usize) < input.rows), "a selected row does not exist");
        let output = self.reshape(output, rows.len(), input.width, input.precision)?;
        let queue = &mut self.queue.borrow_mut();
        let arguments =
            [input.address, queue.array(rows, output.rows, 0)?, output.address, output.row_bytes() as u64 / 16];
        // SAFETY: the rows exist, and both views have the same row size.
        unsafe { queue.launch(Kernel::SelectRows, [output.rows, 1], ROW_THREADS, &arguments) };
        Ok(())
    }

    fn select_as_residual(&self, input: &Activations, rows: &[u32], output: &mut Activations) -> Result<()> {
        self.gather_to_f32(input.view.expect(Precision::Half), 0, rows, 1.0, output)
    }

    fn finish_without_head(&self) -> Result<()> {
        self.queue.borrow_mut().run(|| Ok(()))
    }

    fn head(&mut self, input: &Activations, matrix: &Matrix, queries: &[Query]) -> Result<Vec<LogitsRow<'_>>> {
        let max_rows = self.max_rows.get().min(Self::MAX_LOGIT_ROWS);
        let shape = View { width: matrix.outputs, precision: Precision::F32, ..input.view };
        let output = self.logits.reshape(&self.gpu, shape, max_rows)?;
        self.matmul(input, matrix, output);
        self.device_logits = self.reducer.reduce(self.queue.get_mut(), output, queries)?;
        Ok(self.device_logits.iter().map(|row| LogitsRow::on_device(row, &self.logits, self.isa)).collect())
    }
}
