//! What the engine keeps with a sequence beside the scheduler's data: its request, its choices and its output channel.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::background_sampler::PendingSamples;
use super::choice::Choice;
use super::output::{EngineError, FinishReason, PromptOutput, TokenOutput};
use super::output_channel::OutputSender;
use super::request::Task;
use super::routes::UnsentRoutes;
use super::sequence::Sequence;
use super::speculation::AcceptanceStats;
use crate::backend::PAGE_TOKENS;
use crate::model::pooling::{Pooler, PoolingMode};
use crate::sampling::TokenLogprobs;

/// The rows of one choice must fit one call of the LM head.
const MAX_LABEL_DRAFTS: usize = 15;

pub struct SequenceState {
    pub sender: Arc<OutputSender>,
    /// The sequence has not been scheduled yet.
    is_queued: bool,
    last_sent: Option<Instant>,
    /// All choices of the prompt until their first token, then one choice, and none once the sequence has finished.
    pub choices: Vec<Choice>,
    /// The latest outputs of the one choice, while they wait for the next step to be submitted.
    unsent: Vec<TokenOutput>,
    /// Holds the choices while they are being sampled.
    pub pending: Option<Arc<PendingSamples>>,
    /// Set if the sequence was aborted while its choices were pending. They finish when they return.
    pub late_abort: Option<FinishReason>,
    /// The prompt logprobs so far. This is `Some` until the first output is sent, even if none were requested.
    pub prompt_logprobs: Option<Vec<TokenLogprobs>>,
    /// For a pooling task, what has been pooled so far.
    pub pooler: Option<Pooler>,
    /// The sequence will be parked after its prefill.
    pub will_wait: bool,
    pub acceptance: AcceptanceStats,
}

/// What one sequence produced in a step.
#[derive(Default)]
pub struct SequenceOutput {
    /// A list for each choice, or nothing if no token was sampled. Only accepted drafts make a list longer than 1.
    pub outputs: Vec<Vec<TokenOutput>>,
    pub error: Option<EngineError>,
    /// The version of the weights that computed the outputs.
    pub weight_version: Arc<str>,
    /// The draft tokens for its next step.
    pub drafts: Vec<u32>,
}

impl SequenceState {
    fn new(sender: &Arc<OutputSender>, choices: Vec<Choice>) -> Self {
        Self {
            sender: Arc::clone(sender),
            is_queued: true,
            last_sent: None,
            choices,
            unsent: Vec::new(),
            pending: None,
            late_abort: None,
            prompt_logprobs: Some(Vec::new()),
            pooler: sender.request.options.task.pooler(),
            will_wait: sender.request.options.waits_after_prefill,
            acceptance: AcceptanceStats::default(),
        }
    }

    /// The state of a choice that continues in a sequence of its own.
    pub fn fork(&self, choice: Choice) -> Self {
        let sender = Arc::clone(&self.sender);
        Self {
            sender,
            choices: vec![choice],
            unsent: Vec::new(),
            pending: None,
            late_abort: None,
            prompt_logprobs: None,
            pooler: None,
            ..*self
        }
    }

    /// Detokenizes and sends the outputs that [`Sequence::hold`] has kept.
    pub fn send_held(&mut self) {
        if let ([choice], false) = (&mut self.choices[..], self.unsent.is_empty()) {
            let mut outputs = std::mem::take(&mut self.unsent);
            match choice.detokenize(&mut outputs) {
                Ok(()) => self.sender.send(outputs, self.last_sent.replace(Instant::now())),
                Err(error) => self.fail(error),
            }
        }
    }

    pub fn fail(&mut self, error: EngineError) {
        self.send_held();
        self.sender.fail(error);
        (self.choices, self.pending) = (Vec::new(), None);
    }

    pub fn has_sent_output(&self) -> bool {
        self.last_sent.is_some()
    }

    pub fn is_unfinished(&self) -> bool {
        !self.choices.is_empty() || self.pending.is_some()
    }

    /// Takes the pending choices back and returns their outputs, once all of them have been sampled.
    pub fn take_sampled(&mut self) -> Option<SequenceOutput> {
        let all = self.pending.as_ref()?.take()?;
        let weight_version = Arc::clone(&self.pending.take()?.weight_version);
        let mut result = SequenceOutput { weight_version, ..SequenceOutput::default() };
        for sampled in all {
            self.choices.push(sampled.choice);
            result.outputs.push(sampled.outputs);
            result.error = result.error.or(sampled.error);
        }
        Some(result)
    }
}

impl Sequence<SequenceState> {
    /// One sequence for each prompt of the sender's request.
    pub fn all_of(sender: &Arc<OutputSender>) -> impl Iterator<Item = Self> {
        let (request, options) = (&sender.request, &sender.request.options);
        request.prompts.iter().enumerate().map(move |(index, prompt)| {
            let (tokens, state) = (prompt.tokens.to_vec(), SequenceState::new(sender, Choice::all_of(request, index)));
            let logits_start = match &options.task {
                Task::Pool { modes, start, .. } if **modes != [PoolingMode::Last] => *start,
                _ => options.prompt_logprobs.map_or(usize::MAX, |_| options.prompt_logprobs_start),
            };
            let logits_start = logits_start.min(tokens.len() - 1);
            let mut sequence = Self::new(tokens, logits_start, options.cache_salt.as_deref(), options.priority, state);
            sequence.entry.forks = options.n - 1;
            sequence.is_pooled = sequence.state.pooler.is_some();
            sequence.recurrent.checkpoints_chunks = options.expects_cancel;
            options.adapter.iter().for_each(|adapter| sequence.set_adapter(&adapter.weights));
            options.cache_scope.iter().for_each(|scope| sequence.page_hashes.add_scope(scope));
            sequence.transfer.remote = options.remote_prefill.clone().filter(|_| prompt.tokens.len() > PAGE_TOKENS);
            sequence.transfer.remote.iter_mut().for_each(|remote| remote.lease.1 = index);
            if options.leases_prompts && prompt.tokens.len() > PAGE_TOKENS {
                sequence.transfer.lease = Some((Arc::clone(&request.id), index));
                sequence.checkpoint_shared_prefix(prompt.tokens.len() - 1);
            }
            sequence.routes =
                options.routes.map(|routes| UnsentRoutes::new(routes.start, routes.layers * routes.top_k));
            sequence.checkpoint_shared_prefix(options.shared_prefix);
            sequence
        })
    }

