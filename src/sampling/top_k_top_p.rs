//! Truncation: top-n-sigma, top-k, top-p (nucleus sampling) and min-p, in that order. Each stage keeps the top tokens
//! of those that the previous stage kept.

use super::processed_logits::ProcessedLogits;
use super::settings::Settings;
use crate::backend::Candidate;

/// The weight of the top token. A weight is an unnormalised probability in fixed point, so that a sum of weights does
/// not depend on the order of its terms.
pub const UNIT_WEIGHT: f64 = (1u64 << 40) as f64;

pub fn weight(candidate: &Candidate, best: Candidate, temperature: f64) -> u64 {
    (libm::exp((f64::from(candidate.logit) - f64::from(best.logit)) / temperature) * UNIT_WEIGHT).round() as u64
}

/// The tokens that truncation keeps.
pub enum Survivors {
    /// At least one token, in any order.
    Listed(Vec<Candidate>),
    All,
}

impl Survivors {
    /// Returns the candidates, with minus infinity as the logit of those that truncation has removed.
    pub fn truncate(&self, candidates: impl Iterator<Item = Candidate>) -> impl Iterator<Item = Candidate> {
        // The survivors are the top tokens, so the last of them tells which these are.
        let last = if let Self::Listed(listed) = self { listed.iter().copied().max_by(Candidate::rank) } else { None };
        candidates.map(move |candidate| match last {
            Some(last) if candidate.rank(&last).is_gt() => Candidate { logit: f32::NEG_INFINITY, ..candidate },
            _ => candidate,
        })
    }
}

/// How many tokens remained after each stage. At a position that is not sampled, truncation leaves one token.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, schemars::JsonSchema)]
pub struct Remaining {
    pub constraints: usize,
    pub top_n_sigma: usize,
    pub top_k: usize,
    pub top_p: usize,
    pub min_p: usize,
}

pub struct Truncation<'a> {
    pub processed: &'a ProcessedLogits<'a>,
    pub settings: &'a Settings,
    pub temperature: f64,
    pub best: Candidate,
}

