//! Builds a response's items from the steps of its answer, and stores the response when it has finished.

use std::io;
use std::sync::Arc;

use super::custom_input::InputDecoder;
use super::input::{NewItems, ToolNames};
use super::output::{Head, Kind, Output, Status};
use super::response::Snapshot;
use crate::api::answer::{AnswerStream, ItemKind, Step};
use crate::api::request_context::RequestContext;
use crate::api::response_store::ToolName;
use crate::api::{ApiError, now};
use crate::backend::allocator::BLOCK_OVERHEAD;
use crate::budget;
use crate::sampling::Logprob;

/// What has just happened to the output.
pub enum Change {
    /// The item has begun, and is empty.
    Added(Arc<Output>),
    /// This piece was added to the last item.
    Delta(Arc<Output>),
    Done(Arc<Output>),
    /// Nothing has been added to this output for some time.
    Idle(Vec<Arc<Output>>),
}

pub struct Generation {
    /// The response as it began, without output.
    pub start: Snapshot,
    stream: AnswerStream,
    tool_names: ToolNames,
    new_items: Option<NewItems>,
    output: Vec<Arc<Output>>,
    /// It is set while the last item is a call of a custom tool.
    decoder: Option<InputDecoder>,
    /// How many of the answer's tokens belong to the output so far.
    num_tokens: usize,
}

impl Generation {
    pub fn new(start: Snapshot, stream: AnswerStream, tool_names: ToolNames, new_items: Option<NewItems>) -> Self {
        Self { start, stream, tool_names, new_items, output: Vec::new(), decoder: None, num_tokens: 0 }
    }

    /// The next changes, or `None` once the answer has finished.
    pub async fn next(&mut self) -> Result<Option<Vec<Change>>, ApiError> {
        let Some(step) = self.stream.next().await? else { return Ok(None) };
        let items = &self.stream.answer.items;
        Ok(Some(match step {
            Step::Idle => vec![Change::Idle(self.output.clone())],
            Step::Start(index) => vec![self.begin(index)],
            Step::Delta(index, text) => {
                let text = self.decoder.as_mut().map_or(text, |decoder| decoder.advance(&items[index].text));
                Vec::from_iter(self.extend(index, text)?)
            }
            Step::End(index) => {
                let is_complete = items[index].is_complete;
                let rest =
                    self.decoder.take().filter(|_| is_complete).map(|decoder| decoder.finish(&items[index].text));
                let delta = self.extend(index, rest.unwrap_or_default().into())?;
                let item = Arc::make_mut(&mut self.output[index]);
                item.status = if is_complete { Status::Completed } else { Status::Incomplete };
                delta.into_iter().chain([Change::Done(Arc::clone(&self.output[index]))]).collect()
            }
        }))
    }

    fn begin(&mut self, index: usize) -> Change {
        let kind = match &self.stream.answer.items[index].kind {
            ItemKind::Reasoning => Kind::Reasoning,
            ItemKind::Text => Kind::Text,
            ItemKind::Call { id, name } => {
                let unlisted = || ToolName { name: name.clone(), ..ToolName::default() };
                let tool = self.tool_names.get(name).cloned().unwrap_or_else(unlisted);
                self.decoder = tool.is_custom.then(InputDecoder::default);
                Kind::Call { id: id.clone(), tool }
            }
        };
        let item = Arc::new(Output::empty(&Arc::new(Head::new(&self.start.id, index, kind))));
        self.output.push(Arc::clone(&item));
        Change::Added(item)
    }

    /// A message's text gets the logprobs of the tokens that came since the thinking or the last piece of any item.
    fn extend(&mut self, index: usize, text: String) -> Result<Option<Change>, ApiError> {
        let (answer, item) = (&self.stream.answer, Arc::make_mut(&mut self.output[index]));
        let mut piece = Output { text, ..Output::empty(&item.head) };
        if matches!(item.head.kind, Kind::Call { .. }) {
            self.num_tokens = answer.buffer.ids.len();
        }
        if piece.text.is_empty() {
            return Ok(None);
        }
        if matches!(item.head.kind, Kind::Text) {
            let first = std::mem::replace(&mut self.num_tokens, answer.buffer.ids.len()).max(answer.usage.reasoning);
            piece.logprobs.extend(answer.buffer.logprobs_from(first).map(|(token, top)| (token, top.to_vec())));
        }
        let scores_bytes = piece
            .logprobs
            .iter()
            .map(|entry| 2 * size_of_val(entry) + BLOCK_OVERHEAD + entry.1.len() * size_of::<Logprob>());
        self.stream.context().account.charge(2 * piece.text.len() + scores_bytes.sum::<usize>())?;
        item.text += &piece.text;
        item.logprobs.extend_from_slice(&piece.logprobs);
        Ok(Some(Change::Delta(Arc::new(piece))))
    }

    pub fn fail(mut self, error: ApiError) -> Snapshot {
        if let Some(item) = self.output.last_mut().filter(|item| item.status == Status::InProgress) {
            Arc::make_mut(item).status = Status::Incomplete;
        }
        self.start.output = self.output;
        self.start.failed(error)
    }

    /// Waits for the rest of the answer. The response is stored before it is returned, so that its client can continue
    /// it at once.
    pub async fn finish(mut self) -> Result<Snapshot, ApiError> {
        while self.next().await?.is_some() {}
        let (mut response, context) = (self.start, self.stream.context().clone());
        (response.output, response.finished) = (self.output, Some((self.stream.collect().await?, now())));
        let Some(new_items) = self.new_items else { return Ok(response) };
        let work = move || {
            response.is_stored = store(&context, &response, new_items);
            response
        };
        tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)
    }
}

/// Returns whether there was room for the response, both in the request's budget and in the store.
fn store(context: &RequestContext, response: &Snapshot, new_items: NewItems) -> bool {
    let NewItems { previous, items, cache_salt } = new_items;
    let copy = || {
        let mut json = Budgeted(Vec::new());
        serde_json::to_writer(&mut json, &response.to_json()).ok()?;
        Some((json.0.into_boxed_slice(), response.output.iter().map(|item| item.to_item()).collect()))
    };
    let Ok(Some((json, output))) = context.account.track(copy) else { return false };
    context.server.responses.insert(context.api_key, &response.id, previous, [items.into(), output], cache_salt, json)
}

/// Bytes that grow only within the budget.
struct Budgeted(Vec<u8>);

impl io::Write for Budgeted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        budget::extend(&mut self.0, bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
