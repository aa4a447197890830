//! Turns a step's rows of logits into scores and tokens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::background_sampler::{BackgroundSampler, PendingSamples, SampledChoice};
use super::choice::Choice;
use super::draft_verifier::{DraftVerifier, guard};
use super::output_channel::OutputSender;
use super::request::{EngineError, TokenOutput};
use super::scheduler::ScheduledSequence;
use super::sequence::Sequence;
use super::sequence_state::SequenceState;
use crate::backend::{LogitsHints, LogitsRow, OwnedLogitsRow, Query, ThreadPool};
use crate::budget::Reservation;
use crate::model::ModelRunner;
use crate::sampling::{SamplingError, TokenLogprobs};

/// A step waits for the background about as long as the model took, within these bounds.
const MIN_WAIT: Duration = Duration::from_millis(5);
const MAX_WAIT: Duration = Duration::from_millis(100);

/// What a share's rows gave.
#[derive(Default)]
pub struct SequenceOutput {
    pub scores: Vec<TokenLogprobs>,
    /// A list for each choice, if the share reached the sequence's end. Only drafts make one longer than 1.
    pub outputs: Vec<Vec<TokenOutput>>,
    pub error: Option<EngineError>,
}

impl SequenceOutput {
    /// The end of the positions that stand: those of the sequence, and those of the drafts that were followed.
    pub fn end(&self, batch_index: &ScheduledSequence, drafts: usize) -> usize {
        batch_index.positions.end - drafts + self.outputs.first().map_or(0, |outputs| outputs.len().saturating_sub(1))
    }
}

enum Work {
    /// The next token is in the prompt.
    Score { token: u32, count: usize },
    /// Each draft adds a row, which counts if the token before it was that draft.
    Choose { choice: Box<Choice>, drafts: Vec<u32>, pending: Arc<PendingSamples> },
}

struct Task {
    batch_index: usize,
    /// Among the plan's wanted rows.
    first_row: usize,
    work: Work,
}

impl Task {
    fn rows(&self) -> usize {
        if let Work::Choose { drafts, .. } = &self.work { 1 + drafts.len() } else { 1 }
    }

    fn needs(&self, ahead: usize) -> LogitsHints {
        match &self.work {
            Work::Score { token, .. } => LogitsHints { named: vec![*token], ..LogitsHints::default() },
            Work::Choose { choice, .. } => choice.needs(ahead),
        }
    }
}

enum Outcome {
    Scored(Result<TokenLogprobs, EngineError>),
    /// The result is in the sequence's [`PendingSamples`].
    Sampled,
    TooSlow {
        choice: Box<Choice>,
        drafts: Vec<u32>,
        pending: Arc<PendingSamples>,
    },
}

/// Copies of a sequence's rows for the background. The choices of a prompt share them.
struct CopiedRows {
    batch_index: usize,
    rows: Vec<OwnedLogitsRow>,
    _reservation: Reservation,
}

impl CopiedRows {
    fn new(batch_index: usize, rows: &[LogitsRow], sender: &OutputSender) -> Result<Arc<Self>, EngineError> {
        let bytes = rows.len() * size_of_val(rows[0].whole());
        let reservation = sender.account.reserve(bytes).map_err(SamplingError::from)?;
        Ok(Arc::new(Self {
            batch_index,
            rows: rows.iter().map(|row| row.to_owned_row()).collect(),
            _reservation: reservation,
        }))
    }
}

impl Work {
    fn run(self, verifier: &DraftVerifier, rows: &[LogitsRow]) -> Outcome {
        match self {
            Work::Score { token, count } => {
                Outcome::Scored(guard(rows[0], || Ok(TokenLogprobs::of_known_token(rows[0], token, count)?)))
            }
            Work::Choose { choice, drafts, pending }
                if choice.sampler.has_grammar()
                    || verifier.recorder.dumps_logits()
                    || pending.sender.samples_slowly() =>
            {
                Outcome::TooSlow { choice, drafts, pending }
            }
            Work::Choose { choice, drafts, pending } => {
                pending.push(verifier.sample(*choice, &drafts, rows, &pending.sender));
                Outcome::Sampled
            }
        }
    }
}

pub struct BatchSampler {
    pool: Arc<ThreadPool>,
    background: BackgroundSampler,
    verifier: DraftVerifier,
}

impl BatchSampler {
    pub fn new(pool: Arc<ThreadPool>, verifier: DraftVerifier) -> Self {
        Self { background: BackgroundSampler::new(pool.threads()), pool, verifier }
    }

