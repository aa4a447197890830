//! Writes the trace file and the logit dumps. Each has a thread of its own, so that a slow or full disk delays no
//! request.

mod write_queue;

use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use self::write_queue::WriteQueue;
use super::npy;
use crate::backend::LogitsRow;
use crate::sampling::Trace;

const TRACE_VERSION: u32 = 1;
const DUMP_VERSION: u32 = 1;
const TRACE_BACKLOG_BYTES: usize = 16 << 20;
const DUMP_BACKLOG_BYTES: usize = 48 << 20;
/// One step can produce more rows than the queue holds, and faster than any disk writes them. The rows wait for room as
/// long as the writer is less than this far behind.
const DUMP_LAG: Duration = Duration::from_secs(1);
/// The files reveal prompts and outputs, so only the server's user may read them.
const PRIVATE_FILE: u32 = 0o600;
const PRIVATE_FOLDER: u32 = 0o700;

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

#[derive(Default)]
pub struct Recorder {
    traces: Option<WriteQueue<TraceLine>>,
    dumps: Option<WriteQueue<DumpRow>>,
}

impl Recorder {
    pub fn open(trace_file: Option<&Path>, dump_folder: Option<PathBuf>) -> Result<Self> {
        let mut recorder = Self::default();
        if let Some(path) = trace_file {
            let file = open_trace_file(path).with_context(|| {
                format!("cannot open {}; give --trace-file a file that this user owns and can write", path.display())
            })?;
            let write = move |line| append_line(&file, &line);
            recorder.traces = Some(WriteQueue::spawn("--trace-file", TRACE_BACKLOG_BYTES, Duration::ZERO, write)?);
        }
        if let Some(folder) = dump_folder {
            DirBuilder::new().recursive(true).mode(PRIVATE_FOLDER).create(&folder).with_context(|| {
                format!("cannot create {}; give --dump-logits a folder that can be written", folder.display())
            })?;
            let write = move |row| append_row(&folder, &row);
            recorder.dumps = Some(WriteQueue::spawn("--dump-logits", DUMP_BACKLOG_BYTES, DUMP_LAG, write)?);
        }
        Ok(recorder)
    }

    pub fn wants_traces(&self) -> bool {
        self.traces.as_ref().is_some_and(WriteQueue::is_open)
    }

    /// If logits are dumped, recording may wait for the disk, so sampling must then run in the background.
    pub fn dumps_logits(&self) -> bool {
        self.dumps.as_ref().is_some_and(WriteQueue::is_open)
    }

    pub fn record(&self, request_id: &Arc<str>, choice: usize, position: usize, row: LogitsRow, trace: Option<&Trace>) {
        if let (Some(traces), Some(trace)) = (&self.traces, trace) {
            let line = || TraceLine {
                version: TRACE_VERSION,
                request_id: Arc::clone(request_id),
                choice,
                trace: trace.clone(),
            };
            traces.push(trace.heap_bytes(), line);
        }
        if let Some(dumps) = self.dumps.as_ref().filter(|dumps| dumps.is_open()) {
            let (file_name, logits) = (format!("{request_id}-{choice}.v{DUMP_VERSION}.npy"), row.logits());
            dumps.push(file_name.len() + size_of_val(logits), || DumpRow {
                file_name,
                position,
                logits: logits.into(),
            });
        }
    }

    /// Waits briefly until all records so far are written, so that the files are complete when a client has its
    /// response.
    pub async fn flush(&self) {
        if let Some(traces) = &self.traces {
            traces.flush().await;
        }
        if let Some(dumps) = &self.dumps {
            dumps.flush().await;
        }
    }
}

/// An existing file is made private too. A device or a FIFO stores nothing and may be shared, so it keeps its mode.
fn open_trace_file(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().create(true).append(true).mode(PRIVATE_FILE).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() && metadata.permissions().mode() & 0o077 != 0 {
        file.set_permissions(Permissions::from_mode(PRIVATE_FILE))?;
    }
    Ok(file)
}

fn append_line(mut file: &File, line: &TraceLine) -> io::Result<()> {
    let mut bytes = serde_json::to_vec(line)?;
    bytes.push(b'\n');
    let length = file.metadata()?.len();
    // A partly written line is cut off, or it would corrupt the first line of the next run too.
    file.write_all(&bytes).inspect_err(|_| _ = file.set_len(length))
}

/// The header is written after the row, so the file is valid at every moment.
fn append_row(folder: &Path, row: &DumpRow) -> io::Result<()> {
    let path = folder.join(&row.file_name);
    let file = OpenOptions::new().create(true).write(true).truncate(false).mode(PRIVATE_FILE).open(path)?;
    let bytes: &[u8] = bytemuck::cast_slice(&row.logits);
    file.write_all_at(bytes, (npy::HEADER_BYTES + row.position * bytes.len()) as u64)?;
    file.write_all_at(&npy::header("<f4", &[row.position + 1, row.logits.len()]), 0)
}
