//! `config.json`, read with transformers' defaults. A feature that the decoder lacks is refused by name.

use serde_json::json;

use super::rope::Rope;
use crate::backend::AttentionShape;
use crate::fields::{Fields, Invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Qwen2,
    Qwen3,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub attention: AttentionShape,
    pub norm_epsilon: f64,
    pub rope: Rope,
    pub longest_context: usize,
    pub tied_head: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub head_norms: bool,
}

impl Config {
    pub fn read(fields: &mut Fields) -> Result<Self, Invalid> {
        let family = read_family(fields)?;
        refuse_missing_features(fields, family)?;
        let mut optional_size = |name| fields.take_in(name, 1..=1usize << 24);
        let [kv_heads, head_size] = [optional_size("num_key_value_heads")?, optional_size("head_dim")?];
        let mut size = |name| optional_size(name)?.ok_or_else(|| Invalid::new(name, "this field is required"));
        let (hidden, query_heads) = (size("hidden_size")?, size("num_attention_heads")?);
        let attention = AttentionShape {
            layers: size("num_hidden_layers")?,
            query_heads,
            kv_heads: kv_heads.unwrap_or(query_heads),
            head_size: head_size.unwrap_or(if family == Family::Qwen3 { 128 } else { hidden / query_heads }),
        };
        if !query_heads.is_multiple_of(attention.kv_heads) {
            return Err(Invalid::new("num_key_value_heads", "must divide num_attention_heads"));
        }
        if attention.head_size == 0 || attention.head_size % 2 == 1 {
            return Err(Invalid::new("head_dim", format!("must be even and above 0, not {}", attention.head_size)));
        }
        let (vocabulary, intermediate) = (size("vocab_size")?, size("intermediate_size")?);
        let default_positions = if family == Family::Llama { 2048 } else { 32768 };
        let max_positions = fields.take_in("max_position_embeddings", 1..=1 << 30)?.unwrap_or(default_positions);
        let rope = Rope::read(fields, max_positions)?;
        let attention_bias = fields.take_or("attention_bias", false)?;
        Ok(Self {
            family,
            vocabulary,
            hidden,
            intermediate,
            attention,
            norm_epsilon: fields.take_in("rms_norm_eps", 0.0..=1.0)?.unwrap_or(1e-6),
            rope,
            longest_context: rope.longest_context(max_positions),
            tied_head: fields.take_or("tie_word_embeddings", false)?,
            qkv_bias: family == Family::Qwen2 || attention_bias,
            output_bias: family != Family::Qwen2 && attention_bias,
            mlp_bias: family == Family::Llama && fields.take_or("mlp_bias", false)?,
            head_norms: family == Family::Qwen3,
        })
    }

    /// The outputs of the query projection, and of each of the key and value projections.
    pub fn query_and_kv_widths(&self) -> (usize, usize) {
        let AttentionShape { query_heads, kv_heads, head_size, .. } = self.attention;
        (query_heads * head_size, kv_heads * head_size)
    }

    /// The number of weights in the layers' matrices.
    pub fn layer_weights(&self) -> usize {
        let (query, kv) = self.query_and_kv_widths();
        (self.attention.layers * self.hidden).saturating_mul(2 * query + 2 * kv + 3 * self.intermediate)
    }
}

fn read_family(fields: &mut Fields) -> Result<Family, Invalid> {
    let unknown = |field, name: &str| {
        Invalid::new(
            field,
            format!("the architecture {name:?} is not supported; use a Qwen3, Qwen2 or Llama language model"),
        )
    };
    let family = match fields.require::<String>("model_type")?.as_str() {
        "llama" => Family::Llama,
        "qwen2" => Family::Qwen2,
        "qwen3" => Family::Qwen3,
        other => return Err(unknown("model_type", other)),
    };
    // A classifier has its family's model type, but no head that writes text.
    let writes_text = |name: &&String| {
        [format!("{family:?}ForCausalLM"), format!("{family:?}Model")]
            .iter()
            .any(|known| known.eq_ignore_ascii_case(name))
    };
    let architectures: Vec<String> = fields.take_or("architectures", Vec::new())?;
    match architectures.first() {
        Some(first) if !architectures.iter().any(|name| writes_text(&name)) => Err(unknown("architectures", first)),
        _ => Ok(family),
    }
}

fn refuse_missing_features(fields: &mut Fields, family: Family) -> Result<(), Invalid> {
    fields.refuse("quantization_config", &[])?;
    fields.refuse("dual_chunk_attention_config", &[])?;
    fields.refuse("hidden_act", &[json!("silu"), json!("swish")])?;
    fields.refuse("is_causal", &[json!(true)])?;
    match fields.take::<Vec<String>>("layer_types")? {
        Some(types) => match types.iter().find(|kind| *kind != "full_attention") {
            Some(kind) => Err(Invalid::new("layer_types", format!("{kind:?} is not supported"))),
            None => Ok(()),
        },
        None if family == Family::Llama => Ok(()),
        None => fields.refuse("use_sliding_window", &[json!(false)]),
    }
}
