//! Resolves `--model` to a folder, a GGUF file, a repository on the Hub or a model that Ollama has pulled, and opens
//! it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::checkpoint::Checkpoint;
use super::files::{Files, Folder};
use super::gguf::{self, file_names};
use super::hub::{self, Snapshot};
use super::safetensors::{self, INDEX_FILE, SINGLE_FILE};
use super::{ollama, saved_pooling};

pub enum Format {
    Safetensors,
    /// Holds the name of the file, or of any of its shards.
    Gguf(String),
}

impl Checkpoint {
    /// `model` is the value of `--model`.
    pub fn open(model: &str) -> Result<Self> {
        Self::open_revision(model, None)
    }

    /// `revision` is the value of `--revision`.
    pub fn open_revision(model: &str, revision: Option<&str>) -> Result<Self> {
        let mut checkpoint = find_and_open(model, revision)?;
        checkpoint.eos_token_ids.retain(|&id| (id as usize) < checkpoint.config.vocab_size);
        checkpoint.eos_token_ids.sort_unstable();
        checkpoint.eos_token_ids.dedup();
        Ok(checkpoint)
    }
}

fn find_and_open(model: &str, revision: Option<&str>) -> Result<Checkpoint> {
    let (path, ollama_name) = (Path::new(model), model.strip_prefix("ollama:"));
    ensure!(
        revision.is_none() || !path.exists() && ollama_name.is_none(),
        "--revision is for a model on the Hub, but {model:?} is on this machine; leave it out"
    );
    if path.exists() {
        return find_on_disk(path, None).and_then(|(folder, format)| open(&folder, format));
    }
    if let Some(name) = ollama_name {
        return ollama::open(name);
    }
    let (id, tag) = model.split_once(':').map_or((model, None), |(id, tag)| (id, Some(tag)));
    match is_hub_id(id) {
        // `models/name.gguf` is a mistyped path far more often than a repository.
        true if tag.is_some() || !id.ends_with(".gguf") => {
            hub::with_snapshot(id, revision.unwrap_or("main"), |snapshot| open(snapshot, find_on_hub(snapshot, tag)?))
        }
        _ => bail!(
            "the model {model:?} does not exist; give --model a folder, a GGUF file, a Hub id like \
             Qwen/Qwen3-0.6B or Qwen/Qwen3-4B-GGUF:Q4_K_M, or ollama:NAME"
        ),
    }
}

/// Whether `id` has the form OWNER/REPO.
pub fn is_hub_id(id: &str) -> bool {
    let is_name = |component: &str| {
        component.starts_with(char::is_alphanumeric)
            && component.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

fn open(files: &dyn Files, format: Format) -> Result<Checkpoint> {
    match format {
        Format::Safetensors => saved_pooling::add_to(safetensors::open(files)?, files),
        Format::Gguf(name) => gguf::open(files, &name),
    }
}

/// Finds the model at a local path. A file is read as GGUF whatever its name, and in a folder safetensors take
/// precedence over GGUF. For `root`, see [`Folder::root`].
pub fn find_on_disk(path: &Path, root: Option<&Path>) -> Result<(Folder, Format)> {
    let folder_at = |path: &Path| Folder { path: path.into(), root: root.map(Path::to_path_buf) };
    if let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|_| path.is_file()) {
        let name = name.to_str().with_context(|| format!("the name of {} is not UTF-8", path.display()))?;
        return Ok((folder_at(parent), Format::Gguf(name.into())));
    }
    let folder = folder_at(path);
    if folder.find(SINGLE_FILE)?.or(folder.find(INDEX_FILE)?).is_some() {
        return Ok((folder, Format::Safetensors));
    }
    match file_names::list_models(&folder.list()?)[..] {
        [] => Ok((folder, Format::Safetensors)),
        [name] => Ok((folder, Format::Gguf(name.into()))),
        ref names => bail!("{} has several GGUF models; name one of {}", path.display(), names.join(", ")),
    }
}

/// Picks the model in a repository. `tag` is the quantisation type after the colon in `--model`, such as `Q4_K_M`.
fn find_on_hub(snapshot: &Snapshot, tag: Option<&str>) -> Result<Format> {
    let id = &snapshot.id;
    // Some repositories of GGUF files have a config.json too, but few have a tokenizer.json.
    if tag.is_none() && !id.to_lowercase().contains("gguf") && snapshot.find("tokenizer.json")?.is_some() {
        return Ok(Format::Safetensors);
    }
    let names = snapshot.list()?;
    if tag.is_none() && names.iter().any(|name| name == SINGLE_FILE || name == INDEX_FILE) {
        return Ok(Format::Safetensors);
    }
    let models = file_names::list_models(&names);
    match (file_names::find_by_tag(&models, tag), tag) {
        (Some(name), _) => Ok(Format::Gguf(name.into())),
        (None, None) => Ok(Format::Safetensors),
        (None, Some(tag)) => {
            let found = if models.is_empty() { "no GGUF file".into() } else { format!("only {}", models.join(", ")) };
            bail!("no file of {id} is named {tag:?}: it has {found} {}", snapshot.searched_place())
        }
    }
}
