//! The tuned CPU back end: our SIMD kernels over packed weights.

// Tiles are indexed by constant bounds, which is what lets the compiler keep them in registers.
#![allow(clippy::needless_range_loop)]

mod attention;
mod cache;
mod delta;
mod floats;
#[cfg(feature = "internals")]
pub mod limits;
mod linear;
mod lookahead;
mod matrix;
mod memory;
mod norm;
mod packing;
mod pool;
mod quantized;
pub mod reduce;
mod simd;
mod sink;
mod sweep;
#[cfg(test)]
mod tests;
mod tile;

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Result;
use attention::{Attention, Step};
use cache::{Cache, Layout};
use matrix::Matrix;
use memory::{Arena, Rows};
use norm::Norm;
pub use pool::Pool;
pub use simd::{Dot, Format, Isa, Kernel, LANES, Lanes};
use simd::{Line, Target};

use super::{
    AttentionShape, Backend, Capacity, DeltaShape, HeadNorms, Plan, Query, Rotary, Row, Stored, StoredDelta,
    StoredLinear,
};

pub struct Cpu {
    target: Target,
    pool: Arc<Pool>,
    arena: RefCell<Arena>,
    scratch: RefCell<linear::Scratch>,
    logits: Rows,
}

impl Cpu {
    /// `format` is that of the cache.
    pub fn new(isa: Isa, format: Format, pool: Arc<Pool>) -> Self {
        Self {
            target: Target { isa, format },
            pool,
            arena: RefCell::default(),
            scratch: RefCell::default(),
            logits: Rows::default(),
        }
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Norm = Norm;
    type Rows = Rows;
    type Cache = Cache;
    type Step = Step;
    type Delta = delta::Weights;
    type States = delta::States;
    const KEEPS_ENCODINGS: bool = true;

    fn variant(&self) -> String {
        self.target.isa.to_string()
    }

    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Matrix> {
        Matrix::concatenate(parts, &self.pool, &mut self.arena.borrow_mut())
    }

    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear) -> Result<Matrix> {
        Matrix::gated(gate, up, &self.pool, &mut self.arena.borrow_mut())
    }

    fn load_head(&self, weight: &Stored) -> Result<Matrix> {
        self.load_linear(&[weight.into()])
    }

    fn load_norm(&self, weight: &Stored, epsilon: f32) -> Result<Norm> {
        Ok(Norm::new(&weight.values()?, epsilon))
    }

    fn load_delta(&self, shape: &DeltaShape, weights: &StoredDelta) -> Result<delta::Weights> {
        delta::Weights::load(shape, weights)
    }

    fn page_bytes(&self, shape: &AttentionShape) -> usize {
        Layout(*shape).page_lines() * size_of::<Line>()
    }

    fn attention_scratch_bytes(&self, _: &AttentionShape, _: Capacity) -> usize {
        // Each thread holds one block of scores and sums, whatever the step.
        self.pool.threads() << 19
    }

    fn new_cache(&self, shape: &AttentionShape, capacity: Capacity) -> Result<Cache> {
        Cache::new(*shape, capacity.pages)
    }

    fn state_bytes(&self, shape: &DeltaShape) -> usize {
        delta::Layout(*shape).state() * size_of::<Line>()
    }

    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<delta::States> {
        delta::States::new(*shape, count)
    }

    fn begin(&self, plan: &Plan, rotary: &Rotary, cache: &mut Cache) -> Result<Step> {
        plan.copies.iter().for_each(|&copy| cache.copy_page(copy));
        Ok(Step::new(plan, rotary, &cache.layout.0))
    }

    fn begin_recurrences(&self, plan: &Plan, states: &mut delta::States) -> Result<()> {
        states.begin(plan)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], output: &mut Rows) -> Result<()> {
        output.reshape(tokens.len(), table.inputs);
        for (row, &token) in tokens.iter().enumerate() {
            table.read_column(token as usize, output.start_row(row));
        }
        Ok(())
    }

    fn add_norm(&self, residual: &mut Rows, update: Option<&Rows>, norm: &Norm, output: &mut Rows) -> Result<()> {
        norm.add_and_apply(self.target.isa, &self.pool, residual, update, output);
        Ok(())
    }

    fn linear(&self, input: &Rows, matrix: &Matrix, output: &mut Rows) -> Result<()> {
        linear::multiply(self.target.isa, &self.pool, &mut self.scratch.borrow_mut(), input, matrix, output);
        Ok(())
    }

    /// The matrix knows that it is gated.
    fn gated_linear(&self, input: &Rows, matrix: &Matrix, output: &mut Rows) -> Result<()> {
        self.linear(input, matrix, output)
    }

    fn attention(
        &self,
        step: &Step,
        cache: &mut Cache,
        layer: usize,
        norms: Option<&HeadNorms<Norm>>,
        qkv: &Rows,
        output: &mut Rows,
    ) -> Result<()> {
        Attention { step, shape: cache.layout.0, layer, norms, qkv }.run(self.target, &self.pool, cache, output);
        Ok(())
    }

    fn gated_delta(
        &self,
        states: &mut delta::States,
        layer: usize,
        weights: &delta::Weights,
        input: &Rows,
        output: &mut Rows,
    ) -> Result<()> {
        states.run(self.target.isa, &self.pool, layer, weights, input, output);
        Ok(())
    }

    fn select(&self, input: &Rows, rows: &[u32], output: &mut Rows) -> Result<()> {
        output.reshape(rows.len(), input.width());
        for (index, &row) in rows.iter().enumerate() {
            output.start_row(index).copy_from_slice(input.row(row as usize));
        }
        Ok(())
    }

    fn head(&mut self, input: &Rows, matrix: &Matrix, queries: &[Query]) -> Result<Vec<Row<'_>>> {
        linear::multiply(self.target.isa, &self.pool, self.scratch.get_mut(), input, matrix, &mut self.logits);
        Ok(queries.iter().map(|query| Row::new(self.logits.row(query.row), self.target.isa)).collect())
    }
}
