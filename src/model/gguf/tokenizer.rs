//! Turns a GGUF file's vocabulary back into the `tokenizer.json` and `tokenizer_config.json` that it came from.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::fields::{FieldError, Fields};
use crate::text::tokenizer_json::{self, QWEN2_SPLIT_REGEX, QWEN3_5_SPLIT_REGEX, replace};
use crate::text::{Tokenizer, TokenizerConfig};

// The values of `tokenizer.ggml.token_type` that need special handling.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
/// Such a token is matched whole in a prompt like a control token, but it is printed in the output.
const USER_DEFINED: i32 = 4;
/// Such a token only pads the vocabulary.
const UNUSED: i32 = 5;
const MAX_TOKEN_BYTES: usize = 1024;
/// The limit on the total size of the merges derived from a SentencePiece vocabulary. Real ones have a few MB.
const MAX_MERGE_BYTES: usize = 16 << 20;

/// GGUF has keys for only a few EOS ids, so control tokens with these names end an answer too.
const END_TOKENS: [&str; 8] =
    ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>", "</s>"];

const LLAMA3_SPLIT_REGEX: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_SPLIT_REGEX: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

struct Tokens {
    texts: Vec<String>,
    types: Vec<i32>,
}

impl Tokens {
    fn take(metadata: &mut Fields) -> Result<Self> {
        let texts: Vec<String> = metadata.require(&key("tokens"))?;
        let types: Vec<i32> = metadata.require(&key("token_type"))?;
        ensure!(texts.len() == types.len(), "it has {} tokens, but types for {}", texts.len(), types.len());
        ensure!(texts.iter().all(|text| text.len() <= MAX_TOKEN_BYTES), "a token has over {MAX_TOKEN_BYTES} bytes");
        Ok(Self { texts, types })
    }

    /// Maps each token's text to its id. If two tokens have the same text, the lower id is kept.
    fn ids(&self) -> HashMap<&str, u32> {
        let used = self.texts.iter().enumerate().filter(|&(id, text)| self.types[id] != UNUSED && !text.is_empty());
        used.rev().map(|(id, text)| (text.as_str(), id as u32)).collect()
    }

    /// Returns the id and the text of a named special token, such as `bos`.
    fn take_named(&self, metadata: &mut Fields, name: &str) -> Result<Option<(u32, &str)>, FieldError> {
        // Some converters write -1, signed or unsigned, for a token that the model lacks.
        let is_valid = |&id: &i64| id < self.texts.len() as i64 || id == i64::from(u32::MAX);
        let id = metadata.take_if(&key(&format!("{name}_token_id")), "the id of a token", is_valid)?;
        Ok(id.and_then(|id| Some((id as u32, self.texts.get(usize::try_from(id).ok()?)?.as_str()))))
    }
}

/// The parts of `tokenizer.json` that depend on the kind of tokenizer, and whether that kind adds BOS by default.
struct Pipeline {
    json: Value,
    adds_bos: bool,
}

