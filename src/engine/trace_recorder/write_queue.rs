//! A queue to a writer thread, bounded in bytes. The first error closes it permanently, with one warning.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

/// How long a response waits for its records to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

struct Entry<T> {
    record: T,
    bytes: usize,
    queued: Instant,
}

struct Backlog {
    bytes: usize,
    /// When the record that is being written was queued.
    oldest: Instant,
    /// The number of records that have ever been pushed.
    pushed: u64,
}

struct Shared {
    flag: &'static str,
    backlog: Mutex<Backlog>,
    has_shrunk: Condvar,
    has_failed: AtomicBool,
}

impl Shared {
    fn close_with_warning(&self, cause: impl std::fmt::Display) {
        if !self.has_failed.swap(true, Relaxed) {
            tracing::warn!("{} records nothing more until the next start: {cause}", self.flag);
        }
        self.has_shrunk.notify_all();
    }
}

pub struct WriteQueue<T> {
    shared: Arc<Shared>,
    entries: Sender<Entry<T>>,
    written: watch::Receiver<u64>,
    max_bytes: usize,
    max_lag: Duration,
}

impl<T: Send + 'static> WriteQueue<T> {
    /// If the queue is full, a record waits for room only while the oldest queued record is younger than `max_lag`.
    pub fn spawn(
        flag: &'static str,
        max_bytes: usize,
        max_lag: Duration,
        mut write: impl FnMut(T) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let ((entries, inbox), (count, written)) = (channel(), watch::channel(0));
        let backlog = Mutex::new(Backlog { bytes: 0, oldest: Instant::now(), pushed: 0 });
        let shared = Arc::new(Shared { flag, backlog, has_shrunk: Condvar::new(), has_failed: false.into() });
        let queue = Self { shared: Arc::clone(&shared), entries, written, max_bytes, max_lag };
        std::thread::Builder::new().name("recorder".into()).spawn(move || {
            for Entry { record, bytes, queued } in inbox {
                shared.backlog.lock().oldest = queued;
                if let Err(error) = write(record) {
                    return shared.close_with_warning(error);
                }
                shared.backlog.lock().bytes -= bytes;
                shared.has_shrunk.notify_all();
                count.send_modify(|count| *count += 1);
            }
        })?;
        Ok(queue)
    }

    pub fn is_open(&self) -> bool {
        !self.shared.has_failed.load(Relaxed)
    }

    /// `heap_bytes` is the memory that the record will own. `record` is called only once there is room for it.
    pub fn push(&self, heap_bytes: usize, record: impl FnOnce() -> T) {
        let (bytes, mut backlog) = (size_of::<Entry<T>>() + heap_bytes, self.shared.backlog.lock());
        while self.is_open() && backlog.bytes > 0 && backlog.bytes + bytes > self.max_bytes {
            let Some(time) = self.max_lag.checked_sub(backlog.oldest.elapsed()) else {
                return self.shared.close_with_warning("the disk cannot keep up");
            };
            self.shared.has_shrunk.wait_for(&mut backlog, time);
        }
        if self.is_open() {
            let queued = Instant::now();
            if backlog.bytes == 0 {
                backlog.oldest = queued;
            }
            backlog.bytes += bytes;
            backlog.pushed += 1;
            drop(backlog);
            // Sending fails only if the thread has ended after a write error.
            let _ = self.entries.send(Entry { record: record(), bytes, queued });
        }
    }

    /// Waits for the records pushed so far, but no longer than [`FLUSH_TIMEOUT`].
    pub async fn flush(&self) {
        let (pushed, mut written) = (self.shared.backlog.lock().pushed, self.written.clone());
        if self.is_open() {
            let _ = tokio::time::timeout(FLUSH_TIMEOUT, written.wait_for(|&count| count >= pushed)).await;
        }
    }
}
