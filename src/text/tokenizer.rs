//! A model's tokenizer, with the bytes of each token.

use std::path::Path;

use anyhow::{Error, Result, ensure};
use llguidance::toktrie::TokTrie;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::{AddedToken, Model, NormalizedString, Normalizer, OffsetType, PreTokenizedString, PreTokenizer};

/// The parts of `tokenizer.json` that spell tokens. Leaving out the merges saves most of the time and memory.
#[derive(Deserialize, Serialize)]
struct Spellings {
    decoder: Value,
    #[serde(default)]
    added_tokens: Vec<Value>,
    model: Vocabulary,
}

#[derive(Deserialize, Serialize)]
struct Vocabulary {
    vocab: Value,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Empty for an id that has no token.
    bytes: Vec<Box<[u8]>>,
    is_special: Vec<bool>,
    /// The ids below [`Tokenizer::size`] that have no token.
    missing: Vec<u32>,
    longest_token: usize,
    added_tokens: Vec<AddedToken>,
}

pub struct Encoded {
    pub ids: Vec<u32>,
    /// The character at which each token starts.
    pub offsets: Vec<usize>,
}

/// Is told how much memory tokenizing needs, and can stop it.
pub trait Meter {
    /// Called before each window with the bytes that tokenizing will hold at most, the result so far included. An error
    /// stops the work.
    fn hold(&self, bytes: usize) -> Result<()>;
}

pub struct Unmetered;

impl Meter for Unmetered {
    fn hold(&self, _: usize) -> Result<()> {
        Ok(())
    }
}

/// A tokenizer under a [`Meter`], whose errors it passes on unchanged.
pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    meter: &'a dyn Meter,
}

impl Encoder<'_> {
    /// The tokenizers crate holds about this much for each byte of text.
    const BYTES_PER_BYTE: usize = 400;

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.meter.hold(text.len() * Self::BYTES_PER_BYTE)?;
        self.tokenizer.encode(text, add_special_tokens)
    }

    pub fn encode_with_offsets(&self, text: &str, add_special_tokens: bool) -> Result<Encoded> {
        self.meter.hold(text.len() * Self::BYTES_PER_BYTE)?;
        self.tokenizer.encode_with_offsets(text, add_special_tokens)
    }

    pub fn encode_as_text_at(&self, text: &str, places: &[usize], add_special_tokens: bool) -> Result<Vec<u32>> {
        self.meter.hold(text.len() * Self::BYTES_PER_BYTE)?;
        self.tokenizer.encode_as_text_at(text, places, add_special_tokens)
    }

    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.meter.hold(ids.iter().map(|&id| 100 + 8 * self.tokenizer.bytes(id).len()).sum())?;
        self.tokenizer.decode(ids, skip_special_tokens)
    }
}

impl Tokenizer {
    pub fn metered<'a>(&'a self, meter: &'a dyn Meter) -> Encoder<'a> {
        Encoder { tokenizer: self, meter }
    }

    pub fn open(path: &Path) -> Result<Self> {
        Self::from_json(&std::fs::read(path)?)
    }

