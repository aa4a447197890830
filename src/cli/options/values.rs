//! The types of the settings' values, and their parsers for the command line.

use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use crate::fields::{Limits, in_plain_words, parse_json};
use crate::model::pooling::PoolingMode;
use crate::model::{BackendChoice, DTypeChoice, Quantization};

pub type JsonObject = serde_json::Map<String, Value>;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum GenerationConfig {
    Auto,
    #[serde(alias = "vllm")]
    #[value(alias = "vllm")]
    None,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DisaggregationMode {
    Prefill,
    Decode,
}

/// vLLM's values.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum LogprobsMode {
    RawLogprobs,
    ProcessedLogprobs,
}

/// Lets a flag take an enum of a lower layer, which must not depend on clap. The names must be those that serde reads.
macro_rules! value_enum {
    ($type:ty: $($variant:ident = $name:literal $(| $alias:literal)*),+) => {
        impl ValueEnum for $type {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),+]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(match self { $(Self::$variant => PossibleValue::new($name)$(.alias($alias))*),+ })
            }
        }
    };
}

value_enum!(BackendChoice: Auto = "auto", Portable = "portable");
value_enum!(DTypeChoice: Auto = "auto", Bf16 = "bf16" | "bfloat16", F16 = "f16" | "float16" | "half", F32 = "f32" | "float32" | "float");
value_enum!(PoolingMode: Last = "last", Mean = "mean", Cls = "cls", Max = "max", WeightedMean = "weightedmean", MeanSqrtLen = "mean_sqrt_len_tokens");
value_enum!(Quantization: None = "none", Q8_0 = "q8_0", Q4KM = "q4_k_m");

/// A key or a token. Reports of the settings show only that it is set.
#[derive(Clone, Deserialize)]
pub struct Secret(pub String);

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("(hidden)")
    }
}

/// Reads a whole number, or a size as vLLM does: `k`, `m` and `g` are powers of 1,000, and their capitals of 1,024.
pub fn parse_size(text: &str) -> Option<u64> {
    let suffixes = [('k', 1e3), ('m', 1e6), ('g', 1e9), ('K', 1024.0), ('M', 1_048_576.0), ('G', 1_073_741_824.0)];
    let scaled = suffixes.into_iter().find_map(|(suffix, factor)| {
        let number: f64 = text.trim().strip_suffix(suffix)?.parse().ok()?;
        (number.is_finite() && number >= 0.0).then(|| (number * factor).round() as u64)
    });
    scaled.or(text.trim().parse().ok())
}

/// A number of tokens, which may be written as a size.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Value")]
pub struct Tokens(NonZeroU32);

impl From<Tokens> for NonZeroU32 {
    fn from(tokens: Tokens) -> Self {
        tokens.0
    }
}

impl FromStr for Tokens {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = parse_size(text).and_then(|count| NonZeroU32::new(count.try_into().ok()?));
        count.map(Self).ok_or_else(|| format!("expected a whole number from 1 to {}, or a size like 8k", u32::MAX))
    }
}

impl TryFrom<Value> for Tokens {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

pub fn count(setting: Option<impl Into<NonZeroU32>>) -> Option<usize> {
    setting.map(|count| count.into().get() as usize)
}

/// Reads a number in JSON's form or in Rust's, which also has `.5` and `+1`. Any other text stays a string.
pub fn number_or_text(text: &str) -> Value {
    let number = text.trim().parse().ok().or_else(|| serde_json::Number::from_f64(text.trim().parse().ok()?));
    let integer = text.trim().parse::<i64>().ok().map(Value::from);
    integer.or(number.map(Value::Number)).unwrap_or_else(|| text.into())
}

/// Parses a number with the errors that the config file would give.
pub fn parse_number<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_value(number_or_text(text)).map_err(|error| {
        let message = in_plain_words(error);
        anyhow!("expected {}", message.rsplit(", expected ").next().unwrap_or_default())
    })
}

pub fn parse_object(text: &str) -> Result<JsonObject> {
    serde_json::from_value(parse_json(text, Limits::default().json_depth)?)
        .map_err(|error| anyhow!(in_plain_words(error)))
}

pub fn parse_limit(text: &str) -> Result<(String, u64)> {
    let (name, value) = text.split_once('=').context("it must be NAME=N")?;
    Ok((name.replace('-', "_"), parse_number(value)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_and_the_config_file_spell_enum_values_alike() {
        fn check<T: ValueEnum + DeserializeOwned + PartialEq + std::fmt::Debug>() {
            for variant in T::value_variants() {
                for name in variant.to_possible_value().unwrap().get_name_and_aliases() {
                    assert_eq!(serde_json::from_value::<T>(name.into()).unwrap(), *variant);
                }
            }
        }
        check::<BackendChoice>();
        check::<DTypeChoice>();
        check::<Quantization>();
        check::<PoolingMode>();
        check::<LogprobsMode>();
    }

    #[test]
    fn sizes_are_read_as_vllm_reads_them() {
        let read = |text: &str| count(text.parse::<Tokens>().ok());
        for (text, tokens) in
            [("512", 512), ("8k", 8000), ("8K", 8192), ("25.6k", 25_600), ("1.5m", 1_500_000), ("1M", 1 << 20)]
        {
            assert_eq!(read(text), Some(tokens));
        }
        for text in ["", "k", "0", "0k", "-1k", "1.5", "8kb", "infk", "nank", "4096M", "4294967296"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
