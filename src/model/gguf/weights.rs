//! Finds a GGUF file's tensors by transformers' names, and undoes the permutations and fusions of llama.cpp's
//! converter.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::config;
use super::shards::{RawTensor, RawTensors};
use super::types::TensorType;
use crate::backend::{DeltaShape, ExpertsShape, Region, StoredMlp, StoredTensor};
use crate::fields::Fields;
use crate::model::config::Config;
use crate::model::rope::RopeScaling;
use crate::model::weight_map::WeightMap;
use crate::model::weights::{Weights, check_shape, collect_experts};
use crate::model::weights_digest::WeightFiles;

/// The tensor that holds Llama 3's RoPE scaling, as a divisor for each frequency.
const ROPE_FREQS: &str = "rope_freqs.weight";
const F32_TYPE_ID: u32 = 0;

/// Each pair has transformers' name for a module of a layer, and GGUF's.
const LAYER_MODULES: [(&str, &str); 23] = [
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.out_proj", "ssm_out"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn", "ssm"),
];
const MTP_MODULES: [(&str, &str); 4] = [
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
];
const TOP_LEVEL_MODULES: [(&str, &str); 3] =
    [("embed_tokens", "token_embd"), ("lm_head", "output"), ("norm", "output_norm")];

/// A tensor's name in the file is `{prefix}{module}.{kind}`.
struct GgufName<'a> {
    prefix: String,
    module: &'static str,
    kind: &'a str,
}

impl GgufName<'_> {
    fn with_module(&self, module: &str) -> String {
        format!("{}{module}.{}", self.prefix, self.kind)
    }
}

pub struct GgufWeights {
    tensors: RawTensors,
    config: Config,
    has_tiled_value_heads: bool,
    /// The names of the tensors that have been requested, from which `open` finds the unused ones.
    used: Mutex<BTreeSet<String>>,
}

impl GgufWeights {
    /// Fails if the file lacks a tensor that the model needs, or has an unused one that could change the answers.
    pub fn open(metadata: &mut Fields, tensors: RawTensors) -> Result<(Config, Self)> {
        let (config, has_tiled_value_heads) = config::read(metadata, &tensors)?;
        let mut weights = Self { tensors, config, has_tiled_value_heads, used: Mutex::default() };
        weights.convert_ollama_mtp()?;
        WeightMap::find(&weights.config, &weights, false)?;
        if weights.tensors.contains_key(ROPE_FREQS) {
            let factors = weights.stored(ROPE_FREQS, &[weights.config.ropes[0].num_frequencies()])?.values()?;
            let is_valid =
                matches!(weights.config.ropes[0].scaling, RopeScaling::None) && factors.iter().all(|d| *d > 0.0);
            ensure!(is_valid, "{ROPE_FREQS} must be above 0, and the only rotary scaling");
            weights.config.ropes[0].scaling = RopeScaling::FreqFactors(factors);
        }
        // Some tensors may be unused: an MTP head only drafts, and Ollama keeps a vision tower in the same file.
        let mtp = format!("blk.{}.", weights.config.layers.len());
        let has_mtp = weights.has("mtp.fc.weight");
        let is_optional = |name: &str| {
            ["v.", "mm.", "mtp."].iter().any(|start| name.starts_with(start)) || has_mtp && name.starts_with(&mtp)
        };
        let used = weights.used.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(name) = weights.tensors.keys().find(|name| !used.contains(*name) && !is_optional(name)) {
            let (family, layers) = (weights.config.family, weights.config.layers.len());
            let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
            ensure!(
                layer.is_none_or(|layer| layer < layers),
                "it has more layers than the {layers} that its block_count gives, and so no use for {name:?}"
            );
            bail!("it has the tensor {name:?}, which a {family:?} language model has no use for");
        }
        Ok((weights.config.clone(), weights))
    }

    /// Ollama's older files of Qwen3.5 keep the MTP head under `mtp.`, with a tensor for each expert, and with norms
    /// that lack the added 1. This gives the head llama.cpp's layout.
    fn convert_ollama_mtp(&mut self) -> Result<()> {
        const FC: &str = "mtp.fc.weight";
        if !self.tensors.contains_key(FC) || self.has(FC) {
            return Ok(());
        }
        let module_of = |name: &str| {
            let name = name.strip_suffix(".weight")?;
            let Some(module) = name.strip_prefix("mtp.layers.0.") else {
                return MTP_MODULES.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
            };
            let expert =
                module.strip_prefix("mlp.experts.").and_then(|rest| rest.strip_suffix("_proj")?.split_once('.'));
            Some(expert.map_or(module.to_owned(), |(id, projection)| format!("ffn_{projection}.{id}")))
        };
        let modules: Vec<_> = self.tensors.keys().filter_map(|name| Some((name.clone(), module_of(name)?))).collect();
        let Config { hidden_size, attention, layers, .. } = &self.config;
        for (name, module) in modules {
            let tensor = if module.ends_with("norm") {
                let shape = vec![if matches!(&module[..], "attn_q_norm" | "attn_k_norm") {
                    attention.head_size
                } else {
                    *hidden_size
                }];
                let values = self.stored(&name, &shape)?.values()?;
                let bytes = values.iter().flat_map(|weight| (1.0 + weight).to_le_bytes()).collect();
                Some(RawTensor { region: Region::in_memory(bytes), shape, type_id: F32_TYPE_ID })
            } else {
                self.tensors.remove(&name)
            };
            self.tensors.extend(tensor.map(|tensor| (format!("blk.{}.{module}.weight", layers.len()), tensor)));
        }
        Ok(())
    }