/// Returns the tokenizer, its config, and the ids of the tokens that end an answer.
pub fn read(metadata: &mut Fields) -> Result<(Tokenizer, TokenizerConfig, Vec<u32>)> {
    let model: String = metadata.require(&key("model"))?;
    let is_supported = matches!(&model[..], "gpt2" | "llama");
    ensure!(is_supported, "its tokenizer model {model:?} is not supported; only gpt2 and llama are");
    metadata.refuse(&key("normalizer.lowercase"), &[json!(false)])?;
    let tokens = Tokens::take(metadata)?;
    let ids = tokens.ids();
    let Pipeline { mut json, adds_bos } =
        if model == "gpt2" { byte_level(metadata, &ids)? } else { sentence_piece(metadata, &tokens, &ids)? };

    let mut added: Vec<_> =
        ids.iter().filter(|&(_, &id)| matches!(tokens.types[id as usize], UNKNOWN..=USER_DEFINED)).collect();
    added.sort_by_key(|&(_, id)| id);
    let added = added.into_iter().map(|(text, &id)| {
        json!({
            "id": id, "content": text, "special": tokens.types[id as usize] != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    json["added_tokens"] = added.collect();

    let mut named = |name| tokens.take_named(metadata, name);
    let [bos, eos, padding, unknown] = [named("bos")?, named("eos")?, named("padding")?, named("unknown")?];
    // A SentencePiece file may leave out the ids of `<s>` and `</s>`.
    let default_token = |text| ids.get_key_value(text).filter(|_| model == "llama").map(|(&text, &id)| (id, text));
    let (bos, eos) = (bos.or(default_token("<s>")), eos.or(default_token("</s>")));
    let mut end_tokens: Vec<u32> = [eos, named("eot")?, named("eom")?].iter().flatten().map(|token| token.0).collect();
    // Ollama lists all EOS ids under this key.
    end_tokens.extend(tokenizer_json::take_ids(metadata, &key("eos_token_ids"))?);
    end_tokens
        .extend(END_TOKENS.iter().filter_map(|text| ids.get(text)).filter(|&&id| tokens.types[id as usize] == CONTROL));

    let (adds_bos, adds_eos) =
        (metadata.take_or(&key("add_bos_token"), adds_bos)?, metadata.take_or(&key("add_eos_token"), false)?);
    ensure!(!adds_bos || bos.is_some(), "its prompts start with a BOS token, but it names none");
    json["model"]["type"] = "BPE".into();
    json["model"]["vocab"] = json!(ids);
    // Serialising consumes the JSON value, so that it is freed before the tokenizer is built.
    let json = serde_json::to_vec(&{ json })?;
    let mut tokenizer = Tokenizer::from_json(&json).context("its tokenizer is damaged")?;
    tokenizer.set_bos_eos(bos.filter(|_| adds_bos).map(|bos| bos.0), eos.filter(|_| adds_eos).map(|eos| eos.0));

    let text = |token: Option<(u32, &str)>| json!(token.map(|token| token.1));
    let config = json!({
        "bos_token": text(bos), "eos_token": text(eos), "pad_token": text(padding), "unk_token": text(unknown),
        "chat_template": take_templates(metadata)?,
    });
    Ok((tokenizer, serde_json::from_value(config)?, end_tokens))
}

fn take_templates(metadata: &mut Fields) -> Result<Vec<Value>, FieldError> {
    let mut templates = Vec::new();
    for (name, key) in [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")] {
        templates.extend(metadata.take::<String>(key)?.map(|template| json!({ "name": name, "template": template })));
    }
    Ok(templates)
}

/// Builds byte-level BPE. The file gives only the name of its pre-tokenizer, so the regexes are listed here.
fn byte_level(metadata: &mut Fields, ids: &HashMap<&str, u32>) -> Result<Pipeline> {
    let bytes = |splits| tokenizer_json::byte_level(splits, false);
    let words = |pattern| tokenizer_json::byte_level_words(pattern, false);
    let Some(name) = metadata.take::<String>(&key("pre"))? else {
        bail!("it does not name its pre-tokenizer ({}); use a file from a newer converter", key("pre"))
    };
    // Qwen's tokenizers normalise to NFC. Llama 3's and Mistral's skip the merges for a word that is in the vocabulary.
    let (pre_tokenizer, is_nfc, ignore_merges) = match name.as_str() {
        "qwen2" | "deepseek-r1-qwen" => (words(QWEN2_SPLIT_REGEX), true, false),
        "qwen35" => (words(QWEN3_5_SPLIT_REGEX), true, false),
        "llama-bpe" | "llama3" | "llama-v3" => (words(LLAMA3_SPLIT_REGEX), false, true),
        "smaug-bpe" | "dbrx" => (words(LLAMA3_SPLIT_REGEX), false, false),
        "tekken" | "pixtral" => (words(TEKKEN_SPLIT_REGEX), false, true),
        "smollm" | "refact" | "starcoder" => {
            let digits = json!({ "type": "Digits", "individual_digits": true });
            (json!({ "type": "Sequence", "pretokenizers": [digits, bytes(true)] }), false, false)
        }
        "gpt-2" => (bytes(true), false, false),
        other => bail!("its pre-tokenizer {other:?} is not supported; use the model's safetensors, which have its own"),
    };
    let merges: Vec<String> = metadata.require(&key("merges"))?;
    let pairs = merges.iter().map(|merge| {
        let pair =
            merge.split_once(' ').filter(|&(a, b)| [a, b, &[a, b].concat()].iter().all(|text| ids.contains_key(text)));
        pair.with_context(|| format!("its merge {:?} is not of its tokens", &merge[..merge.floor_char_boundary(100)]))
    });
    let json = json!({
        "normalizer": metadata.take_or(&key("normalizer.nfc"), is_nfc)?.then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": pre_tokenizer,
        "decoder": bytes(false),
        "model": { "merges": pairs.collect::<Result<Vec<_>>>()?, "ignore_merges": ignore_merges },
    });
    Ok(Pipeline { json, adds_bos: ignore_merges })
}

/// Builds SentencePiece's BPE, which always merges the two neighbours that form the token with the highest score. The
/// file has no list of merges, so one is derived from the scores.
fn sentence_piece(metadata: &mut Fields, tokens: &Tokens, ids: &HashMap<&str, u32>) -> Result<Pipeline> {
    let scores: Vec<f64> = metadata.require(&key("scores"))?;
    let count = tokens.texts.len();
    ensure!(scores.len() == count, "it has {count} tokens, but scores for {}", scores.len());
    let is_text = |id: &u32| !matches!(tokens.types[*id as usize], UNKNOWN | CONTROL);
    let (mut merges, mut bytes) = (Vec::new(), 0);
    for (&text, id) in ids.iter().filter(|(_, id)| is_text(id)) {
        for (left, right) in text.char_indices().skip(1).map(|(at, _)| text.split_at(at)) {
            if let Some(pair_ids) = ids.get(left).zip(ids.get(right)) {
                merges.push((scores[*id as usize], pair_ids, [left, right]));
                bytes += text.len();
                ensure!(bytes <= MAX_MERGE_BYTES, "its tokens can be split in too many ways");
            }
        }
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));

    let adds_space = metadata.take_or(&key("add_space_prefix"), true)?;
    let mut normalizers = Vec::from_iter(adds_space.then(|| json!({ "type": "Prepend", "prepend": "▁" })));
    normalizers.push(replace(" ", "▁"));
    let unknown = tokens.types.iter().position(|&kind| kind == UNKNOWN).map(|id| &tokens.texts[id]);
    let merges: Vec<_> = merges.into_iter().map(|merge| merge.2).collect();
    let json = json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": tokenizer_json::sentence_piece_decoder(adds_space),
        "model": { "merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown },
    });
    Ok(Pipeline { json, adds_bos: true })
}
