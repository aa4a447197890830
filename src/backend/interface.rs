//! The `Backend` trait: the few coarse operations that the decoder is written over.

use anyhow::{Result, ensure};

use super::encoding::Encoding;
use super::{Activation, AttentionLayer, AttentionShape, CacheSpec, Capacity, DeltaShape, ExpertId, ExpertsShape};
use super::{
    CapacityLimits, DType, LogitsRow, LoraGroup, LoraShape, PageId, Plan, Query, Rotary, StateId, StoredDelta,
    StoredExperts, StoredLinear, StoredTensor,
};

/// What [`Backend::add_norm`] adds to the residual: `scale * norm(rows)`, or `scale * rows` if there is no norm.
pub struct Update<'a, B: Backend + ?Sized> {
    pub rows: &'a B::Activations,
    pub norm: Option<&'a B::Norm>,
    pub scale: f32,
}

/// The matrices that a back end holds in their own encodings. It converts the others to its dtype.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub enum KeptEncodings {
    All,
    Quantized,
    /// See [`super::q8::is_uniform`].
    UniformQ8,
}

/// Checks the length of what [`Backend::write_page`] or [`Backend::write_state`] was given.
pub(super) fn check_length(bytes: &[u8], expected: usize) -> Result<()> {
    ensure!(bytes.len() == expected, "the block has {} bytes, not {expected}", bytes.len());
    Ok(())
}

