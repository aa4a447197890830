//! A repository's folder in the cache that sconce shares with huggingface_hub.
//!
//! huggingface_hub defines these entries:
//!
//! - `blobs/ETAG` holds a file's contents, and `snapshots/COMMIT/NAME` is a symlink to it.
//! - `refs/REVISION` names a commit.
//! - `.no_exist/COMMIT/NAME` records that a commit lacks a file, and `trees/COMMIT.json` lists a commit's files.
//!
//! sconce adds two folders:
//!
//! - `.sconce-verified/ETAG` is a stamp: the size and mtime that a blob had when its checksum was verified.
//! - `.sconce-replaced` keeps copies of the files that downloads have replaced.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::checksum::{self, is_checksum, is_commit_hash};
use super::client::RemoteFile;
use crate::fields::read_text;
use crate::model::files::read_json;

/// The extension of a blob that is still being downloaded.
pub const INCOMPLETE: &str = "incomplete";
const STAMP_VERSION: u32 = 1;
/// A file above this size takes a noticeable time to hash, and is never edited by hand.
const LARGE_FILE_BYTES: u64 = 64 << 20;
/// The fields, besides `error`, of the JSON errors that servers and proxies send.
const ERROR_FIELDS: [&str; 7] = ["code", "detail", "errors", "message", "status", "title", "type"];

/// The state of one file of a commit in the cache.
#[derive(Clone, Copy, PartialEq)]
pub enum CacheStatus {
    Intact,
    /// The file differs from the Hub's, and [`may_be_edited`] holds for it.
    Edited,
    Damaged,
    /// The file is in the cache, but there is no checksum to verify it with.
    Unchecked,
    /// The commit has the file, but the cache does not.
    NotDownloaded,
    NotInCommit,
    /// The cache has no record of whether the commit has the file.
    Unknown,
}

