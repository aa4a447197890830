//! sconce is an OpenAI-compatible LLM inference server. This library only provides the command's `main`.

#![deny(unsafe_code)]
#![warn(clippy::undocumented_unsafe_blocks)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod api;
#[allow(unsafe_code)]
mod backend;
mod budget;
mod chat;
mod cli;
mod connector;
mod engine;
mod fields;
mod model;
mod sampling;
#[cfg(test)]
mod testing;
mod text;

pub use cli::main;

/// The items that the benchmarks and tests use. They are not a stable interface.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::backend::cpu::{Cpu, roofline};
    pub use crate::backend::device::DeviceChoice;
    pub use crate::backend::encoding::{Encoding, QuantizedRows, Scheme};
    pub use crate::backend::{
        AttentionLayer, AttentionShape, Backend, CacheSpec, Capacity, DType, ExpertsShape, LogitsRow, PAGE_TOKENS,
        PageTable, Plan, Query, Rotary, StoredExperts, StoredLinear, StoredMlp, StoredTensor, Window,
    };
    pub use crate::backend::{HalfType, Isa, ThreadPool};
    pub use crate::cli::reference_model::ReferenceModel;
    pub use crate::engine::{EngineCore, MaxTokens, Request, RequestOptions, RequestTracker};
    pub use crate::fields::{Fields, Limits};
    pub use crate::model::{Checkpoint, DTypeChoice, Hardware, LoadOptions};
    pub use crate::sampling::grammar::{Compiler, Source};
    pub use crate::sampling::{Sampler, SamplingContext, SamplingParams};
}
