//! The request fields of other servers: llama-server, vLLM, SGLang, Ollama and their relatives.
//!
//! A feature that we have is translated to our field. One that we lack is refused unless its value is neutral. Hints
//! about speed or routing need no entry: like unknown fields, they are ignored and named in a header.

mod aliases;
mod sampler_order;
mod unsupported;

pub use aliases::{CHAT, COMPLETIONS, RERANK, SAMPLING, TOKENIZE, translated};
pub use unsupported::refuse_unsupported;
