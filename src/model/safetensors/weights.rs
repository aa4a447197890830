//! Finds the tensors of a safetensors checkpoint, whether they are floats or quantised, and its experts, whether they
//! are separate or stacked.

use anyhow::{Result, ensure};

use super::quantization_config::QuantizationConfig;
use super::quantized_module::QuantizedModule;
use super::shards::{RawTensor, RawTensors};
use crate::backend::{ExpertsShape, Region, StoredMlp, StoredTensor};
use crate::model::weights::{Weights, check_shape, collect_experts};
use crate::model::weights_digest::WeightFiles;

/// The names that the gate, up and down projections of a block's experts may have. A name with `*` is a module for
/// each expert, and any other is one module that stacks them all. Gate and up are fused if they have the same name.
const EXPERT_MODULES: [[&str; 3]; 5] = [
    ["experts.*.gate_proj", "experts.*.up_proj", "experts.*.down_proj"],
    ["experts.*.w1", "experts.*.w3", "experts.*.w2"],
    ["experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"],
    ["input_linear", "input_linear", "output_linear"],
    ["switch_mlp.gate_proj", "switch_mlp.up_proj", "switch_mlp.down_proj"],
];

/// All tensors that a linear module can have its weights in.
#[rustfmt::skip]
const MODULE_TENSORS: [&str; 11] = [
    "weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx", "qweight",
    "qzeros", "g_idx", "scales", "biases",
];

pub struct Safetensors {
    pub tensors: RawTensors,
    pub quantization: Option<QuantizationConfig>,
}

impl Safetensors {
    /// Returns the module that the weight `name` belongs to, if that module is quantised.
    fn quantized_module<'a>(&'a self, name: &'a str) -> Option<QuantizedModule<'a>> {
        let (name, config) = (name.strip_suffix(".weight")?, self.quantization.as_ref()?);
        Some(QuantizedModule { tensors: &self.tensors, name, config }).filter(QuantizedModule::is_quantized)
    }

    /// The tensors of a module that stacks experts, each with the name that it would have in a linear module. Without
    /// a module of their own, transformers calls `X.weight` just `X`, and `X.weight_scale` `X_scale`.
    fn stacked_tensors(&self, module: &str) -> Vec<(String, &RawTensor)> {
        let find = |suffix: &str| {
            let name = format!("{module}.{suffix}");
            let bare = || self.tensors.find(&format!("{module}{}", suffix.strip_prefix("weight")?));
            self.tensors.find(&name).or_else(bare).map(|tensor| (name, tensor))
        };
        MODULE_TENSORS.into_iter().filter_map(find).collect()
    }

    /// Opens each expert's part of a stacked module as a linear module of its own, so that it can have any encoding,
    /// and so that loading it reads nothing of the others.
    fn unstack(&self, module: &str, count: usize, shape: [usize; 2]) -> Result<Vec<StoredTensor>> {
        let stacked = self.stacked_tensors(module);
        let open = |expert| {
            let parts = stacked.iter().map(|(name, tensor)| Ok((name.clone(), part_of(tensor, expert, count)?)));
            let tensors = RawTensors(parts.collect::<Result<_>>()?);
            Self { tensors, quantization: self.quantization.clone() }.tensor(&format!("{module}.weight"), &shape)
        };
        (0..count).map(open).collect()
    }
}

/// One expert's part of a tensor whose first axis has `count` experts. A single scale belongs to all of them.
fn part_of(stacked: &RawTensor, expert: usize, count: usize) -> Result<RawTensor> {
    let RawTensor { region, dtype, shape } = stacked;
    if shape.len() < 2 && shape.iter().all(|&size| size == 1) {
        return Ok(stacked.clone());
    }
    ensure!(
        shape[0] == count,
        "the tensor {} has the shape {shape:?}, and not {count} experts; use weights that match config.json",
        region.name
    );
    let bytes = shape[1..].iter().product::<usize>() * dtype.bitsize() / 8;
    let (name, offset) = (format!("{}[{expert}]", region.name), region.offset + (expert * bytes) as u64);
    Ok(RawTensor { region: Region { name, offset, ..region.clone() }, dtype: *dtype, shape: shape[1..].into() })
}

/// MLX stores a convolution as `[channels, kernel_size, 1]`, and transformers stores the same values as
/// `[channels, 1, kernel_size]`.
fn is_mlx_convolution(tensor: &RawTensor) -> bool {
    tensor.region.name.ends_with("conv1d.weight") && matches!(tensor.shape[..], [_, _, 1])
}

impl Weights for Safetensors {
    fn files(&self) -> WeightFiles {
        WeightFiles::new(self.tensors.0.values().map(|tensor| &tensor.region), &format!("{:?}", self.quantization))
    }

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

    fn experts(&self, block: &str, shape: &ExpertsShape) -> Result<Vec<StoredMlp>> {
        let module = |name: &str, expert: usize| format!("{block}.{}", name.replace('*', &expert.to_string()));
        let is_present = |names: &&[&str; 3]| !self.stacked_tensors(&module(names[0], 0)).is_empty();
        let names = EXPERT_MODULES.iter().find(is_present).unwrap_or(&EXPERT_MODULES[0]);
        collect_experts(shape, names[0] == names[1], |projection, sizes| {
            let (name, count) = (names[projection], shape.num_experts);
            if !name.contains('*') {
                return self.unstack(&module(name, 0), count, sizes);
            }
            (0..count).map(|expert| self.tensor(&format!("{}.weight", module(name, expert)), &sizes)).collect()
        })
    }

    /// MLX's converter adds 1 to the norms whenever it transposes the convolutions.
    fn norms_include_one(&self) -> bool {
        self.tensors.0.values().any(is_mlx_convolution)
    }

    fn has_per_tensor_types(&self) -> bool {
        self.quantization.is_some()
    }
}
