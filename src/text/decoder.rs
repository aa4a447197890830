//! Decodes token ids to text. The result equals that of the tokenizers crate, but the common decoders need far less
//! memory, because they do not keep a string for each token.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Error, Result};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::{AddedVocabulary, Decoder as _, DecoderWrapper, Model};

use super::stages::BYTES_TO_UNICODE;
use crate::budget::{extend, reserve, reserve_ahead};

const REPLACEMENT: &[u8] = "\u{fffd}".as_bytes();
/// Upper bounds on the bytes that the tokenizers crate's decoders allocate for each token, and for each byte of text.
const SCRATCH_PER_TOKEN: usize = 256;
const SCRATCH_PER_BYTE: usize = 32;

/// The inverse of [`BYTES_TO_UNICODE`].
static UNICODE_TO_BYTES: LazyLock<HashMap<char, u8>> =
    LazyLock::new(|| BYTES_TO_UNICODE.iter().flat_map(|symbol| symbol.chars()).zip(0..=u8::MAX).collect());

/// The tables in which a decoder looks up ids.
pub struct Vocabulary<'a> {
    pub model: &'a BPE,
    pub added: &'a AddedVocabulary,
    /// The bytes of each token, indexed by id.
    pub bytes: &'a [Box<[u8]>],
}

pub enum Decoder {
    ByteLevel,
    /// In a token, `space` (usually `▁`) stands for a space and `<0x41>` for a byte. Up to `stripped` spaces are
    /// removed from the start of the text.
    SentencePiece {
        space: String,
        stripped: u64,
    },
    /// Any other decoder, which the tokenizers crate runs.
    Other(DecoderWrapper),
}

impl Decoder {
    pub fn from_json(json: &Value) -> Result<Self> {
        let sentence_piece = || {
            let [replace, bytes, fuse, rest @ ..] = &json["decoders"].as_array()?[..] else { return None };
            let stripped = match rest {
                [] => 0,
                [strip] if strip["content"] == " " && strip["stop"] == 0 => strip["start"].as_u64()?,
                _ => return None,
            };
            let space = replace["pattern"]["String"].as_str()?.into();
            (replace["content"] == " " && bytes["type"] == "ByteFallback" && fuse["type"] == "Fuse")
                .then_some(Self::SentencePiece { space, stripped })
        };
        Ok(match DecoderWrapper::deserialize(json)? {
            DecoderWrapper::ByteLevel(_) => Self::ByteLevel,
            other => sentence_piece().unwrap_or(Self::Other(other)),
        })
    }

    /// The text of an added token, such as Gemma's `▁▁`.
    pub fn added_text(&self, content: &str) -> String {
        match self {
            Self::SentencePiece { space, .. } => content.replace(space, " "),
            _ => content.into(),
        }
    }

    pub fn decode(&self, vocabulary: Vocabulary, ids: &[u32], skip_special: bool) -> Result<String> {
        let Vocabulary { model, added, bytes } = vocabulary;
        let bytes_of = |id: u32| bytes.get(id as usize).map_or(&[][..], |bytes| bytes);
        let token_of = |id: u32| {
            let token = added.simple_id_to_token(id).or_else(|| model.id_to_token(id));
            token.filter(|token| !(skip_special && added.is_special_token(token)))
        };
        let tokens = ids.iter().filter_map(|&id| token_of(id));
        let length = ids.iter().map(|&id| bytes_of(id).len()).sum();
        let mut text = Vec::new();
        reserve(&mut text, length)?;
        match self {
            Self::ByteLevel => {
                for &id in ids {
                    if !added.get_added_tokens_decoder().contains_key(&id) {
                        extend(&mut text, bytes_of(id))?;
                    } else if let Some(token) = token_of(id) {
                        let bytes: Option<Vec<u8>> = token.chars().map(|c| UNICODE_TO_BYTES.get(&c).copied()).collect();
                        extend(&mut text, bytes.as_deref().unwrap_or(token.as_bytes()))?;
                    }
                }
                String::from_utf8(text).or_else(|error| replace_invalid(error.as_bytes()))
            }
            Self::SentencePiece { space, stripped } => {
                let mut run_start = 0;
                // The extra empty token makes the loop validate a final run of byte tokens too.
                for token in tokens.chain([String::new()]) {
                    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                    if let Some(byte) = digits.filter(|d| d.len() == 2).and_then(|d| u8::from_str_radix(d, 16).ok()) {
                        extend(&mut text, &[byte])?;
                        continue;
                    }
                    // If a run of byte tokens is not valid UTF-8 as a whole, each of its bytes becomes U+FFFD.
                    if str::from_utf8(&text[run_start..]).is_err() {
                        let count = text.drain(run_start..).len();
                        (0..count).try_for_each(|_| extend(&mut text, REPLACEMENT))?;
                    }
                    extend(&mut text, token.replace(space, " ").as_bytes())?;
                    run_start = text.len();
                }
                text.drain(..text.iter().take(*stripped as usize).take_while(|&&byte| byte == b' ').count());
                Ok(String::from_utf8(text)?)
            }
            Self::Other(decoder) => {
                reserve_ahead(ids.len() * SCRATCH_PER_TOKEN + length * SCRATCH_PER_BYTE)?;
                decoder.decode(tokens.collect()).map_err(Error::from_boxed)
            }
        }
    }
}

/// Like `String::from_utf8_lossy`, but reserves its memory in the request's budget.
fn replace_invalid(bytes: &[u8]) -> Result<String> {
    let parts = || {
        let ending = |invalid: &[u8]| if invalid.is_empty() { &[] } else { REPLACEMENT };
        bytes.utf8_chunks().flat_map(move |chunk| [chunk.valid().as_bytes(), ending(chunk.invalid())])
    };
    let mut text = Vec::new();
    reserve(&mut text, parts().map(<[u8]>::len).sum())?;
    parts().for_each(|part| text.extend_from_slice(part));
    Ok(String::from_utf8(text)?)
}
