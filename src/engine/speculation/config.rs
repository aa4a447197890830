//! The keys of `--speculative-config` and of the config file's `[speculative]`.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::SyntheticAcceptance;
use crate::fields::{FieldError, Fields};

/// The logits for all of a sequence's draft tokens must fit in one batch.
const MAX_DRAFT_TOKENS: usize = 32;
const MAX_NGRAM_LENGTH: usize = 64;

#[derive(Clone)]
pub enum Method {
    /// Prompt lookup, with the range of n-gram lengths to match at the end of the sequence.
    Ngram(RangeInclusive<usize>),
    /// A smaller model, named in any form that `--model` takes.
    DraftModel(String),
    /// The model's own multi-token prediction head.
    Mtp,
}

#[derive(Clone)]
pub struct SpeculativeConfig {
    pub method: Method,
    pub max_drafts: usize,
    /// Whether fewer tokens are drafted when drafts are rejected or the batch is compute-bound.
    pub back_off: bool,
    pub synthetic: Option<SyntheticAcceptance>,
}

impl SpeculativeConfig {
    pub fn uses_mtp(&self) -> bool {
        matches!(self.method, Method::Mtp)
    }

    /// The settings in force, under the keys that `read` takes.
    pub fn to_json(&self) -> Value {
        let mut keys = match &self.method {
            Method::Ngram(lengths) => {
                json!({ "method": "ngram", "prompt_lookup_min": lengths.start(), "prompt_lookup_max": lengths.end() })
            }
            Method::DraftModel(model) => json!({ "method": "draft_model", "model": model }),
            Method::Mtp => json!({ "method": "mtp" }),
        };
        keys["num_speculative_tokens"] = self.max_drafts.into();
        keys["back_off"] = self.back_off.into();
        keys["rejection_sample_method"] = if self.synthetic.is_some() { "synthetic" } else { "standard" }.into();
        keys
    }

    pub fn read(mut fields: Fields) -> Result<Self, FieldError> {
        let model = fields.take::<String>("model")?;
        // vLLM's other spellings work too: `ngram` as the model, and the MTP methods that are named after a family.
        let method = match (fields.take::<String>("method")?.as_deref(), model) {
            (Some("ngram"), None) => Method::Ngram(take_ngram_lengths(&mut fields)?),
            (Some("ngram") | None, Some(model)) if model == "ngram" => Method::Ngram(take_ngram_lengths(&mut fields)?),
            (Some("mtp" | "qwen3_5_mtp" | "qwen3_next_mtp"), None) => Method::Mtp,
            (Some("draft_model") | None, Some(model)) => Method::DraftModel(model),
            (Some("draft_model"), None) => return Err(FieldError::new("model", "the method draft_model needs one")),
            (Some("ngram" | "mtp"), Some(_)) => {
                return Err(FieldError::new("model", "only the method draft_model takes one"));
            }
            _ => return Err(FieldError::new("method", "must be ngram, draft_model or mtp")),
        };
        let default = if matches!(method, Method::Ngram(_)) { 7 } else { 3 };
        let max_drafts = fields.take_in("num_speculative_tokens", 1..=MAX_DRAFT_TOKENS)?.unwrap_or(default);
        let synthetic = SyntheticAcceptance::take(&mut fields, max_drafts)?;
        let back_off =
            fields.take_if("back_off", "false with forced acceptance", |&on: &bool| !on || synthetic.is_none())?;
        fields.finish()?;
        Ok(Self { method, max_drafts, back_off: back_off.unwrap_or(synthetic.is_none()), synthetic })
    }
}

/// Reads the range of n-gram lengths. It is 2 to 8 by default, and a default bound moves to include the given one.
fn take_ngram_lengths(fields: &mut Fields) -> Result<RangeInclusive<usize>, FieldError> {
    let max = fields.take_in("prompt_lookup_max", 1..=MAX_NGRAM_LENGTH)?;
    let min = fields.take_in("prompt_lookup_min", 1..=max.unwrap_or(MAX_NGRAM_LENGTH))?;
    let max = max.unwrap_or(min.unwrap_or(0).max(8));
    Ok(min.unwrap_or(max.min(2))..=max)
}
