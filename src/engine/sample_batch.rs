//! Turns a step's logits into sampled tokens and prompt logprobs, in parallel.

use std::collections::VecDeque;
use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::background_sampler::{BackgroundSampler, PendingSamples, SampledChoice};
use super::choice::Choice;
use super::draft_verifier::DraftVerifier;
use super::output::{EngineError, TokenOutput};
use super::output_channel::OutputSender;
use super::panics::catch_row_error;
use super::scheduler::ScheduledSequence;
use super::sequence::Sequence;
use super::sequence_state::{SequenceOutput, SequenceState};
use crate::backend::{LogitsHints, LogitsRow, MAX_REQUESTED_IDS, OwnedLogitsRow, Query, Reductions, ThreadPool};
use crate::budget::Reservation;
use crate::model::ModelRunner;
use crate::sampling::{SamplingError, TokenLogprobs};

/// A step waits for the background threads about as long as its forward pass took, within these bounds.
const MIN_WAIT: Duration = Duration::from_millis(5);
const MAX_WAIT: Duration = Duration::from_millis(100);

/// A choice whose next token is sampled. It takes one row of logits, and one more for each draft token.
struct ChoiceToSample {
    choice: Choice,
    drafts: Vec<u32>,
    /// The outputs for the drafts that earlier calls of the LM head have accepted.
    outputs: Vec<TokenOutput>,
    pending: Arc<PendingSamples>,
}

impl ChoiceToSample {
    fn is_for_background(&self, verifier: &DraftVerifier, rows: usize) -> bool {
        let sender = &self.pending.sender;
        // Labels and predictions stay on this thread, because no recurrent state is saved to roll their tokens back.
        if self.choice.rest_of_label().is_some() || sender.has_prediction() {
            return false;
        }
        let is_slow = sender.samples_slowly();
        if is_slow {
            tracing::trace!(copies = rows, "sampling is slow, so rows are copied for a background thread");
        }
        is_slow || self.choice.sampler.has_grammar() || verifier.recorder.dumps_logits()
    }
}

enum Work {
    /// Compute the logprob of a prompt's next token, with `count` top logprobs and those of the `named` tokens.
    PromptLogprobs {
        token: u32,
        count: usize,
        named: Arc<[u32]>,
        is_ranked: bool,
    },
    Sample(Box<ChoiceToSample>),
}

struct Job {
    batch_index: usize,
    /// Its rows among those whose logits the plan asks for.
    rows: Range<usize>,
    work: Work,
}

enum Outcome {
    PromptLogprobs(Result<TokenLogprobs, EngineError>),
    /// The result is in the sequence's [`PendingSamples`].
    Sampled,
    Deferred(Box<ChoiceToSample>),
    /// A prediction has more rows than one call of the LM head, and has been right so far.
    Unfinished(Box<ChoiceToSample>),
}

impl Work {
    fn hints(&self, ahead: usize) -> LogitsHints {
        match self {
            Self::PromptLogprobs { token, named, .. } => {
                let requested_ids = [token].into_iter().chain(&**named).copied().take(MAX_REQUESTED_IDS).collect();
                LogitsHints { requested_ids, ..LogitsHints::default() }
            }
            Self::Sample(item) => item.choice.hints(ahead),
        }
    }

    fn run(self, verifier: &DraftVerifier, rows: &[LogitsRow]) -> Outcome {
        match self {
            Self::PromptLogprobs { token, count, named, is_ranked } => {
                Outcome::PromptLogprobs(catch_row_error(rows[0], || {
                    let logprobs = TokenLogprobs::of_prompt_token(rows[0], token, count, &named)?;
                    Ok(if is_ranked { logprobs.with_rank(rows[0], count) } else { logprobs })
                }))
            }
            Self::Sample(item) if item.is_for_background(verifier, rows.len()) => Outcome::Deferred(item),
            Self::Sample(item) => {
                let ChoiceToSample { choice, mut drafts, mut outputs, pending } = *item;
                let SampledChoice { choice, outputs: new, error } = verifier.sample(choice, &drafts, rows, &pending);
                let is_accepted = |output: &TokenOutput| output.accepted_drafts == 1 && output.finish.is_none();
                let goes_on = new.get(rows.len() - 1).is_some_and(is_accepted);
                outputs.extend(new);
                if goes_on {
                    drafts.drain(..rows.len());
                    return Outcome::Unfinished(ChoiceToSample { choice, drafts, outputs, pending }.into());
                }
                pending.push(SampledChoice { choice, outputs, error });
                Outcome::Sampled
            }
        }
    }
}

