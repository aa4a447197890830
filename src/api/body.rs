//! A request's JSON body, whatever its content type, and its way into the engine.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;

use super::record::Record;
use super::{ApiError, Server};
use crate::engine::{self, Updates};
use crate::fields::{Fields, decode, parse_json, wire};

/// The log names no more unknown fields than this.
const MAX_UNKNOWN_FIELDS: usize = 100;

wire! {
    pub struct ModelField {
        /// The served model's name. It may be left out.
        optional model: String;
    }
}

/// One client's request, for as long as it is answered.
#[derive(Clone)]
pub struct Call {
    pub server: Arc<Server>,
    record: Arc<Record>,
}

impl Call {
    fn check_room(&self) -> Result<(), ApiError> {
        let limit = self.server.limits().queue_length;
        if self.server.is_draining.load(Ordering::Relaxed) {
            Err(ApiError::draining())
        } else if self.server.engine.traffic.queued_prompts() >= limit.most {
            Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("the queue is at {limit}; try again later")))
        } else {
            Ok(())
        }
    }

    /// Queues all or none. They may take the queue past its limit, so that no request is too large for an idle server.
    pub fn start_all(&self, requests: Vec<engine::Request>) -> Result<Vec<Updates>, ApiError> {
        self.check_room()?;
        let start = |request: engine::Request| {
            self.record.id.get_or_init(|| Arc::clone(&request.id));
            self.server.engine.generate(request, &self.record.progress)
        };
        Ok(requests.into_iter().map(start).collect())
    }

    pub fn start(&self, request: engine::Request) -> Result<Updates, ApiError> {
        Ok(self.start_all(vec![request])?.remove(0))
    }
}

pub struct Body {
    pub call: Call,
    bytes: Bytes,
}

impl FromRequest<Arc<Server>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, ApiError> {
        let record: Arc<Record> = request.extensions().get().cloned().expect("every route has a record");
        let (time, size) = (server.limits().request_seconds, server.limits().body_bytes);
        let received = tokio::time::timeout(time.seconds(), Bytes::from_request(request, server)).await;
        let received = received
            .map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took longer than {time}")))?;
        let bytes = received.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(status, format!("the body is past {size}")),
            status => ApiError::new(status, rejection.body_text()),
        })?;
        record.body_bytes.get_or_init(|| bytes.len());
        Ok(Self { call: Call { server: Arc::clone(server), record }, bytes })
    }
}

fn parse(server: &Server, bytes: &[u8]) -> anyhow::Result<Fields> {
    match parse_json(&decode(bytes)?, server.limits().json_depth)? {
        serde_json::Value::Object(object) => Ok(object.into()),
        _ => anyhow::bail!("it is another kind of value"),
    }
}

impl Body {
    /// For routes that need no field.
    pub fn or_empty(self) -> Self {
        if self.bytes.is_empty() { Self { bytes: Bytes::from_static(b"{}"), ..self } } else { self }
    }

    /// The same as [`Self::read`], for a route that generates. A full server refuses before it does that work.
    pub async fn admit<T: Send + 'static>(
        self,
        read: impl FnOnce(&Server, &mut Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(Call, T), ApiError> {
        self.call.check_room()?;
        Ok((self.call.clone(), self.read(read).await?))
    }

    /// Runs `read` on a blocking thread, because parsing, tokenizing and compiling would hold up other clients'
    /// streams.
    pub async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(&Server, &mut Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (server, bytes) = (self.call.server, self.bytes);
        let work = tokio::task::spawn_blocking(move || {
            let mut fields = parse(&server, &bytes).map_err(|error| {
                let cause: String = error.to_string().chars().take(200).collect();
                ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {cause}"))
            })?;
            if let Some(asked) = ModelField::take(&mut fields)?.model.filter(|asked| *asked != server.model_name) {
                return Err(ApiError::model_not_found(&asked, &server.model_name));
            }
            let checked = read(&server, &mut fields)?;
            server.unknown_fields.log(&fields);
            Ok(checked)
        });
        work.await.map_err(ApiError::internal)?
    }
}

/// Routers add fields of their own, so unknown ones are accepted. Each is logged once, in case it is a typo.
#[derive(Default)]
pub struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    pub fn log(&self, fields: &Fields) {
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for name in fields.names().take(MAX_UNKNOWN_FIELDS) {
            let name: String = name.chars().take(80).collect();
            if seen.len() < MAX_UNKNOWN_FIELDS && seen.insert(name.clone()) {
                tracing::warn!("ignoring the unknown request field {name:?}");
            }
        }
    }
}
