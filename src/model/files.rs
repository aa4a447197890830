//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::hub::Snapshot;

pub enum Files {
    Folder(PathBuf),
    /// A folder whose files must lie below `root` once their links are resolved.
    Confined {
        folder: PathBuf,
        root: PathBuf,
    },
    Hub(Rc<Snapshot>),
}

impl Files {
    /// The names of a folder's own files, or of all files of a repository. Without the Hub, the cache answers.
    pub fn list(&self) -> Result<Vec<String>> {
        match self {
            Self::Folder(folder) | Self::Confined { folder, .. } => {
                let entries = folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
                let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
                Ok(names.filter(|name| matches!(self.find(name), Ok(Some(_)))).collect())
            }
            Self::Hub(snapshot) => snapshot.list(),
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
            Self::Hub(snapshot) => snapshot.find(file),
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| match self {
            Self::Folder(folder) => format!("{} has no {file}; give --model a complete checkpoint", folder.display()),
            Self::Confined { folder, .. } => format!("{} has no {file} below --weights-root", folder.display()),
            Self::Hub(snapshot) => format!("{} has no {file} {}; check the model's id", snapshot.id, snapshot.place()),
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

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = crate::fields::read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text))
        .with_context(|| format!("{} is damaged and must be mended or downloaded again", path.display()))
}
