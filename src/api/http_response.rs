//! Builds HTTP responses: one JSON document, or a stream of server-sent events.

use std::convert::Infallible;
use std::io::{self, Write};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};

use super::ApiError;
use super::json_writer::{JsonBody, Writer};
use super::request_context::RequestContext;

/// A silent stream gets a sign of life this often, so that no proxy or client times it out.
pub const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub fn json_response(
    context: &RequestContext,
    write: impl Fn(&mut Writer) -> io::Result<()> + Send + 'static,
) -> Result<Response, ApiError> {
    let body = match JsonBody::new(&context.account, write)? {
        JsonBody::Whole(bytes) => Body::from(bytes),
        chunks => Body::from_stream(chunks.into_stream().map(Ok::<_, Infallible>)),
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

pub fn sse_event(
    context: &RequestContext,
    write: impl Fn(&mut Writer) -> io::Result<()> + Send + 'static,
) -> Result<JsonBody, ApiError> {
    JsonBody::new(&context.account, move |writer| {
        writer.write_all(b"data: ")?;
        write(writer)?;
        writer.write_all(b"\n\n")
    })
}

/// An event with an `event:` line, which names its type.
pub fn named_sse_event(
    context: &RequestContext,
    name: &'static str,
    write: impl Fn(&mut Writer) -> io::Result<()> + Send + 'static,
) -> Result<JsonBody, ApiError> {
    JsonBody::new(&context.account, move |writer| {
        write!(writer, "event: {name}\ndata: ")?;
        write(writer)?;
        writer.write_all(b"\n\n")
    })
}

/// Streams the events that `next` produces from `state`, until it returns `None` or an error, and then `[DONE]`. The
/// state is dropped as soon as it has ended.
pub fn sse_response<S, F>(state: S, next: impl FnMut(S) -> F + Send + 'static) -> Response
where
    S: Send + 'static,
    F: Future<Output = Result<Option<(JsonBody, S)>, ApiError>> + Send + 'static,
{
    event_stream(
        sse_events(state, next).chain(stream::iter([JsonBody::Whole(Bytes::from_static(b"data: [DONE]\n\n"))])),
    )
}

/// The events of [`sse_response`], without its `[DONE]`.
pub fn sse_events<S, F>(state: S, mut next: impl FnMut(S) -> F + Send + 'static) -> impl Stream<Item = JsonBody> + Send
where
    S: Send + 'static,
    F: Future<Output = Result<Option<(JsonBody, S)>, ApiError>> + Send + 'static,
{
    let events = stream::unfold(Some(state), move |state| {
        let event = state.map(&mut next);
        async move {
            match event?.await {
                Ok(event) => event.map(|(event, state)| (event, Some(state))),
                Err(error) => {
                    Some((JsonBody::Whole(format!("data: {}\n\n", serde_json::json!(error.body())).into()), None))
                }
            }
        }
    });
    with_keep_alive(events)
}

/// Streams these events, and nothing else.
pub fn event_stream(events: impl Stream<Item = JsonBody> + Send + 'static) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        // Without this header, nginx buffers the events.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(events.flat_map(JsonBody::into_stream).map(Ok::<_, Infallible>))).into_response()
}

fn with_keep_alive(events: impl Stream<Item = JsonBody>) -> impl Stream<Item = JsonBody> {
    stream::unfold(Box::pin(events), async |mut events| {
        let comment = |_| Some(JsonBody::Whole(Bytes::from_static(b": keep-alive\n\n")));
        Some((tokio::time::timeout(KEEP_ALIVE, events.next()).await.unwrap_or_else(comment)?, events))
    })
}
