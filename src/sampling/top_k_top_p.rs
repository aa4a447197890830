//! Top-n-sigma, top-k, top-p and min-p, in that order. Each keeps a best-first prefix of what the last one left.

use super::processed_logits::Edited;
use super::settings::Settings;
use crate::backend::Candidate;

/// The best token's weight. Weights are integers, so that a sum does not depend on the order of its terms.
pub const UNIT_WEIGHT: f64 = (1u64 << 40) as f64;

pub fn weight(candidate: &Candidate, best: Candidate, temperature: f64) -> u64 {
    (((f64::from(candidate.logit) - f64::from(best.logit)) / temperature).exp() * UNIT_WEIGHT).round() as u64
}

pub enum Survivors {
    /// In any order, and never none.
    Listed(Vec<Candidate>),
    All,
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
    pub edited: &'a Edited<'a>,
    pub settings: &'a Settings,
    pub temperature: f64,
    pub best: Candidate,
}

impl Truncation<'_> {
    /// Counting reads the whole row, and changes no survivor.
    pub fn run(&self, count: bool) -> (Survivors, Option<Remaining>) {
        let Settings { top_p, min_p, .. } = *self.settings;
        let sigma_floor = self.sigma_floor();
        let min_p_floor = self.floor(self.temperature * min_p.ln());
        let mut listed = match self.settings.top_k() {
            Some(top_k) => {
                let mut listed = self.edited.best(top_k);
                listed.retain(|candidate| candidate.logit >= sigma_floor);
                if top_p < 1.0 {
                    let total = self.total_weight(&listed);
                    self.keep_nucleus(&mut listed, self.target(total as f64));
                }
                Some(listed)
            }
            None if top_p < 1.0 => Some(self.nucleus(sigma_floor, if count { f32::MIN } else { min_p_floor })),
            None => None,
        };
        let after_top_p = listed.as_ref().map(Vec::len);
        let floor = sigma_floor.max(min_p_floor);
        match &mut listed {
            Some(listed) => listed.retain(|candidate| candidate.logit >= floor),
            None if floor > f32::MIN => listed = Some(self.edited.at_least(floor)),
            None => {}
        }
        let counts = count.then(|| {
            let top_n_sigma = self.edited.candidates().filter(|candidate| candidate.logit >= sigma_floor).count();
            let top_k = top_n_sigma.min(self.settings.top_k().unwrap_or(usize::MAX));
            let top_p = after_top_p.unwrap_or(top_k);
            let min_p = listed.as_ref().map_or(top_p, Vec::len);
            Remaining { constraints: self.edited.mask.count, top_n_sigma, top_k, top_p, min_p }
        });
        (listed.map_or(Survivors::All, Survivors::Listed), counts)
    }

    /// The least finite logit that is at least `best + gap`.
    fn floor(&self, gap: f64) -> f32 {
        let exact = f64::from(self.best.logit) + gap;
        let rounded = exact as f32;
        if f64::from(rounded) < exact { rounded.next_up() } else { rounded.max(f32::MIN) }
    }

    fn sigma_floor(&self) -> f32 {
        if self.settings.top_n_sigma == 0.0 {
            return f32::MIN;
        }
        // Gaps from the best keep the squares small.
        let gaps = self.edited.candidates().map(|candidate| f64::from(candidate.logit) - f64::from(self.best.logit));
        let (count, sum, squares) =
            gaps.fold((0.0, 0.0, 0.0), |(count, sum, squares), gap| (count + 1.0, sum + gap, squares + gap * gap));
        let variance: f64 = squares / count - (sum / count) * (sum / count);
        self.floor(-self.settings.top_n_sigma * variance.max(0.0).sqrt())
    }

    fn total_weight(&self, candidates: &[Candidate]) -> u64 {
        candidates.iter().map(|candidate| weight(candidate, self.best, self.temperature)).sum()
    }

    fn target(&self, total_weight: f64) -> u64 {
        ((self.settings.top_p * total_weight).round() as u64).max(1)
    }

    /// Top-p over all that reach `floor`. The result may lack tokens below `later_floor`, which a later stage would
    /// drop.
    fn nucleus(&self, floor: f32, later_floor: f32) -> Vec<Candidate> {
        let mass = self.edited.mass(self.best, self.temperature, floor);
        let target = self.target(mass * UNIT_WEIGHT);
        // Four million tokens below this weight would together weigh less than what top-p leaves out.
        let negligible = self.floor(self.temperature * ((1.0 - self.settings.top_p) / 4e6).ln());
        let floor = floor.max(later_floor).max(negligible);
        let Edited { proven, is_complete, .. } = self.edited;
        let mut listed: Vec<_> = proven.iter().copied().take_while(|candidate| candidate.logit >= floor).collect();
        if !is_complete && listed.len() == proven.len() && self.total_weight(&listed) < target {
            listed = self.edited.at_least(self.raise_floor(floor, target));
        }
        self.keep_nucleus(&mut listed, target);
        listed
    }

    /// A higher floor above which the tokens still weigh `target`. A vector sum over the whole row costs less than
    /// listing and weighing a few thousand tokens.
    fn raise_floor(&self, mut floor: f32, target: u64) -> f32 {
        // Far more than the error of a vector sum.
        const MARGIN: f64 = 1.001;
        let mut too_high = self.best.logit;
        for _ in 0..4 {
            let middle = floor.midpoint(too_high);
            if self.edited.mass(self.best, self.temperature, middle) * UNIT_WEIGHT > target as f64 * MARGIN {
                floor = middle;
            } else {
                too_high = middle;
            }
        }
        floor
    }

    /// Keeps the fewest best tokens whose weights reach `target`. It halves the doubtful range, so it sorts nothing.
    fn keep_nucleus(&self, candidates: &mut Vec<Candidate>, mut target: u64) {
        let mut doubtful = 0..candidates.len();
        while doubtful.len() > 1 {
            let half = doubtful.len() / 2;
            let (better, ..) = candidates[doubtful.clone()].select_nth_unstable_by(half, Candidate::rank);
            let weight = self.total_weight(better);
            if weight >= target {
                doubtful.end = doubtful.start + half;
            } else {
                target -= weight;
                doubtful.start += half;
            }
        }
        candidates.truncate(doubtful.end);
    }
}
