//! One commit of a repository on the Hugging Face Hub, with its files in the cache.

mod cache;
mod checksum;
mod client;
mod download;
mod settings;

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use cache::{Cache, Cached};
use client::{Client, HubError};

use super::files::stays_inside;

pub struct Snapshot {
    pub id: String,
    commit: String,
    cache: Cache,
    source: Source,
}

enum Source {
    Hub(Box<Client>),
    /// The operator asked for the cache alone.
    Offline,
    /// The Hub failed, and the cache stands in for it.
    Fallback,
}

/// Calls `open` with the commit that `revision` names. If the Hub fails at any point, `open` gets the commit that the
/// cache has under that name, so the files of two commits never mix.
pub fn with_snapshot<T>(id: &str, revision: &str, open: impl Fn(Rc<Snapshot>) -> Result<T>) -> Result<T> {
    ensure!(!revision.is_empty() && stays_inside(revision), "--revision {revision:?} is no branch, tag or commit");
    let cache = Cache::new(&settings::cache_folder(), id);
    let cached = cache.commit(revision);
    let open_commit = |commit: &str, source| {
        let opened = open(Rc::new(Snapshot { id: id.into(), commit: commit.into(), cache: cache.clone(), source }))?;
        // Only now, so that a download that breaks off does not hide the last whole commit.
        cache.set_commit(revision, commit);
        tracing::info!("revision {revision} of {id} is commit {commit}");
        anyhow::Ok(opened)
    };
    if settings::is_offline() {
        let Some(commit) = cached else {
            bail!("revision {revision} of {id} is not in the cache; unset HF_HUB_OFFLINE to download it")
        };
        return open_commit(&commit, Source::Offline);
    }
    let online = Client::new(id).and_then(|client| {
        let commit = match &cached {
            Some(commit) if commit == revision => commit.clone(),
            // With a model in the cache, a Hub that is down is not worth a long wait.
            _ => client.resolve(revision, cached.is_none())?,
        };
        open_commit(&commit, Source::Hub(Box::new(client)))
    });
    match (online, cached) {
        (Err(error), Some(commit)) if error.is::<HubError>() => {
            let opened = open_commit(&commit, Source::Fallback);
            let opened =
                opened.map_err(|in_cache| in_cache.context(format!("{error:#}; and the cache cannot help")))?;
            tracing::warn!("the cached commit serves, and may be out of date: {error:#}");
            Ok(opened)
        }
        (online, _) => online,
    }
}

impl Snapshot {
    /// Where [`Snapshot::list`] looks, for errors.
    pub fn place(&self) -> &'static str {
        match self.source {
            Source::Hub(_) => "on the Hub",
            Source::Offline => "in the cache, and HF_HUB_OFFLINE is set",
            Source::Fallback => "in the cache",
        }
    }

    /// All files of the commit or, without the Hub, those in the cache.
    pub fn list(&self) -> Result<Vec<String>> {
        match &self.source {
            Source::Hub(client) => client.list(&self.commit),
            _ => Ok(self.cache.list(&self.commit)),
        }
    }

    /// The file's path, after downloading it if need be, or `None` if the commit has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { id, commit, cache, source } = self;
        ensure!(stays_inside(file), "{file:?} is outside the repository {id}");
        let path = cache.path(commit, file);
        match (cache.look_up(commit, file)?, source) {
            (Cached::Intact, _) => Ok(Some(path)),
            (Cached::NotInCommit, _) => Ok(None),
            (cached, Source::Hub(client)) => {
                if cached == Cached::Damaged {
                    tracing::warn!("{} is damaged, and is downloaded again", path.display());
                }
                Ok(self.fetch(client, file)?.then_some(path))
            }
            (Cached::Unchecked, _) => Ok(Some(path)),
            (Cached::Damaged, Source::Offline) => {
                bail!("{} is damaged; unset HF_HUB_OFFLINE to download it again", path.display())
            }
            (Cached::Damaged, Source::Fallback) => bail!("{} is damaged", path.display()),
            (Cached::NotDownloaded, _) => bail!("{id} has {file}, but it is not {}", self.place()),
            (Cached::Unknown, Source::Offline) => Ok(None),
            (Cached::Unknown, Source::Fallback) => {
                bail!("it does not tell whether {id} has {file}; set HF_HUB_OFFLINE=1 to use just the cached files")
            }
        }
    }

    /// Whether the commit has the file, which is then in the cache.
    fn fetch(&self, client: &Client, file: &str) -> Result<bool> {
        let Self { commit, cache, .. } = self;
        let Some(remote) = client.head(commit, file)? else {
            cache.mark_not_in_commit(commit, file);
            return Ok(false);
        };
        if !cache.holds(&cache.path(commit, file), &remote)? {
            download::download(client, cache, &remote)?;
            cache.link(commit, file, &remote.etag)?;
        }
        Ok(true)
    }
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}
