//! One choice's outputs, stored as compact columns. Responses are serialised straight from these, so no JSON tree is
//! built.

use std::sync::Arc;

use super::ApiError;
use super::routed_experts::RoutesBuffer;
use crate::backend::allocator::BLOCK_OVERHEAD;
use crate::budget::Reservation;
use crate::engine::{FinishReason, GeneratedToken, PromptOutput, Request, TokenOutput};
use crate::sampling::{Logprob, LogprobsMode, SamplingMask, Trace};

pub struct ChoiceBuffer {
    pub prompt: Option<Arc<PromptOutput>>,
    pub text: String,
    pub reasoning: String,
    pub ids: Vec<u32>,
    /// This column and the next three are empty unless they were requested.
    logprobs: Vec<f32>,
    top: Vec<Vec<Logprob>>,
    pub traces: Vec<Trace>,
    pub masks: Vec<SamplingMask>,
    /// It covers the whole choice, so a stream hands it on from the buffer of one chunk to that of the next.
    pub routes: Option<Box<RoutesBuffer>>,
    pub finish: Option<FinishReason>,
    pub weight_version: Arc<str>,
    keeps_traces: bool,
    bytes: usize,
    reservation: Reservation,
}

/// The memory that one token takes in the columns, whose capacity may double. Its own heap memory is not included.
fn column_bytes(has_logprob: bool, has_top: bool, has_trace: bool, has_mask: bool) -> usize {
    let columns = [
        (true, size_of::<u32>()),
        // Completions add an offset to each logprob. That list is sized exactly, so it is not doubled.
        (has_logprob, size_of::<f32>() + size_of::<u32>() / 2),
        (has_top, size_of::<Vec<Logprob>>()),
        (has_trace, size_of::<Trace>()),
        (has_mask, size_of::<SamplingMask>()),
    ];
    columns.into_iter().map(|(is_kept, bytes)| usize::from(is_kept) * 2 * bytes).sum()
}

impl ChoiceBuffer {
    /// Reserves the memory for `tokens` tokens at once, so that a response that cannot fit is refused before it is
    /// generated.
    pub fn new(request: &Request, keeps_traces: bool, tokens: usize) -> Result<Self, ApiError> {
        let params = &request.params;
        let listed = params.logprobs.unwrap_or(0);
        let listed = if params.logprobs_mode == Some(LogprobsMode::Processed) { listed.min(1) } else { listed };
        let listed = listed + params.logprob_token_ids.len();
        let token_bytes = column_bytes(params.logprobs.is_some(), listed > 0, keeps_traces, params.masks.is_some())
            + listed.min(1) * (BLOCK_OVERHEAD + listed * size_of::<Logprob>())
            + usize::from(keeps_traces) * Trace::MIN_HEAP_BYTES;
        Ok(Self {
            reservation: request.account.reserve(tokens.saturating_mul(token_bytes))?,
            prompt: None,
            text: String::new(),
            reasoning: String::new(),
            ids: Vec::new(),
            logprobs: Vec::new(),
            top: Vec::new(),
            traces: Vec::new(),
            masks: Vec::new(),
            routes: None,
            finish: None,
            weight_version: Arc::default(),
            keeps_traces,
            bytes: 0,
        })
    }

    pub fn push(&mut self, mut output: TokenOutput) -> Result<(), ApiError> {
        self.bytes += 2 * (output.text.len() + output.reasoning.len());
        self.routes.iter_mut().try_for_each(|routes| routes.push(&mut output))?;
        if let Some(token) = &mut output.token {
            token.routes = Vec::new();
            token.trace.take_if(|_| !self.keeps_traces);
            let has_top = token.logprobs.as_ref().is_some_and(|logprobs| !logprobs.top.is_empty());
            self.bytes += token.heap_bytes()
                + column_bytes(token.logprobs.is_some(), has_top, token.trace.is_some(), token.mask.is_some());
        }
        self.reservation.grow_to(self.bytes)?;
        self.text += &output.text;
        self.reasoning += &output.reasoning;
        if let Some(GeneratedToken { id, logprobs, trace, mask, .. }) = output.token {
            self.ids.push(id);
            self.logprobs.extend(logprobs.as_ref().map(|logprobs| logprobs.token.logprob));
            self.top.extend(logprobs.map(|logprobs| logprobs.top).filter(|top| !top.is_empty()));
            self.traces.extend(trace.map(|trace| *trace));
            self.masks.extend(mask);
        }
        self.prompt = self.prompt.take().or(output.prompt);
        (self.finish, self.weight_version) = (output.finish, output.weight_version);
        Ok(())
    }

    /// Each token's logprob, with the top logprobs at its position.
    pub fn logprobs(&self) -> impl Iterator<Item = (Logprob, &[Logprob])> {
        self.logprobs_from(0)
    }

    pub fn logprobs_from(&self, first: usize) -> impl Iterator<Item = (Logprob, &[Logprob])> {
        (first..self.logprobs.len()).map(|at| {
            (Logprob { id: self.ids[at], logprob: self.logprobs[at] }, self.top.get(at).map_or(&[][..], Vec::as_slice))
        })
    }

    /// The same for the prompt's tokens after `prompt_logprobs_start`.
    pub fn prompt_logprobs(&self) -> impl Iterator<Item = (Logprob, &[Logprob])> {
        self.prompt.iter().flat_map(|prompt| &prompt.logprobs).map(|logprobs| (logprobs.token, &logprobs.top[..]))
    }
}
