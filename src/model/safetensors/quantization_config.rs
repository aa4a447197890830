//! Reads `quantization_config`, which names the method. The tensors themselves show which modules are quantised, with
//! how many bits, and in how many groups.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::fields::{FieldError, Fields, OneOrMany};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuantMethod {
    Awq,
    /// Version 1 of the format stores each zero point minus 1.
    Gptq {
        is_v1: bool,
    },
    CompressedTensors,
    Fp8,
    Mlx,
}

#[derive(Clone, Debug)]
pub struct QuantizationConfig {
    pub method: QuantMethod,
    /// The group and block sizes that the config names. They are needed because the shape of the scales does not give
    /// the size when the last group is shorter.
    pub group_sizes: Vec<usize>,
}

impl QuantizationConfig {
    pub fn take(config: &mut Fields) -> Result<Option<Self>, FieldError> {
        for section in ["quantization", "quantization_config"] {
            if let Some(mut fields) = config.take::<Fields>(section)? {
                return Self::read(&mut fields).map(Some).map_err(|error| error.within(section));
            }
        }
        Ok(None)
    }

    fn read(fields: &mut Fields) -> Result<Self, FieldError> {
        let mut group_sizes = take_group_sizes(fields)?;
        let method = match fields.take::<String>("quant_method")?.map(|name| name.to_lowercase()).as_deref() {
            Some("awq") => {
                fields.refuse("backend", &["auto", "autoawq"].map(Value::from))?;
                for key in ["version", "format"] {
                    take_one_of(fields, key, &["gemm"])?;
                }
                take_bits(fields, "bits", &[4])?;
                QuantMethod::Awq
            }
            Some("gptq") => {
                fields.refuse("is_marlin_format", &[json!(false)])?;
                fields.refuse("adapter", &[json!({})])?;
                fields.refuse("rotation", &[])?;
                take_one_of(fields, "pack_dtype", &["int32"])?;
                take_bits(fields, "bits", &[4, 8])?;
                let mut format = |key| take_one_of(fields, key, &["gptq", "gptq_v2"]);
                QuantMethod::Gptq { is_v1: format("checkpoint_format")?.or(format("format")?) != Some("gptq_v2") }
            }
            Some("compressed-tensors") => {
                group_sizes.extend(read_compressed_tensors(fields)?);
                QuantMethod::CompressedTensors
            }
            Some("fp8") => take_one_of(fields, "fmt", &["e4m3"]).map(|_| QuantMethod::Fp8)?,
            // MLX's config has no `quant_method`.
            None if fields.names().any(|name| name == "bits") => {
                take_one_of(fields, "mode", &["affine"])?;
                QuantMethod::Mlx
            }
            None => return Err(FieldError::missing("quant_method")),
            Some(other) => {
                let reason = format!("{other:?} is not supported; use awq, gptq, compressed-tensors, fp8, MLX or GGUF");
                return Err(FieldError::new("quant_method", reason));
            }
        };
        Ok(Self { method, group_sizes })
    }
}

/// Checks a compressed-tensors config, and returns the group sizes in its `config_groups`.
fn read_compressed_tensors(fields: &mut Fields) -> Result<Vec<usize>, FieldError> {
    const FORMATS: [&str; 5] =
        ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"];
    take_one_of(fields, "format", &FORMATS)?.ok_or_else(|| FieldError::missing("format"))?;
    fields.refuse("transform_config", &[json!({})])?;
    let mut sparsity: Fields = fields.take_or("sparsity_config", Fields::default())?;
    take_one_of(&mut sparsity, "format", &["dense"]).map_err(|error| error.within("sparsity_config"))?;
    let mut group_sizes = Vec::new();
    for (name, mut group) in fields.require::<BTreeMap<String, Fields>>("config_groups")? {
        let mut read = || {
            take_one_of(&mut group, "format", &FORMATS)?;
            let Some(mut weights) = group.take::<Fields>("weights")? else { return Ok(Vec::new()) };
            let is_float = take_one_of(&mut weights, "type", &["int", "float"])? == Some("float");
            take_bits(&mut weights, "num_bits", if is_float { &[8] } else { &[4, 8] })?;
            take_group_sizes(&mut weights)
        };
        group_sizes.extend(read().map_err(|error: FieldError| error.within(&format!("config_groups.{name}")))?);
    }
    Ok(group_sizes)
}

fn take_group_sizes(fields: &mut Fields) -> Result<Vec<usize>, FieldError> {
    let mut group_sizes = Vec::new();
    for key in ["group_size", "weight_block_size", "block_structure"] {
        let named = fields.take::<OneOrMany<i64>>(key)?.map(OneOrMany::into_vec).unwrap_or_default();
        // A size of -1 means one group for the whole row.
        group_sizes.extend(named.into_iter().filter(|&size| size > 0).map(|size| size as usize));
    }
    Ok(group_sizes)
}

fn take_one_of(fields: &mut Fields, key: &str, known: &[&'static str]) -> Result<Option<&'static str>, FieldError> {
    let Some(name) = fields.take::<String>(key)? else { return Ok(None) };
    let unknown = || FieldError::new(key, format!("{name:?} is not supported; use {}", known.join(" or ")));
    known.iter().copied().find(|known| known.eq_ignore_ascii_case(&name)).map(Some).ok_or_else(unknown)
}

fn take_bits(fields: &mut Fields, key: &str, known: &[usize]) -> Result<(), FieldError> {
    fields.take_if(key, format_args!("one of {known:?}"), |bits| known.contains(bits)).map(drop)
}
