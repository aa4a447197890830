//! The portable back end: plain candle calls on any device. It is the reference that the tuned kernels are tested
//! against.
//!
//! The KV cache and the weights have the chosen dtype, except that q8_0 weights stay quantised. Activations are f32
//! between matmuls.

mod attention;
mod bytes;
mod experts;
mod gated_delta;
mod lora;
mod matrix;
mod metal_limits;
mod norm;

use anyhow::{Context, Result};
use attention::{Cache, Step};
use candle_core::{DType, Device, Tensor};
use experts::Experts;
use lora::Adapters;
use matrix::Matrix;
use metal_limits::gather_rows;
use norm::Norm;

use super::routing::HostRoutes;
use super::{
    Activation, AttentionLayer, AttentionShape, Backend, CacheSpec, Capacity, DeltaShape, ExpertId, ExpertsShape, Isa,
    LogitsRow, LoraGroup, LoraShape, PAGE_TOKENS, PageId, Plan, Query, Rotary, StateId, StoredDelta, StoredExperts,
    StoredLinear, StoredTensor, Update,
};

pub struct Portable {
    device: Device,
    dtype: DType,
    /// The instruction set with which the host reduces rows of logits.
    isa: Isa,
    logits: Vec<f32>,
}

#[derive(Default)]
pub struct Activations(Option<Tensor>);

impl Activations {
    fn tensor(&self) -> Result<&Tensor> {
        self.0.as_ref().context("rows were read before they were written")
    }

    fn set(&mut self, tensor: Tensor) -> Result<()> {
        self.0 = Some(tensor);
        Ok(())
    }
}

impl Portable {
    pub fn new(device: Device, dtype: DType, isa: Isa) -> Self {
        Self { device, dtype, isa, logits: Vec::new() }
    }
}

/// Most models' scales are 1, which needs no kernel launch.
fn scaled(rows: Tensor, scale: f32) -> Result<Tensor> {
    Ok(if scale == 1.0 { rows } else { (rows * f64::from(scale))? })
}

impl Backend for Portable {
    type Matrix = Matrix;
    type Norm = Norm;
    type Activations = Activations;
    type Cache = Cache;
    type Step = Step;
    type Delta = gated_delta::Weights;
    type States = gated_delta::States;
    type Experts = Experts;
    type Routes = HostRoutes;
    type Adapters = Adapters;
    const LORA_DTYPE: DType = DType::F32;

