//! Sampling masks: the tokens that could have been sampled at a position. RL trainers use them to replay the
//! truncation.

use super::grammar::Scope;
use super::logprobs::Distribution;
use super::phase::Phases;
use super::processed_logits::ProcessedLogits;
use super::truncation::Survivors;
use super::{MaskLogprobs, Phase, SamplingError, SamplingParams};
use crate::backend::Candidate;
use crate::fields::FieldError;

#[derive(Debug)]
pub struct SamplingMask {
    /// The token ids, best first.
    pub ids: Vec<u32>,
    /// The chosen token's logprob, renormalised over `ids`.
    pub logprob: f32,
    /// The renormalised logprob of each token in `ids`. Empty unless the request asked for [`MaskLogprobs::Support`].
    pub support: Vec<f32>,
}

impl SamplingParams {
    /// Rejects a request for sampling masks if the mask of some position could be the whole vocabulary.
    pub fn check_masks(&self, prompt: &[u32], max_tokens: usize) -> Result<(), FieldError> {
        if self.masks.is_none() || self.allowed_tokens.is_some() {
            return Ok(());
        }
        let (phases, start) = (Phases::of(&self.context.format, self.has_tools), self.starting_phase(prompt));
        let is_unconstrained = |phase| match (self.grammar.as_ref().map(|grammar| grammar.scope), phase) {
            (Some(scope), Phase::Thinking) if scope.is_whole_answer() => {
                start.thinking_opener(&self.context).is_some() || start.phase() == Phase::Thinking
            }
            (Some(Scope::Answer | Scope::Calls | Scope::CallsOrAnswer), _) | (Some(_), Phase::ToolCall) => false,
            _ => phases.require(phase, "").is_ok(),
        };
        let has_phases = phases.thinking || phases.tool_call;
        let mut unconstrained =
            [Phase::Thinking, Phase::ToolCall, Phase::Answer].into_iter().filter(|&phase| is_unconstrained(phase));
        match unconstrained.any(|phase| self.schedule.may_be_untruncated(phase, max_tokens, has_phases)) {
            true => Err(FieldError::new(
                "return_sampling_mask",
                "a mask would be the whole vocabulary, because some position is sampled with no truncation; \
                 set top_p, top_k, min_p or another truncation",
            )),
            false => Ok(()),
        }
    }
}

impl SamplingMask {
    pub(super) fn new(
        params: &SamplingParams,
        survivors: Survivors,
        processed: &ProcessedLogits,
        chosen: Candidate,
        temperature: f64,
    ) -> Result<Self, SamplingError> {
        let mut candidates = match survivors {
            Survivors::Listed(listed) => listed,
            Survivors::All => processed.at_least(f32::MIN),
        };
        params.mask_count.add(candidates.len())?;
        candidates.sort_unstable_by_key(Candidate::sort_key);
        let distribution = Distribution::renormalized(&candidates, processed, temperature);
        let listed = if params.masks == Some(MaskLogprobs::Support) { &candidates[..] } else { &[] };
        Ok(Self {
            ids: candidates.iter().map(|candidate| candidate.id).collect(),
            logprob: distribution.logprob(chosen).logprob,
            support: listed.iter().map(|&candidate| distribution.logprob(candidate).logprob).collect(),
        })
    }
}
