//! `POST /generate`, in SGLang's wire format. Each item of a batch is a request of its own.

mod input;
mod output;

use std::sync::Arc;

use axum::response::Response;
use futures_util::stream::{self, BoxStream, StreamExt};
pub use input::GenerateRequest;
use input::Item;
use output::{Chunk, OutputBuffers};

use super::ApiError;
use super::body::Body;
use super::http_response::{due, event, streamed, whole};
use super::json_writer::{JsonBody, List};
use super::request_context::RequestContext;
use crate::engine::{EngineError, ReservedOutput};

/// A stream's chunk takes up to so many updates that are ready, so that a slow reader gets fewer cumulative chunks.
const UPDATES_PER_CHUNK: usize = 4096;

#[derive(serde::Serialize, schemars::JsonSchema)]
#[serde(untagged)]
pub enum GenerateResponse<'a> {
    One(Box<Chunk<'a>>),
    Batch(List<'a, Chunk<'a>>),
}

pub async fn generate(body: Body) -> Result<Response, ApiError> {
    let (context, input::Batch { items, is_list, stream }) = body.admit(Some("input_ids"), input::check).await?;
    let mut writer = ResponseWriter::start(context, items, is_list, stream)?;
    if stream {
        return Ok(streamed(writer, ResponseWriter::next_chunk));
    }
    while writer.push().await? {}
    let ResponseWriter { context, buffers, .. } = writer;
    whole(&context, move |writer| match &buffers[..] {
        [only] if !is_list => writer.json(&GenerateResponse::One(only.chunk(None).into())),
        _ => writer.json(&GenerateResponse::Batch(List::of(buffers.iter().map(|buffers| buffers.chunk(None))))),
    })
}

/// Dropping it cancels the requests.
struct ResponseWriter {
    context: RequestContext,
    /// Each with the place of its request's first output.
    outputs: BoxStream<'static, Vec<(usize, Result<ReservedOutput, EngineError>)>>,
    /// An output is shared only while its chunk is written.
    buffers: Vec<Arc<OutputBuffers>>,
    /// The outputs that have grown and have had no chunk since, from the last to the first.
    updated: Vec<usize>,
    /// The output of the last chunk.
    sent: Option<usize>,
    unfinished: usize,
    is_list: bool,
}

impl ResponseWriter {
    fn start(context: RequestContext, items: Vec<Item>, is_list: bool, stream: bool) -> Result<Self, ApiError> {
        let (mut buffers, mut firsts) = (Vec::new(), Vec::new());
        for item in &items {
            context.account.charge(item.request.n * 2 * size_of::<OutputBuffers>())?;
            firsts.push(buffers.len());
            for _ in 0..item.request.n {
                buffers.push(Arc::new(OutputBuffers::new(
                    &context,
                    item,
                    !(stream && context.server.incremental_streaming),
                )?));
            }
        }
        let started = context.start_all(items.into_iter().map(|item| item.request).collect())?;
        let channels = started.into_iter().zip(firsts).map(|(mut outputs, first)| {
            stream::poll_fn(move |context| outputs.poll_recv(context)).map(move |output| (first, output))
        });
        let outputs = stream::select_all(channels).ready_chunks(UPDATES_PER_CHUNK).boxed();
        Ok(Self { unfinished: buffers.len(), updated: Vec::new(), sent: None, context, outputs, buffers, is_list })
    }

    /// Adds the updates that are ready to the outputs. Returns `false` once all have finished.
    async fn push(&mut self) -> Result<bool, ApiError> {
        if self.unfinished == 0 {
            self.context.server.recorder.flush().await;
            return Ok(false);
        }
        let Some(outputs) = self.outputs.next().await else { return due(None).map(|_| false) };
        self.updated.clear();
        for (first, output) in outputs {
            let output = due(Some(output))?;
            self.unfinished -= usize::from(output.finish.is_some());
            exclusive(&mut self.buffers[*self.updated.push_mut(first + output.choice)]).push(output)?;
        }
        self.updated.sort_unstable_by(|a, b| b.cmp(a));
        self.updated.dedup();
        Ok(true)
    }

    async fn next_chunk(mut self) -> Result<Option<(JsonBody, Self)>, ApiError> {
        if let Some(sent) = self.sent.filter(|_| self.context.server.incremental_streaming) {
            exclusive(&mut self.buffers[sent]).clear(&self.context)?;
        }
        if self.updated.is_empty() {
            self.push().await?;
        }
        self.sent = self.updated.pop();
        let Some(index) = self.sent else { return Ok(None) };
        let numbered = (self.is_list || self.buffers.len() > 1).then_some(index);
        let buffers = Arc::clone(&self.buffers[index]);
        Ok(Some((event(&self.context, move |writer| writer.json(&buffers.chunk(numbered)))?, self)))
    }
}

fn exclusive(buffers: &mut Arc<OutputBuffers>) -> &mut OutputBuffers {
    Arc::get_mut(buffers).expect("a chunk is written before the next update is taken")
}
