//! End-to-end tests of the real binary over HTTP. They form one test program, because each program is slow to link.

mod access;
mod accuracy;
mod admin;
mod bad_requests;
mod bench;
mod chat;
mod compat;
mod completions;
mod connections;
#[cfg(feature = "cuda")]
mod cuda;
mod disconnects;
mod fairness;
mod gguf;
mod grammars;
mod hub;
mod lifecycle;
mod limits;
mod memory_budget;
mod model_sources;
mod monitoring;
mod process_limits;
mod quantized;
mod recurrent;
mod reproducibility;
mod rerank;
mod sampling;
mod sampling_masks;
mod sglang;
mod speculation;
mod startup;
mod support;
mod thinking;
mod tokenizers;
mod tools;
mod traces;