    /// Translates one of transformers' tensor names to the GGUF name.
    fn translate<'a>(&self, name: &'a str) -> Option<GgufName<'a>> {
        let (module, kind) = name.rsplit_once('.')?;
        let find =
            |table: &[(&str, &'static str)], module| table.iter().find(|pair| pair.0 == module).map(|pair| pair.1);
        if let Some(module) = find(&TOP_LEVEL_MODULES, module) {
            return Some(GgufName { prefix: String::new(), module, kind });
        }
        if let Some(module) = find(&MTP_MODULES, module) {
            return Some(GgufName { prefix: format!("blk.{}.", self.config.layers.len()), module, kind });
        }
        let ((prefix, module), family) = (self.split_layer(module)?, self.config.family);
        let router =
            family.experts.as_ref().filter(|experts| experts.routers.contains(&module)).map(|_| "ffn_gate_inp");
        let module = router.or_else(|| find(family.gguf.modules, module)).or_else(|| find(&LAYER_MODULES, module))?;
        Some(GgufName { prefix, module, kind })
    }

    /// Splits transformers' name of a module into GGUF's prefix for its layer, and the name within that layer.
    fn split_layer<'a>(&self, module: &'a str) -> Option<(String, &'a str)> {
        let first_mtp_layer = self.config.layers.len();
        let (first_layer, module) = module.strip_prefix("mtp.").map_or((0, module), |rest| (first_mtp_layer, rest));
        let (layer, module) = module.strip_prefix("layers.")?.split_once('.')?;
        // The block after the model's last layer belongs to the MTP head, and is found only under the `mtp.` names.
        let layer = layer.parse::<usize>().ok().filter(|&layer| layer < first_mtp_layer)?;
        Some((format!("blk.{}.", first_layer + layer), module))
    }

    fn stored(&self, name: &str, shape: &[usize]) -> Result<StoredTensor> {
        // ggml writes a matrix with one row, such as the gate of a shared expert, as a vector.
        let is_row = matches!(shape, [1, _]) && self.tensors.get(name).is_some_and(|tensor| tensor.shape.len() == 1);
        self.reshaped(name, &shape[usize::from(is_row)..], shape)
    }

    /// Returns a tensor that has `stored_shape` in the file as one of `shape`, which has the same rows.
    fn reshaped(&self, name: &str, stored_shape: &[usize], shape: &[usize]) -> Result<StoredTensor> {
        let tensor = self.tensors.get(name).with_context(|| format!("it has no tensor {name}"))?;
        self.used.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into());
        check_shape(name, &tensor.shape, stored_shape, "the file's metadata")?;
        let stored = TensorType::from_id(tensor.type_id).and_then(|known| known.stored(tensor.region.clone(), shape));
        stored.with_context(|| format!("cannot load the tensor {name}"))
    }

    /// Returns the tensor itself or, if the file has a fused tensor in its place, the matching rows of that one.
    fn separate_or_fused(&self, name: &GgufName, shape: &[usize], is_recurrent: bool) -> Result<StoredTensor> {
        let (query, kv) = self.config.query_and_kv_widths();
        let query = if self.config.family.has_output_gate { 2 * query } else { query };
        let (fused, members): (_, &[(&str, usize)]) = match self.config.delta.filter(|_| is_recurrent) {
            None => ("attn_qkv", &[("attn_q", query), ("attn_k", kv), ("attn_v", kv)]),
            Some(DeltaShape { value_heads, .. }) if name.module.starts_with("ssm") => {
                ("ssm_beta_alpha", &[("ssm_beta", value_heads), ("ssm_alpha", value_heads)])
            }
            Some(delta) => ("attn_qkv_gate", &[("attn_qkv", delta.channels()), ("attn_gate", delta.output_width())]),
        };
        let (separate, fused) = (name.with_module(name.module), name.with_module(fused));
        let index = members.iter().position(|member| member.0 == name.module);
        let Some(index) = index.filter(|_| !self.tensors.contains_key(&separate) && self.tensors.contains_key(&fused))
        else {
            return self.stored(&separate, shape);
        };
        let rows = |members: &[(&str, usize)]| members.iter().map(|member| member.1).sum::<usize>();
        let whole = self.stored(&fused, &[&[rows(members)], &shape[1..]].concat())?;
        Ok(whole.slice(rows(&members[..index])..rows(&members[..=index])))
    }

    /// The converter interleaves the two halves of each Q and K head, so that dimensions that rotate together are
    /// adjacent. This restores transformers' order.
    fn undo_rope_permutation(&self, stored: &StoredTensor) -> StoredTensor {
        let size = self.config.attention.head_size;
        stored.select_rows(
            (0..stored.rows()).map(|row| row / size * size + row % (size / 2) * 2 + row % size / (size / 2)),
        )
    }

    /// Returns a tensor of a Gated DeltaNet layer in transformers' form. With `K` key heads of `r` value heads each,
    /// the converter has moved value head `k * r + j` to `j * K + k`, which is the tiled order.
    fn linear_attention_tensor(&self, name: &GgufName, shape: &[usize], delta: DeltaShape) -> Result<StoredTensor> {
        let GgufName { prefix, module, kind } = name;
        let stored = match (*module, *kind) {
            ("ssm", "A_log") => {
                let rates = self.stored(&format!("{prefix}ssm_a"), shape)?.values()?;
                ensure!(rates.iter().all(|rate| *rate <= 0.0), "the tensor {prefix}ssm_a must be negative");
                StoredTensor::from_values(&rates.iter().map(|rate| libm::logf(-rate)).collect::<Vec<_>>(), shape)
            }
            // Ollama's name for this tensor has no `.bias`.
            ("ssm", _) => {
                let suffix = if self.tensors.contains_key(&format!("{prefix}ssm_dt")) { "" } else { ".bias" };
                self.stored(&format!("{prefix}ssm_dt{suffix}"), shape)?
            }
            ("ssm_conv1d", _) => {
                let kernels = self.stored(&name.with_module(module), &[shape[0], shape[2]])?;
                StoredTensor::from_values(&kernels.values()?, shape)
            }
            _ => self.separate_or_fused(name, shape, true)?,
        };
        let DeltaShape { key_heads, value_heads, value_size, .. } = delta;
        let (key_heads, group) =
            if self.has_tiled_value_heads { (key_heads, value_heads / key_heads) } else { (1, value_heads) };
        let tiled = |at: usize, size: usize| (at / size % group * key_heads + at / size / group) * size + at % size;
        let (first, size) = match *module {
            _ if key_heads == 1 || group == 1 => return Ok(stored),
            "ssm_norm" => return Ok(stored),
            // Moving these columns would split the blocks of a quantised matrix, so the inputs are reordered.
            "ssm_out" => {
                let mut order = vec![0; delta.output_width()];
                (0..order.len()).for_each(|input| order[tiled(input, value_size)] = input as u32);
                return Ok(stored.with_input_order(order));
            }
            "attn_qkv" | "ssm_conv1d" => (delta.channels() - delta.output_width(), value_size),
            "attn_gate" => (0, value_size),
            _ => (0, 1),
        };
        Ok(stored.select_rows((0..first).chain((0..value_heads * size).map(|row| first + tiled(row, size)))))
    }
}

