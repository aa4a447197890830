//! The temperature and the truncation stages, in their order: top-n-sigma, temperature, top-k, typical-p, top-p, min-p,
//! top-a and XTC. Each stage sees only the tokens that the previous stage kept, renormalised. `temperature_last` moves
//! the temperature to the end, and Mirostat replaces all the other stages.

mod candidates;
mod mirostat;
mod survivors;
mod truncated;

use candidates::Candidates;
pub use mirostat::Mirostat;
pub use survivors::{Survivors, UNIT_WEIGHT, total_weight};
pub use truncated::{Remaining, Truncated};

use super::processed_logits::ProcessedLogits;
use super::settings::Settings;
use crate::backend::{Candidate, Noise};

/// XTC's coin is the uniform number of this id, which no token has.
const XTC_COIN: u32 = u32::MAX;

pub struct Truncation<'a> {
    pub processed: &'a ProcessedLogits<'a>,
    pub settings: &'a Settings,
    pub temperature: f64,
    pub best: Candidate,
    pub noise: Noise,
    pub mirostat: Mirostat,
}

impl Truncation<'_> {
    /// The result for a position that is not sampled.
    pub fn only_best(&self) -> Truncated {
        let Self { processed, temperature, best, .. } = *self;
        let remaining = Remaining::uniform(processed, 1);
        Truncated { survivors: Survivors::Listed(vec![best]), best, temperature, remaining }
    }

    /// Applies all stages. `count_remaining` also counts the tokens after each stage for a trace, which reads the full
    /// row but does not change the survivors.
    pub fn run(&self, count_remaining: bool) -> Truncated {
        let Self { processed, settings, .. } = *self;
        let (mut candidates, mut remaining) = (Candidates::all(processed, self.best), Remaining::default());
        let count = |candidates: &mut Candidates| if count_remaining { candidates.count() } else { 0 };
        let optional_count = |candidates: &mut Candidates| Some(count(candidates) as u32);
        let apply_temperature = |candidates: &mut Candidates| {
            candidates.set_temperature(self.temperature, settings.dynatemp_range, settings.dynatemp_exponent);
        };
        if let Some(mu) = self.mirostat.mu(settings) {
            remaining = Remaining::uniform(processed, count(&mut candidates));
            apply_temperature(&mut candidates);
            candidates.mirostat(mu);
            remaining.mirostat = optional_count(&mut candidates);
            return candidates.finish(remaining);
        }
        remaining.constraints = processed.mask.num_allowed;
        candidates.top_n_sigma(settings.top_n_sigma);
        remaining.top_n_sigma = count(&mut candidates);
        if !settings.temperature_last {
            apply_temperature(&mut candidates);
        }
        settings.top_k().into_iter().for_each(|top_k| candidates.top_k(top_k));
        remaining.top_k = count(&mut candidates);
        if settings.typical_p < 1.0 {
            candidates.typical_p(settings.typical_p);
            remaining.typical_p = optional_count(&mut candidates);
        }
        candidates.top_p(settings.top_p, if count_remaining { 0.0 } else { settings.min_p });
        remaining.top_p = count(&mut candidates);
        candidates.min_p(settings.min_p);
        remaining.min_p = count(&mut candidates);
        if settings.top_a > 0.0 {
            candidates.top_a(settings.top_a);
            remaining.top_a = optional_count(&mut candidates);
        }
        if self.noise.uniform(XTC_COIN) < settings.xtc_probability {
            candidates.xtc(settings.xtc_threshold);
            remaining.xtc = optional_count(&mut candidates);
        }
        if settings.temperature_last {
            apply_temperature(&mut candidates);
        }
        candidates.finish(remaining)
    }
}
