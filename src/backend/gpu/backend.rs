//! The tuned GPU back end. Operations are only queued, until the step is submitted to the device.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::activations::Activations;
use super::attention::{self, Cache, Step};
use super::device::{Buffer, Device, Properties};
use super::experts::{self, Experts, ExpertsViews, Routes};
use super::gated_delta;
use super::layer_buffers::LayerBuffers;
use super::logits_reduce::{LogitsReducer, RESULT_BYTES};
use super::lora::{self, Adapters};
pub use super::matmul::MatmulOptions;
use super::matmul::Multiplier;
use super::matrix::{Matrix, Run};
use super::ops::{Addend, Cost, Op, Precision, View};
use super::packing::matrix_bytes;
use super::padding::{MAX_PADDED_ROWS, pad_rows, pad_width, rows_that_fit};
use super::queue::{Queue, StepLimits};
use super::upload::Uploader;
use crate::backend::device_logits::DeviceLogits;
use crate::backend::encoding::Encoding;
use crate::backend::{
    Activation, AttentionLayer, AttentionShape, Backend, CacheSpec, Capacity, CapacityLimits, DType, DeltaShape,
    ExpertId, ExpertsShape, Isa, KeptEncodings, LogitsRow, LoraGroup, LoraShape, MAX_REQUESTED_IDS, PageId, Plan,
    Query, Rotary, StateId, StoredDelta, StoredExperts, StoredLinear, StoredMlp, StoredTensor, ThreadPool, Update,
};

/// The engine needs this many rows of logits at once, to verify the longest draft.
const MIN_LOGIT_ROWS: usize = 64;

pub struct Gpu {
    device: Arc<dyn Device>,
    /// The instruction set with which the host reduces the rows of logits that it downloads.
    isa: Isa,
    uploader: Uploader,
    queue: RefCell<Queue>,
    multiplier: RefCell<Multiplier>,
    /// The shared expert's intermediate activations and output.
    shared_expert: RefCell<[Activations; 2]>,
    /// Like the buffers of [`Activations`], none of these is freed during a step, so queued operations stay valid.
    experts_scratch: RefCell<Vec<experts::Scratch>>,
    logits: Activations,
    reducer: LogitsReducer,
    device_logits: Vec<DeviceLogits>,
}

impl Gpu {
    /// `pool` packs the weights.
    pub fn new(device: &Arc<dyn Device>, options: MatmulOptions, isa: Isa, pool: &Arc<ThreadPool>) -> Result<Self> {
        Ok(Self {
            device: Arc::clone(device),
            isa,
            uploader: Uploader { device: Arc::clone(device), pool: Arc::clone(pool) },
            queue: RefCell::new(Queue::new(device, Self::limits(0, 0, 0))?),
            multiplier: RefCell::new(Multiplier::new(options)),
            shared_expert: RefCell::default(),
            experts_scratch: RefCell::default(),
            logits: Activations::default(),
            reducer: LogitsReducer::new(device, Self::MAX_LOGIT_ROWS)?,
            device_logits: Vec::new(),
        })
    }

    /// The limits of a step with `rows` rows, whose mixers stage the given numbers of 32-bit words.
    ///
    /// Each row also stages a token id, four indices for `select` and its adapter's tiles. Each query stages eight
    /// words, one such index and the ids that it requests. The rest is for small arrays.
    fn limits(rows: usize, array_words: usize, list_words: usize) -> StepLimits {
        StepLimits {
            rows,
            array_words: array_words + 5 * rows + 9 * Self::MAX_LOGIT_ROWS + 4096,
            list_words: list_words + rows * lora::LIST_WORDS_PER_ROW + Self::MAX_LOGIT_ROWS * MAX_REQUESTED_IDS,
            download_bytes: Self::MAX_LOGIT_ROWS * RESULT_BYTES,
        }
    }

    fn load(&self, parts: &[StoredLinear], activation: Option<Activation>, max_rows: usize) -> Result<Matrix> {
        let matrix = Matrix::load(&self.uploader, parts, activation)?;
        self.multiplier.borrow_mut().add(&matrix, max_rows);
        Ok(matrix)
    }

    fn reshape(&self, output: &mut Activations, used_rows: usize, width: usize, precision: Precision) -> Result<View> {
        output.reshape(&self.queue.borrow(), used_rows, width, precision)
    }