impl Weights for GgufWeights {
    fn files(&self) -> WeightFiles {
        // A first shard may hold the metadata and no tensor.
        WeightFiles::new(self.tensors.values().map(|tensor| &tensor.region), &self.has_tiled_value_heads.to_string())
    }

    fn has(&self, name: &str) -> bool {
        self.translate(name).is_some_and(|name| self.tensors.contains_key(&name.with_module(name.module)))
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor> {
        let translated = self.translate(name).with_context(|| format!("GGUF has no name for the tensor {name}"))?;
        if let Some(delta) = self.config.delta.filter(|_| name.contains(".linear_attn.")) {
            return self.linear_attention_tensor(&translated, shape, delta);
        }
        let stored = self.separate_or_fused(&translated, shape, false)?;
        let is_permuted = self.config.family.gguf.permutes_qk && matches!(translated.module, "attn_q" | "attn_k");
        Ok(if is_permuted { self.undo_rope_permutation(&stored) } else { stored })
    }

    fn experts(&self, block: &str, shape: &ExpertsShape) -> Result<Vec<StoredMlp>> {
        let (prefix, _) =
            self.split_layer(block).with_context(|| format!("GGUF has no name for the module {block}"))?;
        let has = |module: &str| self.tensors.contains_key(&format!("{prefix}ffn_{module}.weight"));
        let (is_fused, count) = (has("gate_up_exps"), shape.num_experts);
        collect_experts(shape, is_fused, |projection, [rows, columns]| {
            let name = [if is_fused { "gate_up" } else { "gate" }, "up", "down"][projection];
            // The first files of Mixtral have a tensor for each expert.
            if has(&format!("{name}.0")) {
                let tensor = |expert| self.stored(&format!("{prefix}ffn_{name}.{expert}.weight"), &[rows, columns]);
                return (0..count).map(tensor).collect();
            }
            let name = format!("{prefix}ffn_{name}_exps.weight");
            let stacked = self.reshaped(&name, &[count, rows, columns], &[count * rows, columns])?;
            Ok((0..count).map(|expert| stacked.slice(expert * rows..(expert + 1) * rows)).collect())
        })
    }

    fn norms_include_one(&self) -> bool {
        true
    }

    fn has_per_tensor_types(&self) -> bool {
        true
    }
}
