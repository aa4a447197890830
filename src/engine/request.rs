//! What goes into the engine, and what comes out.

use std::sync::Arc;

use crate::fields::Limit;
use crate::sampling::{Program, SamplingError, SamplingMask, Scores, Trace};

/// A checked request: every prompt has a token, only ids of the vocabulary, and room for its output.
pub struct Request {
    /// Made by the server, so it is safe in file names.
    pub id: Arc<str>,
    /// The client's own name for it, by which it can be aborted too.
    pub label: Option<Arc<str>>,
    pub prompts: Vec<Prompt>,
    /// The choices for each prompt.
    pub samples: usize,
    pub program: Arc<Program>,
    pub text: TextOptions,
    /// Score the prompt's tokens too, with this many of the best beside each.
    pub prompt_logprobs: Option<usize>,
    /// Only the tokens after this position are scored.
    pub scored_after: usize,
    pub verdict: Option<Verdict>,
    pub cache_salt: Option<Arc<str>>,
    pub priority: i64,
}

impl Request {
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.tokens.len()).sum()
    }

    /// With one choice for each prompt, and nothing else asked.
    pub fn plain(id: Arc<str>, prompts: Vec<Prompt>, program: Arc<Program>) -> Self {
        Self {
            id,
            label: None,
            prompts,
            samples: 1,
            program,
            text: TextOptions::default(),
            prompt_logprobs: None,
            scored_after: 0,
            verdict: None,
            cache_salt: None,
            priority: 0,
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

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub max_tokens: usize,
}

/// How an output's tokens become text.
#[derive(Clone, Default)]
pub struct TextOptions {
    pub stops: Arc<[String]>,
    pub include_stop: bool,
    pub skip_special_tokens: bool,
    /// Thinking goes to [`Update::reasoning`] without its tags, and stop strings apply to the answer alone.
    pub split_reasoning: bool,
    pub ends_with_first_call: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    Length,
    /// The model or the grammar ended the output.
    End,
    StopToken(u32),
    StopString(String),
    Abort,
}

impl Finish {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::Abort => "abort",
            Self::End | Self::StopToken(_) | Self::StopString(_) => "stop",
        }
    }
}

#[derive(Debug)]
pub struct Token {
    pub id: u32,
    pub is_thinking: bool,
    pub scores: Option<Scores>,
    pub trace: Option<Trace>,
    pub mask: Option<SamplingMask>,
}

/// What is known of a prompt once it is computed.
#[derive(Debug)]
pub struct PromptReport {
    pub cached_tokens: usize,
    /// For each token after `scored_after`, if they were asked for.
    pub scores: Vec<Scores>,
}

/// One position of one choice.
#[derive(Debug, Default)]
pub struct Update {
    /// Prompt index × samples + sample index.
    pub choice: usize,
    /// In a choice's first update.
    pub prompt: Option<Arc<PromptReport>>,
    pub token: Option<Token>,
    pub reasoning: String,
    pub text: String,
    pub finish: Option<Finish>,
    /// The logit of `yes` less that of `no`, in the first update of a request with a [`Verdict`].
    pub margin: Option<f64>,
    /// The drafts that were settled since the last update.
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
    pub weight_version: Arc<str>,
}

/// It ends the whole request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Sampling(#[from] SamplingError),
    #[error("the engine failed: {0}")]
    Internal(String),
    #[error("the stream was ended, because it went past {0}")]
    Unread(Limit),
}
