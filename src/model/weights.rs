//! A checkpoint's tensors, under transformers' names and in its order, whatever the file's format.

use anyhow::{Result, ensure};

use crate::backend::{Stored, StoredLinear};

const EMBEDDING: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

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

impl dyn Weights {
    pub fn linear(&self, name: &str, outputs: usize, inputs: usize, has_bias: bool) -> Result<StoredLinear> {
        let weight = self.tensor(&format!("{name}.weight"), &[outputs, inputs])?;
        let bias = has_bias.then(|| self.tensor(&format!("{name}.bias"), &[outputs])).transpose()?;
        Ok(StoredLinear { weight, bias })
    }

    /// The head, and the embedding unless it is the head. As in transformers, tied tensors that differ stay apart.
    pub fn head_and_embedding(&self, shape: &[usize], tied: bool) -> Result<(Stored, Option<Stored>)> {
        for (missing, other) in [(HEAD, EMBEDDING), (EMBEDDING, HEAD)] {
            if tied && !self.has(missing) {
                return Ok((self.tensor(other, shape)?, None));
            }
        }
        let (head, embedding) = (self.tensor(HEAD, shape)?, self.tensor(EMBEDDING, shape)?);
        let is_shared = tied && are_equal(&head, &embedding)?;
        Ok((head, (!is_shared).then_some(embedding)))
    }
}

/// `source` is what the expected shape comes from.
pub fn check_shape(name: &str, shape: &[usize], expected: &[usize], source: &str) -> Result<()> {
    ensure!(
        shape == expected,
        "the tensor {name} has the shape {shape:?}, not {expected:?}; use weights that match {source}"
    );
    Ok(())
}

fn are_equal(a: &Stored, b: &Stored) -> Result<bool> {
    if a.encoding() != b.encoding() {
        return Ok(false);
    }
    for (a, b) in a.slabs()?.zip(b.slabs()?) {
        if bytemuck::cast_slice::<_, u32>(&a.values()?) != bytemuck::cast_slice::<_, u32>(&b.values()?) {
            return Ok(false);
        }
    }
    Ok(true)
}
