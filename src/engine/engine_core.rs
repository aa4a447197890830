//! The engine's step: schedule, run the model, sample, draft, and send the outputs.
//!
//! A GPU would be idle while outputs are detokenized and sent, so that is done once its next step has been submitted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::block_key::Namespace;
use super::connector_handle::ConnectorHandle;
use super::draft_verifier::DraftVerifier;
use super::metrics::Metrics;
use super::output::{EngineError, TokenOutput};
use super::output_channel::OutputSender;
use super::panics::catch_panic;
use super::pooling::pool_batch;
use super::prefill_budget::PrefillBudget;
use super::sample_batch::BatchSampler;
use super::scheduler::{ScheduledSequence, Scheduler, SchedulerConnector};
use super::sequence::{Sequence, Wait};
use super::sequence_state::{SequenceOutput, SequenceState};
use super::speculator::Speculator;
use super::status::EngineStatus;
use super::trace_recorder::Recorder;
use crate::backend::{Capacity, ExpertId, Plan, Query, ThreadPool};
use crate::model::ModelRunner;

/// How long a step sleeps if all sequences are waiting, before the engine checks for new commands.
const WAITING_POLL_INTERVAL: Duration = Duration::from_millis(2);

const LONG_STEP: Duration = Duration::from_millis(250);

pub struct EngineCore {
    pub(super) model: Box<dyn ModelRunner>,
    pub(super) speculator: Option<Speculator>,
    pub(super) scheduler: Scheduler<SequenceState>,
    pub(super) capacity: Capacity,
    pub status: EngineStatus,
    pub prefill_budget: PrefillBudget,
    sampler: BatchSampler,
    /// Whether any sequence may have outputs that wait for the next step to be submitted.
    holds_outputs: bool,
    /// The tokens of the latest step, until the metrics have them.
    step_tokens: Option<usize>,
}

impl EngineCore {
    pub fn new(
        model: Box<dyn ModelRunner>,
        speculator: Option<Speculator>,
        capacity: Capacity,
        pool: Arc<ThreadPool>,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        // The capacity may have recurrent states only because the draft model needs them.
        let states = if model.state_bytes() > 0 { capacity.states } else { 0 };
        let lookahead = speculator.as_ref().map_or(0, Speculator::lookahead);
        let mut scheduler =
            Scheduler::new(Capacity { states, ..capacity }, model.windows(), lookahead, model.routes_per_token());
        scheduler.max_adapters = model.max_adapters();
        let synthetic = speculator.as_ref().and_then(|speculator| speculator.synthetic.clone());
        let mut core = Self {
            model,
            speculator,
            scheduler,
            capacity,
            status: EngineStatus::default(),
            prefill_budget: PrefillBudget::default(),
            sampler: BatchSampler::new(pool, DraftVerifier { recorder, synthetic }),
            holds_outputs: false,
            step_tokens: None,
        };
        let ready = core.allocate_caches().and_then(|()| core.warm_up());
        ready.context("cannot run a first step; lower --kv-cache-tokens or --max-num-batched-tokens")?;
        Ok(core)
    }

    /// Lets the cache's blocks move to the disk and between servers. This hashes the weights.
    pub fn connect(&mut self, handle: ConnectorHandle, fingerprint: String) {
        let namespace = Namespace::new(&fingerprint, &*self.model, &self.sampler.pool);
        self.scheduler.connector = Some(SchedulerConnector { handle, fingerprint, namespace });
        self.status.namespace = Some(namespace);
    }

    /// Is called after the weights have changed.
    pub(super) fn reconnect(&mut self) {
        if let Some(SchedulerConnector { handle, fingerprint, .. }) = self.scheduler.connector.take() {
            self.connect(handle, fingerprint);
        }
    }

