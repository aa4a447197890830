//! Finds the first difference between a saved response and the one that was computed again.
//!
//! All that the saved response states must be equal. It may lack fields, as when a client has not kept them, and it may
//! have fields that sconce never writes, as when a gateway has added them.

use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value};

use super::record::Record;
use crate::text::Tokenizer;

/// These differ between two honest answers.
#[rustfmt::skip]
const VOLATILE: [&str; 16] = [
    "id", "call_id", "created", "created_at", "completed_at", "object", "model", "weight_version", "store",
    "cached_tokens", "cache_read_input_tokens", "input_tokens", "accepted_prediction_tokens",
    "rejected_prediction_tokens", "kv_transfer_params", "timings",
];
/// The answer itself. If either response lacks one of these, it counts as empty.
#[rustfmt::skip]
const CONTENT: [&str; 13] = [
    "choices", "message", "output", "text", "content", "thinking", "tool_calls", "function_call", "function", "name",
    "arguments", "input", "refusal",
];
/// The keys within these are the model's, so none has a meaning here.
const VERBATIM: [&str; 2] = ["input", "top_logprobs"];
/// The lists of a choice that have an entry for each token. With `echo`, the prompt's tokens come first in `logprobs`.
#[rustfmt::skip]
const PER_TOKEN: [&str; 15] = [
    "/token_ids", "/output_ids", "/logprobs/tokens", "/logprobs/token_logprobs", "/logprobs/top_logprobs",
    "/logprobs/content", "/sampling_mask", "/sampling_logprobs", "/trace", "/meta_info/output_token_logprobs",
    "/meta_info/output_top_logprobs", "/meta_info/output_token_ids_logprobs", "/meta_info/output_token_sampling_mask",
    "/meta_info/output_token_sampling_logprobs", "/meta_info/trace",
];
/// The parts of a choice that hold its text, in the order in which it is written.
const TEXTS: [&str; 6] =
    ["/text", "/message/reasoning", "/message/reasoning_content", "/message", "/content", "/output"];
const MAX_SHOWN_CHARS: usize = 60;

#[derive(Serialize)]
pub struct Difference {
    choice: Option<usize>,
    /// The token's index in the output. It is absent if the difference belongs to no output token.
    token: Option<usize>,
    /// A JSON pointer into the response.
    field: String,
    saved: Value,
    expected: Value,
    /// The saved and the own `system_fingerprint`, if they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    fingerprints: Option<[Value; 2]>,
    /// Neither the request nor the response has the seed, so only a greedy answer could have been repeated.
    lacks_seed: bool,
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let shown = |value: &Value| String::from_iter(value.to_string().chars().take(MAX_SHOWN_CHARS));
        out.write_str("differs")?;
        if let (Some(choice), Some(token)) = (self.choice, self.token) {
            write!(out, " at token {token} of choice {choice}")?;
        }
        write!(
            out,
            ": {} is {}, and should be {}",
            self.field.escape_debug(),
            shown(&self.saved),
            shown(&self.expected)
        )?;
        if self.lacks_seed {
            out.write_str(" (the seed was not saved, so a sampled answer cannot be repeated)")?;
        }
        self.fingerprints
            .iter()
            .try_for_each(|[saved, own]| write!(out, " (made by {}, checked by {own})", shown(saved)))
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty)
}

/// Returns the first difference within `saved` and `own`, which are at the pointer `at`.
fn compare(at: &str, saved: &Value, own: &Value, is_verbatim: bool) -> Option<Difference> {
    let within =
        |key: &dyn fmt::Display, saved, own, is_verbatim| compare(&format!("{at}/{key}"), saved, own, is_verbatim);
    let difference = |at: String, saved: &Value, own: &Value| {
        let (saved, expected) = (saved.clone(), own.clone());
        Difference { choice: None, token: None, field: at, saved, expected, fingerprints: None, lacks_seed: false }
    };
    let is_equal = match (saved, own) {
        (Value::Object(saved_fields), Value::Object(own_fields)) => {
            let only_own = own_fields.keys().filter(|name| !saved_fields.contains_key(*name));
            let mut names = saved_fields
                .keys()
                .chain(only_own)
                .filter(|name| is_verbatim || counts(at, name, saved_fields, own_fields));
            return names
                .find_map(|name| within(name, &saved[name], &own[name], is_verbatim || VERBATIM.contains(&&**name)));
        }
        (Value::Array(saved_items), Value::Array(own_items)) => {
            let common = saved_items.len().min(own_items.len());
            let surplus = || difference(format!("{at}/{common}"), &saved[common], &own[common]);
            let first = (0..common).find_map(|index| within(&index, &saved[index], &own[index], is_verbatim));
            return first.or_else(|| (saved_items.len() != own_items.len()).then(surplus));
        }
        // A logprob is an f32, which a client may have written with more digits.
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => {
            let narrow = |number: &serde_json::Number| number.as_f64().map(|value| value as f32);
            a.as_f64() == b.as_f64() || !at.contains("/input/") && narrow(a) == narrow(b)
        }
        _ => saved == own || !is_verbatim && is_empty(saved) && is_empty(own),
    };
    (!is_equal).then(|| difference(at.into(), saved, own))
}

