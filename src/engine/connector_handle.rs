//! What the engine tells the KV connector, which moves blocks to and from the disk and other servers. The engine only
//! queues jobs for it and looks at an index in memory, so it never waits for either.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::block_key::{BlockKey, BlockName, Namespace};

/// Where a prefill server holds a prompt's blocks.
#[derive(Clone, Debug)]
pub struct RemotePrefill {
    pub engine_id: Arc<str>,
    pub lease: LeaseId,
}

/// Names a lease on a prefill server: the id of the request there, and the index of the prompt.
pub type LeaseId = (Arc<str>, usize);

pub enum ConnectorJob {
    Load(Load),
    /// Tell a prefill server that its blocks are not needed.
    Release(RemotePrefill),
    Disk(DiskJob),
}

/// Import these blocks for a sequence, from a prefill server or else from the disk, and then finish its load.
pub struct Load {
    pub sequence: u64,
    pub namespace: Namespace,
    pub keys: Vec<BlockKey>,
    pub remote: Option<RemotePrefill>,
}

/// These jobs are done in order.
pub enum DiskJob {
    /// Keep these blocks of one prefix on the disk. They are in the order of their tokens.
    Save(Namespace, Vec<BlockKey>),
    /// Delete this namespace's blocks from the disk, and then call [`DiskIndex::finish_clear`].
    Clear(Namespace),
    /// Report that all earlier jobs are done.
    Notify(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct ConnectorHandle {
    pub jobs: UnboundedSender<ConnectorJob>,
    /// `None` without a cache on disk.
    pub disk: Option<Arc<DiskIndex>>,
    /// How long a prefill server holds a prompt's blocks that nobody claims.
    pub lease_duration: Duration,
}

/// The blocks that are believed to be on the disk. It keeps 8 bytes of each name, as a wrong entry costs only a miss.
#[derive(Default)]
pub struct DiskIndex {
    names: Mutex<FxHashSet<u64>>,
    pending_clears: AtomicUsize,
}

fn shorten(name: &BlockName) -> u64 {
    bytemuck::cast::<_, [u64; 4]>(*name)[3]
}

impl DiskIndex {
    pub fn contains(&self, name: &BlockName) -> bool {
        self.pending_clears.load(Ordering::SeqCst) == 0 && self.names.lock().contains(&shorten(name))
    }

    pub fn insert(&self, name: &BlockName) {
        self.names.lock().insert(shorten(name));
    }

    pub fn remove(&self, name: &BlockName) {
        self.names.lock().remove(&shorten(name));
    }

    pub fn replace<'a>(&self, names: impl Iterator<Item = &'a BlockName>) {
        let names = names.map(shorten).collect();
        *self.names.lock() = names;
    }

    /// Hides all blocks until the files have been deleted.
    pub(super) fn start_clear(&self) {
        self.pending_clears.fetch_add(1, Ordering::SeqCst);
    }

    pub fn finish_clear(&self) {
        self.pending_clears.fetch_sub(1, Ordering::SeqCst);
    }
}
