//! Serves HTTP/1.1 on one connection, with bounded buffers and timeouts for reading headers and writing responses.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::Watcher;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;
use tokio_io_timeout::TimeoutWriter;

use super::connections::Connection;
use super::drain_body;
use super::socket::Stream;

/// The size of hyper's buffer in each direction, which also limits the size of a request's headers.
const BUFFER_BYTES: usize = 32 << 10;

/// Each request uses the current router: first the one that answers 503 while the model loads, and then the real one.
pub async fn serve_connection(
    stream: Box<dyn Stream>,
    connection: Arc<Connection>,
    router: watch::Receiver<Router>,
    timeout: Duration,
    shutdown: Watcher,
) {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(timeout));
    let socket = Socket { stream: Box::pin(stream), connection: Arc::clone(&connection) };
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        let busy = connection.mark_busy();
        if let Some(overload) = connection.all.overload() {
            request.extensions_mut().insert(overload);
        }
        let response = TowerToHyperService::new(router.borrow().clone()).call(drain_body::wrap(request, timeout));
        // `map_err` only ties the guard to the body. With `map_frame`, the body would lose its length.
        let keep_busy = move |error| {
            let _busy = &busy;
            error
        };
        async move { Ok::<_, Infallible>(response.await?.map(|body| body.map_err(keep_busy))) }
    });
    let mut settings = http1::Builder::new();
    settings.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(BUFFER_BYTES);
    // A connection's errors concern only its client. A request that has just arrived goes before an eviction.
    tokio::select! {
        biased;
        _ = shutdown.watch(settings.serve_connection(TokioIo::new(socket), service)) => {}
        () = connection.evicted() => {}
    }
}

struct Socket {
    stream: Pin<Box<TimeoutWriter<Box<dyn Stream>>>>,
    connection: Arc<Connection>,
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = self.stream.as_mut().poll_write_vectored(context, parts);
        if matches!(&written, Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::TimedOut) {
            tracing::info!("dropping an answer that its client does not read (limits.request_seconds)");
            TimeoutWriter::get_ref(&self.stream).discard_unsent();
        }
        written
    }

    /// Without vectored writes, hyper copies each response into a buffer that it never shrinks.
    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this only when its own buffer is empty.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.connection.on_flush();
        self.stream.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(context)
    }
}
