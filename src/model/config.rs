//! Reads `config.json` with transformers' defaults. A feature that the decoder lacks gives an error that names it.

use serde_json::json;

use super::family::{Biases, ExpertsTraits, Family, Rotaries, Scales};
use super::layer_spec::{LayerSpec, MixerSpec};
use super::rope::Rope;
use crate::backend::{Activation, AttentionShape, DeltaShape, ExpertsShape};
use crate::fields::{FieldError, Fields};

const MAX_EXPERTS: usize = 4096;
const MAX_TOP_K: usize = 64;

#[derive(Clone, Debug)]
pub struct Config {
    pub family: &'static Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The width of a dense MLP, or 0 if every layer has experts.
    pub intermediate_size: usize,
    pub layers: Vec<LayerSpec>,
    /// The shape of attention. Its `layers` counts all layers that have attention.
    pub attention: AttentionShape,
    /// The shape of the Gated DeltaNet layers, if the model has any.
    pub delta: Option<DeltaShape>,
    /// The shape of the mixture-of-experts layers, if the model has any.
    pub experts: Option<ExpertsShape>,
    pub rms_norm_eps: f64,
    /// The rotary embedding, and after it that of the sliding layers if they have their own.
    pub ropes: Vec<Rope>,
    pub multipliers: Multipliers,
    /// The longest context that the model supports: `max_position_embeddings`, or more with YaRN.
    pub max_context_len: usize,
    pub tie_word_embeddings: bool,
    pub qkv_bias: bool,
    pub o_proj_bias: bool,
    pub mlp_bias: bool,
}

/// The constant factors of the forward pass, under Granite's names.
#[derive(Clone, Copy, Debug)]
pub struct Multipliers {
    pub embedding_multiplier: f32,
    /// The factor of the attention scores.
    pub attention_multiplier: f32,
    /// The factor of what attention and the MLP add to the residual.
    pub residual_multiplier: f32,
    /// The divisor of the logits.
    pub logits_scaling: f32,
}

impl Config {
    /// Takes the model's settings out of `fields`, which [`super::config_json::flatten`] gives.
    pub fn read(family: &'static Family, fields: &mut Fields) -> Result<Self, FieldError> {
        refuse_unsupported_features(fields, family)?;
        let hidden_size = require_size(fields, "hidden_size")?;
        let attention = read_attention_shape(fields, hidden_size)?;
        let max_positions = fields.take_in("max_position_embeddings", 1..=1 << 30)?.unwrap_or(2048);
        let ropes = match family.rotaries {
            Rotaries::GlobalAndLocal => Rope::read_global_and_local(fields, max_positions, attention.head_size)?,
            other => vec![Rope::read(fields, max_positions, attention.head_size, other == Rotaries::Partial)?],
        };
        let max_context_len = ropes[0].max_context_len(max_positions);
        let layers = LayerSpec::read_all(fields, family, max_context_len)?;
        let delta_layers = layers.iter().filter(|layer| layer.mixer == MixerSpec::GatedDelta).count();
        let experts = family.experts.as_ref().filter(|_| layers.iter().any(|layer| layer.has_experts));
        let has_dense_layers = layers.iter().any(|layer| !layer.has_experts);
        let attention_bias = matches!(family.biases, Biases::Attention | Biases::AttentionAndMlp)
            && fields.take_or("attention_bias", false)?;
        Ok(Self {
            family,
            vocab_size: require_size(fields, "vocab_size")?,
            hidden_size,
            intermediate_size: if has_dense_layers { require_size(fields, "intermediate_size")? } else { 0 },
            attention: AttentionShape { layers: layers.len() - delta_layers, ..attention },
            delta: (delta_layers > 0).then(|| read_delta_shape(fields, delta_layers)).transpose()?,
            experts: experts.map(|traits| read_experts_shape(fields, traits, hidden_size)).transpose()?,
            layers,
            rms_norm_eps: fields.take_in("rms_norm_eps", 0.0..=1.0)?.unwrap_or(1e-6),
            ropes,
            multipliers: read_multipliers(fields, family.scales, hidden_size, attention.head_size)?,
            max_context_len,
            tie_word_embeddings: fields.take_or("tie_word_embeddings", false)?,
            qkv_bias: family.biases == Biases::Qkv || attention_bias,
            o_proj_bias: attention_bias,
            mlp_bias: family.biases == Biases::AttentionAndMlp && fields.take_or("mlp_bias", false)?,
        })
    }

