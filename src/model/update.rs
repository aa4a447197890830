//! Finds and checks the weights that are to replace a running model's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::files::{Files, read_json};
use super::weights::Weights;
use super::{Config, Parts};

pub struct WeightSource {
    root: PathBuf,
    config: Config,
    with_mtp: bool,
}

impl WeightSource {
    pub fn new(root: &Path, config: &Config, with_mtp: bool) -> Result<Self> {
        let root = root.canonicalize().ok().filter(|root| root.is_dir());
        Ok(Self {
            root: root.context("--weights-root must be a folder that exists")?,
            config: config.clone(),
            with_mtp,
        })
    }

    /// A relative `folder` starts at the root. All that can be wrong with a checkpoint, short of a failing disk, shows
    /// here, while the old weights still serve.
    pub fn open(&self, folder: &Path) -> Result<Parts> {
        let files = Files::Confined { folder: self.root.join(folder), root: self.root.clone() };
        let config = Config::read(&mut read_json(&files.require("config.json")?)?).context("in config.json")?;
        let [new, served] = [&config, &self.config].map(|config| format!("{config:#?}"));
        if let Some((new, served)) = new.lines().zip(served.lines()).find(|(new, served)| new != served) {
            let [new, served] = [new, served].map(|line| line.trim().trim_end_matches(','));
            bail!("its config.json gives `{new}` where the served model has `{served}`");
        }
        Parts::find(&config, &Weights::open(&files)?, self.with_mtp)
    }
}