    fn variant(&self) -> String {
        self.isa.to_string()
    }

    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Matrix> {
        Matrix::load(parts, self.dtype, &self.device)
    }

    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear, activation: Activation) -> Result<Matrix> {
        Matrix::load_gated([gate, up], activation, self.dtype, &self.device)
    }

    /// The head is f32 whatever the dtype. candle's matmul returns its operands' type, and 16-bit logits often tie.
    fn load_head(&self, weight: &StoredTensor) -> Result<Matrix> {
        Matrix::load(&[weight.into()], DType::F32, &self.device)
    }

    fn load_norm(&self, weight: &StoredTensor, epsilon: f32) -> Result<Norm> {
        Norm::load(weight, epsilon, &self.device)
    }

    fn load_delta(&self, _: &DeltaShape, weights: &StoredDelta) -> Result<gated_delta::Weights> {
        gated_delta::Weights::load(weights, &self.device)
    }

    fn load_experts(&self, weights: &StoredExperts) -> Result<Experts> {
        Experts::load(weights, self.dtype, &self.device)
    }

    fn release_free_memory(&self) {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(cuda) = &self.device
            && let Err(error) = super::cuda_pool::trim(cuda.cuda_stream().context())
        {
            tracing::warn!("cannot return free memory to the driver: {error:#}");
        }
    }

    fn page_bytes(&self, shape: &AttentionShape) -> usize {
        2 * shape.layers * PAGE_TOKENS * shape.kv_heads * shape.head_size * self.dtype.size_in_bytes()
    }

    fn attention_scratch_bytes(&self, spec: &CacheSpec, capacity: Capacity) -> usize {
        attention::scratch_bytes(spec, capacity.tokens, capacity.context)
    }

    fn new_cache(&self, spec: &CacheSpec, capacity: Capacity) -> Result<Cache> {
        Cache::new(spec, capacity.pages, self.dtype, &self.device)
    }

    fn state_bytes(&self, shape: &DeltaShape) -> usize {
        // On Metal, candle rounds the buffer of each result up to a power of two.
        let rounding = if self.device.is_metal() { 2 } else { 1 };
        rounding * gated_delta::state_values(shape) * size_of::<f32>()
    }

    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<gated_delta::States> {
        gated_delta::States::new(*shape, count, &self.device)
    }

    fn read_page(&self, cache: &Cache, page: PageId, layers: usize) -> Result<Vec<u8>> {
        cache.read_page(page, layers)
    }

    fn write_page(&self, cache: &mut Cache, page: PageId, layers: usize, bytes: &[u8]) -> Result<()> {
        cache.write_page(page, layers, bytes)
    }

    fn read_state(&self, states: &gated_delta::States, id: StateId) -> Result<Vec<u8>> {
        states.read(id)
    }

    fn write_state(&self, states: &mut gated_delta::States, id: StateId, bytes: &[u8]) -> Result<()> {
        states.write(id, bytes)
    }

    fn experts_scratch_bytes(&self, shape: &ExpertsShape, capacity: Capacity) -> usize {
        capacity.tokens * experts::scratch_bytes_per_token(shape)
    }

    fn new_routes(&self, layers: usize, top_k: usize, capacity: Capacity) -> Result<HostRoutes> {
        Ok(HostRoutes::new(layers, top_k, capacity.tokens))
    }

    fn read_routes(&self, routes: &HostRoutes, tokens: usize) -> Result<Vec<ExpertId>> {
        Ok(routes.read(tokens))
    }

    fn adapters_bytes(&self, shape: &LoraShape, _: Capacity) -> usize {
        Adapters::bytes(shape)
    }

    fn new_adapters(&self, shape: &LoraShape, _: Capacity) -> Result<Adapters> {
        Ok(Adapters::new(shape))
    }

    fn begin(&self, plan: &Plan, rotaries: &[Rotary], cache: &mut Cache) -> Result<Step> {
        Step::new(plan, rotaries, cache, &self.device)
    }

    fn begin_recurrences(&self, plan: &Plan, states: &mut gated_delta::States) -> Result<()> {
        states.begin(plan, &self.device)
    }

    fn begin_adapters(&self, groups: Vec<LoraGroup>, adapters: &mut Adapters) -> Result<()> {
        adapters.begin(&groups, &self.device)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32, output: &mut Activations) -> Result<()> {
        output.set(scaled(table.embed(&Tensor::new(tokens, &self.device)?)?, scale)?)
    }

    fn add_norm(
        &self,
        residual: &mut Activations,
        update: Option<Update<Self>>,
        norm: &Norm,
        output: &mut Activations,
    ) -> Result<()> {
        if let Some(Update { rows, norm, scale }) = update {
            let rows = rows.tensor()?;
            let rows = norm.map_or_else(|| Ok(rows.clone()), |norm| norm.apply(rows))?;
            residual.set((residual.tensor()? + scaled(rows, scale)?)?)?;
        }
        output.set(norm.apply(residual.tensor()?)?)
    }

    fn linear(&self, input: &Activations, matrix: &Matrix, output: &mut Activations) -> Result<()> {
        output.set(matrix.apply(input.tensor()?)?)
    }

    fn lora_linear(
        &self,
        input: &Activations,
        matrix: &Matrix,
        adapters: &mut Adapters,
        target: usize,
        output: &mut Activations,
    ) -> Result<()> {
        let input = input.tensor()?;
        output.set(matrix.activate(adapters.add(input, target, matrix.sums(input)?)?)?)
    }

    fn experts(
        &self,
        input: &Activations,
        weights: &Experts,
        routes: Option<(&mut HostRoutes, usize)>,
        output: &mut Activations,
    ) -> Result<()> {
        let (sums, ids) = weights.run(input.tensor()?)?;
        if let Some((routes, layer)) = routes {
            routes.record(layer, &ids);
        }
        output.set(sums)
    }

    fn attention(
        &self,
        step: &Step,
        cache: &mut Cache,
        layer: &AttentionLayer<Norm>,
        qkv: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        output.set(step.attend(cache, layer, qkv.tensor()?)?)
    }

    fn gated_delta(
        &self,
        states: &mut gated_delta::States,
        layer: usize,
        weights: &gated_delta::Weights,
        input: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        output.set(states.run(layer, weights, input.tensor()?)?)
    }

    fn select(&self, input: &Activations, rows: &[u32], output: &mut Activations) -> Result<()> {
        output.set(gather_rows(input.tensor()?, &Tensor::new(rows, &self.device)?)?)
    }

    fn download(&self, input: &Activations) -> Result<Vec<f32>> {
        Ok(input.tensor()?.flatten_all()?.to_vec1()?)
    }

    fn head(&mut self, input: &Activations, matrix: &Matrix, queries: &[Query]) -> Result<Vec<LogitsRow<'_>>> {
        let logits = matrix.apply(input.tensor()?)?;
        let width = logits.dim(1)?;
        self.logits = logits.flatten_all()?.to_vec1()?;
        Ok(queries.iter().map(|query| LogitsRow::new(&self.logits[query.row * width..][..width], self.isa)).collect())
    }
}
