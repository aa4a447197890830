//! Reads GGUF files, which hold a whole model: its config, tokenizer, chat template, sampling defaults and weights.

mod config;
pub mod file_names;
mod header;
mod shards;
#[cfg(test)]
mod tests;
mod tokenizer;
mod types;
mod weights;

use std::sync::Arc;

use anyhow::{Context, Result};
use weights::GgufWeights;

use super::checkpoint::{Checkpoint, NO_POOLING};
use super::config::Config;
use super::files::Files;
use super::pooling::{InputFormat, Pooling, PoolingMode};
use super::weights::Weights;
use crate::fields::{FieldError, Fields};

/// `name` is the name of the file, or of any of its shards.
pub fn open(files: &dyn Files, name: &str) -> Result<Checkpoint> {
    let shards::GgufFile { mut metadata, tensors, path } = shards::open(files, name)?;
    let read = || {
        let architecture = metadata.get("general.architecture").cloned().unwrap_or_default();
        let pooling = read_pooling(&mut metadata, architecture.as_str().unwrap_or_default())?;
        let (config, weights) = GgufWeights::open(&mut metadata, tensors)?;
        let (tokenizer, tokenizer_config, eos_token_ids) =
            tokenizer::read(&mut metadata, architecture.as_str().unwrap_or_default())?;
        let (weights, tokenizer) = (Box::new(weights), Arc::new(tokenizer));
        let sampling_defaults = take_sampling_defaults(&mut metadata)?;
        anyhow::Ok(Checkpoint {
            config,
            weights,
            tokenizer,
            tokenizer_config,
            eos_token_ids,
            sampling_defaults,
            pooling,
        })
    };
    read().with_context(|| format!("cannot run the model of {}", path.display()))
}

pub fn open_weights(files: &dyn Files, name: &str) -> Result<(Config, Box<dyn Weights>)> {
    let shards::GgufFile { mut metadata, tensors, .. } = shards::open(files, name)?;
    let (config, weights) = GgufWeights::open(&mut metadata, tensors)?;
    Ok((config, Box::new(weights)))
}

/// Returns the pooling of an embedding model, which llama.cpp numbers and always normalises, or why there is none.
fn read_pooling(metadata: &mut Fields, architecture: &str) -> Result<Result<Pooling, String>, FieldError> {
    let mode = match metadata.take::<u32>(&format!("{architecture}.pooling_type"))? {
        Some(1) => PoolingMode::Mean,
        Some(2) => PoolingMode::Cls,
        Some(3) => PoolingMode::Last,
        _ => return Ok(Err(NO_POOLING.into())),
    };
    Ok(Ok(Pooling::normalized(mode, InputFormat::default())))
}

fn take_sampling_defaults(metadata: &mut Fields) -> Result<Fields, FieldError> {
    const PREFIX: &str = "general.sampling.";
    let (mut defaults, key) = (Fields::default(), |name| format!("{PREFIX}{name}"));
    for (name, field) in [("temp", "temperature"), ("top_k", "top_k"), ("top_p", "top_p"), ("min_p", "min_p")] {
        defaults.fill(field, metadata.take_value(&key(name)));
    }
    let (penalty, window) = (metadata.take(&key("penalty_repeat"))?, metadata.take(&key("penalty_last_n"))?);
    fill_repetition_penalty(&mut defaults, penalty, window);
    for name in metadata.names().filter(|name| name.starts_with(PREFIX)) {
        tracing::warn!("the file's default {name:?} is not supported, so answers are sampled without it");
    }
    Ok(defaults)
}

/// In llama.cpp and Ollama, a window of 0 turns the penalty off, and a window of -1 means the whole context.
pub fn fill_repetition_penalty(defaults: &mut Fields, penalty: Option<f64>, window: Option<i64>) {
    defaults.fill("repetition_penalty", if window == Some(0) { Some(1.0) } else { penalty });
    defaults.fill("repetition_penalty_window", window.filter(|&tokens| tokens > 0));
}
