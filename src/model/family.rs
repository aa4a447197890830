//! The table of model families. A family is data: its names, transformers' defaults for it, and the traits in which it
//! differs from Llama.

use std::fmt;

use serde_json::{Value, json};

use crate::backend::Activation;

pub struct Family {
    pub name: &'static str,
    /// The values of `model_type`, also those of multimodal checkpoints. The first is that of the text model.
    pub model_types: &'static [&'static str],
    /// The names of transformers' classes, without a suffix such as `ForCausalLM`.
    pub class_prefixes: &'static [&'static str],
    /// What transformers' config class assumes for a key that `config.json` lacks, where that differs from Llama.
    pub defaults: fn() -> Value,
    pub biases: Biases,
    /// The key that names the activation, and the activation that it must name.
    pub activation: (&'static str, Activation),
    pub scales: Scales,
    /// Whether each head's query and key go through an RMSNorm.
    pub has_qk_norm: bool,
    /// Whether an RMSNorm scales by 1 + its weight.
    pub norms_add_one: bool,
    /// Whether the outputs of attention and of the MLP are normalised too, before they join the residual.
    pub has_sandwich_norms: bool,
    /// Whether `q_proj` also gives a gate for attention's output.
    pub has_output_gate: bool,
    /// Whether layers may be Gated DeltaNets, which transformers calls linear attention.
    pub has_linear_attention: bool,
    pub rotaries: Rotaries,
    pub windows: Windows,
    /// Whether `sliding_window` counts only with `use_sliding_window`.
    pub has_window_switch: bool,
    pub experts: Option<ExpertsTraits>,
    pub gguf: GgufTraits,
}

/// The linear layers that can have a bias.
#[derive(Clone, Copy, PartialEq)]
pub enum Biases {
    None,
    /// The query, key and value projections always have one.
    Qkv,
    /// All four projections of attention have one with `attention_bias`.
    Attention,
    /// Likewise, and the MLP's have one with `mlp_bias`.
    AttentionAndMlp,
}

/// How embeddings, attention scores, residual branches and logits are scaled.
#[derive(Clone, Copy, PartialEq)]
pub enum Scales {
    /// Only the scores are scaled, by 1/√head size.
    HeadSize,
    /// By `embedding_multiplier`, `attention_multiplier`, `residual_multiplier` and 1/`logits_scaling`.
    Multipliers,
    /// Embeddings by √hidden size, and scores by 1/√`query_pre_attn_scalar`.
    QueryScalar,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rotaries {
    Whole,
    /// Only `partial_rotary_factor` of each head is rotated.
    Partial,
    /// The layers for which `no_rope_layers` has a 0 are not rotated (NoPE).
    SomeLayers,
    /// Sliding layers have a rotary embedding of their own.
    GlobalAndLocal,
}

/// The layers that have a sliding window if there is a `sliding_window` and no `layer_types`.
#[derive(Clone, Copy, PartialEq)]
pub enum Windows {
    Never,
    AllLayers,
    /// The layers from `max_window_layers` on.
    LastLayers,
    NopeLayers,
    /// All but every `sliding_window_pattern`th layer.
    Pattern,
}

pub struct ExpertsTraits {
    /// The names that a layer's router has in checkpoints. The experts are in the same top-level module of the layer.
    pub routers: &'static [&'static str],
    /// The key of a routed expert's width.
    pub width_key: &'static str,
    /// Whether the chosen experts' weights add up to 1 whatever `norm_topk_prob` says.
    pub always_renormalizes: bool,
    /// Whether `mlp_only_layers` and `decoder_sparse_step` select layers that have a dense MLP.
    pub has_dense_layers: bool,
    pub has_shared_expert: bool,
}

pub struct GgufTraits {
    pub architectures: &'static [&'static str],
    /// Whether llama.cpp's converter interleaves the halves of each query and key head.
    pub permutes_qk: bool,
    /// The modules of a layer that have other names than in Llama's files, each with transformers' name and GGUF's.
    pub modules: &'static [(&'static str, &'static str)],
}

const LLAMA: Family = Family {
    name: "Llama",
    model_types: &["llama"],
    class_prefixes: &["Llama"],
    defaults: || json!({}),
    biases: Biases::AttentionAndMlp,
    activation: ("hidden_act", Activation::Silu),
    scales: Scales::HeadSize,
    has_qk_norm: false,
    norms_add_one: false,
    has_sandwich_norms: false,
    has_output_gate: false,
    has_linear_attention: false,
    rotaries: Rotaries::Whole,
    windows: Windows::Never,
    has_window_switch: false,
    experts: None,
    gguf: GgufTraits { architectures: &["llama"], permutes_qk: true, modules: &[] },
};

const QWEN2: Family = Family {
    name: "Qwen2",
    model_types: &["qwen2"],
    class_prefixes: &["Qwen2"],
    defaults: || json!({ "max_position_embeddings": 32768, "sliding_window": 4096 }),
    biases: Biases::Qkv,
    windows: Windows::LastLayers,
    has_window_switch: true,
    gguf: GgufTraits { architectures: &["qwen2"], permutes_qk: false, modules: &[] },
    ..LLAMA
};

const QWEN3: Family = Family {
    name: "Qwen3",
    model_types: &["qwen3"],
    class_prefixes: &["Qwen3"],
    defaults: || json!({ "head_dim": 128, "max_position_embeddings": 32768, "sliding_window": 4096 }),
    biases: Biases::Attention,
    has_qk_norm: true,
    gguf: GgufTraits { architectures: &["qwen3"], ..QWEN2.gguf },
    ..QWEN2
};

