//! Finds the class that transformers' `AutoTokenizer` would pick. Most classes keep only the vocabulary, the merges and
//! the post-processor of `tokenizer.json`, and define the other stages themselves.

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

use crate::text::tokenizer_json::{
    Definition, Model, QWEN2_SPLIT_REGEX, QWEN3_5_SPLIT_REGEX, TEKKEN_SPLIT_REGEX, byte_level, byte_level_words,
    metaspace, replace, sentence_piece_decoder,
};

const END_OF_TEXT: &str = "<|endoftext|>";
#[rustfmt::skip]
const LLAMA_TOKENS: [(&str, &str); 8] = [
    ("unk_token", "<unk>"), ("bos_token", "<s>"), ("eos_token", "</s>"),
    // The remaining tokens are only Code Llama's.
    ("prefix_token", "▁<PRE>"), ("middle_token", "▁<MID>"), ("suffix_token", "▁<SUF>"), ("eot_token", "▁<EOT>"),
    ("fill_token", "<FILL_ME>"),
];
#[rustfmt::skip]
const GEMMA_TOKENS: [(&str, &str); 5] = [
    ("unk_token", "<unk>"), ("bos_token", "<bos>"), ("eos_token", "<eos>"), ("pad_token", "<pad>"),
    ("mask_token", "<mask>"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum TokenizerClass {
    /// `TokenizersBackend`, which runs `tokenizer.json` as it is.
    Generic,
    Qwen2,
    Qwen3_5,
    Gpt2,
    Llama,
    CodeLlama,
    Gemma,
}

impl TokenizerClass {
    /// `model` is `config.json`, and `settings` is `tokenizer_config.json`.
    pub fn detect(model: &Value, settings: &Map<String, Value>, file: Option<&Definition>) -> Result<Self> {
        let model_type = model["model_type"].as_str().unwrap_or_default();
        let is_byte_level = |file: &Definition| {
            [&file.pre_tokenizer, &file.decoder].iter().any(|stage| stage.to_string().contains("\"ByteLevel\""))
        };
        // Many checkpoints of some types declare a wrong class, so transformers ignores what those declare.
        let (default_class, ignores_declared) = match model_type {
            "qwen2" => (Self::Qwen2, true),
            "qwen3" | "qwen3_moe" => (Self::Qwen2, false),
            "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => (Self::Qwen3_5, true),
            "qwen3_5_text" => (Self::Qwen3_5, false),
            "gemma3" | "gemma3_text" if !file.is_some_and(is_byte_level) => (Self::Gemma, false),
            "granite" | "granitemoe" | "mistral" | "mistral3" | "ministral" | "mixtral" => {
                (Self::Generic, file.is_some())
            }
            _ => (Self::Generic, false),
        };
        // Qwen's pre-tokenizer and decoder would garble a vocabulary that is not byte-level.
        let default_class =
            if ignores_declared && !file.is_none_or(is_byte_level) { Self::Generic } else { default_class };
        let declared = settings.get("tokenizer_class").and_then(Value::as_str).or(model["tokenizer_class"].as_str());
        let auto_map = settings.get("auto_map");
        let has_remote_code = auto_map.is_some_and(|map| map.is_array() || !map["AutoTokenizer"].is_null());
        let Some(declared) = declared.filter(|_| has_remote_code || !ignores_declared) else {
            return Ok(default_class);
        };
        Ok(match declared.strip_suffix("Fast").unwrap_or(declared) {
            "TokenizersBackend" | "PreTrainedTokenizer" | "PythonBackend" | "BloomTokenizer" => Self::Generic,
            "LlamaTokenizer" if file.is_some_and(is_byte_level) => Self::Generic,
            "LlamaTokenizer" => Self::Llama,
            "CodeLlamaTokenizer" => Self::CodeLlama,
            "Qwen2Tokenizer" => Self::Qwen2,
            "Qwen3_5Tokenizer" => Self::Qwen3_5,
            "GPT2Tokenizer" => Self::Gpt2,
            "GemmaTokenizer" => Self::Gemma,
            _ if file.is_some() => {
                tracing::warn!("the tokenizer_class {declared:?} is unknown, so tokenizer.json runs as it is");
                Self::Generic
            }
            _ => bail!("the tokenizer_class {declared:?} is not supported without a tokenizer.json"),
        })
    }

    /// Whether the class can be built from `vocab.json` and `merges.txt` when there is no `tokenizer.json`.
    pub fn reads_merges_file(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen3_5 | Self::Gpt2)
    }

    /// The class's default special tokens, which the checkpoint's files may override.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Generic => &[],
            Self::Qwen2 | Self::Qwen3_5 => {
                &[("unk_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)]
            }
            Self::Gpt2 => &[("unk_token", END_OF_TEXT), ("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT)],
            Self::Llama => &LLAMA_TOKENS[..3],
            Self::CodeLlama => &LLAMA_TOKENS,
            Self::Gemma => &GEMMA_TOKENS,
        }
    }

    /// Replaces the parts of `tokenizer.json` that the class defines itself.
    pub fn rebuild(self, file: Definition, settings: &Map<String, Value>) -> Definition {
        let flag = |name: &str| settings.get(name).and_then(Value::as_bool);
        let is_llama = matches!(self, Self::Llama | Self::CodeLlama);
        let adds_space = flag("add_prefix_space").unwrap_or(is_llama);
        let (normalizer, pre_tokenizer) = match self {
            Self::Generic => return file,
            Self::Qwen2 => (json!({ "type": "NFC" }), byte_level_words(QWEN2_SPLIT_REGEX, adds_space)),
            Self::Qwen3_5 => (json!({ "type": "NFC" }), byte_level_words(QWEN3_5_SPLIT_REGEX, adds_space)),
            Self::Gpt2 => (Value::Null, byte_level(true, adds_space)),
            Self::Llama | Self::CodeLlama => {
                let scheme = match adds_space {
                    true if self == Self::Llama && flag("legacy") == Some(true) => "always",
                    true => "first",
                    false => "never",
                };
                (Value::Null, metaspace(scheme))
            }
            // Its pre-tokenizer splits at spaces, of which the normalizer leaves none.
            Self::Gemma => (replace(" ", "▁"), Value::Null),
        };
        let decoder = match self {
            Self::Llama => sentence_piece_decoder(adds_space),
            Self::CodeLlama | Self::Gemma => sentence_piece_decoder(self == Self::CodeLlama),
            _ => byte_level(false, false),
        };
        let Model { vocab, merges, kind, .. } = file.model;
        let byte_fallback = Some(is_llama || self == Self::Gemma);
        let mut model = Model { vocab, merges, kind, byte_fallback, ..Model::default() };
        if self == Self::Gemma {
            let unknown = settings.get("unk_token").and_then(|token| token.as_str().or(token["content"].as_str()));
            (model.unk_token, model.fuse_unk) = (unknown.map(String::from), Some(true));
        }
        Definition { added_tokens: Vec::new(), normalizer, pre_tokenizer, decoder, model, ..file }
    }
}

/// Follows `fix_mistral_regex`, which mends the pre-tokenizer that Mistral's checkpoints had before transformers 5.
/// Without that `setting`, a wrong regex stays, with a warning.
pub fn fix_mistral_regex(definition: &mut Definition, model: &Value, setting: Option<bool>) {
    let major_version = model["transformers_version"].as_str().and_then(|text| text.split('.').next()?.parse().ok());
    if matches!(model["model_type"].as_str(), Some("mistral" | "mistral3" | "ministral"))
        && major_version.is_none_or(|major: u32| major < 5)
        && definition.model.vocab.len() > 100_000
        && let Some(split) = definition.pre_tokenizer.pointer_mut("/pretokenizers/0")
    {
        match setting {
            Some(true) => *split = byte_level_words(TEKKEN_SPLIT_REGEX, false)["pretokenizers"][0].take(),
            None if split["pattern"]["Regex"] != TEKKEN_SPLIT_REGEX => tracing::warn!(
                "tokenizer.json does not have Mistral's regex, so some texts get other tokens than in training; set \
                 fix_mistral_regex to true in tokenizer_config.json to mend that"
            ),
            _ => {}
        }
    }
}
