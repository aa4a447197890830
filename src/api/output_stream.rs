//! Submits a client's requests to the engine, and reads their outputs.

use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::stream::{self, BoxStream, StreamExt};

use super::ApiError;
use super::request_context::RequestContext;
use super::timings::{Stopwatch, Timings};
use super::usage::Usage;
use crate::engine::{EngineError, FinishReason, Request, ReservedOutput, Task, TokenOutput};

/// The memory of an empty output channel.
const CHANNEL_BYTES: usize = 4 << 10;
/// The maximum number of restarts because the weights changed while the prompts were scored.
const MAX_RESTARTS: usize = 4;

/// Dropping the stream, as axum does when the client disconnects, cancels the requests.
pub struct OutputStream {
    pub context: RequestContext,
    requests: Vec<Request>,
    /// Each output comes with the index of its request's first choice, and that request's `n`.
    outputs: BoxStream<'static, (usize, usize, Result<ReservedOutput, EngineError>)>,
    unfinished: usize,
    restarts: usize,
    /// The version of the weights that scored the first prompt.
    first_version: Option<Arc<str>>,
    /// The version of the weights that computed the latest output.
    pub weight_version: Arc<str>,
    pub usage: Usage,
    stopwatch: Stopwatch,
}

impl OutputStream {
    /// Queues all requests or none. They may take the queue past its limit, so that no batch is too large for an idle
    /// server.
    pub fn submit(context: RequestContext, requests: Vec<Request>) -> Result<Self, ApiError> {
        context.check_admission()?;
        context.account.charge(requests.iter().map(|request| CHANNEL_BYTES + request.engine_bytes()).sum())?;
        context.account.mark_running();
        if let Some(first) = requests.first() {
            context.log.id.get_or_init(|| Arc::clone(&first.id));
        }
        Ok(Self::start(context, requests, 0))
    }

    fn start(context: RequestContext, requests: Vec<Request>, restarts: usize) -> Self {
        let (engine, mut choices) = (&context.server.engine, 0);
        let receivers = engine.submit(&requests, &context.log.progress);
        let channels = receivers.into_iter().zip(&requests).map(|(mut receiver, request)| {
            let (first, n) = (choices, request.options.n);
            choices += request.num_choices();
            stream::poll_fn(move |task| receiver.poll_recv(task)).map(move |output| (first, n, output))
        });
        Self {
            outputs: stream::select_all(channels).boxed(),
            unfinished: choices,
            usage: Usage::new(requests.iter().map(|request| request.prompt_tokens()).sum()),
            weight_version: engine.status().weight_version,
            stopwatch: Stopwatch::default(),
            first_version: None,
            restarts,
            requests,
            context,
        }
    }

    /// The next output, with the choices numbered across all requests, or `None` once all have finished. A choice that
    /// the server's shutdown ended is an error.
    pub async fn next(&mut self) -> Result<Option<TokenOutput>, ApiError> {
        match self.next_with_shutdown().await? {
            Some(TokenOutput { finish: Some(FinishReason::Shutdown), .. }) => Err(ApiError::draining()),
            output => Ok(output),
        }
    }

    /// Like [`Self::next`], for a route that cannot return partial results. An aborted choice is an error.
    pub async fn next_score(&mut self) -> Result<Option<TokenOutput>, ApiError> {
        match self.next().await? {
            Some(TokenOutput { finish: Some(FinishReason::Abort), .. }) => Err(ApiError::aborted_before_score()),
            output => Ok(output),
        }
    }

    /// Like [`Self::next`], for protocols that report a shutdown as a finish reason. It is safe to cancel.
    pub async fn next_with_shutdown(&mut self) -> Result<Option<TokenOutput>, ApiError> {
        if self.unfinished == 0 {
            self.context.server.recorder.flush().await;
            return Ok(None);
        }
        let (first, n, output) = self.outputs.next().await.ok_or_else(ApiError::engine_stopped)?;
        let (mut output, _reservation) = *output?;
        self.usage.count(&output, n);
        self.stopwatch.record(output.prompt.is_some() && output.token.is_some());
        self.unfinished -= usize::from(output.finish.is_some());
        self.weight_version = Arc::clone(&output.weight_version);
        output.choice += first;
        Ok(Some(output))
    }

    /// Whether all outputs have been read.
    pub fn has_ended(&self) -> bool {
        self.unfinished == 0
    }

    pub fn timings(&self) -> Timings {
        let stats = *self.context.log.progress.stats.lock();
        let prefill_time =
            stats.time_to_first_token.unwrap_or_default().saturating_sub(stats.queue_time.unwrap_or_default());
        self.stopwatch.timings(self.usage, prefill_time)
    }

    /// Scores from two versions of the weights cannot be compared. If this output's prompt or label was scored with
    /// other weights than the first, this restarts all requests and returns `true`.
    pub fn restart_if_weights_changed(&mut self, output: &TokenOutput) -> Result<bool, ApiError> {
        let scores_labels = matches!(self.requests[0].options.task, Task::Labels(_));
        let (is_scored, version) = (
            (scores_labels || output.prompt.is_some()) && output.finish != Some(FinishReason::Abort),
            &output.weight_version,
        );
        // Pointers are compared, because an update may reuse the previous version's name.
        if !is_scored || Arc::ptr_eq(self.first_version.get_or_insert_with(|| Arc::clone(version)), version) {
            return Ok(false);
        }
        if self.restarts == MAX_RESTARTS {
            let reason = "the weights were updated again and again before all prompts were scored";
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
        // The old run is cancelled first, so that it adds nothing to the new counts.
        self.outputs = stream::empty().boxed();
        self.context.log.progress.stats.lock().reset_for_restart();
        *self = Self::start(self.context.clone(), std::mem::take(&mut self.requests), self.restarts + 1);
        Ok(true)
    }
}
