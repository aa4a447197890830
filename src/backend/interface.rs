//! The `Backend` trait: the few coarse operations that the decoder is written over.

use anyhow::Result;

use super::{AttentionShape, Capacity, DeltaShape, HeadNorms, LogitsRow, Plan, Query, Rotary};
use super::{Stored, StoredDelta, StoredLinear};

/// A device and its kernels. It owns the layout of weights, activations and the cache.
///
/// Operations write into `Activations` that the caller keeps, so that a step can reuse the last one's buffers.
pub trait Backend: Send + 'static {
    /// A weight matrix with its bias.
    type Matrix: Send;
    /// An RMS norm's weight and epsilon.
    type Norm: Send;
    /// Activations: one row for each token of the step.
    type Activations: Default + Send;
    /// The keys and values of all layers, in pages.
    type Cache: Send;
    /// What attention needs to know of a plan, prepared once for all layers.
    type Step;
    /// The weights of [`Backend::gated_delta`].
    type Delta: Send;
    /// The recurrent states of all gated delta layers, and the current step's use of them.
    type States: Send;
    /// The most rows of logits that exist at once.
    const LOGIT_ROWS: usize = 64;

    /// Whether [`Backend::head`] reads its queries' [`super::LogitsHints`].
    const PREPARES_ROWS: bool = false;

    /// Whether every matrix stays in its encoding. Otherwise only those of [`super::q8::is_uniform`] do, and the rest take the
    /// back end's dtype.
    const KEEPS_ENCODINGS: bool = false;

    /// What decides this back end's bits, beside the build and the dtype: an instruction set or a card.
    fn variant(&self) -> String;

    /// Loads layers that read the same input as one matrix, with their outputs side by side. Their encodings may
    /// differ.
    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Self::Matrix>;
    /// Loads the matrix of [`Backend::gated_linear`].
    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear) -> Result<Self::Matrix> {
        self.load_linear(&[gate.clone(), up.clone()])
    }
    /// Loads the matrix of [`Backend::head`].
    fn load_head(&self, weight: &Stored) -> Result<Self::Matrix>;
    /// Loads a table for [`Backend::embed`] alone.
    fn load_embedding(&self, weight: &Stored) -> Result<Self::Matrix> {
        self.load_linear(&[weight.into()])
    }
    fn load_norm(&self, weight: &Stored, epsilon: f32) -> Result<Self::Norm>;
    fn load_delta(&self, shape: &DeltaShape, weights: &StoredDelta) -> Result<Self::Delta>;
    /// Called once all weights are loaded.
    fn finish_loading(&mut self) -> Result<()> {
        Ok(())
    }

    /// The bytes of one cache page.
    fn page_bytes(&self, shape: &AttentionShape) -> usize;
    /// The scratch bytes that attention needs for the largest step.
    fn attention_scratch_bytes(&self, shape: &AttentionShape, capacity: Capacity) -> usize;
    fn new_cache(&self, shape: &AttentionShape, capacity: Capacity) -> Result<Self::Cache>;

    /// The bytes of one recurrent state.
    fn state_bytes(&self, shape: &DeltaShape) -> usize;
    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<Self::States>;

    /// Makes the plan's page copies and prepares its positions.
    fn begin(&self, plan: &Plan, rotary: &Rotary, cache: &mut Self::Cache) -> Result<Self::Step>;
    /// Prepares the plan's recurrences, after [`Backend::begin`].
    fn begin_recurrences(&self, plan: &Plan, states: &mut Self::States) -> Result<()>;
    /// Looks up the weights of output `token` of `table`, for each token.
    fn embed(&self, table: &Self::Matrix, tokens: &[u32], output: &mut Self::Activations) -> Result<()>;
    /// Adds `update` to `residual` and writes the normalised sum to `output`.
    fn add_norm(
        &self,
        residual: &mut Self::Activations,
        update: Option<&Self::Activations>,
        norm: &Self::Norm,
        output: &mut Self::Activations,
    ) -> Result<()>;
    fn linear(&self, input: &Self::Activations, matrix: &Self::Matrix, output: &mut Self::Activations) -> Result<()>;
    /// `silu(gate(input)) * up(input)`.
    fn gated_linear(
        &self,
        input: &Self::Activations,
        matrix: &Self::Matrix,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// Rotates queries and keys, writes keys and values to the cache, and attends causally. If `qkv` goes on
    /// after the values, the output is multiplied by the sigmoid of those columns.
    fn attention(
        &self,
        step: &Self::Step,
        cache: &mut Self::Cache,
        layer: usize,
        norms: Option<&HeadNorms<Self::Norm>>,
        qkv: &Self::Activations,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// Runs the recurrence that [`DeltaShape`] describes, with its convolution, norm and gate.
    fn gated_delta(
        &self,
        states: &mut Self::States,
        layer: usize,
        weights: &Self::Delta,
        input: &Self::Activations,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// Copies the listed rows, of which there is at least one.
    fn select(&self, input: &Self::Activations, rows: &[u32], output: &mut Self::Activations) -> Result<()>;
    /// Copies rows that [`Backend::add_norm`] wrote, into rows that can be its `residual`.
    fn select_as_residual(
        &self,
        input: &Self::Activations,
        rows: &[u32],
        output: &mut Self::Activations,
    ) -> Result<()> {
        self.select(input, rows, output)
    }
    /// Ends a step that wants no logits. A back end may put its work off until this or [`Backend::head`].
    fn finish_without_head(&self) -> Result<()> {
        Ok(())
    }
    /// The logits of each query's input row. This is the one operation whose result reaches the host.
    fn head(
        &mut self,
        input: &Self::Activations,
        matrix: &Self::Matrix,
        queries: &[Query],
    ) -> Result<Vec<LogitsRow<'_>>>;
}
