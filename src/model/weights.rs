//! Gives a checkpoint's tensors under transformers' names and in transformers' layout, whatever the file format.

use anyhow::{Result, ensure};

use super::weights_digest::WeightFiles;
use crate::backend::{ExpertsShape, StoredMlp, StoredTensor};

/// Tensor names are given without a prefix such as `model.`, because prefixes differ between checkpoints.
pub trait Weights: Send + Sync {
    fn has(&self, name: &str) -> bool;
    /// Fails if the tensor is missing, has another shape or has a type that is not supported.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor>;
    /// The routed experts of the module `block`, such as `layers.0.mlp`, however the checkpoint arranges them.
    fn experts(&self, block: &str, shape: &ExpertsShape) -> Result<Vec<StoredMlp>>;
    /// Whether the weights of RMSNorms that scale by 1 + weight are stored with the 1 added, unlike in transformers.
    fn norms_include_one(&self) -> bool;
    /// Whether the file's author chose a type for each matrix, which `--dtype auto` must then keep.
    fn has_per_tensor_types(&self) -> bool;
    fn files(&self) -> WeightFiles;
}

/// Collects the experts from `projections`, which is given a projection (0 for gate, 1 for up and 2 for down) with its
/// shape, and returns that matrix of every expert. With `is_fused`, projection 0 has the gate's rows and then the up's.
pub fn collect_experts(
    shape: &ExpertsShape,
    is_fused: bool,
    projections: impl Fn(usize, [usize; 2]) -> Result<Vec<StoredTensor>>,
) -> Result<Vec<StoredMlp>> {
    let (width, hidden_size) = (shape.intermediate_size, shape.hidden_size);
    let (gates, ups): (Vec<_>, Vec<_>) = if is_fused {
        let fused = projections(0, [2 * width, hidden_size])?;
        fused.iter().map(|both| (both.slice(0..width), both.slice(width..2 * width))).unzip()
    } else {
        (projections(0, [width, hidden_size])?, projections(1, [width, hidden_size])?)
    };
    let downs = projections(2, [hidden_size, width])?;
    let experts = gates.iter().zip(&ups).zip(&downs);
    Ok(experts.map(|((gate, up), down)| StoredMlp { gate: gate.into(), up: up.into(), down: down.into() }).collect())
}

/// `source` tells the user where the expected shape comes from, such as `config.json`.
pub fn check_shape(name: &str, shape: &[usize], expected: &[usize], source: &str) -> Result<()> {
    ensure!(
        shape == expected,
        "the tensor {name} has the shape {shape:?}, not {expected:?}; use weights that match {source}"
    );
    Ok(())
}
