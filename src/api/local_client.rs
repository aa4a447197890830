//! Calls the routes from within the process, with no socket.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{Extensions, Method, StatusCode, header};
use axum::response::Response;
use futures_util::{Stream, TryStreamExt};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::access_log::OWN_REQUEST_ID;
use super::drain_body::Deadline;
use super::request_context::FallbackSeed;
use super::{Server, routes};
use crate::engine::Prediction;

#[derive(Clone)]
pub struct LocalRequest {
    method: Method,
    path: String,
    body: Bytes,
    extensions: Extensions,
}

impl LocalRequest {
    pub fn post(path: &str, body: String) -> Self {
        Self { method: Method::POST, path: path.into(), body: body.into(), extensions: Extensions::new() }
    }

    pub fn with_method(self, method: &str) -> Result<Self> {
        Ok(Self { method: method.to_uppercase().parse()?, ..self })
    }

    pub fn with_prediction(mut self, prediction: Arc<dyn Prediction>) -> Self {
        self.extensions.insert(prediction);
        self
    }

    /// The request uses this seed in place of a random one.
    pub fn with_fallback_seed(mut self, seed: u64) -> Self {
        self.extensions.insert(FallbackSeed(seed));
        self
    }
}

pub struct LocalResponse {
    pub status: StatusCode,
    pub request_id: String,
    /// `None` if the request asked for a stream, which was then cancelled.
    pub body: Option<Bytes>,
}

pub struct LocalClient {
    pub server: Arc<Server>,
    router: Router,
    /// A permit for each request that may be open. A 429 withholds permits, and each success gives one back.
    permits: Semaphore,
    max_open: usize,
    withheld: AtomicUsize,
}

impl LocalClient {
    pub fn new(server: Server, max_open: usize) -> Self {
        let server = Arc::new(server);
        Self {
            router: routes::router(&server),
            server,
            permits: Semaphore::new(max_open),
            max_open,
            withheld: 0.into(),
        }
    }

    /// While other requests fill the queue or the memory budget, this waits and tries again. It returns a 429 only if
    /// the request was alone.
    pub async fn send(&self, request: LocalRequest) -> Result<LocalResponse> {
        loop {
            let permit = self.permits.acquire().await?;
            let is_alone = self.withheld.load(SeqCst) == self.max_open - 1;
            let response = self.call(request.clone()).await?;
            if response.status() != StatusCode::TOO_MANY_REQUESTS || is_alone {
                let response = read_whole(response).await;
                if self.withheld.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok() {
                    self.permits.add_permits(1);
                }
                return response;
            }
            self.withheld.fetch_add(self.permits.forget_permits(self.max_open), SeqCst);
            let withhold = |count| Some(count + 1).filter(|&count| count < self.max_open);
            if self.withheld.fetch_update(SeqCst, SeqCst, withhold).is_ok() {
                permit.forget();
            }
        }
    }

    /// Returns the pieces of a streamed response, or the body of an error.
    pub async fn stream(
        &self,
        request: LocalRequest,
    ) -> Result<Result<impl Stream<Item = Result<Bytes>> + use<>, Value>> {
        let response = self.call(request).await?;
        if response.status().is_success() {
            return Ok(Ok(response.into_body().into_data_stream().err_into()));
        }
        Ok(Err(serde_json::from_slice(&read_whole(response).await?.body.unwrap_or_default())?))
    }

    async fn call(&self, LocalRequest { method, path, body, extensions }: LocalRequest) -> Result<Response> {
        let deadline = Deadline(Instant::now() + self.server.limits().request_seconds.seconds());
        let mut request = Request::builder().method(method).uri(path).extension(deadline).body(Body::from(body))?;
        request.extensions_mut().extend(extensions);
        Ok(TowerToHyperService::new(self.router.clone()).call(request).await?)
    }
}

async fn read_whole(response: Response) -> Result<LocalResponse> {
    let (head, body) = response.into_parts();
    let text_of = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let is_stream = text_of(header::CONTENT_TYPE) == "text/event-stream";
    let body = if is_stream { None } else { Some(axum::body::to_bytes(body, usize::MAX).await?) };
    Ok(LocalResponse { status: head.status, request_id: text_of(OWN_REQUEST_ID).into(), body })
}
