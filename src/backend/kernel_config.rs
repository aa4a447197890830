//! The facts about a model that a GPU's kernels are compiled and checked for.

use super::encoding::{Encoding, Scheme};
use super::{AttentionShape, DeltaShape, ExpertsShape, HalfType};

#[derive(Clone)]
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub struct KernelConfig {
    pub attention: AttentionShape,
    pub delta: Option<DeltaShape>,
    pub experts: Option<ExpertsShape>,
    pub has_adapters: bool,
    pub half_type: HalfType,
    /// The quantisation schemes of the matrices, each once.
    pub schemes: Vec<Scheme>,
}

impl KernelConfig {
    /// Fails if the model has more experts, or routes a token to more of them, than a device's kernels support.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn check_experts(&self, max_top_k: usize, max_experts: usize) -> anyhow::Result<()> {
        let Some(ExpertsShape { num_experts, top_k, .. }) = self.experts else { return Ok(()) };
        anyhow::ensure!(
            num_experts <= max_experts && (1..=num_experts.min(max_top_k)).contains(&top_k),
            "they route a token to up to {max_top_k} of {max_experts} experts, and this model has {top_k} of \
             {num_experts}"
        );
        Ok(())
    }

    /// The encodings that need kernels. Floats always do.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
    pub fn encodings(&self) -> impl Iterator<Item = Encoding> {
        let quantized = self.schemes.iter().copied().map(Encoding::Quantized);
        [Encoding::Float(self.half_type.dtype())].into_iter().chain(quantized)
    }
}
