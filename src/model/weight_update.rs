//! Finds and checks the weights that are to replace a running model's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::files::Files;
use super::location::Location;
use super::{Checkpoint, Config, WeightMap, gguf, safetensors};

pub struct WeightSource {
    root: PathBuf,
    config: Config,
    with_mtp: bool,
    encodings: String,
}

/// What an update must keep, because the memory and the fingerprint depend on it.
fn describe_encodings(parts: &WeightMap) -> String {
    if !parts.has_types_by_matrix {
        return "the floats of a plain checkpoint".into();
    }
    let bytes: usize = parts.fused().flatten().map(|matrix| matrix.encoding().bytes(matrix.count())).sum();
    format!("{bytes} bytes of {}", parts.encodings().join("+"))
}

impl WeightSource {
    pub fn new(root: &Path, served: &Checkpoint, with_mtp: bool) -> Result<Self> {
        let root = root.canonicalize().ok().filter(|root| root.is_dir());
        Ok(Self {
            root: root.context("--weights-root must be a folder that exists")?,
            config: served.config.clone(),
            encodings: describe_encodings(&served.parts(with_mtp)?),
            with_mtp,
        })
    }

    /// `path` is a folder or a GGUF file, and a relative one starts at the root. All that can be wrong with a
    /// checkpoint, short of its values and a failing disk, shows here, while the old weights still serve.
    pub fn open(&self, path: &Path) -> Result<WeightMap> {
        let (path, files_in) =
            (self.root.join(path), |folder: &Path| Files::Confined { folder: folder.into(), root: self.root.clone() });
        // What lies outside looks like an empty folder, whatever it is.
        let is_inside = path.canonicalize().is_ok_and(|path| path.starts_with(&self.root));
        let (config, weights) = match is_inside.then(|| Location::on_disk(&path, files_in)).transpose()? {
            Some(Location::Gguf(files, name)) => gguf::open_weights(&files, &name)?,
            _ => safetensors::open_weights(&files_in(&path))?,
        };
        let [new, served] = [&config, &self.config].map(|config| format!("{config:#?}"));
        if let Some((new, served)) = new.lines().zip(served.lines()).find(|(new, served)| new != served) {
            let [new, served] = [new, served].map(|line| line.trim().trim_end_matches(','));
            bail!("its config gives `{new}` where the served model has `{served}`");
        }
        let parts = WeightMap::find(&config, &*weights, self.with_mtp)?;
        let encodings = describe_encodings(&parts);
        ensure!(
            encodings == self.encodings,
            "its weights are {encodings}, where the served ones are {}",
            self.encodings
        );
        Ok(parts)
    }
}
