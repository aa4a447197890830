//! Lets one user's servers on a host account for each other's KV caches, which only take memory as they fill.
//!
//! Each server writes a record to a private temporary folder, and keeps the record's file locked while it runs.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use super::host_memory;
use super::memory_limit::{CgroupId, Limit, Scope};

const VERSION: u32 = 1;
/// Sizing a cache is quick, so a server that holds the folder's lock for longer is taken to be stuck.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    pid: u32,
    start_time: u64,
    /// The process's resident bytes before it allocated its cache.
    resident: usize,
    bytes: usize,
    cgroups: Vec<CgroupId>,
}

impl Record {
    /// The reserved bytes that the process has not touched yet. `resident` is its current resident size, if that is
    /// visible.
    fn pending_bytes(&self, resident: Option<usize>) -> usize {
        self.bytes.saturating_sub(resident.map_or(0, |now| now.saturating_sub(self.resident)))
    }

    fn resident_now(&self) -> Option<usize> {
        // A pid from another container may belong to a different process here, so the start time must match too.
        let is_same_process =
            |process: &Process| self.pid != std::process::id() && process.start_time() == self.start_time;
        with_process(self.pid, |process| is_same_process(process).then(|| process.memory() as usize))
    }

    fn counts_against(&self, limit: &Limit) -> bool {
        match &limit.scope {
            Scope::Machine => true,
            Scope::Cgroup(id) => self.cgroups.contains(id),
            Scope::Process => false,
        }
    }
}

/// A lock on the folder of records. While it is held, no other server sizes its cache.
pub struct Reservations {
    folder: Result<(PathBuf, File)>,
}

impl Reservations {
    pub fn lock() -> Self {
        Self { folder: lock_folder() }
    }

    /// The host's free bytes that no other server has reserved.
    pub fn unreserved(&self) -> usize {
        let records = self.folder.iter().flat_map(|(folder, _)| live_records(folder));
        let records: Vec<_> = records.map(|record| (record.pending_bytes(record.resident_now()), record)).collect();
        unreserved(&host_memory::limits(), &records)
    }

    /// Reserves `bytes` on top of this process's current resident size, until the process exits.
    pub fn reserve(self, bytes: usize) -> Result<()> {
        let ((folder, _lock), pid) = (self.folder?, std::process::id());
        let own = with_process(pid, |process| Some((process.start_time(), process.memory() as usize)));
        let (start_time, resident) = own.unwrap_or_default();
        let cgroups = host_memory::limits().into_iter().filter_map(|limit| match limit.scope {
            Scope::Cgroup(id) => Some(id),
            _ => None,
        });
        let record = Record { version: VERSION, pid, start_time, resident, bytes, cgroups: cgroups.collect() };
        let path = folder.join(format!("{:x}.json", rand::random::<u64>()));
        let file = File::create_new(&path).with_context(|| format!("cannot write {}", path.display()))?;
        file.try_lock()?;
        serde_json::to_writer(&file, &record)?;
        // The file stays open and locked. The kernel releases the lock when the process exits, even after a crash.
        std::mem::forget(file);
        Ok(())
    }
}

/// The bytes that are free under the tightest limit, after the reservations. Each record is paired with its pending
/// bytes.
fn unreserved(limits: &[Limit], records: &[(usize, Record)]) -> usize {
    let free = |limit: &Limit| {
        let counted = records.iter().filter(|(_, record)| record.counts_against(limit));
        counted.fold(limit.free(), |free, (bytes, _)| free.saturating_sub(*bytes))
    };
    limits.iter().map(free).min().unwrap_or(usize::MAX)
}

/// The id of this process's effective user.
pub fn current_user() -> Result<u32> {
    let user = with_process(std::process::id(), |process| process.effective_user_id().map(|id| **id));
    user.context("this process's user is unknown")
}

fn lock_folder() -> Result<(PathBuf, File)> {
    let user = current_user()?;
    let folder = std::env::temp_dir().join(format!("sconce-memory-{user}"));
    let created = DirBuilder::new().mode(0o700).create(&folder);
    let metadata = folder.symlink_metadata().map_err(|error| created.err().unwrap_or(error));
    let metadata = metadata.with_context(|| format!("cannot create {}", folder.display()))?;
    // If the folder were not private, another user could shrink this server's cache or make it delete files.
    let is_private = metadata.is_dir() && metadata.uid() == user && metadata.mode() & 0o077 == 0;
    ensure!(is_private, "{} is not a private folder of this user", folder.display());
    let (lock, deadline) = (File::open(&folder)?, Instant::now() + LOCK_TIMEOUT);
    while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok((folder, lock))
}

/// Reads the records of running servers, and deletes those of servers that have exited.
fn live_records(folder: &Path) -> Vec<Record> {
    let read = |path: PathBuf| {
        let file = File::open(&path).ok()?;
        if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            let _ = fs::remove_file(path);
            return None;
        }
        serde_json::from_reader(&file).ok().filter(|record: &Record| record.version == VERSION)
    };
    folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| read(entry.path())).collect()
}

fn with_process<T>(pid: u32, read: impl FnOnce(&Process) -> Option<T>) -> Option<T> {
    let (mut system, pid) = (System::new(), Pid::from_u32(pid));
    let refresh_kind = ProcessRefreshKind::nothing().without_tasks().with_memory().with_user(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, refresh_kind);
    read(system.process(pid)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(bytes: usize, cgroups: &[CgroupId]) -> Record {
        Record { version: VERSION, pid: 1, start_time: 0, resident: 100, bytes, cgroups: cgroups.into() }
    }

    #[test]
    fn a_reservation_shrinks_as_its_cache_fills() {
        let pending_bytes =
            [None, Some(20), Some(130), Some(900)].map(|resident| record(50, &[]).pending_bytes(resident));
        assert_eq!(pending_bytes, [50, 50, 20, 0]);
    }

    #[test]
    fn a_reservation_counts_only_against_the_limits_that_it_shares() {
        let (pod, other) = ((1, 2), (1, 3));
        let limits = [
            Limit { scope: Scope::Machine, total: 1000, used: 200 },
            Limit { scope: Scope::Cgroup(pod), total: 500, used: 100 },
            Limit { scope: Scope::Process, total: 400, used: 50 },
        ];
        let free = |bytes, cgroup| unreserved(&limits, &[(bytes, record(bytes, &[cgroup]))]);
        assert_eq!([free(300, other), free(300, pod), free(600, other), free(600, pod)], [350, 100, 200, 0]);
    }
}
