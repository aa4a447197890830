//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressStyle};
use serde::de::DeserializeOwned;

const HUB_ADVICE: &str =
    "check the id and the network, set HF_TOKEN for a gated model, or HF_HUB_OFFLINE=1 for a cached one";

pub enum Files {
    Folder(PathBuf),
    /// A folder whose files must lie below `root` once their links are resolved.
    Confined {
        folder: PathBuf,
        root: PathBuf,
    },
    Hub {
        client: HFClientSync,
        owner: String,
        name: String,
        offline: bool,
    },
}

impl Files {
    pub fn on_hub(owner: &str, name: &str) -> Result<Self> {
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()));
        Ok(Self::Hub { client: HFClientSync::new()?, owner: owner.into(), name: name.into(), offline })
    }

    pub fn is_offline(&self) -> bool {
        matches!(self, Self::Hub { offline: true, .. })
    }

    /// The names of a folder's own files, or of all files of a repository. Without the Hub, the cache answers.
    pub fn list(&self) -> Result<Vec<String>> {
        let (client, owner, name) = match self {
            Self::Folder(folder) | Self::Confined { folder, .. } => {
                let entries = folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
                let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
                return Ok(names.filter(|name| matches!(self.find(name), Ok(Some(_)))).collect());
            }
            Self::Hub { client, owner, name, .. } => (client, owner, name),
        };
        let listed = (!self.is_offline()).then(|| client.model(owner, name).list_tree().recursive(true).send());
        if let Some(Ok(entries)) = listed {
            let paths = entries.into_iter().filter_map(|entry| match entry {
                RepoTreeEntry::File { path, .. } => Some(path).filter(|path| stays_inside(path)),
                _ => None,
            });
            return Ok(paths.collect());
        }
        let cached = cached_files(client, &format!("{owner}/{name}"))?;
        match listed {
            Some(Err(error)) if cached.is_empty() => {
                bail!("cannot list the files of {owner}/{name}: {error}; {HUB_ADVICE}")
            }
            _ => Ok(cached),
        }
    }

    /// The file's path, after downloading it if need be, or `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Self::Confined { folder, root } => {
                // What lies outside looks missing, so that an answer tells nothing of it.
                Ok(folder.join(file).canonicalize().ok().filter(|path| path.starts_with(root) && path.is_file()))
            }
            Self::Hub { client, owner, name, offline } => {
                let bar = Progress::new(DownloadBar::new(file)?);
                let repository = client.model(owner, name);
                match repository.download_file().filename(file).local_files_only(*offline).progress(bar).send() {
                    Ok(path) => Ok(Some(path)),
                    Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
                    Err(error) => bail!("cannot download {file} of {owner}/{name}: {error}; {HUB_ADVICE}"),
                }
            }
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| match self {
            Self::Folder(folder) => format!("{} has no {file}; give --model a complete checkpoint", folder.display()),
            Self::Confined { folder, .. } => format!("{} has no {file} below --weights-root", folder.display()),
            Self::Hub { owner, name, offline: true, .. } => {
                format!("{file} of {owner}/{name} is not in the cache; unset HF_HUB_OFFLINE to download it")
            }
            Self::Hub { owner, name, .. } => format!("{owner}/{name} has no {file} on the Hub; check the model's id"),
        })
    }

    pub fn find_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        self.find(file)?.map(|path| read_json(&path)).transpose()
    }
}

/// Whether a name that a file or a server gave lies below its folder.
pub fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn cached_files(client: &HFClientSync, id: &str) -> Result<Vec<String>> {
    let repositories = client.scan_cache().send()?.repos.into_iter();
    let revisions = repositories
        .filter(|found| found.repo_type == "model" && found.repo_id == id)
        .flat_map(|found| found.revisions);
    let latest = revisions.filter(|revision| revision.refs.iter().any(|name| name == "main"));
    Ok(latest.flat_map(|revision| revision.files).map(|file| file.file_name).collect())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&bytes))
        .with_context(|| format!("{} is damaged and must be mended or downloaded again", path.display()))
}

struct DownloadBar(ProgressBar);

impl DownloadBar {
    fn new(file: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        Ok(Self(ProgressBar::no_length().with_style(style).with_message(file.to_owned())))
    }

    fn show(&self, completed: u64, total: u64) {
        // A log file gets no bar, so it gets a line for each tenth of a large file.
        let tenth = |bytes: u64| bytes * 10 / total;
        if self.0.is_hidden() && total > 50 << 20 && completed < total && tenth(completed) > tenth(self.0.position()) {
            tracing::info!("downloading {}: {}% of {} MiB", self.0.message(), 10 * tenth(completed), total >> 20);
        }
        self.0.set_length(total);
        self.0.set_position(completed);
    }
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.show(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                self.show(*bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
