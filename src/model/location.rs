//! What `--model` names: a folder, a GGUF file, a repository on the Hub, or a model that Ollama has pulled.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::checkpoint::Checkpoint;
use super::files::Files;
use super::gguf::{self, choose};
use super::hub::{self, Snapshot};
use super::ollama::OllamaModel;
use super::safetensors::{self, INDEX_FILE, SINGLE_FILE};

pub enum Location {
    Safetensors(Files),
    /// With the name of the file, or of any of its parts.
    Gguf(Files, String),
}

/// `model` and `revision` are the values of `--model` and `--revision`.
pub fn open(model: &str, revision: Option<&str>) -> Result<Checkpoint> {
    let (path, ollama_name) = (Path::new(model), model.strip_prefix("ollama:"));
    ensure!(
        revision.is_none() || !path.exists() && ollama_name.is_none(),
        "--revision is for a model on the Hub, but {model:?} is on this machine; leave it out"
    );
    if path.exists() {
        return Location::on_disk(path, |folder| Files::Folder(folder.into()))?.open();
    }
    if let Some(name) = ollama_name {
        return OllamaModel::find(name)?.open();
    }
    let (id, tag) = model.split_once(':').map_or((model, None), |(id, tag)| (id, Some(tag)));
    let is_name = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match id.split_once('/') {
        // `models/name.gguf` is a mistyped path far more often than a repository.
        Some((owner, name)) if is_name(owner) && is_name(name) && (tag.is_some() || !name.ends_with(".gguf")) => {
            hub::with_snapshot(id, revision.unwrap_or("main"), |snapshot| Location::on_hub(snapshot, tag)?.open())
        }
        _ => bail!(
            "the model {model:?} does not exist; give --model a folder, a GGUF file, a Hub id like \
             Qwen/Qwen3-0.6B or Qwen/Qwen3-4B-GGUF:Q4_K_M, or ollama:NAME"
        ),
    }
}

impl Location {
    fn open(self) -> Result<Checkpoint> {
        match self {
            Self::Safetensors(files) => safetensors::open(&files),
            Self::Gguf(files, name) => gguf::open(&files, &name),
        }
    }

    /// A file is a GGUF file, whatever its name. In a folder, safetensors win.
    pub fn on_disk(path: &Path, files_in: impl Fn(&Path) -> Files) -> Result<Self> {
        if let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| path.is_file()) {
            let name = name.to_str().with_context(|| format!("the name of {} is not UTF-8", path.display()))?;
            return Ok(Self::Gguf(files_in(folder), name.into()));
        }
        let files = files_in(path);
        if files.find(SINGLE_FILE)?.or(files.find(INDEX_FILE)?).is_some() {
            return Ok(Self::Safetensors(files));
        }
        match choose::models(&files.list()?)[..] {
            [] => Ok(Self::Safetensors(files)),
            [name] => Ok(Self::Gguf(files, name.into())),
            ref names => bail!("{} has several GGUF models; name one of {}", path.display(), names.join(", ")),
        }
    }

    fn on_hub(snapshot: Rc<Snapshot>, tag: Option<&str>) -> Result<Self> {
        let (id, files) = (&snapshot.id, Files::Hub(Rc::clone(&snapshot)));
        // Some repositories of GGUF files have a config.json too, but few have a tokenizer.
        if tag.is_none() && !id.to_lowercase().contains("gguf") && files.find("tokenizer.json")?.is_some() {
            return Ok(Self::Safetensors(files));
        }
        let names = files.list()?;
        if tag.is_none() && names.iter().any(|name| name == SINGLE_FILE || name == INDEX_FILE) {
            return Ok(Self::Safetensors(files));
        }
        let models = choose::models(&names);
        match (choose::by_tag(&models, tag), tag) {
            (Some(name), _) => Ok(Self::Gguf(files, name.into())),
            (None, None) => Ok(Self::Safetensors(files)),
            (None, Some(tag)) => {
                let found =
                    if models.is_empty() { "no GGUF file".into() } else { format!("only {}", models.join(", ")) };
                bail!("no file of {id} is named {tag:?}: it has {found} {}", snapshot.place())
            }
        }
    }
}
