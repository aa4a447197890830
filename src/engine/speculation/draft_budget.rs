//! Decides how many draft tokens are worth verifying, from the acceptance rate and the size of the step.

use crate::backend::DeviceProfile;

/// Drafting must be expected to give at least this speedup, since the cost model is rough.
const MIN_SPEEDUP: f64 = 1.08;
/// The acceptance rate that is assumed without data, and the number of trials that this prior counts for.
const PRIOR_ACCEPTANCE: f64 = 0.8;
const PRIOR_TRIALS: f64 = 3.0;
/// The decay of a sequence's counts after a step with drafts.
const SEQUENCE_DECAY: f64 = 0.85;
/// Its decay after a step without drafts. This is what makes a sequence try drafting again.
const SEQUENCE_IDLE_DECAY: f64 = 0.98;
/// The same two decays for the counts of all sequences together.
const OVERALL_DECAY: f64 = 0.98;
const OVERALL_IDLE_DECAY: f64 = 0.998;

/// Decayed counts of draft tokens. Drafts after a rejected one do not count as tried.
#[derive(Clone, Copy, Default)]
pub struct AcceptanceStats {
    accepted: f64,
    tried: f64,
}

impl AcceptanceStats {
    fn add(&mut self, accepted: usize, tried: usize, decay: f64) {
        *self = Self { accepted: self.accepted * decay + accepted as f64, tried: self.tried * decay + tried as f64 };
    }

    fn rate(self, prior: f64) -> f64 {
        (self.accepted + prior * PRIOR_TRIALS) / (self.tried + PRIOR_TRIALS)
    }
}

/// How the weights that a step reads grow with its tokens, because they choose different experts. The default is that
/// of a dense model.
#[derive(Clone, Copy, Default)]
pub struct ExpertReads {
    /// The parameters of all routed experts, relative to all that a step of one token reads.
    pub total: f64,
    /// The fraction of the routed experts that one token chooses.
    pub chosen: f64,
}

impl ExpertReads {
    /// The weights that a step reads, relative to a step of one token, if its tokens choose their experts at random.
    fn relative(self, tokens: usize) -> f64 {
        1.0 + self.total * (1.0 - self.chosen - libm::pow(1.0 - self.chosen, tokens as f64))
    }
}

pub struct DraftBudget {
    experts: ExpertReads,
    draft_cost: f64,
    memory_bound_tokens: f64,
    overall: AcceptanceStats,
}

impl DraftBudget {
    pub fn new(draft_cost: f64, device: DeviceProfile, experts: ExpertReads) -> Self {
        Self {
            experts,
            draft_cost,
            memory_bound_tokens: device.memory_bound_tokens,
            overall: AcceptanceStats::default(),
        }
    }

    pub fn record_step(&mut self, sequence: &mut AcceptanceStats, accepted: usize, was_rejected: bool) {
        match accepted + usize::from(was_rejected) {
            0 => sequence.add(0, 0, SEQUENCE_IDLE_DECAY),
            tried => {
                sequence.add(accepted, tried, SEQUENCE_DECAY);
                self.overall.add(accepted, tried, OVERALL_DECAY);
            }
        }
    }

    /// The estimated time of a step with this many rows, relative to the time to read the weights for one token.
    fn step_time(&self, rows: usize) -> f64 {
        libm::hypot(rows as f64 / self.memory_bound_tokens, self.experts.relative(rows))
    }

    /// The estimated time of a round of drafting for this many sequences. A drafter does not read the target's experts.
    fn round_time(&self, rows: usize) -> f64 {
        if rows == 0 { 0.0 } else { self.draft_cost * libm::hypot(rows as f64 / self.memory_bound_tokens, 1.0) }
    }

    /// Returns the number of drafts for each sequence, given its statistics and its maximum, in a step that has `rows`
    /// without drafts. Drafts are added in order of their chance of acceptance, and the total with the highest expected
    /// tokens per time is taken.
    pub fn allocate(&mut self, sequences: &[(AcceptanceStats, usize)], rows: usize) -> Vec<usize> {
        self.overall.add(0, 0, OVERALL_IDLE_DECAY);
        let mut drafts = Vec::new();
        for (sequence, &(acceptance, max_drafts)) in sequences.iter().enumerate() {
            let rate = acceptance.rate(self.overall.rate(PRIOR_ACCEPTANCE));
            drafts.extend((0..max_drafts).map(|round| (libm::pow(rate, (round + 1) as f64), sequence, round)));
        }
        drafts.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut tokens, mut drafting, mut rounds) = (rows as f64, 0.0, Vec::new());
        let (mut best_speed, mut best_count) = (MIN_SPEEDUP * tokens / self.step_time(rows), 0);
        for (&(chance, _, round), count) in drafts.iter().zip(1..) {
            rounds.resize(rounds.len().max(round + 1), 0);
            rounds[round] += 1;
            tokens += chance;
            drafting += self.round_time(rounds[round]) - self.round_time(rounds[round] - 1);
            let speed = tokens / (self.step_time(rows + count) + drafting);
            if speed > best_speed {
                (best_speed, best_count) = (speed, count);
            }
        }
        let mut counts = vec![0; sequences.len()];
        drafts[..best_count].iter().for_each(|&(_, sequence, _)| counts[sequence] += 1);
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mixture_of_experts_needs_better_drafts() {
        // A token reads 8 of 128 experts, which are 60% of its weights, so a second token adds 56%.
        let experts = ExpertReads { total: 0.6 * 16.0, chosen: 1.0 / 16.0 };
        assert_eq!([1, 2].map(|tokens| (100.0 * experts.relative(tokens)).round()), [100.0, 156.0]);
        let half_accepted = AcceptanceStats { accepted: 500.0, tried: 1000.0 };
        let drafts = |experts| DraftBudget::new(0.0, DeviceProfile::CPU, experts).allocate(&[(half_accepted, 4)], 1)[0];
        assert!(drafts(ExpertReads::default()) > 1 && drafts(experts) == 0);
    }

    #[test]
    fn drafts_back_off_when_they_fail_or_the_step_is_full_and_come_back_later() {
        let (mut budget, mut sequence) =
            (DraftBudget::new(0.3, DeviceProfile::CPU, ExpertReads::default()), AcceptanceStats::default());
        (0..20).for_each(|_| budget.record_step(&mut sequence, 4, false));
        assert_eq!(budget.allocate(&[(sequence, 4)], 1), [4]);
        assert_eq!(budget.allocate(&[(sequence, 4); 32], 32), [0; 32]);
        assert_eq!(budget.allocate(&[(sequence, 4), (sequence, 0)], 500), [0, 0]);
        (0..200).for_each(|_| budget.record_step(&mut sequence, 0, true));
        let mut idle_steps = std::iter::repeat_with(|| {
            budget.record_step(&mut sequence, 0, false);
            budget.allocate(&[(sequence, 4)], 1)[0]
        });
        assert!(idle_steps.by_ref().take(100).all(|count| count == 0) && idle_steps.take(5000).any(|count| count > 0));
    }
}