/// Copies of a sequence's rows for the background threads. The choices of one prompt share them where they can.
struct CopiedRows {
    batch_index: usize,
    rows: Vec<OwnedLogitsRow>,
    _reservation: Reservation,
}

impl CopiedRows {
    fn new(batch_index: usize, rows: &[LogitsRow], sender: &OutputSender) -> Result<Arc<Self>, SamplingError> {
        let _reservation = sender.request.account.reserve(rows.len() * size_of_val(rows[0].logits()))?;
        Ok(Arc::new(Self { batch_index, rows: rows.iter().map(|row| row.to_owned_row()).collect(), _reservation }))
    }
}

pub struct BatchSampler {
    pub pool: Arc<ThreadPool>,
    background: BackgroundSampler,
    verifier: DraftVerifier,
}

impl BatchSampler {
    pub fn new(pool: Arc<ThreadPool>, verifier: DraftVerifier) -> Self {
        Self { background: BackgroundSampler::new(pool.threads()), pool, verifier }
    }

    /// Returns an output for each scheduled sequence. A sequence whose background sampling is late has no tokens in it,
    /// and its choices stay in its `pending`.
    pub fn run(
        &mut self,
        model: &mut dyn ModelRunner,
        sequences: &mut [Sequence<SequenceState>],
        batch: &[ScheduledSequence],
        weight_version: &Arc<str>,
        step_start: Instant,
    ) -> Result<Vec<SequenceOutput>> {
        let jobs = take_jobs(sequences, batch, weight_version);
        if model.is_asynchronous() {
            self.start_masks(&jobs)?;
        }
        let (mut jobs, max_rows) = (VecDeque::from(jobs), model.max_logits_rows());
        let mut errors = vec![None; batch.len()];
        let (mut copied, mut waited): (Option<Arc<CopiedRows>>, _) = (None, Duration::ZERO);
        // A GPU reduces each row with one choice's Gumbel noise, so each choice then needs a copy of its own.
        let uses_hints = model.uses_logits_hints();
        while !jobs.is_empty() {
            let (mut chunk, mut queries) = (Vec::new(), Vec::new());
            while let Some(job) = jobs.pop_front_if(|job| queries.len() + job.rows.len().min(max_rows) <= max_rows) {
                let hints = |ahead| if uses_hints { job.work.hints(ahead) } else { LogitsHints::default() };
                let start = queries.len();
                queries
                    .extend(job.rows.clone().zip(0..max_rows).map(|(row, ahead)| Query { row, hints: hints(ahead) }));
                chunk.push((job, start..queries.len()));
            }
            let (rows, mut submitted) = (model.compute_logits(queries)?, Vec::new());
            let reductions = reduce_predicted_rows(&self.pool, &chunk, &rows);
            let rows = Vec::from_iter(zip(rows, &reductions).map(|(row, own)| row.with_reductions(own.as_ref())));
            let run = |(job, own): (Job, Range<usize>)| {
                let later_rows = job.rows.start + own.len()..job.rows.end;
                (job.batch_index, job.work.run(&self.verifier, &rows[own.clone()]), &rows[own], later_rows)
            };
            for (at, outcome, rows, later_rows) in self.pool.map(chunk, run) {
                match outcome {
                    Outcome::Sampled => {}
                    Outcome::Unfinished(item) => {
                        jobs.push_front(Job { batch_index: at, rows: later_rows, work: Work::Sample(item) });
                    }
                    Outcome::PromptLogprobs(Err(error)) => errors[at] = Some(error),
                    Outcome::PromptLogprobs(Ok(logprobs)) => {
                        sequences[batch[at].index].state.prompt_logprobs.get_or_insert_default().push(logprobs);
                    }
                    Outcome::Deferred(item) => {
                        let pending = submitted.push_mut(Arc::clone(&item.pending));
                        let known = copied.take().filter(|copied| !uses_hints && copied.batch_index == at);
                        let copy = known.map_or_else(|| CopiedRows::new(at, rows, &pending.sender), Ok);
                        copied = copy.clone().ok();
                        self.sample_in_background(*item, rows, copy)?;
                    }
                }
            }
            let timeout = (step_start.elapsed() - waited).clamp(MIN_WAIT, MAX_WAIT);
            waited += wait_for(&submitted, timeout.saturating_sub(waited), self.pool.threads());
        }
        let result = |(scheduled, error): (&ScheduledSequence, _)| {
            let sampled = sequences[scheduled.index].state.take_sampled().unwrap_or_default();
            SequenceOutput { error: sampled.error.or(error), ..sampled }
        };
        Ok(batch.iter().zip(errors).map(result).collect())
    }

