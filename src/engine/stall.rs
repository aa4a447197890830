//! Keeps a long prompt from stalling the streams that are decoding, by timing steps.

use std::time::Duration;

/// Fewer prompt tokens than this take hardly less time.
const LEAST_TOKENS: usize = 16;

#[derive(Default)]
pub struct StallGuard {
    /// How many usual steps one with prompt tokens may last. 0 is any number.
    pub factor: u32,
    /// The latest step of the present streams alone.
    usual: Option<Duration>,
    /// What a prompt token took last, counting all else in its step.
    per_token: Option<Duration>,
}

impl StallGuard {
    /// The most prompt tokens for a step in which streams are decoding.
    pub fn prompt_tokens(&self) -> usize {
        let Some(usual) = self.usual.filter(|_| self.factor > 0) else { return usize::MAX };
        let affordable = self.per_token.map_or(0.0, |per_token| (usual * self.factor).div_duration_f64(per_token));
        (affordable as usize).max(LEAST_TOKENS)
    }

    pub fn learn(&mut self, streams: usize, prompt_tokens: usize, time: Duration) {
        if streams == 0 || prompt_tokens == 0 {
            self.usual = (streams > 0).then_some(time);
        }
        if prompt_tokens >= LEAST_TOKENS {
            self.per_token = Some(time / prompt_tokens as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_fills_steps_up_to_the_factor_as_its_tokens_grow_dearer() {
        let mut guard = StallGuard { factor: 6, ..StallGuard::default() };
        assert_eq!(guard.prompt_tokens(), usize::MAX);
        guard.learn(2, 0, Duration::from_millis(40));
        let (mut position, mut longest) = (0, 0);
        while position < 4096 {
            let tokens = guard.prompt_tokens();
            let millis = 40 + tokens * (2000 + position) / 1000;
            guard.learn(2, tokens, Duration::from_millis(millis as u64));
            (position, longest) = (position + tokens, longest.max(millis));
        }
        assert!((220..260).contains(&longest), "{longest}");
        guard.learn(0, 100, Duration::from_millis(300));
        assert_eq!(guard.prompt_tokens(), usize::MAX);
    }
}
