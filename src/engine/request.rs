//! What goes into the engine, and what comes out.

use std::sync::Arc;

use tokio::sync::mpsc;

use crate::sampling::{Program, SamplingError, Scores, Trace};

/// A checked request: every prompt has a token, only ids of the vocabulary, and room for its output.
pub struct Request {
    /// Made by the server, so it is safe in file names.
    pub id: Arc<str>,
    pub prompts: Vec<Prompt>,
    /// The choices for each prompt.
    pub samples: usize,
    pub program: Arc<Program>,
    pub text: TextOptions,
    /// Score the prompt's tokens too, with this many of the best beside each.
    pub prompt_logprobs: Option<usize>,
    pub cache_salt: Option<Arc<str>>,
    pub priority: i64,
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
}

#[derive(Debug)]
pub struct Token {
    pub id: u32,
    pub is_thinking: bool,
    pub scores: Option<Scores>,
    pub trace: Option<Trace>,
}

/// What is known of a prompt once it is computed.
#[derive(Debug)]
pub struct PromptReport {
    pub cached_tokens: usize,
    /// For each token after the first, if they were asked for.
    pub scores: Vec<Scores>,
}

/// One position of one choice.
#[derive(Debug)]
pub struct Update {
    /// Prompt index × samples + sample index.
    pub choice: usize,
    /// In a choice's first update.
    pub prompt: Option<Arc<PromptReport>>,
    pub token: Option<Token>,
    pub reasoning: String,
    pub text: String,
    pub finish: Option<Finish>,
}

/// It ends the whole request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Sampling(#[from] SamplingError),
    #[error("the engine failed: {0}")]
    Internal(String),
}

/// Unbounded, so the engine never waits for a reader. The request's length bounds it.
pub type Sink = mpsc::UnboundedSender<Result<Update, Failure>>;
/// Dropping this cancels the request.
pub type Updates = mpsc::UnboundedReceiver<Result<Update, Failure>>;
