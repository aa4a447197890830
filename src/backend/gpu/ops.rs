//! The operations that a device runs, as plain data. They name memory by buffer and offset, and hold nothing that
//! changes between steps of one size, so a device can use a list of them as the key of a recorded graph.

use super::padding::pad_width;
use crate::backend::Activation;
use crate::backend::lora::MAX_PARTS;

/// A device's handle on an allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BufferId(pub u64);

/// A device's handle on its kernels for one encoding of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FormatId(pub usize);

/// A byte in a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    pub buffer: BufferId,
    pub offset: usize,
}

impl Location {
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// The precision of the residual and of matmul outputs.
    #[default]
    F32,
    /// The precision of matmul inputs: bf16 or f16 on CUDA, and scaled f16 on wgpu.
    Half,
}

impl Precision {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// The place and the shape of a matrix of activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct View {
    pub at: Location,
    /// The padded row count. Padding rows may hold anything, and no other row depends on them.
    pub rows: usize,
    pub width: usize,
    pub precision: Precision,
}

impl View {
    /// The distance between rows, in elements. In a 16-bit matrix, the values after `width` are 0.
    pub fn stride(&self) -> usize {
        pad_width(self.width)
    }

    pub fn row_bytes(&self) -> usize {
        self.stride() * self.precision.bytes()
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }
}

/// An f32 that can be compared and hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FloatBits(pub u32);

impl From<f32> for FloatBits {
    fn from(value: f32) -> Self {
        Self(value.to_bits())
    }
}

/// A matrix of weights in the layout of [`super::packing`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    pub at: Location,
    pub format: FormatId,
    /// The number of columns of its product. A matrix with an interleaved gate has twice as many rows.
    pub outputs: usize,
}

/// `output[.., first_column..] = input × transpose(weights) + bias`, summed in an order that only the shape of the
/// weights decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub input: View,
    pub weights: Weights,
    pub bias: Option<Location>,
    /// If this is set, the weights interleave a gate and an up projection, and the output is their 16-bit SwiGLU or
    /// GeGLU.
    pub activation: Option<Activation>,
    pub output: View,
    pub first_column: usize,
    /// The number of rows that share one read of the weights. See [`super::device::Device::tile_height`].
    pub tile_rows: usize,
    pub groups: Option<Groups>,
}

/// Makes a [`Matmul`] a grouped one, whose output has a row for each assignment of a token to an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    pub routing: Routing,
    /// An upper bound on the number of tiles.
    pub max_tiles: usize,
    /// The offset of each expert's matrix, in units of 16 bytes, or `PADDING` if another matmul has that matrix.
    pub offsets: Location,
}

/// The buffers through which a layer's routing reaches its other operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    /// The number of rows that are not padding.
    pub tokens: Location,
    pub experts: usize,
    pub top_k: usize,
    /// Each token has `logit_count` logits: one for each expert, and then the gate of the shared expert, if any.
    pub logits: Location,
    pub logit_count: usize,
    /// An expert and its weight for each of a token's `top_k` choices.
    pub assignments: Location,
    /// The indices of the assignments, sorted by expert.
    pub sorted: Location,
    /// An expert, a start in `sorted` and a length for each tile of assignments.
    pub tiles: Location,
    pub tile_count: Location,
}

/// A product of 16-bit matrices in the vendor's library: `[m, k] × transpose([n, k])`, into f32 rows that are padded as
/// a [`View`]'s are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blas {
    pub input: Location,
    pub weights: Location,
    pub output: Location,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

/// What [`Op::AddNorm`] adds to the residual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Addend {
    pub rows: Location,
    pub norm: Option<Location>,
    pub scale: FloatBits,
}

/// One layer's keys and values in page 0, and the distance between pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheLayer {
    pub at: Location,
    pub page_bytes: usize,
}

/// A list whose length changes from step to step. Two words at `header` give its offset from `data` and its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct List {
    pub data: Location,
    pub header: Location,
}

/// What both operations of LoRA adapters use. See [`super::lora`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lora {
    /// The adapters' factors for one matrix, and the distance between two adapters.
    pub slots: Location,
    pub slot_bytes: usize,
    pub tiles: List,
    /// For each row, [`MAX_PARTS`] times `rank_stride` values in f32.
    pub shrunk: Location,
    pub rank_stride: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    /// For spans with few queries, which wait for memory.
    Decode,
    Prefill,
}

