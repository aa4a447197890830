//! The shape and the QK norms of an attention layer.

/// The sizes that determine the layout of attention and of the KV cache.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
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

/// QK norm: the RMSNorms that some families apply to each query and key head before RoPE.
pub struct HeadNorms<Norm> {
    pub query: Norm,
    pub key: Norm,
}
