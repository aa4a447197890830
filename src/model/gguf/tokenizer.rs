//! Turns a GGUF file's vocabulary back into the `tokenizer.json` and `tokenizer_config.json` that it came from.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokenizers::AddedToken;

use crate::fields::{FieldError, Fields};
use crate::text::tokenizer_json::{
    self, AddedTokenEntry, Definition, Merge, Model, QWEN2_SPLIT_REGEX, QWEN3_5_SPLIT_REGEX, TEKKEN_SPLIT_REGEX,
};
use crate::text::{Tokenizer, TokenizerConfig};

// The values of `tokenizer.ggml.token_type` that need special handling.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
/// Such a token is matched whole in a prompt like a control token, but it is printed in the output.
const USER_DEFINED: i32 = 4;
/// Such a token only pads the vocabulary.
const UNUSED: i32 = 5;
const BYTE: i32 = 6;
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

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

fn is_run_of(character: char, text: &str) -> bool {
    text.chars().all(|other| other == character)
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

    /// Gives a SentencePiece vocabulary's tokens the texts and the types that they had before a converter changed them.
    fn restore_pieces(&mut self, is_gemma: bool) {
        // Without `tokenizer.model`, the converter misses control tokens such as Mistral's `[INST]`. SentencePiece puts
        // them before the bytes, and all characters after.
        let before_bytes = self.types.iter().position(|&kind| kind == BYTE).unwrap_or(0);
        let has_characters = self.texts[..before_bytes].iter().any(|text| text.chars().count() == 1);
        let reserved = if has_characters { 0 } else { before_bytes };
        let is_unused = |name: &str| name.starts_with("<unused");
        let runs: HashSet<_> =
            self.texts.iter().filter(|text| is_run_of('▁', text)).map(|text| text.chars().count()).collect();
        for (id, (text, kind)) in self.texts.iter_mut().zip(&mut self.types).enumerate() {
            match (*kind, text.as_str()) {
                // Some Gemma files have these as plain text.
                (NORMAL | USER_DEFINED, "<start_of_turn>" | "<end_of_turn>") => *kind = CONTROL,
                (_, "<start_of_image>" | "<end_of_image>" | "<image_soft_token>") if is_gemma => *kind = CONTROL,
                // Ollama marks no piece as user-defined. Gemma has them before the bytes and at the vocabulary's end.
                (NORMAL, name) if is_gemma && (id < before_bytes || is_run_of('\t', name) || is_unused(name)) => {
                    *kind = USER_DEFINED
                }
                (NORMAL, _) if id < reserved => *kind = CONTROL,
                (CONTROL, name) if is_unused(name) => *kind = USER_DEFINED,
                // The converter writes Gemma's runs of `▁` as spaces.
                (USER_DEFINED, run) if is_run_of(' ', run) && !runs.contains(&run.len()) => {
                    *text = "▁".repeat(run.len())
                }
                _ => {}
            }
        }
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
    definition: Definition,
    adds_bos: bool,
}

/// Returns the tokenizer, its config, and the ids of the tokens that end an answer.
pub fn read(metadata: &mut Fields, architecture: &str) -> Result<(Tokenizer, TokenizerConfig, Vec<u32>)> {
    let model: String = metadata.require(&key("model"))?;
    let is_supported = matches!(&model[..], "gpt2" | "llama");
    ensure!(is_supported, "its tokenizer model {model:?} is not supported; only gpt2 and llama are");
    metadata.refuse(&key("normalizer.lowercase"), &[json!(false)])?;
    let (mut tokens, templates) = (Tokens::take(metadata)?, take_templates(metadata)?);
    // Ollama's files lack these settings, which its own code knows by the architecture.
    let is_gemma = architecture == "gemma3";
    if is_gemma {
        metadata.fill(&key("add_space_prefix"), false);
    } else if architecture == "mistral3" && metadata.get(&key("pre")).is_none_or(|name| name == "default") {
        metadata.take_value(&key("pre"));
        metadata.fill(&key("pre"), "tekken");
    }
    if model == "llama" {
        tokens.restore_pieces(is_gemma);
    }
    let ids = tokens.ids();
    let Pipeline { mut definition, adds_bos } = match model.as_str() {
        "gpt2" => byte_level(metadata, &ids)?,
        _ => sentence_piece(metadata, &tokens, &ids, &templates)?,
    };

    let mut added: Vec<_> =
        ids.iter().filter(|&(_, &id)| matches!(tokens.types[id as usize], UNKNOWN..=USER_DEFINED)).collect();
    added.sort_by_key(|&(_, id)| id);
    let added = added.into_iter().map(|(&text, &id)| AddedTokenEntry {
        id: Some(id.into()),
        token: AddedToken::from(text, tokens.types[id as usize] != USER_DEFINED).normalized(false),
    });
    definition.added_tokens = added.collect();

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
    definition.model.vocab = ids.iter().map(|(&text, &id)| (text.into(), id.into())).collect();
    let mut tokenizer = Tokenizer::new(definition).context("its tokenizer is damaged")?;
    tokenizer.set_bos_eos(bos.filter(|_| adds_bos).map(|bos| bos.0), eos.filter(|_| adds_eos).map(|eos| eos.0));

    let text = |token: Option<(u32, &str)>| json!(token.map(|token| token.1));
    let config = json!({
        "bos_token": text(bos), "eos_token": text(eos), "pad_token": text(padding), "unk_token": text(unknown),
        "chat_template": templates,
    });
    Ok((tokenizer, serde_json::from_value(config)?, end_tokens))
}

fn take_templates(metadata: &mut Fields) -> Result<Vec<Value>, FieldError> {
    let mut templates = Vec::new();
    for (name, key) in [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")] {
        // For Mistral's own format, the converter writes only the name of a template that is built into llama.cpp.
        let template = metadata.take::<String>(key)?.filter(|text| !text.starts_with("mistral-v"));
        templates.extend(template.map(|template| json!({ "name": name, "template": template })));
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
        "llama-bpe" | "llama3" | "llama-v3" | "smaug-bpe" => (words(LLAMA3_SPLIT_REGEX), false, true),
        "dbrx" => (words(LLAMA3_SPLIT_REGEX), false, false),
        "tekken" | "pixtral" => (words(TEKKEN_SPLIT_REGEX), false, true),
        // The converter cannot tell Granite 3 from Refact, but Granite does not isolate digits.
        "refact" if ids.contains_key("<|start_of_role|>") => (bytes(true), false, false),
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
        let pair = pair.map(|(left, right)| Merge::Pair(left.into(), right.into()));
        pair.with_context(|| format!("its merge {:?} is not of its tokens", &merge[..merge.floor_char_boundary(100)]))
    });
    let definition = Definition {
        normalizer: json!(metadata.take_or(&key("normalizer.nfc"), is_nfc)?.then(|| json!({ "type": "NFC" }))),
        pre_tokenizer,
        decoder: bytes(false),
        model: Model { merges: pairs.collect::<Result<_>>()?, ignore_merges: Some(ignore_merges), ..Model::default() },
        ..Definition::default()
    };
    // SmolLM3 has the name `smaug-bpe`, for Llama 3's tokenizer without its BOS.
    Ok(Pipeline { definition, adds_bos: ignore_merges && name != "smaug-bpe" })
}

