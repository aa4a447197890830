//! Samples one choice from its rows, and verifies its drafts on the way.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};

use super::background_sampler::SampledChoice;
use super::choice::Choice;
use super::output_channel::OutputSender;
use super::recorder::Recorder;
use super::request::{EngineError, TokenOutput};
use super::speculation::Synthetic;
use crate::backend::LogitsRow;

/// What sampling a choice takes beside its rows.
#[derive(Clone)]
pub struct DraftVerifier {
    pub recorder: Arc<Recorder>,
    pub synthetic: Option<Arc<Synthetic>>,
}

impl DraftVerifier {
    /// Notes the time of a position with the request.
    pub fn sample(
        &self,
        mut choice: Choice,
        drafts: &[u32],
        rows: &[LogitsRow],
        sender: &OutputSender,
    ) -> SampledChoice {
        let (start, mut outputs) = (Instant::now(), Vec::new());
        let error = self.verify(&mut choice, drafts, rows, &mut outputs).err();
        sender.record_sampling_time(start.elapsed() / outputs.len().max(1) as u32);
        SampledChoice { choice, outputs, error }
    }

    /// Chooses each position as it would be chosen anyway, until a token differs from its draft.
    fn verify(
        &self,
        choice: &mut Choice,
        drafts: &[u32],
        rows: &[LogitsRow],
        outputs: &mut Vec<TokenOutput>,
    ) -> Result<(), EngineError> {
        for (index, &row) in rows.iter().enumerate() {
            let draft = drafts.get(index).copied();
            let forced =
                draft.filter(|_| self.synthetic.as_ref().is_some_and(|coin| coin.accepts(index, &choice.sampler)));
            let output = outputs.push_mut(guard(row, || choice.sample(row, forced, &self.recorder))?);
            let expected = if self.synthetic.is_some() { forced } else { draft };
            output.accepted_drafts = usize::from(output.token.as_ref().is_some_and(|token| Some(token.id) == expected));
            if output.accepted_drafts == 0 || output.finish.is_some() {
                output.rejected_drafts = drafts.len() - index - output.accepted_drafts;
                break;
            }
        }
        Ok(())
    }
}

pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!("an internal error, which the server's log describes"))
}

/// Makes a panic, or a failed download of the row, the failure of one request.
pub fn guard<T>(row: LogitsRow, work: impl FnOnce() -> Result<T, EngineError>) -> Result<T, EngineError> {
    let outcome = catch_panic(work);
    match row.fault() {
        Some(fault) => Err(EngineError::Internal(fault.into())),
        None => outcome.unwrap_or_else(|error| Err(EngineError::Internal(error.to_string()))),
    }
}
