//! sconce is an OpenAI-compatible LLM inference server. This library is its command, and offers nothing else.

#![deny(unsafe_code)]
#![warn(clippy::undocumented_unsafe_blocks)]

mod api;
#[allow(unsafe_code)]
mod backend;
mod cli;
mod engine;
mod fields;
mod model;
mod sampling;
#[cfg(test)]
mod testing;
mod text;

pub use cli::main;
