//! The tuned CPU back end: our SIMD kernels over packed weights.

// The loops over a tile have constant bounds and use indices, which lets the compiler keep the tile in registers.
#![allow(clippy::needless_range_loop)]

mod activations;
mod attention;
mod attention_metadata;
mod experts;
mod gated_delta;
mod kv_cache;
mod lora;
mod matmul;
mod memory;
mod norm;
mod prefetch;
#[cfg(feature = "internals")]
pub mod roofline;
mod router;
#[cfg(test)]
mod tests;
mod tile;

use std::cell::RefCell;
use std::sync::Arc;

use activations::Activations;
use anyhow::Result;
use attention::Attention;
use attention_metadata::AttentionMetadata;
use experts::Experts;
use kv_cache::{KvCache, Layout};
use lora::Adapters;
use matmul::{Matmul, Matrix};
use memory::Arena;
use norm::Norm;

use super::routing::HostRoutes;
use super::simd::{CacheLine, HalfType, Isa, Target};
use super::{
    Activation, AttentionLayer, AttentionShape, Backend, CacheSpec, Capacity, DeltaShape, ExpertId, ExpertsShape,
    KeptEncodings, LogitsRow, LoraGroup, LoraShape, PageId, Plan, Query, Rotary, StateId, StoredDelta, StoredExperts,
    StoredLinear, StoredTensor, ThreadPool, Update,
};

pub struct Cpu {
    target: Target,
    pool: Arc<ThreadPool>,
    arena: RefCell<Arena>,
    scratch: RefCell<matmul::Scratch>,
    experts_scratch: RefCell<experts::Scratch>,
    logits: Activations,
}

impl Cpu {
    /// `format` is the type of the KV cache's elements.
    pub fn new(isa: Isa, format: HalfType, pool: Arc<ThreadPool>) -> Self {
        Self {
            target: Target { isa, format },
            pool,
            arena: RefCell::default(),
            scratch: RefCell::default(),
            experts_scratch: RefCell::default(),
            logits: Activations::default(),
        }
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Norm = Norm;
    type Activations = Activations;
    type Cache = KvCache;
    type Step = AttentionMetadata;
    type Delta = gated_delta::Weights;
    type States = gated_delta::States;
    type Experts = Experts;
    type Routes = HostRoutes;
    type Adapters = Adapters;
    const HAS_LORA_SLOTS: bool = false;
    const KEPT_ENCODINGS: KeptEncodings = KeptEncodings::All;

    fn variant(&self) -> String {
        self.target.isa.to_string()
    }

    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Matrix> {
        Matrix::concatenate(parts, &self.pool, &mut self.arena.borrow_mut())
    }

    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear, activation: Activation) -> Result<Matrix> {
        Matrix::gated(gate, up, activation, &self.pool, &mut self.arena.borrow_mut())
    }

    fn load_head(&self, weight: &StoredTensor) -> Result<Matrix> {
        self.load_linear(&[weight.into()])
    }

    fn load_norm(&self, weight: &StoredTensor, epsilon: f32) -> Result<Norm> {
        Ok(Norm::new(&weight.values()?, epsilon))
    }

    fn load_delta(&self, shape: &DeltaShape, weights: &StoredDelta) -> Result<gated_delta::Weights> {
        gated_delta::Weights::load(shape, weights)
    }

    fn load_experts(&self, weights: &StoredExperts) -> Result<Experts> {
        Experts::load(weights, &self.pool, &mut self.arena.borrow_mut())
    }

    fn page_bytes(&self, shape: &AttentionShape) -> usize {
        Layout(*shape).page_lines() * size_of::<CacheLine>()
    }

    fn attention_scratch_bytes(&self, _: &CacheSpec, _: Capacity) -> usize {
        // Each thread holds the scores and sums of one task, whose size does not depend on the step.
        self.pool.threads() << 19
    }

    fn new_cache(&self, spec: &CacheSpec, capacity: Capacity) -> Result<KvCache> {
        KvCache::new(spec, capacity.pages)
    }

    fn state_bytes(&self, shape: &DeltaShape) -> usize {
        gated_delta::Layout(*shape).state() * size_of::<CacheLine>()
    }

    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<gated_delta::States> {
        gated_delta::States::new(*shape, count)
    }

    fn read_page(&self, cache: &KvCache, page: PageId, layers: usize) -> Result<Vec<u8>> {
        Ok(cache.lines.read_bytes(cache.layout.first_layers(page, layers)))
    }

    fn write_page(&self, cache: &mut KvCache, page: PageId, layers: usize, bytes: &[u8]) -> Result<()> {
        cache.lines.write_bytes(cache.layout.first_layers(page, layers), bytes)
    }

    fn read_state(&self, states: &gated_delta::States, id: StateId) -> Result<Vec<u8>> {
        Ok(states.vectors.read_bytes(states.layout.whole(id)))
    }