    /// Gathers `rows` of `input`, in its own precision or in f32.
    fn select_rows(&self, input: View, rows: &[u32], precision: Precision, output: &mut Activations) -> Result<()> {
        ensure!(rows.iter().all(|&row| (row as usize) < input.rows), "a selected row does not exist");
        let output = self.reshape(output, rows.len(), input.width, precision)?;
        let queue = &mut self.queue.borrow_mut();
        let op = Op::SelectRows { input, rows: queue.array(rows, output.rows, 0)?, output };
        // SAFETY: the rows exist, and both views have the same width.
        unsafe { queue.push(op, Cost::bytes(2 * output.bytes())) };
        Ok(())
    }

    fn matmul(
        &self,
        input: &Activations,
        matrix: &Matrix,
        lora: Option<(&Adapters, usize)>,
        output: View,
    ) -> Result<()> {
        let (input, queue) = (input.expect(Precision::Half), &mut self.queue.borrow_mut());
        // SAFETY: both views come from `Activations`, and the decoder keeps those and its weights through a step.
        unsafe { self.multiplier.borrow_mut().multiply(queue, input, matrix, lora, output) }
    }
}

impl Backend for Gpu {
    type Matrix = Matrix;
    /// The buffer holds the weight, padded like a row of activations, and then the epsilon.
    type Norm = Buffer;
    type Activations = Activations;
    type Cache = Cache;
    type Step = Step;
    type Delta = Buffer;
    type States = gated_delta::States;
    type Experts = Experts;
    type Routes = Routes;
    type Adapters = Adapters;
    const MAX_LOGIT_ROWS: usize = 256;
    const USES_LOGITS_HINTS: bool = true;
    const IS_ASYNCHRONOUS: bool = true;
    const KEPT_ENCODINGS: KeptEncodings = KeptEncodings::Quantized;

    fn variant(&self) -> String {
        self.device.variant(self.multiplier.borrow().blas.as_deref())
    }

    fn cache_dtype(&self) -> Option<DType> {
        Some(self.device.properties().cache_type.dtype())
    }

    fn max_logit_rows(&self, vocab_size: usize) -> usize {
        let fitting = self.device.properties().max_buffer_bytes / (4 * pad_width(vocab_size));
        rows_that_fit(fitting).clamp(MIN_LOGIT_ROWS, Self::MAX_LOGIT_ROWS)
    }

    fn capacity_limits(
        &self,
        spec: &CacheSpec,
        delta: Option<DeltaShape>,
        experts: Option<ExpertsShape>,
        widest_row: usize,
    ) -> CapacityLimits {
        let Properties { max_buffer_bytes: limit, max_rows, .. } = self.device.properties();
        let row_bytes = experts.map_or(0, |shape| experts::scratch_row_bytes(&shape)).max(4 * pad_width(widest_row));
        CapacityLimits {
            pages: limit / attention::layer_page_bytes(&spec.shape) / spec.windows.len(),
            states: delta.map_or(usize::MAX, |shape| limit / gated_delta::layer_state_bytes(&shape)),
            tokens: rows_that_fit((limit / row_bytes).min(max_rows / experts.map_or(1, |shape| shape.top_k))),
        }
    }

