//! Tokenization, incremental detokenization and stop strings.

mod added_tokens;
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

pub use config::TokenizerConfig;
pub use detokenizer::Detokenizer;
pub use encoder::Encoded;
pub use stop::{StopMatcher, partial_match_len};
pub use tokenizer::Tokenizer;
