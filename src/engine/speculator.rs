//! After each step, decides how many draft tokens each sequence gets, and asks the drafter for them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::choice::Choice;
use super::scheduler::ScheduledSequence;
use super::sequence::Sequence;
use super::sequence_state::{SequenceOutput, SequenceState};
use super::speculation::{DraftBudget, DraftInput, Drafter, ExpertReads, SpeculativeConfig, SyntheticAcceptance};
use crate::backend::DeviceProfile;
use crate::model::ModelRunner;

/// A request whose positions take longer than this to sample gets no drafts.
const MAX_SAMPLING_TIME: Duration = Duration::from_millis(4);

pub struct Speculator {
    pub(super) drafter: Box<dyn Drafter>,
    max_drafts: usize,
    /// `None` if drafting never backs off.
    budget: Option<DraftBudget>,
    pub(super) synthetic: Option<Arc<SyntheticAcceptance>>,
}

impl Speculator {
    pub fn new(
        drafter: Box<dyn Drafter>,
        config: SpeculativeConfig,
        device: DeviceProfile,
        experts: ExpertReads,
    ) -> Self {
        let SpeculativeConfig { max_drafts, synthetic, back_off, .. } = config;
        Self {
            budget: back_off.then(|| DraftBudget::new(drafter.cost(), device, experts)),
            drafter,
            max_drafts,
            synthetic: synthetic.map(Arc::new),
        }
    }

    pub fn model(&mut self) -> Option<&mut Box<dyn ModelRunner>> {
        self.drafter.model()
    }

    pub(super) fn lookahead(&self) -> usize {
        if self.drafter.shares_pages() { self.max_drafts } else { 0 }
    }

    /// Sets the draft tokens in each of `results`.
    pub(super) fn draft(
        &mut self,
        target: &mut dyn ModelRunner,
        sequences: &mut [Sequence<SequenceState>],
        batch: &[ScheduledSequence],
        results: &mut [SequenceOutput],
    ) -> Result<()> {
        let counts = self.counts(sequences, batch, results);
        let (mut inputs, mut drafted) = (Vec::new(), Vec::new());
        for ((scheduled, result), max_drafts) in batch.iter().zip(results).zip(counts) {
            let sequence @ Sequence { entry, state, page_tables, .. } = &sequences[scheduled.index];
            let computed = scheduled.positions.start..sequence.computed_end(scheduled.positions.end, result);
            // A sequence has no choice here while its token is sampled in the background.
            if let Some(Choice { sampler, .. }) = state.choices.first() {
                let (sequence_id, first_row) = (entry.id, scheduled.rows.start);
                inputs.push(DraftInput { sequence_id, sampler, computed, first_row, page_tables, max_drafts });
                drafted.push(result);
            }
        }
        let late = sequences.iter().filter(|sequence| sequence.state.pending.is_some()).map(|late| late.entry.id);
        self.drafter.retain(&inputs.iter().map(|input| input.sequence_id).chain(late).collect());
        for ((result, input), drafts) in drafted.into_iter().zip(&inputs).zip(self.drafter.draft(target, &inputs)?) {
            result.drafts = drafts;
            if self.synthetic.is_some() {
                result.drafts.resize(input.max_drafts, input.sampler.output().last().copied().unwrap_or(0));
            }
        }
        Ok(())
    }

    /// Updates the acceptance statistics, and returns the number of drafts for each scheduled sequence.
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
            let continues = continues && choices[0].rest_of_label().is_none();
            // Sampling a draft runs much of the pipeline on the engine's thread, so slow requests get none.
            let continues = continues && sender.sampling_time() < MAX_SAMPLING_TIME;
            if let (Some(budget), Some(last)) = (&mut self.budget, outputs.last()) {
                let accepted = outputs.iter().map(|output| output.accepted_drafts).sum();
                budget.record_step(acceptance, accepted, last.accepted_drafts == 0 && last.rejected_drafts > 0);
            }
            // One token is left for the bonus token that follows the accepted drafts.
            let max_drafts = if continues { self.max_drafts.min(choices[0].remaining_tokens() - 1) } else { 0 };
            candidates.push((*acceptance, max_drafts));
            rows += tokens.len().saturating_sub(scheduled.positions.end).max(choices.len());
        }
        match &mut self.budget {
            Some(budget) => budget.allocate(&candidates, rows),
            None => candidates.into_iter().map(|(_, max_drafts)| max_drafts).collect(),
        }
    }
}
