//! Samples one choice from its rows, and verifies its drafts on the way.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};

use super::background::Sampled;
use super::choice::Choice;
use super::output_channel::OutputSender;
use super::recorder::Recorder;
use super::request::{Failure, TokenOutput};
use super::speculation::Synthetic;
use crate::backend::LogitsRow;

/// What sampling a choice takes beside its rows.
#[derive(Clone)]
pub struct Verifier {
    pub recorder: Arc<Recorder>,
    pub synthetic: Option<Arc<Synthetic>>,
}

impl Verifier {
    /// Notes the time of a position with the request.
    pub fn sample(&self, mut choice: Choice, drafts: &[u32], rows: &[LogitsRow], sink: &OutputSender) -> Sampled {
        let (start, mut updates) = (Instant::now(), Vec::new());
        let failure = self.verify(&mut choice, drafts, rows, &mut updates).err();
        sink.note_sampling_time(start.elapsed() / updates.len().max(1) as u32);
        Sampled { choice, updates, failure }
    }

    /// Chooses each position as it would be chosen anyway, until a token differs from its draft.
    fn verify(
        &self,
        choice: &mut Choice,
        drafts: &[u32],
        rows: &[LogitsRow],
        updates: &mut Vec<TokenOutput>,
    ) -> Result<(), Failure> {
        for (index, &row) in rows.iter().enumerate() {
            let draft = drafts.get(index).copied();
            let forced =
                draft.filter(|_| self.synthetic.as_ref().is_some_and(|coin| coin.accepts(index, &choice.sampler)));
            let update = updates.push_mut(guard(row, || choice.advance(row, forced, &self.recorder))?);
            let expected = if self.synthetic.is_some() { forced } else { draft };
            update.accepted_drafts = usize::from(update.token.as_ref().is_some_and(|token| Some(token.id) == expected));
            if update.accepted_drafts == 0 || update.finish.is_some() {
                update.rejected_drafts = drafts.len() - index - update.accepted_drafts;
                break;
            }
        }
        Ok(())
    }
}

pub fn contain_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!("an internal error, which the server's log describes"))
}

/// Makes a panic, or a failed download of the row, the failure of one request.
pub fn guard<T>(row: LogitsRow, work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    let outcome = contain_panic(work);
    match row.fault() {
        Some(fault) => Err(Failure::Internal(fault.into())),
        None => outcome.unwrap_or_else(|error| Err(Failure::Internal(error.to_string()))),
    }
}
