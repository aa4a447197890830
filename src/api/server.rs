//! The state that all routes share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use axum::http::StatusCode;

use super::ApiError;
use super::access::Access;
use super::adapters::{Adapters, NamedAdapter};
use super::pooling_model::PoolingModel;
use super::response_store::ResponseStore;
use super::routed_experts::RoutesShape;
use super::sampling_defaults::SamplingDefaults;
use super::unknown_fields::UnknownFields;
use crate::budget::Budget;
use crate::chat::{Chat, Infill, Reranker};
use crate::connector::{BlockSender, Connector};
use crate::engine::{Engine, Recorder};
use crate::fields::{Fields, Limits};
use crate::model::pooling::Classifier;
use crate::model::{Placement, WeightSource};
use crate::sampling::{SamplingContext, grammar};
use crate::text::TokenizerConfig;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Server {
    pub engine: Engine,
    /// `None` unless pages go to the disk or between servers.
    pub connector: Option<Connector>,
    pub budget: Arc<Budget>,
    pub recorder: Arc<Recorder>,
    pub sampling_context: Arc<SamplingContext>,
    pub tokenizer_config: TokenizerConfig,
    pub chat: Chat,
    pub grammars: grammar::Compiler,
    pub defaults: SamplingDefaults,
    /// The defaults of the fields that shape OpenAI's completions.
    pub response_defaults: Fields,
    /// Every setting in force, under its key in the config file.
    pub settings: serde_json::Map<String, serde_json::Value>,
    /// There is at least one. The first is the main name, and the others are its aliases.
    pub model_names: Vec<Arc<str>>,
    /// The folder or Hub id that the model came from.
    pub model_root: String,
    pub placement: Placement,
    /// Whether the model has an LM head.
    pub generates: bool,
    /// How the model embeds or classifies, or the reason why it does neither.
    pub pooling: Result<PoolingModel, String>,
    /// `None` if the tokenizer has no tokens for it.
    pub infill: Option<Infill>,
    /// `None` without `--enable-lora`.
    pub adapters: Option<Adapters>,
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
    /// What `/server_info` tells trainers that want to release memory.
    pub reports_memory_saver: bool,
    pub fingerprint: String,
    pub started: u64,
    pub unknown_fields: UnknownFields,
    /// The server is shutting down, and admits no new requests.
    pub is_draining: AtomicBool,
}

impl Server {
    /// Returns the served name that a client asks for, and its adapter if it names one. An adapter's name may follow
    /// the model's and a colon.
    pub(super) fn find_model(&self, requested: &str) -> Result<(Arc<str>, Option<NamedAdapter>), ApiError> {
        if let Some(name) = self.model_names.iter().find(|name| ***name == *requested) {
            return Ok((Arc::clone(name), None));
        }
        let after_model = self.model_names.iter().filter_map(|name| requested.strip_prefix(&**name)?.strip_prefix(':'));
        match std::iter::once(requested).chain(after_model).find_map(|name| self.adapters.as_ref()?.find(name)) {
            Some(adapter) => Ok((requested.into(), Some(adapter))),
            None => {
                let adapters = self.adapters.iter().flat_map(Adapters::all).map(|adapter| adapter.name);
                Err(ApiError::model_not_found(
                    requested,
                    &Vec::from_iter(self.model_names.iter().cloned().chain(adapters)),
                ))
            }
        }
    }

    pub(super) fn classifier(&self) -> Option<(&PoolingModel, &Classifier)> {
        self.pooling.as_ref().ok().and_then(|model| Some((model, model.config.classifier.as_ref()?)))
    }

    pub(super) fn check_generates(&self) -> Result<(), ApiError> {
        let route = if self.classifier().is_some() { "/classify" } else { "/v1/embeddings" };
        match self.generates {
            true => Ok(()),
            false => Err(ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("this model has no LM head, so it cannot generate; use {route}"),
            )),
        }
    }

    /// Waits for the queued writes to `--cache-dir`, but not for a disk that hangs.
    pub async fn flush_cache_dir(&self) {
        if let Some(connector) = &self.connector
            && tokio::time::timeout(FLUSH_TIMEOUT, connector.flush()).await.is_err()
        {
            tracing::warn!("stopping before all of the prefix cache has been written to --cache-dir");
        }
    }

    /// It is set on a prefill server.
    pub(super) fn block_sender(&self) -> Option<&BlockSender> {
        self.connector.as_ref()?.sender.as_ref()
    }

    pub(super) fn is_decode_server(&self) -> bool {
        self.connector.as_ref().is_some_and(|connector| connector.is_decode)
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
