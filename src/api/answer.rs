//! One answer as a list of items that never interleave, for the protocols that have no choices: Responses and Messages.

use std::collections::VecDeque;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::body::CheckContext;
use super::chat_prompt::{ChatPrompt, call_id};
use super::choice_buffer::ChoiceBuffer;
use super::http_response::KEEP_ALIVE;
use super::kv_transfer::TransferParams;
use super::output_stream::OutputStream;
use super::request_builder::GenerationFields;
use super::request_context::RequestContext;
use super::token_reports::{NamedTokens, TokenReports};
use super::usage::Usage;
use super::{ApiError, Server};
use crate::chat::{AnswerParser, Conversation, Event, TemplateFields};
use crate::engine::{FinishReason, MaxTokens, Request};
use crate::fields::{FieldError, Fields, wire};
use crate::sampling::grammar::GrammarFields;

/// The memory of an item, apart from its text.
const ITEM_BYTES: usize = 1 << 10;

wire! {
    pub struct AnswerFields includes TemplateFields, GenerationFields, GrammarFields {
        /// Add the ids of the prompt's and the answer's tokens to the response.
        optional return_token_ids: bool = false;
    }
}

/// A validated request for one answer.
pub struct AnswerRequest {
    pub request: Request,
    parser: AnswerParser,
    returns_token_ids: bool,
    returns_traces: bool,
}

impl AnswerRequest {
    /// `logprobs` is the number of top logprobs for each token, if logprobs are wanted.
    pub fn take(
        context: &mut CheckContext,
        fields: &mut Fields,
        id_prefix: &str,
        conversation: Conversation,
        max_tokens: MaxTokens,
        logprobs: Option<usize>,
        named: NamedTokens,
    ) -> Result<Self, ApiError> {
        fields.refuse("return_routed_experts", &[json!(false)])?;
        let ChatPrompt { mut builder, tokens, parser } = ChatPrompt::take(context, fields, conversation, max_tokens)?;
        if builder.options.n > 1 {
            return Err(FieldError::new("n", "must be 1, because this protocol has room for one answer").into());
        }
        named.apply(&mut builder.params, logprobs)?;
        builder.offer_transfer();
        let (returns_token_ids, returns_traces) =
            (AnswerFields::take(fields)?.return_token_ids, builder.returns_traces);
        Ok(Self {
            request: builder.build(id_prefix, "messages", vec![tokens])?,
            parser,
            returns_token_ids,
            returns_traces,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ItemKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Clone, Debug)]
pub struct Item {
    pub kind: ItemKind,
    /// The text so far. For a call, it is the JSON of the arguments.
    pub text: String,
    /// False while the item is being generated, and if it was cut off.
    pub is_complete: bool,
}

/// What has just happened to an answer. An index is that of an item in [`Answer::items`].
#[derive(Debug)]
pub enum Step {
    /// The item has begun, and has no text yet.
    Start(usize),
    Delta(usize, String),
    End(usize),
    /// Nothing has happened for some time, so a stream should show its client that it is alive.
    Idle,
}

/// An answer, as far as its steps have been read.
pub struct Answer {
    pub request: Request,
    pub items: Vec<Item>,
    /// The tokens with their logprobs, and the finish reason. Its text has been moved to the items.
    pub buffer: ChoiceBuffer,
    pub usage: Usage,
    returns_token_ids: bool,
    returns_traces: bool,
}

/// The fields that sconce adds to a finished response.
#[derive(Serialize, JsonSchema)]
pub struct AnswerExtensions<'a> {
    seed: i128,
    system_fingerprint: &'a str,
    weight_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(flatten)]
    reports: TokenReports<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<TransferParams<'a>>,
}

impl Answer {
    pub fn has_calls(&self) -> bool {
        self.items.iter().any(|item| item.is_complete && matches!(item.kind, ItemKind::Call { .. }))
    }

    pub fn extensions<'a>(&'a self, server: &'a Server) -> AnswerExtensions<'a> {
        let Self { request, buffer, .. } = self;
        AnswerExtensions {
            seed: request.params.seed,
            system_fingerprint: &server.fingerprint,
            kv_transfer_params: TransferParams::of(server, request),
            weight_version: &buffer.weight_version,
            prompt_token_ids: self.returns_token_ids.then(|| &request.prompts[0].tokens[..]),
            reports: TokenReports::new(request, buffer, self.returns_token_ids, self.returns_traces),
        }
    }
}

