//! Tokenization, incremental detokenization, stop strings and a model's chat markers.

mod added_tokens;
mod chat_format;
mod config;
mod decoder;
mod detokenizer;
mod encoder;
mod pattern;
mod stages;
mod stop;
#[cfg(test)]
mod tests;
mod tokenizer;
pub mod tokenizer_json;

pub use chat_format::{ChatFormat, Marker, ThinkingTags};
pub use config::TokenizerConfig;
pub use detokenizer::Detokenizer;
pub use encoder::Encoded;
pub use stop::{StopMatcher, partial_match_len};
pub use tokenizer::Tokenizer;
