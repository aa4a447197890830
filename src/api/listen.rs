//! Accepts connections until a signal or the engine's end, and then lets the open requests finish.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{Server, routes};
use crate::engine::Order;

/// How long clients get to receive the end of a request that the server cuts short.
const FAREWELL: Duration = Duration::from_secs(2);

/// `stopped` resolves if the engine ends.
pub async fn listen(
    listener: std::net::TcpListener,
    server: Server,
    stopped: oneshot::Receiver<Result<()>>,
    drain_time: Duration,
) -> Result<()> {
    let mut signals = Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    listener.set_nonblocking(true)?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let server = Arc::new(server);
    // Each connection holds a receiver, so the channel closes with the last of them.
    let closing = watch::Sender::new(());
    let (outcome, deadline) = tokio::select! {
        never = accept(TcpListener::from_std(listener)?, &server, &closing) => match never {},
        outcome = stopped => (outcome.context("the engine stopped unexpectedly").flatten(), Instant::now()),
        deadline = drain(&server, &mut signals, drain_time) => (Ok(()), deadline),
    };
    closing.send_replace(());
    tokio::select! {
        _ = timeout_at(deadline.max(Instant::now() + FAREWELL), closing.closed()) => {}
        () = signals.next() => {}
    }
    outcome
}

struct Signals([Signal; 2]);

impl Signals {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Waits for a signal, and then for the engine's work. The result is the time until which answers may still be sent.
async fn drain(server: &Server, signals: &mut Signals, time: Duration) -> Instant {
    signals.next().await;
    server.is_draining.store(true, Ordering::Relaxed);
    let (traffic, deadline) = (&server.engine.traffic, Instant::now() + time);
    tracing::info!("stopping; {} open requests get up to {time:?}, or until the next signal", traffic.open_requests());
    let drained = async {
        while traffic.open_requests() > 0 {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        biased;
        () = drained => return deadline,
        () = sleep_until(deadline) => {}
        () = signals.next() => {}
    }
    tracing::warn!("aborting {} requests", traffic.open_requests());
    // An engine that is stuck must not hold up the exit.
    let _ = timeout_at(Instant::now() + FAREWELL, server.engine.order(Order::Abort(None))).await;
    Instant::now()
}

async fn accept(
    mut listener: TcpListener,
    server: &Arc<Server>,
    closing: &watch::Sender<()>,
) -> std::convert::Infallible {
    let (router, patience) = (routes::router(server), server.limits().request_seconds.seconds());
    loop {
        // This form waits and tries again when the process is out of file descriptors.
        let (stream, _) = Listener::accept(&mut listener).await;
        tokio::spawn(converse(stream, router.clone(), patience, closing.subscribe()));
    }
}

async fn converse(stream: TcpStream, router: Router, patience: Duration, mut closing: watch::Receiver<()>) {
    // A token is a small write, which Nagle's algorithm would hold back. Without the option it is only late.
    let _ = stream.set_nodelay(true);
    let mut settings = http1::Builder::new();
    settings.timer(TokioTimer::new()).header_read_timeout(patience);
    let mut connection =
        std::pin::pin!(settings.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    // A connection's errors are its client's own.
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
