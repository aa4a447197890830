//! Embedding models and classifiers, which turn a prompt's hidden states into one vector.

mod classifier;
mod input_format;
mod pooler;
mod projection;

use std::sync::Arc;

pub use classifier::{ClassActivation, Classifier, SCORE};
pub use input_format::{ChatWrapping, InputFormat};
pub use pooler::{Pooler, PoolingMode};
pub use projection::Projection;
pub(super) use projection::{Linear, Module, Residual};

#[derive(Clone)]
pub struct Pooling {
    /// The pooled vectors of these modes are concatenated.
    pub modes: Arc<[PoolingMode]>,
    /// What is applied to that vector.
    pub projection: Arc<Projection>,
    pub input: InputFormat,
    /// `None` for an embedding model.
    pub classifier: Option<Classifier>,
    /// sentence-transformers cuts embeddings to this width, and does not normalise them again.
    pub truncate_dim: Option<usize>,
}

impl Pooling {
    /// An embedding model whose pooled vector is normalised.
    pub fn normalized(mode: PoolingMode, input: InputFormat) -> Self {
        let projection = Arc::new(Projection::normalizing());
        Self { modes: [mode].into(), projection, input, classifier: None, truncate_dim: None }
    }

    /// The width of the vector that the projection gives.
    pub fn width(&self, hidden_size: usize) -> usize {
        self.projection.outputs(self.modes.len() * hidden_size)
    }
}
