//! A model's tokenizer, with the bytes of each token.

use anyhow::{Error, Result, ensure};
use llguidance::toktrie::TokTrie;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{AddedToken, AddedVocabulary, Model, NormalizerWrapper};

use super::added_tokens::AddedTokens;
use super::decoder::{Decoder, Vocabulary};
use super::encoder::{Encoded, Encoder, WINDOW};
use super::stages::{Stage, prefix, read_normalizer, read_pre_tokenizer};
use super::tokenizer_json::{Definition, read_pair_separator, read_post_processor};

pub struct Tokenizer {
    pub(super) encoder: Encoder,
    decoder: Decoder,
    added: AddedVocabulary,
    added_tokens: Vec<AddedToken>,
    /// The bytes of each token, indexed by id. They are empty for an id that has no token.
    bytes: Vec<Box<[u8]>>,
    is_special: Vec<bool>,
    /// The ids below the vocabulary size that have no token.
    unused_ids: Vec<u32>,
    max_token_len: usize,
    pair_separator: Vec<u32>,
}

impl Tokenizer {
    #[cfg(test)]
    pub fn from_json(json: &[u8]) -> Result<Self> {
        Self::new(Definition::from_json(json)?)
    }

    pub fn new(mut definition: Definition) -> Result<Self> {
        let model = definition.model.build()?;
        let mut added = AddedVocabulary::new();
        let normalizer = Option::<NormalizerWrapper>::deserialize(&definition.normalizer)?;
        let listed = definition.added_tokens.into_iter().map(|listed| listed.token);
        added.add_tokens(listed, &model, normalizer.as_ref()).map_err(Error::from_boxed)?;
        // A token that is listed twice is special if either entry says so.
        let tokens: Vec<(u32, AddedToken)> = (added.get_added_tokens_decoder().iter())
            .map(|(&id, token)| (id, token.clone().special(added.is_special_token(&token.content))))
            .collect();

        let find_added = |normalized: bool| {
            let by_content = tokens.iter().filter(|(_, token)| token.normalized == normalized).map(|(id, token)| {
                let normalized_content = added.simple_id_to_token(*id).filter(|_| normalized);
                (normalized_content.unwrap_or_else(|| token.content.clone()), (*id, token.clone()))
            });
            AddedTokens::new(by_content.collect(), definition.split_special_tokens)
        };
        let mut stages = Vec::from_iter(find_added(false)?.map(Stage::Added));
        stages.extend(read_normalizer(&definition.normalizer)?);
        stages.extend(find_added(true)?.map(Stage::Added));
        stages.extend(read_pre_tokenizer(&definition.pre_tokenizer)?);
        stages.extend(definition.prompt_prefix.map(|text| prefix(text, false, true)));

        check_byte_tokens(&definition.decoder, &definition.model.vocab)?;
        let decoder = Decoder::from_json(&definition.decoder)?;
        let listed = (tokens.iter()).map(
            |(id, token)| json!({ "id": id, "content": decoder.added_text(&token.content), "special": token.special }),
        );
        let mut vocab_json = json!({ "decoder": definition.decoder, "added_tokens": Value::from_iter(listed) });
        vocab_json["model"]["vocab"] = definition.model.vocab.into();
        let (bytes, is_special): (Vec<Box<[u8]>>, _) = (llguidance::token_bytes_from_tokenizer_json(&vocab_json)?)
            .into_iter()
            .map(|bytes| match bytes.as_slice() {
                [TokTrie::SPECIAL_TOKEN_MARKER, text @ ..] if !text.is_empty() => (text.into(), true),
                _ => (bytes.into(), false),
            })
            .unzip();
        let max_token_len = bytes.iter().map(|bytes| bytes.len()).max().unwrap_or(1);
        let min_window = min_window(&model, max_token_len);
        let bos_eos = read_post_processor(&definition.post_processor)?;
        let mut added_tokens: Vec<_> = tokens.into_iter().map(|(_, token)| token).collect();
        added_tokens.sort_unstable_by(|a, b| a.content.cmp(&b.content));
        Ok(Self {
            encoder: Encoder { stages, model, bos_eos, window: WINDOW, min_window },
            decoder,
            added_tokens,
            unused_ids: (0..bytes.len() as u32).filter(|&id| bytes[id as usize].is_empty()).collect(),
            added,
            bytes,
            is_special,
            max_token_len,
            pair_separator: read_pair_separator(&definition.post_processor),
        })
    }

    /// Sets the tokens that `add_special_tokens` puts around a prompt.
    pub fn set_bos_eos(&mut self, before: Option<u32>, after: Option<u32>) {
        self.encoder.bos_eos = [before, after].map(Vec::from_iter);
        self.pair_separator = after.into_iter().chain(before).collect();
    }

    /// The tokens that `add_special_tokens` puts before a prompt, between the two texts of a pair, and after a prompt.
    pub fn special_frame(&self) -> [&[u32]; 3] {
        [&self.encoder.bos_eos[0], &self.pair_separator, &self.encoder.bos_eos[1]]
    }

