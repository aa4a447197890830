//! Finds and reads a model's files, wherever they are stored.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use crate::fields::read_text;

/// The files of one model: a local folder, or a commit of a repository on the Hugging Face Hub.
pub trait Files {
    /// Returns the names of the files. Only a repository includes those in subfolders.
    fn list(&self) -> Result<Vec<String>>;
    /// Returns the file's path, after downloading it if need be, or `None` if the model has no such file.
    fn find(&self, file: &str) -> Result<Option<PathBuf>>;
    /// The error message for a required file that is missing.
    fn missing_message(&self, file: &str) -> String;

    fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| self.missing_message(file))
    }
}

impl dyn Files + '_ {
    pub fn find_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        self.find(file)?.map(|path| read_json(&path)).transpose()
    }
}

pub struct Folder {
    pub path: PathBuf,
    /// The value of `--weights-root`. If it is set, files must be below it once their symlinks are resolved.
    pub root: Option<PathBuf>,
}

impl Folder {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), root: None }
    }
}

impl Files for Folder {
    fn list(&self) -> Result<Vec<String>> {
        let entries = self.path.read_dir().with_context(|| format!("cannot read {}", self.path.display()))?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(names.filter(|name| matches!(self.find(name), Ok(Some(_)))).collect())
    }

    fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.path.join(file);
        let Some(root) = &self.root else { return Ok(path.is_file().then_some(path)) };
        // A file outside the root is reported as missing, so that an error does not reveal whether it exists.
        Ok(path.canonicalize().ok().filter(|path| path.starts_with(root) && path.is_file()))
    }

    fn missing_message(&self, file: &str) -> String {
        let advice = if self.root.is_some() { " below --weights-root" } else { "; give --model a complete checkpoint" };
        format!("{} has no {file}{advice}", self.path.display())
    }
}

/// Whether joining `name` to a folder cannot lead outside that folder. Use it on names from a file or a server.
pub fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|component| matches!(component, Component::Normal(_)))
}

/// Calls [`read_text`], and adds the path to its error.
pub fn read_file(path: &Path) -> Result<String> {
    read_text(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&read_file(path)?))
        .with_context(|| format!("{} is damaged and must be mended or downloaded again", path.display()))
}