/// Where attention's results go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionOutput {
    pub partials: Location,
    /// The output gates, and the distance between their rows in values.
    pub gates: Option<(Location, usize)>,
    pub values: View,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Gathers rows of a table as f32, times `factor`. With an `order`, column `c` of the table is value `order[c]`.
    /// If the embedding is in several parts, this one starts at `first_row`, and the other tokens are skipped.
    Embed {
        table: Weights,
        first_row: usize,
        order: Option<Location>,
        tokens: Location,
        factor: FloatBits,
        output: View,
    },
    /// Gathers rows. The output has the input's precision, or else f32.
    SelectRows {
        input: View,
        rows: Location,
        output: View,
    },
    /// Sets value `c` of each row to the input's value `order[c]`. With `routing`, the output has a row for each
    /// assignment, and each expert has an order of its own.
    PermuteColumns {
        input: View,
        orders: Location,
        routing: Option<Routing>,
        output: View,
    },
    /// A norm is its weight, padded to the rows' stride, and then its epsilon.
    AddNorm {
        residual: Location,
        addend: Option<Addend>,
        norm: Location,
        output: View,
    },
    Matmul(Matmul),
    Blas(Blas),
    AddBias {
        rows: View,
        bias: Location,
    },
    /// SwiGLU or GeGLU. An input row has `run` gate values, then `run` up values, and so on.
    Activate {
        input: View,
        run: usize,
        activation: Activation,
        output: View,
    },
    /// Multiplies each row by its adapter's A, for each of the matrix's `parts`.
    LoraShrink {
        input: View,
        lora: Lora,
        parts: usize,
    },
    /// Multiplies the results of that by B, and adds them to `sums`. The parts lie side by side up to `part_ends`,
    /// unless `gate_run` gives the `run` of [`Op::Activate`].
    LoraExpand {
        lora: Lora,
        part_ends: [usize; MAX_PARTS],
        gate_run: Option<usize>,
        sums: View,
    },
    /// Performs a list of copies from one page to another, in order.
    CopyPages {
        cache: CacheLayer,
        copies: List,
    },
    /// Applies QK norm and RoPE, and writes the queries and the cache. `rotary` has the frequencies of this many pairs,
    /// and then their scale.
    RopeAndCache {
        qkv: View,
        token_slots: Location,
        rotary: Option<(Location, usize)>,
        norms: Option<[Location; 2]>,
        queries: Location,
        cache: CacheLayer,
    },
    /// Runs a list of [`super::attention_jobs::Job`]s.
    Attention {
        kernel: AttentionKernel,
        jobs: List,
        /// Whether any tile is split. If none is, there are at most as many jobs as rows.
        has_splits: bool,
        queries: Location,
        cache: CacheLayer,
        scale: FloatBits,
        window: usize,
        output: AttentionOutput,
    },
    /// Runs a list of [`super::attention_jobs::Merge`]s.
    MergeAttention {
        merges: List,
        output: AttentionOutput,
    },
    GatedDelta {
        spans: List,
        weights: Location,
        input: View,
        states: Location,
        state_bytes: usize,
        output: View,
    },
    RouterLogits {
        input: View,
        router: Location,
        routing: Routing,
    },
    /// `record` is this layer's part of the first token's routes, and the number of 32-bit ids for each token.
    RouteTokens {
        rows: usize,
        routing: Routing,
        renormalize: bool,
        record: Option<(Location, usize)>,
    },
    GroupByExpert {
        rows: usize,
        routing: Routing,
        tile_rows: usize,
    },
    SumExperts {
        routing: Routing,
        results: Location,
        shared: Option<Location>,
        output: View,
    },
    /// Answers `count` queries, as [`super::logits_reduce`] lays them out.
    ReduceLogits {
        logits: View,
        queries: Location,
        count: usize,
        data: Location,
        results: Location,
    },
}

/// The least work of an operation, with which a profile compares its time.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// What it must read and write, each byte counted once.
    pub bytes: usize,
    /// The multiplications and additions that belong on tensor cores.
    pub operations: usize,
}

impl Cost {
    pub fn bytes(bytes: usize) -> Self {
        Self { bytes, operations: 0 }
    }
}
