//! Finds added tokens, such as `<|im_end|>`, in a text. They are matched as a whole and bypass BPE.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use tokenizers::AddedToken;

static WORD_CHARACTER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w").expect("it is a constant"));

type ByteRange = Range<usize>;

pub struct AddedTokens {
    /// Matches the content of any of the tokens, and prefers the longest.
    regex: Regex,
    tokens: HashMap<String, (u32, AddedToken)>,
    /// Whether special tokens are tokenized as plain text, as with transformers' `split_special_tokens`.
    split_special: bool,
}

impl AddedTokens {
    /// The keys of `tokens` are the strings to search for. Returns `None` if there is nothing to search for.
    pub fn new(tokens: HashMap<String, (u32, AddedToken)>, split_special: bool) -> Result<Option<Self>> {
        let mut contents: Vec<_> = tokens.keys().filter(|content| !content.is_empty()).collect();
        if contents.is_empty() {
            return Ok(None);
        }
        contents.sort_unstable_by_key(|content| Reverse(content.len()));
        let escaped: Vec<_> = contents.into_iter().map(|content| regex::escape(content)).collect();
        Ok(Some(Self { regex: Regex::new(&escaped.join("|"))?, tokens, split_special }))
    }

    /// Yields the id and the byte range of each added token in `text`. The range includes any whitespace that the token
    /// strips. A match is skipped, and so stays plain text, if `is_text` returns true for its range.
    pub fn find(&self, text: &str, is_text: impl Fn(ByteRange) -> bool) -> impl Iterator<Item = (u32, ByteRange)> {
        let is_word = |next: Option<char>| next.is_some_and(|c| WORD_CHARACTER.is_match(c.encode_utf8(&mut [0; 4])));
        let (mut last_end, mut whitespace_end) = (0, 0);
        self.regex.find_iter(text).filter_map(move |found| {
            let ((id, token), Range { mut start, mut end }) = (&self.tokens[found.as_str()], found.range());
            let is_in_word = || is_word(text[..start].chars().next_back()) || is_word(text[end..].chars().next());
            if (token.special && self.split_special) || (token.single_word && is_in_word()) || is_text(start..end) {
                return None;
            }
            if token.lstrip {
                start = last_end + text.get(last_end..start).map_or(0, |before| before.trim_end().len());
            }
            if token.rstrip {
                // A token may itself be whitespace. Resuming at `whitespace_end` keeps a long run of it from being
                // scanned again for each match.
                whitespace_end = text.len() - text[end.max(whitespace_end)..].trim_start().len();
                end = whitespace_end;
            }
            last_end = end;
            Some((*id, start..end))
        })
    }
}
