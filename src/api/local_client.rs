//! Calls the routes from within the process, with no socket.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use tokio::sync::RwLock;
use tokio::time::Instant;

use super::drain_body::Deadline;
use super::{Server, routes};
use crate::engine::Prediction;

pub struct LocalClient {
    pub server: Arc<Server>,
    router: Router,
    /// A request that was refused as one too many takes this for itself, and tries again alone.
    turns: RwLock<()>,
}

impl LocalClient {
    pub fn new(server: Server) -> Self {
        let server = Arc::new(server);
        Self { router: routes::router(&server), server, turns: RwLock::default() }
    }

    /// `body` must not ask for a stream. While other requests fill the memory budget, this waits.
    pub async fn post(&self, path: &str, body: &Value, prediction: Arc<dyn Prediction>) -> Result<(StatusCode, Value)> {
        let shared = self.turns.read().await;
        let (status, response) = self.try_post(path, body, Arc::clone(&prediction)).await?;
        if status != StatusCode::TOO_MANY_REQUESTS {
            return Ok((status, response));
        }
        drop(shared);
        let _alone = self.turns.write().await;
        self.try_post(path, body, prediction).await
    }

    async fn try_post(&self, path: &str, body: &Value, prediction: Arc<dyn Prediction>) -> Result<(StatusCode, Value)> {
        let deadline = Deadline(Instant::now() + self.server.limits().request_seconds.seconds());
        let request =
            Request::post(path).extension(deadline).extension(prediction).body(Body::from(body.to_string()))?;
        let response = TowerToHyperService::new(self.router.clone()).call(request).await?;
        let status = response.status();
        Ok((status, serde_json::from_slice(&axum::body::to_bytes(response.into_body(), usize::MAX).await?)?))
    }
}
