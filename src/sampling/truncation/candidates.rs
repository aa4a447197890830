//! The shrinking set of candidate tokens, with a method for each stage that cuts it. No stage sorts the set.

use std::cmp::Ordering;
use std::f64::consts::LN_2;

use super::survivors::{scaled_gap, total_weight};
use super::truncated::{Cut, Kept};
use super::{Survivors, Truncated, UNIT_WEIGHT};
use crate::backend::Candidate;
use crate::sampling::processed_logits::{ProcessedLogits, keep_top_k};
use crate::sampling::settings::MIN_TEMPERATURE;
use crate::sampling::stage::Stage;

pub struct Candidates<'a> {
    processed: &'a ProcessedLogits<'a>,
    kept: Kept,
    /// The top token of the set.
    best: Candidate,
    /// It is 1 until the temperature is applied.
    temperature: f64,
    /// The top logit at the time when the temperature was applied.
    pivot: f32,
    /// The latest cutoff whose tokens were counted, and their number.
    counted: Option<(f32, usize)>,
}

impl<'a> Candidates<'a> {
    pub fn all(processed: &'a ProcessedLogits<'a>, best: Candidate) -> Self {
        Self { processed, kept: Kept::AtLeast(f32::MIN), best, temperature: 1.0, pivot: best.logit, counted: None }
    }

    pub fn finish(mut self) -> Truncated {
        let survivors = if self.is_whole_row() { Survivors::All } else { Survivors::Listed(self.take_list()) };
        Truncated { survivors, best: self.best, temperature: self.temperature }
    }

    /// Describes the set as `stage` has left it. This reads the full row, but does not change the set's form.
    pub fn cut(&mut self, stage: Stage) -> Cut {
        if self.temperature < MIN_TEMPERATURE {
            return Cut::only(stage, self.best);
        }
        let mass = match &self.kept {
            Kept::Listed(listed) => self.total_weight(listed) as f64 / UNIT_WEIGHT,
            &Kept::AtLeast(cutoff) => self.processed.host_mass(self.best, self.temperature, cutoff),
        };
        let (kept, temperature, pivot) = (self.kept.clone(), self.temperature, self.pivot);
        let cut = Cut { stage, kept, count: self.count(), temperature, pivot, log_sum_exp: 0.0 };
        Cut { log_sum_exp: cut.scaled(self.best.logit) + libm::log(mass), ..cut }
    }

    fn count(&mut self) -> usize {
        match (&self.kept, self.counted) {
            (Kept::Listed(listed), _) => listed.len(),
            (&Kept::AtLeast(cutoff), Some((counted, count))) if counted == cutoff => count,
            (&Kept::AtLeast(cutoff), _) => {
                let count = self.processed.candidates().filter(|candidate| candidate.logit >= cutoff).count();
                self.counted.insert((cutoff, count)).1
            }
        }
    }

    /// With a `range`, the temperature is dynamic: it rises with the entropy, from `base - range` to `base + range`.
    pub fn set_temperature(&mut self, base: f64, range: f64, exponent: f64) {
        let count = if range > 0.0 { self.count() } else { 1 };
        let temperature = if count > 1 {
            let (mass, mean_gap) = self.moments();
            let relative_entropy = ((libm::log(mass) - mean_gap) / libm::log(count as f64)).clamp(0.0, 1.0);
            let lowest = (base - range).max(0.0);
            lowest + (base + range - lowest) * libm::pow(relative_entropy, exponent)
        } else {
            base
        };
        (self.temperature, self.pivot) = (temperature.max(f64::MIN_POSITIVE), self.best.logit);
        if temperature < MIN_TEMPERATURE {
            self.kept = Kept::Listed(vec![self.best]);
        }
    }

    /// This must be the first stage, since it reads the whole row.
    pub fn top_n_sigma(&mut self, deviations: f64) {
        // Logits are taken relative to the top logit, which keeps their squares small and the variance accurate.
        let gaps = self.processed.candidates().map(|candidate| f64::from(candidate.logit) - f64::from(self.best.logit));
        let (count, sum, squares) =
            gaps.fold((0.0, 0.0, 0.0), |(count, sum, squares), gap| (count + 1.0, sum + gap, squares + gap * gap));
        let variance: f64 = squares / count - (sum / count) * (sum / count);
        self.keep_at_least(self.cutoff(-deviations * variance.max(0.0).sqrt()));
    }

