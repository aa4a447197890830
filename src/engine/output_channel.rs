//! The channel from the engine to each request, and the statistics of the outputs that it carries.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::metrics::Metrics;
use super::output::{EngineError, FinishReason, GeneratedToken, TokenOutput};
use super::prediction::Prediction;
use super::request::Request;
use super::request_stats::RequestStats;
use crate::budget::Reservation;
use crate::fields::Limit;
use crate::sampling::SamplingError;

/// A request whose positions take longer than this to sample is sampled in the background, since many such positions
/// would make a step long.
const SLOW_SAMPLING: Duration = Duration::from_millis(1);

/// An output, with the reservation for its memory until it is read.
pub type ReservedOutput = Box<(TokenOutput, Reservation)>;

/// Dropping this cancels the request.
pub type OutputReceiver = mpsc::Receiver<Result<ReservedOutput, EngineError>>;

/// Opens the channels, and counts the requests that are in the engine.
pub struct RequestTracker {
    pub metrics: Metrics,
    unsent_tokens: Limit,
    open: AtomicUsize,
    queued: AtomicUsize,
}

impl RequestTracker {
    pub fn new(model_name: &str, unsent_tokens: Limit) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { metrics: Metrics::new(model_name)?, unsent_tokens, open: 0.into(), queued: 0.into() }))
    }

    /// The number of requests that the engine has not finished.
    pub fn open_requests(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// The number of prompts that have not been scheduled yet.
    pub fn queued_prompts(&self) -> usize {
        self.queued.load(Relaxed)
    }

    /// The requests of one batch share their `progress`.
    pub fn open(
        self: &Arc<Self>,
        request: &Request,
        progress: &Arc<RequestProgress>,
    ) -> (Arc<OutputSender>, OutputReceiver) {
        // The extra slot is for an error.
        let (sender, outputs) = mpsc::channel(self.unsent_tokens.max + 1);
        self.open.fetch_add(1, Relaxed);
        self.queued.fetch_add(request.prompts.len(), Relaxed);
        let mut stats = progress.stats.lock();
        stats.prompt_tokens += request.prompt_tokens();
        let first_choice = stats.choices;
        stats.choices += request.num_choices();
        let output_sender = OutputSender {
            sender,
            tracker: Arc::clone(self),
            progress: Arc::clone(progress),
            arrival: Instant::now(),
            first_choice,
            queued: request.prompts.len().into(),
            request: request.clone(),
        };
        (Arc::new(output_sender), outputs)
    }
}

/// The progress of one HTTP request, which may be a batch of several engine requests.
#[derive(Default)]
pub struct RequestProgress {
    pub stats: Mutex<RequestStats>,
    /// An exponential moving average of the time to sample one position, in microseconds.
    sampling_time: AtomicU64,
    pub prediction: OnceLock<Arc<dyn Prediction>>,
}

/// The engine's end of a request's channel. It never blocks: a request whose client reads too slowly fails.
pub struct OutputSender {
    sender: mpsc::Sender<Result<ReservedOutput, EngineError>>,
    tracker: Arc<RequestTracker>,
    progress: Arc<RequestProgress>,
    arrival: Instant,
    /// The number of choices in the client's earlier requests.
    first_choice: usize,
    /// This request's part of [`RequestTracker::queued_prompts`].
    queued: AtomicUsize,
    pub request: Request,
}

impl OutputSender {
    pub fn has_prediction(&self) -> bool {
        self.progress.prediction.get().is_some()
    }

    pub fn predict(&self, choice: usize, output: &[u32]) -> Option<Result<Vec<u32>, FinishReason>> {
        Some(self.progress.prediction.get()?.after(self.first_choice + choice, output))
    }

    pub fn record_sampling_time(&self, time: Duration) {
        let average = self.sampling_time();
        // The OS may have preempted the thread, so a single outlier is clamped.
        let time = time.min(8 * average + 2 * SLOW_SAMPLING);
        self.progress.sampling_time.store(((3 * average + time) / 4).as_micros() as u64, Relaxed);
    }

    /// The average time to sample one of the client's recent positions.
    pub fn sampling_time(&self) -> Duration {
        Duration::from_micros(self.progress.sampling_time.load(Relaxed))
    }

