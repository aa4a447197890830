//! A checkpoint's tensors, under transformers' names and in its order, whatever the file's format.

use anyhow::{Result, ensure};

use crate::backend::Stored;

/// Names have no prefix, since that differs between layouts.
pub trait Weights: Send + Sync {
    fn has(&self, name: &str) -> bool;
    /// Fails if the tensor is missing, has another shape or has a type that is not supported.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Stored>;
    /// Whether Qwen3.5's norms hold their whole scale. transformers stores what they add to 1.
    fn norms_include_one(&self) -> bool;
    /// Whether the file's author chose a type for each matrix, so that `--dtype auto` must leave it alone.
    fn has_types_by_matrix(&self) -> bool;
}

/// `source` is what the expected shape comes from.
pub fn check_shape(name: &str, shape: &[usize], expected: &[usize], source: &str) -> Result<()> {
    ensure!(
        shape == expected,
        "the tensor {name} has the shape {shape:?}, not {expected:?}; use weights that match {source}"
    );
    Ok(())
}