    /// Starts to compute the grammars' masks, for which the logits are not needed.
    fn start_masks(&mut self, jobs: &[Job]) -> Result<()> {
        for job in jobs {
            if let Work::Sample(item) = &job.work
                && let Some(task) = item.choice.sampler.mask_task()
            {
                self.background.compute_mask(&item.pending, task)?;
            }
        }
        Ok(())
    }

    fn sample_in_background(
        &mut self,
        ChoiceToSample { choice, drafts, pending, .. }: ChoiceToSample,
        rows: &[LogitsRow],
        copy: Result<Arc<CopiedRows>, SamplingError>,
    ) -> Result<()> {
        let (verifier, own) = (self.verifier.clone(), Arc::clone(&pending));
        match copy {
            Ok(copy) => self.background.submit(&pending, choice, move |choice| {
                verifier.sample(choice, &drafts, &Vec::from_iter(copy.rows.iter().map(OwnedLogitsRow::row)), &own)
            })?,
            // A full memory budget must not fail a request that is quick enough to be sampled on this thread.
            Err(_) if pending.sender.sampling_time() <= MIN_WAIT => {
                pending.push(verifier.sample(choice, &drafts, rows, &pending))
            }
            Err(error) => pending.push(SampledChoice { choice, outputs: Vec::new(), error: Some(error.into()) }),
        }
        Ok(())
    }
}

/// A prediction's rows are sampled in order on one thread, and nearly all of them are needed. This does their passes
/// over the vocabulary on all threads, and returns an entry for each of `rows`.
fn reduce_predicted_rows(
    pool: &ThreadPool,
    chunk: &[(Job, Range<usize>)],
    rows: &[LogitsRow],
) -> Vec<Option<Reductions>> {
    let mut reductions = Vec::from_iter(rows.iter().map(|_| None));
    for (job, own) in chunk.iter().filter(|(_, own)| own.len() > 1) {
        if let Work::Sample(item) = &job.work
            && item.pending.sender.has_prediction()
        {
            let needs_summary = item.pending.sender.request.params.needs_summary();
            let reduced = pool.map(rows[own.clone()].to_vec(), |row| Reductions::of(row, needs_summary));
            reductions.splice(own.clone(), reduced);
        }
    }
    reductions
}

/// Waits for the background jobs of those clients that are expected to finish within `timeout`. Returns the time spent.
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

/// The jobs for a step's rows of logits, in order. Choices that will be sampled are moved out of their sequences.
fn take_jobs(sequences: &mut [Sequence<SequenceState>], batch: &[ScheduledSequence], version: &Arc<str>) -> Vec<Job> {
    let (mut jobs, mut row) = (Vec::new(), 0);
    for (batch_index, ScheduledSequence { index, logits_positions, .. }) in batch.iter().enumerate() {
        let Sequence { tokens, drafts, state, is_pooled, .. } = &mut sequences[*index];
        if *is_pooled {
            row += logits_positions.len();
            continue;
        }
        let options = &state.sender.request.options;
        let (count, is_ranked) = (options.prompt_logprobs.unwrap_or(0), options.ranks_prompt_tokens);
        for (&token, row) in tokens.iter().skip(logits_positions.start + 1).take(logits_positions.len()).zip(row..) {
            let named = Arc::clone(&state.sender.request.params.logprob_token_ids);
            jobs.push(Job {
                batch_index,
                rows: row..row + 1,
                work: Work::PromptLogprobs { token, count, named, is_ranked },
            });
        }
        row += logits_positions.len();
        if logits_positions.end >= tokens.len() {
            let pending = state.pending.insert(PendingSamples::new(&state.sender, version));
            for choice in state.choices.drain(..) {
                let item = ChoiceToSample {
                    choice,
                    drafts: drafts.clone(),
                    outputs: Vec::new(),
                    pending: Arc::clone(pending),
                };
                jobs.push(Job { batch_index, rows: row - 1 - drafts.len()..row, work: Work::Sample(item.into()) });
            }
        }
    }
    jobs
}
