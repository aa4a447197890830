//! A row of logits after constraints, penalties and bias.
//!
//! A query is answered from the back end's shortlist of top tokens when that is provably enough, and from the full row
//! otherwise. Both ways give the same result.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::penalties::LogitAdjustments;
use super::token_mask::TokenMask;
use crate::backend::{Candidate, LogitsRow, Shortlist};

/// The maximum number of tokens that are kept in sorted order.
pub const MAX_SORTED: usize = 1024;

pub struct ProcessedLogits<'a> {
    pub raw: LogitsRow<'a>,
    pub mask: &'a TokenMask,
    adjustments: &'a LogitAdjustments,
    /// The top tokens, best first, as far as the shortlist proves that no other token ranks among them.
    pub exact_top: Vec<Candidate>,
    /// Whether `exact_top` holds every allowed token with a finite logit.
    pub is_complete: bool,
    /// The full processed row, which is computed on first use.
    full_logits: OnceCell<Cow<'a, [f32]>>,
}

impl<'a> ProcessedLogits<'a> {
    /// `shortlist` holds the top tokens of `raw`.
    pub fn new(
        raw: LogitsRow<'a>,
        shortlist: &Shortlist,
        mask: &'a TokenMask,
        adjustments: &'a LogitAdjustments,
    ) -> Self {
        let with_raw_logit = |id: u32| Candidate { id, logit: raw.logit(id) };
        let (mut exact_top, bound): (Vec<_>, _) = match mask.allowed_ids_if_few(MAX_SORTED) {
            Some(ids) => (ids.into_iter().map(with_raw_logit).collect(), None),
            None => {
                let kept =
                    shortlist.candidates.iter().copied().filter(|candidate| !adjustments.may_raise(candidate.id));
                let kept = kept.filter(|candidate| mask.allows(candidate.id));
                // The mask is checked before a logit is read, since a drafter's row may lack the target's padding ids.
                let all = kept.chain(adjustments.raised().filter(|&id| mask.allows(id)).map(with_raw_logit));
                (all.collect(), shortlist.candidates.last().filter(|_| !shortlist.is_complete))
            }
        };
        // Every token outside this list ranks after `bound` and was not raised. So a token that still ranks before
        // `bound` after its adjustment has its true rank.
        exact_top.retain_mut(|candidate| {
            candidate.logit = adjustments.adjust(candidate.id, candidate.logit);
            candidate.logit.is_finite() && bound.is_none_or(|bound| candidate.rank(bound).is_le())
        });
        let is_complete = bound.is_none() && exact_top.len() <= MAX_SORTED;
        keep_top_k(&mut exact_top, MAX_SORTED);
        exact_top.sort_unstable_by(Candidate::rank);
        Self { raw, mask, adjustments, exact_top, is_complete, full_logits: OnceCell::new() }
    }

    /// Returns the top `count` tokens. They are sorted best first if `count` is at most [`MAX_SORTED`].
    pub fn top_k(&self, count: usize) -> Vec<Candidate> {
        if self.is_complete || count <= self.exact_top.len() {
            return self.exact_top[..count.min(self.exact_top.len())].to_vec();
        }
        if count <= MAX_SORTED {
            // `shortlist` fails only on NaN or plus infinity. The raw row had neither, and processing creates none.
            return self.full_row().shortlist(count, count).map(|list| list.candidates).unwrap_or_default();
        }
        let mut all = self.candidates().collect();
        keep_top_k(&mut all, count);
        all
    }

    /// Returns the tokens whose logit is at least `cutoff`, in any order.
    pub fn at_least(&self, cutoff: f32) -> Vec<Candidate> {
        let reaches = |candidate: &Candidate| candidate.logit >= cutoff;
        if self.is_complete || self.exact_top.last().is_some_and(|last| !reaches(last)) {
            return self.exact_top.iter().copied().take_while(reaches).collect();
        }
        self.candidates().filter(reaches).collect()
    }

    /// The full row, with minus infinity for masked tokens.
    pub fn logits(&self) -> &[f32] {
        self.full_row().logits()
    }

    /// Every allowed token with a finite logit, in order of id.
    pub fn candidates(&self) -> impl Iterator<Item = Candidate> {
        let logits = self.logits().iter().zip(0..);
        logits.filter(|(logit, _)| **logit > f32::NEG_INFINITY).map(|(&logit, id)| Candidate { id, logit })
    }

    /// The softmax denominator: the sum of `exp((logit - best) / temperature)` over the logits of at least `cutoff`.
    pub fn mass(&self, best: Candidate, temperature: f64, cutoff: f32) -> f64 {
        let prepared = self.raw.device_mass(best.logit, temperature).filter(|_| self.is_raw() && cutoff == f32::MIN);
        prepared.unwrap_or_else(|| self.host_mass(best, temperature, cutoff))
    }

    /// The same sum, always from the full row.
    pub fn host_mass(&self, best: Candidate, temperature: f64, cutoff: f32) -> f64 {
        self.full_row().mass(best.logit, temperature as f32, cutoff)
    }

    /// The softmax denominator of the full row, and the sum of its terms times their exponents.
    pub fn tempered_sums(&self, best: Candidate, temperature: f64) -> (f64, f64) {
        self.full_row().tempered_sums(best.logit, temperature as f32, f32::MIN)
    }

    /// The allowed tokens among a device's `contenders` and among those whose logits may have risen, with their
    /// processed logits.
    pub fn with_raised(&self, contenders: &[Candidate]) -> impl Iterator<Item = Candidate> {
        let ids = contenders.iter().map(|candidate| candidate.id).chain(self.adjustments.raised());
        let with_logit = |id| Candidate { id, logit: self.adjustments.adjust(id, self.raw.logit(id)) };
        ids.filter(|&id| self.mask.allows(id)).map(with_logit)
    }

    /// A token with its processed logit, which is minus infinity if the token is masked.
    pub fn candidate(&self, id: u32) -> Candidate {
        let logit =
            if self.mask.allows(id) { self.adjustments.adjust(id, self.raw.logit(id)) } else { f32::NEG_INFINITY };
        Candidate { id, logit }
    }

    fn is_raw(&self) -> bool {
        self.mask.is_unconstrained() && self.adjustments.is_empty()
    }

    fn full_row(&self) -> LogitsRow<'_> {
        self.raw.with_logits(self.full_logits.get_or_init(|| {
            let mut logits = Cow::Borrowed(&self.raw.logits()[..self.mask.num_valid_ids]);
            if !self.is_raw() {
                self.mask.apply(logits.to_mut());
                self.adjustments.apply(logits.to_mut());
            }
            logits
        }))
    }
}

/// Keeps the top `count` candidates, in any order.
pub fn keep_top_k(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, Candidate::rank);
        candidates.truncate(count);
    }
}
