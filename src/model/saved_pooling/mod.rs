//! Reads what a checkpoint in transformers' layout says about pooling.

mod sentence_transformers;

use std::sync::Arc;

use anyhow::Result;

use super::files::Files;
use super::pooling::{Classifier, Pooling, PoolingMode, Projection, SCORE};
use super::weights::Weights;
use super::{Checkpoint, Config};
use crate::fields::FieldError;

/// Returns `None` for a plain language model. A feature that is not implemented is a [`FieldError`].
pub fn read(files: &dyn Files, config: &Config, weights: &dyn Weights) -> Result<Option<Pooling>> {
    let Some(classifier) = Classifier::read(files)? else {
        return sentence_transformers::read_embedder(files, config.hidden_size);
    };
    let score = weights.tensor(SCORE, &[classifier.labels.len(), config.hidden_size])?;
    Ok(Some(Pooling {
        modes: [PoolingMode::Last].into(),
        projection: Arc::new(Projection::linear(&score)?),
        input: sentence_transformers::read_cross_encoder(files)?,
        classifier: Some(classifier),
        truncate_dim: None,
    }))
}

/// Adds the pooling that the files describe. If that needs a feature that is not implemented, a language model is still
/// served.
pub fn add_to(mut checkpoint: Checkpoint, files: &dyn Files) -> Result<Checkpoint> {
    match read(files, &checkpoint.config, &*checkpoint.weights) {
        Ok(pooling) => checkpoint.pooling = pooling.map_or(checkpoint.pooling, Ok),
        Err(error) if error.is::<FieldError>() && Classifier::read(files)?.is_none() => {
            tracing::warn!("cannot serve embeddings: {error:#}");
            checkpoint.pooling = Err(format!("{error:#}"));
        }
        Err(error) => return Err(error),
    }
    Ok(checkpoint)
}