    /// A sequence whose choices are late keeps them in its `pending`, and has no updates here.
    pub fn run(
        &mut self,
        model: &mut dyn ModelRunner,
        sequences: &mut [Sequence<SequenceState>],
        batch: &[ScheduledSequence],
        weight_version: &Arc<str>,
        step_start: Instant,
    ) -> Result<Vec<SequenceOutput>> {
        let mut tasks = tasks(sequences, batch, weight_version).into_iter().peekable();
        let mut results: Vec<SequenceOutput> = batch.iter().map(|_| SequenceOutput::default()).collect();
        let (mut copied, mut waited): (Option<Arc<CopiedRows>>, _) = (None, Duration::ZERO);
        while tasks.peek().is_some() {
            let (mut batch, mut queries) = (Vec::new(), Vec::new());
            while let Some(task) = tasks.next_if(|task| queries.len() + task.rows() <= model.max_queries()) {
                let needs = |ahead| if model.prepares_rows() { task.needs(ahead) } else { LogitsHints::default() };
                let start = queries.len();
                queries
                    .extend((0..task.rows()).map(|ahead| Query { row: task.first_row + ahead, needs: needs(ahead) }));
                batch.push((task, start..queries.len()));
            }
            // A device prepares a row for one choice's noise, so such a row is not shared.
            let shares_rows = !model.prepares_rows();
            let (rows, mut submitted) = (model.compute_logits(queries)?, Vec::new());
            let outcomes = self.pool.map(batch, |(task, own)| {
                (task.batch_index, task.work.run(&self.verifier, &rows[own.clone()]), &rows[own])
            });
            for (batch_index, outcome, rows) in outcomes {
                match outcome {
                    Outcome::Sampled => {}
                    Outcome::Scored(Ok(scores)) => results[batch_index].scores.push(scores),
                    Outcome::Scored(Err(error)) => results[batch_index].error = Some(error),
                    Outcome::TooSlow { choice, drafts, pending } => {
                        let known = copied.take().filter(|copied| shares_rows && copied.batch_index == batch_index);
                        match known.map_or_else(|| CopiedRows::new(batch_index, rows, &pending.sender), Ok) {
                            Ok(rows) => self.submit(*choice, drafts, Arc::clone(copied.insert(rows)), &pending)?,
                            // A full budget must not fail a request that is quick enough to be sampled here.
                            Err(_) if pending.sender.sampling_time() <= MIN_WAIT => {
                                pending.push(self.verifier.sample(*choice, &drafts, rows, &pending.sender));
                            }
                            Err(error) => {
                                pending.push(SampledChoice { choice: *choice, outputs: Vec::new(), error: Some(error) })
                            }
                        }
                        submitted.push(pending);
                    }
                }
            }
            let timeout = (step_start.elapsed() - waited).clamp(MIN_WAIT, MAX_WAIT);
            waited += wait_for(&submitted, timeout.saturating_sub(waited), self.pool.threads());
        }
        for (batch_index, result) in batch.iter().zip(&mut results) {
            if let Some(sampled) = sequences[batch_index.index].state.take_sampled() {
                (result.outputs, result.error) = (sampled.outputs, sampled.error.or(result.error.take()));
            }
        }
        Ok(results)
    }

    fn submit(
        &mut self,
        choice: Choice,
        drafts: Vec<u32>,
        copied: Arc<CopiedRows>,
        pending: &Arc<PendingSamples>,
    ) -> Result<()> {
        let (verifier, sender) = (self.verifier.clone(), Arc::clone(&pending.sender));
        self.background.submit(pending, choice, move |choice| {
            verifier.sample(choice, &drafts, &Vec::from_iter(copied.rows.iter().map(OwnedLogitsRow::row)), &sender)
        })
    }
}

/// Waits for the clients whose positions should all be sampled within `timeout`, and returns how long that took.
fn wait_for(submitted: &[Arc<PendingSamples>], timeout: Duration, threads: usize) -> Duration {
    let start = Instant::now();
    for pending in submitted {
        let positions = submitted.iter().filter(|other| other.sender.has_same_client(&pending.sender)).count();
        let is_due = || pending.sender.sampling_time() * positions.div_ceil(threads) as u32 <= timeout;
        while let Some(left) = timeout.checked_sub(start.elapsed()).filter(|_| pending.is_running() && is_due()) {
            std::thread::park_timeout(left);
        }
    }
    start.elapsed()
}

/// Takes the choices out of the sequences that reach their end.
fn tasks(
    sequences: &mut [Sequence<SequenceState>],
    batch: &[ScheduledSequence],
    weight_version: &Arc<str>,
) -> Vec<Task> {
    let (mut tasks, mut row) = (Vec::new(), 0);
    for (batch_index, ScheduledSequence { index, wanted, .. }) in batch.iter().enumerate() {
        let Sequence { tokens, drafts, state, .. } = &mut sequences[*index];
        let count = state.prompt_logprobs.unwrap_or(0);
        let known = tokens.iter().skip(wanted.start + 1).take(wanted.len());
        tasks.extend(known.zip(row..).map(|(&token, first_row)| Task {
            batch_index,
            first_row,
            work: Work::Score { token, count },
        }));
        row += wanted.len();
        if wanted.end >= tokens.len() {
            let first_row = row - 1 - drafts.len();
            let pending = state.pending.insert(PendingSamples::new(&state.sender, weight_version));
            tasks.extend(state.choices.drain(..).map(|choice| Task {
                batch_index,
                first_row,
                work: Work::Choose { choice: choice.into(), drafts: drafts.clone(), pending: Arc::clone(pending) },
            }));
        }
    }
    tasks
}
