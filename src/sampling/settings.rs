//! The settings that may change from position to position. Each is declared here once, for requests, rules and the
//! config file.

use std::sync::Arc;

use crate::fields::{AtLeast, Must, wire};

/// A lower temperature is greedy.
pub const MIN_TEMPERATURE: f64 = 1e-5;

macro_rules! settings {
    ($(#[doc = $doc:literal] $name:ident: $type:ty = $off:expr $(, $rule:expr)?;)*) => {
        /// The settings in force at one position.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(pub $name: $type,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $off,)* }
            }
        }

        wire! {
            /// The settings that a request or a rule names.
            #[derive(Clone, Debug, Default, PartialEq)]
            pub struct Overrides {
                $(#[doc = $doc] optional $name: $type $(, $rule)?;)*
            }
        }

        impl Overrides {
            pub fn apply(&self, settings: &mut Settings) {
                $(if let Some(value) = &self.$name {
                    settings.$name.clone_from(value);
                })*
            }
        }
    };
}

settings! {
    /// 0 is greedy.
    temperature: f64 = 1.0, 0.0..=100.0;
    /// Keep so many tokens. 0 and -1 are off.
    top_k: i64 = 0, AtLeast(-1);
    /// Keep the fewest tokens that have this much probability.
    top_p: f64 = 1.0, 0.0..=1.0;
    /// Keep the tokens that have this share of the best one's probability.
    min_p: f64 = 0.0, 0.0..=1.0;
    /// Keep the logits within so many standard deviations of the best. 0 is off.
    top_n_sigma: f64 = 0.0, AtLeast(0.0);
    /// Scales the logits of tokens in the prompt or the output.
    repetition_penalty: f64 = 1.0, 0.01..=100.0;
    /// Taken off the logits of tokens in the output.
    presence_penalty: f64 = 0.0, -2.0..=2.0;
    /// Taken off a logit for each time that its token is in the output.
    frequency_penalty: f64 = 0.0, -2.0..=2.0;
    /// How many of the latest tokens the repetition, presence and frequency penalties see. 0 is all.
    repetition_penalty_window: usize = 0;
    /// Penalises repeats of 3 to 5 tokens among the last 256 of the output. Off under a grammar and in tool calls.
    lz_penalty: f64 = 0.0, 0.0..=100.0;
    /// Penalises tokens that would lengthen a repeat. Off under a grammar and in tool calls.
    dry_multiplier: f64 = 0.0, 0.0..=100.0;
    /// How that penalty grows with the repeat's length.
    dry_base: f64 = 1.75, 1.0..=100.0;
    /// The length from which a repeat is penalised.
    dry_allowed_length: usize = 2, AtLeast(1);
    /// A repeat does not reach across these.
    dry_sequence_breakers: Arc<[String]> = ["\n", ":", "\"", "*"].map(String::from).into(),
        Must("at most 32 strings of 1 to 64 bytes", |breakers: &Arc<[String]>| {
            breakers.len() <= 32 && breakers.iter().all(|breaker| (1..=64).contains(&breaker.len()))
        });
}

impl Settings {
    pub fn top_k(&self) -> Option<usize> {
        usize::try_from(self.top_k).ok().filter(|&k| k > 0)
    }

    /// Whether a draw is among all tokens.
    pub fn is_untruncated(&self) -> bool {
        let keeps_all = self.top_k().is_none() && self.top_n_sigma == 0.0 && self.top_p == 1.0 && self.min_p == 0.0;
        keeps_all && self.temperature >= MIN_TEMPERATURE
    }
}
