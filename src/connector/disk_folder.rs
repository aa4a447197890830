//! The files of the cache on disk. Each holds one block, and is named after it.
//!
//! The files are all the state that there is, so a kill leaves nothing to repair, and servers can share a folder. A
//! file's modification time is that of its last use.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;

use super::block_format::Header;
use crate::backend::device::current_user;
use crate::engine::{BlockName, DiskIndex};

/// The files go in this subfolder, so that the operator's folder keeps its permissions and its other contents.
const SUBFOLDER: &str = "prefix-cache";
const DISK_BLOCK_BYTES: u64 = 4096;
/// This bounds the memory of the index and of a listing, for a model with very small pages.
const MAX_FILES: u64 = 1 << 19;

pub struct DiskFolder {
    pub path: PathBuf,
    pub limit: u64,
    pub index: Arc<DiskIndex>,
    user: u32,
}

impl DiskFolder {
    pub fn open(parent: &Path, limit: u64) -> Result<Self> {
        let folder = Self { path: parent.join(SUBFOLDER), limit, index: Arc::default(), user: current_user()? };
        folder.create().with_context(|| format!("cannot use {}; check --cache-dir", folder.path.display()))?;
        Ok(folder)
    }

    /// Creates the folder if it is missing, and closes it to other users.
    pub fn create(&self) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let metadata = self.path.symlink_metadata()?;
        ensure!(metadata.is_dir() && metadata.uid() == self.user, "it is a link, or it belongs to another user");
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&self.path, Permissions::from_mode(0o700))?;
        }
        Ok(())
    }

    /// What a block of `length` bytes counts against the limit.
    pub fn cost(&self, length: usize) -> u64 {
        self.file_cost((size_of::<Header>() + length) as u64)
    }

    fn file_cost(&self, length: u64) -> u64 {
        length.next_multiple_of(DISK_BLOCK_BYTES).max(self.limit / MAX_FILES)
    }

    fn path_of(&self, name: &BlockName) -> PathBuf {
        self.path.join(hex::encode(name))
    }

    fn open_file(&self, name: &BlockName) -> Result<File> {
        // Opening a FIFO would block.
        ensure!(self.path_of(name).symlink_metadata()?.is_file(), "it is not a plain file");
        let file = File::open(self.path_of(name))?;
        ensure!(file.metadata()?.uid() == self.user, "it belongs to another user");
        Ok(file)
    }

    /// A file that has the wrong contents is deleted, so that the block is written again.
    pub fn read(&self, name: &BlockName, max_length: usize) -> Result<Vec<u8>> {
        let read = |mut file: File| {
            let header = read_header(&mut file)?;
            let mut bytes = vec![0; header.length(name, max_length)?];
            file.read_exact(&mut bytes)?;
            header.check(&bytes).map(|()| bytes)
        };
        let file = self.open_file(name).inspect_err(|_| self.index.remove(name));
        let bytes = file.and_then(|file| read(file).inspect_err(|_| self.remove(name)));
        bytes.with_context(|| format!("cannot use {}", self.path_of(name).display()))
    }

    /// Marks a block as used at `time`. Returns `false` if it has no whole file.
    pub fn touch(&self, name: &BlockName, time: SystemTime, max_length: usize) -> bool {
        let touch = || {
            let mut file = self.open_file(name)?;
            let length = size_of::<Header>() + read_header(&mut file)?.length(name, max_length)?;
            ensure!(file.metadata()?.len() == length as u64, "its writer was killed");
            Ok(file.set_modified(time)?)
        };
        touch().inspect(|()| self.index.insert(name)).is_ok()
    }

    /// It does not sync the file, since the checksum finds what a crash has damaged.
    pub fn write(&self, name: &BlockName, bytes: &[u8], time: SystemTime) -> io::Result<()> {
        self.remove(name);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.path_of(name))?;
        let mut write = || {
            file.write_all(bytemuck::bytes_of(&Header::new(*name, bytes)))?;
            file.write_all(bytes)?;
            file.set_modified(time)
        };
        write().inspect(|()| self.index.insert(name)).inspect_err(|_| self.remove(name))
    }

    fn remove(&self, name: &BlockName) {
        self.index.remove(name);
        _ = fs::remove_file(self.path_of(name));
    }

    /// Deletes the unwanted blocks, and then the least recently used ones until the rest fit in `max_bytes`. It brings
    /// the index up to date, and returns the bytes that are left. Files with other names are left alone.
    pub fn evict(&self, max_bytes: u64, is_unwanted: impl Fn(&BlockName) -> bool) -> u64 {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.ok()?;
            let name: BlockName = hex::FromHex::from_hex(entry.file_name().to_str()?).ok()?;
            let metadata = entry.metadata().ok()?;
            Some((!is_unwanted(&name), metadata.modified().ok()?, self.file_cost(metadata.len()), name))
        };
        let mut files: Vec<_> = self.path.read_dir().into_iter().flatten().filter_map(describe).collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut total = 0;
        let kept = files.iter().take_while(|&&(is_wanted, _, cost, _)| {
            let fits = is_wanted && total + cost <= max_bytes;
            total += if fits { cost } else { 0 };
            fits
        });
        let (kept, evicted) = files.split_at(kept.count());
        self.index.replace(kept.iter().map(|(.., name)| name));
        evicted.iter().for_each(|(.., name)| self.remove(name));
        total
    }
}

fn read_header(file: &mut File) -> io::Result<Header> {
    let mut header = Header::zeroed();
    file.read_exact(bytemuck::bytes_of_mut(&mut header)).map(|()| header)
}
