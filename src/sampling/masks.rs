//! Sampling masks: the tokens that a position could have drawn, for trainers that replay the truncation.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::grammar::Scope;
use super::logprobs::Distribution;
use super::phase::PhaseTracker;
use super::processed_logits::Edited;
use super::top_k_top_p::Survivors;
use super::{Phase, SamplingContext, SamplingError, SamplingParams};
use crate::backend::Candidate;
use crate::fields::FieldError;

#[derive(Clone, Copy, PartialEq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MaskLogprobs {
    /// Of the chosen token.
    Selected,
    /// Of each token in the mask, in place of the chosen token's alone.
    Support,
}

#[derive(Debug)]
pub struct SamplingMask {
    /// Best first.
    pub ids: Vec<u32>,
    /// The chosen token's, among these.
    pub logprob: f32,
    /// Empty unless they were asked for.
    pub support: Vec<f32>,
}

/// Bounds the memory that masks take until their responses have been sent.
pub struct MaskLimits {
    per_request: usize,
    total: usize,
    held: AtomicUsize,
}

impl MaskLimits {
    pub fn new(per_request: Option<usize>, total: Option<usize>) -> Self {
        let per_request = per_request.unwrap_or(1 << 24);
        Self { per_request, total: total.unwrap_or(8 * per_request), held: AtomicUsize::new(0) }
    }
}

/// The ids that one program's masks have had. They count against the server's limit until it is dropped.
pub(super) struct MaskCount {
    ids: AtomicUsize,
    context: Arc<SamplingContext>,
}

impl MaskCount {
    pub fn new(context: &Arc<SamplingContext>) -> Self {
        Self { ids: AtomicUsize::new(0), context: Arc::clone(context) }
    }

    fn add(&self, ids: usize) -> Result<(), SamplingError> {
        let MaskLimits { per_request, total, ref held } = self.context.mask_limits;
        match (self.ids.fetch_add(ids, Relaxed) + ids, held.fetch_add(ids, Relaxed) + ids) {
            (own, _) if own > per_request => Err(SamplingError::MasksTooLarge(per_request)),
            (_, all) if all > total => Err(SamplingError::MasksFillServer(total)),
            _ => Ok(()),
        }
    }
}

/// A copy of a program has no masks yet.
impl Clone for MaskCount {
    fn clone(&self) -> Self {
        Self::new(&self.context)
    }
}

impl Drop for MaskCount {
    fn drop(&mut self) {
        self.context.mask_limits.held.fetch_sub(*self.ids.get_mut(), Relaxed);
    }
}

impl SamplingParams {
    /// Refuses masks where one could be the whole vocabulary.
    pub fn check_masks(&self, prompt: &[u32], max_tokens: usize) -> Result<(), FieldError> {
        if self.masks.is_none() || self.allowed_tokens.is_some() {
            return Ok(());
        }
        let (tags, start) = (self.context.tags, PhaseTracker::after_prompt(&self.context, prompt));
        let is_free = |phase| match (self.grammar.as_ref().map(|grammar| grammar.scope), phase) {
            (Some(Scope::Answer), Phase::Thinking) => start.is_opening() || start.phase() == Phase::Thinking,
            (Some(Scope::Answer), _) | (Some(Scope::ToolCall), Phase::ToolCall) => false,
            _ => tags.require(phase, "").is_ok(),
        };
        let has_phases = tags.ids().next().is_some();
        let mut free = [Phase::Thinking, Phase::ToolCall, Phase::Answer].into_iter().filter(|&phase| is_free(phase));
        match free.any(|phase| self.schedule.may_be_untruncated(phase, max_tokens, has_phases)) {
            true => Err(FieldError::new(
                "return_sampling_mask",
                "a mask would be the whole vocabulary, because some position is sampled with no truncation; \
                 set top_p, top_k, min_p or top_n_sigma",
            )),
            false => Ok(()),
        }
    }
}

impl SamplingMask {
    pub(super) fn new(
        params: &SamplingParams,
        survivors: Survivors,
        edited: &Edited,
        chosen: Candidate,
        temperature: f64,
    ) -> Result<Self, SamplingError> {
        let mut candidates = match survivors {
            Survivors::Listed(listed) => listed,
            Survivors::All => edited.at_least(f32::MIN),
        };
        params.mask_count.add(candidates.len())?;
        candidates.sort_unstable_by_key(Candidate::sort_key);
        let distribution = Distribution::among(&candidates, edited, temperature);
        let listed = if params.masks == Some(MaskLogprobs::Support) { &candidates[..] } else { &[] };
        Ok(Self {
            ids: candidates.iter().map(|candidate| candidate.id).collect(),
            logprob: distribution.logprob(chosen).logprob,
            support: listed.iter().map(|&candidate| distribution.logprob(candidate).logprob).collect(),
        })
    }
}
