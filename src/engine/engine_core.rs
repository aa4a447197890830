//! One step: plan, submit, collect, choose, draft.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::contest;
use super::control::EngineStatus;
use super::draft_verifier::{DraftVerifier, catch_panic};
use super::metrics::Metrics;
use super::output_channel::OutputSender;
use super::prefill_budget::PrefillBudget;
use super::recorder::Recorder;
use super::request::{EngineError, Request, TokenOutput};
use super::sample_batch::{BatchSampler, SequenceOutput};
use super::scheduler::{ScheduledSequence, Scheduler};
use super::sequence::Sequence;
use super::sequence_state::{SampledChoices, SequenceState};
use super::speculation::Speculator;
use crate::backend::{Capacity, Plan, Query, ThreadPool};
use crate::model::ModelRunner;

/// How long a step without work waits for the background, before it looks for new commands.
const BACKGROUND_WAIT: Duration = Duration::from_millis(2);

const LONG_STEP: Duration = Duration::from_millis(250);

pub struct EngineCore {
    pub(super) model: Box<dyn ModelRunner>,
    pub(super) speculator: Option<Speculator>,
    pub(super) scheduler: Scheduler<SequenceState>,
    pub(super) capacity: Capacity,
    pub status: EngineStatus,
    pub prefill_budget: PrefillBudget,
    sampler: BatchSampler,
}

impl EngineCore {
    pub fn new(
        model: Box<dyn ModelRunner>,
        speculator: Option<Speculator>,
        capacity: Capacity,
        pool: Arc<ThreadPool>,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        // The states may be for the draft model alone.
        let states = if model.state_bytes() > 0 { capacity.states } else { 0 };
        let scheduler =
            Scheduler::new(Capacity { states, ..capacity }, speculator.as_ref().map_or(0, Speculator::lookahead));
        let synthetic = speculator.as_ref().and_then(|speculator| speculator.synthetic.clone());
        let mut core = Self {
            model,
            speculator,
            scheduler,
            capacity,
            status: EngineStatus::default(),
            prefill_budget: PrefillBudget::default(),
            sampler: BatchSampler::new(pool, DraftVerifier { recorder, synthetic }),
        };
        // A first step makes the back end take all the memory that it will need.
        let ready = core.allocate_caches().and_then(|()| core.run_dummy_step(capacity.tokens.min(2)));
        ready.context("cannot run a first step; lower --kv-cache-tokens or --max-num-batched-tokens")?;
        Ok(core)
    }

