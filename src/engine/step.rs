//! One step: plan, submit, collect, choose, draft.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};

use super::contest;
use super::control::Status;
use super::harvest::{Harvest, Harvester, contain_panic};
use super::metrics::Metrics;
use super::recorder::Recorder;
use super::request::{Failure, Request};
use super::scheduler::{Scheduler, Share};
use super::sequence::Sequence;
use super::speculation::Speculator;
use super::stall::StallGuard;
use super::stream::Stream;
use super::traffic::Sink;
use crate::backend::cpu::Pool;
use crate::backend::{Capacity, Plan, Query};
use crate::model::Model;

pub struct Stepper {
    pub(super) model: Box<dyn Model>,
    pub(super) speculator: Option<Speculator>,
    pub(super) scheduler: Scheduler<Stream>,
    pub(super) limits: Capacity,
    pub status: Status,
    pub stall_guard: StallGuard,
    pool: Arc<Pool>,
    recorder: Arc<Recorder>,
}

impl Stepper {
    pub fn new(
        model: Box<dyn Model>,
        speculator: Option<Speculator>,
        limits: Capacity,
        pool: Arc<Pool>,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        // The states may be for the draft model alone.
        let states = if model.state_bytes() > 0 { limits.states } else { 0 };
        let scheduler =
            Scheduler::new(Capacity { states, ..limits }, speculator.as_ref().map_or(0, Speculator::lookahead));
        let mut stepper = Self {
            model,
            speculator,
            scheduler,
            limits,
            status: Status::default(),
            stall_guard: StallGuard::default(),
            pool,
            recorder,
        };
        // A first step makes the back end take all the memory that it will need.
        let ready = stepper.allocate_caches().and_then(|()| stepper.try_tokens(limits.tokens.min(2)));
        ready.context("cannot run a first step; lower --kv-cache-tokens or --max-num-batched-tokens")?;
        Ok(stepper)
    }

    /// Whether a step would do nothing.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() || self.status.is_halted()
    }

    pub(super) fn report_load(&self, metrics: &Metrics) {
        let running = self.scheduler.running();
        metrics.running.set(running as i64);
        metrics.waiting.set((self.scheduler.queue_length() - running) as i64);
        metrics.cache_usage.set(self.scheduler.held_pages() as f64 / self.limits.pages as f64);
        metrics.preemptions.inc_by(self.scheduler.preemptions() as u64 - metrics.preemptions.get());
    }

    /// The target, and the draft model if there is one.
    pub(super) fn models(&mut self) -> impl Iterator<Item = &mut Box<dyn Model>> {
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
            model.collect(vec![Query::plain(0)]).map(drop)
        })
    }

    pub fn add(&mut self, request: Request, sink: &Arc<Sink>) {
        for (index, prompt) in request.prompts.iter().enumerate() {
            let (tokens, stream) = (prompt.tokens.clone(), Stream::new(&request, index, sink));
            let first_wanted =
                request.prompt_logprobs.map_or(usize::MAX, |_| request.scored_after).min(tokens.len() - 1);
            let mut sequence =
                Sequence::new(tokens, first_wanted, request.cache_salt.clone(), request.priority, stream);
            request.verdict.iter().for_each(|verdict| sequence.mark_shared(verdict.shared_prefix));
            self.scheduler.add(sequence);
        }
    }

    /// Fails only if the device no longer works, and then every request has been told.
    pub fn step(&mut self) -> Result<()> {
        self.scheduler.retain(|stream| !stream.sink.is_closed());
        if self.is_idle() {
            return Ok(());
        }
        let (start, preemptions) = (Instant::now(), self.scheduler.preemptions());
        let (plan, shares) = self.scheduler.plan(self.stall_guard.prompt_tokens());
        shares.iter().for_each(|share| self.scheduler.sequences()[share.index].note_planned());
        if self.scheduler.preemptions() > preemptions {
            tracing::debug!(total = self.scheduler.preemptions(), "preempted a sequence for lack of cache");
        }
        match contain_panic(|| self.compute(&plan, &shares)).flatten() {
            // From the back, since forks move the later sequences.
            Ok(results) => shares.iter().zip(results).rev().for_each(|(share, result)| self.deliver(share, result)),
            Err(error) => self.recover(&shares, &error)?,
        }
        self.scheduler.retain(|stream| !stream.choices.is_empty());
        contest::settle(&mut self.scheduler, &self.status.weight_version);
        let (streams, prompts): (Vec<_>, Vec<_>) = shares.iter().partition(|share| share.is_decoding);
        self.stall_guard.learn(streams.len(), prompts.iter().map(|share| share.positions.len()).sum(), start.elapsed());
        Ok(())
    }

    /// Each share's harvest and its next drafts.
    fn compute(&mut self, plan: &Plan, shares: &[Share]) -> Result<Vec<(Harvest, Vec<u32>)>> {
        if shares.is_empty() {
            return Ok(Vec::new());
        }
        let (model, sequences) = (self.model.as_mut(), self.scheduler.sequences());
        model.submit(plan)?;
        let synthetic = self.speculator.as_ref().and_then(|speculator| speculator.synthetic.as_ref());
        let harvests =
            Harvester { pool: &self.pool, recorder: &self.recorder, synthetic }.run(model, sequences, shares)?;
        let drafts = match &mut self.speculator {
            Some(speculator) => speculator.draft(model, sequences, shares, &harvests)?,
            None => vec![Vec::new(); shares.len()],
        };
        Ok(harvests.into_iter().zip(drafts).collect())
    }

    /// Sends the updates, and gives each choice that goes on a sequence of its own.
    fn deliver(&mut self, share: &Share, (harvest, drafts): (Harvest, Vec<u32>)) {
        let end = harvest.end(share, self.scheduler.sequences()[share.index].drafts.len());
        self.scheduler.commit(share, end);
        let (sequence, Harvest { scores, updates, failure }) = (&mut self.scheduler.sequences()[share.index], harvest);
        if let Some(prompt_scores) = &mut sequence.state.prompt_scores {
            prompt_scores.extend(scores);
        }
        let last_updates = updates.iter().map(|updates| updates.last().filter(|update| update.finish.is_none()));
        let next_tokens: Vec<_> = last_updates.map(|update| Some(update?.token.as_ref()?.id)).collect();
        if let Some(entry) = &mut sequence.state.contest {
            entry.margin = updates.iter().flatten().find_map(|update| update.margin);
        }
        sequence.send(updates, &self.status.weight_version);
        if let Some(failure) = failure {
            return sequence.state.fail(failure);
        }
        if next_tokens.is_empty() {
            return;
        }
        let choices = std::mem::take(&mut sequence.state.choices).into_iter().zip(next_tokens);
        let mut going_on = choices.filter_map(|(choice, token)| Some((choice, token?)));
        let Some((choice, token)) = going_on.next() else { return };
        sequence.state.choices.push(choice);
        sequence.push(token);
        sequence.drafts = drafts;
        for (choice, token) in going_on.rev() {
            let stream = self.scheduler.sequences()[share.index].state.fork(choice);
            self.scheduler.fork(share.index, token, stream);
        }
    }

    /// Fails the step's requests, distrusts the cache, and tries one token to see whether the device still works.
    fn recover(&mut self, shares: &[Share], error: &anyhow::Error) -> Result<()> {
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