/// Builds SentencePiece's BPE. Unless the file says otherwise, a space goes before the prompt and after each special
/// token, as in llama.cpp. Mistral's later tokenizers put one only before the prompt, and their templates write the
/// others.
fn sentence_piece(
    metadata: &mut Fields,
    tokens: &Tokens,
    ids: &HashMap<&str, u32>,
    templates: &[Value],
) -> Result<Pipeline> {
    let merges = derive_merges(tokens, ids, metadata.require(&key("scores"))?)?;
    let add_space_prefix: Option<bool> = metadata.take(&key("add_space_prefix"))?;
    let is_scheme = |scheme: &String| matches!(scheme.as_str(), "first" | "always" | "never");
    let scheme = metadata.take_if(&key("metaspace.prepend_scheme"), "first, always or never", is_scheme)?;
    let writes_spaces = ids.contains_key("[INST]")
        || templates.iter().filter_map(|entry| entry["template"].as_str()).any(|text| text.contains(" [INST]"));
    // Metaspace adds no prefix to a text that starts with a space, and the other two ways do.
    let (mut normalizer, mut prompt_prefix) = (Value::Null, None);
    let scheme = match (scheme.as_deref(), add_space_prefix) {
        (Some(scheme), _) => scheme,
        (None, Some(false)) => "never",
        (None, _) if !writes_spaces => {
            normalizer = json!({ "type": "Prepend", "prepend": "▁" });
            "never"
        }
        // A file with none of transformers' settings follows SentencePiece.
        (None, None) if templates.is_empty() => {
            prompt_prefix = Some("▁");
            "never"
        }
        (None, _) => "first",
    };
    let adds_space = scheme != "never" || !normalizer.is_null() || prompt_prefix.is_some();
    let unk_token = tokens.types.iter().position(|&kind| kind == UNKNOWN).map(|id| tokens.texts[id].clone());
    let definition = Definition {
        normalizer,
        pre_tokenizer: tokenizer_json::metaspace(scheme),
        prompt_prefix,
        decoder: tokenizer_json::sentence_piece_decoder(adds_space),
        model: Model { merges, unk_token, byte_fallback: Some(true), fuse_unk: Some(true), ..Model::default() },
        ..Definition::default()
    };
    Ok(Pipeline { definition, adds_bos: true })
}

/// SentencePiece always merges the two neighbours that form the token with the highest score. This lists all such pairs
/// in that order. Of equal scores it takes the leftmost, so a run of spaces grows by its longest pair first.
fn derive_merges(tokens: &Tokens, ids: &HashMap<&str, u32>, scores: Vec<f64>) -> Result<Vec<Merge>> {
    let count = tokens.texts.len();
    ensure!(scores.len() == count, "it has {count} tokens, but scores for {}", scores.len());
    // Without `tokenizer.model`, the converter gives all tokens one score. They are then in the order of their scores,
    // except that SentencePiece merges runs of spaces last.
    let has_scores = scores.iter().any(|&score| score != scores[0]);
    let (mut merges, mut bytes) = (Vec::new(), 0);
    for (&text, &id) in ids {
        let score = match tokens.types[id as usize] {
            // A prompt has spaces where such a token has `▁`, so only merges can make it.
            USER_DEFINED if text.chars().all(|character| character == '▁' || character.is_whitespace()) => f64::MAX,
            UNKNOWN..=USER_DEFINED => continue,
            _ if has_scores => scores[id as usize],
            _ if is_run_of('▁', text) => f64::MIN,
            _ => -f64::from(id),
        };
        for (length, (at, _)) in text.char_indices().enumerate().skip(1) {
            let (left, right) = text.split_at(at);
            if ids.contains_key(left) && ids.contains_key(right) {
                merges.push((score, (Reverse((length, right.chars().count())), id), left, right));
                bytes += text.len();
                ensure!(bytes <= MAX_MERGE_BYTES, "its tokens can be split in too many ways");
            }
        }
    }
    merges.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    Ok(merges.into_iter().map(|(_, _, left, right)| Merge::Pair(left.into(), right.into())).collect())
}
