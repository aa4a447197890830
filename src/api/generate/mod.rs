//! `POST /generate`, in SGLang's wire format. Each item of a batch is a request of its own.

mod input;
mod output;

use std::sync::Arc;

use axum::response::Response;
use futures_util::stream::{self, BoxStream, StreamExt};
pub use input::GenerateRequest;
use input::Item;
use output::{Chunk, Output};

use super::ApiError;
use super::body::{Body, Call};
use super::output::{due, error_event, event, streamed, whole};
use crate::engine::{Failure, Update};
use crate::sampling::Program;

/// A stream's chunk takes up to so many updates that are ready, so that a slow reader gets fewer cumulative chunks.
const UPDATES_PER_CHUNK: usize = 4096;

#[derive(serde::Serialize, schemars::JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "GenerateResponse")]
pub enum Answer<'a> {
    One(&'a Chunk<'a>),
    Batch(&'a [Chunk<'a>]),
}

pub async fn generate(body: Body) -> Result<Response, ApiError> {
    let (call, input::Batch { items, is_list, stream }) = body.admit(input::check).await?;
    let mut reply = Reply::start(call, items, is_list)?;
    if stream {
        return Ok(reply.stream());
    }
    while reply.absorb().await?.is_some() {}
    let chunks: Vec<_> = reply.outputs.iter().map(|output| output.chunk(None)).collect();
    match &chunks[..] {
        [only] if !is_list => whole(&Answer::One(only), reply.programs.clone()),
        _ => whole(&Answer::Batch(&chunks), reply.programs.clone()),
    }
}

/// Dropping it cancels the requests.
struct Reply {
    call: Call,
    /// Each with the place of its request's first output.
    updates: BoxStream<'static, Vec<(usize, Result<Update, Failure>)>>,
    outputs: Vec<Output>,
    programs: Vec<Arc<Program>>,
    unfinished: usize,
    is_list: bool,
}

impl Reply {
    fn start(call: Call, items: Vec<Item>, is_list: bool) -> Result<Self, ApiError> {
        let (mut outputs, mut programs, mut firsts) = (Vec::new(), Vec::new(), Vec::new());
        for item in &items {
            firsts.push(outputs.len());
            outputs.extend((0..item.request.samples).map(|_| Output::new(&call.server, item)));
            programs.push(Arc::clone(&item.request.program));
        }
        let started = call.start_all(items.into_iter().map(|item| item.request).collect())?;
        let channels = started.into_iter().zip(firsts).map(|(mut updates, first)| {
            stream::poll_fn(move |context| updates.poll_recv(context)).map(move |update| (first, update))
        });
        let updates = stream::select_all(channels).ready_chunks(UPDATES_PER_CHUNK).boxed();
        Ok(Self { unfinished: outputs.len(), call, updates, outputs, programs, is_list })
    }

    /// The outputs that have grown, until all have finished.
    async fn absorb(&mut self) -> Result<Option<Vec<usize>>, ApiError> {
        if self.unfinished == 0 {
            self.call.server.recorder.flush().await;
            return Ok(None);
        }
        let Some(updates) = self.updates.next().await else { return due(None).map(|_| None) };
        let mut grown = Vec::new();
        for (first, update) in updates {
            let update = update?;
            self.unfinished -= usize::from(update.finish.is_some());
            self.outputs[*grown.push_mut(first + update.choice)].absorb(update);
        }
        grown.sort_unstable();
        grown.dedup();
        Ok(Some(grown))
    }

    fn stream(self) -> Response {
        streamed(stream::unfold(Some((self, Vec::new().into_iter())), async |state| {
            let (mut reply, mut grown) = state?;
            if grown.len() == 0 {
                grown = match reply.absorb().await {
                    Ok(grown) => grown?.into_iter(),
                    Err(error) => return Some((error_event(&error), None)),
                };
            }
            let index = grown.next()?;
            let numbered = (reply.is_list || reply.outputs.len() > 1).then_some(index);
            let chunk = event(&reply.outputs[index].chunk(numbered));
            if reply.call.server.streams_increments {
                reply.outputs[index].clear();
            }
            Some((chunk, Some((reply, grown))))
        }))
    }
}
