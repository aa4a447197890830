//! Keeps a long prompt from stalling the streams that are decoding, by timing steps.

use std::time::Duration;

/// Fewer prompt tokens than this take hardly less time.
const LEAST_TOKENS: usize = 16;
/// The streams' contexts grow, so their time is measured again after so many steps with prompts.
const MAX_AGE: usize = 32;
/// It is not measured again before so many, or a changing number of streams would leave no step for prompts.
const MIN_AGE: usize = 3;

/// The time of a step that only decodes.
#[derive(Clone, Copy)]
struct Baseline {
    streams: usize,
    time: Duration,
    /// The steps since it was measured.
    age: usize,
}

#[derive(Default)]
pub struct PrefillBudget {
    /// How many usual steps one with prompt tokens may last. 0 is any number.
    pub factor: u32,
    baseline: Option<Baseline>,
    /// What a prompt token added to its step last time.
    per_token: Option<Duration>,
}

impl PrefillBudget {
    fn usual_time(&self, streams: usize) -> Option<Duration> {
        let is_alike = |known: &Baseline| 2 * known.streams.max(streams) <= 3 * known.streams.min(streams);
        let is_valid = |known: &Baseline| known.age < MIN_AGE || (known.age < MAX_AGE && is_alike(known));
        self.baseline.filter(is_valid).map(|known| known.time)
    }

    /// The most prompt tokens for a step with so many decoding sequences. It is 0 when their time must be measured
    /// first.
    pub fn prompt_tokens(&self, streams: usize) -> usize {
        if streams == 0 || self.factor == 0 {
            return usize::MAX;
        }
        let Some(usual) = self.usual_time(streams) else { return 0 };
        let spare = usual.saturating_mul(self.factor - 1);
        self.per_token.map_or(0, |per_token| spare.div_duration_f64(per_token) as usize).max(LEAST_TOKENS)
    }

    pub fn learn(&mut self, streams: usize, prompt_tokens: usize, time: Duration) {
        if prompt_tokens >= LEAST_TOKENS {
            // Noise in the baseline must not make prompts look free.
            let added = time.saturating_sub(self.usual_time(streams).unwrap_or_default()).max(time / 4);
            self.per_token = Some(added / prompt_tokens as u32);
        }
        self.baseline = match (streams, prompt_tokens) {
            (0, _) => None,
            (_, 0) => Some(Baseline { streams, time, age: 0 }),
            _ => self.baseline.map(|known| Baseline { age: known.age + 1, ..known }),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest step in milliseconds and the number of steps, if a stream takes 20 and a prompt token 2 to 6.
    fn read_prompt(guard: &mut PrefillBudget, streams: usize) -> (usize, usize) {
        let (mut position, mut longest, mut steps) = (0, 0, 0);
        while position < 4096 {
            let tokens = guard.prompt_tokens(streams).min(512);
            let millis = 20 * streams + tokens * (2000 + position) / 1000;
            guard.learn(streams, tokens, Duration::from_millis(millis as u64));
            (position, longest, steps) = (position + tokens, longest.max(millis), steps + 1);
        }
        (longest, steps)
    }

    #[test]
    fn a_prompt_fills_steps_up_to_the_factor_however_the_streams_arrived() {
        let mut guard = PrefillBudget { factor: 6, ..PrefillBudget::default() };
        assert_eq!(guard.prompt_tokens(0), usize::MAX);
        // The prompt's 16.6 seconds fill 83 steps of 240 ms beside 2 streams, and 11 of 1,920 ms beside 16.
        let (longest, steps) = read_prompt(&mut guard, 2);
        assert!((220..260).contains(&longest) && steps < 95, "{longest} {steps}");
        let (longest, steps) = read_prompt(&mut guard, 16);
        assert!((1800..2400).contains(&longest) && steps < 18, "{longest} {steps}");
    }

    #[test]
    fn prompts_get_most_steps_while_the_number_of_streams_jumps() {
        let mut guard = PrefillBudget { factor: 6, ..PrefillBudget::default() };
        let step = |&streams: &usize| {
            let tokens = guard.prompt_tokens(streams);
            guard.learn(streams, tokens, Duration::from_millis((20 * streams + tokens) as u64));
            tokens
        };
        assert!([2, 9].repeat(20).iter().map(step).filter(|&tokens| tokens > 0).count() >= 30);
    }
}
