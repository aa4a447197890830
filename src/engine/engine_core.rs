//! One step: plan, submit, collect, choose, draft.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::contest;
use super::control::Status;
use super::metrics::Metrics;
use super::output_channel::OutputSender;
use super::prefill_budget::PrefillBudget;
use super::recorder::Recorder;
use super::request::{Failure, Request, TokenOutput};
use super::sample_batch::{BatchSampler, SequenceOutput};
use super::scheduler::{ScheduledSequence, Scheduler};
use super::sequence::Sequence;
use super::sequence_state::{SampledChoices, SequenceState};
use super::speculation::Speculator;
use super::verifier::{Verifier, contain_panic};
use crate::backend::{Capacity, Plan, Query, ThreadPool};
use crate::model::ModelRunner;

/// How long a step without work waits for the background, before it looks for new commands.
const BACKGROUND_WAIT: Duration = Duration::from_millis(2);

const LONG_STEP: Duration = Duration::from_millis(250);

pub struct EngineCore {
    pub(super) model: Box<dyn ModelRunner>,
    pub(super) speculator: Option<Speculator>,
    pub(super) scheduler: Scheduler<SequenceState>,
    pub(super) limits: Capacity,
    pub status: Status,
    pub prefill_budget: PrefillBudget,
    sampler: BatchSampler,
}

impl EngineCore {
    pub fn new(
        model: Box<dyn ModelRunner>,
        speculator: Option<Speculator>,
        limits: Capacity,
        pool: Arc<ThreadPool>,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        // The states may be for the draft model alone.
        let states = if model.state_bytes() > 0 { limits.states } else { 0 };
        let scheduler =
            Scheduler::new(Capacity { states, ..limits }, speculator.as_ref().map_or(0, Speculator::lookahead));
        let synthetic = speculator.as_ref().and_then(|speculator| speculator.synthetic.clone());
        let mut core = Self {
            model,
            speculator,
            scheduler,
            limits,
            status: Status::default(),
            prefill_budget: PrefillBudget::default(),
            sampler: BatchSampler::new(pool, Verifier { recorder, synthetic }),
        };
        // A first step makes the back end take all the memory that it will need.
        let ready = core.allocate_caches().and_then(|()| core.try_tokens(limits.tokens.min(2)));
        ready.context("cannot run a first step; lower --kv-cache-tokens or --max-num-batched-tokens")?;
        Ok(core)
    }

