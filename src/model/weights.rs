//! Gives a checkpoint's tensors under transformers' names and in transformers' layout, whatever the file format.

use anyhow::{Result, ensure};

use crate::backend::StoredTensor;

/// Tensor names are given without a prefix such as `model.`, because prefixes differ between checkpoints.
pub trait Weights: Send + Sync {
    fn has(&self, name: &str) -> bool;
    /// Fails if the tensor is missing, has another shape or has a type that is not supported.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor>;
    /// Whether Qwen3.5's RMSNorm weights are stored as the full scale. transformers stores the scale minus 1.
    fn norms_include_one(&self) -> bool;
    /// Whether the file's author chose a type for each matrix, which `--dtype auto` must then keep.
    fn has_per_tensor_types(&self) -> bool;
}

/// `source` tells the user where the expected shape comes from, such as `config.json`.
pub fn check_shape(name: &str, shape: &[usize], expected: &[usize], source: &str) -> Result<()> {
    ensure!(
        shape == expected,
        "the tensor {name} has the shape {shape:?}, not {expected:?}; use weights that match {source}"
    );
    Ok(())
}
