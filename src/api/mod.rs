//! The HTTP routes. This is the only module that knows HTTP.

mod access;
mod access_log;
mod admin;
mod body;
mod chat;
mod completions;
mod connections;
mod drain_body;
mod error;
mod http_response;
mod info;
mod json_writer;
mod keys;
mod listen;
mod openai_format;
mod openai_response;
mod openapi;
mod peers;
mod playground;
mod request_builder;
mod request_context;
mod rerank;
mod routes;
mod sglang;
mod tokenize;
mod transcript;
mod transport;
mod unknown_fields;
mod usage;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use access::Access;
use error::ApiError;
pub use keys::Keys;
pub use listen::{ListenOptions, Loaded, StartupStage, listen};
pub use request_builder::SamplingDefaults;
pub use unknown_fields::UnknownFields;

use crate::backend::Capacity;
use crate::budget::Budget;
use crate::chat::{Chat, Reranker};
use crate::engine::{Engine, Recorder};
use crate::fields::Limits;
use crate::model::WeightSource;
use crate::sampling::{SamplingContext, grammar};
use crate::text::TokenizerConfig;

/// What the routes share.
pub struct Server {
    pub engine: Engine,
    pub budget: Arc<Budget>,
    pub recorder: Arc<Recorder>,
    pub sampling_context: Arc<SamplingContext>,
    pub tokenizer_config: TokenizerConfig,
    pub chat: Chat,
    pub grammars: grammar::Compiler,
    pub defaults: SamplingDefaults,
    pub model_name: String,
    /// The folder or Hub id that the model came from.
    pub model_root: String,
    pub capacity: Capacity,
    pub reranker: Option<Reranker>,
    pub access: Access,
    pub weight_source: Option<WeightSource>,
    /// Chunks of `/generate` hold only what is new.
    pub incremental_streaming: bool,
    /// Drafts are accepted by force.
    pub synthetic_acceptance: bool,
    pub fingerprint: String,
    pub started: u64,
    pub unknown_fields: UnknownFields,
    /// It has been told to stop, and takes no new work.
    pub is_draining: AtomicBool,
}

impl Server {
    fn limits(&self) -> &Limits {
        &self.sampling_context.limits
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
