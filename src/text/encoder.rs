//! Encodes text to token ids in little memory, and can be cancelled.
//!
//! The tokenizers crate runs each stage over the whole text, and allocates hundreds of bytes per byte of input. This
//! encoder gives the same tokens, but works depth first: each piece of text passes through all stages before the next
//! piece is split off.

use std::ops::Range;

use anyhow::{Error, Result};
use tokenizers::models::bpe::BPE;
use tokenizers::{Model, Token};

use super::added_tokens::AddedTokens;
use super::stages::{Rewrite, Stage};
use crate::budget::{extend, reserve, reserve_ahead};

/// The number of bytes that BPE or a Unicode normalizer processes at a time.
pub(super) const WINDOW: usize = 8 << 10;
/// Upper bounds on the bytes that the BPE model allocates for each byte of a word, and for each of the word's symbols
/// before any merge.
const BPE_BYTES_PER_BYTE: usize = 34;
const BPE_BYTES_PER_SYMBOL: usize = 96;

#[derive(Default)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// For each token, the index of the character at which it starts.
    pub offsets: Vec<usize>,
}

/// The normalizer, the pre-tokenizer and the BPE model. Encoding counts against the request's memory budget, and fails
/// once the client has disconnected.
pub struct Encoder {
    pub(super) stages: Vec<Stage>,
    pub(super) model: BPE,
    /// The ids that `add_special_tokens` puts before and after a prompt.
    pub(super) bos_eos: [Vec<u32>; 2],
    /// Always [`WINDOW`], except in tests.
    pub(super) window: usize,
    /// The smallest window in which BPE still gives the same tokens as for the whole word.
    pub(super) min_window: usize,
}

impl Encoder {
    pub fn encode_with_offsets(&self, text: &str, add_special: bool) -> Result<Encoded> {
        let mut encoded = self.run(text, &[], add_special, true)?;
        let (mut byte, mut characters) = (0, 0);
        for offset in &mut encoded.offsets {
            let start = text.floor_char_boundary(*offset).max(byte);
            characters += text[byte..start].chars().count();
            (byte, *offset) = (start, characters);
        }
        Ok(encoded)
    }

    /// Encodes `text`, but tokenizes an added token as plain text if one of `literal_offsets` lies strictly inside it.
    /// The offsets are in bytes and must be ascending.
    pub fn encode_with_literals(&self, text: &str, literal_offsets: &[usize], add_special: bool) -> Result<Vec<u32>> {
        Ok(self.run(text, literal_offsets, add_special, false)?.ids)
    }

    fn run(&self, text: &str, literal_offsets: &[usize], add_special: bool, with_offsets: bool) -> Result<Encoded> {
        let mut state = EncodeState { encoder: self, with_offsets, output: Encoded::default() };
        let [before, after] = self.bos_eos.each_ref().map(|ids| if add_special { &ids[..] } else { &[] });
        before.iter().try_for_each(|&id| state.push(id, 0))?;
        state.feed(
            &self.stages,
            Piece { text, literal_offsets, start: 0, first_char_len: text.ceil_char_boundary(1) },
        )?;
        after.iter().try_for_each(|&id| state.push(id, text.len()))?;
        state.output.ids.shrink_to_fit();
        Ok(state.output)
    }
}

/// A part of the text on its way through the stages.
#[derive(Clone, Copy)]
struct Piece<'a> {
    text: &'a str,
    /// Byte offsets at which added tokens are plain text. Subtract `start` to index `text`.
    literal_offsets: &'a [usize],
    start: usize,
    /// How many bytes of `text` derive from the prompt's first character. It is nonzero only if the piece starts the
    /// prompt, which Metaspace's `prepend_scheme = "first"` needs to know.
    first_char_len: usize,
}

impl Piece<'_> {
    fn literal_offsets_in(&self, range: Range<usize>) -> &[usize] {
        let later = &self.literal_offsets[self.literal_offsets.partition_point(|&at| at <= self.start + range.start)..];
        &later[..later.partition_point(|&at| at < self.start + range.end)]
    }
}

/// The state of one call to the encoder. Each stage records token offsets in bytes relative to its own piece, and its
/// caller maps them back to the enclosing piece.
struct EncodeState<'a> {
    encoder: &'a Encoder,
    with_offsets: bool,
    output: Encoded,
}