    /// Updates the metrics the first time that the sequence is scheduled.
    pub fn record_scheduled(&mut self) {
        if std::mem::take(&mut self.state.is_queued) {
            self.state.sender.record_first_step(self.tokens.len(), self.num_cached_tokens.unwrap_or(0));
        }
    }

    /// The further tokens of a label or a prediction are known, so they are drafts, and one step computes many. A
    /// prediction may also end the sequence, even before it starts.
    pub fn draft_known_tokens(&mut self, weight_version: &Arc<str>) {
        self.prefills_drafts = false;
        if let ([first, ..], None) = (&self.state.choices[..], self.num_cached_tokens)
            && let Some(Err(finish)) = self.state.sender.predict(first.index, &[])
        {
            return self.abort(&finish, weight_version);
        }
        let ([choice], true) = (&self.state.choices[..], self.is_prefilled()) else { return };
        if let Some([drafts @ .., _]) = choice.rest_of_label() {
            (self.prefills_drafts, self.drafts) = (true, drafts[..drafts.len().min(MAX_LABEL_DRAFTS)].into());
        }
        match self.state.sender.predict(choice.index, choice.sampler.output()) {
            Some(Ok(mut drafts)) => {
                drafts.truncate(choice.remaining_tokens().saturating_sub(1));
                (self.prefills_drafts, self.drafts) = (!drafts.is_empty(), drafts);
            }
            Some(Err(finish)) => self.abort(&finish, weight_version),
            None => {}
        }
    }

    /// The end of the computed tokens after a span that ended at `span_end`, accepted drafts included.
    pub fn computed_end(&self, span_end: usize, result: &SequenceOutput) -> usize {
        let accepted = result.outputs.first().map_or(0, |outputs| outputs.len().saturating_sub(1));
        if matches!(self.state.sender.request.options.task, Task::Labels(_)) {
            span_end
        } else {
            span_end - self.drafts.len() + accepted
        }
    }

    fn annotate(&mut self, outputs: &mut [TokenOutput], weight_version: &Arc<str>) {
        outputs.iter_mut().for_each(|output| output.weight_version = Arc::clone(weight_version));
        self.routes.iter_mut().for_each(|routes| routes.attach(outputs));
    }

    /// Keeps the outputs of a choice that has sent its first one and goes on, until [`SequenceState::send_held`]. That
    /// must come before the choice is sampled again.
    pub fn hold(&mut self, mut outputs: Vec<TokenOutput>, weight_version: &Arc<str>) {
        self.annotate(&mut outputs, weight_version);
        self.state.unsent = outputs;
    }

    /// `outputs` has a list for each choice.
    pub fn send(&mut self, outputs: Vec<Vec<TokenOutput>>, weight_version: &Arc<str>) {
        let cached_tokens = self.num_cached_tokens.unwrap_or(0);
        let logprobs = self.state.prompt_logprobs.take_if(|_| !outputs.is_empty());
        let prompt = logprobs.map(|logprobs| {
            let routes = self.routes.as_mut().map(UnsentRoutes::take_all).unwrap_or_default();
            Arc::new(PromptOutput { cached_tokens, logprobs, routes })
        });
        let previous = self.state.last_sent;
        for mut outputs in outputs {
            self.annotate(&mut outputs, weight_version);
            if let Some(first) = outputs.first_mut() {
                first.prompt.clone_from(&prompt);
            }
            self.state.sender.send(outputs, previous);
            self.state.last_sent = Some(Instant::now());
        }
    }

    /// Finishes the choices with the tokens that they have. Pending choices finish when they return.
    pub fn abort(&mut self, finish: &FinishReason, weight_version: &Arc<str>) {
        self.state.send_held();
        if let Some(pending) = &self.state.pending {
            pending.is_aborted.store(true, Relaxed);
            self.state.late_abort = Some(finish.clone());
        }
        let outputs = self.state.choices.drain(..).map(|choice| vec![choice.abort(finish.clone())]).collect();
        self.send(outputs, weight_version);
    }

    /// Drops the prompt's logprobs, routes and pooled values that have not been sent, so that they are computed again.
    pub fn restart_prompt_outputs(&mut self) {
        if let Some(pooler) = self.state.pooler.take() {
            self.logits_start -= pooler.count;
            self.state.pooler = self.state.sender.request.options.task.pooler();
        }
        if let Some(logprobs) = self.state.prompt_logprobs.as_mut().filter(|_| self.state.pending.is_none()) {
            self.logits_start -= std::mem::take(logprobs).len();
            self.routes.iter_mut().for_each(UnsentRoutes::restart);
        }
    }
}
