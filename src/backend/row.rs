//! A row of logits, and the reductions that spare the sampling pipeline from reading all of it.

use std::cmp::Ordering;

use super::cpu::{Isa, reduce};

/// A token and its logit, which is never NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub id: u32,
    pub logit: f32,
}

impl Candidate {
    /// The one order of tokens: higher logits first, and among equals the lower id.
    pub fn rank(&self, other: &Self) -> Ordering {
        other.logit.partial_cmp(&self.logit).unwrap_or(Ordering::Equal).then(self.id.cmp(&other.id))
    }
}

/// A row's distribution at temperature 1.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub log_sum_exp: f64,
    /// In nats.
    pub entropy: f64,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    logits: &'a [f32],
    isa: Isa,
}

impl<'a> Row<'a> {
    pub fn new(logits: &'a [f32], isa: Isa) -> Self {
        Self { logits, isa }
    }

    /// Another row that is reduced by the same kernels.
    pub fn with_logits<'b>(&self, logits: &'b [f32]) -> Row<'b> {
        Row::new(logits, self.isa)
    }

    pub fn whole(&self) -> &'a [f32] {
        self.logits
    }

    pub fn logit(&self, id: u32) -> f32 {
        self.logits[id as usize]
    }

    /// The best `width` tokens in order, without those at minus infinity. `None` if the row holds NaN or plus infinity.
    pub fn shortlist(&self, width: usize) -> Option<Vec<Candidate>> {
        reduce::shortlist(self.isa, self.logits, width)
    }

    /// `best` is the row's largest logit.
    pub fn summary(&self, best: f32) -> Summary {
        let (mass, weighted_gap) = reduce::exp_sums(self.isa, self.logits, best, 1.0, f32::MIN);
        Summary { log_sum_exp: f64::from(best) + mass.ln(), entropy: mass.ln() - weighted_gap / mass }
    }

    /// The sum of `exp((logit - best) / temperature)` over the logits that reach `floor`.
    pub fn mass(&self, best: f32, temperature: f32, floor: f32) -> f64 {
        reduce::exp_sums(self.isa, self.logits, best, temperature.recip(), floor).0
    }
}
