//! `POST /v1/chat/completions`, and vLLM's form of it for several conversations.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::answer::read_events;
use super::body::{Body, Check, CheckContext};
use super::chat_input::{Conversation, take_conversation};
use super::chat_prompt::{ChatPrompt, call_id};
use super::choice_buffer::ChoiceBuffer;
use super::json_writer::List;
use super::openai_format::{ChoicePart, PromptReports, ResponseFields, ResponseFormat, ResponseOptions};
use super::openai_response::respond;
use super::prompt_logprobs::{self, PromptLogprobsField};
use super::request_builder::GenerationFields;
use super::token_reports::{ChatLogprob, NamedTokens};
use super::{ApiError, compat};
use crate::chat::{AnswerParser, Event, Role};
use crate::engine::Request;
use crate::fields::{FieldError, Fields, Must, wire};
use crate::sampling::grammar::GrammarFields;
use crate::text::Tokenizer;

pub const OUTPUT_LENGTH: Must<i64> = Must("at least 1, or -1", |&tokens| tokens >= 1 || tokens == -1);

wire! {
    pub struct ChatRequest includes Conversation, GenerationFields, ResponseFields, GrammarFields, NamedTokens, PromptLogprobsField {
        /// The output may run to the end of the context if this is -1, or if it is absent and the server has no
        /// default.
        optional max_completion_tokens: i64, OUTPUT_LENGTH;
        /// The older name of `max_completion_tokens`.
        optional max_tokens: i64, OUTPUT_LENGTH;
        optional logprobs: bool = false;
        /// How many of the most likely tokens are reported at each position. It needs `logprobs`.
        optional top_logprobs: usize = 0;
        /// With `false`, the model still thinks, but the response leaves its reasoning out.
        optional include_reasoning: bool = true;
        /// If the last message is the assistant's, put its content before the answer.
        optional echo: bool = false;
        /// Return the prompt that the template wrote, as `prompt_text`.
        optional return_prompt_text: bool = false;
    }
}

wire! {
    pub struct ChatBatchRequest includes ChatRequest {
        /// A list of conversations. A choice's index is conversation × `n` + sample.
        required messages: Vec<Vec<Value>>;
    }
}

pub const CHECK: Check<(Request, ChatCompletion)> = |context, fields| {
    compat::translated(fields, &[compat::SAMPLING, compat::CHAT], |fields| check(context, fields, Vec::new()))
};

pub async fn complete(body: Body) -> Result<Response, ApiError> {
    let (context, (request, format)) = body.admit(None, CHECK).await?;
    respond(context, request, format.options, format).await
}

pub async fn complete_batch(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> = |context, fields| {
        compat::translated(fields, &[compat::SAMPLING, compat::CHAT], |fields| check_batch(context, fields))
    };
    let (context, (request, format)) = body.admit(None, check).await?;
    respond(context, request, format.options, format).await
}

/// The first conversation is checked like a single one, and the others add their prompts to its request.
fn check_batch(context: &mut CheckContext, fields: &mut Fields) -> Result<(Request, ChatCompletion), ApiError> {
    let server = context.server;
    // These would differ between the conversations, and the response has only one place for each.
    for name in ["stream", "continue_final_message", "echo", "prompt_logprobs", "return_prompt_text"] {
        fields.refuse(name, &[json!(false)])?;
    }
    let mut conversations = ChatBatchRequest::take(fields)?.messages.into_iter();
    server.limits().choices.check("messages", conversations.len())?;
    let first =
        conversations.next().ok_or_else(|| FieldError::new("messages", "must hold at least one conversation"))?;
    let render = |(messages, index): (Vec<Value>, usize)| {
        let mut own = fields.clone();
        own.set("messages", messages);
        let tokens = take_conversation(&mut own, server.limits())
            .and_then(|conversation| server.chat.render(conversation, &mut own)?.tokens());
        tokens.map_err(|error| FieldError {
            field: error.field.replacen("messages", &format!("messages[{index}]"), 1),
            ..error
        })
    };
    let further_prompts = conversations.zip(1..).map(render).collect::<Result<_, _>>()?;
    fields.set("messages", first);
    check(context, fields, further_prompts)
}

fn check(
    context: &mut CheckContext,
    fields: &mut Fields,
    further_prompts: Vec<Vec<u32>>,
) -> Result<(Request, ChatCompletion), ApiError> {
    let server = context.server;
    fields.refuse("modalities", &[json!(["text"])])?;
    for name in ["audio", "web_search_options"] {
        fields.refuse(name, &[json!(false)])?;
    }
    let conversation = take_conversation(fields, server.limits())?;
    let (requested, named) = (ChatRequest::take(fields)?, NamedTokens::take_if_any(fields)?);
    let scoring = PromptLogprobsField::take_if_any(fields)?;
    let echoed = conversation.messages.last().filter(|last| requested.echo && last.role == Role::Assistant);
    let echoed = echoed.map_or_else(String::new, |last| last.content.clone());
    server.limits().logprobs.check("top_logprobs", requested.top_logprobs)?;
    if requested.top_logprobs > 0 && !requested.logprobs {
        return Err(FieldError::new("top_logprobs", "needs `logprobs` to be true").into());
    }
    let defaults = &server.defaults.with_model;
    let max_tokens = defaults.max_tokens(requested.max_completion_tokens.or(requested.max_tokens), usize::MAX);
    let ChatPrompt { mut builder, tokens, parser } = ChatPrompt::take(context, fields, conversation, max_tokens)?;
    let options = ResponseOptions::take(fields, &mut builder)?;
    named.apply(&mut builder.params, requested.logprobs.then_some(requested.top_logprobs))?;
    let prompt_logprobs = scoring.apply(&mut builder, options.stream)?;
    let request = builder.build("chatcmpl", "messages", std::iter::once(tokens).chain(further_prompts).collect())?;
    let (tokenizer, prompt) = (&server.sampling_context.tokenizer, &request.prompts[0].tokens);
    let prompt_text = requested.return_prompt_text.then(|| tokenizer.decode(prompt, false)).transpose();
    request.account.charge(request.num_choices() * 2 * echoed.len())?;

    let format = ChatCompletion {
        tokenizer: Arc::clone(tokenizer),
        includes_reasoning: requested.include_reasoning,
        prompt_text: prompt_text.map_err(|error| FieldError::new("return_prompt_text", error))?,
        prompt_logprobs,
        echoed,
        options,
        with_logprobs: request.params.logprobs.is_some(),
        prompt_token_ids: (options.return_token_ids && request.prompts.len() == 1).then(|| Arc::clone(prompt)),
        parser,
    };
    Ok((request, format))
}

