//! The facts about a kind of device from which the engine derives its defaults.

#[derive(Clone, Copy)]
pub struct DeviceProfile {
    /// The default of `--max-num-batched-tokens`.
    pub batched_tokens: usize,
    /// The fraction of the free memory that the KV cache takes by default.
    pub cache_fraction: f64,
    /// Up to about this many tokens, a step is bound by reading the weights. Beyond that it is bound by arithmetic.
    pub memory_bound_tokens: f64,
}

impl DeviceProfile {
    /// The host's memory is shared with everything else that runs there, so the cache takes only half.
    pub const CPU: Self = Self { batched_tokens: 512, cache_fraction: 0.5, memory_bound_tokens: 9.0 };
    pub const GPU: Self = Self { batched_tokens: 2048, cache_fraction: 1.0, memory_bound_tokens: 128.0 };
    /// A Mac's GPU, or an integrated one. It shares the host's memory, and has far less arithmetic than a card.
    pub const INTEGRATED_GPU: Self = Self { batched_tokens: 512, cache_fraction: 0.5, memory_bound_tokens: 16.0 };
}
