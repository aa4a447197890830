//! Follows a few candidates through the stages that ran at a position, and records what each stage did to them.

use super::record::{LogitChange, StageRun, TracedCandidate};
use crate::backend::{Candidate, LogitsRow};
use crate::sampling::penalties::LogitAdjustments;
use crate::sampling::stage::Stage;
use crate::sampling::token_mask::TokenMask;
use crate::sampling::truncation::Cut;

pub struct Replay<'a> {
    raw: LogitsRow<'a>,
    pub candidates: Vec<TracedCandidate>,
    /// Each candidate's logit so far, without the rounding to f32, so that a bias of -5 is listed as exactly that.
    logits: Vec<f64>,
    pub stages: Vec<StageRun>,
    /// The raw row after the constraints so far.
    masked: Vec<f32>,
    num_allowed: usize,
}

impl<'a> Replay<'a> {
    /// The candidates must have their raw logits, and no changes yet.
    pub fn new(raw: LogitsRow<'a>, candidates: Vec<TracedCandidate>) -> Self {
        let logits = candidates.iter().map(|candidate| candidate.raw_logit.into()).collect();
        let masked = raw.logits().to_vec();
        Self { raw, candidates, logits, stages: Vec::new(), num_allowed: masked.len(), masked }
    }

    /// `mask` is what this constraint and those before it allow.
    pub fn constrain(&mut self, stage: Stage, value: Option<f64>, mask: &TokenMask) {
        self.masked.truncate(mask.num_valid_ids);
        mask.apply(&mut self.masked);
        self.num_allowed = mask.num_allowed;
        self.remove(stage, |id| !mask.allows(id));
        self.push(stage, value, self.num_allowed, self.log_sum_exp(&self.masked));
    }

    /// `adjustments` holds this penalty and those before it.
    pub fn penalize(&mut self, stage: Stage, value: Option<f64>, adjustments: &LogitAdjustments) {
        self.change(stage, |candidate, _| adjustments.unrounded(candidate.token.id, candidate.raw_logit));
        let mut row = self.masked.clone();
        adjustments.apply(&mut row);
        self.push(stage, value, self.num_allowed, self.log_sum_exp(&row));
    }

    /// `processed` gives a token its logit after the penalties and the bias.
    pub fn cut(&mut self, value: Option<f64>, cut: &Cut, processed: impl Fn(u32) -> Candidate) {
        self.remove(cut.stage, |id| !cut.keeps(processed(id)));
        if cut.stage == Stage::Temperature && cut.temperature != 1.0 {
            self.change(cut.stage, |candidate, logit| {
                logit + cut.scaled(processed(candidate.token.id).logit) - f64::from(processed(candidate.token.id).logit)
            });
        }
        self.push(cut.stage, value, cut.count, cut.log_sum_exp);
    }

    fn remove(&mut self, stage: Stage, is_removed: impl Fn(u32) -> bool) {
        for candidate in self.candidates.iter_mut().filter(|candidate| candidate.removed_by.is_none()) {
            candidate.removed_by = is_removed(candidate.token.id).then_some(stage);
        }
    }

    /// `new_logit` gets a candidate and its logit so far.
    fn change(&mut self, stage: Stage, new_logit: impl Fn(&TracedCandidate, f64) -> f64) {
        for (candidate, logit) in self.candidates.iter_mut().zip(&mut self.logits) {
            let after = new_logit(candidate, *logit);
            let delta = (after - *logit) as f32;
            if candidate.removed_by.is_none() && delta != 0.0 {
                candidate.changes.push(LogitChange { stage, delta });
                (*logit, candidate.final_logit) = (after, after as f32);
            }
        }
    }

    fn push(&mut self, stage: Stage, value: Option<f64>, remaining: usize, log_sum_exp: f64) {
        self.stages.push(StageRun { stage, value, remaining: remaining as u32, log_sum_exp: log_sum_exp as f32 });
    }

    fn log_sum_exp(&self, logits: &[f32]) -> f64 {
        let row = self.raw.with_logits(logits);
        let best = row.shortlist(1, 1).and_then(|top| top.candidates.first().copied());
        row.summary(best.expect("a token was chosen from this row").logit).log_sum_exp
    }
}