    pub fn from_json(json: &[u8]) -> Result<Self> {
        let spellings = serde_json::to_value(serde_json::from_slice::<Spellings>(json)?)?;
        check_byte_tokens(&spellings)?;
        let marked = llguidance::token_bytes_from_tokenizer_json(&spellings)?;
        drop(spellings);
        let (bytes, is_special): (Vec<Box<[u8]>>, _) = (marked.into_iter())
            .map(|bytes| match bytes.as_slice() {
                [TokTrie::SPECIAL_TOKEN_MARKER, text @ ..] if !text.is_empty() => (text.into(), true),
                _ => (bytes.into(), false),
            })
            .unzip();
        let mut inner = tokenizers::Tokenizer::from_bytes(json).map_err(Error::from_boxed)?;
        // A file may carry the settings of its last training run, and they would cut or pad every prompt.
        inner.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        let missing = (0..bytes.len() as u32).filter(|&id| bytes[id as usize].is_empty()).collect();
        let longest_token = bytes.iter().map(|bytes| bytes.len()).max().unwrap_or(1);
        let added_tokens = inner.get_added_tokens_decoder().into_values().collect();
        Ok(Self { added_tokens, inner, bytes, is_special, missing, longest_token })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    pub fn encode_with_offsets(&self, text: &str, add_special_tokens: bool) -> Result<Encoded> {
        let encoding = self.inner.encode_char_offsets(text, add_special_tokens).map_err(Error::from_boxed)?;
        // Some tokenizers leave a token's leading space out of its range, so it starts where the last one ended.
        let starts = encoding.get_offsets().iter().scan(0, |last_end, &(start, end)| {
            let start = if start == end { *last_end } else { start.min(*last_end) };
            *last_end = end.max(*last_end);
            Some(start)
        });
        Ok(Encoded { offsets: starts.collect(), ids: encoding.get_ids().to_vec() })
    }

    /// Encodes as usual, except that an added token is plain text if one of `places` (ascending bytes) is inside it.
    pub fn encode_as_text_at(&self, text: &str, places: &[usize], add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut encoding = self.inner.encode(text, false).map_err(Error::from_boxed)?;
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut ids = Vec::new();
        // The run of text since the last genuine added token: where it starts in `ids` and in `text`.
        let (mut run, mut is_forged) = ((0, 0), false);
        let tokens = encoding.get_ids().iter().map(Some).zip(encoding.get_offsets().iter().copied());
        for (id, (start, end)) in tokens.chain([(None, (text.len(), text.len()))]) {
            let ends_run = id.is_none_or(|id| added.contains_key(id));
            if ends_run && places.get(places.partition_point(|&place| place <= start)).is_some_and(|&place| place < end)
            {
                is_forged = true;
                continue;
            }
            if ends_run && std::mem::take(&mut is_forged) {
                ids.truncate(run.0);
                ids.extend(self.encode_plain(&text[run.1..start]).map_err(Error::from_boxed)?);
            }
            ids.extend(id);
            run = if ends_run { (ids.len(), end) } else { run };
        }
        encoding = ids.into_iter().map(|id| (id, String::new(), (0, 0), None, 0)).collect();
        Ok(self.inner.post_process(encoding, None, add_special_tokens).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// The tokenizer's stages without the one that looks for added tokens.
    fn encode_plain(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut normalized = NormalizedString::from(text);
        self.inner.get_normalizer().map(|stage| stage.normalize(&mut normalized)).transpose()?;
        let mut pieces = PreTokenizedString::from(normalized);
        self.inner.get_pre_tokenizer().map(|stage| stage.pre_tokenize(&mut pieces)).transpose()?;
        pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    pub fn added_tokens(&self) -> &[AddedToken] {
        &self.added_tokens
    }

    /// A bound that is known without tokenizing.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        text.len() / self.longest_token
    }

    /// A start of `text` that has its first `count` tokens, found without tokenizing.
    pub fn enough_for<'a>(&self, text: &'a str, count: usize) -> &'a str {
        &text[..text.ceil_char_boundary((count + 2) * self.longest_token)]
    }

    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.inner.decode(ids, skip_special_tokens).map_err(Error::from_boxed)
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Empty for an id that has no token.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], |bytes| bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.is_special.get(id as usize) == Some(&true)
    }

    /// One more than the last id. A model's vocabulary is often padded beyond it.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn has_same_tokens(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }

    pub fn missing(&self) -> &[u32] {
        &self.missing
    }
}

/// With byte fallback, llguidance panics on a token that starts like `<0x41>` and is not one.
fn check_byte_tokens(spellings: &Value) -> Result<()> {
    let mut decoders = spellings["decoder"]["decoders"].as_array().into_iter().flatten();
    let vocabulary =
        spellings["model"]["vocab"].as_object().filter(|_| decoders.any(|one| one["type"] == "ByteFallback"));
    for token in vocabulary.into_iter().flat_map(|tokens| tokens.keys()) {
        let is_byte =
            |rest: &str| matches!(rest.as_bytes(), [a, b, b'>'] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit());
        ensure!(token.strip_prefix("<0x").is_none_or(is_byte), "the token {token:?} is no byte");
    }
    Ok(())
}
