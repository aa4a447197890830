//! Gives the files of one commit of a repository on the Hugging Face Hub, and downloads them into the cache as needed.

mod cache;
mod checksum;
mod client;
mod download;
mod environment;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use cache::{Cache, CacheStatus, Unwritable, may_be_edited};
use client::{Client, HubError};
pub use environment::HubOverrides;

use super::files::{Files, stays_inside};

/// When the Hub is down and the cache has no record of one of these files, the file is assumed absent. Caches often
/// lack such a record, and the files seldom matter. An entry is a file name or a folder.
const OPTIONAL_FILES: [&str; 5] = [
    "added_tokens.json",
    "additional_chat_templates/",
    "chat_template.json",
    "modules.json",
    "special_tokens_map.json",
];

pub struct Snapshot {
    pub id: String,
    commit: String,
    cache: Cache,
    source: Source,
    /// The commit that the revision named at the last start, if it now names another.
    previous: Option<String>,
    /// The edited files that a warning has been logged for.
    edited: RefCell<BTreeSet<String>>,
    /// The [`OPTIONAL_FILES`] that were assumed absent, for a warning.
    assumed_absent: RefCell<BTreeSet<String>>,
}

enum Source {
    Hub(Box<Client>),
    /// `HF_HUB_OFFLINE` is set, so only the cache is used.
    Offline,
    /// The Hub failed or the cache could not be written, so the cached commit is used.
    Fallback,
}

/// Calls `open` with the commit that `revision` names. If the Hub fails at any point, or the cache cannot be written,
/// `open` is called again with the commit that the cache has for that revision. So the files of two commits never mix.
pub fn with_snapshot<T>(id: &str, revision: &str, open: impl Fn(&Snapshot) -> Result<T>) -> Result<T> {
    ensure!(!revision.is_empty() && stays_inside(revision), "--revision {revision:?} is no branch, tag or commit");
    let cache = Cache::new(&environment::cache_folder(), id);
    let cached = cache.commit(revision);
    let open_commit = |commit: &str, source| {
        let snapshot = Snapshot {
            id: id.into(),
            commit: commit.into(),
            cache: cache.clone(),
            source,
            previous: cached.clone().filter(|cached| cached != commit),
            edited: RefCell::default(),
            assumed_absent: RefCell::default(),
        };
        let opened = open(&snapshot)?;
        let absent = Vec::from_iter(snapshot.assumed_absent.take()).join(", ");
        if !absent.is_empty() {
            tracing::warn!("the cache does not tell whether {id} has {absent}, so they count as absent");
        }
        // The ref is updated last, so that an interrupted download does not hide the last complete commit.
        cache.set_commit(revision, commit);
        tracing::info!("revision {revision} of {id} is commit {commit}");
        anyhow::Ok(opened)
    };
    if environment::is_offline() {
        let Some(commit) = &cached else {
            bail!("revision {revision} of {id} is not in the cache; unset HF_HUB_OFFLINE to download it")
        };
        return open_commit(commit, Source::Offline);
    }
    let online = Client::new(id).and_then(|client| {
        let commit = match &cached {
            Some(commit) if commit == revision => commit.clone(),
            // With a commit in the cache to fall back on, it is not worth retrying a Hub that is down.
            Some(_) => client.resolve(revision, 1)?,
            None => client.resolve(revision, client::MAX_ATTEMPTS)?,
        };
        open_commit(&commit, Source::Hub(Box::new(client)))
    });
    match (online, &cached) {
        (Err(error), Some(commit)) if error.is::<HubError>() || error.is::<Unwritable>() => {
            let opened = open_commit(commit, Source::Fallback);
            let opened =
                opened.map_err(|in_cache| in_cache.context(format!("{error:#}; and the cache cannot help")))?;
            tracing::warn!("the cached commit serves, and may be out of date: {error:#}");
            Ok(opened)
        }
        (online, _) => online,
    }
}

impl Files for Snapshot {
    /// Lists all files of the commit or, without the Hub, only those in the cache.
    fn list(&self) -> Result<Vec<String>> {
        match &self.source {
            Source::Hub(client) => client.list(&self.commit),
            _ => Ok(self.cache.list(&self.commit)),
        }
    }

    fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { id, commit, cache, source, .. } = self;
        ensure!(stays_inside(file), "{file:?} is outside the repository {id}");
        let path = cache.path(commit, file);
        match (cache.look_up(commit, file)?, source) {
            (CacheStatus::Intact, _) => Ok(Some(path)),
            (CacheStatus::NotInCommit, _) => Ok(None),
            (CacheStatus::Edited, _) => {
                self.warn_of_edit(file);
                Ok(Some(path))
            }
            (_, Source::Hub(client)) => Ok(self.fetch(client, file)?.then_some(path)),
            (CacheStatus::Unchecked, _) => Ok(Some(path)),
            (CacheStatus::Damaged, Source::Offline) => {
                bail!("{} is damaged; unset HF_HUB_OFFLINE to download it again", path.display())
            }
            (CacheStatus::Damaged, Source::Fallback) => bail!("{} is damaged", path.display()),
            (CacheStatus::NotDownloaded, _) => bail!("{id} has {file}, but it is not {}", self.searched_place()),
            (CacheStatus::Unknown, Source::Offline) => Ok(None),
            (CacheStatus::Unknown, Source::Fallback) if OPTIONAL_FILES.iter().any(|name| file.starts_with(name)) => {
                self.assumed_absent.borrow_mut().insert(file.into());
                Ok(None)
            }
            (CacheStatus::Unknown, Source::Fallback) => {
                bail!("it does not tell whether {id} has {file}; set HF_HUB_OFFLINE=1 to use just the cached files")
            }
        }
    }

    fn missing_message(&self, file: &str) -> String {
        format!("{} has no {file} {}; check the model's id", self.id, self.searched_place())
    }
}

impl Snapshot {
    /// Says where files are looked for, for error messages.
    pub fn searched_place(&self) -> &'static str {
        match self.source {
            Source::Hub(_) => "on the Hub",
            Source::Offline => "in the cache, and HF_HUB_OFFLINE is set",
            Source::Fallback => "in the cache",
        }
    }

    /// Downloads the file into the cache, unless an intact or edited copy is there. Returns whether the commit has the
    /// file.
    fn fetch(&self, client: &Client, file: &str) -> Result<bool> {
        let Self { commit, cache, .. } = self;
        let Some(remote) = client.head(commit, file)? else {
            cache.mark_not_in_commit(commit, file);
            return Ok(false);
        };
        let (path, blob) = (cache.path(commit, file), cache.blob(&remote.etag));
        if path.is_file() {
            if cache.matches_remote(&path, &remote)? {
                return Ok(true);
            }
            // Some editors save by replacing the symlink with a regular file.
            if may_be_edited(file, &path) {
                self.warn_of_edit(file);
                return Ok(true);
            }
            if path.canonicalize().ok() != blob.canonicalize().ok() {
                cache.back_up(&path, file)?;
            }
        }
        // Other editors write through the symlink, into a blob that later commits share.
        if blob.is_file() && !cache.matches_remote(&blob, &remote)? {
            if may_be_edited(file, &blob) {
                cache.link(commit, file, &remote.etag)?;
                self.warn_of_edit(file);
                return Ok(true);
            }
            cache.back_up(&blob, file)?;
        }
        download::download(client, cache, &remote)?;
        cache.link(commit, file, &remote.etag)?;
        if let Some(previous) = &self.previous
            && let old = cache.path(previous, file)
            && may_be_edited(file, &old)
            && cache.look_up(previous, file)? != CacheStatus::Intact
            && !cache.matches_remote(&old, &remote)?
        {
            tracing::warn!(
                "a newer commit serves without any edits in {}; --revision {previous} keeps them",
                old.display()
            );
        }
        Ok(true)
    }

    fn warn_of_edit(&self, file: &str) {
        if self.edited.borrow_mut().insert(file.into()) {
            let path = self.cache.path(&self.commit, file);
            let original = path.canonicalize().unwrap_or(path);
            tracing::warn!("the cached {file} serves as edited; to get the Hub's, delete {}", original.display());
        }
    }
}