/// A device and its kernels. A back end chooses the memory layout of weights, activations and the KV cache.
///
/// Operations write into `Activations` that the caller keeps, so that a step can reuse the previous step's buffers.
pub trait Backend: Send + 'static {
    /// A weight matrix with its bias.
    type Matrix: Send;
    /// An RMSNorm's weight and epsilon.
    type Norm: Send;
    /// A matrix with one row for each token of the step.
    type Activations: Default + Send;
    /// The paged KV cache of all layers.
    type Cache: Send;
    /// The attention metadata of a plan, which is prepared once for all layers.
    type Step;
    /// The weights of [`Backend::gated_delta`].
    type Delta: Send;
    /// The recurrent states of all gated delta layers, and which of them the current step reads and writes.
    type States: Send;
    /// The weights of [`Backend::experts`].
    type Experts: Send;
    /// The experts that each token of the current step was routed to, in all layers.
    type Routes: Send;
    /// The LoRA adapters on the device, and which rows of the current step use them.
    type Adapters: Send;
    /// The type in which adapters must be packed.
    const LORA_DTYPE: DType = DType::BF16;
    /// Whether adapters are copied into slots, so that a step can have only [`LoraShape::slots`] of them.
    const HAS_LORA_SLOTS: bool = true;
    /// The maximum number of rows of logits in one call of [`Backend::head`].
    const MAX_LOGIT_ROWS: usize = 64;

    /// Whether [`Backend::head`] uses the [`super::LogitsHints`] of its queries.
    const USES_LOGITS_HINTS: bool = false;

    /// Whether the device goes on with a step after [`Backend::submit`] has returned.
    const IS_ASYNCHRONOUS: bool = false;

    const KEPT_ENCODINGS: KeptEncodings = KeptEncodings::UniformQ8;

    /// The memory that a matrix takes in an encoding that the back end holds.
    fn matrix_bytes(encoding: Encoding, rows: usize, columns: usize) -> usize {
        encoding.bytes(rows * columns)
    }

    /// Names the instruction set, or the card and its software.
    fn variant(&self) -> String;

    /// The type of the KV cache, if the back end may have chosen another than that of its float weights.
    fn cache_dtype(&self) -> Option<DType> {
        None
    }

    /// [`Backend::MAX_LOGIT_ROWS`], or fewer if the device has no buffer for that many.
    fn max_logit_rows(&self, _vocab_size: usize) -> usize {
        Self::MAX_LOGIT_ROWS
    }

    /// What the device's buffers allow, however much memory is free. `widest_row` is that of the largest activations.
    fn capacity_limits(
        &self,
        _spec: &CacheSpec,
        _delta: Option<DeltaShape>,
        _experts: Option<ExpertsShape>,
        _widest_row: usize,
    ) -> CapacityLimits {
        CapacityLimits::NONE
    }

    /// Fuses linear layers that read the same input into one matrix, with their outputs side by side. Their encodings
    /// may differ.
    fn load_linear(&self, parts: &[StoredLinear]) -> Result<Self::Matrix>;
    /// Fuses the gate and up projections of SwiGLU or GeGLU. The matrix's output is
    /// `activation(gate(input)) * up(input)`.
    fn load_gated(&self, gate: &StoredLinear, up: &StoredLinear, activation: Activation) -> Result<Self::Matrix>;
    /// Loads the LM head of [`Backend::head`].
    fn load_head(&self, weight: &StoredTensor) -> Result<Self::Matrix>;
    /// Loads an embedding table that is used only by [`Backend::embed`].
    fn load_embedding(&self, weight: &StoredTensor) -> Result<Self::Matrix> {
        self.load_linear(&[weight.into()])
    }
    fn load_norm(&self, weight: &StoredTensor, epsilon: f32) -> Result<Self::Norm>;
    fn load_delta(&self, shape: &DeltaShape, weights: &StoredDelta) -> Result<Self::Delta>;
    fn load_experts(&self, weights: &StoredExperts) -> Result<Self::Experts>;
    /// Is called once, after all weights have been loaded.
    fn finish_loading(&mut self) -> Result<()> {
        Ok(())
    }

    /// Frees the buffers that steps keep for themselves. The next step allocates them again.
    fn release_scratch(&mut self) {}

    /// Is called after weights or a cache have been loaded or dropped, so that the memory that a pool has kept can go
    /// to other programs.
    fn release_free_memory(&self) {}

    /// The size of one page of the KV cache, over all layers of a group.
    fn page_bytes(&self, shape: &AttentionShape) -> usize;
    /// The scratch bytes that attention needs for the largest step.
    fn attention_scratch_bytes(&self, spec: &CacheSpec, capacity: Capacity) -> usize;
    /// Allocates `capacity.pages` pages for each group.
    fn new_cache(&self, spec: &CacheSpec, capacity: Capacity) -> Result<Self::Cache>;

    /// Copies the first `layers` of a page to the host, in a layout that only this back end needs to know. No step may
    /// be running.
    fn read_page(&self, cache: &Self::Cache, page: PageId, layers: usize) -> Result<Vec<u8>>;
    /// The inverse of [`Backend::read_page`]. It fails if `bytes` has another length.
    fn write_page(&self, cache: &mut Self::Cache, page: PageId, layers: usize, bytes: &[u8]) -> Result<()>;

    /// The size of one recurrent state, over all layers.
    fn state_bytes(&self, shape: &DeltaShape) -> usize;
    fn new_states(&self, shape: &DeltaShape, count: usize) -> Result<Self::States>;
    /// Like [`Backend::read_page`], for a recurrent state.
    fn read_state(&self, states: &Self::States, id: StateId) -> Result<Vec<u8>>;
    fn write_state(&self, states: &mut Self::States, id: StateId, bytes: &[u8]) -> Result<()>;

    /// The scratch bytes that [`Backend::experts`] needs for the largest step.
    fn experts_scratch_bytes(&self, shape: &ExpertsShape, capacity: Capacity) -> usize;
    /// Allocates a record of routes for a model with this many `layers`, the dense ones included.
    fn new_routes(&self, layers: usize, top_k: usize, capacity: Capacity) -> Result<Self::Routes>;
    /// Returns the routes of the step's `tokens` rows, with the shape `[tokens, layers, top_k]`. A token's experts are
    /// in descending order of their logits, and a dense layer's are 0. Call it once the step has run, which is after
    /// [`Backend::head`] or [`Backend::wait`].
    fn read_routes(&self, routes: &Self::Routes, tokens: usize) -> Result<Vec<ExpertId>>;

    /// The memory of [`Backend::new_adapters`] when all slots are full.
    fn adapters_bytes(&self, shape: &LoraShape, capacity: Capacity) -> usize;
    fn new_adapters(&self, shape: &LoraShape, capacity: Capacity) -> Result<Self::Adapters>;

    /// Starts a step: performs the plan's page copies, and prepares its attention metadata. `rotaries` are the model's
    /// rotary embeddings, and the same in every step.
    fn begin(&self, plan: &Plan, rotaries: &[Rotary], cache: &mut Self::Cache) -> Result<Self::Step>;
    /// Prepares the step's reads and writes of recurrent states. Call it after [`Backend::begin`].
    fn begin_recurrences(&self, plan: &Plan, states: &mut Self::States) -> Result<()>;
    /// Says which rows use which adapter in the following calls of [`Backend::lora_linear`]. A step calls it after
    /// [`Backend::begin`], and once more if it goes on with fewer rows.
    fn begin_adapters(&self, groups: Vec<LoraGroup>, adapters: &mut Self::Adapters) -> Result<()>;
    /// Looks up each token's embedding, which is row `token` of the `[outputs, inputs]` matrix `table`, and multiplies
    /// it by `scale`.
    fn embed(&self, table: &Self::Matrix, tokens: &[u32], scale: f32, output: &mut Self::Activations) -> Result<()>;
    /// Fused add and RMSNorm: adds `update` to `residual` in place, and writes the normalised sum to `output`.
    fn add_norm(
        &self,
        residual: &mut Self::Activations,
        update: Option<Update<Self>>,
        norm: &Self::Norm,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// Applies a matrix from [`Backend::load_linear`] or [`Backend::load_gated`].
    fn linear(&self, input: &Self::Activations, matrix: &Self::Matrix, output: &mut Self::Activations) -> Result<()>;
    /// [`Backend::linear`], with each row's adapter added before any activation. `target` is the matrix's index in
    /// [`LoraShape::targets`].
    fn lora_linear(
        &self,
        input: &Self::Activations,
        matrix: &Self::Matrix,
        adapters: &mut Self::Adapters,
        target: usize,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// A mixture of experts. It routes each row of `input`, an output of [`Backend::add_norm`], as
    /// [`ExpertsShape::route`] does, and sums the weighted outputs of its experts, best first, and then of the shared
    /// expert. It reads each chosen expert once and no other. If `routes` is given, the choices are recorded there,
    /// under that layer.
    fn experts(
        &self,
        input: &Self::Activations,
        weights: &Self::Experts,
        routes: Option<(&mut Self::Routes, usize)>,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// Applies RoPE to the queries and keys, writes the keys and values to the cache, and computes causal attention
    /// within the layer's window.
    fn attention(
        &self,
        step: &Self::Step,
        cache: &mut Self::Cache,
        layer: &AttentionLayer<Self::Norm>,
        qkv: &Self::Activations,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// Runs a gated delta layer between its two projections: the convolution, the delta rule, the norm and the gate.
    fn gated_delta(
        &self,
        states: &mut Self::States,
        layer: usize,
        weights: &Self::Delta,
        input: &Self::Activations,
        output: &mut Self::Activations,
    ) -> Result<()>;
    /// Gathers the listed rows of `input`. `rows` must not be empty.
    fn select(&self, input: &Self::Activations, rows: &[u32], output: &mut Self::Activations) -> Result<()>;
    /// Like [`Backend::select`] on an output of [`Backend::add_norm`], but the result can be used as a `residual`. A
    /// back end may store the two in different precisions.
    fn select_as_residual(
        &self,
        input: &Self::Activations,
        rows: &[u32],
        output: &mut Self::Activations,
    ) -> Result<()> {
        self.select(input, rows, output)
    }
    /// Waits for all operations, and copies an output of [`Backend::select_as_residual`] to the host, row after row.
    fn download(&self, input: &Self::Activations) -> Result<Vec<f32>>;
    /// Starts the operations so far, which a back end may have deferred.
    fn submit(&self) -> Result<()> {
        Ok(())
    }
    /// Waits for what has been submitted, and reports its errors. [`Backend::head`] and [`Backend::begin`] do so too.
    fn wait(&self) -> Result<()> {
        Ok(())
    }
    /// Applies the LM head, and returns the logits of each query's row.
    fn head(
        &mut self,
        input: &Self::Activations,
        matrix: &Self::Matrix,
        queries: &[Query],
    ) -> Result<Vec<LogitsRow<'_>>>;
}