    /// Whether a step would do nothing.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() || self.status.is_suspended()
    }

    pub(super) fn has_sequences(&self) -> bool {
        !self.scheduler.is_idle()
    }

    pub(super) fn update_metrics(&self, metrics: &Metrics) {
        let running = self.scheduler.running();
        metrics.running.set(running as i64);
        metrics.waiting.set((self.scheduler.queue_length() - running) as i64);
        metrics.cache_usage.set(self.scheduler.used_pages() as f64 / self.capacity.pages as f64);
        metrics.preemptions.inc_by(self.scheduler.preemptions() as u64 - metrics.preemptions.get());
    }

    /// The target, and the draft model if there is one.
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
        self.speculator.iter_mut().for_each(|speculator| speculator.reset(self.capacity));
    }

    /// Runs a step on the first page and the first state, which nobody may hold.
    fn run_dummy_step(&mut self, count: usize) -> Result<()> {
        self.models().try_for_each(|model| {
            model.submit(&Plan::alone(&vec![0; count], 0, 1))?;
            model.compute_logits(vec![Query::plain(0)]).map(drop)
        })
    }

    /// Queues the requests of one client.
    pub fn add(&mut self, requests: &[(Request, Arc<OutputSender>)]) {
        self.scheduler.add(requests.iter().flat_map(|(request, sender)| sequences_of(request, sender)).collect());
    }

    pub(super) fn add_to_front(&mut self, request: &Request, sender: &Arc<OutputSender>) {
        sequences_of(request, sender).for_each(|sequence| self.scheduler.add_to_front(sequence));
    }

    /// Fails only if the device no longer works, and then every request has been told.
    pub fn step(&mut self) -> Result<()> {
        self.scheduler.retain(|state| !state.sender.is_closed());
        if self.scheduler.has_sampling_sequences() {
            self.process_late_outputs();
        }
        if self.is_idle() {
            return Ok(());
        }
        let (start, preemptions) = (Instant::now(), self.scheduler.preemptions());
        let (plan, batch) = self.scheduler.plan(|num_decoding| self.prefill_budget.prefill_tokens(num_decoding));
        if batch.is_empty() {
            std::thread::park_timeout(BACKGROUND_WAIT);
            return Ok(());
        }
        batch.iter().for_each(|scheduled| self.scheduler.sequences()[scheduled.index].record_scheduled());
        if self.scheduler.preemptions() > preemptions {
            tracing::debug!(total = self.scheduler.preemptions(), "preempted a sequence for lack of cache");
        }
        match catch_panic(|| self.compute(&plan, &batch)).flatten() {
            // From the back, since forks move the later sequences.
            Ok(results) => {
                batch.iter().zip(results).rev().for_each(|(scheduled, result)| self.process_output(scheduled, result))
            }
            Err(error) => self.recover(&batch, &error)?,
        }
        self.drop_finished();
        let (num_decoding, prompts): (Vec<_>, Vec<_>) = batch.iter().partition(|scheduled| scheduled.is_decoding);
        if start.elapsed() > LONG_STEP {
            let (tokens, rows) = (plan.tokens.len(), plan.wanted.len());
            tracing::debug!(
                ms = start.elapsed().as_millis(),
                num_decoding = num_decoding.len(),
                tokens,
                rows,
                "a long step"
            );
        }
        self.prefill_budget.record_step(
            num_decoding.len(),
            prompts.iter().map(|scheduled| scheduled.positions.len()).sum(),
            start.elapsed(),
        );
        Ok(())
    }

    /// Each share's harvest and its next drafts.
    fn compute(&mut self, plan: &Plan, batch: &[ScheduledSequence]) -> Result<Vec<(SequenceOutput, Vec<u32>)>> {
        let (model, sequences, start) = (self.model.as_mut(), self.scheduler.sequences(), Instant::now());
        model.submit(plan)?;
        let results = self.sampler.run(model, sequences, batch, &self.status.weight_version, start)?;
        let drafts = match &mut self.speculator {
            Some(speculator) => speculator.draft(model, sequences, batch, &results)?,
            None => vec![Vec::new(); batch.len()],
        };
        Ok(results.into_iter().zip(drafts).collect())
    }

    fn drop_finished(&mut self) {
        self.scheduler.retain(SequenceState::is_open);
        contest::settle(&mut self.scheduler, &self.status.weight_version);
    }

    fn process_output(&mut self, scheduled: &ScheduledSequence, (result, drafts): (SequenceOutput, Vec<u32>)) {
        let end = result.end(scheduled, self.scheduler.sequences()[scheduled.index].drafts.len());
        self.scheduler.commit(scheduled, end);
        let (sequence, SequenceOutput { scores, outputs, error }) =
            (&mut self.scheduler.sequences()[scheduled.index], result);
        if let Some(prompt_scores) = &mut sequence.state.prompt_scores {
            prompt_scores.extend(scores);
        }
        (sequence.drafts, sequence.entry.is_sampling) = (drafts, sequence.state.pending.is_some());
        let weight_version = Arc::clone(&self.status.weight_version);
        self.send_and_fork(scheduled.index, SampledChoices { outputs, error, weight_version });
    }

    /// Delivers what the background has sampled since its step.
    fn process_late_outputs(&mut self) {
        // From the back, since forks move the later sequences.
        for index in (0..self.scheduler.queue_length()).rev() {
            let sequence = &mut self.scheduler.sequences()[index];
            if let Some(sampled) = sequence.state.take_sampled() {
                sequence.entry.is_sampling = false;
                self.send_and_fork(index, sampled);
            }
        }
        self.drop_finished();
    }

    /// Sends the updates, and gives each choice that goes on a sequence of its own.
    fn send_and_fork(&mut self, index: usize, SampledChoices { mut outputs, error, weight_version }: SampledChoices) {
        let sequence = &mut self.scheduler.sequences()[index];
        // The background samples nothing for a client that has left.
        if sequence.state.sender.is_closed() {
            return sequence.state.choices.clear();
        }
        if let Some(entry) = &mut sequence.state.contest {
            entry.margin = outputs.iter().flatten().find_map(|output| output.margin);
        }
        let is_finished = |outputs: &Vec<TokenOutput>| outputs.last().is_some_and(|output| output.finish.is_some());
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
        // After a late result, these include the drafts that were accepted.
        sequence.extend(&first.sampler.tokens()[length..]);
        sequence.state.choices.push(first);
    }

    /// Fails the step's requests, distrusts the cache, and tries one token to see whether the device still works.
    fn recover(&mut self, batch: &[ScheduledSequence], error: &anyhow::Error) -> Result<()> {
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

fn sequences_of(request: &Request, sender: &Arc<OutputSender>) -> impl Iterator<Item = Sequence<SequenceState>> {
    request.prompts.iter().enumerate().map(move |(index, prompt)| {
        let (tokens, state) = (prompt.tokens.to_vec(), SequenceState::new(request, index, sender));
        let logits_start =
            request.prompt_logprobs.map_or(usize::MAX, |_| request.prompt_logprobs_start).min(tokens.len() - 1);
        let mut sequence = Sequence::new(tokens, logits_start, request.cache_salt.clone(), request.priority, state);
        sequence.entry.forks = request.n - 1;
        request.verdict.iter().for_each(|verdict| sequence.checkpoint_shared_prefix(verdict.shared_prefix));
        sequence
    })
}
