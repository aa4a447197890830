//! Keeps what start-up computes, such as compiled kernels, for the next start. An entry may be missing or damaged at
//! any time, and is then computed again.
//!
//! An entry is a file whose name is the SHA-256 of its key. Its first line has the format's version and the SHA-256 of
//! the rest, which is the value.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Result;
use sha2::{Digest, Sha256};

const HEADER: &str = "sconce kernel cache 1";

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Without a folder, nothing is kept.
#[derive(Clone, Default)]
pub struct DiskCache {
    pub folder: Option<PathBuf>,
}

impl DiskCache {
    /// The cache in this user's cache folder.
    pub fn of_user() -> Self {
        let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let caches = chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        Self { folder: caches.map(|caches| caches.join("sconce/kernels")) }
    }

    pub fn get(&self, key: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.as_ref()?.join(sha256(key))).ok()?;
        let (header, value) = text.split_once('\n')?;
        (header == format!("{HEADER} {}", sha256(value))).then(|| value.into())
    }

    /// A failure costs only time at the next start, so it is just logged.
    pub fn put(&self, key: &str, value: &str) {
        let Some(folder) = &self.folder else { return };
        // Servers that start together may write the same entry. If that mixes their bytes, the checksum fails.
        let write = || -> Result<()> {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            Ok(fs::write(folder.join(sha256(key)), format!("{HEADER} {}\n{value}", sha256(value)))?)
        };
        if let Err(error) = write() {
            tracing::debug!("cannot write to the kernel cache {folder:?}: {error}");
        }
    }
}