    /// Encodes text that follows other text, and so without the space that some tokenizers put before a prompt.
    /// `encode` must add no special tokens.
    pub fn encode_continuation(&self, text: &str, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
        if self.strips_leading_space() {
            let (anchor, tokens) = (encode("\n")?, encode(&format!("\n{text}"))?);
            if let Some(own) = tokens.strip_prefix(&anchor[..]) {
                return Ok(own.into());
            }
        }
        encode(text)
    }

    pub fn encoder(&self) -> &Encoder {
        &self.encoder
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.encoder.encode_with_literals(text, &[], add_special_tokens)
    }

    pub fn encode_with_offsets(&self, text: &str, add_special_tokens: bool) -> Result<Encoded> {
        self.encoder.encode_with_offsets(text, add_special_tokens)
    }

    /// The added tokens, sorted by their text.
    pub fn added_tokens(&self) -> &[AddedToken] {
        &self.added_tokens
    }

    /// A lower bound on the number of tokens in `text`, computed without tokenizing it.
    pub fn min_token_count(&self, text: &str) -> usize {
        text.len() / self.max_token_len
    }

    /// A prefix of `text` that is long enough to contain its first `count` tokens, computed without tokenizing it.
    pub fn prefix_with_tokens<'a>(&self, text: &'a str, count: usize) -> &'a str {
        &text[..text.ceil_char_boundary((count + 2) * self.max_token_len)]
    }

    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        let vocabulary = Vocabulary { model: &self.encoder.model, added: &self.added, bytes: &self.bytes };
        self.decoder.decode(vocabulary, ids, skip_special_tokens)
    }

    /// Whether decoding removes a space from the start of a text, because encoding adds one.
    pub fn strips_leading_space(&self) -> bool {
        matches!(self.decoder, Decoder::SentencePiece { stripped: 1.., .. })
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.added.token_to_id(token, &self.encoder.model)
    }

    /// A token as the vocabulary spells it.
    pub fn id_to_token(&self, id: u32) -> Option<String> {
        self.added.simple_id_to_token(id).or_else(|| tokenizers::Model::id_to_token(&self.encoder.model, id))
    }

    /// The bytes of a token, which are empty for an id that has no token.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], |bytes| bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.is_special.get(id as usize) == Some(&true)
    }

    /// The vocabulary size: the highest id plus one. A model's embedding table is often padded beyond it.
    pub fn vocab_size(&self) -> usize {
        self.bytes.len()
    }

    /// Whether a model with this tokenizer and `rows` logits has the tokens of one with `other` and `other_rows`.
    /// Either may lack added tokens of the other, and have more padding.
    pub fn has_same_tokens(&self, rows: usize, other: &Self, other_rows: usize) -> bool {
        (0..other_rows as u32).all(|id| {
            let (ours, theirs) = (if (id as usize) < rows { self.bytes(id) } else { &[] }, other.bytes(id));
            let is_added = |tokenizer: &Self| tokenizer.added.get_added_tokens_decoder().contains_key(&id);
            ours == theirs || (ours.is_empty() && is_added(other)) || (theirs.is_empty() && is_added(self))
        })
    }

    /// The ids below the vocabulary size that have no token.
    pub fn unused_ids(&self) -> &[u32] {
        &self.unused_ids
    }
}

/// Rejects a token that starts with `<0x` but is not a byte token like `<0x41>`. With byte fallback, llguidance would
/// panic on it.
fn check_byte_tokens(decoder: &Value, vocab: &Map<String, Value>) -> Result<()> {
    let mut decoders = decoder["decoders"].as_array().into_iter().flatten();
    if decoders.any(|step| step["type"] == "ByteFallback") {
        let is_byte =
            |rest: &str| matches!(rest.as_bytes(), [a, b, b'>'] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit());
        for token in vocab.keys() {
            ensure!(token.strip_prefix("<0x").is_none_or(is_byte), "the token {token:?} is no byte");
        }
    }
    Ok(())
}

/// The smallest window in which BPE gives the same tokens as for a whole word, or `usize::MAX` if words must not be
/// cut.
fn min_window(model: &BPE, max_token_len: usize) -> usize {
    let has_affixes = model.continuing_subword_prefix.is_some() || model.end_of_word_suffix.is_some();
    // If some byte tokens are missing, the tokenizers crate emits the unknown token only after the byte tokens that
    // follow it, so its place would depend on the window.
    let lacks_bytes =
        model.byte_fallback && (0..=u8::MAX).any(|byte| model.token_to_id(&format!("<0x{byte:02X}>")).is_none());
    if has_affixes || lacks_bytes || model.dropout.is_some_and(|dropout| dropout > 0.0) {
        usize::MAX
    } else if model.ignore_merges {
        // With `ignore_merges`, a window that is itself in the vocabulary skips BPE, so every window must be longer
        // than any token. The last window can be as short as a quarter of the width, and a space can take 3 bytes as
        // `▁`.
        16 * max_token_len
    } else {
        1
    }
}
