//! Speculation. A drafter only guesses tokens; the ordinary pipeline chooses them, so the output never changes.

mod config;
mod draft_budget;
mod draft_model;
mod mtp;
mod ngram;
mod synthetic;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use config::{Method, SpeculativeConfig};
pub use draft_budget::AcceptanceStats;
use draft_budget::DraftBudget;
pub use draft_model::DraftModel;
pub use mtp::Mtp;
pub use ngram::Ngram;
use rustc_hash::FxHashSet;
pub use synthetic::Synthetic;

use super::draft_verifier::catch_panic;
use super::sample_batch::SequenceOutput;
use super::scheduler::ScheduledSequence;
use super::sequence::Sequence;
use super::sequence_state::SequenceState;
use crate::backend::{Capacity, DeviceProfile, LogitsHints, LogitsRow, PageId, Query};
use crate::model::ModelRunner;
use crate::sampling::Sampler;

/// A request whose positions take longer than this to sample gets no drafts.
const MAX_SAMPLING_TIME: Duration = Duration::from_millis(4);

/// A sequence that took part in the step.
pub struct DraftInput<'a> {
    sequence_id: u64,
    /// Its tokens include those that the step chose.
    sampler: &'a Sampler,
    /// The positions that the step computed and that stand.
    computed: Range<usize>,
    /// Where they start among the plan's rows.
    first_row: usize,
    pages: &'a [PageId],
    /// The most drafts that are wanted.
    count: usize,
}

pub trait Drafter: Send {
    /// Guesses how each subject goes on. `target` has just run the step.
    fn draft(&mut self, target: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>>;

    /// The time of one round of drafts, as a share of the target's step.
    fn cost(&self) -> f64 {
        0.0
    }

    /// Whether it keeps its cache in the target's pages.
    fn shares_pages(&self) -> bool {
        false
    }

    /// Its own model, whose memory the engine manages.
    fn model(&mut self) -> Option<&mut Box<dyn ModelRunner>> {
        None
    }

    /// Frees what it holds for other sequences than those with these serial numbers.
    fn retain(&mut self, _: &FxHashSet<u64>) {}

    /// Forgets what its cache holds.
    fn reset(&mut self, _: Capacity) {}
}

/// A guess from each row that `model` was asked for. Each sampler comes with the drafts that it has already.
fn guess(model: &mut dyn ModelRunner, samplers: &[(&Sampler, usize)]) -> Result<Vec<u32>> {
    let (mut guesses, prepares_rows) = (Vec::new(), model.prepares_rows());
    for batch in samplers.chunks(model.max_queries()) {
        let needs = |&(sampler, ahead): &(&Sampler, _)| {
            if prepares_rows { sampler.needs(ahead) } else { LogitsHints::default() }
        };
        let queries = batch.iter().map(needs).zip(guesses.len()..).map(|(needs, row)| Query { row, needs });
        let rows = model.compute_logits(queries.collect())?;
        // A broken row costs only a wrong guess.
        let guess =
            |(row, &(sampler, ahead)): (LogitsRow, &(&Sampler, _))| catch_panic(|| sampler.guess(row, ahead)).ok()?;
        guesses.extend(rows.into_iter().zip(batch).map(guess).map(Option::unwrap_or_default));
    }
    Ok(guesses)
}

pub struct Speculator {
    drafter: Box<dyn Drafter>,
    most_drafts: usize,
    /// `None` always drafts the most.
    budget: Option<DraftBudget>,
    pub(super) synthetic: Option<Arc<Synthetic>>,
}

impl Speculator {
    pub fn new(drafter: Box<dyn Drafter>, config: SpeculativeConfig, device: DeviceProfile) -> Self {
        let SpeculativeConfig { most_drafts, synthetic, backs_off, .. } = config;
        Self {
            budget: backs_off.then(|| DraftBudget::new(drafter.cost(), device)),
            drafter,
            most_drafts,
            synthetic: synthetic.map(Arc::new),
        }
    }

