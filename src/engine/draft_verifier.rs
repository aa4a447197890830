//! Samples a choice's tokens for one step, and verifies its draft tokens. A choice without drafts takes the same path.

use std::sync::Arc;
use std::time::Instant;

use super::background_sampler::{PendingSamples, SampledChoice};
use super::choice::Choice;
use super::output::{EngineError, TokenOutput};
use super::panics::catch_row_error;
use super::speculation::SyntheticAcceptance;
use super::trace_recorder::Recorder;
use crate::backend::LogitsRow;

#[derive(Clone)]
pub struct DraftVerifier {
    pub recorder: Arc<Recorder>,
    pub synthetic: Option<Arc<SyntheticAcceptance>>,
}

impl DraftVerifier {
    /// Also records the time per position, from which later steps decide whether to sample in the background.
    pub fn sample(
        &self,
        mut choice: Choice,
        drafts: &[u32],
        rows: &[LogitsRow],
        pending: &PendingSamples,
    ) -> SampledChoice {
        let (start, mut outputs) = (Instant::now(), Vec::new());
        let error = self.verify(&mut choice, drafts, rows, &mut outputs).err();
        let time = start.elapsed() + *pending.mask_time.lock();
        pending.sender.record_sampling_time(time / outputs.len().max(1) as u32);
        SampledChoice { choice, outputs, error }
    }

    /// Samples each position exactly as it would be sampled without speculation, and stops at the first token that
    /// differs from its draft. It also stops before a row that a GPU prepared for the settings of another phase, so
    /// that the next step computes that position again.
    fn verify(
        &self,
        choice: &mut Choice,
        drafts: &[u32],
        rows: &[LogitsRow],
        outputs: &mut Vec<TokenOutput>,
    ) -> Result<(), EngineError> {
        for (index, &row) in rows.iter().enumerate() {
            let draft = drafts.get(index).copied();
            let forced = draft
                .filter(|_| self.synthetic.as_ref().is_some_and(|synthetic| synthetic.accepts(index, &choice.sampler)));
            let output = outputs.push_mut(catch_row_error(row, || choice.sample(row, forced, &self.recorder))?);
            if choice.rest_of_label().is_some() {
                // These drafts are the label's own tokens, and no speculation.
                continue;
            }
            let expected = if self.synthetic.is_some() { forced } else { draft };
            output.accepted_drafts = usize::from(output.token.as_ref().is_some_and(|token| Some(token.id) == expected));
            let is_next_stale = || rows.get(index + 1).is_some_and(|&next| !choice.sampler.can_use(next));
            if output.accepted_drafts == 0 || output.finish.is_some() || is_next_stale() {
                output.rejected_drafts = drafts.len() - index - output.accepted_drafts;
                break;
            }
        }
        Ok(())
    }
}
