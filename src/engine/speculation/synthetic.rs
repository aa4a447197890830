//! Synthetic acceptance, for benchmarks: a seeded random draw accepts draft tokens whatever they are, so the generated
//! text is invalid.

use crate::fields::{FieldError, Fields};
use crate::sampling::Sampler;

const RATE: &str = "synthetic_acceptance_rate";
const LENGTH: &str = "synthetic_acceptance_length";
const RATES: &str = "synthetic_acceptance_rates";
const METHOD: &str = "rejection_sample_method";
/// The smallest ratio of a draft token's acceptance probability to that of the previous draft token.
const MIN_DECAY: f64 = 0.85;

/// The probability that each draft token is accepted, given that all earlier ones were accepted.
#[derive(Clone, Debug)]
pub struct SyntheticAcceptance(Vec<f64>);

impl SyntheticAcceptance {
    pub fn take(fields: &mut Fields, num_drafts: usize) -> Result<Option<Self>, FieldError> {
        // `strict` and `probabilistic` are names in some versions of vLLM. Both mean ordinary verification here.
        let known = ["standard", "strict", "probabilistic", "synthetic"];
        let method = fields.take_if(METHOD, "standard or synthetic", |name: &String| known.contains(&name.as_str()))?;
        let rate = fields.take_in(RATE, 0.0..=1.0)?;
        let length = fields.take_in(LENGTH, 1.0..=num_drafts as f64 + 1.0)?;
        let is_valid = |rates: &Vec<f64>| {
            let are_fractions = rates.iter().all(|rate| (0.0..=1.0).contains(rate));
            rates.len() == num_drafts && are_fractions && rates.is_sorted_by(|a, b| a >= b)
        };
        let rates = fields.take_if(RATES, format!("{num_drafts} rates from 0 to 1 that do not increase"), is_valid)?;
        let mut given = (rate.map(|rate| (RATE, Self::from_mean_rate(rate, num_drafts))).into_iter())
            .chain(length.map(|length| (LENGTH, Self::from_mean_length(length, num_drafts))))
            .chain(rates.map(|rates| (RATES, Self::from_unconditional(rates))));
        match (method.as_deref() == Some("synthetic"), given.next(), given.next()) {
            (_, Some((first, _)), Some((second, _))) => Err(FieldError::new(second, format!("contradicts {first}"))),
            (true, None, _) => Err(FieldError::new(METHOD, format!("synthetic needs {RATE}, {LENGTH} or {RATES}"))),
            (false, Some((name, _)), _) => Err(FieldError::new(name, format!("needs {METHOD} to be synthetic"))),
            (_, only, _) => Ok(only.map(|(_, synthetic)| synthetic)),
        }
    }

    /// Converts rates that give, for each draft token, the probability that it and all earlier ones are accepted.
    fn from_unconditional(rates: Vec<f64>) -> Self {
        let previous = std::iter::once(&1.0).chain(&rates);
        let conditional = |(&rate, &previous): (&f64, &f64)| if rate > 0.0 { rate / previous } else { 0.0 };
        Self(rates.iter().zip(previous).map(conditional).collect())
    }

    /// Makes a step yield `length` tokens on average, and always the whole number just below or above that.
    fn from_mean_length(length: f64, num_drafts: usize) -> Self {
        Self::from_unconditional((1..=num_drafts).map(|nth| (length - nth as f64).clamp(0.0, 1.0)).collect())
    }

    /// Finds geometrically decaying probabilities that accept the fraction `mean_rate` of the draft tokens on average.
    fn from_mean_rate(mean_rate: f64, num_drafts: usize) -> Self {
        let geometric = |first: f64, decay: f64| {
            Self((0..num_drafts).map(|index| first * libm::pow(decay, index as f64)).collect())
        };
        if geometric(1.0, MIN_DECAY).mean() >= mean_rate {
            geometric(bisect(0.0, |first| geometric(first, MIN_DECAY).mean() >= mean_rate), MIN_DECAY)
        } else {
            geometric(1.0, bisect(MIN_DECAY, |decay| geometric(1.0, decay).mean() >= mean_rate))
        }
    }

    /// Returns the expected fraction of the draft tokens that is accepted.
    fn mean(&self) -> f64 {
        self.0.iter().rev().fold(0.0, |later, probability| probability * (1.0 + later)) / self.0.len() as f64
    }

    pub fn accepts(&self, draft: usize, sampler: &Sampler) -> bool {
        // No token has this id, so this draw is independent of the noise that samples the token.
        sampler.noise(0).uniform(u32::MAX) < self.0[draft]
    }
}

/// Returns the smallest value from `low` to 1 that satisfies `predicate`, which must be monotonic.
fn bisect(mut low: f64, predicate: impl Fn(f64) -> bool) -> f64 {
    let mut high = 1.0;
    for _ in 0..64 {
        let middle = (low + high) / 2.0;
        if predicate(middle) { high = middle } else { low = middle }
    }
    high
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_rate_gives_the_expected_probabilities() {
        for (mean_rate, first, decay) in
            [(0.5, 0.753853, 0.85), (0.9, 1.0, 0.920371f64), (0.0, 0.0, 0.85), (1.0, 1.0, 1.0)]
        {
            let probabilities = SyntheticAcceptance::from_mean_rate(mean_rate, 3).0;
            assert!(
                (0..3).all(|index| (probabilities[index] - first * decay.powi(index as i32)).abs() < 2e-6),
                "{probabilities:?}"
            );
        }
    }
}
