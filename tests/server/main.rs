//! Tests of the real binary over HTTP. They are one program, because each test program takes long to link.

mod access;
mod accuracy;
mod admin;
mod bad_requests;
mod bench;
mod budgets;
mod chat;
mod clients_leaving;
mod completions;
mod connections;
#[cfg(feature = "cuda")]
mod cuda;
mod fairness;
mod generate;
mod gguf;
mod grammars;
mod hub;
mod life_cycle;
mod limits;
mod masks;
mod model_sources;
mod monitoring;
mod peers;
mod process;
mod quantized;
mod recording;
mod recurrent;
mod reproducibility;
mod rerank;
mod speculation;
mod stages;
mod startup;
mod support;
mod thinking;
mod tokenizers;
mod tools;
