//! The engine's request. Every route builds one with [`Request::new`], which validates it, and it cannot change after
//! that.

use std::ops::Deref;
use std::sync::Arc;

use super::connector_handle::RemotePrefill;
use crate::budget::{self, Account};
use crate::fields::{FieldError, Limits};
use crate::model::Adapter;
use crate::model::pooling::{Pooler, PoolingMode};
use crate::sampling::{SamplingParams, TokenLogprobs};

/// The engine's memory for each token of a choice: its id in the sequence and in the sampler, spare capacity, and its
/// part of the page tables and of the pages' hashes.
pub(super) const TOKEN_BYTES: usize = 12;
/// The engine's other memory for a choice, including spare capacity in the queue and a partly matched stop string.
const CHOICE_BYTES: usize = 3 << 10;

/// What the engine does with each prompt.
#[derive(Clone, Default)]
pub enum Task {
    #[default]
    Generate,
    /// Reports the logits of `token_ids` at the position after the prompt. From those logits, `first_token` may pick
    /// the index of one of these tokens, and generation then continues with that token as far as `max_tokens` allows.
    Score { token_ids: Arc<[u32]>, first_token: fn(&[f32]) -> Option<usize> },
    /// Choice `i` of each prompt takes the tokens of label `i`, and reports their logprobs as a prompt's would be. `n`
    /// is the number of labels, and `max_tokens` the length of the longest. No label is empty.
    Labels(Arc<[Vec<u32>]>),
    /// Pools the hidden states from position `start` on, or else the last one, and reports their projection. No vector
    /// on the way has more than `width` values. `n` is 1, and `max_tokens` 0.
    Pool { modes: Arc<[PoolingMode]>, start: usize, width: usize },
}

impl Task {
    pub(super) fn pooler(&self) -> Option<Pooler> {
        if let Self::Pool { modes, .. } = self { Some(Pooler::new(modes)) } else { None }
    }
}

#[derive(Clone, Copy)]
pub enum MaxTokens {
    /// The request fails if this many tokens do not fit in the context after a prompt.
    Exact(usize),
    /// This many tokens, or as many as fit.
    UpTo(usize),
}

impl MaxTokens {
    /// The same limit, as one that shrinks to fit.
    pub fn clamped(self) -> Self {
        let (Self::Exact(count) | Self::UpTo(count)) = self;
        Self::UpTo(count)
    }
}

/// An entry of the routes, for callers that may not import the back end.
pub type ExpertId = crate::backend::ExpertId;

/// Asks for the experts that each token was routed to. The engine's model must record them.
#[derive(Clone, Copy)]
pub struct RoutesOptions {
    /// The first position whose routes are reported. It is at most the length of the shortest prompt.
    pub start: usize,
    pub layers: usize,
    pub top_k: usize,
}

impl RoutesOptions {
    /// The field that an error about `start` names.
    pub const START_FIELD: &str = "routed_experts_start_len";
}

#[derive(Clone)]
pub struct RequestOptions {
    pub task: Task,
    pub adapter: Option<Arc<Adapter>>,
    /// The number of choices for each prompt.
    pub n: usize,
    pub max_tokens: MaxTokens,
    /// Keep only this many tokens from the end of each prompt, or with `truncates_right` from its start.
    pub truncate_to: usize,
    pub truncates_right: bool,
    pub text: TextOptions,
    /// Compute the logprobs of the prompt's tokens too, with this many top logprobs for each.
    pub prompt_logprobs: Option<usize>,
    /// Prompt logprobs start with the token after this position.
    pub prompt_logprobs_start: usize,
    /// Prompt logprobs have the rank of each token.
    pub ranks_prompt_tokens: bool,
    pub routes: Option<RoutesOptions>,
    /// After its first token, each choice waits until the caller wakes or aborts it with a control command.
    pub waits_after_prefill: bool,
    /// How many leading tokens later requests are expected to share. A recurrent state is cached at that position.
    pub shared_prefix: usize,
    /// The client is likely to cancel during the prefill and to send a similar prompt. A recurrent state is then cached
    /// after every chunk.
    pub expects_cancel: bool,
    /// Names beside its id by which the request can be aborted.
    pub aliases: Vec<Arc<str>>,
    pub cache_salt: Option<Arc<str>>,
    /// The digest of the client's API key. Requests with different ones share nothing in the prefix cache.
    pub cache_scope: Option<[u8; 32]>,
    /// The prompts' blocks are leased to a decode server, under the request's id.
    pub leases_prompts: bool,
    /// The prefill server that holds the prompts' blocks. The lease is that of the first prompt.
    pub remote_prefill: Option<RemotePrefill>,
    pub priority: i64,
}

