//! The facts about a model that a GPU's kernels are compiled and checked for.

use super::encoding::{Encoding, Scheme};
use super::{AttentionShape, DeltaShape, ExpertsShape, HalfType};

#[derive(Clone)]
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub struct KernelConfig {
    pub attention: AttentionShape,
    pub delta: Option<DeltaShape>,
    pub experts: Option<ExpertsShape>,
    pub half_type: HalfType,
    /// The quantisation schemes of the matrices, each once.
    pub schemes: Vec<Scheme>,
}

impl KernelConfig {
    /// The encodings that need kernels. Floats always do.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
    pub fn encodings(&self) -> impl Iterator<Item = Encoding> {
        let quantized = self.schemes.iter().copied().map(Encoding::Quantized);
        [Encoding::Float(self.half_type.dtype())].into_iter().chain(quantized)
    }
}
