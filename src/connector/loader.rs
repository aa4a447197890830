//! Brings a waiting sequence's blocks from the disk or from a prefill server into the engine.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::disk_folder::DiskFolder;
use super::exports::WINDOW_BYTES;
use super::prefill_servers::PrefillServers;
use crate::engine::{BlockCommand, BlockKey, CacheHandle, Load, RemotePrefill, RequestTracker};

/// The loads that read from the disk at one time.
pub const MAX_DISK_STREAMS: usize = 2;
/// The files that one load reads at a time.
pub const MAX_READS: usize = 2;
/// With this many releases under way, further leases are left to expire.
const MAX_RELEASES: usize = 64;
const TOO_SLOW: &str = "it took longer than --kv-transfer-timeout";

pub struct Loader {
    cache: CacheHandle,
    tracker: Arc<RequestTracker>,
    folder: Option<Arc<DiskFolder>>,
    prefill_servers: Option<PrefillServers>,
    timeout: Duration,
    /// The bytes that wait for the engine. No source can stall while it has a share of them.
    window: Arc<Semaphore>,
    releases: Semaphore,
    disk_streams: Semaphore,
    /// A read keeps its permit until it returns, so a disk that hangs cannot take more threads than this.
    reads: Arc<Semaphore>,
}

/// Lets the sequence go on, however its load ends.
struct FinishOnDrop<'a>(&'a CacheHandle, u64);

impl Drop for FinishOnDrop<'_> {
    fn drop(&mut self) {
        self.0.send(BlockCommand::FinishLoad(self.1));
    }
}

impl Loader {
    pub fn new(
        cache: CacheHandle,
        tracker: Arc<RequestTracker>,
        folder: Option<Arc<DiskFolder>>,
        prefill_servers: Option<PrefillServers>,
        timeout: Duration,
    ) -> Self {
        let (window, releases) = (Semaphore::new(WINDOW_BYTES).into(), Semaphore::new(MAX_RELEASES));
        let (disk_streams, reads) =
            (Semaphore::new(MAX_DISK_STREAMS), Semaphore::new(MAX_DISK_STREAMS * MAX_READS).into());
        Self { cache, tracker, folder, prefill_servers, timeout, window, releases, disk_streams, reads }
    }

    pub async fn load(&self, load: Load) {
        let _finish = FinishOnDrop(&self.cache, load.sequence);
        let (source, outcome) = match &load.remote {
            Some(remote) => ("peer", self.load_from_peer(&load, remote).await),
            None => ("disk", self.load_from_disk(&load).await),
        };
        if let Err(error) = outcome {
            self.tracker.metrics.load_failures.with_label_values(&[source]).inc();
            tracing::warn!("computing a prompt's tokens here, as their load from the {source} failed: {error:#}");
        }
    }

    /// If this fails, the lease expires by itself.
    pub async fn release(&self, remote: &RemotePrefill) {
        if let (Some(servers), Ok(_permit)) = (&self.prefill_servers, self.releases.try_acquire()) {
            _ = servers.claim(remote, None).await;
        }
    }

    async fn load_from_peer(&self, load: &Load, remote: &RemotePrefill) -> Result<()> {
        let servers = self.prefill_servers.as_ref().context("this server has no --prefill-urls")?;
        let reader = servers.claim(remote, Some((load.namespace, &load.keys))).await?;
        let blocks = stream::unfold((Some(reader), load.keys.iter()), async |(reader, mut keys)| {
            let (mut reader, &key) = (reader?, keys.next()?);
            let bytes = reader.read(&load.namespace.name(key), self.cache.sizes.get(key)).await;
            // After an error, the rest of the response cannot be read.
            let reader = bytes.is_ok().then_some(reader);
            Some((bytes.map(|bytes| (key, bytes)), (reader, keys)))
        });
        self.import(load.sequence, "peer", blocks).await
    }

    /// It goes on after a damaged file, so that one load finds them all and they are all written again.
    async fn load_from_disk(&self, load: &Load) -> Result<()> {
        let folder = self.folder.as_ref().context("this server has no --cache-dir")?;
        let read = async |key: BlockKey| {
            let permit = Arc::clone(&self.reads).acquire_owned().await?;
            let (folder, name, max_length) = (Arc::clone(folder), load.namespace.name(key), self.cache.sizes.get(key));
            let read = move || (folder.read(&name, max_length), permit).0;
            Ok((key, tokio::task::spawn_blocking(read).await??))
        };
        let import = async {
            let _permit = timeout(self.timeout, self.disk_streams.acquire()).await.context(TOO_SLOW)??;
            self.import(load.sequence, "disk", stream::iter(load.keys.clone()).map(read).buffered(MAX_READS)).await
        };
        // No request is to wait for these files again, until the writer finds that it can use them.
        import.await.inspect_err(|error| {
            let stuck = load.keys.iter().filter(|_| error.is::<Elapsed>());
            stuck.for_each(|&key| folder.index.remove(&load.namespace.name(key)));
        })
    }

    /// Returns the first error of `blocks`. It ends early if the sequence takes no more.
    async fn import(
        &self,
        sequence: u64,
        source: &str,
        blocks: impl Stream<Item = Result<(BlockKey, Vec<u8>)>>,
    ) -> Result<()> {
        let (mut blocks, mut outcome, is_refused) = (pin!(blocks), Ok(()), Arc::new(AtomicBool::new(false)));
        while !is_refused.load(Ordering::Relaxed)
            && let Some(block) = timeout(self.timeout, blocks.next()).await.context(TOO_SLOW)?
        {
            let Ok((key, bytes)) = block else {
                outcome = outcome.and(block.map(drop));
                continue;
            };
            let share = Arc::clone(&self.window).acquire_many_owned(bytes.len().min(WINDOW_BYTES) as u32).await?;
            let (loaded, is_refused) =
                (self.tracker.metrics.blocks_loaded.with_label_values(&[source]), Arc::clone(&is_refused));
            let report = move |is_taken: bool| {
                if is_taken {
                    loaded.inc()
                } else {
                    is_refused.store(true, Ordering::Relaxed)
                }
                drop(share);
            };
            self.cache.send(BlockCommand::Import(sequence, key, bytes, Box::new(report)));
        }
        outcome
    }
}
