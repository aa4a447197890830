//! Limits the number of connections, and makes room for a new one by closing the one that has been idle longest.
//!
//! A connection is busy from the end of a request's headers until the last byte of the response is in the kernel's
//! buffer. Inference requests may keep only 15/16 of the connections busy, so that the health and control routes can
//! always get one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::ApiError;

/// A connection that has been idle for less than this is not evicted, since a request may be on its way.
const EVICTION_GRACE: Duration = Duration::from_millis(250);
/// How often a full server looks for an idle connection.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Connections {
    max: usize,
    /// The name of the setting that determined `max`, for messages.
    setting: &'static str,
    slots: Arc<Semaphore>,
    /// The eviction signal of each idle connection, ordered by the time at which it became idle and by its serial
    /// number.
    idle: Mutex<BTreeMap<(Instant, u64), Arc<Notify>>>,
    serial: AtomicU64,
    next_warning: Mutex<Instant>,
}

impl Connections {
    /// Raises the soft limit on file descriptors, and keeps some of them free for weights, dumps and the device.
    pub fn new(wanted: usize) -> Result<Arc<Self>> {
        let files = rlimit::increase_nofile_limit(u32::MAX.into())
            .or_else(|_| rlimit::Resource::NOFILE.get_soft())
            .context("cannot read the limit on open files")?;
        let room = files.saturating_sub((files / 4).clamp(32, 256)).max(2) as usize;
        let (max, setting) = if room < wanted { (room, "ulimit -n") } else { (wanted, "--max-connections") };
        Ok(Arc::new(Self {
            max,
            setting,
            slots: Arc::new(Semaphore::new(max)),
            idle: Mutex::default(),
            serial: AtomicU64::new(0),
            next_warning: Mutex::new(Instant::now()),
        }))
    }

    /// Waits for room for one more connection.
    pub async fn admit(self: &Arc<Self>) -> Arc<Connection> {
        let slot = loop {
            if self.slots.available_permits() == 0 {
                self.evict(format_args!("all {} connections are open (see {})", self.max, self.setting));
            }
            if let Ok(Ok(slot)) = tokio::time::timeout(RETRY_INTERVAL, Arc::clone(&self.slots).acquire_owned()).await {
                break slot;
            }
        };
        let connection = Connection {
            all: Arc::clone(self),
            serial: self.serial.fetch_add(1, Relaxed),
            state: Mutex::new(State::Busy),
            eviction: Arc::default(),
            _slot: slot,
        };
        connection.enter(State::Idle(Instant::now()));
        Arc::new(connection)
    }

    /// Asks the connection that has been idle longest to close.
    pub fn evict(&self, cause: std::fmt::Arguments) {
        if let Some((_, eviction)) = self.idle.lock().first_key_value() {
            eviction.notify_one();
        }
        let (mut next_warning, now) = (self.next_warning.lock(), Instant::now());
        if now >= *next_warning {
            *next_warning = now + WARNING_INTERVAL;
            tracing::warn!("{cause}, so those that have been idle longest are closed");
        }
    }

    /// Returns `Some` if more than 15/16 of the connections are busy.
    pub fn overload(&self) -> Option<Overload> {
        let busy = (self.max - self.slots.available_permits()).saturating_sub(self.idle.lock().len());
        let max = (self.max - self.max.div_ceil(16)).max(1);
        (busy > max).then_some(Overload { max, setting: self.setting })
    }
}

/// A request extension, set if the request arrived while too many connections were busy.
#[derive(Clone, Copy)]
pub struct Overload {
    max: usize,
    setting: &'static str,
}

pub async fn refuse_overload(request: Request) -> Result<Request, ApiError> {
    match request.extensions().get() {
        Some(Overload { max, setting }) if request.method() == Method::POST => Err(ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("this server is at its limit of {max} busy connections ({setting}); try again later"),
        )),
        _ => Ok(request),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle(Instant),
    Busy,
    /// The response's last bytes are still in hyper's buffer.
    Flushing,
}

pub struct Connection {
    pub all: Arc<Connections>,
    serial: u64,
    state: Mutex<State>,
    eviction: Arc<Notify>,
    _slot: OwnedSemaphorePermit,
}

impl Connection {
    fn enter(&self, state: State) {
        let before = std::mem::replace(&mut *self.state.lock(), state);
        if let State::Idle(since) = before {
            self.all.idle.lock().remove(&(since, self.serial));
        }
        if let State::Idle(since) = state {
            self.all.idle.lock().insert((since, self.serial), Arc::clone(&self.eviction));
        }
    }

    pub fn mark_busy(self: &Arc<Self>) -> BusyGuard {
        self.enter(State::Busy);
        BusyGuard(Arc::clone(self))
    }

    pub fn on_flush(&self) {
        if *self.state.lock() == State::Flushing {
            self.enter(State::Idle(Instant::now()));
        }
    }

    /// Resolves when the connection must close to make room.
    pub async fn evicted(&self) {
        loop {
            self.eviction.notified().await;
            if matches!(*self.state.lock(), State::Idle(since) if since.elapsed() >= EVICTION_GRACE) {
                return;
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Entering any state except `Idle` removes the connection from the list of idle ones.
        self.enter(State::Busy);
    }
}

/// Keeps a connection busy until hyper has taken the whole response.
pub struct BusyGuard(Arc<Connection>);

impl Drop for BusyGuard {
    fn drop(&mut self) {
        self.0.enter(State::Flushing);
    }
}