/// Whether a field of two objects, which are at the pointer `at`, is compared.
fn counts(at: &str, name: &str, saved: &Map<String, Value>, own: &Map<String, Value>) -> bool {
    let is_stated = saved.get(name).is_some_and(|value| !value.is_null());
    // A token's `id` is a number. In a trace, `text` is a token's too, and a saved trace need not have it.
    let is_volatile = VOLATILE.contains(&name) && !(name == "id" && own.get(name).is_some_and(Value::is_number));
    let is_content = CONTENT.contains(&name) && !at.contains("/trace/");
    is_content || (is_stated && !is_volatile && (own.contains_key(name) || name.starts_with("reasoning")))
}

pub fn first_difference(record: Record, own: Value, tokenizer: &Tokenizer) -> Option<Difference> {
    let lacks_seed = record.lacks_seed();
    let Record { route, response: saved, .. } = record;
    let fingerprints = [&saved, &own].map(|response| {
        let places = [response, &response["meta_info"], &response[0]["meta_info"]];
        places.into_iter().find_map(|place| place.get("system_fingerprint")).cloned().unwrap_or_default()
    });
    let pairs = route.choices(&saved).into_iter().zip(route.choices(&own)).enumerate();
    let mut in_choices = pairs.filter_map(|(index, ((at, saved), (_, own)))| {
        let ids = Vec::from_iter(route.token_ids(own).into_iter().flatten().filter_map(|id| Some(id.as_u64()? as u32)));
        Some(Difference { choice: Some(index), ..compare_choice(&at, saved, own, &ids, tokenizer)? })
    });
    let difference = in_choices.next().or_else(|| compare("", &saved, &own, false))?;
    let fingerprints = Some(fingerprints).filter(|[saved, own]| !saved.is_null() && saved != own);
    Some(Difference { fingerprints, lacks_seed, ..difference })
}

/// Prefers the difference at the earliest token, since the others follow from it.
fn compare_choice(at: &str, saved: &Value, own: &Value, ids: &[u32], tokenizer: &Tokenizer) -> Option<Difference> {
    let in_list = |list: &str| {
        let (saved, own, at) =
            (saved.pointer(list).filter(|list| list.is_array())?, own.pointer(list)?, format!("{at}{list}"));
        let difference = compare(&at, saved, own, list == "/logprobs/top_logprobs")?;
        let index: usize = difference.field[at.len()..].split('/').nth(1)?.parse().ok()?;
        Some(Difference { token: (index + ids.len()).checked_sub(own.as_array()?.len()), ..difference })
    };
    PER_TOKEN.into_iter().filter_map(in_list).min_by_key(|difference| difference.token).or_else(|| {
        let in_text = TEXTS.into_iter().find_map(|text| {
            let (saved, own) = (saved.pointer(text).filter(|text| !text.is_null())?, own.pointer(text)?);
            compare(&format!("{at}{text}"), saved, own, false)
        });
        in_text.map(|difference| locate(difference, ids, tokenizer)).or_else(|| compare(at, saved, own, false))
    })
}

/// If two texts differ, finds the token where they do, and cuts them to start there.
fn locate(difference: Difference, ids: &[u32], tokenizer: &Tokenizer) -> Difference {
    let (Value::String(saved), Value::String(own)) = (&difference.saved, &difference.expected) else {
        return difference;
    };
    let common = own.floor_char_boundary(saved.bytes().zip(own.bytes()).take_while(|(a, b)| a == b).count());
    let token_at = |skips_special: bool| {
        let bytes = |&id: &u32| if skips_special && tokenizer.is_special(id) { &[] } else { tokenizer.bytes(id) };
        let output: Vec<u8> = ids.iter().flat_map(bytes).copied().collect();
        let offset =
            match (0..output.len()).rfind(|&start| !own.is_empty() && output[start..].starts_with(own.as_bytes())) {
                Some(start) => start + common,
                // With `echo`, the text starts with the prompt.
                None => common.checked_sub(own.as_bytes().strip_suffix(&output[..])?.len())?,
            };
        let mut end = 0;
        let mut ends = ids.iter().map(|id| {
            end += bytes(id).len();
            end
        });
        Some(ends.position(|end| end > offset).unwrap_or(ids.len()))
    };
    let token = token_at(true).or_else(|| token_at(false));
    Difference { token, saved: saved[common..].into(), expected: own[common..].into(), ..difference }
}
