//! Writes the trace file and the logit dumps, on a thread of its own so that a slow or full disk holds up no request.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use tokio::sync::oneshot;

use crate::backend::Row;
use crate::sampling::Trace;

const TRACE_VERSION: u32 = 1;
const DUMP_VERSION: u32 = 1;
/// The `.npy` header is padded to this, so that it can be rewritten in place as rows are added.
const NPY_HEADER_BYTES: usize = 128;
/// How long a response waits for its records to be written.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize)]
struct TraceLine {
    version: u32,
    request_id: Arc<str>,
    choice: usize,
    #[serde(flatten)]
    trace: Trace,
}

struct DumpRow {
    file_name: String,
    position: usize,
    logits: Vec<f32>,
}

enum Message<T> {
    Record(T),
    Flush(oneshot::Sender<()>),
}

/// A queue to a writing thread. The first failure closes it for good, with one warning.
struct Writer<T> {
    flag: &'static str,
    queue: SyncSender<Message<T>>,
    has_failed: Arc<AtomicBool>,
}

fn give_up(flag: &str, has_failed: &AtomicBool, cause: impl std::fmt::Display) {
    if !has_failed.swap(true, Relaxed) {
        tracing::warn!("{flag} records nothing more until the next start: {cause}");
    }
}

impl<T: Send + 'static> Writer<T> {
    fn spawn(
        flag: &'static str,
        backlog: usize,
        mut write: impl FnMut(T) -> io::Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (queue, messages) = sync_channel(backlog);
        let has_failed = Arc::new(AtomicBool::new(false));
        let writer = Self { flag, queue, has_failed: Arc::clone(&has_failed) };
        std::thread::Builder::new().name("recorder".into()).spawn(move || {
            let outcome = messages.iter().try_for_each(|message| match message {
                Message::Record(record) => write(record),
                Message::Flush(done) => Ok(_ = done.send(())),
            });
            outcome.unwrap_or_else(|error| give_up(flag, &has_failed, error));
        })?;
        Ok(writer)
    }

    fn send(&self, message: impl FnOnce() -> Message<T>) {
        if !self.has_failed.load(Relaxed) && self.queue.try_send(message()).is_err() {
            give_up(self.flag, &self.has_failed, "the disk cannot keep up");
        }
    }

    async fn flush(&self) {
        let (done, written) = oneshot::channel();
        self.send(|| Message::Flush(done));
        // The response goes out whether or not the disk answers.
        let _ = tokio::time::timeout(FLUSH_PATIENCE, written).await;
    }
}

#[derive(Default)]
pub struct Recorder {
    traces: Option<Writer<TraceLine>>,
    dumps: Option<Writer<DumpRow>>,
}

impl Recorder {
    pub fn open(trace_file: Option<&Path>, dump_folder: Option<PathBuf>) -> Result<Self> {
        let mut recorder = Self::default();
        if let Some(path) = trace_file {
            let file = OpenOptions::new().create(true).append(true).open(path);
            let file = file.with_context(|| {
                format!("cannot open {}; give --trace-file a file that can be written", path.display())
            })?;
            recorder.traces = Some(Writer::spawn("--trace-file", 1 << 16, move |line| append_line(&file, &line))?);
        }
        if let Some(folder) = dump_folder {
            std::fs::create_dir_all(&folder).with_context(|| {
                format!("cannot create {}; give --dump-logits a folder that can be written", folder.display())
            })?;
            recorder.dumps = Some(Writer::spawn("--dump-logits", 1 << 10, move |row| append_row(&folder, &row))?);
        }
        Ok(recorder)
    }

    pub fn wants_traces(&self) -> bool {
        self.traces.as_ref().is_some_and(|traces| !traces.has_failed.load(Relaxed))
    }

    pub fn record(&self, request_id: &Arc<str>, choice: usize, position: usize, row: Row, trace: Option<&Trace>) {
        if let (Some(traces), Some(trace)) = (&self.traces, trace) {
            let line = || TraceLine {
                version: TRACE_VERSION,
                request_id: Arc::clone(request_id),
                choice,
                trace: trace.clone(),
            };
            traces.send(|| Message::Record(line()));
        }
        if let Some(dumps) = &self.dumps {
            let file_name = format!("{request_id}-{choice}.v{DUMP_VERSION}.npy");
            dumps.send(|| Message::Record(DumpRow { file_name, position, logits: row.whole().to_vec() }));
        }
    }

    /// Waits a short while for what was recorded so far, so that a client that has its answer finds the files complete.
    pub async fn flush(&self) {
        if let Some(traces) = &self.traces {
            traces.flush().await;
        }
        if let Some(dumps) = &self.dumps {
            dumps.flush().await;
        }
    }
}

fn append_line(mut file: &File, line: &TraceLine) -> io::Result<()> {
    let mut bytes = serde_json::to_vec(line)?;
    bytes.push(b'\n');
    let length = file.metadata()?.len();
    // Half a line would spoil the first line of the next run too.
    file.write_all(&bytes).inspect_err(|_| _ = file.set_len(length))
}

/// The header is written after the row, so the file is valid at every moment.
fn append_row(folder: &Path, row: &DumpRow) -> io::Result<()> {
    let file = OpenOptions::new().create(true).write(true).truncate(false).open(folder.join(&row.file_name))?;
    let bytes: &[u8] = bytemuck::cast_slice(&row.logits);
    file.write_all_at(bytes, (NPY_HEADER_BYTES + row.position * bytes.len()) as u64)?;
    let description =
        format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", row.position + 1, row.logits.len());
    let width = NPY_HEADER_BYTES - 11;
    let header =
        [b"\x93NUMPY\x01\x00", &(width as u16 + 1).to_le_bytes()[..], format!("{description:width$}\n").as_bytes()]
            .concat();
    file.write_all_at(&header, 0)
}
