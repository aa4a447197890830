//! The accept loop and graceful shutdown. The server accepts connections while the model loads, and until a signal
//! arrives or the engine stops. It then lets the open requests finish.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use futures_util::future::OptionFuture;
use hyper_util::server::graceful::GracefulShutdown;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::connections::{Connections, RETRY_INTERVAL};
use super::{Access, Listener, Server, StartupStage, root_path, routes, transport};
use crate::backend::signals::is_hangup_ignored;
use crate::engine::ControlCommand;

/// How long clients get to receive the end of a response that the shutdown aborted.
const FINAL_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// The usual stack size of a main thread.
const LOADER_STACK_BYTES: usize = 8 << 20;

pub struct ListenOptions {
    pub access: Access,
    pub root_path: Option<String>,
    pub max_connections: usize,
    pub request_time: Duration,
    pub drain_time: Duration,
}

/// The receiver resolves if the engine stops.
pub type Loaded = (Server, oneshot::Receiver<Result<()>>);

/// `load` runs on a thread of its own, so that a signal stops the server without waiting for it. It reports its stage
/// through its argument.
pub async fn listen(
    listener: Listener,
    options: ListenOptions,
    load: impl FnOnce(&dyn Fn(StartupStage)) -> Result<Loaded> + Send + 'static,
) -> Result<()> {
    let mut signals = Signals::new()?;
    let (ready_line, connections) = (listener.ready_line(), Connections::new(options.max_connections)?);
    let ListenOptions { access, root_path, request_time, drain_time, .. } = options;
    let starting = move |stage| routes::starting(&access, stage);
    let router = watch::Sender::new(starting(StartupStage::Loading));
    let shutdown = GracefulShutdown::new();
    let (server, outcome, deadline) = {
        let mut accepting = pin!(accept(listener, &connections, &router, request_time, &shutdown));
        let ((report, loaded), shown) = (oneshot::channel(), router.clone());
        let loader = std::thread::Builder::new().name("loader".into()).stack_size(LOADER_STACK_BYTES);
        loader.spawn(move || _ = report.send(load(&|stage| _ = shown.send_replace(starting(stage)))))?;
        let (server, stopped) = tokio::select! {
            never = &mut accepting => match never {},
            loaded = loaded => loaded.context("loading stopped unexpectedly")??,
            () = signals.next() => {
                tracing::info!("stopping before the model has loaded");
                return Ok(());
            }
        };
        let server = Arc::new(server);
        let _ = router.send_replace(root_path::strip(routes::router(&server), root_path.as_deref()));
        tracing::info!("{ready_line}");
        let (outcome, deadline) = tokio::select! {
            never = accepting => match never {},
            outcome = stopped => (outcome.context("the engine stopped unexpectedly").flatten(), Instant::now()),
            deadline = drain(&server, &mut signals, drain_time) => (Ok(()), deadline),
        };
        (server, outcome, deadline)
    };
    let finish = async {
        _ = timeout_at(deadline.max(Instant::now() + FINAL_WRITE_TIMEOUT), shutdown.shutdown()).await;
        server.flush_cache_dir().await;
    };
    tokio::select! {
        () = finish => {}
        () = signals.next() => {}
    }
    outcome
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    /// `None` under `nohup`, whose purpose is to outlive the terminal.
    hangup: Option<Signal>,
}

impl Signals {
    fn new() -> io::Result<Self> {
        let hangup = (!is_hangup_ignored()).then(|| signal(SignalKind::hangup())).transpose()?;
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())?, hangup })
    }

    /// SIGHUP counts only as the first signal, because a terminal that closes can send it twice.
    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
            Some(_) = OptionFuture::from(self.hangup.as_mut().map(Signal::recv)) => {}
        }
        self.hangup = None;
    }
}

/// Waits for a signal, and then for the open requests to finish. Returns the deadline for sending their responses.
async fn drain(server: &Server, signals: &mut Signals, time: Duration) -> Instant {
    signals.next().await;
    server.is_draining.store(true, Ordering::Relaxed);
    let (tracker, deadline) = (&server.engine.tracker, Instant::now() + time);
    tracing::info!("stopping; {} open requests get up to {time:?}, or until the next signal", tracker.open_requests());
    let drained = async {
        while tracker.open_requests() > 0 {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        biased;
        () = drained => return deadline,
        () = sleep_until(deadline) => {}
        () = signals.next() => {}
    }
    tracing::warn!("aborting {} requests", tracker.open_requests());
    // A stuck engine must not delay the exit.
    let _ = timeout_at(Instant::now() + FINAL_WRITE_TIMEOUT, server.engine.control(ControlCommand::Shutdown)).await;
    Instant::now()
}

async fn accept(
    listener: Listener,
    connections: &Arc<Connections>,
    router: &watch::Sender<Router>,
    timeout: Duration,
    shutdown: &GracefulShutdown,
) -> Infallible {
    loop {
        match listener.accept().await {
            Ok(stream) => {
                let (connection, router) = (connections.admit().await, router.subscribe());
                tokio::spawn(transport::serve_connection(stream, connection, router, timeout, shutdown.watcher()));
            }
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            // The process has run out of file descriptors, or the kernel out of memory.
            Err(error) => {
                connections.evict(format_args!("cannot accept connections: {error}"));
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}
