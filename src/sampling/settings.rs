//! The settings that may change from position to position. Each is declared here once, for requests, rules and the
//! config file.

use std::sync::Arc;

use crate::fields::{Fields, Invalid};

/// A lower temperature is greedy.
pub const GREEDY_BELOW: f64 = 1e-5;

macro_rules! settings {
    ($($name:ident: $type:ty = $off:expr, $expected:literal, $is_valid:expr;)*) => {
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

        /// The settings that a request or a rule names.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Overrides {
            $(pub $name: Option<$type>,)*
        }

        impl Overrides {
            pub fn take(fields: &mut Fields) -> Result<Self, Invalid> {
                Ok(Self { $($name: fields.take_if::<$type>(stringify!($name), $expected, $is_valid)?,)* })
            }

            pub fn apply(&self, settings: &mut Settings) {
                $(if let Some(value) = &self.$name {
                    settings.$name.clone_from(value);
                })*
            }
        }
    };
}

settings! {
    temperature: f64 = 1.0, "from 0 to 100", |t| (0.0..=100.0).contains(t);
    top_k: i64 = 0, "above 0, or 0 or -1 for off", |&k| k >= -1;
    top_p: f64 = 1.0, "from 0 to 1", |p| (0.0..=1.0).contains(p);
    min_p: f64 = 0.0, "from 0 to 1", |p| (0.0..=1.0).contains(p);
    top_n_sigma: f64 = 0.0, "above 0, or 0 for off", |&n| n >= 0.0;
    repetition_penalty: f64 = 1.0, "from 0.01 to 100", |penalty| (0.01..=100.0).contains(penalty);
    presence_penalty: f64 = 0.0, "from -2 to 2", |penalty| (-2.0..=2.0).contains(penalty);
    frequency_penalty: f64 = 0.0, "from -2 to 2", |penalty| (-2.0..=2.0).contains(penalty);
    repetition_penalty_window: usize = 0, "a count", |_| true;
    lz_penalty: f64 = 0.0, "from 0 to 100", |penalty| (0.0..=100.0).contains(penalty);
    dry_multiplier: f64 = 0.0, "from 0 to 100", |multiplier| (0.0..=100.0).contains(multiplier);
    dry_base: f64 = 1.75, "from 1 to 100", |base| (1.0..=100.0).contains(base);
    dry_allowed_length: usize = 2, "at least 1", |&length| length >= 1;
    dry_sequence_breakers: Arc<[String]> = ["\n", ":", "\"", "*"].map(String::from).into(),
        "at most 32 strings of 1 to 64 bytes",
        |breakers| breakers.len() <= 32 && breakers.iter().all(|breaker| (1..=64).contains(&breaker.len()));
}

impl Settings {
    pub fn top_k(&self) -> Option<usize> {
        usize::try_from(self.top_k).ok().filter(|&k| k > 0)
    }

    /// Whether a draw is among all tokens.
    pub fn is_untruncated(&self) -> bool {
        let is_uncut = self.top_k().is_none() && self.top_n_sigma == 0.0 && self.top_p == 1.0 && self.min_p == 0.0;
        is_uncut && self.temperature >= GREEDY_BELOW
    }
}