    fn write_state(&self, states: &mut gated_delta::States, id: StateId, bytes: &[u8]) -> Result<()> {
        states.vectors.write_bytes(states.layout.whole(id), bytes)
    }

    fn experts_scratch_bytes(&self, shape: &ExpertsShape, capacity: Capacity) -> usize {
        capacity.tokens * experts::Scratch::bytes_per_token(shape)
    }

    fn new_routes(&self, layers: usize, top_k: usize, capacity: Capacity) -> Result<HostRoutes> {
        Ok(HostRoutes::new(layers, top_k, capacity.tokens))
    }

    fn read_routes(&self, routes: &HostRoutes, tokens: usize) -> Result<Vec<ExpertId>> {
        Ok(routes.read(tokens))
    }

    fn adapters_bytes(&self, _: &LoraShape, _: Capacity) -> usize {
        0
    }

    fn new_adapters(&self, shape: &LoraShape, _: Capacity) -> Result<Adapters> {
        Ok(Adapters::new(&shape.targets))
    }

    fn begin(&self, plan: &Plan, rotaries: &[Rotary], cache: &mut KvCache) -> Result<AttentionMetadata> {
        plan.copies.iter().for_each(|&copy| cache.copy_page(copy));
        Ok(AttentionMetadata::new(plan, rotaries, cache))
    }

    fn begin_recurrences(&self, plan: &Plan, states: &mut gated_delta::States) -> Result<()> {
        states.begin(plan)
    }

    fn begin_adapters(&self, groups: Vec<LoraGroup>, adapters: &mut Adapters) -> Result<()> {
        adapters.groups = groups;
        Ok(())
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32, output: &mut Activations) -> Result<()> {
        output.reshape(tokens.len(), table.inputs);
        for (row, &token) in tokens.iter().enumerate() {
            let values = output.row_mut(row);
            table.read_column(token as usize, values);
            values.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(())
    }

    fn add_norm(
        &self,
        residual: &mut Activations,
        update: Option<Update<Self>>,
        norm: &Norm,
        output: &mut Activations,
    ) -> Result<()> {
        let update = update.map(|Update { rows, norm, scale }| (rows, norm, scale));
        norm.add_and_apply(self.target.isa, &self.pool, residual, update, output);
        Ok(())
    }

    fn linear(&self, input: &Activations, matrix: &Matrix, output: &mut Activations) -> Result<()> {
        let scratch = &mut self.scratch.borrow_mut();
        Matmul { isa: self.target.isa, pool: &self.pool, scratch }.multiply(input, matrix, output);
        Ok(())
    }

    fn lora_linear(
        &self,
        input: &Activations,
        matrix: &Matrix,
        adapters: &mut Adapters,
        target: usize,
        output: &mut Activations,
    ) -> Result<()> {
        let scratch = &mut self.scratch.borrow_mut();
        adapters.multiply(Matmul { isa: self.target.isa, pool: &self.pool, scratch }, input, matrix, target, output);
        Ok(())
    }

    fn experts(
        &self,
        input: &Activations,
        weights: &Experts,
        routes: Option<(&mut HostRoutes, usize)>,
        output: &mut Activations,
    ) -> Result<()> {
        let (scratch, experts_scratch) = (&mut self.scratch.borrow_mut(), &mut self.experts_scratch.borrow_mut());
        weights.run(Matmul { isa: self.target.isa, pool: &self.pool, scratch }, experts_scratch, input, output);
        if let Some((routes, layer)) = routes {
            routes.record(layer, experts_scratch.expert_ids());
        }
        Ok(())
    }

    fn attention(
        &self,
        metadata: &AttentionMetadata,
        cache: &mut KvCache,
        layer: &AttentionLayer<Norm>,
        qkv: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        Attention { metadata, shape: cache.layout.0, layer, qkv }.run(self.target, &self.pool, cache, output);
        Ok(())
    }

    fn gated_delta(
        &self,
        states: &mut gated_delta::States,
        layer: usize,
        weights: &gated_delta::Weights,
        input: &Activations,
        output: &mut Activations,
    ) -> Result<()> {
        states.run(self.target.isa, &self.pool, layer, weights, input, output);
        Ok(())
    }

    fn select(&self, input: &Activations, rows: &[u32], output: &mut Activations) -> Result<()> {
        output.gather(input, rows.iter().map(|&row| row as usize));
        Ok(())
    }

    fn download(&self, input: &Activations) -> Result<Vec<f32>> {
        Ok(Vec::from_iter((0..input.count()).map(|row| input.row(row))).concat())
    }

    fn head(&mut self, input: &Activations, matrix: &Matrix, queries: &[Query]) -> Result<Vec<LogitsRow<'_>>> {
        let scratch = self.scratch.get_mut();
        Matmul { isa: self.target.isa, pool: &self.pool, scratch }.multiply(input, matrix, &mut self.logits);
        Ok(queries.iter().map(|query| LogitsRow::new(self.logits.row(query.row), self.target.isa)).collect())
    }
}