impl RequestOptions {
    /// One generated choice for each prompt.
    pub fn new(max_tokens: MaxTokens) -> Self {
        Self {
            task: Task::Generate,
            adapter: None,
            n: 1,
            max_tokens,
            truncate_to: usize::MAX,
            truncates_right: false,
            text: TextOptions::default(),
            prompt_logprobs: None,
            prompt_logprobs_start: 0,
            ranks_prompt_tokens: false,
            routes: None,
            waits_after_prefill: false,
            shared_prefix: 0,
            expects_cancel: false,
            aliases: Vec::new(),
            cache_salt: None,
            cache_scope: None,
            leases_prompts: false,
            remote_prefill: None,
            priority: 0,
        }
    }
}

/// How an output's tokens become text.
#[derive(Clone, Default)]
pub struct TextOptions {
    pub stops: Arc<[String]>,
    pub include_stop: bool,
    pub skip_special_tokens: bool,
    /// Thinking goes to the output's `reasoning` without its tags, and stop strings apply to the answer alone.
    pub split_reasoning: bool,
}

pub struct Prompt {
    pub tokens: Arc<Vec<u32>>,
    pub max_tokens: usize,
}

#[derive(Debug)]
pub enum ValidationError {
    Field(FieldError),
    ContextLength(Overflow),
}

/// A request that does not fit in the context.
#[derive(Debug)]
pub struct Overflow {
    pub field: String,
    pub context: usize,
    /// The prompt's length, or a lower bound on it.
    pub prompt_tokens: usize,
    /// What does not fit, as a clause that follows "However,".
    pub cause: String,
}

impl From<FieldError> for ValidationError {
    fn from(error: FieldError) -> Self {
        Self::Field(error)
    }
}

/// A shared, read-only handle to a valid request: every prompt has at least one token, only ids of the vocabulary, and
/// room for its output.
#[derive(Clone)]
pub struct Request(Arc<RequestData>);

pub struct RequestData {
    /// The server makes the id, so it is safe in file names.
    pub id: Arc<str>,
    pub prompts: Vec<Prompt>,
    pub params: Arc<SamplingParams>,
    pub options: RequestOptions,
    pub account: Arc<Account>,
}

impl Deref for Request {
    type Target = RequestData;

    fn deref(&self) -> &RequestData {
        &self.0
    }
}

impl Request {
    /// A hyphen follows the prefix, unless that ends with an underscore.
    pub fn new_id(prefix: &str) -> Arc<str> {
        format!("{prefix}{}{:032x}", if prefix.ends_with('_') { "" } else { "-" }, rand::random::<u128>()).into()
    }

    /// Errors about the prompts name `field`.
    pub fn new(
        id_prefix: &str,
        (field, prompts): (&str, Vec<Vec<u32>>),
        params: SamplingParams,
        options: RequestOptions,
        max_model_len: usize,
    ) -> Result<Self, ValidationError> {
        match &options.task {
            Task::Score { token_ids, .. } => params.context.check_ids(field, token_ids)?,
            Task::Labels(labels) => labels.iter().try_for_each(|label| params.context.check_ids("labels", label))?,
            Task::Generate | Task::Pool { .. } => {}
        }
        let validate = |tokens| validate_prompt(field, tokens, &params, &options, max_model_len);
        let request = RequestData {
            id: Self::new_id(id_prefix),
            prompts: prompts.into_iter().map(validate).collect::<Result<_, _>>()?,
            params: Arc::new(params),
            options,
            account: budget::current_account(),
        };
        let tokens = request.prompt_tokens() * request.options.n;
        check_size(&request.params.context.limits, field, request.num_choices(), tokens)?;
        Ok(Self(Arc::new(request)))
    }
}

