//! A request's JSON body, whatever its content type.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;

use super::{ApiError, MAX_BODY_BYTES, Server};
use crate::fields::Fields;

/// The log names no more unknown fields than this.
const MAX_UNKNOWN_FIELDS: usize = 100;

pub struct Body {
    pub server: Arc<Server>,
    pub bytes: Bytes,
}

impl FromRequest<Arc<Server>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, ApiError> {
        let bytes = Bytes::from_request(request, server).await.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, format!("the body is over {MAX_BODY_BYTES} bytes"))
            }
            status => ApiError::new(status, rejection.body_text()),
        })?;
        Ok(Self { server: Arc::clone(server), bytes })
    }
}

impl Body {
    /// For routes that need no field.
    pub fn or_empty(self) -> Self {
        if self.bytes.is_empty() { Self { bytes: Bytes::from_static(b"{}"), ..self } } else { self }
    }

    /// Runs `read` on a blocking thread, because parsing, tokenizing and compiling would hold up other clients'
    /// streams.
    pub async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(&Server, &mut Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let Self { server, bytes } = self;
        let work = tokio::task::spawn_blocking(move || {
            let mut fields: Fields = serde_json::from_slice(&bytes).map_err(|error| {
                let cause: String = error.to_string().chars().take(200).collect();
                ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {cause}"))
            })?;
            if let Some(asked) = fields.take::<String>("model")?.filter(|asked| *asked != server.model_name) {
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
