//! Prevents special-token injection: text from a client is never tokenized as a special token.
//!
//! Before the template is rendered, a [`MARK`] is inserted into each occurrence of a special token in the client's
//! text. Afterwards the marks are removed, and their offsets tell the tokenizer which occurrences to encode as plain
//! text. Text without special tokens is not changed.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use crate::budget::reserve_ahead;
use crate::text::{Tokenizer, partial_match_len};

/// A Unicode noncharacter. Where a client's text contains it, it is escaped by doubling.
pub const MARK: char = '\u{fdd0}';

pub struct SpecialTokenGuard {
    tokenizer: Arc<Tokenizer>,
    is_disabled: bool,
}

impl SpecialTokenGuard {
    pub fn new(tokenizer: Arc<Tokenizer>, is_disabled: bool) -> Self {
        Self { tokenizer, is_disabled }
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

    fn mark_text(&self, text: &str, all_added: bool) -> String {
        let mut offsets = Vec::new();
        let trimmed = text.trim_end();
        for token in self.tokenizer.added_tokens().iter().filter(|token| all_added || token.special) {
            // If the text ends with a prefix of the token, what the template writes next could complete that token.
            let unfinished = Some(partial_match_len(trimmed, &token.content)).filter(|&length| length > 0);
            let starts = text.match_indices(&token.content).map(|(start, _)| start);
            let starts = starts.chain(unfinished.map(|length| trimmed.len() - length));
            offsets.extend(starts.map(|start| text.ceil_char_boundary(start + 1)));
        }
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
