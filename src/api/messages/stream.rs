//! An answer as Anthropic's server-sent events.

use std::sync::Arc;

use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::error::MessagesError;
use super::output::{ContentBlock, MessagesResponse, MessagesUsage, SIGNATURE, Stop};
use crate::api::ApiError;
use crate::api::answer::{Answer, AnswerExtensions, AnswerStream, ItemKind, Step};
use crate::api::http_response::{event_stream, named_sse_event};
use crate::api::json_writer::JsonBody;
use crate::api::request_context::RequestContext;
use crate::api::usage::Usage;

/// The answer is dropped as soon as it has ended or failed.
pub fn respond(answer: AnswerStream) -> Response {
    let batches = stream::unfold(Some((answer, true)), async |state| {
        let ((answer, is_first), mut events) = (state?, Vec::new());
        let id = Arc::clone(&answer.answer.request.id);
        let unfinished = write_step(answer, is_first, &mut events).await.unwrap_or_else(|error| {
            let error = json!(MessagesError::new(&error, Some(&id)));
            events.push(JsonBody::Whole(format!("event: error\ndata: {error}\n\n").into()));
            None
        });
        Some((stream::iter(events), unfinished.map(|answer| (answer, false))))
    });
    event_stream(batches.flatten())
}

/// Adds the events of the answer's next step, and returns the answer unless that step was its last.
async fn write_step(
    mut stream: AnswerStream,
    is_first: bool,
    events: &mut Vec<JsonBody>,
) -> Result<Option<AnswerStream>, ApiError> {
    let (step, context) = (stream.next().await?, stream.context().clone());
    let mut send = |name: &'static str, mut data: Value| {
        data["type"] = name.into();
        named_sse_event(&context, name, move |writer| writer.json(&data)).map(|event| events.push(event))
    };
    let Answer { request, items, usage, .. } = &stream.answer;
    // The message starts with the first step, because only the engine knows how much of the prompt was cached.
    if is_first {
        let (model, usage) = (context.model_name(), Usage { completion: 0, reasoning: 0, ..*usage });
        send("message_start", json!({ "message": MessagesResponse::empty(&request.id, &model, usage) }))?;
    }
    match step {
        Some(Step::Idle) => send("ping", json!({}))?,
        Some(Step::Start(index)) => {
            let block = json!(ContentBlock::new(&items[index].kind, "", &Map::new()));
            send("content_block_start", json!({ "index": index, "content_block": block }))?;
        }
        Some(Step::Delta(index, text)) => {
            let delta = match items[index].kind {
                ItemKind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                ItemKind::Text => json!({ "type": "text_delta", "text": text }),
                ItemKind::Call { .. } => json!({ "type": "input_json_delta", "partial_json": text }),
            };
            send("content_block_delta", json!({ "index": index, "delta": delta }))?;
        }
        Some(Step::End(index)) => {
            if items[index].kind == ItemKind::Reasoning {
                let delta = json!({ "type": "signature_delta", "signature": SIGNATURE });
                send("content_block_delta", json!({ "index": index, "delta": delta }))?;
            }
            send("content_block_stop", json!({ "index": index }))?;
        }
        None => {
            events.extend(last_events(&context, stream.answer)?);
            return Ok(None);
        }
    }
    Ok(Some(stream))
}

/// Traces can be large, so this event is written straight from the answer.
#[derive(Serialize)]
#[serde(tag = "type", rename = "message_delta")]
struct MessageDelta<'a> {
    delta: Stop<'a>,
    usage: MessagesUsage,
    #[serde(flatten)]
    extensions: AnswerExtensions<'a>,
}

fn last_events(context: &RequestContext, answer: Answer) -> Result<[JsonBody; 2], ApiError> {
    let server = Arc::clone(&context.server);
    let delta = named_sse_event(context, "message_delta", move |writer| {
        let extensions = answer.extensions(&server);
        writer.json(&MessageDelta { delta: Stop::of(&answer), usage: answer.usage.into(), extensions })
    })?;
    Ok([delta, named_sse_event(context, "message_stop", |writer| writer.json(&json!({ "type": "message_stop" })))?])
}
