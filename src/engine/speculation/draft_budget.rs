//! Decides how many drafts are worth verifying, from how often they were right and how full the step is.

use crate::backend::DeviceProfile;

/// Drafting must promise this much more speed, since the costs are rough.
const LEAST_GAIN: f64 = 1.08;
/// What is expected before anything is known, and how many trials that counts for.
const HOPE: f64 = 0.8;
const PRIOR_TRIALS: f64 = 3.0;
/// The share of their weight that past trials keep: after a stream's step with drafts, after one without, and the same
/// for the trials of all streams. Forgetting is what makes a stream try again.
const KEPT_WITH_DRAFTS: f64 = 0.85;
const KEPT_WITHOUT_DRAFTS: f64 = 0.98;
const ALL_KEPT_WITH_DRAFTS: f64 = 0.98;
const ALL_KEPT_WITHOUT_DRAFTS: f64 = 0.998;

/// Recent drafts. Those after a rejected one were never tried.
#[derive(Clone, Copy, Default)]
pub struct Acceptance {
    accepted: f64,
    tried: f64,
}

impl Acceptance {
    fn add(&mut self, accepted: usize, tried: usize, kept: f64) {
        *self = Self { accepted: self.accepted * kept + accepted as f64, tried: self.tried * kept + tried as f64 };
    }

    fn rate(self, prior: f64) -> f64 {
        (self.accepted + prior * PRIOR_TRIALS) / (self.tried + PRIOR_TRIALS)
    }
}

pub struct DraftBudget {
    draft_cost: f64,
    memory_bound_tokens: f64,
    all: Acceptance,
}

impl DraftBudget {
    pub fn new(draft_cost: f64, device: DeviceProfile) -> Self {
        Self { draft_cost, memory_bound_tokens: device.memory_bound_tokens, all: Acceptance::default() }
    }

    pub fn learn(&mut self, stream: &mut Acceptance, accepted: usize, was_rejected: bool) {
        match accepted + usize::from(was_rejected) {
            0 => stream.add(0, 0, KEPT_WITHOUT_DRAFTS),
            tried => {
                stream.add(accepted, tried, KEPT_WITH_DRAFTS);
                self.all.add(accepted, tried, ALL_KEPT_WITH_DRAFTS);
            }
        }
    }

    /// The time of a step with so many rows, where reading the weights takes 1.
    fn time(&self, rows: usize) -> f64 {
        (rows as f64 / self.memory_bound_tokens).hypot(1.0)
    }

    /// How many drafts each stream gets, of the most that it can take, in a step that has `rows` anyway. Drafts are
    /// added from the likeliest down, and the count with the most tokens for its time wins.
    pub fn divide(&mut self, streams: &[(Acceptance, usize)], rows: usize) -> Vec<usize> {
        self.all.add(0, 0, ALL_KEPT_WITHOUT_DRAFTS);
        let mut drafts = Vec::new();
        for (stream, &(acceptance, most)) in streams.iter().enumerate() {
            let rate = acceptance.rate(self.all.rate(HOPE));
            drafts.extend((0..most).map(|round| (rate.powi(round as i32 + 1), stream, round)));
        }
        drafts.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut tokens, mut drafting, mut rounds) = (rows as f64, 0.0, Vec::new());
        let (mut best_speed, mut best_count) = (LEAST_GAIN * tokens / self.time(rows), 0);
        for (&(chance, _, round), count) in drafts.iter().zip(1..) {
            rounds.resize(rounds.len().max(round + 1), 0);
            rounds[round] += 1;
            let before = if rounds[round] > 1 { self.time(rounds[round] - 1) } else { 0.0 };
            (tokens, drafting) = (tokens + chance, drafting + self.draft_cost * (self.time(rounds[round]) - before));
            let speed = tokens / (self.time(rows + count) + drafting);
            if speed > best_speed {
                (best_speed, best_count) = (speed, count);
            }
        }
        let mut counts = vec![0; streams.len()];
        drafts[..best_count].iter().for_each(|&(_, stream, _)| counts[stream] += 1);
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_back_off_when_they_fail_or_the_step_is_full_and_come_back_later() {
        let (mut budget, mut stream) = (DraftBudget::new(0.3, DeviceProfile::CPU), Acceptance::default());
        (0..20).for_each(|_| budget.learn(&mut stream, 4, false));
        assert_eq!(budget.divide(&[(stream, 4)], 1), [4]);
        assert_eq!(budget.divide(&[(stream, 4); 32], 32), [0; 32]);
        assert_eq!(budget.divide(&[(stream, 4), (stream, 0)], 500), [0, 0]);
        (0..200).for_each(|_| budget.learn(&mut stream, 0, true));
        let mut idle_steps = std::iter::repeat_with(|| {
            budget.learn(&mut stream, 0, false);
            budget.divide(&[(stream, 4)], 1)[0]
        });
        assert!(idle_steps.by_ref().take(100).all(|count| count == 0) && idle_steps.take(5000).any(|count| count > 0));
    }
}
