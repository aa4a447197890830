//! Predicts a request's tokens from its saved response: from their ids, their names in logprobs, or else the text.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::record::Record;
use crate::engine::{FinishReason, Prediction};
use crate::sampling::SamplingContext;
use crate::text::Tokenizer;

/// The strings that the model writes.
const TEXTS: [&str; 6] = ["text", "content", "reasoning", "reasoning_content", "thinking", "arguments"];
/// Stands for a saved token that the vocabulary lacks.
const UNKNOWN_ID: u32 = u32::MAX;
/// A model may split a text into other tokens than the tokenizer does, so few are predicted from text at a time.
const MAX_TOKENS_FROM_TEXT: usize = 64;
const MAX_BYTES_FROM_TEXT: usize = 16 * MAX_TOKENS_FROM_TEXT;
/// A text that follows a tag is taken to have begun once the output ends with this much of it.
const MIN_MATCH_BYTES: usize = 12;
/// An upper bound on the tokens of the tags around one text, which a response does not show.
const TAG_TOKENS: usize = 256;

pub struct Vocabulary {
    pub tokenizer: Arc<Tokenizer>,
    size: u32,
    by_bytes: HashMap<Box<[u8]>, u32>,
}

impl Vocabulary {
    pub fn new(context: &SamplingContext) -> Self {
        let (tokenizer, size) = (Arc::clone(&context.tokenizer), context.vocab_size as u32);
        Self { by_bytes: (0..size).map(|id| (tokenizer.bytes(id).into(), id)).collect(), tokenizer, size }
    }

    /// The id of a token that is given as a number, or by its name in logprobs.
    fn id(&self, token: &Value) -> u32 {
        let by_name = |name: &str| match name.split_once(':') {
            Some(("token_id", id)) => id.parse().ok(),
            Some(("bytes", escaped)) => self.by_bytes.get(&*hex::decode(escaped.replace("\\x", "")).ok()?).copied(),
            _ => self.by_bytes.get(name.as_bytes()).copied(),
        };
        let name = token.as_str().or(token["token"].as_str());
        let id = name.map_or_else(|| token.as_u64()?.try_into().ok(), by_name);
        id.filter(|&id| id < self.size).unwrap_or(UNKNOWN_ID)
    }
}

struct Choice {
    ids: Option<Vec<u32>>,
    /// The reasoning, the content and the arguments of calls.
    texts: Vec<String>,
    /// The output is ended if it gets longer than this.
    max_tokens: usize,
    is_aborted: bool,
}

pub struct Expected {
    vocabulary: Arc<Vocabulary>,
    choices: Vec<Choice>,
    /// Whether a choice was ended early, because it had left the saved one.
    pub has_cut: AtomicBool,
}

/// Adds the reasoning, the content and the arguments of calls within `value`, which is the field `name`.
fn collect_texts(name: &str, value: &Value, texts: &mut Vec<String>) {
    match value {
        Value::String(text) if TEXTS.contains(&name) && !texts.contains(text) => texts.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| collect_texts(name, item, texts)),
        Value::Object(_) if name == "input" => texts.push(value.to_string()),
        Value::Object(fields) => fields.iter().for_each(|(name, value)| collect_texts(name, value, texts)),
        _ => {}
    }
}

impl Expected {
    pub fn new(Record { route, response, .. }: &Record, vocabulary: &Arc<Vocabulary>) -> Result<Self> {
        let saved_choices = route.choices(response);
        let usage = &response["usage"];
        let total_tokens = usage["completion_tokens"].as_u64().or(usage["output_tokens"].as_u64());
        let choice = |&(_, saved): &(String, &Value)| {
            // With `echo`, the first token has no logprob, and the names begin with the prompt's.
            let logprobs = Some(&saved["logprobs"]).filter(|own| own["token_logprobs"].get(0) != Some(&Value::Null));
            let names = logprobs.and_then(|own| own["tokens"].as_array().or(own["content"].as_array()));
            let ids: Option<Vec<_>> = route
                .token_ids(saved)
                .or(names)
                .map(|tokens| tokens.iter().map(|token| vocabulary.id(token)).collect());
            let mut texts = Vec::new();
            collect_texts("", saved, &mut texts);
            let by_text = || texts.iter().map(|text| 2 * text.len() + TAG_TOKENS).sum::<usize>() + TAG_TOKENS;
            let max_tokens =
                ids.as_ref().map(Vec::len).or(total_tokens.map(|count| count as usize)).unwrap_or_else(by_text);
            let (is_aborted, has_count) =
                (route.is_aborted(saved), ids.is_some() || (total_tokens.is_some() && saved_choices.len() == 1));
            ensure!(has_count || !is_aborted, "an aborted choice needs its token ids or logprobs");
            Ok(Choice { ids, texts, max_tokens, is_aborted })
        };
        let choices = saved_choices.iter().map(choice).collect::<Result<_>>()?;
        Ok(Self { vocabulary: Arc::clone(vocabulary), choices, has_cut: false.into() })
    }

    fn cut(&self) -> FinishReason {
        self.has_cut.store(true, Ordering::Relaxed);
        FinishReason::Length
    }

    /// The next tokens of the text whose start the output ends with.
    fn continue_text(&self, texts: &[String], output: &[u32]) -> Option<Vec<u32>> {
        let tokenizer = &self.vocabulary.tokenizer;
        let shown = output.iter().filter(|&&id| !tokenizer.is_special(id)).flat_map(|&id| tokenizer.bytes(id));
        let shown: Vec<u8> = shown.copied().collect();
        let shortest = shown.trim_ascii_start().len().min(MIN_MATCH_BYTES);
        let matches = texts.iter().filter_map(|text| {
            let is_match = |&length: &usize| shown.ends_with(&text.as_bytes()[..length]);
            (shortest..=text.len().min(shown.len())).rfind(is_match).map(|length| (length, text))
        });
        let (length, text) = matches.max_by_key(|&(length, _)| length)?;
        let rest = text.get(length..text.ceil_char_boundary(length + MAX_BYTES_FROM_TEXT))?;
        let ids = tokenizer.encode_continuation(rest, |text| tokenizer.encode(text, false)).ok()?;
        Some(ids.into_iter().take(MAX_TOKENS_FROM_TEXT).collect())
    }
}

impl Prediction for Expected {
    fn after(&self, choice: usize, output: &[u32]) -> Result<Vec<u32>, FinishReason> {
        let Choice { ids, texts, max_tokens, is_aborted } = self.choices.get(choice).ok_or_else(|| self.cut())?;
        if *is_aborted && output.len() >= *max_tokens {
            return Err(FinishReason::Abort);
        }
        // Bytes are compared, because a name in logprobs can stand for several ids.
        let bytes = |&id: &u32| self.vocabulary.tokenizer.bytes(id);
        let has_diverged = output.iter().zip(ids.iter().flatten()).any(|(own, saved)| bytes(own) != bytes(saved));
        if has_diverged || output.len() > *max_tokens {
            return Err(self.cut());
        }
        let rest = match ids {
            Some(ids) => ids[output.len()..].to_vec(),
            None => self.continue_text(texts, output).unwrap_or_default(),
        };
        // The last token is sampled, but needs no step.
        let drafts = rest.into_iter().take((max_tokens - output.len()).saturating_sub(1));
        Ok(drafts.take_while(|&id| id < self.vocabulary.size).collect())
    }
}
