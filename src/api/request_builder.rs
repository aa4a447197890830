//! The fields that all generating routes share, and the checks that turn them into the engine's request.

use std::fmt;
use std::sync::Arc;

use axum::http::StatusCode;

use super::body::ModelField;
use super::{ApiError, Server, peers};
use crate::engine::{Prompt, Request, TextOptions};
use crate::fields::{AtLeast, FieldError, Fields, Limits, Must, OneOrMany, wire};
use crate::sampling::grammar::{CompileError, Grammar, RequestCompiler, Source};
use crate::sampling::{SamplingContext, SamplingFields, SamplingParams};

pub const SHORT_NAME: Must<Arc<str>> = Must("1 to 256 bytes", |name| (1..=256).contains(&name.len()));
pub const CACHE_SALT: Must<Arc<str>> = Must("1 to 1024 bytes", |salt| (1..=1024).contains(&salt.len()));

wire! {
    pub struct GenerationFields includes ModelField, SamplingFields, TextFields {
        /// The choices for each prompt.
        optional n: usize = 1, AtLeast(1);
        /// Keep the prompt's last so many tokens. -1 keeps what fits beside `max_tokens`.
        optional truncate_prompt_tokens: i64, Must("above 0, or -1", |&count: &i64| count > 0 || count == -1);
        /// Requests with different salts share no cached page.
        optional cache_salt: Arc<str>, CACHE_SALT;
        /// Lower runs first.
        optional priority: i64 = 0;
    }
}

wire! {
    struct TextFields {
        /// Strings that end the output. In chat they apply only to the answer.
        optional stop: OneOrMany<String>;
        optional include_stop_str_in_output: bool = false;
        optional skip_special_tokens: bool = true;
    }
}

/// The values of the fields that a request leaves out.
pub struct SamplingDefaults {
    /// The config file's, and then the model's.
    pub with_model: DefaultFields,
    /// Only the config file's. Rollouts must not be truncated or penalised without their trainer knowing.
    pub configured: DefaultFields,
}

pub struct DefaultFields {
    fields: Fields,
    /// Unlike a request's own, this shrinks to the room that the prompt leaves.
    max_tokens: Option<usize>,
}

impl SamplingDefaults {
    /// The config file's `[sampling]` wins over the model's file. Both are checked as a request would be.
    pub fn new(
        mut configured: Fields,
        mut from_model: Fields,
        sampling_context: &Arc<SamplingContext>,
    ) -> anyhow::Result<Self> {
        let check = |fields: &Fields| {
            let mut fields = fields.clone();
            SamplingParams::take(&mut fields, sampling_context)?;
            take_text_options(&mut fields, &sampling_context.limits)?;
            fields.finish()
        };
        let config_error =
            |error: FieldError| anyhow::anyhow!("the config file must be mended: {}", error.within("sampling"));
        let model_error =
            |error| anyhow::anyhow!("the model's sampling defaults: {error}; use --generation-config none");
        let max_tokens = configured.take("max_tokens").map_err(config_error)?;
        let mut with_model = DefaultFields {
            max_tokens: max_tokens.or(from_model.take("max_tokens").map_err(model_error)?),
            fields: configured.clone(),
        };
        check(&configured).map_err(config_error)?;
        with_model.fields.inherit(&from_model);
        check(&with_model.fields).map_err(model_error)?;
        Ok(Self { with_model, configured: DefaultFields { fields: configured, max_tokens } })
    }
}

impl fmt::Display for SamplingDefaults {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.with_model.fields)?;
        self.with_model.max_tokens.map_or(Ok(()), |max_tokens| write!(out, ", max_tokens {max_tokens}"))
    }
}

/// How long an output may be.
#[derive(Clone, Copy)]
pub struct MaxTokens {
    /// The request's own limit, which must fit.
    pub requested: Option<usize>,
    /// Otherwise this, or the room that the prompt leaves.
    pub default: usize,
}

impl MaxTokens {
    /// A negative `max_tokens` runs to the context's end.
    pub fn new(max_tokens: Option<i64>, defaults: &DefaultFields, route_default: usize) -> Self {
        match max_tokens.map(usize::try_from) {
            Some(Err(_)) => Self { requested: None, default: usize::MAX },
            requested => Self {
                requested: requested.and_then(Result::ok),
                default: defaults.max_tokens.unwrap_or(route_default),
            },
        }
    }
}

/// A request, short of its prompts.
#[derive(Clone)]
pub struct RequestBuilder {
    pub params: SamplingParams,
    pub text: TextOptions,
    /// The client asked for traces, and not only the trace file.
    pub returns_traces: bool,
    pub prompt_logprobs: Option<usize>,
    pub limit: MaxTokens,
    pub n: usize,
    truncate_to: Option<usize>,
    pub cache_salt: Option<Arc<str>>,
    priority: i64,
}

impl RequestBuilder {
    pub fn take(
        server: &Server,
        fields: &mut Fields,
        defaults: &DefaultFields,
        limit: MaxTokens,
    ) -> Result<Self, FieldError> {
        let has_own_minimum = fields.get("min_tokens").is_some();
        fields.inherit(&defaults.fields);
        fields.take_value("user");
        peers::refuse_unsupported(fields)?;
        let GenerationFields { n, truncate_prompt_tokens: truncate_to, cache_salt, priority } =
            GenerationFields::take(fields)?;
        server.limits().samples.check("n", n)?;
        let mut params = SamplingParams::take(fields, &server.sampling_context)?;
        if let Some(max_tokens) = limit.requested.filter(|_| !has_own_minimum) {
            params.min_tokens = params.min_tokens.min(max_tokens);
        }
        let returns_traces = params.trace;
        params.trace |= server.recorder.wants_traces();
        let all_that_fits = server.capacity.context.saturating_sub(limit.requested.unwrap_or(1)).max(1);
        Ok(Self {
            text: take_text_options(fields, server.limits())?,
            prompt_logprobs: None,
            truncate_to: truncate_to.map(|count| usize::try_from(count).unwrap_or(all_that_fits)),
            cache_salt,
            priority,
            params,
            returns_traces,
            limit,
            n,
        })
    }

