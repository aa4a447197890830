//! The normalizer and the pre-tokenizer, as a list of stages that text passes through before BPE.

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Error, Result};
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::normalizer::Range::Normalized;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{
    NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper, SplitDelimiterBehavior as Behavior,
};

use super::added_tokens::AddedTokens;
use super::pattern::Pattern;
use crate::budget::reserve_ahead;

const GPT2_SPLIT_REGEX: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// Upper bounds on the bytes that the tokenizers crate allocates per byte of text: for NFC, which can triple a text's
/// length; for other normalizers, of which NFKC can make it 11 times as long; and for a pre-tokenizer.
const NFC_SCRATCH: usize = 256;
const NORMALIZER_SCRATCH: usize = 1024;
const PRE_TOKENIZER_SCRATCH: usize = 1024;

/// GPT-2's `bytes_to_unicode` table: the character that stands for each byte in a byte-level vocabulary. Visible
/// Latin-1 characters stand for themselves, and the other bytes get the characters from U+0100 on.
pub static BYTES_TO_UNICODE: LazyLock<[String; 256]> = LazyLock::new(|| {
    let mut substitutes = '\u{100}'..;
    std::array::from_fn(|byte| match char::from(byte as u8) {
        visible @ ('!'..='~' | '¡'..='¬' | '®'..='ÿ') => visible.into(),
        _ => substitutes.next().into_iter().collect(),
    })
});

/// Matches a character that no Unicode normal form composes or reorders with the preceding one. Text can be cut before
/// such a character and normalized in parts.
static STARTER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[^\p{M}\p{Hangul}\x{ff9e}\x{ff9f}]|[\x{ac00}-\x{d7a3}]").expect("it is a constant"));

pub enum Stage {
    Added(AddedTokens),
    Rewrite(Rewrite),
    Split(Split),
}

pub enum Rewrite {
    Prefix {
        text: String,
        unless_present: bool,
        only_first: bool,
    },
    Replace(Pattern, String),
    /// Maps each byte through [`BYTES_TO_UNICODE`].
    Bytes,
    /// Any other normalizer, which the tokenizers crate runs.
    Other(NormalizerWrapper),
}

pub enum Split {
    Pattern {
        pattern: Pattern,
        behavior: Behavior,
        invert: bool,
    },
    /// Any other pre-tokenizer, which the tokenizers crate runs.
    Other(PreTokenizerWrapper),
}

/// A contiguous part of a [`Rewrite`]'s output.
pub struct Part<'a> {
    pub text: &'a str,
    /// The byte offset in the input from which this part derives.
    pub origin: usize,
    /// Whether `text` is a verbatim copy of the input at `origin`.
    pub is_unchanged: bool,
}

type PartVisitor<'a> = &'a mut dyn FnMut(Part) -> Result<()>;

/// Flattens nested `Sequence`s into their steps. `key` is the field that holds a sequence's steps.
fn flatten<'a>(json: &'a Value, key: &str) -> Vec<&'a Value> {
    match json[key].as_array() {
        Some(steps) => steps.iter().flat_map(|step| flatten(step, key)).collect(),
        None => Vec::from_iter(Some(json).filter(|json| !json.is_null())),
    }
}

pub fn prefix(text: impl Into<String>, unless_present: bool, only_first: bool) -> Stage {
    Stage::Rewrite(Rewrite::Prefix { text: text.into(), unless_present, only_first })
}

fn split(pattern: Pattern, behavior: Behavior) -> Stage {
    Stage::Split(Split::Pattern { pattern, behavior, invert: false })
}

pub fn read_normalizer(json: &Value) -> Result<Vec<Stage>> {
    let read = |step: &Value| {
        Ok(match NormalizerWrapper::deserialize(step)? {
            NormalizerWrapper::Prepend(step) => prefix(step.prepend, false, false),
            NormalizerWrapper::Replace(replace) => {
                Stage::Rewrite(Rewrite::Replace(Pattern::from_json(&step["pattern"])?, replace.content))
            }
            NormalizerWrapper::ByteLevel(_) => Stage::Rewrite(Rewrite::Bytes),
            other => Stage::Rewrite(Rewrite::Other(other)),
        })
    };
    flatten(json, "normalizers").into_iter().map(read).collect()
}

pub fn read_pre_tokenizer(json: &Value) -> Result<Vec<Stage>> {
    let mut stages = Vec::new();
    for json in flatten(json, "pretokenizers") {
        match PreTokenizerWrapper::deserialize(json)? {
            PreTokenizerWrapper::Split(step) => {
                let pattern = Pattern::from_json(&json["pattern"])?;
                stages.push(Stage::Split(Split::Pattern { pattern, behavior: step.behavior, invert: step.invert }));
            }
            PreTokenizerWrapper::Digits(step) => {
                let behavior = if step.individual_digits { Behavior::Isolated } else { Behavior::Contiguous };
                stages.push(split(Pattern::Digit, behavior));
            }
            PreTokenizerWrapper::ByteLevel(step) => {
                stages.extend(step.add_prefix_space.then(|| prefix(" ", true, false)));
                if step.use_regex {
                    stages.push(split(Pattern::regex(GPT2_SPLIT_REGEX)?, Behavior::Isolated));
                }
                stages.push(Stage::Rewrite(Rewrite::Bytes));
            }
            PreTokenizerWrapper::Metaspace(step) => {
                let (space, scheme) = (step.get_replacement(), step.prepend_scheme);
                stages.push(Stage::Rewrite(Rewrite::Replace(Pattern::Literal(" ".into()), space.into())));
                let only_first = scheme == PrependScheme::First;
                stages.extend((scheme != PrependScheme::Never).then(|| prefix(space, true, only_first)));
                stages.extend(step.split.then(|| split(Pattern::Literal(space.into()), Behavior::MergedWithNext)));
            }
            other => stages.push(Stage::Split(Split::Other(other))),
        }
    }
    Ok(stages)
}

