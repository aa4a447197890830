//! Handles the request fields of other servers (peers): llama-server, vLLM, SGLang, Ollama and their relatives.
//!
//! A field for a feature that we have is translated to our own field. A field for a feature that we lack is refused
//! unless its value is neutral. Hints about speed or routing need no entry here: like unknown fields, they are ignored
//! and listed in a response header.

mod aliases;
mod sampler_order;
mod unsupported;

pub use aliases::{CHAT, CLASSIFY, COMPLETIONS, LLAMA, MESSAGES, RERANK, SAMPLING, TOKENIZE, translated};
pub use sampler_order::follow_sampler_order;
pub use unsupported::{drop_if_off, refuse_unsupported};