    /// The output size of the query projection, and that of the key projection, which the value projection shares.
    pub fn query_and_kv_widths(&self) -> (usize, usize) {
        let AttentionShape { query_heads, kv_heads, head_size, .. } = self.attention;
        (query_heads * head_size, kv_heads * head_size)
    }

    /// The shape of one token's routes, which is `[layers, top k]`, or `None` for a model without experts.
    pub fn routes_shape(&self) -> Option<[usize; 2]> {
        self.experts.map(|experts| [self.layers.len(), experts.top_k])
    }
}

fn take_size(fields: &mut Fields, name: &str) -> Result<Option<usize>, FieldError> {
    fields.take_in(name, 1..=1 << 24)
}

fn require_size(fields: &mut Fields, name: &str) -> Result<usize, FieldError> {
    take_size(fields, name)?.ok_or_else(|| FieldError::missing(name))
}

fn refuse_unsupported_features(fields: &mut Fields, family: &Family) -> Result<(), FieldError> {
    for key in ["dual_chunk_attention_config", "attn_logit_softcapping", "final_logit_softcapping"] {
        fields.refuse(key, &[])?;
    }
    match family.activation {
        (key, Activation::Silu) => fields.refuse(key, &[json!("silu"), json!("swish")])?,
        (key, Activation::GeluTanh) => fields.refuse(key, &[json!("gelu_pytorch_tanh"), json!("gelu_new")])?,
    }
    fields.refuse("is_causal", &[json!(true)])?;
    fields.refuse("use_bidirectional_attention", &[json!(false)])?;
    if family.experts.is_none() { fields.refuse("num_experts", &[json!(0)]) } else { Ok(()) }
}

/// The result's `layers` is 0.
fn read_attention_shape(fields: &mut Fields, hidden_size: usize) -> Result<AttentionShape, FieldError> {
    let query_heads = require_size(fields, "num_attention_heads")?;
    let kv_heads = take_size(fields, "num_key_value_heads")?.unwrap_or(query_heads);
    let head_size = take_size(fields, "head_dim")?.unwrap_or(hidden_size / query_heads);
    if !query_heads.is_multiple_of(kv_heads) {
        return Err(FieldError::new("num_key_value_heads", "must divide num_attention_heads"));
    }
    if head_size == 0 || head_size % 2 == 1 {
        return Err(FieldError::new("head_dim", format!("must be even and above 0, not {head_size}")));
    }
    Ok(AttentionShape { layers: 0, query_heads, kv_heads, head_size })
}

fn read_multipliers(
    fields: &mut Fields,
    scales: Scales,
    hidden_size: usize,
    head_size: usize,
) -> Result<Multipliers, FieldError> {
    let mut factor = |name| Ok::<f32, FieldError>(fields.take_in(name, 1e-9..=1e9)?.unwrap_or(1.0));
    let [embedding_multiplier, attention_multiplier, residual_multiplier, logits_scaling] = match scales {
        Scales::HeadSize => [1.0, (head_size as f32).sqrt().recip(), 1.0, 1.0],
        Scales::QueryScalar => [(hidden_size as f32).sqrt(), factor("query_pre_attn_scalar")?.sqrt().recip(), 1.0, 1.0],
        Scales::Multipliers => [
            factor("embedding_multiplier")?,
            factor("attention_multiplier")?,
            factor("residual_multiplier")?,
            factor("logits_scaling")?,
        ],
    };
    Ok(Multipliers { embedding_multiplier, attention_multiplier, residual_multiplier, logits_scaling })
}

fn read_experts_shape(
    fields: &mut Fields,
    traits: &ExpertsTraits,
    hidden_size: usize,
) -> Result<ExpertsShape, FieldError> {
    // The count has two names. The families' defaults use the second, so that the first wins over them.
    let count_key = if fields.get("num_local_experts").is_some() { "num_local_experts" } else { "num_experts" };
    let mut count = |name, max: usize| fields.take_in(name, 1..=max)?.ok_or_else(|| FieldError::missing(name));
    let num_experts = count(count_key, MAX_EXPERTS)?;
    let top_k = count("num_experts_per_tok", num_experts.min(MAX_TOP_K))?;
    let shared = traits.has_shared_expert.then(|| require_size(fields, "shared_expert_intermediate_size"));
    Ok(ExpertsShape {
        num_experts,
        top_k,
        hidden_size,
        intermediate_size: require_size(fields, traits.width_key)?,
        shared_intermediate_size: shared.transpose()?,
        renormalize: traits.always_renormalizes || fields.take_or("norm_topk_prob", false)?,
    })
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