const QWEN_EXPERTS: ExpertsTraits = ExpertsTraits {
    routers: &["mlp.gate"],
    width_key: "moe_intermediate_size",
    always_renormalizes: false,
    has_dense_layers: true,
    has_shared_expert: false,
};

const QWEN3_MOE: Family = Family {
    name: "Qwen3-MoE",
    model_types: &["qwen3_moe"],
    class_prefixes: &["Qwen3Moe"],
    defaults: || {
        json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        })
    },
    windows: Windows::AllLayers,
    experts: Some(QWEN_EXPERTS),
    gguf: GgufTraits { architectures: &["qwen3moe"], ..QWEN3.gguf },
    ..QWEN3
};

const QWEN3_5: Family = Family {
    name: "Qwen3.5",
    model_types: &["qwen3_5_text", "qwen3_5"],
    class_prefixes: &["Qwen3_5"],
    defaults: || json!({ "head_dim": 256, "max_position_embeddings": 32768 }),
    norms_add_one: true,
    has_output_gate: true,
    has_linear_attention: true,
    rotaries: Rotaries::Partial,
    windows: Windows::Never,
    gguf: GgufTraits {
        architectures: &["qwen35"],
        permutes_qk: false,
        modules: &[("post_attention_layernorm", "post_attention_norm")],
    },
    ..QWEN3
};

const QWEN3_5_MOE: Family = Family {
    name: "Qwen3.5-MoE",
    model_types: &["qwen3_5_moe_text", "qwen3_5_moe"],
    class_prefixes: &["Qwen3_5Moe"],
    defaults: || {
        json!({
            "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "num_experts": 256,
            "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        })
    },
    experts: Some(ExpertsTraits {
        always_renormalizes: true,
        has_dense_layers: false,
        has_shared_expert: true,
        ..QWEN_EXPERTS
    }),
    gguf: GgufTraits { architectures: &["qwen35moe"], ..QWEN3_5.gguf },
    ..QWEN3_5
};

const MISTRAL: Family = Family {
    name: "Mistral",
    model_types: &["mistral", "ministral", "mistral3"],
    class_prefixes: &["Mistral", "Ministral", "Mistral3"],
    defaults: || {
        json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "sliding_window": 4096,
        })
    },
    biases: Biases::None,
    windows: Windows::AllLayers,
    gguf: GgufTraits { architectures: &["llama", "mistral3"], ..LLAMA.gguf },
    ..LLAMA
};

const MIXTRAL_EXPERTS: ExpertsTraits = ExpertsTraits {
    routers: &["block_sparse_moe.gate", "mlp.gate"],
    width_key: "intermediate_size",
    always_renormalizes: true,
    has_dense_layers: false,
    has_shared_expert: false,
};

const MIXTRAL: Family = Family {
    name: "Mixtral",
    model_types: &["mixtral"],
    class_prefixes: &["Mixtral"],
    defaults: || {
        json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_experts": 8, "num_experts_per_tok": 2,
        })
    },
    experts: Some(MIXTRAL_EXPERTS),
    gguf: LLAMA.gguf,
    ..MISTRAL
};

const GRANITE: Family = Family {
    name: "Granite",
    model_types: &["granite"],
    class_prefixes: &["Granite"],
    scales: Scales::Multipliers,
    gguf: GgufTraits { architectures: &["granite"], ..LLAMA.gguf },
    ..LLAMA
};

const GRANITE_MOE: Family = Family {
    name: "Granite-MoE",
    model_types: &["granitemoe"],
    class_prefixes: &["GraniteMoe"],
    defaults: || json!({ "num_experts": 8, "num_experts_per_tok": 2 }),
    biases: Biases::Attention,
    experts: Some(ExpertsTraits {
        routers: &["block_sparse_moe.router.layer", "block_sparse_moe.router"],
        ..MIXTRAL_EXPERTS
    }),
    gguf: GgufTraits { architectures: &["granitemoe"], ..LLAMA.gguf },
    ..GRANITE
};

const SMOLLM3: Family = Family {
    name: "SmolLM3",
    model_types: &["smollm3"],
    class_prefixes: &["SmolLM3"],
    defaults: || {
        json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true,
            "pad_token_id": 128004,
        })
    },
    rotaries: Rotaries::SomeLayers,
    windows: Windows::NopeLayers,
    has_window_switch: true,
    gguf: GgufTraits { architectures: &["smollm3"], ..LLAMA.gguf },
    ..LLAMA
};

const GEMMA3: Family = Family {
    name: "Gemma 3",
    model_types: &["gemma3_text", "gemma3"],
    class_prefixes: &["Gemma3"],
    defaults: || {
        json!({
            "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6,
            "pad_token_id": 0,
        })
    },
    biases: Biases::Attention,
    activation: ("hidden_activation", Activation::GeluTanh),
    scales: Scales::QueryScalar,
    has_qk_norm: true,
    norms_add_one: true,
    has_sandwich_norms: true,
    rotaries: Rotaries::GlobalAndLocal,
    windows: Windows::Pattern,
    gguf: GgufTraits {
        architectures: &["gemma3"],
        permutes_qk: false,
        modules: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("pre_feedforward_layernorm", "ffn_norm"),
            ("post_feedforward_layernorm", "post_ffw_norm"),
        ],
    },
    ..LLAMA
};

pub static FAMILIES: [Family; 12] =
    [LLAMA, QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE, MISTRAL, MIXTRAL, GRANITE, GRANITE_MOE, SMOLLM3, GEMMA3];

/// The end of an error message about a model of no known family.
pub fn advice() -> String {
    format!("use a language model of these families: {}", FAMILIES.each_ref().map(|family| family.name).join(", "))
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}
