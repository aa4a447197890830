//! Reads checkpoints in transformers' and MLX's layout: `config.json`, the tokenizer's files and safetensors.

mod generation_config;
mod quantization_config;
mod quantized_module;
mod shards;
mod tokenizer;
mod tokenizer_class;
mod unpack;

use std::sync::Arc;

use anyhow::{Context, Result};
use quantization_config::QuantizationConfig;
use quantized_module::QuantizedModule;
pub use shards::{INDEX_FILE, SINGLE_FILE};
use shards::{RawTensor, RawTensors};

use super::checkpoint::Checkpoint;
use super::config::Config;
use super::files::{Files, read_json};
use super::weights::{Weights, check_shape};
use crate::backend::StoredTensor;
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
    })
}

pub fn open_weights(files: &dyn Files) -> Result<(Config, Box<dyn Weights>)> {
    let (config, quantization, _) = read_config(files)?;
    Ok((config, Box::new(Safetensors { tensors: shards::open(files)?, quantization })))
}

/// Returns the model's config, its quantisation config and its EOS ids, which are all in `config.json`.
fn read_config(files: &dyn Files) -> Result<(Config, Option<QuantizationConfig>, Vec<u32>)> {
    let path = files.require("config.json")?;
    let mut fields: Fields = read_json(&path)?;
    let mut read = || {
        let (config, quantization) = (Config::read(&mut fields)?, QuantizationConfig::take(&mut fields)?);
        anyhow::Ok((config, quantization, take_ids(&mut fields, "eos_token_id")?))
    };
    read().with_context(|| format!("cannot run the model of {}", path.display()))
}

struct Safetensors {
    tensors: RawTensors,
    quantization: Option<QuantizationConfig>,
}

impl Safetensors {
    /// Returns the module that the weight `name` belongs to, if that module is quantised.
    fn quantized_module<'a>(&'a self, name: &'a str) -> Option<QuantizedModule<'a>> {
        let (name, config) = (name.strip_suffix(".weight")?, self.quantization.as_ref()?);
        Some(QuantizedModule { tensors: &self.tensors, name, config }).filter(QuantizedModule::is_quantized)
    }
}

/// MLX stores a convolution as `[channels, kernel_size, 1]`, and transformers stores the same values as
/// `[channels, 1, kernel_size]`.
fn is_mlx_convolution(tensor: &RawTensor) -> bool {
    tensor.region.name.ends_with("conv1d.weight") && matches!(tensor.shape[..], [_, _, 1])
}

impl Weights for Safetensors {
    fn has(&self, name: &str) -> bool {
        self.tensors.find(name).is_some() || self.quantized_module(name).is_some()
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor> {
        if let (Some(module), &[outputs, inputs]) = (self.quantized_module(name), shape) {
            return module.open([outputs, inputs]);
        }
        let tensor = self.tensors.require(name)?;
        let mut stored_shape = tensor.shape.clone();
        if is_mlx_convolution(tensor) {
            stored_shape.swap(1, 2);
        }
        tensor.float_type()?;
        check_shape(&tensor.region.name, &stored_shape, shape, "config.json")?;
        tensor.floats(shape)
    }

    /// MLX's converter adds 1 to the norms whenever it transposes the convolutions.
    fn norms_include_one(&self) -> bool {
        self.tensors.0.values().any(is_mlx_convolution)
    }

    fn has_per_tensor_types(&self) -> bool {
        self.quantization.is_some()
    }
}
