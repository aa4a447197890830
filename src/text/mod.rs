//! Text to tokens and back.

mod config;
mod detokenizer;
mod stop;
mod tokenizer;

pub use config::TokenizerConfig;
pub use detokenizer::Detokenizer;
pub use stop::{StopMatcher, partial_suffix};
pub use tokenizer::{Encoded, Encoder, Meter, Tokenizer, Unmetered};
