//! Reads the fields that the routes share, and builds the engine's request from them.

use std::sync::Arc;

use axum::http::StatusCode;

use super::access::ApiKeyIndex;
use super::adapters::NamedAdapter;
use super::body::{CheckContext, ModelField};
use super::request_context::FallbackSeed;
use super::routed_experts::RoutesRequest;
use super::sampling_defaults::DefaultFields;
use super::text_fields::{TextFields, take_text_options};
use super::{ApiError, Server, compat};
use crate::chat::Infill;
use crate::engine::{MaxTokens, Overflow, Request, RequestOptions};
use crate::fields::{AtLeast, FieldError, Fields, Must, wire};
use crate::sampling::grammar::{CompileError, RequestCompiler, Source};
use crate::sampling::{SamplingFields, SamplingParams};

pub const SHORT_NAME: Must<Arc<str>> = Must("1 to 256 bytes", |name| (1..=256).contains(&name.len()));
pub const CACHE_SALT: Must<Arc<str>> = Must("1 to 1024 bytes", |salt| (1..=1024).contains(&salt.len()));
pub const TRUNCATION: Must<i64> = Must("above 0, or -1", |&count| count > 0 || count == -1);

wire! {
    pub struct SchedulingFields includes ModelField {
        /// The name of a loaded adapter, which `model` can also give.
        optional lora_path: String;
        /// Requests with different salts share nothing in the prefix cache.
        optional cache_salt: Arc<str>, CACHE_SALT;
        /// Requests with a lower value run first.
        optional priority: i64 = 0;
    }
}

wire! {
    pub struct GenerationFields includes SchedulingFields, SamplingFields, TextFields {
        /// The number of choices for each prompt.
        optional n: usize = 1, AtLeast(1);
        /// Keep only this many tokens from the end of the prompt. -1 keeps as many as fit beside `max_tokens`.
        optional truncate_prompt_tokens: i64, TRUNCATION;
        /// The side from which `truncate_prompt_tokens` removes tokens.
        optional truncation_side: TruncationSide = TruncationSide::Left;
    }
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TruncationSide {
    Left,
    Right,
}

/// A request without its prompts. A route sets all that it needs here, because the built request cannot be changed.
#[derive(Clone)]
pub struct RequestBuilder<'a> {
    pub server: &'a Server,
    adapter: Option<NamedAdapter>,
    pub params: SamplingParams,
    pub options: RequestOptions,
    /// The client asked for traces. `params.trace` is also set for the trace file.
    pub returns_traces: bool,
    pub routes: Option<RoutesRequest>,
}

impl<'a> RequestBuilder<'a> {
    pub fn take(
        context: &CheckContext<'a>,
        fields: &mut Fields,
        defaults: &DefaultFields,
        max_tokens: MaxTokens,
    ) -> Result<Self, ApiError> {
        Self::take_with_tools(context, fields, defaults, max_tokens, false)
    }

    /// For a route that only scores. It takes no sampling fields, and no defaults apply.
    pub fn take_without_sampling(
        context: &CheckContext<'a>,
        fields: &mut Fields,
        max_tokens: MaxTokens,
    ) -> Result<Self, ApiError> {
        fields.refuse("stream", &[false.into()])?;
        let params = SamplingParams::take(&mut Fields::default(), &context.server.sampling_context)?;
        let builder = Self::new(context, fields, params, max_tokens)?;
        Ok(compat::refuse_unsupported(fields).map(|()| builder)?)
    }

    fn new(
        context: &CheckContext<'a>,
        fields: &mut Fields,
        params: SamplingParams,
        max_tokens: MaxTokens,
    ) -> Result<Self, FieldError> {
        let (server, adapter) = (context.server, context.adapter.clone());
        fields.take_value("user");
        compat::drop_if_off(fields, "lora_path");
        let SchedulingFields { lora_path, cache_salt, priority } = SchedulingFields::take(fields)?;
        // `cached_tokens` would tell a client what others have sent, so each API key has a prefix cache of its own.
        let cache_scope = context.api_key.map(|ApiKeyIndex(index)| server.access.keys.digest(index));
        let remote_prefill = context.remote_prefill.clone();
        let options =
            RequestOptions { cache_salt, cache_scope, remote_prefill, priority, ..RequestOptions::new(max_tokens) };
        let mut builder = Self { server, adapter, params, options, returns_traces: false, routes: None };
        builder.set_adapter(lora_path.as_deref()).map(|()| builder)
    }

    /// Applies `lora_path`. It names an adapter that is loaded, and is never opened as a path.
    pub fn set_adapter(&mut self, lora_path: Option<&str>) -> Result<(), FieldError> {
        let Some(name) = lora_path.filter(|name| !name.is_empty()) else { return Ok(()) };
        let invalid = |reason: String| FieldError::new("lora_path", reason);
        let adapters =
            self.server.adapters.as_ref().ok_or_else(|| invalid("this server needs --enable-lora".into()))?;
        let named = adapters.find(name).ok_or_else(|| invalid(format!("no adapter is loaded as {name:?}")))?;
        match self.adapter.replace(named) {
            Some(other) if *other.name != *name => {
                Err(invalid(format!("contradicts `model`, which names {:?}", other.name)))
            }
            _ => Ok(()),
        }
    }

