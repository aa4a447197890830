//! End-to-end tests of the real binary over HTTP. They form one test program, because each program is slow to link.

mod access;
mod accuracy;
mod admin;
mod bad_requests;
mod bench;
mod chat;
mod classifiers;
mod compat;
mod completions;
mod connections;
#[cfg(feature = "cuda")]
mod cuda;
mod disconnects;
mod embeddings;
mod fairness;
mod families;
mod gguf;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod grammars;
mod hub;
mod infill;
mod label_scores;
mod lifecycle;
mod limits;
mod lora;
mod memory_budget;
mod messages;
mod model_sources;
mod monitoring;
mod process_limits;
mod protocols;
mod quantized;
mod recurrent;
mod reproducibility;
mod rerank;
mod responses;
mod routed_experts;
mod sampling;
mod sampling_masks;
mod sglang;
mod sliding_window;
mod speculation;
mod startup;
mod support;
mod templates;
mod thinking;
mod tokenizers;
mod tools;
mod traces;
mod trainers;
#[cfg(feature = "wgpu")]
mod wgpu;
