//! The patterns by which a tokenizer splits and replaces text.
//!
//! The tokenizers crate's backtracking regex engine gives up on a run of a million characters, and then silently
//! reports no further matches. Here the common patterns run on the linear-time `regex` crate instead. Other patterns
//! still use the backtracking engine, but giving up is an error.

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Error, Result, bail, ensure};
use regex::Regex;
use serde_json::Value;
use tokenizers::utils::SysRegex;

use crate::budget::reserve_ahead;

/// The ending of GPT-2's split regex and its descendants: a run of whitespace leaves its last character to the next
/// word. The `regex` crate has no lookahead, so `linear_matches` applies this rule itself.
const WHITESPACE_RULE: &str = r"|\s+(?!\S)|\s+";
/// The maximum number of entries on the backtracking engine's stack, and the peak bytes per entry while the stack
/// grows.
const MAX_STACK_ENTRIES: usize = 1 << 20;
const STACK_ENTRY_BYTES: usize = 128;

/// Detects syntax that needs the backtracking engine: the `regex` crate would interpret it differently (possessive
/// repetition, for example), or it depends on the text before the match.
static BACKTRACKING_SYNTAX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"([?*+]|[0-9,]\})\+|\\[AbB<>]|(^|[^\[])\^").expect("it is a constant"));

pub enum Pattern {
    Literal(String),
    Digit,
    Linear {
        regex: Regex,
        /// If the pattern ends with [`WHITESPACE_RULE`], the alternatives that precede the rule, anchored at the start.
        leading: Option<Regex>,
    },
    Backtracking {
        regex: Box<SysRegex>,
        /// `regex` with the end of the text as another alternative. If no match of this one reaches the end, the engine
        /// has given up.
        or_end: Box<SysRegex>,
    },
}

impl Pattern {
    pub fn from_json(json: &Value) -> Result<Self> {
        match (json["String"].as_str(), json["Regex"].as_str()) {
            (Some(text), _) => Ok(Self::Literal(text.into())),
            (_, Some(source)) => Self::regex(source),
            _ => bail!("{json} is no pattern"),
        }
    }

    /// `^` and `$` match at every line, as they do in Oniguruma, the engine for which tokenizers' patterns are written.
    pub fn regex(source: &str) -> Result<Self> {
        let linear = |source: String| Regex::new(&format!("(?m){source}")).ok();
        let try_linear = || match source.strip_suffix(WHITESPACE_RULE) {
            _ if BACKTRACKING_SYNTAX.is_match(source) => None,
            Some(start) => Some((linear(format!(r"{start}|\s+"))?, Some(linear(format!(r"\A(?:{start})"))?))),
            None => Some((linear(source.into())?, None)),
        };
        if let Some((regex, leading)) = try_linear() {
            return Ok(Self::Linear { regex, leading });
        }
        let backtracking =
            |source: String| SysRegex::new(&format!("(?m){source}")).map(Box::new).map_err(Error::from_boxed);
        Ok(Self::Backtracking { regex: backtracking(source.into())?, or_end: backtracking(format!(r"{source}|\z"))? })
    }

    /// Calls `visit` in order for each match (with `true`) and for each gap between matches (with `false`).
    pub fn scan(&self, text: &str, visit: &mut dyn FnMut(Range<usize>, bool) -> Result<()>) -> Result<()> {
        let stack_entries =
            if let Self::Backtracking { .. } = self { (2 * text.len()).min(MAX_STACK_ENTRIES) } else { 0 };
        reserve_ahead(stack_entries * STACK_ENTRY_BYTES)?;
        let mut last_end = 0;
        let mut found = |(start, end): (usize, usize)| {
            if last_end < start {
                visit(last_end..start, false)?;
            }
            last_end = end;
            visit(start..end, true)
        };
        let span = |(start, matched): (usize, &str)| (start, start + matched.len());
        match self {
            Self::Literal(literal) => text.match_indices(literal).map(span).try_for_each(found)?,
            Self::Digit => text.match_indices(char::is_numeric).map(span).try_for_each(found)?,
            Self::Linear { regex, leading } => linear_matches(regex, leading.as_ref(), text).try_for_each(found)?,
            Self::Backtracking { regex, or_end } => {
                regex.find_iter(text).try_for_each(&mut found)?;
                ensure!(
                    last_end == text.len() || or_end.find_iter(text).any(|(_, end)| end == text.len()),
                    "the text has a run of similar characters that is too long for this tokenizer's pattern"
                );
            }
        }
        if last_end < text.len() { visit(last_end..text.len(), false) } else { Ok(()) }
    }
}

/// The start and end of each match of `regex`. With `leading`, it also applies [`WHITESPACE_RULE`].
fn linear_matches(regex: &Regex, leading: Option<&Regex>, text: &str) -> impl Iterator<Item = (usize, usize)> {
    let mut last_end = None;
    std::iter::from_fn(move || {
        let mut found = regex.find_at(text, last_end.unwrap_or(0))?;
        // Skip an empty match that is adjacent to the previous match.
        if Some(found.end()) == last_end {
            found = regex.find_at(text, found.end() + text[found.end()..].chars().next()?.len_utf8())?;
        }
        let (start, mut end) = (found.start(), found.end());
        if let Some((last, character)) = found.as_str().char_indices().next_back()
            && character.is_whitespace()
            && last > 0
            && end < text.len()
            && leading.is_some_and(|leading| !leading.is_match(&text[start..]))
        {
            end = start + last;
        }
        last_end = Some(end);
        Some((start, end))
    })
}
