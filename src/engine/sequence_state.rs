//! What the engine keeps with a sequence, and how its updates leave.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::background_sampler::PendingSamples;
use super::choice::Choice;
use super::output_channel::OutputSender;
use super::request::{EngineError, FinishReason, PromptOutput, Request, TokenOutput};
use super::sequence::Sequence;
use super::speculation::AcceptanceStats;
use crate::sampling::TokenLogprobs;

pub struct SequenceState {
    pub sender: Arc<OutputSender>,
    is_queued: bool,
    last_sent: Option<Instant>,
    pub request_id: Arc<str>,
    pub label: Option<Arc<str>>,
    /// All of a prompt's choices until their first token, then one, and none once it has finished.
    pub choices: Vec<Choice>,
    /// It has the choices while they are sampled.
    pub pending: Option<Arc<PendingSamples>>,
    /// How it ends when the pending choices return.
    pub late_abort: Option<FinishReason>,
    pub prompt_logprobs: Option<usize>,
    /// Until they are reported, with the first token.
    pub prompt_scores: Option<Vec<TokenLogprobs>>,
    /// While it competes with its request's other prompts for the right to go on.
    pub contest: Option<Entry>,
    pub acceptance: AcceptanceStats,
}

pub struct Entry {
    /// That of its prompt.
    pub index: usize,
    pub top_n: usize,
    pub margin: Option<f64>,
}

/// The updates of each of a sequence's choices.
pub struct SampledChoices {
    pub outputs: Vec<Vec<TokenOutput>>,
    pub error: Option<EngineError>,
    pub weight_version: Arc<str>,
}

impl SequenceState {
    pub fn new(request: &Request, index: usize, sender: &Arc<OutputSender>) -> Self {
        let top_n = request.verdict.map(|verdict| verdict.top_n).filter(|&top_n| top_n < request.prompts.len());
        Self {
            sender: Arc::clone(sender),
            is_queued: true,
            last_sent: None,
            request_id: Arc::clone(&request.id),
            label: request.label.clone(),
            choices: Choice::all_of(request, index),
            pending: None,
            late_abort: None,
            prompt_logprobs: request.prompt_logprobs,
            prompt_scores: Some(Vec::new()),
            contest: top_n.map(|top_n| Entry { index, top_n, margin: None }),
            acceptance: AcceptanceStats::default(),
        }
    }

    /// The stream of a choice that goes on by itself.
    pub fn fork(&self, choice: Choice) -> Self {
        Self {
            sender: Arc::clone(&self.sender),
            request_id: Arc::clone(&self.request_id),
            label: self.label.clone(),
            choices: vec![choice],
            pending: None,
            late_abort: None,
            prompt_scores: None,
            contest: None,
            ..*self
        }
    }

    pub fn fail(&mut self, error: EngineError) {
        self.sender.fail(error);
        (self.choices, self.pending) = (Vec::new(), None);
    }

    pub fn is_open(&self) -> bool {
        !self.choices.is_empty() || self.pending.is_some()
    }

    /// Takes the pending choices back, if all have been sampled.
    pub fn take_sampled(&mut self) -> Option<SampledChoices> {
        let all = self.pending.as_ref()?.take()?;
        let weight_version = Arc::clone(&self.pending.take()?.weight_version);
        let mut result = SampledChoices { outputs: Vec::new(), error: None, weight_version };
        for sampled in all {
            self.choices.push(sampled.choice);
            result.outputs.push(sampled.outputs);
            result.error = result.error.or(sampled.error);
        }
        Some(result)
    }
}

impl Sequence<SequenceState> {
    /// It has a share of the step that starts now.
    pub fn record_scheduled(&mut self) {
        if std::mem::take(&mut self.state.is_queued) {
            self.state.sender.record_first_step(self.tokens.len(), self.num_cached_tokens.unwrap_or(0));
        }
    }

    /// `outputs` has a list for each choice.
    pub fn send(&mut self, outputs: Vec<Vec<TokenOutput>>, weight_version: &Arc<str>) {
        let cached_tokens = self.num_cached_tokens.unwrap_or(0);
        let scores = self.state.prompt_scores.take_if(|_| !outputs.is_empty());
        let prompt = scores.map(|scores| Arc::new(PromptOutput { cached_tokens, scores }));
        let previous = self.state.last_sent;
        for mut outputs in outputs {
            outputs.iter_mut().for_each(|output| output.weight_version = Arc::clone(weight_version));
            if let Some(first) = outputs.first_mut() {
                first.prompt.clone_from(&prompt);
            }
            self.state.sender.send(outputs, previous);
            self.state.last_sent = Some(Instant::now());
        }
    }

    /// Ends its choices with the tokens that they have. Pending ones end when they return.
    pub fn abort(&mut self, finish: &FinishReason, weight_version: &Arc<str>) {
        if let Some(pending) = &self.state.pending {
            pending.is_aborted.store(true, Relaxed);
            self.state.late_abort = Some(finish.clone());
        }
        let outputs = self.state.choices.drain(..).map(|choice| vec![choice.abort(finish.clone())]).collect();
        self.send(outputs, weight_version);
    }

    /// Drops the prompt logprobs that it has not reported, so that they are computed again.
    pub fn restart_prompt_logprobs(&mut self) {
        if let Some(scores) = self.state.prompt_scores.as_mut().filter(|_| self.state.pending.is_none()) {
            self.logits_start -= std::mem::take(scores).len();
        }
    }
}