impl RequestData {
    pub fn num_choices(&self) -> usize {
        self.prompts.len() * self.options.n
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.tokens.len()).sum()
    }

    /// How many tokens this choice will have at least, unless it is aborted or fails.
    pub fn guaranteed_tokens(&self, choice: usize) -> usize {
        let SamplingParams { grammar, ignore_eos, stop_token_ids, min_tokens, .. } = &*self.params;
        match *ignore_eos && stop_token_ids.is_empty() && self.options.text.stops.is_empty() {
            _ if grammar.is_some() => 0,
            true => self.prompts[choice / self.options.n].max_tokens,
            false => *min_tokens,
        }
    }

    /// The memory that the engine needs for the request, apart from what grows with the output.
    pub fn engine_bytes(&self) -> usize {
        let RequestOptions { n, prompt_logprobs, prompt_logprobs_start, routes, .. } = self.options;
        let positions =
            |start| self.prompts.iter().map(|prompt| prompt.tokens.len().saturating_sub(start)).sum::<usize>();
        let entry_bytes = |count| TokenLogprobs::bytes(count + self.params.logprob_token_ids.len());
        let logprobs = prompt_logprobs.map_or(0, |count| positions(prompt_logprobs_start) * entry_bytes(count));
        let pooled = if let Task::Pool { width, .. } = self.options.task { width * size_of::<f32>() } else { 0 };
        let route_ids = routes.map_or(0, |RoutesOptions { start, layers, top_k }| positions(start) * layers * top_k);
        let tokens = n * self.prompt_tokens() * TOKEN_BYTES;
        self.num_choices() * (CHOICE_BYTES + pooled) + tokens + logprobs + route_ids * size_of::<ExpertId>()
    }
}

/// `tokens` counts a prompt once for each of its choices.
pub fn check_size(limits: &Limits, field: &str, choices: usize, tokens: usize) -> Result<(), FieldError> {
    limits.choices.check(field, choices)?;
    limits.prompt_tokens.check(field, tokens)
}

fn validate_prompt(
    field: &str,
    mut tokens: Vec<u32>,
    params: &SamplingParams,
    options: &RequestOptions,
    context: usize,
) -> Result<Prompt, ValidationError> {
    params.context.check_ids(field, &tokens)?;
    if options.truncates_right {
        tokens.truncate(options.truncate_to);
    }
    tokens.drain(..tokens.len().saturating_sub(options.truncate_to));
    let length = tokens.len();
    if length == 0 {
        return Err(FieldError::new(field, "a prompt must have at least one token").into());
    }
    if let Some(RoutesOptions { start, .. }) = options.routes.filter(|routes| routes.start > length) {
        let reason = format!("must be at most the prompt's length, which is {length}, not {start}");
        return Err(FieldError::new(RoutesOptions::START_FIELD, reason).into());
    }
    let max_tokens = match options.max_tokens {
        MaxTokens::Exact(count) => count,
        MaxTokens::UpTo(count) => count.min(context.saturating_sub(length).max(1)),
    };
    let total = length as u128 + max_tokens as u128;
    if total > context as u128 {
        let cause = format!("the request needs {total}: {length} in the prompt and {max_tokens} to generate");
        let field = if length < context { "max_tokens" } else { field }.into();
        return Err(ValidationError::ContextLength(Overflow { field, context, prompt_tokens: length, cause }));
    }
    if params.min_tokens > max_tokens {
        return Err(FieldError::new("min_tokens", format!("must be at most max_tokens, which is {max_tokens}")).into());
    }
    params.check_masks(&tokens, max_tokens)?;
    tokens.shrink_to_fit();
    Ok(Prompt { tokens: tokens.into(), max_tokens })
}
