//! Opens a model that Ollama has pulled. Its manifest lists blobs, among them a GGUF file and the sampling parameters.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::checkpoint::Checkpoint;
use super::files::{Folder, read_json};
use super::gguf;
use crate::fields::{FieldError, Fields};

/// The registry and the owner that a short model name leaves out.
const DEFAULT_PATH: [&str; 2] = ["registry.ollama.ai", "library"];
/// The folder in which Ollama's Linux service keeps its models.
const SERVICE_FOLDER: &str = "/usr/share/ollama/.ollama/models";
/// Parameters that only configure Ollama's own engine, and so are ignored without a warning.
const ENGINE_PARAMETERS: [&str; 7] =
    ["num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"];

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
}

/// `name` is `[HOST/][OWNER/]NAME[:TAG]`.
pub fn open(name: &str) -> Result<Checkpoint> {
    let (blobs, manifest) = read_manifest(name)?;
    // Returns the file name of the blob of this kind, if the manifest lists one.
    let blob = |kind: &str| {
        let is_wanted = |layer: &&Layer| layer.media_type.strip_prefix("application/vnd.ollama.image.") == Some(kind);
        let Some(Layer { digest, .. }) = manifest.layers.iter().find(is_wanted) else { return Ok(None) };
        let hash = digest.strip_prefix("sha256:").filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let hash =
            hash.with_context(|| format!("the manifest of {name:?} has the digest {digest:?}; pull it again"))?;
        let file = format!("sha256-{hash}");
        ensure!(blobs.join(&file).is_file(), "{} lacks {file} of {name:?}; pull it again", blobs.display());
        Ok(Some(file))
    };
    ensure!(blob("adapter")?.is_none(), "{name:?} has a LoRA adapter, which is not supported; merge it first");
    let file = blob("model")?.with_context(|| format!("{name:?} has no GGUF layer; pull a model that runs locally"))?;
    let mut checkpoint = gguf::open(&Folder::new(&blobs), &file)?;
    if let Some(file) = blob("params")? {
        apply_parameters(&blobs.join(file), &mut checkpoint)?;
    }
    if blob("system")?.or(blob("messages")?).is_some() {
        tracing::warn!("the system prompt and messages of {name:?} are not used; send them with each request");
    }
    Ok(checkpoint)
}

/// Returns the folder that holds the model's blobs, and the model's manifest.
fn read_manifest(name: &str) -> Result<(PathBuf, Manifest)> {
    let mut components: Vec<&str> = name.split('/').collect();
    let last = components.pop().unwrap_or_default();
    components.extend(<[&str; 2]>::from(last.split_once(':').unwrap_or((last, "latest"))));
    let is_valid = components.len() <= 4 && components.iter().all(|part| !part.is_empty() && !part.starts_with('.'));
    ensure!(is_valid, "{name:?} is no name of an Ollama model; write ollama:NAME or ollama:NAME:TAG");
    let manifest: PathBuf =
        ["manifests"].iter().chain(&DEFAULT_PATH[..4 - components.len()]).chain(&components).collect();

    let in_home = std::env::home_dir().map(|home| home.join(".ollama/models"));
    let roots: Vec<PathBuf> = match std::env::var_os("OLLAMA_MODELS").filter(|root| !root.is_empty()) {
        Some(root) => vec![root.into()],
        None => in_home.into_iter().chain([SERVICE_FOLDER.into()]).collect(),
    };
    let Some(root) = roots.iter().find(|root| root.join(&manifest).is_file()) else {
        bail!("Ollama has no model {name:?} in {}; run `ollama pull`, or set OLLAMA_MODELS", roots[0].display())
    };
    Ok((root.join("blobs"), read_json(&root.join(manifest))?))
}

/// Makes Ollama's parameters the sampling defaults. They override the defaults in the GGUF file.
fn apply_parameters(path: &Path, checkpoint: &mut Checkpoint) -> Result<()> {
    let (mut parameters, mut defaults): (Fields, _) = (read_json(path)?, Fields::default());
    let mut read = || {
        for key in ["temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"] {
            defaults.fill(key, parameters.take_value(key));
        }
        let (penalty, window) = (parameters.take("repeat_penalty")?, parameters.take("repeat_last_n")?);
        // Ollama's window is 64 unless it is set.
        gguf::fill_repetition_penalty(&mut defaults, penalty, window.or(penalty.and(Some(64))));
        defaults.fill("max_tokens", parameters.take::<i64>("num_predict")?.filter(|&count| count > 0));
        defaults.fill("seed", parameters.take::<i64>("seed")?.filter(|&seed| seed >= 0));
        parameters.take_or("stop", Vec::<String>::new())
    };
    let mut stops =
        read().map_err(|error: FieldError| anyhow::anyhow!("Ollama's parameters in {}: {error}", path.display()))?;
    // A special token produces no text that a stop string could match, so it becomes an EOS token.
    stops.retain(|stop| {
        let id = checkpoint.tokenizer.id(stop).filter(|&id| checkpoint.tokenizer.is_special(id));
        checkpoint.eos_token_ids.extend(id);
        id.is_none() && !stop.is_empty()
    });
    defaults.fill("stop", Some(stops).filter(|stops| !stops.is_empty()));
    for name in parameters.names().filter(|name| !ENGINE_PARAMETERS.contains(name)) {
        tracing::warn!("Ollama's parameter {name:?} is not supported, so answers are sampled without it");
    }
    defaults.inherit(&checkpoint.sampling_defaults);
    checkpoint.sampling_defaults = defaults;
    Ok(())
}
