//! The model's vocabulary and the server's sampling options.

use std::sync::Arc;

use llguidance::toktrie::SimpleVob;

use super::{AdaptiveConfig, MaskLimits};
use crate::fields::{FieldError, Limits};
use crate::text::{ChatFormat, Tokenizer};

/// The sampling state that all requests to one server share.
pub struct SamplingContext {
    pub tokenizer: Arc<Tokenizer>,
    /// The number of logits in a row, which may include padding ids that the tokenizer lacks.
    pub vocab_size: usize,
    pub eos_token_ids: Vec<u32>,
    pub format: Arc<ChatFormat>,
    /// The ids of the tokens that consist only of whitespace, in ascending order.
    pub whitespace: Vec<u32>,
    pub adaptive: AdaptiveConfig,
    pub force_greedy: bool,
    pub mask_limits: MaskLimits,
    pub limits: Limits,
}

impl SamplingContext {
    pub fn new(tokenizer: Arc<Tokenizer>, vocab_size: usize, eos_token_ids: Vec<u32>) -> Self {
        let is_whitespace = |&id: &u32| !tokenizer.bytes(id).is_empty() && tokenizer.bytes(id).trim_ascii().is_empty();
        Self {
            format: Arc::default(),
            whitespace: (0..vocab_size as u32).filter(is_whitespace).collect(),
            adaptive: AdaptiveConfig::default(),
            force_greedy: false,
            mask_limits: MaskLimits::new(None, None),
            limits: Limits::default(),
            tokenizer,
            vocab_size,
            eos_token_ids,
        }
    }

    /// The number of ids that both the model and the tokenizer have. No higher id can be sampled.
    pub fn num_valid_ids(&self) -> usize {
        self.vocab_size.min(self.tokenizer.vocab_size())
    }

    /// Each token that can be sampled, with its bytes.
    pub fn tokens(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (0..self.num_valid_ids() as u32).map(|id| (id, self.tokenizer.bytes(id)))
    }

    /// The ids of the markers that are not special tokens. A grammar allows them wherever it allows their text.
    pub fn plain_markers(&self) -> impl Iterator<Item = u32> {
        self.format.marker_ids().filter(|id| !self.tokenizer.is_special(*id) && !self.eos_token_ids.contains(id))
    }

    /// Returns an error for `field` if an id is outside the model's vocabulary.
    pub fn check_ids(&self, field: &str, ids: &[u32]) -> Result<(), FieldError> {
        let Some(id) = ids.iter().find(|&&id| id as usize >= self.vocab_size) else { return Ok(()) };
        Err(FieldError::new(field, format!("the token id {id} is outside the vocabulary of {}", self.vocab_size)))
    }

    /// Returns an empty bit set of tokens, with room for the extra id that marks the end of a grammar.
    pub fn token_set(&self) -> SimpleVob {
        SimpleVob::alloc(self.num_valid_ids() + 1)
    }
}
