//! Reads checkpoints in transformers' and MLX's layout: `config.json`, the tokenizer's files and safetensors.

mod generation_config;
mod quantization_config;
mod quantized_module;
mod shards;
mod tokenizer;
mod tokenizer_class;
mod unpack;
mod weights;

use std::sync::Arc;

use anyhow::{Context, Result};
use quantization_config::QuantizationConfig;
pub use shards::{INDEX_FILE, SINGLE_FILE, open_floats, without_prefix};
use weights::Safetensors;

use super::checkpoint::{Checkpoint, NO_POOLING};
use super::config::Config;
use super::config_json::flatten;
use super::files::{Files, read_json};
use super::weights::Weights;
use crate::fields::Fields;
use crate::text::tokenizer_json::take_ids;

pub fn open(files: &dyn Files) -> Result<Checkpoint> {
    let (config, quantization, mut eos_token_ids) = read_config(files)?;
    let mut generation_config: Fields = files.find_json("generation_config.json")?.unwrap_or_default();
    eos_token_ids
        .extend(take_ids(&mut generation_config, "eos_token_id").context("generation_config.json must be mended")?);
    let (tokenizer, tokenizer_config) = tokenizer::open(files)?;
    eos_token_ids.extend(tokenizer_config.special_token("eos_token").and_then(|token| tokenizer.id(token)));

    let weights = Box::new(Safetensors { tensors: shards::open(files)?, quantization });
    let sampling_defaults = generation_config::sampling_defaults(generation_config);
    Ok(Checkpoint {
        config,
        weights,
        tokenizer: Arc::new(tokenizer),
        tokenizer_config,
        eos_token_ids,
        sampling_defaults,
        pooling: Err(NO_POOLING.into()),
    })
}

pub fn open_weights(files: &dyn Files) -> Result<(Config, Box<dyn Weights>)> {
    let (config, quantization, _) = read_config(files)?;
    Ok((config, Box::new(Safetensors { tensors: shards::open(files)?, quantization })))
}

/// Returns the model's config, its quantisation config and its EOS ids, which are all in `config.json`.
fn read_config(files: &dyn Files) -> Result<(Config, Option<QuantizationConfig>, Vec<u32>)> {
    let path = files.require("config.json")?;
    let json = read_json(&path)?;
    let read = || {
        let (family, mut fields) = flatten(json)?;
        let (config, quantization) = (Config::read(family, &mut fields)?, QuantizationConfig::take(&mut fields)?);
        anyhow::Ok((config, quantization, take_ids(&mut fields, "eos_token_id")?))
    };
    read().with_context(|| format!("cannot run the model of {}", path.display()))
}
