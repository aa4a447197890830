//! Reads `config.json` with transformers' defaults. A feature that the decoder lacks gives an error that names it.

use serde_json::json;

use super::rope::Rope;
use crate::backend::{AttentionShape, DeltaShape};
use crate::fields::{FieldError, Fields};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3_5,
}

/// An entry of transformers' `layer_types`. Linear attention is Qwen3.5's Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LayerType {
    FullAttention,
    LinearAttention,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layer_types: Vec<LayerType>,
    pub attention: AttentionShape,
    /// The shape of the Gated DeltaNet layers, if the model has any.
    pub delta: Option<DeltaShape>,
    pub rms_norm_eps: f64,
    pub rope: Rope,
    /// The longest context that the model supports: `max_position_embeddings`, or more with YaRN.
    pub max_context_len: usize,
    pub tie_word_embeddings: bool,
    pub qkv_bias: bool,
    pub o_proj_bias: bool,
    pub mlp_bias: bool,
    /// Whether each head's query and key go through an RMSNorm.
    pub qk_norm: bool,
}

impl Config {
    /// Takes the model's settings out of `fields`. Those in `text_config` are first moved to the top level.
    pub fn read(fields: &mut Fields) -> Result<Self, FieldError> {
        let family = read_family(fields)?;
        if let Some(text) = fields.take::<Fields>("text_config")? {
            fields.inherit(&text);
        }
        refuse_unsupported_features(fields)?;
        let layer_types = read_layer_types(fields, family)?;
        let count = |kind| layer_types.iter().filter(|&&layer| layer == kind).count();
        let delta = Some(count(LayerType::LinearAttention)).filter(|&count| count > 0);
        let delta = delta.map(|layers| read_delta_shape(fields, layers)).transpose()?;
        let mut optional_size = |name| fields.take_in(name, 1..=1usize << 24);
        let [kv_heads, head_size] = [optional_size("num_key_value_heads")?, optional_size("head_dim")?];
        let mut size = |name| optional_size(name)?.ok_or_else(|| FieldError::missing(name));
        let (hidden_size, query_heads) = (size("hidden_size")?, size("num_attention_heads")?);
        let attention = AttentionShape {
            layers: count(LayerType::FullAttention),
            query_heads,
            kv_heads: kv_heads.unwrap_or(query_heads),
            head_size: head_size.unwrap_or(match family {
                Family::Qwen3 => 128,
                Family::Qwen3_5 => 256,
                _ => hidden_size / query_heads,
            }),
        };
        if !query_heads.is_multiple_of(attention.kv_heads) {
            return Err(FieldError::new("num_key_value_heads", "must divide num_attention_heads"));
        }
        if attention.head_size == 0 || attention.head_size % 2 == 1 {
            return Err(FieldError::new("head_dim", format!("must be even and above 0, not {}", attention.head_size)));
        }
        let (vocab_size, intermediate_size) = (size("vocab_size")?, size("intermediate_size")?);
        let default_positions = if family == Family::Llama { 2048 } else { 32768 };
        let max_positions = fields.take_in("max_position_embeddings", 1..=1 << 30)?.unwrap_or(default_positions);
        let rope = Rope::read(fields, max_positions, attention.head_size, family == Family::Qwen3_5)?;
        let attention_bias = fields.take_or("attention_bias", false)?;
        Ok(Self {
            family,
            vocab_size,
            hidden_size,
            intermediate_size,
            layer_types,
            attention,
            delta,
            rms_norm_eps: fields.take_in("rms_norm_eps", 0.0..=1.0)?.unwrap_or(1e-6),
            max_context_len: rope.max_context_len(max_positions),
            rope,
            tie_word_embeddings: fields.take_or("tie_word_embeddings", false)?,
            qkv_bias: family == Family::Qwen2 || attention_bias,
            o_proj_bias: family != Family::Qwen2 && attention_bias,
            mlp_bias: family == Family::Llama && fields.take_or("mlp_bias", false)?,
            qk_norm: matches!(family, Family::Qwen3 | Family::Qwen3_5),
        })
    }

    /// The output size of the query projection, and that of the key projection, which the value projection shares.
    pub fn query_and_kv_widths(&self) -> (usize, usize) {
        let AttentionShape { query_heads, kv_heads, head_size, .. } = self.attention;
        (query_heads * head_size, kv_heads * head_size)
    }
}

