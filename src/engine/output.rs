//! What the engine sends back for a request.

use std::sync::Arc;

use crate::backend::ExpertId;
use crate::backend::allocator::{BLOCK_OVERHEAD, list_bytes};
use crate::fields::Limit;
use crate::sampling::{SamplingError, SamplingMask, TokenLogprobs, Trace};

#[derive(Clone, Debug, PartialEq)]
pub enum FinishReason {
    Length,
    /// The model produced an end token, or the grammar is complete.
    End,
    StopToken(u32),
    StopString(String),
    Abort,
    /// The server stopped before the output was complete.
    Shutdown,
}

impl FinishReason {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::Abort | Self::Shutdown => "abort",
            Self::End | Self::StopToken(_) | Self::StopString(_) => "stop",
        }
    }
}

#[derive(Debug)]
pub struct GeneratedToken {
    pub id: u32,
    pub is_thinking: bool,
    pub logprobs: Option<TokenLogprobs>,
    pub trace: Option<Box<Trace>>,
    pub mask: Option<SamplingMask>,
    /// If routes were requested, those of the token before this one, with the shape `[layers, top k]`. The first token
    /// has none, since that row is the last of [`PromptOutput::routes`].
    pub routes: Vec<ExpertId>,
}

impl GeneratedToken {
    /// The heap memory of the token's logprobs, trace, mask and routes.
    pub fn heap_bytes(&self) -> usize {
        let logprobs = self.logprobs.iter().map(|logprobs| list_bytes(&logprobs.top));
        let trace = self.trace.iter().map(|trace| size_of::<Trace>() + BLOCK_OVERHEAD + trace.heap_bytes());
        let mask = self.mask.iter().map(|mask| list_bytes(&mask.ids) + list_bytes(&mask.support));
        logprobs.chain(trace).chain(mask).sum::<usize>() + list_bytes(&self.routes)
    }
}

/// What is reported about a prompt once its prefill is done.
#[derive(Debug)]
pub struct PromptOutput {
    pub cached_tokens: usize,
    /// The logprobs of each token after `prompt_logprobs_start`, if they were requested.
    pub logprobs: Vec<TokenLogprobs>,
    /// If routes were requested, those of the prompt's tokens from the requested start on, with the shape
    /// `[tokens, layers, top k]`. If the choice was aborted during its prefill, later tokens are missing.
    pub routes: Vec<ExpertId>,
}

/// What one choice produced at one position.
#[derive(Debug, Default)]
pub struct TokenOutput {
    /// The prompt's index × `n`, plus the choice's index within that prompt.
    pub choice: usize,
    /// Set in a choice's first output.
    pub prompt: Option<Arc<PromptOutput>>,
    pub token: Option<GeneratedToken>,
    pub reasoning: String,
    pub text: String,
    pub finish: Option<FinishReason>,
    /// In the first output of a scoring task, the logits that it asked for.
    pub logits: Vec<f32>,
    /// The result of a pooling task.
    pub pooled: Vec<f32>,
    /// The drafts that were accepted and rejected since the previous output.
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
    pub weight_version: Arc<str>,
}

/// An error that ends a whole request, with all its choices.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Sampling(#[from] SamplingError),
    #[error("the engine failed: {0}")]
    Internal(String),
    #[error("the stream was ended, because it went past {0}")]
    SlowClient(Limit),
}