    pub fn top_k(&mut self, count: usize) {
        match &mut self.kept {
            Kept::Listed(listed) => keep_top_k(listed, count),
            &mut Kept::AtLeast(cutoff) => {
                self.kept = Kept::Listed(self.processed.top_k(count));
                self.keep_at_least(cutoff);
            }
        }
    }

    /// Locally typical sampling (Meister et al., arXiv 2202.00666) keeps the tokens whose surprise is nearest to the
    /// entropy, until their probabilities pass `share`. That distance equals the distance from the mean logit.
    pub fn typical_p(&mut self, share: f64) {
        let (mass, mean_gap) = self.moments();
        // Tokens below this cutoff come after the top token in the order, and after all that have any real weight.
        self.keep_at_least(self.negligible_for(share).min(self.cutoff(2.0 * self.temperature * mean_gap).next_down()));
        let (best, temperature, mut listed) = (self.best, self.temperature, self.take_list());
        let distance = |candidate: &Candidate| (scaled_gap(candidate, best, temperature) - mean_gap).abs();
        let order = |a: &Candidate, b: &Candidate| distance(a).total_cmp(&distance(b)).then(a.id.cmp(&b.id));
        self.keep_prefix(&mut listed, target_weight(share, mass) + 1, order);
        self.set_list(listed);
    }

    /// The result may omit tokens that `later_min_p` would drop anyway.
    pub fn top_p(&mut self, share: f64, later_min_p: f64) {
        let (mut listed, target) = match &self.kept {
            Kept::Listed(listed) => {
                let target = target_weight(share, self.total_weight(listed) as f64 / UNIT_WEIGHT);
                (self.take_list(), target)
            }
            &Kept::AtLeast(cutoff) => {
                let target = target_weight(share, self.processed.mass(self.best, self.temperature, cutoff));
                let cutoff = cutoff.max(self.ratio_cutoff(later_min_p)).max(self.negligible_for(share));
                (self.list_nucleus(cutoff, target), target)
            }
        };
        self.keep_prefix(&mut listed, target, Candidate::rank);
        self.kept = Kept::Listed(listed);
    }

    pub fn min_p(&mut self, ratio: f64) {
        if ratio > 0.0 {
            self.keep_at_least(self.ratio_cutoff(ratio));
        }
    }

    /// Keeps the probabilities of at least `factor` times the square of the top token's.
    pub fn top_a(&mut self, factor: f64) {
        let (mass, _) = self.moments();
        self.min_p((factor / mass).min(1.0));
    }

    /// XTC (exclude top choices) removes the tokens whose probability is at least `threshold`, except the least likely
    /// of them.
    pub fn xtc(&mut self, threshold: f64) {
        let (mass, _) = self.moments();
        let cutoff = self.ratio_cutoff(threshold * mass);
        let by_logit = |a: &Candidate, b: &Candidate| (a.logit + 0.0).total_cmp(&(b.logit + 0.0)).then(a.id.cmp(&b.id));
        let mut listed = self.take_list();
        let spared = listed.iter().copied().filter(|candidate| candidate.logit >= cutoff).min_by(by_logit);
        listed.retain(|candidate| candidate.logit < cutoff || Some(*candidate) == spared);
        self.set_list(listed);
    }

    /// Mirostat keeps the tokens whose surprise is at most `bits`, or else the top token.
    pub fn mirostat(&mut self, bits: f64) {
        let (mass, _) = self.moments();
        let gap = libm::log(mass) - bits * LN_2;
        self.keep_at_least(self.cutoff(self.temperature * gap.min(0.0)));
        self.kept = Kept::Listed(if gap > 0.0 { vec![self.best] } else { self.take_list() });
    }

    fn is_whole_row(&self) -> bool {
        matches!(self.kept, Kept::AtLeast(f32::MIN))
    }

