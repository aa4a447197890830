//! The KV connector: moves blocks of the prefix cache to and from the disk, and from prefill to decode servers.
//!
//! It does all waiting for files and sockets. The engine sends it jobs, and copies one block at a time on its command.
//! Whatever fails here costs only time, since the engine then computes the tokens.

mod block_format;
mod disk_folder;
mod disk_writer;
mod exports;
mod loader;
mod prefill_servers;
mod sender;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use disk_folder::DiskFolder;
use disk_writer::DiskWriter;
use exports::WINDOW_BYTES;
use loader::Loader;
use prefill_servers::PrefillServers;
pub use prefill_servers::{Claim, TRANSFER_PATH};
pub use sender::BlockSender;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;
use url::Url;

use crate::engine::{BlockSizes, ConnectorHandle, ConnectorJob, DiskJob, Engine};

/// The server's part in separate prefill and decode.
pub enum Role {
    Both,
    Prefill,
    Decode { prefill_urls: Vec<Url>, key: String },
}

pub struct ConnectorConfig {
    /// The value of `--cache-dir`, and its limit in bytes.
    pub disk: Option<(PathBuf, u64)>,
    pub role: Role,
    /// How long a lease lasts, and how long a load waits for its next block.
    pub timeout: Duration,
}

/// A connector whose engine has not started yet.
pub struct PendingConnector {
    pub handle: ConnectorHandle,
    jobs: UnboundedReceiver<ConnectorJob>,
    folder: Option<Arc<DiskFolder>>,
    prefill_servers: Option<PrefillServers>,
    is_prefill: bool,
}

impl PendingConnector {
    /// Returns `None` if no block is to leave the engine.
    pub fn open(ConnectorConfig { disk, role, timeout }: ConnectorConfig) -> Result<Option<Self>> {
        let folder = disk.map(|(path, limit)| DiskFolder::open(&path, limit).map(Arc::new)).transpose()?;
        let (is_prefill, prefill_servers) = match role {
            Role::Both if folder.is_none() => return Ok(None),
            Role::Both => (false, None),
            Role::Prefill => (true, None),
            Role::Decode { prefill_urls, key } => (false, Some(PrefillServers::new(prefill_urls, key, timeout)?)),
        };
        let (sender, jobs) = unbounded_channel();
        let disk = folder.as_ref().map(|folder| Arc::clone(&folder.index));
        Ok(Some(Self {
            handle: ConnectorHandle { jobs: sender, disk, lease_duration: timeout },
            jobs,
            folder,
            prefill_servers,
            is_prefill,
        }))
    }

    /// Whether blocks can come into the engine, from the disk or from a prefill server.
    pub fn loads_blocks(&self) -> bool {
        self.folder.is_some() || self.prefill_servers.is_some()
    }

    /// The most host memory that blocks take on their way.
    pub fn memory_bytes(&self, sizes: BlockSizes) -> usize {
        let (has_disk, num_servers) =
            (usize::from(self.folder.is_some()), self.prefill_servers.as_ref().map_or(0, PrefillServers::count));
        let windows = usize::from(self.loads_blocks()) + has_disk + usize::from(self.is_prefill) * sender::MAX_STREAMS;
        let reads =
            has_disk * loader::MAX_DISK_STREAMS * (loader::MAX_READS + 1) + num_servers * prefill_servers::MAX_STREAMS;
        windows * WINDOW_BYTES + (2 * windows + reads) * sizes.page.max(sizes.state)
    }

    pub fn start(self, engine: &Engine, runtime: &Handle) -> Result<Connector> {
        let Self { handle, mut jobs, folder, prefill_servers, is_prefill } = self;
        let (cache, tracker) = (&engine.cache, &engine.tracker);
        let writer =
            folder.clone().map(|folder| DiskWriter::start(folder, cache.clone(), Arc::clone(tracker))).transpose()?;
        let is_decode = prefill_servers.is_some();
        let loader =
            Arc::new(Loader::new(cache.clone(), Arc::clone(tracker), folder, prefill_servers, handle.lease_duration));
        runtime.spawn(async move {
            while let Some(job) = jobs.recv().await {
                let loader = Arc::clone(&loader);
                match job {
                    ConnectorJob::Load(load) => _ = tokio::spawn(async move { loader.load(load).await }),
                    ConnectorJob::Release(remote) => _ = tokio::spawn(async move { loader.release(&remote).await }),
                    ConnectorJob::Disk(job) => writer.as_ref().map_or((), |writer| writer.queue(job)),
                }
            }
        });
        Ok(Connector { sender: is_prefill.then(|| BlockSender::new(cache.clone())), is_decode, handle })
    }
}

pub struct Connector {
    /// It is set on a prefill server.
    pub sender: Option<BlockSender>,
    pub is_decode: bool,
    handle: ConnectorHandle,
}

impl Connector {
    /// Waits until all blocks that are queued for the disk have been written.
    pub async fn flush(&self) {
        let (done, written) = oneshot::channel();
        _ = self.handle.jobs.send(ConnectorJob::Disk(DiskJob::Notify(done)));
        _ = written.await;
    }
}
