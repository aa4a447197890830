//! The channel from the engine to each request, and the counts of what passes through.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::mpsc;

use super::metrics::Metrics;
use super::request::{Failure, Request, Update};
use crate::fields::Limit;

/// Dropping this cancels the request.
pub type Updates = mpsc::Receiver<Result<Update, Failure>>;

/// What all requests share.
pub struct Traffic {
    pub metrics: Metrics,
    unsent_tokens: Limit,
    open: AtomicUsize,
    queued: AtomicUsize,
}

impl Traffic {
    pub fn new(model_name: &str, unsent_tokens: Limit) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { metrics: Metrics::new(model_name)?, unsent_tokens, open: 0.into(), queued: 0.into() }))
    }

    /// The requests that the engine has not ended.
    pub fn open_requests(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// The prompts that have had no step yet.
    pub fn queued_prompts(&self) -> usize {
        self.queued.load(Relaxed)
    }

    /// Several requests may add to one `progress`.
    pub fn open(self: &Arc<Self>, request: &Request, progress: &Arc<Progress>) -> (Arc<Sink>, Updates) {
        // One place more, for the failure.
        let (sender, updates) = mpsc::channel(self.unsent_tokens.most + 1);
        self.open.fetch_add(1, Relaxed);
        self.queued.fetch_add(request.prompts.len(), Relaxed);
        let mut tally = progress.tally();
        tally.prompt_tokens += request.prompt_tokens();
        tally.choices += request.prompts.len() * request.samples;
        let sink = Sink {
            sender,
            traffic: Arc::clone(self),
            progress: Arc::clone(progress),
            arrival: Instant::now(),
            queued: request.prompts.len().into(),
        };
        (Arc::new(sink), updates)
    }
}

/// How far the engine has come with what a client asked for.
#[derive(Default)]
pub struct Progress(Mutex<Tally>);

impl Progress {
    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub choices: usize,
    pub finished: usize,
    pub has_failed: bool,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub queue_time: Option<Duration>,
    pub first_token_time: Option<Duration>,
}

/// The engine's end of a request's channel. It never waits: a client that falls too far behind is cut off.
pub struct Sink {
    sender: mpsc::Sender<Result<Update, Failure>>,
    traffic: Arc<Traffic>,
    progress: Arc<Progress>,
    arrival: Instant,
    /// Its share of [`Traffic::queued_prompts`].
    queued: AtomicUsize,
}

impl Sink {
    /// Whether further work would be for nobody.
    pub fn is_closed(&self) -> bool {
        self.sender.is_closed() || self.progress.tally().has_failed
    }

    /// A prompt gets its first step.
    pub fn begin(&self, prompt_tokens: usize, cached_tokens: usize) {
        let (metrics, waited) = (&self.traffic.metrics, self.arrival.elapsed());
        self.queued.fetch_sub(1, Relaxed);
        self.traffic.queued.fetch_sub(1, Relaxed);
        metrics.queue_time.observe(waited.as_secs_f64());
        metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        metrics.cache_queries.inc_by(prompt_tokens as u64);
        metrics.cache_hits.inc_by(cached_tokens as u64);
        let mut tally = self.progress.tally();
        tally.queue_time.get_or_insert(waited);
        tally.cached_tokens += cached_tokens;
    }

    /// What one step gave one choice, which last had tokens at `previous`.
    pub fn send(&self, updates: Vec<Update>, previous: Option<Instant>) {
        // After a failure, a reader that catches up must not get later tokens.
        if self.is_closed() {
            return;
        }
        self.count(&updates, previous);
        for update in updates {
            if self.sender.capacity() <= 1 {
                return self.fail(Failure::Unread(self.traffic.unsent_tokens));
            }
            // A client that has left is noticed at the next step.
            let _ = self.sender.try_send(Ok(update));
        }
    }

    pub fn fail(&self, failure: Failure) {
        self.progress.tally().has_failed = true;
        // A client that has left, or that has a failure waiting, needs no answer.
        let _ = self.sender.try_send(Err(failure));
    }

    fn count(&self, updates: &[Update], previous: Option<Instant>) {
        let (metrics, mut tally, age) = (&self.traffic.metrics, self.progress.tally(), self.arrival.elapsed());
        let sum = |count: fn(&Update) -> usize| updates.iter().map(count).sum::<usize>();
        let tokens = sum(|update| update.token.is_some().into());
        tally.completion_tokens += tokens;
        metrics.generation_tokens.inc_by(tokens as u64);
        match previous {
            _ if tokens == 0 => {}
            Some(previous) => metrics.token_gap.observe(previous.elapsed().as_secs_f64()),
            None => {
                metrics.first_token_time.observe(age.as_secs_f64());
                tally.first_token_time.get_or_insert(age);
            }
        }
        let (accepted, rejected) = (sum(|update| update.accepted_drafts), sum(|update| update.rejected_drafts));
        if accepted + rejected > 0 {
            metrics.drafts.inc();
            metrics.draft_tokens.inc_by((accepted + rejected) as u64);
            metrics.accepted_tokens.inc_by(accepted as u64);
            (0..accepted).for_each(|at| metrics.accepted_by_position.with_label_values(&[at.to_string()]).inc());
        }
        if let Some(finish) = updates.last().and_then(|update| update.finish.as_ref()) {
            tally.finished += 1;
            metrics.finished.with_label_values(&[finish.name()]).inc();
            metrics.whole_time.observe(age.as_secs_f64());
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.traffic.queued.fetch_sub(*self.queued.get_mut(), Relaxed);
        self.traffic.open.fetch_sub(1, Relaxed);
    }
}
