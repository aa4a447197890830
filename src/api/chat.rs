//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::body::Body;
use super::generation::{Generation, GenerationFields, OutputLimit};
use super::reply::{Format, ReplyOptions, respond};
use super::{ApiError, Server};
use crate::chat::tools::{CallDelta, CallParser, Parsed};
use crate::chat::{Conversation, Trimmer};
use crate::engine::{Request, Update};
use crate::fields::{AtLeast, Fields, Invalid, wire};
use crate::sampling::grammar::{GrammarFields, Source};
use crate::sampling::{Logprob, Scores};
use crate::text::Tokenizer;

wire! {
    pub struct ChatRequest includes Conversation, GenerationFields, GrammarFields {
        /// By default, the output may run to the context's end.
        optional max_completion_tokens: usize, AtLeast(1);
        /// The older name of `max_completion_tokens`.
        optional max_tokens: usize, AtLeast(1);
        optional logprobs: bool = false;
        /// How many of the best tokens are reported at each position.
        optional top_logprobs: usize = 0;
    }
}

pub async fn complete(body: Body) -> Result<Response, ApiError> {
    let (call, (request, options, format)) = body.admit(check).await?;
    respond(call, request, options, format).await
}

fn check(server: &Server, fields: &mut Fields) -> Result<(Request, ReplyOptions, ChatCompletion), ApiError> {
    fields.refuse("modalities", &[json!(["text"])])?;
    for name in ["audio", "web_search_options", "echo"] {
        fields.refuse(name, &[json!(false)])?;
    }
    let tags = server.environment.tags;
    let mut rendered = server.chat.render(fields)?;
    fields.fill("thinking_token_budget", rendered.thinking_budget.filter(|_| tags.thinking.is_some()));
    let asked = ChatRequest::take(fields)?;
    server.limits().logprobs.check("top_logprobs", asked.top_logprobs)?;
    if asked.top_logprobs > 0 && !asked.logprobs {
        return Err(Invalid::new("top_logprobs", "needs `logprobs` to be true").into());
    }
    let limit = OutputLimit { asked: asked.max_completion_tokens.or(asked.max_tokens), default: usize::MAX };
    let mut generation = Generation::take(server, fields, limit)?;
    generation.program.logprobs = asked.logprobs.then_some(asked.top_logprobs);
    generation.text.split_reasoning = true;
    generation.text.ends_with_first_call = rendered.tools.allow_one_call();
    if let Some(tags) = tags.tool_call.filter(|_| rendered.tools.are_forbidden()) {
        generation.program.ban(tags.open);
    }
    generation.check_text_length(server, "messages", rendered.text())?;
    let tokens = rendered.tokens()?;
    let source = rendered.tools.combine_grammar(Source::take(fields, server.limits())?, tags.tool_call)?;
    generation.program.grammar = source.map(|source| server.grammars.compile(&source)).transpose()?;
    let (request, options) = generation.into_request(server, "chatcmpl", "messages", vec![tokens])?;

    let tools = Arc::new(rendered.tools);
    let format = ChatCompletion {
        tokenizer: Arc::clone(&server.environment.tokenizer),
        options,
        with_logprobs: request.program.logprobs.is_some(),
        prompt_token_ids: options.return_token_ids.then(|| request.prompts[0].tokens.clone()),
        choices: (0..request.samples).map(|_| (Trimmer::default(), CallParser::new(Arc::clone(&tools)))).collect(),
    };
    Ok((request, options, format))
}

#[derive(Serialize, JsonSchema)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

/// The SDKs join repeated strings, so all but the arguments is sent once.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ToolCall")]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

impl From<CallDelta> for Call {
    fn from(CallDelta { index, name, arguments }: CallDelta) -> Self {
        Self {
            index: Some(index),
            id: name.is_some().then(|| format!("call_{:024x}", rand::random::<u128>() >> 32)),
            kind: name.is_some().then_some("function"),
            function: Function { name, arguments },
        }
    }
}

#[derive(Default, Serialize, JsonSchema)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    /// The same text, for the clients that know it by this name.
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprob")]
struct Entry {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry>>,
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobs")]
struct Logprobs {
    content: Vec<Entry>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Chat")]
pub struct Content {
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    logprobs: Option<Logprobs>,
}

struct ChatCompletion {
    tokenizer: Arc<Tokenizer>,
    options: ReplyOptions,
    with_logprobs: bool,
    prompt_token_ids: Option<Vec<u32>>,
    /// For each choice's reasoning and its answer.
    choices: Vec<(Trimmer, CallParser)>,
}

impl ChatCompletion {
    fn entry(&self, scores: &Scores) -> Entry {
        let plain = |&Logprob { id, logprob }: &Logprob| Entry {
            token: self.options.token_name(&self.tokenizer, id),
            logprob,
            bytes: self.tokenizer.bytes(id).into(),
            top_logprobs: None,
        };
        Entry { top_logprobs: Some(scores.best.iter().map(plain).collect()), ..plain(&scores.token) }
    }
}

impl Format for ChatCompletion {
    type Content = Content;
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    /// The Python SDK counts the logprobs of a choice's first chunk twice, so that chunk has none.
    fn opening(&self) -> Option<Content> {
        let delta = Message { role: Some("assistant"), content: Some(String::new()), ..Message::default() };
        Some(Content { delta: Some(delta), message: None, logprobs: None })
    }

    fn delta(&mut self, update: &Update) -> Content {
        let (reasoning, answer) = &mut self.choices[update.choice];
        let reasoning = reasoning.push(&update.reasoning);
        let Parsed { content, calls } = answer.push(&update.text, update.finish.is_some());
        let delta = Message {
            role: None,
            content: Some(content).filter(|content| !content.is_empty()),
            reasoning_content: reasoning.clone(),
            reasoning,
            tool_calls: calls.into_iter().map(Call::from).collect(),
        };
        let entries = update.token.iter().flat_map(|token| &token.scores).map(|scores| self.entry(scores));
        Content {
            delta: Some(delta),
            message: None,
            logprobs: self.with_logprobs.then(|| Logprobs { content: entries.collect() }),
        }
    }

    fn append(whole: &mut Content, more: Content) {
        if let Some(more) = more.logprobs {
            whole.logprobs.get_or_insert_default().content.extend(more.content);
        }
        let (Some(message), Some(delta)) = (&mut whole.delta, more.delta) else { return };
        message.content.get_or_insert_default().push_str(&delta.content.unwrap_or_default());
        message.reasoning += &delta.reasoning;
        message.reasoning_content += &delta.reasoning_content;
        for call in delta.tool_calls {
            match message.tool_calls.last_mut() {
                Some(open) if open.index == call.index => open.function.arguments += &call.function.arguments,
                _ => message.tool_calls.push(call),
            }
        }
    }

    fn conclude(whole: &mut Content) {
        whole.message = whole.delta.take().map(|mut message| {
            message.tool_calls.iter_mut().for_each(|call| call.index = None);
            let content = message.content.take().unwrap_or_default();
            Message {
                content: Some(content).filter(|content| !content.is_empty() || message.tool_calls.is_empty()),
                ..message
            }
        });
    }

    fn stop_name(&self, choice: usize) -> &'static str {
        if self.choices[choice].1.has_calls() { "tool_calls" } else { "stop" }
    }

    fn take_prompt_token_ids(&mut self) -> Option<Vec<u32>> {
        self.prompt_token_ids.take()
    }
}