    fn matrix_bytes(encoding: Encoding, rows: usize, columns: usize) -> usize {
        matrix_bytes(encoding, rows, columns)
    }

    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Matrix> {
        self.load(parts, None, MAX_PADDED_ROWS)
    }

    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear, activation: Activation) -> Result<Matrix> {
        self.load(&[gate.clone(), up.clone()], Some(activation), MAX_PADDED_ROWS)
    }

    fn load_head(&self, weight: &StoredTensor) -> Result<Matrix> {
        self.load(&[weight.into()], None, Self::MAX_LOGIT_ROWS)
    }

    fn load_embedding(&self, weight: &StoredTensor) -> Result<Matrix> {
        Matrix::load(&self.uploader, &[weight.into()], None)
    }

    fn load_norm(&self, weight: &StoredTensor, epsilon: f32) -> Result<Buffer> {
        let mut values = weight.values()?;
        values.resize(pad_width(values.len()), 0.0);
        values.push(epsilon);
        Buffer::from_slice(&self.device, &values)
    }

    fn load_delta(&self, _: &DeltaShape, weights: &StoredDelta) -> Result<Buffer> {
        gated_delta::load(&self.device, weights)
    }

    fn load_experts(&self, weights: &StoredExperts) -> Result<Experts> {
        let load_mlp = |StoredMlp { gate, up, down }: &StoredMlp| -> Result<_> {
            Ok([self.load_gated(gate, up, Activation::Silu)?, self.load_linear(std::slice::from_ref(down))?])
        };
        Experts::load(&self.uploader, weights, weights.shared.as_ref().map(|shared| load_mlp(&shared.mlp)).transpose()?)
    }

    fn finish_loading(&mut self) -> Result<()> {
        self.multiplier.get_mut().finish_loading(&self.device)
    }

    fn release_scratch(&mut self) {
        // This also drops the operations of a failed step, which may name the scratch buffers. A device that has failed
        // says so again at the next step.
        let _ = self.wait();
        (self.shared_expert, self.experts_scratch, self.logits) = Default::default();
        self.multiplier.get_mut().release_scratch();
    }

    fn page_bytes(&self, shape: &AttentionShape) -> usize {
        LayerBuffers::planned_bytes(self.device.properties(), shape.layers, attention::layer_page_bytes(shape))
    }

    fn attention_scratch_bytes(&self, spec: &CacheSpec, capacity: Capacity) -> usize {
        attention::scratch_bytes(spec, capacity, self.device.properties())
    }

    fn new_cache(&self, spec: &CacheSpec, capacity: Capacity) -> Result<Cache> {
        let lists = attention::list_words(spec, capacity, self.device.properties());
        let (arrays, lists) = (attention::array_words(spec, capacity), lists + gated_delta::list_words(capacity));
        self.wait()?;
        self.queue.replace(Queue::new(&self.device, Self::limits(pad_rows(capacity.tokens), arrays, lists))?);
        Cache::new(&self.device, spec, capacity)
    }

    fn state_bytes(&self, shape: &DeltaShape) -> usize {
        LayerBuffers::planned_bytes(self.device.properties(), shape.layers, gated_delta::layer_state_bytes(shape))
    }

    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<gated_delta::States> {
        gated_delta::States::new(&self.device, *shape, count)
    }

    fn read_page(&self, cache: &Cache, page: PageId, layers: usize) -> Result<Vec<u8>> {
        cache.pages.read(page, layers)
    }

    fn write_page(&self, cache: &mut Cache, page: PageId, layers: usize, bytes: &[u8]) -> Result<()> {
        cache.pages.write(page, layers, bytes)
    }

    fn read_state(&self, states: &gated_delta::States, id: StateId) -> Result<Vec<u8>> {
        states.values.read(id, states.shape.layers)
    }

    fn write_state(&self, states: &mut gated_delta::States, id: StateId, bytes: &[u8]) -> Result<()> {
        states.values.write(id, states.shape.layers, bytes)
    }

    fn experts_scratch_bytes(&self, shape: &ExpertsShape, capacity: Capacity) -> usize {
        experts::scratch_bytes(shape, capacity)
    }

    fn new_routes(&self, layers: usize, top_k: usize, capacity: Capacity) -> Result<Routes> {
        Routes::new(&self.device, layers, top_k, capacity.tokens)
    }

    fn read_routes(&self, routes: &Routes, tokens: usize) -> Result<Vec<ExpertId>> {
        routes.download(tokens)
    }

    fn adapters_bytes(&self, shape: &LoraShape, capacity: Capacity) -> usize {
        Adapters::bytes(shape, capacity)
    }

    fn new_adapters(&self, shape: &LoraShape, capacity: Capacity) -> Result<Adapters> {
        Adapters::new(&self.device, shape, capacity)
    }

    fn begin(&self, plan: &Plan, rotaries: &[Rotary], cache: &mut Cache) -> Result<Step> {
        self.wait()?;
        cache.begin(&mut self.queue.borrow_mut(), plan, rotaries)
    }

    fn begin_recurrences(&self, plan: &Plan, states: &mut gated_delta::States) -> Result<()> {
        states.begin(&mut self.queue.borrow_mut(), plan)
    }

    fn begin_adapters(&self, groups: Vec<LoraGroup>, adapters: &mut Adapters) -> Result<()> {
        adapters.begin(&mut self.queue.borrow_mut(), groups)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32, output: &mut Activations) -> Result<()> {
        ensure!(tokens.iter().all(|&token| (token as usize) < table.outputs), "a token does not exist");
        let output = self.reshape(output, tokens.len(), table.inputs, Precision::F32)?;
        let queue = &mut self.queue.borrow_mut();
        let (tokens, factor) = (queue.array(tokens, output.rows, 0)?, scale.into());
        for &Run { weights: table, first_column: first_row, order, .. } in &table.runs {
            // SAFETY: the tokens are in the table, which has the output's width.
            unsafe {
                queue.push(Op::Embed { table, first_row, order, tokens, factor, output }, Cost::bytes(output.bytes()))
            };
        }
        Ok(())
    }

    fn add_norm(
        &self,
        residual: &mut Activations,
        update: Option<Update<Self>>,
        norm: &Buffer,
        output: &mut Activations,
    ) -> Result<()> {
        let (used_rows, residual) = (residual.used_rows, residual.expect(Precision::F32));
        let norm_start = |norm: &Buffer| {
            assert!(norm.bytes == 4 * (residual.stride() + 1));
            norm.start()
        };
        let addend = update.map(|Update { rows, norm, scale }| {
            let rows = rows.expect(Precision::F32);
            assert!((rows.rows, rows.width) == (residual.rows, residual.width));
            Addend { rows: rows.at, norm: norm.map(norm_start), scale: scale.into() }
        });
        let output = self.reshape(output, used_rows, residual.width, Precision::Half)?;
        let op = Op::AddNorm { residual: residual.at, addend, norm: norm_start(norm), output };
        let cost = Cost::bytes(addend.map_or(1, |_| 3) * residual.bytes() + output.bytes());
        // SAFETY: the residual, the update, the norms and the output have the same width, as checked above.
        unsafe { self.queue.borrow_mut().push(op, cost) };
        Ok(())
    }

    fn linear(&self, input: &Activations, matrix: &Matrix, output: &mut Activations) -> Result<()> {
        let output = self.reshape(output, input.used_rows, matrix.outputs, matrix.output_precision())?;
        self.matmul(input, matrix, None, output)
    }

    fn lora_linear(
        &self,
        input: &Activations,
        matrix: &Matrix,
        adapters: &mut Adapters,
        target: usize,
        output: &mut Activations,
    ) -> Result<()> {
        let output = self.reshape(output, input.used_rows, matrix.outputs, matrix.output_precision())?;
        self.matmul(input, matrix, Some((adapters, target)), output)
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
            self.linear(input, gated, intermediate)?;
            self.linear(intermediate, down, shared)?;
        }
        let (tokens, input) = (input.used_rows, input.expect(Precision::Half));
        let output = self.reshape(output, tokens, input.width, Precision::F32)?;
        let (all, queue) = (&mut *self.experts_scratch.borrow_mut(), &mut *self.queue.borrow_mut());
        let scratch = match all.iter().position(|scratch| scratch.fits(&weights.shape, input.rows)) {
            Some(index) => &mut all[index],
            None => {
                all.push_mut(experts::Scratch::new(&self.device, weights.shape, queue.limits.rows.max(input.rows))?)
            }
        };
        let views = ExpertsViews { input, tokens, shared: weights.shared.as_ref().map(|_| shared.view), output };
        let record = routes.map(|(routes, layer)| routes.layer(layer, weights.shape.top_k, tokens));
        weights.run(queue, scratch, views, record, self.multiplier.borrow().options.tile)
    }

    fn attention(
        &self,
        step: &Step,
        cache: &mut Cache,
        layer: &AttentionLayer<Buffer>,
        qkv: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        let output = self.reshape(output, qkv.used_rows, cache.shape.output_width(), Precision::Half)?;
        cache.attend(&mut self.queue.borrow_mut(), step, layer, qkv.expect(Precision::F32), output);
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
        let output = self.reshape(output, input.used_rows, states.shape.output_width(), Precision::Half)?;
        states.run(&mut self.queue.borrow_mut(), layer, weights, input.expect(Precision::F32), output)
    }

    fn select(&self, input: &Activations, rows: &[u32], output: &mut Activations) -> Result<()> {
        self.select_rows(input.view, rows, input.view.precision, output)
    }

    fn select_as_residual(&self, input: &Activations, rows: &[u32], output: &mut Activations) -> Result<()> {
        self.select_rows(input.expect(Precision::Half), rows, Precision::F32, output)
    }

    fn download(&self, input: &Activations) -> Result<Vec<f32>> {
        self.submit()?;
        self.wait()?;
        input.read_rows()
    }

    fn submit(&self) -> Result<()> {
        self.queue.borrow_mut().submit(None)
    }

    fn wait(&self) -> Result<()> {
        self.queue.borrow_mut().wait::<u8>(&mut [])
    }

    fn head(&mut self, input: &Activations, matrix: &Matrix, queries: &[Query]) -> Result<Vec<LogitsRow<'_>>> {
        let (max_rows, queue) = (self.max_logit_rows(matrix.outputs), self.queue.get_mut());
        let shape = View { width: matrix.outputs, precision: Precision::F32, ..input.view };
        let output = self.logits.reshape_like(queue, shape, queue.limits.rows.min(max_rows))?;
        self.matmul(input, matrix, None, output)?;
        self.device_logits = self.reducer.reduce(self.queue.get_mut(), output, queries)?;
        Ok(self.device_logits.iter().map(|row| LogitsRow::on_device(row, &self.logits, self.isa)).collect())
    }
}
