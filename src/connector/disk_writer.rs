//! The thread that writes blocks to the disk, and keeps the folder within its limit.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::disk_folder::DiskFolder;
use super::exports::Exports;
use crate::engine::{BlockKey, CacheHandle, DiskJob, Namespace, RequestTracker};

/// If a slow disk lets this many blocks queue up, later prefixes are not saved. The queue holds only their keys.
const MAX_QUEUED_KEYS: usize = 1 << 18;
/// An eviction frees this part of the limit, so that the folder is listed only now and then.
const SLACK_DIVISOR: u64 = 10;

pub struct DiskWriter {
    jobs: mpsc::Sender<DiskJob>,
    queued_keys: Arc<AtomicUsize>,
}

fn num_keys(job: &DiskJob) -> usize {
    if let DiskJob::Save(_, keys) = job { keys.len() } else { 0 }
}

impl DiskWriter {
    /// Lists the folder before it returns, so that the first request finds its blocks.
    pub fn start(folder: Arc<DiskFolder>, cache: CacheHandle, tracker: Arc<RequestTracker>) -> Result<Self> {
        let mut worker = Worker { folder, cache, tracker, used: 0, unlisted: 0, is_failing: false };
        worker.evict(worker.folder.limit, None);
        let DiskFolder { path, limit, .. } = &*worker.folder;
        tracing::info!(
            "the prefix cache continues in {path:?}, which has {} of {} MiB",
            worker.used >> 20,
            limit >> 20
        );
        let (jobs, inbox) = mpsc::channel();
        let queued_keys = Arc::new(AtomicUsize::new(0));
        let queued = Arc::clone(&queued_keys);
        std::thread::Builder::new().name("disk".into()).spawn(move || {
            for job in inbox {
                queued.fetch_sub(num_keys(&job), Ordering::Relaxed);
                worker.run(job);
            }
        })?;
        Ok(Self { jobs, queued_keys })
    }

    pub fn queue(&self, job: DiskJob) {
        if num_keys(&job) == 0 || self.queued_keys.load(Ordering::Relaxed) < MAX_QUEUED_KEYS {
            self.queued_keys.fetch_add(num_keys(&job), Ordering::Relaxed);
            _ = self.jobs.send(job);
        }
    }
}

struct Worker {
    folder: Arc<DiskFolder>,
    cache: CacheHandle,
    tracker: Arc<RequestTracker>,
    /// The folder's bytes at the last listing, plus those written since.
    used: u64,
    /// The bytes written since then. Other servers may have written as much.
    unlisted: u64,
    /// Whether the last write failed. Only the first failure of a run is logged.
    is_failing: bool,
}

impl Worker {
    fn run(&mut self, job: DiskJob) {
        match job {
            DiskJob::Save(namespace, keys) => {
                if let Err(error) = self.save(namespace, keys)
                    && !std::mem::replace(&mut self.is_failing, true)
                {
                    tracing::warn!(
                        "cannot write to {:?}, so prompts will be computed again: {error:#}",
                        self.folder.path
                    );
                }
            }
            DiskJob::Clear(namespace) => {
                self.evict(self.folder.limit, Some(namespace));
                self.folder.index.finish_clear();
            }
            DiskJob::Notify(done) => _ = done.send(()),
        }
    }

    fn evict(&mut self, max_bytes: u64, unwanted: Option<Namespace>) {
        let is_unwanted = |name: &_| unwanted.is_some_and(|namespace| namespace.has(name));
        (self.used, self.unlisted) = (self.folder.evict(max_bytes, is_unwanted), 0);
        self.tracker.metrics.disk_bytes.set(self.used as i64);
    }

    fn save(&mut self, namespace: Namespace, mut keys: Vec<BlockKey>) -> Result<()> {
        let (folder, sizes, now) = (Arc::clone(&self.folder), self.cache.sizes, SystemTime::now());
        let (slack, mut total) = (folder.limit / SLACK_DIVISOR, 0);
        folder.create()?;
        // A prefix that is too large would evict its own blocks, so only its start is kept.
        let fitting = keys.iter().take_while(|&&key| {
            total += folder.cost(sizes.get(key));
            total <= folder.limit - slack
        });
        keys.truncate(fitting.count());
        // A recurrent model cannot use the pages that no state follows.
        while sizes.state > 0 && keys.pop_if(|key| matches!(key, BlockKey::Page(..))).is_some() {}
        // Later blocks count as older, so that the end of a prefix is evicted before its start.
        let timed = keys.into_iter().zip((0..).map(|index| now - Duration::from_micros(index)));
        let (missing, times): (Vec<_>, Vec<_>) =
            timed.filter(|&(key, time)| !folder.touch(&namespace.name(key), time, sizes.get(key))).unzip();
        for ((key, bytes), time) in Exports::new(&self.cache, namespace, missing).zip(times) {
            let Ok(bytes) = bytes.blocking_recv() else { continue };
            let cost = folder.cost(bytes.len());
            if self.used + cost > folder.limit || self.unlisted > slack {
                self.evict((folder.limit - slack).min(folder.limit - cost), None);
            }
            let written = folder.write(&namespace.name(key), &bytes, time);
            if written
                .as_ref()
                .is_err_and(|error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
            {
                // This leaves room for the next prefix.
                self.evict(self.used - self.used / SLACK_DIVISOR, None);
            }
            written?;
            (self.used, self.unlisted, self.is_failing) = (self.used + cost, self.unlisted + cost, false);
            self.tracker.metrics.disk_bytes.set(self.used as i64);
            self.tracker.metrics.blocks_saved.inc();
        }
        Ok(())
    }
}