#[derive(Deserialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, IgnoredAny>,
}

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.folder.join("blobs").join(name)
    }

    /// Returns the commit that `revision` last named, if the cache has a snapshot of it.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let named = || Some(read_text(&self.folder.join("refs").join(revision)).ok()?.trim().to_owned());
        let commit = if is_commit_hash(revision) { revision.into() } else { named()? };
        (is_commit_hash(&commit) && self.path(&commit, "").is_dir()).then_some(commit)
    }

    pub fn set_commit(&self, revision: &str, commit: &str) {
        if !is_commit_hash(revision) && self.commit(revision).is_none_or(|known| known != commit) {
            self.write_best_effort(&self.folder.join("refs").join(revision), commit);
        }
    }

    pub fn mark_not_in_commit(&self, commit: &str, file: &str) {
        self.write_best_effort(&self.no_exist_path(commit, file), "");
    }

    pub fn list(&self, commit: &str) -> Vec<String> {
        let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in self.path(commit, &folder).read_dir().into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name + "/");
                } else if entry.path().is_file() {
                    files.push(name);
                }
            }
        }
        files
    }

    pub fn look_up(&self, commit: &str, file: &str) -> Result<CacheStatus> {
        let path = self.path(commit, file);
        let etag = path.read_link().ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
        Ok(match (path.is_file(), etag) {
            (true, Some(etag)) if is_checksum(&etag) && self.verify(&path, &etag)? => CacheStatus::Intact,
            (true, Some(etag)) if is_checksum(&etag) && may_be_edited(file, &path) => CacheStatus::Edited,
            (true, Some(etag)) if is_checksum(&etag) => CacheStatus::Damaged,
            (true, _) => CacheStatus::Unchecked,
            (false, Some(_)) => CacheStatus::NotDownloaded,
            (false, None) => match read_json::<Tree>(&self.folder.join(format!("trees/{commit}.json"))) {
                Ok(Tree { format_version: 1, files }) if files.contains_key(file) => CacheStatus::NotDownloaded,
                Ok(Tree { format_version: 1, .. }) => CacheStatus::NotInCommit,
                _ if self.no_exist_path(commit, file).is_file() => CacheStatus::NotInCommit,
                _ => CacheStatus::Unknown,
            },
        })
    }

    /// Whether the file at `path` has the size and the checksum that the Hub gave, as far as it gave them.
    pub fn matches_remote(&self, path: &Path, remote: &RemoteFile) -> Result<bool> {
        let has_size = path.metadata().is_ok_and(|found| remote.size.is_none_or(|size| size == found.len()));
        Ok(has_size && (!is_checksum(&remote.etag) || self.verify(path, &remote.etag)?))
    }

    /// Whether the file has this checksum. Hashing is skipped if its size and mtime match the stamp of an earlier
    /// check.
    fn verify(&self, path: &Path, checksum: &str) -> Result<bool> {
        let unreadable = || format!("cannot read {}", path.display());
        let found = path.metadata().with_context(unreadable)?;
        let stamp_path = self.folder.join(".sconce-verified").join(checksum);
        if read_text(&stamp_path).is_ok_and(|known| known == stamp(&found)) {
            return Ok(true);
        }
        if found.len() > LARGE_FILE_BYTES {
            // A read-only cache cannot store stamps. Its large files are trusted, or every start would hash all
            // weights.
            if !self.write_best_effort(&stamp_path, "") && path.extension().is_none_or(|end| end != INCOMPLETE) {
                return Ok(true);
            }
            tracing::info!("verifying {} ({} MiB)", path.display(), found.len() >> 20);
        }
        let is_intact = checksum::matches(path, checksum).with_context(unreadable)?;
        if is_intact {
            self.write_best_effort(&stamp_path, &stamp(&found));
        }
        Ok(is_intact)
    }

    /// Keeps a copy of a file that a download is about to replace, because it may hold someone's edits.
    pub fn back_up(&self, path: &Path, file: &str) -> Result<()> {
        let found = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        if found.len() > LARGE_FILE_BYTES {
            tracing::warn!("{} is damaged, and is downloaded again", path.display());
            return Ok(());
        }
        let copy = self.folder.join(".sconce-replaced").join(stamp(&found).replace(' ', "-")).join(file);
        self.replace(&copy, |copy| fs::copy(path, copy).map(drop)).with_context(|| unwritable(&copy))?;
        tracing::warn!("the cached {file} is not the Hub's, and is replaced; it is kept as {}", copy.display());
        Ok(())
    }

    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let (path, up) = (self.path(commit, file), "../".repeat(1 + Path::new(file).components().count()));
        self.replace(&path, |link| symlink(format!("{up}blobs/{etag}"), link)).with_context(|| unwritable(&path))
    }

    /// Opens the lock file that a process holds while it downloads this blob.
    pub fn open_lock(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        // A lock file that belongs to another user can still be locked if it is opened for reading.
        let open = || File::options().append(true).create(true).open(&path).or_else(|e| File::open(&path).or(Err(e)));
        fs::create_dir_all(&self.locks).and_then(|()| open()).with_context(|| unwritable(&path))
    }

    fn no_exist_path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Writes a file that only helps a later start, and returns whether that worked. A failure is no error, so that a
    /// read-only cache is usable.
    fn write_best_effort(&self, path: &Path, text: &str) -> bool {
        self.replace(path, |file| fs::write(file, text)).is_ok()
    }

    /// Replaces `path` atomically, so that other processes see either the old entry or the new one.
    fn replace(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let temporary = self.folder.join(format!(".{:x}.tmp", rand::random::<u64>()));
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        create(&temporary)
            .and_then(|()| fs::rename(&temporary, path))
            .inspect_err(|_| drop(fs::remove_file(&temporary)))
    }
}

fn stamp(file: &Metadata) -> String {
    format!("{STAMP_VERSION} {} {}.{:09}", file.len(), file.mtime(), file.mtime_nsec())
}

/// Whether a file that differs from the Hub's looks edited rather than damaged. That is so for a small JSON object that
/// is not a server's error response.
pub fn may_be_edited(file: &str, path: &Path) -> bool {
    let is_error = |fields: &BTreeMap<String, IgnoredAny>| {
        let has_no_other = fields.keys().all(|name| ERROR_FIELDS.contains(&name.to_lowercase().as_str()));
        fields.contains_key("error") || (has_no_other && !fields.is_empty())
    };
    file.ends_with(".json")
        && path.metadata().is_ok_and(|found| found.len() <= LARGE_FILE_BYTES)
        && read_json(path).is_ok_and(|fields| !is_error(&fields))
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}; free some space, or set HF_HOME to a folder that can be written", .0.display())]
pub struct Unwritable(PathBuf);

pub fn unwritable(path: &Path) -> Unwritable {
    Unwritable(path.into())
}