fn read_family(fields: &mut Fields) -> Result<Family, FieldError> {
    let unknown = |field, name: &str| {
        let advice = "use a dense Qwen3.5, Qwen3, Qwen2 or Llama language model";
        FieldError::new(field, format!("the architecture {name:?} is not supported; {advice}"))
    };
    let (family, class_prefix) = match fields.require::<String>("model_type")?.as_str() {
        "llama" => (Family::Llama, "Llama"),
        "qwen2" => (Family::Qwen2, "Qwen2"),
        "qwen3" => (Family::Qwen3, "Qwen3"),
        "qwen3_5" | "qwen3_5_text" => (Family::Qwen3_5, "Qwen3_5"),
        other if other.contains("moe") => {
            return Err(FieldError::new("model_type", format!("{other:?} is a mixture of experts; use a dense model")));
        }
        other => return Err(unknown("model_type", other)),
    };
    // A classifier has the same `model_type` as its family's language models, but no LM head.
    let is_generative = |name: &String| {
        let suffixes = ["ForCausalLM", "ForConditionalGeneration", "Model", "TextModel"];
        suffixes.iter().any(|suffix| format!("{class_prefix}{suffix}").eq_ignore_ascii_case(name))
    };
    let architectures: Vec<String> = fields.take_or("architectures", Vec::new())?;
    match architectures.first() {
        Some(first) if !architectures.iter().any(is_generative) => Err(unknown("architectures", first)),
        _ => Ok(family),
    }
}

fn refuse_unsupported_features(fields: &mut Fields) -> Result<(), FieldError> {
    fields.refuse("dual_chunk_attention_config", &[])?;
    fields.refuse("hidden_act", &[json!("silu"), json!("swish")])?;
    fields.refuse("is_causal", &[json!(true)])?;
    fields.refuse("num_experts", &[json!(0)])
}

fn read_layer_types(fields: &mut Fields, family: Family) -> Result<Vec<LayerType>, FieldError> {
    const COUNT: &str = "num_hidden_layers";
    let count = fields.take_in(COUNT, 1..=1usize << 16)?.ok_or_else(|| FieldError::missing(COUNT))?;
    let kind = |name: &String| match name.as_str() {
        "full_attention" => Ok(LayerType::FullAttention),
        "linear_attention" if family == Family::Qwen3_5 => Ok(LayerType::LinearAttention),
        _ => Err(FieldError::new("layer_types", format!("{name:?} is not supported"))),
    };
    let mut layers = match (fields.take::<Vec<String>>("layer_types")?, family) {
        (Some(names), _) => names.iter().map(kind).collect::<Result<_, _>>()?,
        (None, Family::Qwen3_5) => {
            let interval = fields.take_in("full_attention_interval", 1..=1 << 16)?.unwrap_or(4);
            let type_of = |nth| if nth % interval == 0 { LayerType::FullAttention } else { LayerType::LinearAttention };
            (1..=count).map(type_of).collect()
        }
        (None, Family::Llama) => Vec::new(),
        (None, _) => fields.refuse("use_sliding_window", &[json!(false)]).map(|()| Vec::new())?,
    };
    layers.resize(count, LayerType::FullAttention);
    match layers.contains(&LayerType::FullAttention) {
        true => Ok(layers),
        false => Err(FieldError::new("layer_types", "must have at least one full_attention")),
    }
}

fn read_delta_shape(fields: &mut Fields, layers: usize) -> Result<DeltaShape, FieldError> {
    let mut size = |name, min, default| Ok(fields.take_in(name, min..=4096)?.unwrap_or(default));
    let shape = DeltaShape {
        layers,
        key_heads: size("linear_num_key_heads", 1, 16)?,
        value_heads: size("linear_num_value_heads", 1, 32)?,
        key_size: size("linear_key_head_dim", 1, 128)?,
        value_size: size("linear_value_head_dim", 1, 128)?,
        conv_kernel_size: size("linear_conv_kernel_dim", 2, 4)?,
    };
    match shape.value_heads.is_multiple_of(shape.key_heads) {
        true => Ok(shape),
        false => Err(FieldError::new("linear_num_key_heads", "must divide linear_num_value_heads")),
    }
}
