//! Reads and discards the part of a request's body that no route read.
//!
//! Otherwise hyper closes the connection after an early response, such as a 401, without a `Connection: close` header.
//! A client that is still sending then gets a TCP reset in place of the response, and a client that reuses the
//! connection loses its next request.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use futures_util::{Stream, StreamExt};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};

/// The time by which the client must have sent the whole body, whether it is read or drained. Every request has this
/// extension.
#[derive(Clone, Copy)]
pub struct Deadline(pub Instant);

pub fn wrap(mut request: Request<Incoming>, timeout: Duration) -> Request {
    let deadline = Instant::now() + timeout;
    request.extensions_mut().insert(Deadline(deadline));
    request.map(|body| Body::from_stream(DrainOnDrop { chunks: Body::new(body).into_data_stream(), deadline }))
}

struct DrainOnDrop {
    chunks: BodyDataStream,
    deadline: Instant,
}

impl Stream for DrainOnDrop {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.chunks.poll_next_unpin(context)
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if !self.chunks.is_end_stream() {
            let mut rest = std::mem::replace(&mut self.chunks, Body::empty().into_data_stream());
            tokio::spawn(timeout_at(self.deadline, async move { while let Some(Ok(_)) = rest.next().await {} }));
        }
    }
}
