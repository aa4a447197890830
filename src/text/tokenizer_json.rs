//! The contents of `tokenizer.json`, in a form that a checkpoint's other files can override before the tokenizer is
//! built.

use anyhow::{Context, Error, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Vocab};

use crate::fields::{FieldError, Fields, OneOrMany};

/// The limit on token ids. Tables are indexed by id, so one huge id would exhaust memory. Real vocabularies are far
/// smaller.
const MAX_VOCAB_SIZE: u64 = 1 << 21;

pub const QWEN2_SPLIT_REGEX: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const QWEN3_5_SPLIT_REGEX: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const TEKKEN_SPLIT_REGEX: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// The fields of `tokenizer.json` that we use. Its padding and truncation settings are ignored: they are left over from
/// training, and would change every prompt.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Definition {
    pub added_tokens: Vec<AddedTokenEntry>,
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub post_processor: Value,
    pub decoder: Value,
    pub model: Model,
    /// Whether special tokens are tokenized as plain text in every prompt.
    #[serde(skip)]
    pub split_special_tokens: bool,
    /// What is put before a prompt that does not start with an added token, after the pre-tokenizer.
    #[serde(skip)]
    pub prompt_prefix: Option<&'static str>,
}

/// An entry of `added_tokens`. Its `id` is not binding: as in transformers, a token that is not in the vocabulary gets
/// the next free id.
#[derive(Clone, Deserialize)]
pub struct AddedTokenEntry {
    pub id: Option<u64>,
    #[serde(flatten)]
    pub token: AddedToken,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Model {
    pub vocab: Map<String, Value>,
    pub merges: Vec<Merge>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub unk_token: Option<String>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    pub dropout: Option<f32>,
    pub fuse_unk: Option<bool>,
    pub byte_fallback: Option<bool>,
    pub ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge must be two tokens")]
pub enum Merge {
    Pair(String, String),
    Line(String),
}

pub fn check_id(token: &str, id: &Value) -> Result<u32> {
    let valid = id.as_u64().filter(|&id| id < MAX_VOCAB_SIZE).map(|id| id as u32);
    valid.with_context(|| format!("{token:?} has the id {id}, but ids must be from 0 to {}", MAX_VOCAB_SIZE - 1))
}

/// Takes a field that holds one token id or a list of them, such as `eos_token_id`.
pub fn take_ids(fields: &mut Fields, name: &str) -> Result<Vec<u32>, FieldError> {
    let ids = fields.take::<OneOrMany<u32>>(name)?.map(OneOrMany::into_vec).unwrap_or_default();
    match ids.iter().find(|&&id| u64::from(id) >= MAX_VOCAB_SIZE) {
        Some(id) => Err(FieldError::new(name, format!("must be below {MAX_VOCAB_SIZE}, not {id}"))),
        None => Ok(ids),
    }
}

impl Definition {
    /// `json` must be UTF-8 without a byte order mark, so read a file with `fields::read_text`.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let definition: Self = serde_json::from_slice(json)?;
        for AddedTokenEntry { id, token } in &definition.added_tokens {
            id.map(|id| check_id(&token.content, &id.into())).transpose()?;
        }
        Ok(definition)
    }
}

impl Model {
    /// Builds the BPE model. This consumes `self.merges`, but leaves `self.vocab` for the caller.
    pub(super) fn build(&mut self) -> Result<BPE> {
        let kind = self.kind.as_deref().unwrap_or("BPE");
        ensure!(kind == "BPE", "its model is {kind}, and only BPE is supported");
        let vocabulary = self.vocab.iter().map(|(token, id)| Ok((token.clone(), check_id(token, id)?)));
        let vocabulary: Vocab = vocabulary.collect::<Result<_>>()?;
        let max_len = vocabulary.keys().map(String::len).max().context("it has no vocabulary")?;
        let prefix = self.continuing_subword_prefix.as_deref().unwrap_or_default();
        let mut merges = Vec::with_capacity(self.merges.len());
        for merge in std::mem::take(&mut self.merges) {
            let (left, right) = match merge {
                Merge::Pair(left, right) => (left, right),
                Merge::Line(line) if line.starts_with("#version") => continue,
                Merge::Line(line) => match line.split_once(' ') {
                    Some((left, right)) => (left.into(), right.into()),
                    None => bail!("the merge {line:?} is not two tokens"),
                },
            };
            // The tokenizers crate would panic on a merge whose result is longer than any token.
            let fits = right.get(prefix.len()..).is_some_and(|rest| left.len() + rest.len() <= max_len);
            ensure!(fits, "the merge of {left:?} and {right:?} is no token");
            merges.push((left, right));
        }
        // The crate's word cache is turned off: it is per thread, and clients could grow each one to 80 MB.
        let mut model = BPE::builder()
            .vocab_and_merges(vocabulary, merges)
            .cache_capacity(0)
            .continuing_subword_prefix(prefix.into());
        if let Some(dropout) = self.dropout {
            model = model.dropout(dropout);
        }
        let mut model = model.build().map_err(Error::from_boxed)?;
        model.continuing_subword_prefix.take_if(|prefix| prefix.is_empty());
        model.end_of_word_suffix = self.end_of_word_suffix.clone().filter(|suffix| !suffix.is_empty());
        model.unk_token = self.unk_token.clone();
        [model.fuse_unk, model.byte_fallback, model.ignore_merges] =
            [self.fuse_unk, self.byte_fallback, self.ignore_merges].map(|flag| flag == Some(true));
        Ok(model)
    }
}

/// The ids that a post-processor puts before and after a prompt.
pub(super) fn read_post_processor(processor: &Value) -> Result<[Vec<u32>; 2]> {
    let list = |value: &Value| value.as_array().cloned().context("its post_processor lacks a list");
    let ids = |ids: &Value| -> Result<Vec<_>> { list(ids)?.iter().map(|id| check_id("post_processor", id)).collect() };
    let mut bos_eos = [Vec::new(), Vec::new()];
    match processor["type"].as_str() {
        _ if processor.is_null() => {}
        Some("ByteLevel") => {}
        Some("BertProcessing" | "RobertaProcessing") => {
            bos_eos = [ids(&json!([processor["cls"][1]]))?, ids(&json!([processor["sep"][1]]))?];
        }
        Some("Sequence") => {
            for step in list(&processor["processors"])? {
                let [before, after] = read_post_processor(&step)?;
                bos_eos[0].splice(..0, before);
                bos_eos[1].extend(after);
            }
        }
        Some("TemplateProcessing") => {
            let mut prompts = 0;
            for piece in list(&processor["single"])? {
                match piece["SpecialToken"]["id"].as_str() {
                    Some(name) => bos_eos[prompts.min(1)].extend(ids(&processor["special_tokens"][name]["ids"])?),
                    None => prompts += 1,
                }
            }
            ensure!(prompts == 1, "its post_processor writes the prompt {prompts} times");
        }
        _ => bail!("its post_processor of the type {} is not supported", processor["type"]),
    }
    Ok(bos_eos)
}

/// The ids that a post-processor puts between the two texts of a pair.
pub(super) fn read_pair_separator(processor: &Value) -> Vec<u32> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let after_first = items(&processor["pair"]).skip_while(|piece| piece["Sequence"].is_null()).skip(1);
    let names = after_first.map_while(|piece| piece["SpecialToken"]["id"].as_str());
    let ids = names.flat_map(|name| items(&processor["special_tokens"][name]["ids"]));
    let own = ids.filter_map(|id| id.as_u64()?.try_into().ok());
    own.chain(items(&processor["processors"]).flat_map(read_pair_separator)).collect()
}

/// The JSON of a `ByteLevel` pre-tokenizer or decoder. With `splits`, it also splits text by GPT-2's regex.
pub fn byte_level(splits: bool, add_prefix_space: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false, "use_regex": splits })
}

/// The JSON of a pre-tokenizer that splits text by the regex `pattern` and then applies `ByteLevel`.
pub fn byte_level_words(pattern: &str, add_prefix_space: bool) -> Value {
    let split = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    json!({ "type": "Sequence", "pretokenizers": [split, byte_level(false, add_prefix_space)] })
}

/// The JSON of a pre-tokenizer that writes spaces as `▁`, and does not split.
pub fn metaspace(prepend_scheme: &str) -> Value {
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false })
}

/// The JSON of a `Replace` normalizer or decoder.
pub fn replace(from: &str, to: &str) -> Value {
    json!({ "type": "Replace", "pattern": { "String": from }, "content": to })
}

/// The JSON of a SentencePiece decoder with byte fallback. With `strips_space`, it removes one leading space.
pub fn sentence_piece_decoder(strips_space: bool) -> Value {
    let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    decoders.extend(strips_space.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 })));
    json!({ "type": "Sequence", "decoders": decoders })
}