impl Truncation<'_> {
    /// Applies all stages. `count_remaining` also counts the tokens after each stage for a trace, which reads the full
    /// row but does not change the survivors.
    pub fn run(&self, count_remaining: bool) -> (Survivors, Option<Remaining>) {
        let Settings { top_p, min_p, .. } = *self.settings;
        let sigma_cutoff = self.sigma_cutoff();
        let min_p_cutoff = self.cutoff(self.temperature * libm::log(min_p));
        let mut kept = match self.settings.top_k() {
            Some(top_k) => {
                let mut kept = self.processed.top_k(top_k);
                kept.retain(|candidate| candidate.logit >= sigma_cutoff);
                if top_p < 1.0 {
                    let total = self.total_weight(&kept);
                    self.keep_top_p(&mut kept, self.target(total as f64));
                }
                Some(kept)
            }
            None if top_p < 1.0 => {
                Some(self.top_p_without_top_k(sigma_cutoff, if count_remaining { f32::MIN } else { min_p_cutoff }))
            }
            None => None,
        };
        let after_top_p = kept.as_ref().map(Vec::len);
        let cutoff = sigma_cutoff.max(min_p_cutoff);
        match &mut kept {
            Some(kept) => kept.retain(|candidate| candidate.logit >= cutoff),
            None if cutoff > f32::MIN => kept = Some(self.processed.at_least(cutoff)),
            None => {}
        }
        let counts = count_remaining.then(|| {
            let top_n_sigma = self.processed.candidates().filter(|candidate| candidate.logit >= sigma_cutoff).count();
            let top_k = top_n_sigma.min(self.settings.top_k().unwrap_or(usize::MAX));
            let top_p = after_top_p.unwrap_or(top_k);
            let min_p = kept.as_ref().map_or(top_p, Vec::len);
            Remaining { constraints: self.processed.mask.num_allowed, top_n_sigma, top_k, top_p, min_p }
        });
        (kept.map_or(Survivors::All, Survivors::Listed), counts)
    }

    /// The smallest finite f32 that is at least the top logit plus `gap`.
    fn cutoff(&self, gap: f64) -> f32 {
        let exact = f64::from(self.best.logit) + gap;
        let rounded = exact as f32;
        if f64::from(rounded) < exact { rounded.next_up() } else { rounded.max(f32::MIN) }
    }

    /// The lowest logit that top-n-sigma keeps.
    fn sigma_cutoff(&self) -> f32 {
        if self.settings.top_n_sigma == 0.0 {
            return f32::MIN;
        }
        // Logits are taken relative to the top logit, which keeps their squares small and the variance accurate.
        let gaps = self.processed.candidates().map(|candidate| f64::from(candidate.logit) - f64::from(self.best.logit));
        let (count, sum, squares) =
            gaps.fold((0.0, 0.0, 0.0), |(count, sum, squares), gap| (count + 1.0, sum + gap, squares + gap * gap));
        let variance: f64 = squares / count - (sum / count) * (sum / count);
        self.cutoff(-self.settings.top_n_sigma * variance.max(0.0).sqrt())
    }

    fn total_weight(&self, candidates: &[Candidate]) -> u64 {
        candidates.iter().map(|candidate| weight(candidate, self.best, self.temperature)).sum()
    }

    /// The weight that the tokens kept by top-p must reach.
    fn target(&self, total_weight: f64) -> u64 {
        ((self.settings.top_p * total_weight).round() as u64).max(1)
    }

    /// Applies top-p to all tokens whose logit is at least `cutoff`. The result may omit tokens below `later_cutoff`,
    /// which min-p would drop anyway.
    fn top_p_without_top_k(&self, cutoff: f32, later_cutoff: f32) -> Vec<Candidate> {
        let mass = self.processed.mass(self.best, self.temperature, cutoff);
        let target = self.target(mass * UNIT_WEIGHT);
        // Even four million tokens below this logit would together weigh less than the tail that top-p drops.
        let negligible = self.cutoff(self.temperature * libm::log((1.0 - self.settings.top_p) / 4e6));
        let cutoff = cutoff.max(later_cutoff).max(negligible);
        let ProcessedLogits { exact_top, is_complete, .. } = self.processed;
        let mut kept: Vec<_> = exact_top.iter().copied().take_while(|candidate| candidate.logit >= cutoff).collect();
        if !is_complete && kept.len() == exact_top.len() && self.total_weight(&kept) < target {
            kept = self.processed.at_least(self.raise_cutoff(cutoff, target));
        }
        self.keep_top_p(&mut kept, target);
        kept
    }

    /// Bisects for a higher cutoff above which the tokens still weigh at least `target`. A SIMD sum over the full row
    /// costs less than collecting and weighing a few thousand tokens.
    fn raise_cutoff(&self, mut cutoff: f32, target: u64) -> f32 {
        // This margin is far larger than the rounding error of the SIMD sum.
        const MARGIN: f64 = 1.001;
        let mut too_high = self.best.logit;
        for _ in 0..4 {
            let middle = cutoff.midpoint(too_high);
            if self.processed.mass(self.best, self.temperature, middle) * UNIT_WEIGHT > target as f64 * MARGIN {
                cutoff = middle;
            } else {
                too_high = middle;
            }
        }
        cutoff
    }

    /// Keeps the fewest top tokens whose weights reach `target`. Each round partitions the undecided range at its
    /// median, as quickselect does, so no sort is needed.
    fn keep_top_p(&self, candidates: &mut Vec<Candidate>, mut target: u64) {
        let mut undecided = 0..candidates.len();
        while undecided.len() > 1 {
            let half = undecided.len() / 2;
            let (better, ..) = candidates[undecided.clone()].select_nth_unstable_by(half, Candidate::rank);
            let weight = self.total_weight(better);
            if weight >= target {
                undecided.end = undecided.start + half;
            } else {
                target -= weight;
                undecided.start += half;
            }
        }
        candidates.truncate(undecided.end);
    }
}