    /// Whether a step would do nothing.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() || self.status.is_suspended()
    }

    pub(super) fn update_metrics(&mut self, metrics: &Metrics) {
        let running = self.scheduler.running();
        metrics.running.set(running as i64);
        metrics.waiting.set((self.scheduler.sequences().len() - running) as i64);
        self.step_tokens.take().into_iter().for_each(|tokens| metrics.step_tokens.observe(tokens as f64));
        metrics.cache_usage.set(self.scheduler.cache_usage());
        metrics.preemptions.inc_by(self.scheduler.preemptions as u64 - metrics.preemptions.get());
    }

    /// The target model, and the draft model if there is one.
    pub(super) fn models(&mut self) -> impl Iterator<Item = &mut Box<dyn ModelRunner>> {
        std::iter::once(&mut self.model).chain(self.speculator.as_mut().and_then(Speculator::model))
    }

    pub(super) fn allocate_caches(&mut self) -> Result<()> {
        let capacity = self.capacity;
        self.reset_caches();
        self.models().try_for_each(|model| model.allocate_cache(capacity))
    }

    pub(super) fn reset_caches(&mut self) {
        self.scheduler.reset_cache();
        self.speculator.iter_mut().for_each(|speculator| speculator.drafter.reset(self.capacity));
    }

    /// Makes the back end allocate all the memory that its steps will need, if it has weights. The cache must be new.
    pub(super) fn warm_up(&mut self) -> Result<()> {
        let has_weights = self.models().all(|model| model.has_weights());
        if has_weights { self.run_dummy_step(self.capacity.tokens.min(2)) } else { Ok(()) }
    }

    /// Runs `count` tokens on the first pages and state 0, so no sequence may hold those.
    fn run_dummy_step(&mut self, count: usize) -> Result<()> {
        self.models().try_for_each(|model| {
            let plan = Plan::single_sequence(&vec![0; count], 0, 1, model.windows().len());
            model.submit(&plan)?;
            model.compute_logits(vec![Query::plain(0)]).map(drop)
        })
    }

    /// Queues the requests of one client. Each sender holds its request.
    pub fn add(&mut self, senders: &[Arc<OutputSender>]) {
        self.scheduler.add(senders.iter().flat_map(Sequence::all_of).collect());
    }

    /// Returns an error only if the device no longer works. All requests have been failed by then.
    pub fn step(&mut self) -> Result<()> {
        let now = Instant::now();
        self.scheduler.end_leases(|lease| lease.deadline <= now);
        self.scheduler.retain(|state| state.is_unfinished() && !state.sender.is_closed());
        if self.scheduler.sequences().iter().any(|sequence| sequence.entry.wait == Some(Wait::Sampler)) {
            self.process_late_outputs();
        }
        if self.is_idle() {
            self.send_held();
            return Ok(());
        }
        let version = &self.status.weight_version;
        self.scheduler.sequences().iter_mut().for_each(|sequence| sequence.draft_known_tokens(version));
        self.scheduler.retain(SequenceState::is_unfinished);
        let (start, preemptions) = (Instant::now(), self.scheduler.preemptions);
        let (plan, batch) = self.scheduler.schedule(|num_decoding| self.prefill_budget.prefill_tokens(num_decoding));
        if batch.is_empty() {
            self.send_held();
            std::thread::park_timeout(WAITING_POLL_INTERVAL);
            return Ok(());
        }
        batch.iter().for_each(|scheduled| self.scheduler.sequences()[scheduled.index].record_scheduled());
        if self.scheduler.preemptions > preemptions {
            tracing::debug!(total = self.scheduler.preemptions, "preempted a sequence for lack of cache");
        }
        match catch_panic(|| self.compute(&plan, &batch)).flatten() {
            Ok((results, routes)) => {
                // In reverse, because forks shift the later sequences in the queue.
                batch.iter().zip(results).rev().for_each(|(one, result)| self.process_output(one, result, &routes));
            }
            Err(error) => self.recover(&batch, &error)?,
        }
        self.update_queue();
        self.step_tokens = Some(plan.tokens.len());
        let (decodes, prefills): (Vec<_>, Vec<_>) = batch.iter().partition(|scheduled| scheduled.is_decoding);
        let (streams, time) = (decodes.len(), start.elapsed());
        if time > LONG_STEP {
            let (tokens, rows) = (plan.tokens.len(), plan.logits_rows.len());
            tracing::debug!(ms = time.as_millis(), streams, tokens, rows, "a long step");
        }
        self.prefill_budget.record_step(streams, prefills.iter().map(|prefill| prefill.positions.len()).sum(), time);
        Ok(())
    }

    /// Runs the model, the sampler, the pooling and the drafter, and returns an output for each scheduled sequence. It
    /// also returns the step's routes, if the model records them.
    fn compute(&mut self, plan: &Plan, batch: &[ScheduledSequence]) -> Result<(Vec<SequenceOutput>, Vec<ExpertId>)> {
        let start = Instant::now();
        self.model.submit(plan)?;
        self.send_held();
        let (model, sequences) = (self.model.as_mut(), self.scheduler.sequences());
        let mut results = self.sampler.run(model, sequences, batch, &self.status.weight_version, start)?;
        pool_batch(model, &self.sampler.pool, sequences, batch, &self.status.weight_version, &mut results)?;
        model.wait()?;
        let routes = model.routes()?;
        if let Some(speculator) = &mut self.speculator {
            speculator.draft(model, sequences, batch, &mut results)?;
        }
        Ok((results, routes))
    }

    pub(super) fn send_held(&mut self) {
        if std::mem::take(&mut self.holds_outputs) {
            self.scheduler.sequences().iter_mut().for_each(|sequence| sequence.state.send_held());
        }
    }

    /// Drops the finished sequences, and parks those that must wait for their caller now that their prefill is done.
    fn update_queue(&mut self) {
        self.scheduler.retain(SequenceState::is_unfinished);
        for index in (0..self.scheduler.sequences().len()).rev() {
            let state = &mut self.scheduler.sequences()[index].state;
            if state.has_sent_output() && std::mem::take(&mut state.will_wait) {
                self.scheduler.park(index);
            }
        }
    }

    fn process_output(&mut self, scheduled: &ScheduledSequence, mut result: SequenceOutput, routes: &[ExpertId]) {
        let end = self.scheduler.sequences()[scheduled.index].computed_end(scheduled.positions.end, &result);
        self.scheduler.commit(scheduled, end, routes);
        let sequence = &mut self.scheduler.sequences()[scheduled.index];
        sequence.drafts = std::mem::take(&mut result.drafts);
        sequence.entry.wait = sequence.state.pending.is_some().then_some(Wait::Sampler);
        self.send_and_fork(scheduled.index, result);
    }

    /// Processes the tokens that the background threads have sampled after the end of their step.
    fn process_late_outputs(&mut self) {
        // In reverse, because forks shift the later sequences in the queue.
        for index in (0..self.scheduler.sequences().len()).rev() {
            let sequence = &mut self.scheduler.sequences()[index];
            if let Some(result) = sequence.state.take_sampled() {
                sequence.entry.wait = None;
                self.send_and_fork(index, result);
            }
        }
        self.update_queue();
    }

    /// Sends the outputs, and forks the sequence so that each unfinished choice has a sequence of its own.
    fn send_and_fork(&mut self, index: usize, result: SequenceOutput) {
        let SequenceOutput { mut outputs, mut error, weight_version, .. } = result;
        let sequence = &mut self.scheduler.sequences()[index];
        // The background threads skip the choices of a cancelled request, so those have no new token.
        if sequence.state.sender.is_closed() {
            return sequence.state.choices.clear();
        }
        let is_finished = |outputs: &Vec<TokenOutput>| outputs.last().is_some_and(|output| output.finish.is_some());
        // A first token and a last one are what a client waits for, so those are never held.
        let can_wait =
            self.model.is_asynchronous() && sequence.state.has_sent_output() && sequence.state.late_abort.is_none();
        if let Some(outputs) = outputs.pop_if(|own| can_wait && error.is_none() && !is_finished(own)) {
            let choice = sequence.state.choices.remove(0);
            sequence.extend(&choice.sampler.tokens()[sequence.tokens.len()..]);
            sequence.state.choices.push(choice);
            self.holds_outputs = true;
            return sequence.hold(outputs, &weight_version);
        }
        for (choice, outputs) in sequence.state.choices.iter_mut().zip(&mut outputs) {
            error = error.or(choice.detokenize(outputs).err());
        }
        let mut unfinished = Vec::new();
        if !outputs.is_empty() && error.is_none() {
            let choices = std::mem::take(&mut sequence.state.choices).into_iter().zip(&mut outputs);
            for (choice, outputs) in choices.filter(|(_, outputs)| !is_finished(outputs)) {
                match sequence.state.late_abort.clone() {
                    Some(finish) => outputs.push(choice.abort(finish)),
                    None => unfinished.push(choice),
                }
            }
        }
        sequence.send(outputs, &weight_version);
        if let Some(error) = error {
            return sequence.state.fail(error);
        }
        let (length, mut unfinished) = (sequence.tokens.len(), unfinished.into_iter());
        let Some(first) = unfinished.next() else { return };
        let forks: Vec<_> =
            unfinished.map(|choice| (choice.sampler.tokens()[length], sequence.state.fork(choice))).collect();
        self.scheduler.fork(index, forks);
        let sequence = &mut self.scheduler.sequences()[index];
        // If the token was sampled late, the new tokens include the accepted drafts.
        sequence.extend(&first.sampler.tokens()[length..]);
        sequence.state.choices.push(first);
    }

    /// Fails the step's requests, resets the cache, whose contents may be corrupt, and runs one token to see whether
    /// the device still works.
    fn recover(&mut self, batch: &[ScheduledSequence], error: &anyhow::Error) -> Result<()> {
        self.send_held();
        tracing::error!("a step failed: {error:#}");
        let error = EngineError::Internal(format!("{error:#}"));
        batch.iter().for_each(|scheduled| self.scheduler.sequences()[scheduled.index].state.fail(error.clone()));
        self.reset_caches();
        let outcome = catch_panic(|| self.run_dummy_step(1)).flatten();
        if outcome.is_err() {
            self.scheduler.sequences().iter_mut().for_each(|sequence| sequence.state.fail(error.clone()));
        }
        outcome.context("the device no longer works")
    }
}
