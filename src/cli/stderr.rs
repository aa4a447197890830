//! A non-blocking log writer. Lines go to standard error through a bounded queue, so a stalled reader blocks only the
//! log thread.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// At exit, the process waits this long for each queued line to be written, and at most `EXIT_TIMEOUT` in total.
const LINE_TIMEOUT: Duration = Duration::from_secs(2);
const EXIT_TIMEOUT: Duration = Duration::from_secs(8);

struct Queue {
    lines: VecDeque<Vec<u8>>,
    /// The size of the queued lines, including the line that is being written.
    bytes: usize,
    max_bytes: usize,
    dropped: usize,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, max_bytes: MAX_QUEUED_BYTES, dropped: 0 });
static QUEUED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Treats each write as one line, which is queued whole, or dropped whole if the queue is full.
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if queue.bytes >= queue.max_bytes {
            queue.dropped += 1;
        } else {
            queue.bytes += line.len();
            queue.lines.push_back(line.into());
            QUEUED.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines() {
    loop {
        let next = QUEUED.wait_while(queue(), |queue| queue.lines.is_empty());
        let line = next.unwrap_or_else(PoisonError::into_inner).lines.pop_front().unwrap_or_default();
        if io::stderr().write_all(&line).is_err() {
            queue().dropped += 1;
        } else if queue().bytes - line.len() < MAX_QUEUED_BYTES / 2 {
            report_dropped();
        }
        queue().bytes -= line.len();
        WRITTEN.notify_all();
    }
}

fn report_dropped() {
    let dropped = std::mem::take(&mut queue().dropped);
    if dropped > 0 {
        tracing::warn!("dropped {dropped} lines of the log, because standard error did not take them");
    }
}

/// Dropping this guard waits for the queued lines to be written.
pub struct FlushGuard(());

/// Starts the log thread, and routes panic messages through its queue too.
pub fn start() -> io::Result<FlushGuard> {
    std::thread::Builder::new().name("log".into()).spawn(write_lines)?;
    std::panic::set_hook(Box::new(|panic| {
        let (thread, backtrace) = (std::thread::current(), Backtrace::capture());
        let frames =
            if backtrace.status() == BacktraceStatus::Captured { backtrace.to_string() } else { String::new() };
        _ = Writer.write_all(format!("thread '{}' {panic}\n{frames}", thread.name().unwrap_or("unnamed")).as_bytes());
    }));
    Ok(FlushGuard(()))
}

impl FlushGuard {
    /// Raises the size limit, so that the final error message fits even if the queue is full.
    pub fn prepare_exit(&self) {
        queue().max_bytes *= 2;
        report_dropped();
    }
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        let (mut queue, started) = (queue(), Instant::now());
        while queue.bytes > 0 && started.elapsed() < EXIT_TIMEOUT {
            match WRITTEN.wait_timeout(queue, LINE_TIMEOUT) {
                Ok((next, wait)) if !wait.timed_out() => queue = next,
                _ => return,
            }
        }
    }
}
