//! `POST /generate`, in SGLang's wire format. Each item of a batch is a request of its own.

mod input;
mod output;

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::response::Response;
use futures_util::FutureExt;
pub use input::GenerateRequest;
use output::{Chunk, OutputBuffers};

use super::ApiError;
use super::body::Body;
use super::http_response::{json_response, sse_event, sse_response};
use super::json_writer::{JsonBody, List};
use super::output_stream::OutputStream;

/// A chunk covers up to this many outputs that are ready, so that a slow reader gets fewer cumulative chunks.
const OUTPUTS_PER_CHUNK: usize = 4096;

#[derive(serde::Serialize, schemars::JsonSchema)]
#[serde(untagged)]
pub enum GenerateResponse<'a> {
    One(Box<Chunk<'a>>),
    Batch(List<'a, Chunk<'a>>),
}

pub async fn generate(mut body: Body) -> Result<Response, ApiError> {
    // The gateway smg writes this name into a body that has none.
    body.context.placeholder_model = Some("unknown");
    let (context, input::Batch { items, is_list, stream }) = body.admit(Some("input_ids"), input::check).await?;
    let (mut buffers, is_incremental) = (Vec::new(), stream && context.server.incremental_streaming);
    for item in &items {
        context.account.charge(item.request.options.n * 2 * size_of::<OutputBuffers>())?;
        for _ in 0..item.request.options.n {
            buffers.push(Arc::new(OutputBuffers::new(&context.server, item, !is_incremental)?));
        }
    }
    let mut outputs = OutputStream::submit(context, items.into_iter().map(|item| item.request).collect())?;
    if stream {
        return Ok(sse_response(
            Chunks { outputs, buffers, updated: BTreeSet::new(), sent: None, is_list },
            Chunks::next,
        ));
    }
    while let Some(output) = outputs.next_with_shutdown().await? {
        exclusive(&mut buffers[output.choice]).push(output)?;
    }
    json_response(&outputs.context, move |writer| match &buffers[..] {
        [only] if !is_list => writer.json(&GenerateResponse::One(only.chunk(None).into())),
        _ => writer.json(&GenerateResponse::Batch(List::of(buffers.iter().map(|buffers| buffers.chunk(None))))),
    })
}

/// The state of a streamed response.
struct Chunks {
    outputs: OutputStream,
    /// The buffers of each choice. They are shared only while their chunk is being written.
    buffers: Vec<Arc<OutputBuffers>>,
    /// The choices that have had outputs since their last chunk.
    updated: BTreeSet<usize>,
    /// The choice of the last chunk.
    sent: Option<usize>,
    is_list: bool,
}

impl Chunks {
    /// Waits for one output, and also takes those that are ready behind it.
    async fn receive(&mut self) -> Result<(), ApiError> {
        let first = self.outputs.next_with_shutdown().await.transpose();
        let ready = std::iter::from_fn(|| self.outputs.next_with_shutdown().now_or_never()?.transpose());
        for output in first.into_iter().chain(ready).take(OUTPUTS_PER_CHUNK) {
            let output = output?;
            self.updated.insert(output.choice);
            exclusive(&mut self.buffers[output.choice]).push(output)?;
        }
        Ok(())
    }

    async fn next(mut self) -> Result<Option<(JsonBody, Self)>, ApiError> {
        if let Some(sent) = self.sent.filter(|_| self.outputs.context.server.incremental_streaming) {
            exclusive(&mut self.buffers[sent]).clear()?;
        }
        if self.updated.is_empty() {
            self.receive().await?;
        }
        self.sent = self.updated.pop_first();
        let Some(index) = self.sent else { return Ok(None) };
        let numbered = (self.is_list || self.buffers.len() > 1).then_some(index);
        let buffers = Arc::clone(&self.buffers[index]);
        Ok(Some((sse_event(&self.outputs.context, move |writer| writer.json(&buffers.chunk(numbered)))?, self)))
    }
}

fn exclusive(buffers: &mut Arc<OutputBuffers>) -> &mut OutputBuffers {
    Arc::get_mut(buffers).expect("a chunk is written before the next output is taken")
}
