//! What the engine keeps with a sequence, and how its updates leave.

use std::sync::Arc;
use std::time::Instant;

use super::choice::Choice;
use super::request::{Failure, PromptReport, Request, Update};
use super::sequence::Sequence;
use super::speculation::Acceptance;
use super::traffic::Sink;
use crate::sampling::Scores;

pub struct Stream {
    pub sink: Arc<Sink>,
    is_queued: bool,
    last_sent: Option<Instant>,
    pub label: Option<Arc<str>>,
    /// All of a prompt's choices until their first token, then one, and none once it has finished.
    pub choices: Vec<Choice>,
    pub prompt_logprobs: Option<usize>,
    /// Until they are reported, with the first token.
    pub prompt_scores: Option<Vec<Scores>>,
    /// While it competes with its request's other prompts for the right to go on.
    pub contest: Option<Entry>,
    pub acceptance: Acceptance,
}

pub struct Entry {
    pub top_n: usize,
    pub margin: Option<f64>,
}

impl Stream {
    pub fn new(request: &Request, index: usize, sink: &Arc<Sink>) -> Self {
        let (prompt, samples) = (&request.prompts[index], request.samples);
        let top_n = request.verdict.map(|verdict| verdict.top_n).filter(|&top_n| top_n < request.prompts.len());
        Self {
            sink: Arc::clone(sink),
            is_queued: true,
            last_sent: None,
            label: request.label.clone(),
            choices: (0..samples).map(|sample| Choice::new(request, prompt, index * samples + sample)).collect(),
            prompt_logprobs: request.prompt_logprobs,
            prompt_scores: Some(Vec::new()),
            contest: top_n.map(|top_n| Entry { top_n, margin: None }),
            acceptance: Acceptance::default(),
        }
    }

    /// The stream of a choice that goes on by itself.
    pub fn fork(&self, choice: Choice) -> Self {
        Self {
            sink: Arc::clone(&self.sink),
            label: self.label.clone(),
            choices: vec![choice],
            prompt_scores: None,
            contest: None,
            ..*self
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        self.sink.fail(failure);
        self.choices.clear();
    }
}

impl Sequence<Stream> {
    /// It has a share of the step that starts now.
    pub fn note_planned(&mut self) {
        if std::mem::take(&mut self.state.is_queued) {
            self.state.sink.begin(self.tokens.len(), self.cached_tokens.unwrap_or(0));
        }
    }

    /// `updates` has a list for each choice.
    pub fn send(&mut self, updates: Vec<Vec<Update>>, weight_version: &Arc<str>) {
        let cached_tokens = self.cached_tokens.unwrap_or(0);
        let scores = self.state.prompt_scores.take_if(|_| !updates.is_empty());
        let prompt = scores.map(|scores| Arc::new(PromptReport { cached_tokens, scores }));
        let previous = self.state.last_sent;
        for mut updates in updates {
            for update in &mut updates {
                (update.prompt, update.weight_version) = (prompt.clone(), Arc::clone(weight_version));
            }
            self.state.sink.send(updates, previous);
            self.state.last_sent = Some(Instant::now());
        }
    }

    /// Ends its choices with the tokens that they have.
    pub fn abort(&mut self, weight_version: &Arc<str>) {
        let updates = self.state.choices.drain(..).map(|choice| vec![choice.abort()]).collect();
        self.send(updates, weight_version);
    }
}
