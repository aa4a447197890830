//! The sampling settings that may change from position to position. Each is declared here once, for requests, schedule
//! rules and the config file.

use std::sync::Arc;

use crate::fields::{AtLeast, Must, wire};

/// A temperature below this value means greedy decoding.
pub const MIN_TEMPERATURE: f64 = 1e-5;

macro_rules! settings {
    ($(#[doc = $doc:literal] $name:ident: $type:ty = $off:expr $(, $rule:expr)?;)*) => {
        /// The settings in force at one position.
        #[derive(Clone, Debug, serde::Serialize)]
        pub struct Settings {
            $(pub $name: $type,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $off,)* }
            }
        }

        wire! {
            /// The settings that a request or a schedule rule specifies.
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

            /// The names of the settings that are specified.
            pub fn names(&self) -> impl Iterator<Item = &'static str> {
                [$(self.$name.as_ref().map(|_| stringify!($name)),)*].into_iter().flatten()
            }
        }
    };
}

settings! {
    /// 0 is greedy.
    temperature: f64 = 1.0, 0.0..=100.0;
    /// Keep this many top tokens. 0 and -1 are off.
    top_k: i64 = 0, AtLeast(-1);
    /// Keep the fewest top tokens whose probabilities add up to this value.
    top_p: f64 = 1.0, 0.0..=1.0;
    /// Keep the tokens whose probability is at least this fraction of the top token's.
    min_p: f64 = 0.0, 0.0..=1.0;
    /// Keep the logits within this many standard deviations of the highest. 0 is off.
    top_n_sigma: f64 = 0.0, AtLeast(0.0);
    /// Keep the tokens whose surprise is nearest to the entropy, until their probabilities pass this value. 1 is off.
    typical_p: f64 = 1.0, 0.0..=1.0;
    /// Keep the tokens whose probability is at least this value times the square of the top token's. 0 is off.
    top_a: f64 = 0.0, 0.0..=1.0;
    /// The chance that XTC removes all tokens that reach `xtc_threshold`, except the least likely of them.
    xtc_probability: f64 = 0.0, 0.0..=1.0;
    /// The probability from which XTC removes a token.
    xtc_threshold: f64 = 0.1, 0.0..=1.0;
    /// Let the temperature fall or rise by up to this much with the entropy. A temperature of 0 stays greedy.
    dynatemp_range: f64 = 0.0, 0.0..=100.0;
    /// The power to which dynamic temperature raises the normalised entropy.
    dynatemp_exponent: f64 = 1.0, 0.0..=100.0;
    /// Apply the temperature after the truncation, as llama.cpp does.
    temperature_last: bool = false;
    /// 2 replaces all truncation with Mirostat 2.
    mirostat: u8 = 0, Must("0 or 2 (Mirostat 1 is not supported)", |version: &u8| [0, 2].contains(version));
    /// The mean surprise that Mirostat aims for, in bits.
    mirostat_tau: f64 = 5.0, 0.0..=100.0;
    /// Mirostat's learning rate.
    mirostat_eta: f64 = 0.1, 0.0..=10.0;
    /// Scales the logits of tokens in the prompt or the output.
    repetition_penalty: f64 = 1.0, 0.01..=100.0;
    /// Subtracted from the logit of each token that is in the output.
    presence_penalty: f64 = 0.0, -2.0..=2.0;
    /// Subtracted from a token's logit for each time that the token is in the output.
    frequency_penalty: f64 = 0.0, -2.0..=2.0;
    /// How many of the latest tokens count for the repetition, presence and frequency penalties. 0 means all.
    repetition_penalty_window: usize = 0;
    /// Penalises repeats of 3 to 5 tokens among the last 256 of the output. Off under a grammar and in tool calls.
    lz_penalty: f64 = 0.0, 0.0..=100.0;
    /// Penalises tokens that would lengthen a repeat. Off under a grammar and in tool calls.
    dry_multiplier: f64 = 0.0, 0.0..=100.0;
    /// The base of the DRY penalty's exponential growth with the repeat's length.
    dry_base: f64 = 1.75, 1.0..=100.0;
    /// The length from which DRY penalises a repeat.
    dry_allowed_length: usize = 2, AtLeast(1);
    /// How many of the latest tokens DRY searches for repeats. 0 means all.
    dry_window: usize = 0;
    /// DRY does not match a repeat across a token that contains one of these strings.
    dry_sequence_breakers: Arc<[String]> = ["\n", ":", "\"", "*"].map(String::from).into(),
        Must("at most 32 strings of 1 to 64 bytes", |breakers: &Arc<[String]>| {
            breakers.len() <= 32 && breakers.iter().all(|breaker| (1..=64).contains(&breaker.len()))
        });
}

impl Settings {
    pub fn top_k(&self) -> Option<usize> {
        usize::try_from(self.top_k).ok().filter(|&k| k > 0)
    }

    /// Whether a stage is on that cuts at a probability or a sum of probabilities.
    pub fn cuts_by_probability(&self) -> bool {
        self.top_p < 1.0 || self.min_p > 0.0 || self.typical_p < 1.0 || self.top_a > 0.0 || self.mirostat != 0
    }

    /// Whether a token is sampled from the whole vocabulary, or from all but the few tokens that XTC removes.
    pub fn is_untruncated(&self) -> bool {
        let keeps_all = self.top_k().is_none() && self.top_n_sigma == 0.0 && !self.cuts_by_probability();
        keeps_all && self.temperature >= MIN_TEMPERATURE
    }
}