#[derive(Serialize, JsonSchema)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

/// The SDKs concatenate the strings of a stream's chunks, so everything except the arguments is sent only once.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ToolCall")]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

impl ToolCall {
    /// The call with this index in its choice, without arguments. Only its first chunk has a `name`.
    fn new(index: usize, name: Option<String>, is_streamed: bool) -> Self {
        Self {
            index: is_streamed.then_some(index),
            id: name.is_some().then(call_id),
            kind: name.is_some().then_some("function"),
            function: Function { name, arguments: String::new() },
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: &'a str,
    /// The same text, for the clients that know it by this name.
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "<[ToolCall]>::is_empty")]
    tool_calls: &'a [ToolCall],
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobs")]
struct Logprobs<'a> {
    content: List<'a, ChatLogprob<'a>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Chat")]
pub struct Content<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message<'a>>,
    logprobs: Option<Logprobs<'a>>,
}

pub struct ChatCompletion {
    tokenizer: Arc<Tokenizer>,
    pub options: ResponseOptions,
    with_logprobs: bool,
    includes_reasoning: bool,
    /// The text that goes before each answer.
    echoed: String,
    prompt_token_ids: Option<Arc<Vec<u32>>>,
    prompt_text: Option<String>,
    prompt_logprobs: Option<usize>,
    parser: AnswerParser,
}

/// A buffer's text, split into reasoning, content and tool calls.
#[derive(Default)]
pub struct Processed {
    is_opening: bool,
    reasoning: String,
    content: String,
    calls: Vec<ToolCall>,
    /// Whether the choice has had a complete tool call so far.
    has_calls: bool,
}

impl ResponseFormat for ChatCompletion {
    /// The parser, and the number of calls that have begun.
    type State = (AnswerParser, usize);
    type Processed = Processed;
    type Content<'a> = Content<'a>;
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn start(&self) -> Self::State {
        (self.parser.clone(), 0)
    }

    fn opening(&self) -> Option<Processed> {
        Some(Processed { is_opening: true, ..Processed::default() })
    }

    fn process(&self, (parser, num_calls): &mut Self::State, _: usize, buffer: &mut ChoiceBuffer) -> Processed {
        let (mut processed, is_streamed) = (Processed::default(), self.options.stream);
        if buffer.prompt.is_some() {
            processed.content += &self.echoed;
        }
        for event in read_events(parser, buffer) {
            match event {
                Event::Reasoning(text) if self.includes_reasoning => processed.reasoning += &text,
                Event::Text(text) => processed.content += &text,
                Event::CallStart(name) => {
                    processed.calls.push(ToolCall::new(*num_calls, Some(name), is_streamed));
                    *num_calls += 1;
                }
                Event::Arguments(text) => {
                    let mut call =
                        processed.calls.pop().unwrap_or_else(|| ToolCall::new(*num_calls - 1, None, is_streamed));
                    call.function.arguments += &text;
                    processed.calls.push(call);
                }
                Event::Reasoning(_) | Event::CallEnd => {}
            }
        }
        Processed { has_calls: parser.has_calls(), ..processed }
    }

    fn content<'a>(&'a self, ChoicePart { buffer, processed, .. }: &'a ChoicePart<Processed>) -> Content<'a> {
        let Processed { is_opening, reasoning, content, calls, .. } = processed;
        let is_start = *is_opening || !self.options.stream;
        let message = Message {
            role: is_start.then_some("assistant"),
            content: (!content.is_empty() || (is_start && calls.is_empty())).then_some(content),
            reasoning_content: reasoning,
            reasoning,
            tool_calls: calls,
        };
        let entry = |(token, top)| ChatLogprob::new(&self.tokenizer, token, top, self.options.tokens_as_ids);
        // The Python SDK counts the logprobs of a choice's first chunk twice, so that chunk has none.
        let logprobs =
            (self.with_logprobs && !is_opening).then(|| Logprobs { content: List::of(buffer.logprobs().map(entry)) });
        match self.options.stream {
            true => Content { delta: Some(message), message: None, logprobs },
            false => Content { delta: None, message: Some(message), logprobs },
        }
    }

    fn finish_reason_on_stop(processed: &Processed) -> &'static str {
        if processed.has_calls { "tool_calls" } else { "stop" }
    }

    fn prompt_reports<'a>(&'a self, first_choice: Option<&'a ChoiceBuffer>) -> PromptReports<'a> {
        let scores = first_choice.zip(self.prompt_logprobs);
        PromptReports {
            prompt_token_ids: self.options.or_null(self.prompt_token_ids.as_ref().map(|ids| &ids[..])),
            prompt_logprobs: self
                .options
                .or_null(scores.map(|(buffer, count)| prompt_logprobs::list(&self.tokenizer, buffer, count))),
            prompt_text: self.options.or_null(self.prompt_text.as_deref()),
        }
    }
}
