//! The sizes and weights of an attention layer that every back end needs.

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

    /// The width of a token's output, which is also that of its queries.
    pub fn output_width(&self) -> usize {
        self.query_heads * self.head_size
    }

    /// The queries, keys and values of a token.
    pub fn qkv_width(&self) -> usize {
        (self.query_heads + 2 * self.kv_heads) * self.head_size
    }
}

/// The norms that some families apply to each query and key head before rotation.
pub struct HeadNorms<Norm> {
    pub query: Norm,
    pub key: Norm,
}
