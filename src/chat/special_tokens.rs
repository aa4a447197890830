//! Prevents special-token injection: text from a client is never tokenized as a token that structures a
//! conversation.
//!
//! Before the template is rendered, a [`MARK`] is inserted into each occurrence of a special token in the client's
//! text. Afterwards the marks are removed, and their offsets tell the tokenizer which occurrences to encode as plain
//! text. Text without special tokens is not changed.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::conversation::{Message, Role};
use crate::budget::reserve_ahead;
use crate::text::Tokenizer;

/// A Unicode noncharacter. Where a client's text contains it, it is escaped by doubling.
pub const MARK: char = '\u{fdd0}';

/// Marking the special tokens in a text and inserting it into a prompt takes up to this many times the text's size.
pub const MARKING_MEMORY_FACTOR: usize = 8;

/// Whether a template trims this character. Python's whitespace is Unicode's, and four separators.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

/// Gemma has added tokens for runs of whitespace. They control nothing, and a mark would keep a template from trimming.
fn is_blank(token: &str) -> bool {
    token.chars().all(is_space)
}

/// What is marked in a text.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    /// The tokens that structure a conversation.
    Structural,
    /// Also each lone character with which one of those starts, since the template may delete what follows it.
    FirstCharacters,
    AllAdded,
}

pub struct SpecialTokenGuard {
    tokenizer: Arc<Tokenizer>,
    /// The tokens that structure a conversation although the tokenizer does not call them special.
    structural: HashSet<String>,
    is_disabled: bool,
    /// For each byte, whether an added token starts with it.
    starts_token: [bool; 256],
    /// The characters with which the special and the structural tokens start.
    first_characters: HashSet<char>,
}

impl SpecialTokenGuard {
    pub fn new(tokenizer: Arc<Tokenizer>, structural_ids: &[u32], is_disabled: bool) -> Self {
        let mut starts_token = [false; 256];
        let texts = || tokenizer.added_tokens().iter().map(|token| &token.content).filter(|text| !is_blank(text));
        texts().filter_map(|text| text.bytes().next()).for_each(|byte| starts_token[usize::from(byte)] = true);
        let is_structural = |text: &&String| tokenizer.id(text).is_some_and(|id| structural_ids.contains(&id));
        let structural: HashSet<_> = texts().filter(is_structural).cloned().collect();
        let special = tokenizer.added_tokens().iter().filter(|token| token.special).map(|token| &token.content);
        let first_characters = special.chain(&structural).filter_map(|text| text.chars().next()).collect();
        Self { tokenizer, structural, is_disabled, starts_token, first_characters }
    }

    /// Marks the structural tokens in every string and key.
    pub fn mark(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.mark_text(&text, Extent::Structural).into(),
            Value::Array(items) => items.into_iter().map(|item| self.mark(item)).collect(),
            Value::Object(entries) => self.mark_entries(entries).into(),
            _ => value,
        }
    }

    fn mark_entries(&self, entries: Map<String, Value>) -> Map<String, Value> {
        entries.into_iter().map(|(key, item)| (self.mark_text(&key, Extent::Structural), self.mark(item))).collect()
    }

    /// Marks a message. A tool's result is untrusted, so all added tokens in it are marked. Templates delete their own
    /// switches from a system message, as SmolLM3's does with `/think`.
    pub fn mark_message(&self, message: &mut Message) {
        let Message { role, content, name, reasoning, tool_calls, tool_call_id } = message;
        let extent = match role {
            Role::System => Extent::FirstCharacters,
            Role::User | Role::Assistant => Extent::Structural,
            Role::Tool => Extent::AllAdded,
        };
        let mark = |text: &mut String| *text = self.mark_text(text, extent);
        [name, reasoning, tool_call_id].into_iter().flatten().chain([content]).for_each(mark);
        for call in tool_calls {
            [&mut call.id, &mut call.name].into_iter().for_each(mark);
            call.arguments = self.mark_entries(std::mem::take(&mut call.arguments));
        }
    }

    /// Estimates what marking adds to a copy of a message. Only a system message can need a mark for each character.
    pub fn mark_bytes(&self, message: &Message) -> usize {
        let starts = message.content.bytes().filter(|&byte| self.starts_token[usize::from(byte)]);
        if message.role == Role::System { starts.count() * (MARK.len_utf8() + size_of::<usize>() / 2) } else { 0 }
    }

    /// Makes the first `count` occurrences of a token in a marked text that token again.
    pub fn unmark(&self, marked: &str, token: &str, count: usize) -> String {
        marked.replacen(&self.mark_text(token, Extent::Structural), token, count)
    }

    /// Marks all added tokens, in text that is not part of a conversation.
    pub fn mark_plain(&self, text: &str) -> String {
        self.mark_text(text, Extent::AllAdded)
    }

    /// A tokenizer can have thousands of added tokens, so each position narrows their sorted list byte by byte.
    fn mark_text(&self, text: &str, extent: Extent) -> String {
        if self.is_disabled {
            return text.into();
        }
        let is_guarded = |token: &AddedToken| match extent {
            Extent::AllAdded => token.special || !is_blank(&token.content),
            _ => token.special || self.structural.contains(&token.content),
        };
        let (tokens, trimmed) = (self.tokenizer.added_tokens(), text.trim_end_matches(is_space));
        let starts = text.char_indices().map(|(start, _)| start);
        let starts = starts.filter(|&start| self.starts_token[usize::from(text.as_bytes()[start])]);
        let starts = starts.filter(|&start| {
            let (mut candidates, mut is_other_token) = (tokens, false);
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
                is_other_token |= shortest.content.len() == index + 1;
            }
            let could_start = || text[start..].starts_with(|first| self.first_characters.contains(&first));
            extent == Extent::FirstCharacters && !is_other_token && could_start()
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
        let (text, offsets) = remove_marks(marked, marks);
        self.tokenizer.encoder().encode_with_literals(&text, &offsets, add_special_tokens)
    }

    /// Tokenizes a text in which all added tokens are plain text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        reserve_ahead(MARKING_MEMORY_FACTOR * text.len())?;
        self.encode(&self.mark_plain(text), false)
    }

    /// The text as the client wrote it.
    pub fn plain(&self, marked: &str) -> String {
        if self.is_disabled { marked.into() } else { remove_marks(marked, 0).0 }
    }
}

/// Returns the text without its marks, and their offsets in it, of which there are about `marks`.
fn remove_marks(marked: &str, marks: usize) -> (String, Vec<usize>) {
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
    (text, offsets)
}
