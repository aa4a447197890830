//! The state that all routes share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::ApiError;
use super::access::Access;
use super::response_store::ResponseStore;
use super::routed_experts::RoutesShape;
use super::sampling_defaults::SamplingDefaults;
use super::unknown_fields::UnknownFields;
use crate::budget::Budget;
use crate::chat::{Chat, Reranker};
use crate::engine::{Engine, Recorder};
use crate::fields::Limits;
use crate::model::WeightSource;
use crate::sampling::{SamplingContext, grammar};
use crate::text::TokenizerConfig;

pub struct Server {
    pub engine: Engine,
    pub budget: Arc<Budget>,
    pub recorder: Arc<Recorder>,
    pub sampling_context: Arc<SamplingContext>,
    pub tokenizer_config: TokenizerConfig,
    pub chat: Chat,
    pub grammars: grammar::Compiler,
    pub defaults: SamplingDefaults,
    /// There is at least one. The first is the main name, and the others are its aliases.
    pub model_names: Vec<Arc<str>>,
    /// The folder or Hub id that the model came from.
    pub model_root: String,
    pub reranker: Option<Reranker>,
    pub responses: ResponseStore,
    pub access: Access,
    pub weight_source: Option<WeightSource>,
    /// It is set if the model records the experts that its tokens are routed to.
    pub routes_shape: Option<RoutesShape>,
    /// Each chunk of `/generate` holds only the new tokens, and not the whole output so far.
    pub incremental_streaming: bool,
    /// Drafts are accepted at a fixed rate, for benchmarks.
    pub synthetic_acceptance: bool,
    pub fingerprint: String,
    pub started: u64,
    pub unknown_fields: UnknownFields,
    /// The server is shutting down, and admits no new requests.
    pub is_draining: AtomicBool,
}

impl Server {
    /// Returns the served name that a client asks for.
    pub(super) fn find_model(&self, requested: &str) -> Result<&Arc<str>, ApiError> {
        let served = &self.model_names;
        served.iter().find(|name| ***name == *requested).ok_or_else(|| ApiError::model_not_found(requested, served))
    }

    pub(super) fn max_model_len(&self) -> usize {
        self.engine.config.max_model_len
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.sampling_context.limits
    }
}

/// The Unix time in seconds.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
