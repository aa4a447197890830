//! A row after constraints, penalties and bias. It answers from the shortlist when that proves the answer, and from the
//! whole row otherwise, with the same result.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::penalties::LogitAdjustments;
use super::token_mask::Mask;
use crate::backend::{Candidate, LogitsRow, Shortlist};

/// No more tokens than this are ever sorted.
pub const SORT_LIMIT: usize = 1024;

pub struct Edited<'a> {
    pub raw: LogitsRow<'a>,
    pub mask: &'a Mask,
    changes: &'a LogitAdjustments,
    /// The best tokens in order, as far as they are certain.
    pub proven: Vec<Candidate>,
    /// `proven` holds every token that is left.
    pub is_complete: bool,
    whole: OnceCell<Cow<'a, [f32]>>,
}

impl<'a> Edited<'a> {
    /// `shortlist` is that of the raw row.
    pub fn new(raw: LogitsRow<'a>, shortlist: &Shortlist, mask: &'a Mask, changes: &'a LogitAdjustments) -> Self {
        let named = |id: u32| Candidate { id, logit: raw.logit(id) };
        let (mut proven, bound): (Vec<_>, _) = match mask.few(SORT_LIMIT) {
            Some(ids) => (ids.into_iter().map(named).collect(), None),
            None => {
                let listed = shortlist.candidates.iter().copied().filter(|candidate| !changes.may_raise(candidate.id));
                let listed = listed.filter(|candidate| mask.allows(candidate.id));
                // The mask comes first, since a drafter's row may lack the target's padding ids.
                let all = listed.chain(changes.raised().filter(|&id| mask.allows(id)).map(named));
                (all.collect(), shortlist.candidates.last().filter(|_| !shortlist.is_whole))
            }
        };
        // Every other token ranks after the bound and was not raised, so whatever still ranks before it is in its true
        // place.
        proven.retain_mut(|candidate| {
            candidate.logit = changes.adjust(candidate.id, candidate.logit);
            candidate.logit.is_finite() && bound.is_none_or(|bound| candidate.rank(bound).is_le())
        });
        let is_complete = bound.is_none() && proven.len() <= SORT_LIMIT;
        keep_best(&mut proven, SORT_LIMIT);
        proven.sort_unstable_by(Candidate::rank);
        Self { raw, mask, changes, proven, is_complete, whole: OnceCell::new() }
    }

    /// The best `count` tokens, in order if they are no more than [`SORT_LIMIT`].
    pub fn best(&self, count: usize) -> Vec<Candidate> {
        if self.is_complete || count <= self.proven.len() {
            return self.proven[..count.min(self.proven.len())].to_vec();
        }
        if count <= SORT_LIMIT {
            // The raw row passed the same test, and edits make no NaN.
            return self.whole().shortlist(count, count).map(|list| list.candidates).unwrap_or_default();
        }
        let mut all = self.candidates().collect();
        keep_best(&mut all, count);
        all
    }

    /// The tokens whose logit reaches `floor`, in any order.
    pub fn at_least(&self, floor: f32) -> Vec<Candidate> {
        let reaches = |candidate: &Candidate| candidate.logit >= floor;
        if self.is_complete || self.proven.last().is_some_and(|last| !reaches(last)) {
            return self.proven.iter().copied().take_while(reaches).collect();
        }
        self.candidates().filter(reaches).collect()
    }

    /// The whole row, with minus infinity for the tokens that are out.
    pub fn logits(&self) -> &[f32] {
        self.whole().whole()
    }

    /// Every token that is left, by id.
    pub fn candidates(&self) -> impl Iterator<Item = Candidate> {
        let logits = self.logits().iter().zip(0..);
        logits.filter(|(logit, _)| **logit > f32::NEG_INFINITY).map(|(&logit, id)| Candidate { id, logit })
    }

    /// The sum of `exp((logit - best) / temperature)` over the tokens that reach `floor`.
    pub fn mass(&self, best: Candidate, temperature: f64, floor: f32) -> f64 {
        let prepared = self.raw.prepared_mass(best.logit, temperature).filter(|_| self.is_raw() && floor == f32::MIN);
        prepared.unwrap_or_else(|| self.whole().mass(best.logit, temperature as f32, floor))
    }

    /// The allowed tokens among a device's `contenders` and among those whose logits may have risen, with their
    /// processed logits.
    pub fn with_raised(&self, contenders: &[Candidate]) -> impl Iterator<Item = Candidate> {
        let ids = contenders.iter().map(|candidate| candidate.id).chain(self.changes.raised());
        let edited = |id| Candidate { id, logit: self.changes.adjust(id, self.raw.logit(id)) };
        ids.filter(|&id| self.mask.allows(id)).map(edited)
    }

    fn is_raw(&self) -> bool {
        self.mask.is_open() && self.changes.is_empty()
    }

    fn whole(&self) -> LogitsRow<'_> {
        self.raw.with_logits(self.whole.get_or_init(|| {
            let mut logits = Cow::Borrowed(&self.raw.whole()[..self.mask.known]);
            if !self.is_raw() {
                self.mask.apply(logits.to_mut());
                self.changes.apply(logits.to_mut());
            }
            logits
        }))
    }
}

/// Keeps the best `count`, in any order.
pub fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, Candidate::rank);
        candidates.truncate(count);
    }
}
