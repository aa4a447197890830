//! Limits the prefill tokens in a step, so that a long prompt does not stall the decoding sequences (`--max-stall`).
//! The limit comes from the measured time of earlier steps.

use std::time::Duration;

/// The smallest prefill chunk. A smaller one would save almost no time.
const MIN_PREFILL_TOKENS: usize = 16;
/// Decoding slows down as contexts grow, so the baseline is measured again after this many steps with prefill.
const MAX_AGE: usize = 32;
/// The baseline is kept for at least this many steps. Otherwise a changing number of decoding sequences would leave no
/// step for prefill.
const MIN_AGE: usize = 3;

/// The measured time of a step that only decodes.
#[derive(Clone, Copy)]
struct Baseline {
    num_decoding: usize,
    time: Duration,
    /// The number of steps since the measurement.
    age: usize,
}

#[derive(Default)]
pub struct PrefillBudget {
    /// A step with prefill may take this many times as long as one that only decodes. 0 is no limit.
    pub factor: u32,
    baseline: Option<Baseline>,
    /// The time that each prefill token added to the last step that had at least [`MIN_PREFILL_TOKENS`].
    per_token: Option<Duration>,
}

impl PrefillBudget {
    fn decode_time(&self, num_decoding: usize) -> Option<Duration> {
        let is_similar =
            |known: &Baseline| 2 * known.num_decoding.max(num_decoding) <= 3 * known.num_decoding.min(num_decoding);
        let is_valid = |known: &Baseline| known.age < MIN_AGE || (known.age < MAX_AGE && is_similar(known));
        self.baseline.filter(is_valid).map(|known| known.time)
    }

    /// The maximum of prefill tokens for a step with this many decoding sequences. It is 0 if the baseline must be
    /// measured first.
    pub fn prefill_tokens(&self, num_decoding: usize) -> usize {
        if num_decoding == 0 || self.factor == 0 {
            return usize::MAX;
        }
        let Some(decode_time) = self.decode_time(num_decoding) else { return 0 };
        let spare = decode_time.saturating_mul(self.factor - 1);
        self.per_token.map_or(0, |per_token| spare.div_duration_f64(per_token) as usize).max(MIN_PREFILL_TOKENS)
    }

    pub fn record_step(&mut self, num_decoding: usize, prefill_tokens: usize, time: Duration) {
        if prefill_tokens >= MIN_PREFILL_TOKENS {
            // The lower bound keeps noise in the baseline from making prefill look free.
            let added = time.saturating_sub(self.decode_time(num_decoding).unwrap_or_default()).max(time / 4);
            self.per_token = Some(added / prefill_tokens as u32);
        }
        self.baseline = match (num_decoding, prefill_tokens) {
            (0, _) => None,
            (_, 0) => Some(Baseline { num_decoding, time, age: 0 }),
            _ => self.baseline.map(|known| Baseline { age: known.age + 1, ..known }),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the longest step in ms and the number of steps. A decoding sequence takes 20 ms, and a prefill token 2
    /// to 6.
    fn run_prefill(budget: &mut PrefillBudget, num_decoding: usize) -> (usize, usize) {
        let (mut position, mut longest, mut steps) = (0, 0, 0);
        while position < 4096 {
            let tokens = budget.prefill_tokens(num_decoding).min(512);
            let millis = 20 * num_decoding + tokens * (2000 + position) / 1000;
            budget.record_step(num_decoding, tokens, Duration::from_millis(millis as u64));
            (position, longest, steps) = (position + tokens, longest.max(millis), steps + 1);
        }
        (longest, steps)
    }

    #[test]
    fn a_prompt_fills_steps_up_to_the_factor_however_many_sequences_decode() {
        let mut budget = PrefillBudget { factor: 6, ..PrefillBudget::default() };
        assert_eq!(budget.prefill_tokens(0), usize::MAX);
        // The prefill takes 16.6 s: 83 steps of 240 ms beside 2 decoding sequences, or 11 steps of 1,920 ms beside 16.
        let (longest, steps) = run_prefill(&mut budget, 2);
        assert!((220..260).contains(&longest) && steps < 95, "{longest} {steps}");
        let (longest, steps) = run_prefill(&mut budget, 16);
        assert!((1800..2400).contains(&longest) && steps < 18, "{longest} {steps}");
    }

    #[test]
    fn prompts_get_most_steps_while_the_number_of_decoding_sequences_jumps() {
        let mut budget = PrefillBudget { factor: 6, ..PrefillBudget::default() };
        let step = |&num_decoding: &usize| {
            let tokens = budget.prefill_tokens(num_decoding);
            budget.record_step(num_decoding, tokens, Duration::from_millis((20 * num_decoding + tokens) as u64));
            tokens
        };
        assert!([2, 9].repeat(20).iter().map(step).filter(|&tokens| tokens > 0).count() >= 30);
    }
}