impl Rewrite {
    /// Calls `visit` for each part of the rewritten text, in order. `is_first` says whether `text` starts the prompt.
    pub fn run(&self, text: &str, is_first: bool, window: usize, visit: PartVisitor) -> Result<()> {
        let unchanged = |range: Range<usize>| Part { origin: range.start, text: &text[range], is_unchanged: true };
        match self {
            Self::Prefix { text: prefix, unless_present, only_first } => {
                if (is_first || !only_first) && !(*unless_present && text.starts_with(prefix)) {
                    visit(Part { text: prefix, origin: 0, is_unchanged: false })?;
                }
                visit(unchanged(0..text.len()))
            }
            Self::Replace(pattern, content) => pattern.scan(text, &mut |range, is_match| match is_match {
                true => visit(Part { text: content, origin: range.start, is_unchanged: false }),
                false => visit(unchanged(range)),
            }),
            Self::Bytes => {
                let (symbols, mut start) = (&*BYTES_TO_UNICODE, 0);
                for (origin, byte) in text.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_graphic()) {
                    if start < origin {
                        visit(unchanged(start..origin))?;
                    }
                    visit(Part { text: &symbols[byte as usize], origin, is_unchanged: false })?;
                    start = origin + 1;
                }
                visit(unchanged(start..text.len()))
            }
            Self::Other(normalizer) => {
                use NormalizerWrapper::{Lowercase, NFC, NFD, NFKC, NFKD};
                let is_normal_form = matches!(normalizer, NFC(_) | NFD(_) | NFKC(_) | NFKD(_));
                let is_local = is_normal_form || matches!(normalizer, Lowercase(_));
                let mut start = 0;
                while start < text.len() {
                    let cut = is_local.then(|| STARTER.find_at(text, text.ceil_char_boundary(start + window)));
                    let old = &text[start..cut.flatten().map_or(text.len(), |starter| starter.start())];
                    if is_normal_form && old.is_ascii() {
                        visit(unchanged(start..start + old.len()))?;
                    } else {
                        let scratch =
                            old.len() * if let NFC(_) = normalizer { NFC_SCRATCH } else { NORMALIZER_SCRATCH };
                        reserve_ahead(scratch)?;
                        normalize(normalizer, old, &mut |part| visit(Part { origin: start + part.origin, ..part }))?;
                    }
                    start += old.len();
                }
                Ok(())
            }
        }
    }
}

fn normalize(normalizer: &NormalizerWrapper, old: &str, visit: PartVisitor) -> Result<()> {
    let mut new = NormalizedString::from(old);
    normalizer.normalize(&mut new).map_err(Error::from_boxed)?;
    if new.get() == old {
        return visit(Part { text: old, origin: 0, is_unchanged: true });
    }
    new.get().match_indices(|_| true).try_for_each(|(at, text)| {
        let origin = new.convert_offsets(Normalized(at..at + text.len())).map_or(0, |range| range.start);
        visit(Part { text, origin, is_unchanged: false })
    })
}

impl Split {
    /// Calls `visit` with the byte range of each piece, in order. Some ranges may be empty.
    pub fn run(&self, text: &str, visit: &mut dyn FnMut(Range<usize>) -> Result<()>) -> Result<()> {
        match self {
            Self::Pattern { pattern, behavior, invert } => {
                let (mut piece, mut follows_match) = (0..0, false);
                pattern.scan(text, &mut |range, is_match| {
                    let is_match = is_match != *invert;
                    let joins = match behavior {
                        Behavior::Removed if is_match => return Ok(()),
                        Behavior::Removed | Behavior::Isolated => false,
                        Behavior::MergedWithPrevious => is_match && !follows_match,
                        Behavior::MergedWithNext => !is_match && follows_match,
                        Behavior::Contiguous => is_match == follows_match,
                    };
                    follows_match = is_match;
                    if joins {
                        piece.end = range.end;
                        return Ok(());
                    }
                    visit(std::mem::replace(&mut piece, range))
                })?;
                visit(piece)
            }
            Self::Other(pre_tokenizer) => {
                reserve_ahead(text.len() * PRE_TOKENIZER_SCRATCH)?;
                let mut pieces = PreTokenizedString::from(text);
                pre_tokenizer.pre_tokenize(&mut pieces).map_err(Error::from_boxed)?;
                let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte);
                pieces.into_iter().try_for_each(|(_, (start, end), _)| visit(start..end))
            }
        }
    }
}
