//! The model's vocabulary and the server's sampling options.

use std::sync::Arc;

use llguidance::toktrie::SimpleVob;

use super::phase::Tags;
use super::{AdaptiveConfig, MaskLimits};
use crate::fields::{FieldError, Limits};
use crate::text::Tokenizer;

/// What all requests to one server share.
pub struct SamplingContext {
    pub tokenizer: Arc<Tokenizer>,
    /// The width of a row of logits.
    pub vocabulary: usize,
    pub end_tokens: Vec<u32>,
    pub tags: Tags,
    /// The tokens that are only whitespace, ascending.
    pub whitespace: Vec<u32>,
    pub adaptive: AdaptiveConfig,
    pub force_greedy: bool,
    pub mask_limits: MaskLimits,
    pub limits: Limits,
}

impl SamplingContext {
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, end_tokens: Vec<u32>) -> Self {
        let is_whitespace = |&id: &u32| !tokenizer.bytes(id).is_empty() && tokenizer.bytes(id).trim_ascii().is_empty();
        Self {
            tags: Tags::find(&tokenizer, vocabulary),
            whitespace: (0..vocabulary as u32).filter(is_whitespace).collect(),
            adaptive: AdaptiveConfig::default(),
            force_greedy: false,
            mask_limits: MaskLimits::new(None, None),
            limits: Limits::default(),
            tokenizer,
            vocabulary,
            end_tokens,
        }
    }

    /// No id from this one on can be chosen.
    pub fn num_valid_ids(&self) -> usize {
        self.vocabulary.min(self.tokenizer.size())
    }

    pub fn check_ids(&self, field: &str, ids: &[u32]) -> Result<(), FieldError> {
        let Some(id) = ids.iter().find(|&&id| id as usize >= self.vocabulary) else { return Ok(()) };
        Err(FieldError::new(field, format!("the token id {id} is outside the vocabulary of {}", self.vocabulary)))
    }

    /// An empty set of tokens, with room for the id by which grammars mark their end.
    pub fn token_set(&self) -> SimpleVob {
        SimpleVob::alloc(self.num_valid_ids() + 1)
    }
}
