//! What a back end is told about attention: its shape, the groups of the KV cache, and each layer's settings.

use super::PAGE_TOKENS;

/// The sizes that determine the layout of attention and of the KV cache.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    /// The number of layers in a page. See [`CacheSpec`].
    pub layers: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl AttentionShape {
    /// The number of query heads that share one KV head, in grouped-query attention.
    pub fn group(&self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// The width of a token's attention output, which is also the width of its queries.
    pub fn output_width(&self) -> usize {
        self.query_heads * self.head_size
    }

    /// The width of a token's queries, keys and values, side by side.
    pub fn qkv_width(&self) -> usize {
        (self.query_heads + 2 * self.kv_heads) * self.head_size
    }
}

/// The positions that a query attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Full,
    /// A sliding window of this many positions, which include the query's own.
    Sliding(usize),
}

impl Window {
    /// The first position that the query at `position` attends to.
    pub fn first_position(self, position: usize) -> usize {
        match self {
            Self::Full => 0,
            Self::Sliding(size) => (position + 1).saturating_sub(size),
        }
    }

    /// The index of the first page that the query at `position` reads.
    pub fn first_page(self, position: usize) -> usize {
        self.first_position(position) / PAGE_TOKENS
    }
}

/// How the attention layers share the KV cache.
///
/// Layers with the same window form *groups*, as in vLLM's hybrid KV cache manager. A sequence has a page table for
/// each group, so that it can release the pages that have left one group's window and keep those of the others. Every
/// group has room for `shape.layers` layers, so all pages have the same size and come from one pool.
#[derive(Clone, Debug)]
pub struct CacheSpec {
    pub shape: AttentionShape,
    /// The window of each group.
    pub windows: Vec<Window>,
}

/// The settings in which a model's attention layers may differ.
pub struct AttentionLayer<Norm> {
    /// The layer's group in the [`CacheSpec`], which selects its page table and its window.
    pub cache_group: usize,
    /// The layer's index within a page of that group.
    pub cache_index: usize,
    /// An index into the step's rotary embeddings, or `None` for a layer without RoPE (NoPE).
    pub rotary: Option<usize>,
    /// The factor of the scores before the softmax, which is usually 1/√head size.
    pub scale: f32,
    /// Whether the values are followed by an output gate. The output is then multiplied by the gate's sigmoid.
    pub has_output_gate: bool,
    pub norms: Option<HeadNorms<Norm>>,
}

/// QK norm: the RMSNorms that some families apply to each query and key head before RoPE.
pub struct HeadNorms<Norm> {
    pub query: Norm,
    pub key: Norm,
}