    /// On a prefill server, a request for one token is the first half of a gateway's request. Its prompts are then
    /// leased for the decode server, and the response must have `kv_transfer_params`.
    pub fn offer_transfer(&mut self) {
        let is_one_token = matches!(self.options.max_tokens, MaxTokens::Exact(1) | MaxTokens::UpTo(1));
        self.options.leases_prompts = is_one_token && self.server.block_sender().is_some();
    }

    /// Makes this a request to fill in the middle, and returns what builds its prompt. An error names `field`.
    pub fn set_infill(&mut self, field: &str) -> Result<&'a Infill, FieldError> {
        let infill = self.server.infill.as_ref();
        let infill = infill
            .ok_or_else(|| FieldError::new(field, "this model's tokenizer has no tokens for fill-in-the-middle"))?;
        if !self.params.ignore_eos {
            self.params.add_stop_tokens(&infill.stop_token_ids);
        }
        self.options.expects_cancel = true;
        Ok(infill)
    }

    pub fn take_with_tools(
        context @ &CheckContext { server, .. }: &CheckContext<'a>,
        fields: &mut Fields,
        defaults: &DefaultFields,
        max_tokens: MaxTokens,
        has_tools: bool,
    ) -> Result<Self, ApiError> {
        server.check_generates()?;
        let has_own_minimum = fields.get("min_tokens").is_some();
        let ignored = compat::follow_sampler_order(fields, &defaults.fields)?;
        fields.inherit(&defaults.fields);
        let has_seed = fields.get("seed").is_some();
        let GenerationFields { n, truncate_prompt_tokens, truncation_side } = GenerationFields::take(fields)?;
        fields.refuse("best_of", &[1.into(), n.into()])?;
        compat::refuse_unsupported(fields)?;
        server.limits().samples.check("n", n)?;
        let mut params = SamplingParams::take_with_tools(fields, &server.sampling_context, has_tools)?;
        if !has_seed {
            let seed = context.fallback_seed.map(|FallbackSeed(seed)| seed).or_else(|| server.defaults.next_seed());
            params.seed = seed.map_or(params.seed, i128::from);
        }
        ignored.into_iter().for_each(|name| fields.add_ignored(name));
        if let (MaxTokens::Exact(count) | MaxTokens::UpTo(count), false) = (max_tokens, has_own_minimum) {
            params.min_tokens = params.min_tokens.min(count);
        }
        let returns_traces = params.trace;
        params.trace |= server.recorder.wants_traces();
        let output_tokens = if let MaxTokens::Exact(count) = max_tokens { count } else { 1 };
        let all_that_fits = server.max_model_len().saturating_sub(output_tokens).max(1);
        let truncate_to = truncate_prompt_tokens.map_or(usize::MAX, |count| count.try_into().unwrap_or(all_that_fits));
        let text = take_text_options(fields, server.limits())?;
        let builder = Self::new(context, fields, params, max_tokens)?;
        Ok(Self {
            options: RequestOptions {
                n,
                truncate_to,
                truncates_right: truncation_side == TruncationSide::Right,
                text,
                ..builder.options
            },
            returns_traces,
            ..builder
        })
    }

    pub fn set_grammar(
        &mut self,
        compiler: &mut RequestCompiler,
        fields: &mut Fields,
        source: Option<Source>,
    ) -> Result<(), ApiError> {
        let Some(source) = source else { return Ok(()) };
        let (grammar, ignored) = compiler.compile_or_loosen(&source).map_err(|error| match error {
            CompileError::Invalid(reason) => FieldError::new(&source.field, reason).into(),
            CompileError::Budget(refusal) => refusal.into(),
            CompileError::Busy(lane) => ApiError::awaiting(lane),
            CompileError::Overloaded(_) => ApiError::new(StatusCode::TOO_MANY_REQUESTS, error),
            CompileError::Internal(_) => ApiError::internal(error),
        })?;
        self.params.grammar = Some(grammar);
        ignored.iter().for_each(|name| fields.add_ignored(name));
        Ok(())
    }

    /// Refuses a text that is too long however it is tokenized, since tokenizing it would take seconds.
    pub fn check_text_length(&self, field: &str, text: &str) -> Result<(), ApiError> {
        self.check_length(field, self.server.sampling_context.tokenizer.min_token_count(text))
    }

    /// Refuses a prompt that has at least `fewest` tokens, if those do not fit.
    pub fn check_length(&self, field: &str, fewest: usize) -> Result<(), ApiError> {
        let context = self.server.max_model_len();
        if fewest > context && self.options.truncate_to == usize::MAX {
            let cause = format!("the prompt has at least {fewest}");
            return Err(Overflow { field: field.into(), context, prompt_tokens: fewest, cause }.into());
        }
        Ok(())
    }

    /// `field` is the field that the prompts came from.
    pub fn build(self, id_prefix: &str, field: &str, prompts: Vec<Vec<u32>>) -> Result<Request, ApiError> {
        let Self { server, adapter, params, mut options, routes, .. } = self;
        options.adapter = adapter.map(|named| named.adapter);
        let shortest = || prompts.iter().map(Vec::len).fold(options.truncate_to, usize::min);
        options.routes = routes.map(|routes| routes.options(shortest()));
        let request = Request::new(id_prefix, (field, prompts), params, options, server.max_model_len());
        let request = request.map_err(|error| match routes {
            Some(routes) => ApiError::from(error).renamed(|field| routes.client_name(field)),
            None => error.into(),
        })?;
        if server.synthetic_acceptance && request.params.grammar.is_some() {
            let reason = "this server forces the acceptance of drafts, so it cannot keep to a grammar";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, reason));
        }
        Ok(request)
    }
}
