//! The engine: one thread that batches sequences and runs the model step by step. It never waits for a client.

mod background_sampler;
mod block_key;
mod block_pool;
mod cache_handle;
mod capacity;
mod choice;
mod connector_handle;
mod control;
mod draft_verifier;
mod engine_core;
mod engine_thread;
mod kv_cache_manager;
mod metrics;
pub mod npy;
mod output;
mod output_channel;
mod output_text;
mod page_hash;
mod panics;
mod pooling;
mod prediction;
mod prefill_budget;
mod prefix_cache;
mod request;
mod request_stats;
mod routes;
mod sample_batch;
mod scheduler;
mod sequence;
mod sequence_state;
pub mod speculation;
mod speculator;
mod status;
#[cfg(test)]
mod tests;
mod trace_recorder;

pub use block_key::{BlockKey, BlockName, Namespace};
pub use cache_handle::{BlockCommand, BlockSizes, CacheHandle};
pub use capacity::{CapacityOptions, total_bytes};
pub use connector_handle::{ConnectorHandle, ConnectorJob, DiskIndex, DiskJob, LeaseId, Load, RemotePrefill};
pub use control::ControlCommand;
pub use engine_core::EngineCore;
pub use engine_thread::Engine;
pub use output::{EngineError, FinishReason, GeneratedToken, PromptOutput, TokenOutput};
pub use output_channel::{RequestProgress, RequestTracker, ReservedOutput};
pub use prediction::Prediction;
pub use request::{
    ExpertId, MaxTokens, Overflow, Request, RequestOptions, RoutesOptions, Task, TextOptions, ValidationError,
    check_size,
};
pub use speculator::Speculator;
pub use status::MemoryKinds;
pub use trace_recorder::Recorder;
