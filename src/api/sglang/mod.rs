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
use super::body::Body;
use super::json::{Document, List};
use super::output::{due, event, streamed, whole};
use super::request_context::RequestContext;
use crate::engine::{Delivery, Failure};

/// A stream's chunk takes up to so many updates that are ready, so that a slow reader gets fewer cumulative chunks.
const UPDATES_PER_CHUNK: usize = 4096;

#[derive(serde::Serialize, schemars::JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "GenerateResponse")]
pub enum Answer<'a> {
    One(Box<Chunk<'a>>),
    Batch(List<'a, Chunk<'a>>),
}

pub async fn generate(body: Body) -> Result<Response, ApiError> {
    let (call, input::Batch { items, is_list, stream }) = body.admit(Some("input_ids"), input::check).await?;
    let mut reply = Reply::start(call, items, is_list, stream)?;
    if stream {
        return Ok(streamed(reply, Reply::next_chunk));
    }
    while reply.absorb().await? {}
    let Reply { call, outputs, .. } = reply;
    whole(&call, move |writer| match &outputs[..] {
        [only] if !is_list => writer.json(&Answer::One(only.chunk(None).into())),
        _ => writer.json(&Answer::Batch(List::of(outputs.iter().map(|output| output.chunk(None))))),
    })
}

/// Dropping it cancels the requests.
struct Reply {
    call: RequestContext,
    /// Each with the place of its request's first output.
    updates: BoxStream<'static, Vec<(usize, Result<Delivery, Failure>)>>,
    /// An output is shared only while its chunk is written.
    outputs: Vec<Arc<Output>>,
    /// The outputs that have grown and have had no chunk since, from the last to the first.
    grown: Vec<usize>,
    /// The output of the last chunk.
    sent: Option<usize>,
    unfinished: usize,
    is_list: bool,
}

impl Reply {
    fn start(call: RequestContext, items: Vec<Item>, is_list: bool, stream: bool) -> Result<Self, ApiError> {
        let (mut outputs, mut firsts) = (Vec::new(), Vec::new());
        for item in &items {
            call.account.charge(item.request.samples * 2 * size_of::<Output>())?;
            firsts.push(outputs.len());
            for _ in 0..item.request.samples {
                outputs.push(Arc::new(Output::new(&call, item, !(stream && call.server.streams_increments))?));
            }
        }
        let started = call.start_all(items.into_iter().map(|item| item.request).collect())?;
        let channels = started.into_iter().zip(firsts).map(|(mut updates, first)| {
            stream::poll_fn(move |context| updates.poll_recv(context)).map(move |update| (first, update))
        });
        let updates = stream::select_all(channels).ready_chunks(UPDATES_PER_CHUNK).boxed();
        Ok(Self { unfinished: outputs.len(), grown: Vec::new(), sent: None, call, updates, outputs, is_list })
    }

    /// Adds the updates that are ready to the outputs. Returns `false` once all have finished.
    async fn absorb(&mut self) -> Result<bool, ApiError> {
        if self.unfinished == 0 {
            self.call.server.recorder.flush().await;
            return Ok(false);
        }
        let Some(updates) = self.updates.next().await else { return due(None).map(|_| false) };
        self.grown.clear();
        for (first, update) in updates {
            let update = due(Some(update))?;
            self.unfinished -= usize::from(update.finish.is_some());
            exclusive(&mut self.outputs[*self.grown.push_mut(first + update.choice)]).absorb(update)?;
        }
        self.grown.sort_unstable_by(|a, b| b.cmp(a));
        self.grown.dedup();
        Ok(true)
    }

    async fn next_chunk(mut self) -> Result<Option<(Document, Self)>, ApiError> {
        if let Some(sent) = self.sent.filter(|_| self.call.server.streams_increments) {
            exclusive(&mut self.outputs[sent]).clear(&self.call)?;
        }
        if self.grown.is_empty() {
            self.absorb().await?;
        }
        self.sent = self.grown.pop();
        let Some(index) = self.sent else { return Ok(None) };
        let numbered = (self.is_list || self.outputs.len() > 1).then_some(index);
        let output = Arc::clone(&self.outputs[index]);
        Ok(Some((event(&self.call, move |writer| writer.json(&output.chunk(numbered)))?, self)))
    }
}

fn exclusive(output: &mut Arc<Output>) -> &mut Output {
    Arc::get_mut(output).expect("a chunk is written before the next update is taken")
}
