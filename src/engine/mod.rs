//! The engine: one thread that batches sequences and runs the model step by step. It never waits for a client.

mod background_sampler;
mod block_pool;
mod capacity;
mod choice;
mod control;
mod draft_verifier;
mod engine_core;
mod handle;
mod kv_cache_manager;
mod metrics;
mod output;
mod output_channel;
mod panics;
mod prefill_budget;
mod prefix_cache;
mod recorder;
mod request;
mod sample_batch;
mod scheduler;
mod sequence;
mod sequence_state;
pub mod speculation;
mod speculator;
mod status;
#[cfg(test)]
mod tests;

pub use capacity::CapacityOptions;
pub use control::ControlCommand;
pub use engine_core::EngineCore;
pub use handle::Engine;
pub use output::{EngineError, FinishReason, OutputToken, PromptOutput, TokenOutput};
pub use output_channel::{RequestProgress, RequestTracker, ReservedOutput};
pub use recorder::Recorder;
pub use request::{MaxTokens, Request, RequestOptions, Task, TextOptions, ValidationError, check_size};
pub use speculator::Speculator;
pub use status::MemoryKinds;
