//! What goes into the engine, and what comes out.

use std::sync::Arc;

use crate::backend::allocator::BLOCK_OVERHEAD;
use crate::budget::{self, Account};
use crate::fields::Limit;
use crate::sampling::{SamplingError, SamplingMask, SamplingParams, TokenLogprobs, Trace};

/// What the engine holds for a token of a choice: its id in the sequence and in the sampler, with room to grow, and its
/// share of the page table.
pub(super) const TOKEN_BYTES: usize = 10;
/// What it holds for a choice beside its tokens, with room for the queue to grow and for a stop string that is held
/// back.
const CHOICE_BYTES: usize = 3 << 10;

/// A checked request: every prompt has a token, only ids of the vocabulary, and room for its output.
#[derive(Clone)]
pub struct Request {
    /// Made by the server, so it is safe in file names.
    pub id: Arc<str>,
    /// The client's own name for it, by which it can be aborted too.
    pub label: Option<Arc<str>>,
    pub prompts: Vec<Prompt>,
    /// The choices for each prompt.
    pub n: usize,
    pub params: Arc<SamplingParams>,
    pub text: TextOptions,
    /// Score the prompt's tokens too, with this many of the best beside each.
    pub prompt_logprobs: Option<usize>,
    /// Only the tokens after this position are scored.
    pub prompt_logprobs_start: usize,
    pub verdict: Option<Verdict>,
    pub cache_salt: Option<Arc<str>>,
    pub priority: i64,
    pub account: Arc<Account>,
}

impl Request {
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.tokens.len()).sum()
    }

    /// How many tokens each choice of this prompt will have, unless it is aborted or fails.
    pub fn guaranteed_tokens(&self, prompt: usize) -> usize {
        let SamplingParams { grammar, ignore_eos, stop_token_ids, min_tokens, .. } = &*self.params;
        match *ignore_eos && stop_token_ids.is_empty() && self.text.stops.is_empty() {
            _ if grammar.is_some() || self.text.stop_after_first_tool_call => 0,
            true => self.prompts[prompt].max_tokens,
            false => *min_tokens,
        }
    }

    /// The memory that the engine needs for it, apart from what grows with the output.
    pub fn engine_bytes(&self) -> usize {
        let scored = self.prompts.iter().map(|prompt| prompt.tokens.len().saturating_sub(self.prompt_logprobs_start));
        let scores = self.prompt_logprobs.map_or(0, |count| scored.sum::<usize>() * TokenLogprobs::bytes(count));
        self.n * (self.prompts.len() * CHOICE_BYTES + self.prompt_tokens() * TOKEN_BYTES) + scores
    }

    /// With one choice for each prompt, and nothing else asked.
    pub fn plain(id: Arc<str>, prompts: Vec<Prompt>, params: Arc<SamplingParams>) -> Self {
        Self {
            id,
            label: None,
            prompts,
            n: 1,
            params,
            text: TextOptions::default(),
            prompt_logprobs: None,
            prompt_logprobs_start: 0,
            verdict: None,
            cache_salt: None,
            priority: 0,
            account: budget::current_account(),
        }
    }
}

/// Judges each prompt by two logits of its last row. Where `yes` wins and `max_tokens` allows, the output starts with
/// it.
#[derive(Clone, Copy)]
pub struct Verdict {
    pub yes: u32,
    pub no: u32,
    /// Only so many of the best prompts go on.
    pub top_n: usize,
    /// How many tokens the prompts share with those of later requests.
    pub shared_prefix: usize,
}

#[derive(Clone)]
pub struct Prompt {
    pub tokens: Arc<Vec<u32>>,
    pub max_tokens: usize,
}

/// How an output's tokens become text.
#[derive(Clone, Default)]
pub struct TextOptions {
    pub stops: Arc<[String]>,
    pub include_stop: bool,
    pub skip_special_tokens: bool,
    /// Thinking goes to [`TokenOutput::reasoning`] without its tags, and stop strings apply to the answer alone.
    pub split_reasoning: bool,
    pub stop_after_first_tool_call: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FinishReason {
    Length,
    /// The model or the grammar ended the output.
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
pub struct OutputToken {
    pub id: u32,
    pub is_thinking: bool,
    pub scores: Option<TokenLogprobs>,
    pub trace: Option<Trace>,
    pub mask: Option<SamplingMask>,
}

impl OutputToken {
    /// The size of the lists that it owns.
    pub fn heap_bytes(&self) -> usize {
        let scores = self.scores.iter().map(|scores| list_bytes(&scores.best));
        let trace = self.trace.iter().map(|trace| list_bytes(&trace.raw_top) + list_bytes(&trace.final_top));
        let mask = self.mask.iter().map(|mask| list_bytes(&mask.ids) + list_bytes(&mask.support));
        scores.chain(trace).chain(mask).sum()
    }
}

fn list_bytes<T>(list: &Vec<T>) -> usize {
    if list.capacity() == 0 { 0 } else { list.capacity() * size_of::<T>() + BLOCK_OVERHEAD }
}

/// What is known of a prompt once it is computed.
#[derive(Debug)]
pub struct PromptOutput {
    pub cached_tokens: usize,
    /// For each token after `prompt_logprobs_start`, if they were asked for.
    pub scores: Vec<TokenLogprobs>,
}

/// One position of one choice.
#[derive(Debug, Default)]
pub struct TokenOutput {
    /// Prompt index × samples + sample index.
    pub choice: usize,
    /// In a choice's first update.
    pub prompt: Option<Arc<PromptOutput>>,
    pub token: Option<OutputToken>,
    pub reasoning: String,
    pub text: String,
    pub finish: Option<FinishReason>,
    /// The logit of `yes` less that of `no`, in the first update of a request with a [`Verdict`].
    pub margin: Option<f64>,
    /// The drafts that were settled since the last update.
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
    pub weight_version: Arc<str>,
}

/// It ends the whole request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Sampling(#[from] SamplingError),
    #[error("the engine failed: {0}")]
    Internal(String),
    #[error("the stream was ended, because it went past {0}")]
    Unread(Limit),
}
