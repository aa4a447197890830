//! Prevents special-token injection: text from a client is never tokenized as a special token.
//!
//! Before the template is rendered, a [`MARK`] is inserted into each occurrence of a special token in the client's
//! text. Afterwards the marks are removed, and their offsets tell the tokenizer which occurrences to encode as plain
//! text. Text without special tokens is not changed.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;
use tokenizers::AddedToken;

use crate::budget::reserve_ahead;
use crate::text::Tokenizer;

/// A Unicode noncharacter. Where a client's text contains it, it is escaped by doubling.
pub const MARK: char = '\u{fdd0}';

/// Whether a template trims this character. Python's whitespace is Unicode's, and four separators.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

/// Gemma has added tokens for runs of whitespace. They control nothing, and a mark would keep a template from trimming.
fn is_guarded(token: &AddedToken, all_added: bool) -> bool {
    token.special || (all_added && !token.content.chars().all(is_space))
}

pub struct SpecialTokenGuard {
    tokenizer: Arc<Tokenizer>,
    is_disabled: bool,
    /// For each byte, whether a token that may be guarded starts with it.
    starts_token: [bool; 256],
}

impl SpecialTokenGuard {
    pub fn new(tokenizer: Arc<Tokenizer>, is_disabled: bool) -> Self {
        let mut starts_token = [false; 256];
        let tokens = tokenizer.added_tokens().iter().filter(|token| is_guarded(token, true));
        tokens.filter_map(|token| token.content.bytes().next()).for_each(|byte| starts_token[usize::from(byte)] = true);
        Self { tokenizer, is_disabled, starts_token }
    }

    /// Marks the special tokens in every string and key.
    pub fn mark(&self, value: Value) -> Value {
        self.mark_value(value, false)
    }

    /// Marks a message. A tool's result is untrusted, so all added tokens in it are marked, not only the special ones.
    pub fn mark_message(&self, message: Value) -> Value {
        let is_tool_result = message["role"] == "tool";
        self.mark_value(message, is_tool_result)
    }

    /// Marks all added tokens, in text that is not part of a conversation.
    pub fn mark_plain(&self, text: &str) -> String {
        self.mark_text(text, true)
    }

    fn mark_value(&self, value: Value, all_added: bool) -> Value {
        match value {
            _ if self.is_disabled => value,
            Value::String(text) => self.mark_text(&text, all_added).into(),
            Value::Array(items) => items.into_iter().map(|item| self.mark_value(item, all_added)).collect(),
            Value::Object(entries) => entries
                .into_iter()
                .map(|(key, item)| (self.mark_text(&key, all_added), self.mark_value(item, all_added)))
                .collect(),
            _ => value,
        }
    }

    /// A tokenizer can have thousands of added tokens, so each position narrows their sorted list byte by byte.
    fn mark_text(&self, text: &str, all_added: bool) -> String {
        let is_guarded = |token: &AddedToken| is_guarded(token, all_added);
        let (tokens, trimmed) = (self.tokenizer.added_tokens(), text.trim_end_matches(is_space));
        let starts = text.char_indices().map(|(start, _)| start);
        let starts = starts.filter(|&start| self.starts_token[usize::from(text.as_bytes()[start])]);
        let starts = starts.filter(|&start| {
            let mut candidates = tokens;
            for (index, byte) in text[start..].bytes().enumerate() {
                let byte_of = |token: &AddedToken| token.content.as_bytes().get(index).copied();
                candidates = &candidates[candidates.partition_point(|token| byte_of(token) < Some(byte))..];
                candidates = &candidates[..candidates.partition_point(|token| byte_of(token) == Some(byte))];
                let Some(shortest) = candidates.first() else { break };
                // If the text ends with a prefix of a token, what the template writes next could complete that token.
                if (shortest.content.len() == index + 1 && is_guarded(shortest))
                    || (start + index + 1 == trimmed.len() && candidates.iter().any(is_guarded))
                {
                    return true;
                }
            }
            false
        });
        let mut offsets: Vec<_> = starts.map(|start| text.ceil_char_boundary(start + 1)).collect();
        offsets.extend(text.match_indices(MARK).map(|(at, _)| at));
        offsets.sort_unstable();
        offsets.dedup();
        let (mut marked, mut copied) = (String::with_capacity(text.len()), 0);
        for offset in offsets {
            marked += &text[copied..offset];
            marked.push(MARK);
            copied = offset;
        }
        marked + &text[copied..]
    }

    /// Removes the marks and tokenizes the text. A token that contained a mark is encoded as plain text.
    pub fn encode(&self, marked: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let marks = if self.is_disabled { 0 } else { marked.matches(MARK).count() };
        if marks == 0 {
            return self.tokenizer.encode(marked, add_special_tokens);
        }
        reserve_ahead(marked.len() + marks * size_of::<usize>())?;
        let (mut text, mut offsets) = (String::with_capacity(marked.len()), Vec::with_capacity(marks));
        let mut characters = marked.chars().peekable();
        while let Some(character) = characters.next() {
            if character == MARK {
                offsets.push(text.len());
            }
            if character != MARK || characters.next_if_eq(&MARK).is_some() {
                text.push(character);
            }
        }
        self.tokenizer.encoder().encode_with_literals(&text, &offsets, add_special_tokens)
    }
}