    pub fn model(&mut self) -> Option<&mut Box<dyn ModelRunner>> {
        self.drafter.model()
    }

    pub(super) fn lookahead(&self) -> usize {
        if self.drafter.shares_pages() { self.most_drafts } else { 0 }
    }

    pub(super) fn reset(&mut self, capacity: Capacity) {
        self.drafter.reset(capacity);
    }

    /// The drafts for each share's next step.
    pub(super) fn draft(
        &mut self,
        target: &mut dyn ModelRunner,
        sequences: &mut [Sequence<SequenceState>],
        batch: &[ScheduledSequence],
        results: &[SequenceOutput],
    ) -> Result<Vec<Vec<u32>>> {
        let counts = self.counts(sequences, batch, results);
        let (mut inputs, mut first_row) = (Vec::new(), 0);
        for ((scheduled, result), count) in batch.iter().zip(results).zip(counts) {
            let Sequence { entry, state, drafts, pages, .. } = &sequences[scheduled.index];
            let computed = scheduled.positions.start..result.end(scheduled, drafts.len());
            // A sequence whose token is late has no choice here.
            inputs.extend(state.choices.first().map(|choice| DraftInput {
                sequence_id: entry.id,
                sampler: &choice.sampler,
                computed,
                first_row,
                pages,
                count,
            }));
            first_row += scheduled.positions.len();
        }
        let late = sequences.iter().filter(|sequence| sequence.state.pending.is_some()).map(|late| late.entry.id);
        self.drafter.retain(&inputs.iter().map(|input| input.sequence_id).chain(late).collect());
        let mut drafts = self.drafter.draft(target, &inputs)?;
        if self.synthetic.is_some() {
            for (drafts, DraftInput { sampler, count, .. }) in drafts.iter_mut().zip(&inputs) {
                drafts.resize(*count, sampler.output().last().copied().unwrap_or(0));
            }
        }
        let mut drafts = drafts.into_iter();
        let own = |scheduled: &ScheduledSequence| {
            sequences[scheduled.index].state.choices.first().and_then(|_| drafts.next())
        };
        Ok(batch.iter().map(own).map(Option::unwrap_or_default).collect())
    }

    /// Learns from the step, and decides how many drafts each share is worth.
    fn counts(
        &mut self,
        sequences: &mut [Sequence<SequenceState>],
        batch: &[ScheduledSequence],
        results: &[SequenceOutput],
    ) -> Vec<usize> {
        let (mut candidates, mut rows) = (Vec::new(), 0);
        for (scheduled, result) in batch.iter().zip(results) {
            let Sequence { state: SequenceState { choices, acceptance, sender, .. }, tokens, .. } =
                &mut sequences[scheduled.index];
            let outputs = if let [outputs] = &result.outputs[..] { &outputs[..] } else { &[] };
            let continues = outputs.last().is_some_and(|output| output.finish.is_none()) && result.error.is_none();
            // A guess runs much of the pipeline, and on the engine's thread.
            let continues = continues && sender.sampling_time() < MAX_SAMPLING_TIME;
            if let (Some(budget), Some(last)) = (&mut self.budget, outputs.last()) {
                let accepted = outputs.iter().map(|output| output.accepted_drafts).sum();
                budget.record_step(acceptance, accepted, last.rejected_drafts > 0);
            }
            // The step that verifies the drafts chooses one more token.
            candidates.push((
                *acceptance,
                if continues { self.most_drafts.min(choices[0].remaining_tokens() - 1) } else { 0 },
            ));
            rows += tokens.len().saturating_sub(scheduled.positions.end).max(choices.len());
        }
        match &mut self.budget {
            Some(budget) => budget.allocate(&candidates, rows),
            None => candidates.into_iter().map(|(_, max_drafts)| max_drafts).collect(),
        }
    }
}