/// Generates an answer. Dropping it cancels the request.
pub struct AnswerStream {
    pub answer: Answer,
    outputs: OutputStream,
    parser: AnswerParser,
    /// The events that have not become steps yet.
    events: VecDeque<Event>,
    /// Whether the last item has had its `Start` but not its `End`.
    is_item_open: bool,
}

impl AnswerStream {
    pub fn submit(context: RequestContext, request: AnswerRequest) -> Result<Self, ApiError> {
        let AnswerRequest { request, parser, returns_token_ids, returns_traces } = request;
        let buffer = ChoiceBuffer::new(&request, returns_traces, request.guaranteed_tokens(0))?;
        let outputs = OutputStream::submit(context, vec![request.clone()])?;
        let answer =
            Answer { request, items: Vec::new(), buffer, usage: outputs.usage, returns_token_ids, returns_traces };
        Ok(Self { answer, outputs, parser, events: VecDeque::new(), is_item_open: false })
    }

    pub fn context(&self) -> &RequestContext {
        &self.outputs.context
    }

    /// The next step, or `None` once the answer has finished and its last item has ended.
    pub async fn next(&mut self) -> Result<Option<Step>, ApiError> {
        let deadline = Instant::now() + KEEP_ALIVE;
        loop {
            if let Some(event) = self.events.pop_front() {
                return self.apply(event).map(Some);
            }
            if let Some(finish) = &self.answer.buffer.finish
                && self.is_item_open
            {
                let is_call = matches!(self.answer.items.last(), Some(Item { kind: ItemKind::Call { .. }, .. }));
                return Ok(Some(self.end_item(!is_call && finish.name() == "stop")));
            }
            let Ok(output) = timeout_at(deadline, self.outputs.next()).await else { return Ok(Some(Step::Idle)) };
            let Some(output) = output? else { return Ok(None) };
            self.answer.buffer.push(output)?;
            self.answer.usage = self.outputs.usage;
            self.events = read_events(&mut self.parser, &mut self.answer.buffer).into();
        }
    }

    /// Waits for the whole answer.
    pub async fn collect(mut self) -> Result<Arc<Answer>, ApiError> {
        while self.next().await?.is_some() {}
        Ok(Arc::new(self.answer))
    }

    /// An event that begins an item takes several steps, so it is put back until its last.
    fn apply(&mut self, event: Event) -> Result<Step, ApiError> {
        let open = self.answer.items.last().filter(|_| self.is_item_open).map(|item| &item.kind);
        let kind = match (event, open) {
            (Event::Reasoning(text), Some(ItemKind::Reasoning))
            | (Event::Text(text), Some(ItemKind::Text))
            | (Event::Arguments(text), Some(ItemKind::Call { .. })) => {
                let index = self.answer.items.len() - 1;
                self.answer.items[index].text += &text;
                return Ok(Step::Delta(index, text));
            }
            (Event::CallEnd, Some(_)) => return Ok(self.end_item(true)),
            (Event::Arguments(_) | Event::CallEnd, _) => {
                return Err(ApiError::internal("a call's events are out of order"));
            }
            (event, Some(open)) => {
                let is_call = matches!(open, ItemKind::Call { .. });
                self.events.push_front(event);
                return Ok(self.end_item(!is_call));
            }
            (Event::CallStart(name), None) => ItemKind::Call { id: call_id(), name },
            (event, None) => {
                let kind = if matches!(event, Event::Reasoning(_)) { ItemKind::Reasoning } else { ItemKind::Text };
                self.events.push_front(event);
                kind
            }
        };
        self.context().account.charge(ITEM_BYTES)?;
        self.answer.items.push(Item { kind, text: String::new(), is_complete: false });
        self.is_item_open = true;
        Ok(Step::Start(self.answer.items.len() - 1))
    }

    fn end_item(&mut self, is_complete: bool) -> Step {
        let index = self.answer.items.len() - 1;
        (self.answer.items[index].is_complete, self.is_item_open) = (is_complete, false);
        Step::End(index)
    }
}

/// Moves the text out of a buffer, and parses it.
pub fn read_events(parser: &mut AnswerParser, buffer: &mut ChoiceBuffer) -> Vec<Event> {
    let mut events = Vec::new();
    parser.push(&std::mem::take(&mut buffer.reasoning), &std::mem::take(&mut buffer.text), &mut events);
    if let Some(finish) = &buffer.finish {
        parser.finish(matches!(finish, FinishReason::End | FinishReason::StopToken(_)), &mut events);
    }
    events
}
