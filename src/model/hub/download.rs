//! Downloads a blob into the cache. The file gets its final name only once its size and checksum have been verified.

use std::cell::Cell;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;

use super::cache::{Cache, INCOMPLETE, unwritable};
use super::checksum::is_checksum;
use super::client::{Client, RemoteFile, STALL_WARNING_AFTER, header, transient};

/// The Hub does not send its largest files in one response, so they are requested in ranges of this size.
const MAX_RANGE_BYTES: u64 = 16 << 30;

pub fn download(client: &Client, cache: &Cache, remote: &RemoteFile) -> Result<()> {
    let RemoteFile { name, etag, .. } = remote;
    let blob = cache.blob(etag);
    if cache.matches_remote(&blob, remote)? {
        return Ok(());
    }
    let lock = cache.open_lock(etag)?;
    // On a file system without locks, each process downloads to a file of its own.
    let suffix = if wait_for_lock(&lock, name) { String::new() } else { format!(".{:x}", rand::random::<u32>()) };
    if cache.matches_remote(&blob, remote)? {
        return Ok(());
    }
    let path = cache.blob(&format!("{etag}{suffix}.{INCOMPLETE}"));
    // A partial download from an earlier start is resumed only if a checksum can verify the result.
    let open = || File::options().write(true).create(true).truncate(!is_checksum(etag)).open(&path);
    let file = fs::create_dir_all(cache.blob("")).and_then(|()| open()).with_context(|| unwritable(&path))?;
    for _ in 0..2 {
        let length = file.metadata()?.len();
        let bar = progress_bar(remote, length)?;
        let mut transfer = Transfer { client, remote, path: &path, file: &file, length, max_length: length, bar };
        client.retry_download(name, |has_progressed| transfer.run(has_progressed))?;
        file.sync_all().with_context(|| unwritable(&path))?;
        if cache.matches_remote(&path, remote)? {
            return fs::rename(&path, &blob).with_context(|| unwritable(&blob));
        }
        tracing::warn!("the download of {name} has the wrong size or checksum, and is thrown away");
        file.set_len(0).with_context(|| unwritable(&path))?;
    }
    Err(transient(format!("{name} came twice with the wrong size or checksum; check the proxy and HF_ENDPOINT")))
}

/// Waits for the lock, and returns false if the file system has no locks. The holder's own timeouts bound the wait.
fn wait_for_lock(lock: &File, name: &str) -> bool {
    let mut next_log_time = Instant::now() + Duration::from_secs(1);
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(50)),
            outcome => return outcome.is_ok(),
        }
        if Instant::now() >= next_log_time {
            tracing::info!("waiting for another process, which is downloading {name}");
            next_log_time += STALL_WARNING_AFTER;
        }
    }
}

struct Transfer<'a> {
    client: &'a Client,
    remote: &'a RemoteFile,
    path: &'a Path,
    file: &'a File,
    length: u64,
    /// The greatest length that the file has had. Only bytes beyond it count as progress, because a server may ignore
    /// ranges and drop the connection at the same offset each time.
    max_length: u64,
    bar: ProgressBar,
}

impl Transfer<'_> {
    /// Resumes the download from the current end of the file.
    fn run(&mut self, has_progressed: &Cell<bool>) -> Result<()> {
        let Some(size) = self.remote.size else { return self.receive(None, has_progressed) };
        while self.length < size {
            let (start, end) = (self.length, size.min(self.length + MAX_RANGE_BYTES));
            self.receive((end - start < size).then(|| format!("bytes={start}-{}", end - 1)), has_progressed)?;
            if self.length < end {
                return Err(transient(format!("the answer ended after {} of {size} bytes", self.length)));
            }
        }
        Ok(())
    }

    fn receive(&mut self, range: Option<String>, has_progressed: &Cell<bool>) -> Result<()> {
        let Self { client, remote, path, file, .. } = *self;
        let mut response = client.get(&remote.url, range.as_deref())?;
        let resumes = |range: &str| range.starts_with(&format!("bytes {}-", self.length));
        let lengths = response.content_length().zip(remote.size);
        match (response.status(), lengths.filter(|(length, size)| length != size)) {
            (StatusCode::PARTIAL_CONTENT, _) if header(&response, "content-range").is_some_and(resumes) => {}
            (StatusCode::OK, None) => {
                self.length = 0;
                file.set_len(0).with_context(|| unwritable(path))?;
            }
            (StatusCode::OK, Some((length, size))) => {
                return Err(transient(format!("the answer has {length} bytes, not {size}")));
            }
            (status, _) => return Err(transient(format!("the answer, {status}, is not what was asked for"))),
        }
        while let Some(bytes) = client.block_on(client.download_timeout, response.chunk())? {
            let length = self.length + bytes.len() as u64;
            if remote.size.is_some_and(|size| length > size) {
                return Err(transient("the answer is longer than the file"));
            }
            file.write_all_at(&bytes, self.length).with_context(|| unwritable(path))?;
            has_progressed.set(has_progressed.get() || length > self.max_length);
            (self.length, self.max_length) = (length, length.max(self.max_length));
            self.report_progress();
        }
        Ok(())
    }

    fn report_progress(&self) {
        // The progress bar is hidden without a terminal, so each tenth of a large file is logged.
        if let Some(size) = self.remote.size.filter(|&size| self.bar.is_hidden() && size > 50 << 20) {
            let [before, now] = [self.bar.position(), self.length].map(|bytes| bytes * 10 / size);
            if now > before && self.length < size {
                tracing::info!("downloading {}: {}% of {} MiB", self.remote.name, 10 * now, size >> 20);
            }
        }
        self.bar.set_position(self.length);
    }
}

fn progress_bar(remote: &RemoteFile, position: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let bar = remote.size.map_or_else(ProgressBar::no_length, ProgressBar::new);
    Ok(bar.with_style(style).with_message(remote.name.clone()).with_position(position))
}
