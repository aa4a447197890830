//! The tokens that truncation keeps, and their weights.

use std::cell::LazyCell;

use rustc_hash::FxHashSet;

use crate::backend::Candidate;

/// The weight of the top token. A weight is an unnormalised probability in fixed point, so that a sum of weights does
/// not depend on the order of its terms.
pub const UNIT_WEIGHT: f64 = (1u64 << 40) as f64;

fn weight(candidate: &Candidate, best: Candidate, temperature: f64) -> u64 {
    (libm::exp(scaled_gap(candidate, best, temperature)) * UNIT_WEIGHT).round() as u64
}

/// The logarithm of a token's probability over the top token's.
pub fn scaled_gap(candidate: &Candidate, best: Candidate, temperature: f64) -> f64 {
    (f64::from(candidate.logit) - f64::from(best.logit)) / temperature
}

pub fn total_weight(candidates: &[Candidate], best: Candidate, temperature: f64) -> u64 {
    candidates.iter().map(|candidate| weight(candidate, best, temperature)).sum()
}

pub enum Survivors {
    /// At least one token, in any order.
    Listed(Vec<Candidate>),
    All,
}

impl Survivors {
    /// Returns the candidates, with minus infinity as the logit of those that truncation has removed.
    pub fn truncate(&self, candidates: impl Iterator<Item = Candidate>) -> impl Iterator<Item = Candidate> {
        let kept = LazyCell::new(move || match self {
            Self::Listed(listed) => Some(FxHashSet::from_iter(listed.iter().map(|candidate| candidate.id))),
            Self::All => None,
        });
        candidates.map(move |candidate| match &*kept {
            Some(kept) if !kept.contains(&candidate.id) => Candidate { logit: f32::NEG_INFINITY, ..candidate },
            _ => candidate,
        })
    }
}
