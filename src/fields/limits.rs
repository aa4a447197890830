//! The limits on what clients may request. The operator sets them with `--limit` or the config file's `[limits]`.

use std::fmt;

use super::{FieldError, Fields};

/// One limit, with the key and the unit that its error messages show.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub max: usize,
    name: &'static str,
    unit: &'static str,
}

impl Limit {
    pub fn check(self, field: &str, count: usize) -> Result<(), FieldError> {
        if count > self.max { Err(FieldError::new(field, format!("{count} is past {self}"))) } else { Ok(()) }
    }

    pub fn seconds(self) -> std::time::Duration {
        std::time::Duration::from_secs(self.max as u64)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "this server's limit of {} {} (limits.{})", self.max, self.unit, self.name)
    }
}

/// Declares each limit as `key = default, range, "unit";`. The identifier is also the public config key.
macro_rules! limits {
    ($($name:ident = $default:expr, $range:expr, $unit:literal;)*) => {
        #[derive(Clone, Copy, Debug)]
        pub struct Limits {
            $(pub $name: Limit,)*
        }

        impl Default for Limits {
            fn default() -> Self {
                Self { $($name: Limit { max: $default, name: stringify!($name), unit: $unit },)* }
            }
        }

        impl Limits {
            pub fn to_json(self) -> serde_json::Value {
                [$(self.$name),*].into_iter().map(|limit| (limit.name, limit.max)).collect()
            }

            pub fn read(mut fields: Fields) -> Result<Self, FieldError> {
                let mut limits = Self::default();
                let has_total = fields.names().any(|name| name == "total_memory_mib");
                $(limits.$name.max = fields.take_in(stringify!($name), $range)?.unwrap_or(limits.$name.max);)*
                // The default total grows with the limit for one request, so that two of the largest requests fit.
                if !has_total {
                    limits.total_memory_mib.max = limits.total_memory_mib.max.max(2 * limits.request_memory_mib.max);
                }
                let names = [$(stringify!($name)),*].join(", ");
                fields.finish().map_err(|error| FieldError::new(error.field, format!("is not one of {names}")))?;
                Ok(limits)
            }
        }
    };
}

pub const MAX_LOGPROBS: usize = 1024;
const U32_MAX: usize = u32::MAX as usize;

/// Returns 1/32 of the machine's memory, but at least 512 MiB.
fn default_total_memory_mib() -> usize {
    ((crate::backend::device::total_host_memory() / 32) >> 20).max(512)
}

limits! {
    request_memory_mib = 256, 1..=1 << 24, "MiB for a request";
    total_memory_mib = default_total_memory_mib(), 1..=1 << 24, "MiB for all requests";
    stored_responses_mib = 128, 0..=1 << 24, "MiB for stored responses";
    body_bytes = 32 << 20, 1..=U32_MAX, "bytes in a body";
    // serde_json refuses deeper nesting itself, to protect the stack.
    json_depth = 127, 1..=127, "levels of JSON";
    request_seconds = 120, 1..=U32_MAX, "seconds to send a request";
    queue_length = 16_384, 1..=U32_MAX, "waiting prompts";
    unsent_tokens = 1 << 17, 1..=U32_MAX, "tokens that a client has not read";
    samples = 128, 1..=1 << 16, "choices for a prompt";
    choices = 4096, 1..=1 << 24, "choices in a request, which are its prompts times `n`";
    prompt_tokens = 1 << 24, 1..=U32_MAX, "prompt tokens in a request, times `n`";
    documents = 4096, 1..=1 << 24, "documents";
    logprobs = 20, 1..=MAX_LOGPROBS, "logprobs at a position";
    labels = 512, 1..=1 << 16, "labels or named tokens";
    stop_strings = 64, 1..=U32_MAX, "stop strings";
    stop_bytes = 512, 1..=U32_MAX, "bytes in a stop string";
    bias_entries = 1 << 18, 1..=U32_MAX, "biased tokens";
    bad_words = 1024, 1..=U32_MAX, "bad words";
    schedule_rules = 256, 1..=U32_MAX, "rules in a schedule";
    tools = 512, 1..=U32_MAX, "tools";
    template_steps = 20_000_000, 1..=U32_MAX, "steps of a chat template";
    grammar_bytes = 256 << 10, 1..=2 << 20, "bytes in a grammar";
    grammar_seconds = 5, 1..=U32_MAX, "seconds to compile a grammar";
}
