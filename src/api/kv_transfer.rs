//! Separate prefill and decode servers: the field `kv_transfer_params`, which a gateway takes from a prefill server's
//! response to the decode server's request, and the route from which the decode server fetches the prompt's blocks.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Serialize;

use super::body::{Body, Check};
use super::{ApiError, Server};
use crate::connector::Claim;
use crate::engine::{BlockKey, Request};
use crate::fields::FieldError;

/// Where a prefill server holds a request's prompts.
#[derive(Serialize, JsonSchema)]
pub struct TransferParams<'a> {
    remote_engine_id: &'a str,
    remote_request_id: &'a str,
}

impl<'a> TransferParams<'a> {
    pub fn of(server: &'a Server, request: &'a Request) -> Option<Self> {
        let sender = server.block_sender().filter(|_| request.options.leases_prompts)?;
        Some(Self { remote_engine_id: &sender.engine_id, remote_request_id: &request.id })
    }
}

pub async fn send_blocks(body: Body) -> Result<Response, ApiError> {
    let check: Check<_> = |_, fields| {
        let claim = serde_json::from_value(std::mem::take(fields).into_map().into());
        let mut claim: Claim = claim.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        let keys: Result<Vec<BlockKey>, _> = std::mem::take(&mut claim.keys).iter().map(|key| key.parse()).collect();
        Ok((claim, keys.map_err(|error| FieldError::new("keys", error))?))
    };
    let (context, (claim, keys)) = body.read(None, check).await?;
    let sender = context.server.block_sender().filter(|sender| *sender.engine_id == claim.engine_id);
    let sender = sender.ok_or_else(|| ApiError::new(StatusCode::GONE, "this server has another engine id"))?;
    let lease = sender.claim((Arc::from(claim.request_id), claim.prompt));
    let Some(wanted) = claim.namespace else { return Ok(().into_response()) };
    let namespace = context.server.engine.status().namespace.filter(|own| hex::encode(own.0) == wanted);
    let namespace = namespace
        .ok_or_else(|| ApiError::new(StatusCode::CONFLICT, "this server has other weights or another arithmetic"))?;
    let blocks = sender.send(lease, namespace, keys).await.map(Ok::<_, Infallible>);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], axum::body::Body::from_stream(blocks)).into_response())
}