impl EncodeState<'_> {
    fn push(&mut self, id: u32, offset: usize) -> Result<()> {
        if self.with_offsets {
            extend(&mut self.output.offsets, &[offset])?;
        }
        Ok(extend(&mut self.output.ids, &[id])?)
    }

    /// Passes `piece` through `stages` and then through BPE.
    fn feed(&mut self, stages: &[Stage], piece: Piece) -> Result<()> {
        match stages {
            _ if piece.text.is_empty() => Ok(()),
            [] => self.encode_word(piece.text),
            [Stage::Added(tokens), rest @ ..] => self.find_added(tokens, rest, piece),
            [Stage::Rewrite(rewrite), rest @ ..] => self.rewrite(rewrite, rest, piece),
            [Stage::Split(split), rest @ ..] => split.run(piece.text, &mut |range| self.feed_range(rest, piece, range)),
        }
    }

    fn feed_range(&mut self, stages: &[Stage], piece: Piece, range: Range<usize>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let (first, start) = (self.output.offsets.len(), range.start);
        let (text, literal_offsets) = (&piece.text[range.clone()], piece.literal_offsets_in(range));
        let first_char_len = piece.first_char_len.saturating_sub(start);
        self.feed(stages, Piece { text, literal_offsets, start: piece.start + start, first_char_len })?;
        self.output.offsets[first..].iter_mut().for_each(|offset| *offset += start);
        Ok(())
    }

    fn find_added(&mut self, tokens: &AddedTokens, rest: &[Stage], piece: Piece) -> Result<()> {
        let mut end = 0;
        for (id, range) in tokens.find(piece.text, |range| !piece.literal_offsets_in(range).is_empty()) {
            self.feed_range(rest, piece, end..range.start)?;
            self.push(id, range.start)?;
            end = range.end;
        }
        self.feed_range(rest, piece, end..piece.text.len())
    }

    fn rewrite(&mut self, rewrite: &Rewrite, rest: &[Stage], piece: Piece) -> Result<()> {
        let needs_literals = rest.iter().any(|stage| matches!(stage, Stage::Added(_)));
        let mut old_literals =
            if needs_literals { piece.literal_offsets } else { &[] }.iter().map(|at| at - piece.start).peekable();
        // Copy on write: `copy` stays empty as long as the rewritten text is a prefix of the original.
        let (mut copy, mut length, mut literal_offsets, mut first_char_len) = (Vec::new(), 0, Vec::new(), 0);
        rewrite.run(piece.text, piece.first_char_len > 0, self.encoder.window, &mut |part| {
            let end = part.origin + if part.is_unchanged { part.text.len() } else { 0 };
            while let Some(at) = old_literals.next_if(|&at| at <= end) {
                extend(&mut literal_offsets, &[length + at.saturating_sub(part.origin)])?;
            }
            if part.origin < piece.first_char_len {
                first_char_len = length
                    + if part.is_unchanged { end.min(piece.first_char_len) - part.origin } else { part.text.len() };
            }
            if !(copy.is_empty() && part.is_unchanged && part.origin == length) {
                if copy.is_empty() {
                    reserve(&mut copy, piece.text.len() + part.text.len())?;
                    copy.extend_from_slice(&piece.text.as_bytes()[..length]);
                }
                extend(&mut copy, part.text.as_bytes())?;
            }
            length += part.text.len();
            Ok(())
        })?;
        let text = if copy.is_empty() { &piece.text[..length] } else { str::from_utf8(&copy)? };
        let first = self.output.offsets.len();
        self.feed(rest, Piece { text, literal_offsets: &literal_offsets, start: 0, first_char_len })?;

        // Running the rewrite again maps the token offsets back to the original text without an alignment table.
        if self.with_offsets && !copy.is_empty() {
            let (mut offsets, mut start) = (self.output.offsets[first..].iter_mut().peekable(), 0);
            rewrite.run(piece.text, piece.first_char_len > 0, self.encoder.window, &mut |part| {
                while let Some(offset) = offsets.next_if(|offset| **offset < start + part.text.len()) {
                    *offset = part.origin + if part.is_unchanged { offset.saturating_sub(start) } else { 0 };
                }
                start += part.text.len();
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Runs BPE over a word, in overlapping windows if the word is long.
    ///
    /// A sequence of tokens is the BPE encoding of a word if and only if every two adjacent tokens are the encoding of
    /// their own text. So a window may start at a token of the previous window, provided that its first token is that
    /// same token. If it is not, the word is encoded again from its start with windows twice as wide.
    fn encode_word(&mut self, word: &str) -> Result<()> {
        let &Encoder { ref model, window, min_window, .. } = self.encoder;
        let first = self.output.ids.len();
        let (mut start, mut expected, mut width) = (0_usize, None, window.max(min_window));
        loop {
            let text = &word[start..word.ceil_char_boundary(start.saturating_add(width))];
            let symbols = if model.byte_fallback { text.len() } else { text.chars().count() };
            reserve_ahead(text.len() * BPE_BYTES_PER_BYTE + symbols * BPE_BYTES_PER_SYMBOL)?;
            let tokens = model.tokenize(text).map_err(Error::from_boxed)?;
            let id_and_len = |token: &Token| (token.id, token.offsets.1 - token.offsets.0);
            let kept = if expected.is_some() && tokens.first().map(id_and_len) != expected {
                self.output.ids.truncate(first);
                self.output.offsets.truncate(first);
                (start, expected) = (0, None);
                None
            } else if start + text.len() == word.len() {
                Some(tokens.len())
            } else {
                // The offsets are wrong if the model dropped a character that it has no token for.
                let is_whole = tokens.last().is_some_and(|token| token.offsets.1 == text.len());
                let can_start = |at: usize| at > 0 && at <= text.len() * 3 / 4 && text.is_char_boundary(at);
                tokens.iter().rposition(|token| is_whole && can_start(token.offsets.0))
            };
            tokens[..kept.unwrap_or(0)].iter().try_for_each(|token| self.push(token.id, start + token.offsets.0))?;
            match kept.map(|kept| tokens.get(kept)) {
                Some(Some(next)) => (start, expected) = (start + next.offsets.0, Some(id_and_len(next))),
                Some(None) => return Ok(()),
                None => width *= 2,
            }
        }
    }
}
