//! The sampling pipeline. Every generated token comes from [`Sampler::sample`], which runs these stages in order:
//!
//! 1. `schedule` resolves the `settings` (temperature, top-p and so on) for the position.
//! 2. `constraints` masks the tokens that a `grammar`, `bad_words` or another constraint rules out.
//! 3. `penalties` applies the penalties and `logit_bias`.
//! 4. `adaptive` adjusts the temperature.
//! 5. `truncation` applies the temperature, and top-k, top-p and the other cuts.
//! 6. `gumbel` draws the token.
//! 7. `logprobs`, `sampling_mask` and `trace` report what the request asked for.

mod adaptive;
mod constraints;
mod context;
mod error;
pub mod grammar;
mod grammar_state;
mod gumbel;
mod logprobs;
mod mask_limits;
mod params;
mod penalties;
mod phase;
mod phase_tracker;
mod processed_logits;
#[cfg(test)]
mod reference;
mod sampler;
mod sampling_mask;
mod schedule;
mod settings;
mod stage;
#[cfg(test)]
mod tests;
mod token_mask;
mod trace;
mod truncation;

pub use adaptive::AdaptiveConfig;
pub use context::SamplingContext;
pub use error::SamplingError;
pub use logprobs::{Logprob, TokenLogprobs};
pub use mask_limits::MaskLimits;
pub use params::{LogprobsMode, MaskLogprobs, SamplingFields, SamplingParams};
pub use phase::{Phase, Role};
pub use sampler::{SampledToken, Sampler, push_token};
pub use sampling_mask::SamplingMask;
pub use stage::Stage;
pub use trace::Trace;