    /// The caller must set `kept` again.
    fn take_list(&mut self) -> Vec<Candidate> {
        match &mut self.kept {
            Kept::Listed(listed) => std::mem::take(listed),
            Kept::AtLeast(cutoff) => self.processed.at_least(*cutoff),
        }
    }

    /// For a stage that may have removed the top token.
    fn set_list(&mut self, listed: Vec<Candidate>) {
        self.best = listed.iter().copied().min_by(Candidate::rank).expect("every stage keeps a token");
        self.kept = Kept::Listed(listed);
    }

    fn keep_at_least(&mut self, cutoff: f32) {
        match &mut self.kept {
            Kept::AtLeast(current) => *current = current.max(cutoff),
            Kept::Listed(listed) => listed.retain(|candidate| candidate.logit >= cutoff),
        }
    }

    /// The smallest finite f32 that is at least the top logit plus `gap`.
    fn cutoff(&self, gap: f64) -> f32 {
        let exact = f64::from(self.best.logit) + gap;
        let rounded = exact as f32;
        if f64::from(rounded) < exact { rounded.next_up() } else { rounded.max(f32::MIN) }
    }

    /// The lowest logit whose probability is at least `ratio` times the top token's.
    fn ratio_cutoff(&self, ratio: f64) -> f32 {
        self.cutoff(self.temperature * libm::log(ratio))
    }

    /// Even four million tokens below this logit would together weigh less than what a cut to `share` drops.
    fn negligible_for(&self, share: f64) -> f32 {
        self.ratio_cutoff((1.0 - share) / 4e6)
    }

    fn total_weight(&self, candidates: &[Candidate]) -> u64 {
        total_weight(candidates, self.best, self.temperature)
    }

    /// Returns the softmax denominator, in which the top token counts 1, and the expected [`scaled_gap`].
    fn moments(&mut self) -> (f64, f64) {
        if self.is_whole_row() {
            let (mass, weighted_gap) = self.processed.tempered_sums(self.best, self.temperature);
            return (mass, weighted_gap / mass);
        }
        let listed = self.take_list();
        let terms = listed.iter().map(|candidate| {
            let gap = scaled_gap(candidate, self.best, self.temperature);
            let weight = libm::exp(gap) * UNIT_WEIGHT;
            (weight.round() as u64, (weight * -gap).round() as u64)
        });
        let (mass, weighted_distance) = terms.fold((0, 0), |sums, term| (sums.0 + term.0, sums.1 + term.1));
        self.kept = Kept::Listed(listed);
        (mass as f64 / UNIT_WEIGHT, -(weighted_distance as f64) / mass as f64)
    }

    /// Lists the top tokens down to `cutoff`, or fewer of them if those still weigh at least `target`.
    fn list_nucleus(&self, cutoff: f32, target: u64) -> Vec<Candidate> {
        let ProcessedLogits { exact_top, is_complete, .. } = self.processed;
        let listed: Vec<_> = exact_top.iter().copied().take_while(|candidate| candidate.logit >= cutoff).collect();
        if !is_complete && listed.len() == exact_top.len() && self.total_weight(&listed) < target {
            return self.processed.at_least(self.raise_cutoff(cutoff, target));
        }
        listed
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

    /// Keeps the shortest prefix in `order` whose weights reach `target`. Each round partitions the undecided range at
    /// its median, as quickselect does.
    fn keep_prefix(
        &self,
        candidates: &mut Vec<Candidate>,
        mut target: u64,
        order: impl Fn(&Candidate, &Candidate) -> Ordering,
    ) {
        let mut undecided = 0..candidates.len();
        while undecided.len() > 1 {
            let half = undecided.len() / 2;
            let (earlier, ..) = candidates[undecided.clone()].select_nth_unstable_by(half, &order);
            let weight = self.total_weight(earlier);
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

/// The weight of a `share` of `mass`. It is never 0.
fn target_weight(share: f64, mass: f64) -> u64 {
    ((share * (mass * UNIT_WEIGHT)).round() as u64).max(1)
}
