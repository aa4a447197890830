//! Checkpoints in transformers' and MLX's layout: `config.json`, a tokenizer's files and safetensors.

mod decode;
mod generation;
mod method;
mod modules;
mod shards;
mod tokenizer;
mod tokenizer_class;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use method::Quantization;
use shards::RawTensor;
pub use shards::{INDEX_FILE, SINGLE_FILE};

use super::checkpoint::Checkpoint;
use super::config::Config;
use super::files::{Files, read_json};
use super::weights::{Weights, check_shape};
use crate::backend::Stored;
use crate::fields::{FieldError, Fields};
use crate::text::definition::take_ids;

/// Those of a language model, of one that also has a vision tower, of each without its head, and MLX's.
const PREFIXES: [&str; 5] = ["model.", "model.language_model.", "", "language_model.", "language_model.model."];
const CONVOLUTION: &str = "conv1d.weight";

pub fn open(files: &Files) -> Result<Checkpoint> {
    let (config, quantization, mut end_tokens) = read_config(files)?;
    let mut generation_config: Fields = files.find_json("generation_config.json")?.unwrap_or_default();
    end_tokens.extend(take_end_tokens(&mut generation_config).context("generation_config.json must be mended")?);
    let (tokenizer, tokenizer_config) = tokenizer::open(files)?;
    end_tokens.extend(tokenizer_config.special_token("eos_token").and_then(|token| tokenizer.id(token)));

    let weights = Box::new(Safetensors { tensors: shards::open(files)?, quantization });
    let sampling_defaults = generation::sampling_defaults(generation_config);
    Ok(Checkpoint { config, weights, tokenizer: Arc::new(tokenizer), tokenizer_config, end_tokens, sampling_defaults })
}

pub fn open_weights(files: &Files) -> Result<(Config, Box<dyn Weights>)> {
    let (config, quantization, _) = read_config(files)?;
    Ok((config, Box::new(Safetensors { tensors: shards::open(files)?, quantization })))
}

fn read_config(files: &Files) -> Result<(Config, Option<Quantization>, Vec<u32>)> {
    let path = files.require("config.json")?;
    let mut fields: Fields = read_json(&path)?;
    let mut read = || {
        Ok::<_, FieldError>((
            Config::read(&mut fields)?,
            Quantization::take(&mut fields)?,
            take_end_tokens(&mut fields)?,
        ))
    };
    read().with_context(|| format!("cannot run the model of {}", path.display()))
}

fn take_end_tokens(fields: &mut Fields) -> Result<Vec<u32>, FieldError> {
    take_ids(fields, "eos_token_id")
}

struct Safetensors {
    tensors: BTreeMap<String, RawTensor>,
    quantization: Option<Quantization>,
}

impl Safetensors {
    fn find(&self, name: &str) -> Option<&RawTensor> {
        PREFIXES.iter().find_map(|prefix| self.tensors.get(&format!("{prefix}{name}")))
    }

    fn require(&self, name: &str) -> Result<&RawTensor> {
        self.find(name)
            .with_context(|| format!("the checkpoint has no tensor {name}; use weights that match its config.json"))
    }

    /// The module of this weight, if the checkpoint is a quantised one.
    fn module<'a>(&'a self, name: &'a str) -> Option<modules::Module<'a>> {
        Some(modules::Module { file: self, name: name.strip_suffix(".weight")?, config: self.quantization.as_ref()? })
    }
}

/// MLX stores `[channels, conv_kernel_size, 1]`, where transformers has the same values as `[channels, 1, conv_kernel_size]`.
fn is_mlx_convolution(tensor: &RawTensor) -> bool {
    tensor.region.name.ends_with(CONVOLUTION) && matches!(tensor.shape[..], [_, _, 1])
}

impl Weights for Safetensors {
    fn has(&self, name: &str) -> bool {
        self.find(name).is_some() || self.module(name).is_some_and(|module| module.is_quantized())
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        if let (Some(module), &[outputs, inputs]) = (self.module(name).filter(modules::Module::is_quantized), shape) {
            return module.open([outputs, inputs]);
        }
        let tensor = self.require(name)?;
        let mut stored_shape = tensor.shape.clone();
        if is_mlx_convolution(tensor) {
            stored_shape.swap(1, 2);
        }
        tensor.float_type()?;
        check_shape(&tensor.region.name, &stored_shape, shape, "config.json")?;
        tensor.floats(shape)
    }

    /// MLX's converter adds the 1 as it transposes the convolution.
    fn norms_include_one(&self) -> bool {
        self.tensors.values().any(is_mlx_convolution)
    }

    fn has_types_by_matrix(&self) -> bool {
        self.quantization.is_some()
    }
}
