//! The few coarse operations that the decoder is written over, and the back ends that provide them.
//!
//! This is the only module that may use `unsafe` or a device `cfg`.

pub mod cpu;
pub mod device;
mod plan;
pub mod portable;
mod rotary;
mod row;
mod stored;

use anyhow::Result;

pub use plan::{PAGE_TOKENS, PageCopy, PageId, Plan, Span};
pub use rotary::Rotary;
pub use row::{Candidate, Row, Summary};
pub use stored::{DType, Stored};

/// A linear layer as the checkpoint holds it: a weight of shape `[outputs, inputs]` and perhaps a bias.
#[derive(Clone)]
pub struct StoredLinear {
    pub weight: Stored,
    pub bias: Option<Stored>,
}

/// The sizes that attention and its cache are laid out by.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub layers: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl AttentionShape {
    /// The number of query heads that share one key and value head.
    pub fn group(&self) -> usize {
        self.query_heads / self.kv_heads
    }
}

/// The norms that some families apply to each query and key head before rotation.
pub struct HeadNorms<Norm> {
    pub query: Norm,
    pub key: Norm,
}

/// A device and its kernels. It owns the layout of weights, activations and the cache.
///
/// Operations write into `Rows` that the caller keeps, so that a step can reuse the last one's buffers.
pub trait Backend: Send + 'static {
    /// A weight matrix with its bias.
    type Matrix: Send;
    /// An RMS norm's weight and epsilon.
    type Norm: Send;
    /// Activations: one row for each token of the step.
    type Rows: Default + Send;
    /// The keys and values of all layers, in pages.
    type Cache: Send;
    /// What attention needs to know of a plan, prepared once for all layers.
    type Step;

    /// Loads layers that read the same input as one matrix, with their outputs side by side.
    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Self::Matrix>;
    /// Loads the matrix of [`Backend::gated_linear`].
    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear) -> Result<Self::Matrix>;
    /// Loads the matrix of [`Backend::head`].
    fn load_head(&self, weight: &Stored) -> Result<Self::Matrix>;
    fn load_norm(&self, weight: &Stored, epsilon: f32) -> Result<Self::Norm>;

    /// The bytes that can still be allocated on the device.
    fn free_memory(&self) -> Result<usize>;
    /// The bytes of one cache page.
    fn page_bytes(&self, shape: &AttentionShape) -> usize;
    /// The scratch bytes that attention needs for a step of `tokens` tokens over at most `context` positions.
    fn attention_scratch_bytes(&self, shape: &AttentionShape, tokens: usize, context: usize) -> usize;
    fn new_cache(&self, shape: &AttentionShape, pages: usize) -> Result<Self::Cache>;

    /// Makes the plan's page copies and prepares its positions.
    fn begin(&self, plan: &Plan, rotary: &Rotary, cache: &mut Self::Cache) -> Result<Self::Step>;
    /// Looks up the weights of output `token` of `table`, for each token.
    fn embed(&self, table: &Self::Matrix, tokens: &[u32], output: &mut Self::Rows) -> Result<()>;
    /// Adds `update` to `residual` and writes the normalised sum to `output`.
    fn add_norm(
        &self,
        residual: &mut Self::Rows,
        update: Option<&Self::Rows>,
        norm: &Self::Norm,
        output: &mut Self::Rows,
    ) -> Result<()>;
    fn linear(&self, input: &Self::Rows, matrix: &Self::Matrix, output: &mut Self::Rows) -> Result<()>;
    /// `silu(gate(input)) * up(input)`.
    fn gated_linear(&self, input: &Self::Rows, matrix: &Self::Matrix, output: &mut Self::Rows) -> Result<()>;
    /// Rotates queries and keys, writes keys and values to the cache, and attends causally.
    fn attention(
        &self,
        step: &Self::Step,
        cache: &mut Self::Cache,
        layer: usize,
        norms: Option<&HeadNorms<Self::Norm>>,
        qkv: &Self::Rows,
        output: &mut Self::Rows,
    ) -> Result<()>;
    /// Copies the listed rows, of which there is at least one.
    fn select(&self, input: &Self::Rows, rows: &[u32], output: &mut Self::Rows) -> Result<()>;
    /// The logits of each input row. This is the one operation whose result reaches the host.
    fn head(&mut self, input: &Self::Rows, matrix: &Self::Matrix) -> Result<Vec<Row<'_>>>;
}