    /// Whether a step would do nothing.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() || self.status.is_halted()
    }

    pub(super) fn has_sequences(&self) -> bool {
        !self.scheduler.is_idle()
    }

    pub(super) fn report_load(&self, metrics: &Metrics) {
        let running = self.scheduler.running();
        metrics.running.set(running as i64);
        metrics.waiting.set((self.scheduler.queue_length() - running) as i64);
        metrics.cache_usage.set(self.scheduler.held_pages() as f64 / self.limits.pages as f64);
        metrics.preemptions.inc_by(self.scheduler.preemptions() as u64 - metrics.preemptions.get());
    }

    /// The target, and the draft model if there is one.
    pub(super) fn models(&mut self) -> impl Iterator<Item = &mut Box<dyn ModelRunner>> {
        std::iter::once(&mut self.model).chain(self.speculator.as_mut().and_then(Speculator::model))
    }

    pub(super) fn allocate_caches(&mut self) -> Result<()> {
        let limits = self.limits;
        self.forget_caches();
        self.models().try_for_each(|model| model.allocate_cache(limits))
    }

    pub(super) fn forget_caches(&mut self) {
        self.scheduler.forget_cache();
        self.speculator.iter_mut().for_each(|speculator| speculator.reset(self.limits));
    }

    /// Runs a step on the first page and the first state, which nobody may hold.
    fn try_tokens(&mut self, count: usize) -> Result<()> {
        self.models().try_for_each(|model| {
            model.submit(&Plan::alone(&vec![0; count], 0, 1))?;
            model.compute_logits(vec![Query::plain(0)]).map(drop)
        })
    }

    /// Queues the requests of one client.
    pub fn add(&mut self, requests: &[(Request, Arc<OutputSender>)]) {
        self.scheduler.add(requests.iter().flat_map(|(request, sink)| sequences_of(request, sink)).collect());
    }

    pub(super) fn add_first(&mut self, request: &Request, sink: &Arc<OutputSender>) {
        sequences_of(request, sink).for_each(|sequence| self.scheduler.add_first(sequence));
    }

    /// Fails only if the device no longer works, and then every request has been told.
    pub fn step(&mut self) -> Result<()> {
        self.scheduler.retain(|stream| !stream.sink.is_closed());
        if self.scheduler.has_sampling_sequences() {
            self.deliver_late();
        }
        if self.is_idle() {
            return Ok(());
        }
        let (start, preemptions) = (Instant::now(), self.scheduler.preemptions());
        let (plan, shares) = self.scheduler.plan(|streams| self.prefill_budget.prompt_tokens(streams));
        if shares.is_empty() {
            std::thread::park_timeout(BACKGROUND_WAIT);
            return Ok(());
        }
        shares.iter().for_each(|share| self.scheduler.sequences()[share.index].note_planned());
        if self.scheduler.preemptions() > preemptions {
            tracing::debug!(total = self.scheduler.preemptions(), "preempted a sequence for lack of cache");
        }
        match contain_panic(|| self.compute(&plan, &shares)).flatten() {
            // From the back, since forks move the later sequences.
            Ok(results) => shares.iter().zip(results).rev().for_each(|(share, result)| self.deliver(share, result)),
            Err(error) => self.recover(&shares, &error)?,
        }
        self.drop_finished();
        let (streams, prompts): (Vec<_>, Vec<_>) = shares.iter().partition(|share| share.is_decoding);
        if start.elapsed() > LONG_STEP {
            let (tokens, rows) = (plan.tokens.len(), plan.wanted.len());
            tracing::debug!(ms = start.elapsed().as_millis(), streams = streams.len(), tokens, rows, "a long step");
        }
        self.prefill_budget.learn(
            streams.len(),
            prompts.iter().map(|share| share.positions.len()).sum(),
            start.elapsed(),
        );
        Ok(())
    }

    /// Each share's harvest and its next drafts.
    fn compute(&mut self, plan: &Plan, shares: &[ScheduledSequence]) -> Result<Vec<(SequenceOutput, Vec<u32>)>> {
        let (model, sequences, start) = (self.model.as_mut(), self.scheduler.sequences(), Instant::now());
        model.submit(plan)?;
        let outputs = self.sampler.run(model, sequences, shares, &self.status.weight_version, start)?;
        let drafts = match &mut self.speculator {
            Some(speculator) => speculator.draft(model, sequences, shares, &outputs)?,
            None => vec![Vec::new(); shares.len()],
        };
        Ok(outputs.into_iter().zip(drafts).collect())
    }

    fn drop_finished(&mut self) {
        self.scheduler.retain(SequenceState::is_open);
        contest::settle(&mut self.scheduler, &self.status.weight_version);
    }

    fn deliver(&mut self, share: &ScheduledSequence, (output, drafts): (SequenceOutput, Vec<u32>)) {
        let end = output.end(share, self.scheduler.sequences()[share.index].drafts.len());
        self.scheduler.commit(share, end);
        let (sequence, SequenceOutput { scores, updates, failure }) =
            (&mut self.scheduler.sequences()[share.index], output);
        if let Some(prompt_scores) = &mut sequence.state.prompt_scores {
            prompt_scores.extend(scores);
        }
        (sequence.drafts, sequence.rank.is_sampling) = (drafts, sequence.state.pending.is_some());
        let weight_version = Arc::clone(&self.status.weight_version);
        self.send_and_fork(share.index, SampledChoices { updates, failure, weight_version });
    }

    /// Delivers what the background has sampled since its step.
    fn deliver_late(&mut self) {
        // From the back, since forks move the later sequences.
        for index in (0..self.scheduler.queue_length()).rev() {
            let sequence = &mut self.scheduler.sequences()[index];
            if let Some(sampled) = sequence.state.take_sampled() {
                sequence.rank.is_sampling = false;
                self.send_and_fork(index, sampled);
            }
        }
        self.drop_finished();
    }

    /// Sends the updates, and gives each choice that goes on a sequence of its own.
    fn send_and_fork(&mut self, index: usize, SampledChoices { mut updates, failure, weight_version }: SampledChoices) {
        let sequence = &mut self.scheduler.sequences()[index];
        // The background samples nothing for a client that has left.
        if sequence.state.sink.is_closed() {
            return sequence.state.choices.clear();
        }
        if let Some(entry) = &mut sequence.state.contest {
            entry.margin = updates.iter().flatten().find_map(|update| update.margin);
        }
        let is_finished = |updates: &Vec<TokenOutput>| updates.last().is_some_and(|update| update.finish.is_some());
        let mut going_on = Vec::new();
        if !updates.is_empty() && failure.is_none() {
            let choices = std::mem::take(&mut sequence.state.choices).into_iter().zip(&mut updates);
            for (choice, updates) in choices.filter(|(_, updates)| !is_finished(updates)) {
                match sequence.state.late_abort.clone() {
                    Some(finish) => updates.push(choice.abort(finish)),
                    None => going_on.push(choice),
                }
            }
        }
        sequence.send(updates, &weight_version);
        if let Some(failure) = failure {
            return sequence.state.fail(failure);
        }
        let (length, mut going_on) = (sequence.tokens.len(), going_on.into_iter());
        let Some(first) = going_on.next() else { return };
        let forks: Vec<_> =
            going_on.map(|choice| (choice.sampler.tokens()[length], sequence.state.fork(choice))).collect();
        self.scheduler.fork(index, forks);
        let sequence = &mut self.scheduler.sequences()[index];
        // After a late result, these include the drafts that were accepted.
        sequence.extend(&first.sampler.tokens()[length..]);
        sequence.state.choices.push(first);
    }

    /// Fails the step's requests, distrusts the cache, and tries one token to see whether the device still works.
    fn recover(&mut self, shares: &[ScheduledSequence], error: &anyhow::Error) -> Result<()> {
        tracing::error!("a step failed: {error:#}");
        let failure = Failure::Internal(format!("{error:#}"));
        shares.iter().for_each(|share| self.scheduler.sequences()[share.index].state.fail(failure.clone()));
        self.forget_caches();
        let outcome = contain_panic(|| self.try_tokens(1)).flatten();
        if outcome.is_err() {
            self.scheduler.sequences().iter_mut().for_each(|sequence| sequence.state.fail(failure.clone()));
        }
        outcome.context("the device no longer works")
    }
}

fn sequences_of(request: &Request, sink: &Arc<OutputSender>) -> impl Iterator<Item = Sequence<SequenceState>> {
    request.prompts.iter().enumerate().map(move |(index, prompt)| {
        let (tokens, stream) = (prompt.tokens.to_vec(), SequenceState::new(request, index, sink));
        let first_wanted = request.prompt_logprobs.map_or(usize::MAX, |_| request.scored_after).min(tokens.len() - 1);
        let mut sequence = Sequence::new(tokens, first_wanted, request.cache_salt.clone(), request.priority, stream);
        sequence.rank.forks = request.samples - 1;
        request.verdict.iter().for_each(|verdict| sequence.mark_shared(verdict.shared_prefix));
        sequence
    })
}