    pub fn set_grammar(&mut self, compiler: &mut RequestCompiler, source: Option<Source>) -> Result<(), ApiError> {
        self.params.grammar = source.map(|source| compile(compiler, &source)).transpose()?;
        Ok(())
    }

    /// Refuses a text that is too long however it is tokenized, since tokenizing it would take seconds.
    pub fn check_text_length(&self, server: &Server, field: &str, text: &str) -> Result<(), ApiError> {
        match server.sampling_context.tokenizer.fewest_tokens(text) {
            fewest if fewest > server.capacity.context && self.truncate_to.is_none() => {
                let reason =
                    format!("the context is {} tokens, but the prompt has at least {fewest}", server.capacity.context);
                Err(ApiError::context_length_exceeded(field, reason))
            }
            _ => Ok(()),
        }
    }

    /// How many of a prompt's first tokens `truncate_prompt_tokens` drops.
    pub fn dropped_tokens(&self, length: usize) -> usize {
        self.truncate_to.map_or(0, |keep| length.saturating_sub(keep))
    }

    /// `field` is where the prompts came from.
    pub fn into_request(
        self,
        server: &Server,
        id_prefix: &str,
        field: &str,
        prompts: Vec<Vec<u32>>,
    ) -> Result<Request, ApiError> {
        let prompts: Vec<Prompt> =
            prompts.into_iter().map(|tokens| self.check_prompt(server, field, tokens)).collect::<Result<_, _>>()?;
        let tokens: usize = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        check_size(server, field, prompts.len() * self.n, tokens * self.n)?;
        if server.synthetic_acceptance && self.params.grammar.is_some() {
            let reason = "this server forces the acceptance of drafts, so it cannot keep to a grammar";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, reason));
        }
        let Self { params, text, prompt_logprobs, n, cache_salt, priority, .. } = self;
        let id = format!("{id_prefix}-{:032x}", rand::random::<u128>()).into();
        let plain = Request::plain(id, prompts, Arc::new(params));
        Ok(Request { n, text, prompt_logprobs, cache_salt, priority, ..plain })
    }

    fn check_prompt(&self, server: &Server, field: &str, mut tokens: Vec<u32>) -> Result<Prompt, ApiError> {
        server.sampling_context.check_ids(field, &tokens)?;
        tokens.drain(..self.dropped_tokens(tokens.len()));
        if tokens.is_empty() {
            return Err(FieldError::new(field, "a prompt must have at least one token").into());
        }
        let (context, length) = (server.capacity.context, tokens.len());
        let max_tokens = self.limit.requested.unwrap_or(self.limit.default.min(context.saturating_sub(length).max(1)));
        if length.saturating_add(max_tokens) > context {
            let total = length as u128 + max_tokens as u128;
            let reason = format!(
                "the context is {context} tokens, but the request needs {total}: {length} in the prompt and {max_tokens} to generate"
            );
            return Err(ApiError::context_length_exceeded(if length < context { "max_tokens" } else { field }, reason));
        }
        if self.params.min_tokens > max_tokens {
            return Err(
                FieldError::new("min_tokens", format!("must be at most max_tokens, which is {max_tokens}")).into()
            );
        }
        self.params.check_masks(&tokens, max_tokens)?;
        tokens.shrink_to_fit();
        Ok(Prompt { tokens: tokens.into(), max_tokens })
    }
}

fn compile(compiler: &mut RequestCompiler, source: &Source) -> Result<Grammar, ApiError> {
    compiler.compile(source).map_err(|error| match error {
        CompileError::FieldError(reason) => FieldError::new(&source.field, reason).into(),
        CompileError::Budget(refusal) => refusal.into(),
        CompileError::Busy(lane) => ApiError::awaiting(lane),
        CompileError::Internal(_) => ApiError::internal(error),
    })
}

/// `tokens` counts a prompt once for each of its choices.
pub fn check_size(server: &Server, field: &str, choices: usize, tokens: usize) -> Result<(), FieldError> {
    server.limits().choices.check(field, choices)?;
    server.limits().prompt_tokens.check(field, tokens)
}

fn take_text_options(fields: &mut Fields, limits: &Limits) -> Result<TextOptions, FieldError> {
    let requested = TextFields::take(fields)?;
    let stops = requested.stop.map(OneOrMany::into_vec).unwrap_or_default();
    limits.stop_strings.check("stop", stops.len())?;
    stops.iter().try_for_each(|stop| limits.stop_bytes.check("stop", stop.len()))?;
    if stops.iter().any(String::is_empty) {
        return Err(FieldError::new("stop", "a stop string must not be empty"));
    }
    Ok(TextOptions {
        stops: stops.into(),
        include_stop: requested.include_stop_str_in_output,
        skip_special_tokens: requested.skip_special_tokens,
        split_reasoning: false,
        stop_after_first_tool_call: false,
    })
}