    pub fn samples_slowly(&self) -> bool {
        self.sampling_time() > SLOW_SAMPLING
    }

    /// The items of a batch have senders of their own, but belong to one client.
    pub fn has_same_client(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.progress, &other.progress)
    }

    /// Whether the request was cancelled or has failed.
    pub fn is_closed(&self) -> bool {
        self.sender.is_closed() || self.progress.stats.lock().has_failed
    }

    /// Records that a prompt is scheduled for the first time.
    pub fn record_first_step(&self, prompt_tokens: usize, cached_tokens: usize) {
        let (metrics, waited) = (&self.tracker.metrics, self.arrival.elapsed());
        self.queued.fetch_sub(1, Relaxed);
        self.tracker.queued.fetch_sub(1, Relaxed);
        metrics.queue_time.observe(waited.as_secs_f64());
        metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        metrics.cache_queries.inc_by(prompt_tokens as u64);
        metrics.cache_hits.inc_by(cached_tokens as u64);
        let mut stats = self.progress.stats.lock();
        stats.queue_time.get_or_insert(waited);
        stats.cached_tokens += cached_tokens;
    }

    /// Sends the outputs of one choice from one step. `previous` is when that choice last sent any.
    pub fn send(&self, outputs: Vec<TokenOutput>, previous: Option<Instant>) {
        // After an error, a slow reader that catches up must not get later tokens.
        if self.is_closed() {
            return;
        }
        self.record_metrics(&outputs, previous);
        for output in outputs {
            if self.sender.capacity() <= 1 {
                return self.fail(EngineError::SlowClient(self.tracker.unsent_tokens));
            }
            let texts = output.text.capacity() + output.reasoning.capacity();
            let bytes =
                2 * size_of::<TokenOutput>() + texts + output.token.as_ref().map_or(0, GeneratedToken::heap_bytes);
            match self.request.account.reserve(bytes) {
                // If the client has disconnected, the next step cancels the request.
                Ok(reservation) => _ = self.sender.try_send(Ok(Box::new((output, reservation)))),
                Err(refusal) => return self.fail(SamplingError::from(refusal).into()),
            }
        }
    }

    pub fn fail(&self, error: EngineError) {
        self.progress.stats.lock().has_failed = true;
        // This fails only if the client has disconnected, or if an earlier error is waiting to be read.
        let _ = self.sender.try_send(Err(error));
    }

    fn record_metrics(&self, outputs: &[TokenOutput], previous: Option<Instant>) {
        let (metrics, mut stats, age) = (&self.tracker.metrics, self.progress.stats.lock(), self.arrival.elapsed());
        let sum = |count: fn(&TokenOutput) -> usize| outputs.iter().map(count).sum::<usize>();
        let tokens = sum(|output| output.token.is_some().into());
        stats.completion_tokens += tokens;
        metrics.generation_tokens.inc_by(tokens as u64);
        match previous {
            _ if tokens == 0 => {}
            Some(previous) => metrics.inter_token_latency.observe(previous.elapsed().as_secs_f64()),
            None => {
                metrics.time_to_first_token.observe(age.as_secs_f64());
                stats.time_to_first_token.get_or_insert(age);
            }
        }
        let (accepted, rejected) = (sum(|output| output.accepted_drafts), sum(|output| output.rejected_drafts));
        if accepted + rejected > 0 {
            metrics.drafts.inc();
            metrics.draft_tokens.inc_by((accepted + rejected) as u64);
            metrics.accepted_tokens.inc_by(accepted as u64);
            (0..accepted).for_each(|at| metrics.accepted_by_position.with_label_values(&[at.to_string()]).inc());
        }
        if let Some(finish) = outputs.last().and_then(|output| output.finish.as_ref()) {
            stats.finished += 1;
            stats.aborted_by_shutdown |= *finish == FinishReason::Shutdown;
            metrics.finished.with_label_values(&[finish.name()]).inc();
            metrics.e2e_latency.observe(age.as_secs_f64());
            if stats.finished == stats.choices {
                metrics.observe_request(&stats, &self.request, age);
            }
        }
    }
}

impl Drop for OutputSender {
    fn drop(&mut self) {
        self.tracker.queued.fetch_sub(*self.queued.get_mut(), Relaxed);
        self.tracker.open.fetch_sub(1, Relaxed);
    }
}
