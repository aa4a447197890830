//! Streams a response as server-sent events.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::response::Response;
use futures_util::stream;
use serde::Serialize;
use serde_json::json;

use super::generation::{Change, Generation};
use super::output::{Kind, Output, OutputItem, OutputPart, Status};
use super::response::{ResponseError, ResponseObject, Snapshot};
use crate::api::http_response::{event_stream, named_sse_event};
use crate::api::json_writer::{JsonBody, List};
use crate::api::request_context::RequestContext;
use crate::api::token_reports::ChatLogprob;
use crate::text::Tokenizer;

/// What an event is about.
enum Payload {
    Response(Snapshot),
    Item(Arc<Output>),
    Part(Arc<Output>),
    Delta(Arc<Output>),
    /// The whole text of an item.
    Text(Arc<Output>),
}

#[derive(Default, Serialize)]
struct Event<'a> {
    r#type: &'static str,
    sequence_number: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    item_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    #[serde(flatten)]
    content: Option<Content<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<List<'a, ChatLogprob<'a>>>,
}

/// A variant's name is its key in the event.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Content<'a> {
    Response(Box<ResponseObject<'a>>),
    Item(OutputItem<'a>),
    Part(OutputPart<'a>),
    Delta(&'a str),
    Text(&'a str),
    Arguments(&'a str),
    Input(&'a str),
}

impl Payload {
    fn to_event<'a>(&'a self, tokenizer: &'a Tokenizer) -> Event<'a> {
        let with = |content| Event { content: Some(content), ..Event::default() };
        let within = |item: &'a Output, content| Event {
            output_index: Some(item.head.index),
            item_id: Some(&item.head.id),
            content_index: has_part(item).then_some(0),
            ..with(content)
        };
        let scored = |item: &'a Output, content| Event {
            logprobs: matches!(item.head.kind, Kind::Text).then(|| item.logprobs_json(tokenizer)),
            ..within(item, content)
        };
        match self {
            Self::Response(response) => with(Content::Response(Box::new(response.to_json()))),
            Self::Item(item) => {
                Event { output_index: Some(item.head.index), ..with(Content::Item(item.to_json(tokenizer))) }
            }
            Self::Part(item) => within(item, Content::Part(item.part(tokenizer))),
            Self::Delta(piece) => scored(piece, Content::Delta(&piece.text)),
            Self::Text(item) => match &item.head.kind {
                Kind::Reasoning | Kind::Text => scored(item, Content::Text(&item.text)),
                Kind::Call { tool, .. } if tool.is_custom => within(item, Content::Input(&item.text)),
                Kind::Call { tool, .. } => {
                    Event { name: Some(&tool.name), ..within(item, Content::Arguments(&item.text)) }
                }
            },
        }
    }
}

fn has_part(item: &Output) -> bool {
    !matches!(item.head.kind, Kind::Call { .. })
}

/// The names of the events for a piece of an item's text, and for all of it.
fn text_events(item: &Output) -> [&'static str; 2] {
    match &item.head.kind {
        Kind::Reasoning => ["response.reasoning_text.delta", "response.reasoning_text.done"],
        Kind::Text => ["response.output_text.delta", "response.output_text.done"],
        Kind::Call { tool, .. } if tool.is_custom => {
            ["response.custom_tool_call_input.delta", "response.custom_tool_call_input.done"]
        }
        Kind::Call { .. } => ["response.function_call_arguments.delta", "response.function_call_arguments.done"],
    }
}

struct Events {
    context: RequestContext,
    start: Snapshot,
    /// `None` once the last event is queued.
    generation: Option<Generation>,
    queue: VecDeque<(&'static str, Payload)>,
    sequence_number: usize,
}

/// `outcome` is the running generation, or the response that failed before it began.
pub fn stream_response(context: RequestContext, start: Snapshot, outcome: Result<Generation, Snapshot>) -> Response {
    let opening = ["response.created", "response.in_progress"].map(|name| (name, Payload::Response(start.clone())));
    let mut events = Events { context, start, generation: None, queue: opening.into(), sequence_number: 0 };
    match outcome {
        Ok(generation) => events.generation = Some(generation),
        Err(failed) => events.queue_end(failed),
    }
    event_stream(stream::unfold(events, Events::next))
}

impl Events {
    async fn next(mut self) -> Option<(JsonBody, Self)> {
        while self.queue.is_empty() {
            let mut generation = self.generation.take()?;
            match generation.next().await {
                Ok(Some(changes)) => {
                    changes.into_iter().for_each(|change| self.queue_change(change));
                    self.generation = Some(generation);
                }
                Ok(None) => {
                    let response = generation.finish().await;
                    self.queue_end(response.unwrap_or_else(|error| self.start.clone().failed(error)));
                }
                Err(error) => self.queue_end(generation.fail(error)),
            }
        }
        let ((name, payload), sequence_number) = (self.queue.pop_front()?, self.sequence_number);
        let tokenizer = Arc::clone(&self.context.server.sampling_context.tokenizer);
        let event = named_sse_event(&self.context, name, move |writer| {
            writer.json(&Event { r#type: name, sequence_number, ..payload.to_event(&tokenizer) })
        });
        // If the budget has no room for an event, it has none for a failed response either.
        let event = event.unwrap_or_else(|error| {
            (self.generation, self.queue) = (None, VecDeque::new());
            let ResponseError { code, message } = error.into();
            let event =
                json!({ "type": "error", "sequence_number": sequence_number, "code": code, "message": message });
            JsonBody::Whole(format!("event: error\ndata: {event}\n\n").into())
        });
        self.sequence_number += 1;
        Some((event, self))
    }

    fn queue_change(&mut self, change: Change) {
        let part = |name, item: &Arc<Output>| has_part(item).then(|| (name, Payload::Part(Arc::clone(item))));
        match change {
            // Codex's idle timer takes no notice of comments. OpenAI's JavaScript SDK replaces its output with this
            // one.
            Change::Idle(output) => {
                let mut response = self.start.clone();
                response.output = output;
                self.queue.push_back(("response.in_progress", Payload::Response(response)));
            }
            Change::Added(item) => {
                self.queue.push_back(("response.output_item.added", Payload::Item(Arc::clone(&item))));
                self.queue.extend(part("response.content_part.added", &item));
            }
            Change::Delta(piece) => self.queue.push_back((text_events(&piece)[0], Payload::Delta(piece))),
            Change::Done(item) => {
                self.queue.push_back((text_events(&item)[1], Payload::Text(Arc::clone(&item))));
                self.queue.extend(part("response.content_part.done", &item));
                self.queue.push_back(("response.output_item.done", Payload::Item(item)));
            }
        }
    }

    fn queue_end(&mut self, response: Snapshot) {
        let name = match response.status() {
            Status::Completed => "response.completed",
            Status::Incomplete => "response.incomplete",
            Status::Failed | Status::InProgress => "response.failed",
        };
        self.queue.push_back((name, Payload::Response(response)));
    }
}
