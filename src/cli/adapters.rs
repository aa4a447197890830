//! Turns the flags of LoRA into the room that the model keeps for adapters, and into the adapters that it starts with.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::options::{ServeOptions, count};
use crate::api::{AdapterLimits, Adapters};
use crate::model::{
    AdapterLoader, AdapterReader, Checkpoint, DEFAULT_MAX_LORAS, LoraOptions, Placement, StoredAdapter,
};

const DEFAULT_MAX_RANK: usize = 64;
/// The largest value of `--max-lora-rank` and of `--max-loras`.
const FLAG_LIMIT: usize = 4096;

/// An entry of `--lora-modules`. vLLM's JSON may also name the base model, which has no effect.
#[derive(Deserialize)]
struct LoraModule {
    #[serde(alias = "lora_name")]
    name: String,
    #[serde(alias = "lora_path")]
    path: String,
}

impl LoraModule {
    fn parse(text: &str) -> Result<Self> {
        let module = match text.split_once('=').filter(|_| !text.starts_with('{')) {
            Some((name, path)) => Some(Self { name: name.into(), path: path.into() }),
            None => serde_json::from_str(text).ok(),
        };
        let module = module.filter(|module: &Self| (1..=256).contains(&module.name.len()));
        module.with_context(|| format!("--lora-modules takes NAME=PATH, or JSON with `name` and `path`, not {text:?}"))
    }
}

/// The adapters of `--lora-modules`. They are checked before the model loads, and read after it.
pub struct PendingAdapters {
    pub options: LoraOptions,
    max_cpu_loras: usize,
    reader: AdapterReader,
    stored: Vec<(LoraModule, StoredAdapter)>,
}

impl PendingAdapters {
    /// Returns `None` if the server has no LoRA.
    pub fn open(options: &ServeOptions, checkpoint: &Checkpoint, model_root: &str) -> Result<Option<Self>> {
        let modules = options.lora_modules.iter().flatten().map(|text| LoraModule::parse(text));
        let modules = modules.collect::<Result<Vec<_>>>()?;
        if !options.enable_lora.unwrap_or(!modules.is_empty()) {
            ensure!(modules.is_empty(), "--lora-modules cannot go with --enable-lora false");
            return Ok(None);
        }
        let (reader, mut stored) = (AdapterReader::new(checkpoint, model_root), Vec::new());
        for module in modules {
            let adapter = reader.open(&module.path).with_context(|| cannot_load(&module))?;
            stored.push((module, adapter));
        }
        // A server that can load no further adapters needs room only for these.
        let is_fixed = !stored.is_empty() && !options.enable_admin;
        let ranks = stored.iter().map(|(_, adapter)| adapter.max_rank());
        let default_rank = ranks.fold(if is_fixed { 1 } else { DEFAULT_MAX_RANK }, usize::max).min(FLAG_LIMIT);
        let (max_rank, max_loras) = (count(options.max_lora_rank).unwrap_or(default_rank), count(options.max_loras));
        ensure!(
            max_rank.max(max_loras.unwrap_or(0)) <= FLAG_LIMIT,
            "--max-lora-rank and --max-loras must be at most {FLAG_LIMIT}"
        );
        let max_cpu_loras = count(options.max_cpu_loras).unwrap_or(DEFAULT_MAX_LORAS.max(stored.len()));
        let options =
            LoraOptions { max_rank, max_loras, max_ever_loaded: if is_fixed { stored.len() } else { usize::MAX } };
        Ok(Some(Self { options, max_cpu_loras, reader, stored }))
    }

    /// The host's memory that the adapters of `--lora-modules` will take.
    pub fn bytes(&self, placement: &Placement) -> usize {
        self.stored.iter().map(|(_, stored)| stored.bytes(placement.lora_dtype)).sum()
    }

    pub fn can_load_more(&self) -> bool {
        self.options.max_ever_loaded > self.stored.len()
    }

    /// `runtime_adapter_bytes` is the host's memory for further adapters.
    pub fn load(
        self,
        placement: &Placement,
        model_names: &[Arc<str>],
        runtime_adapter_bytes: usize,
    ) -> Result<Adapters> {
        let (max_lora_rank, max_loras) = (self.options.max_rank, placement.lora_slots);
        let bytes = self.bytes(placement) + runtime_adapter_bytes;
        let limits = AdapterLimits { max_lora_rank, max_loras, max_cpu_loras: self.max_cpu_loras, bytes };
        tracing::info!("up to {max_loras} adapters in a step, of rank {max_lora_rank}; {} MiB in all", bytes >> 20);
        let adapters = Adapters::new(AdapterLoader::new(self.reader, placement), limits, model_names);
        for (module, stored) in &self.stored {
            adapters.load(&module.name, &module.path, stored, false).with_context(|| cannot_load(module))?;
        }
        Ok(adapters)
    }
}

fn cannot_load(LoraModule { name, path }: &LoraModule) -> String {
    format!("cannot load the adapter {name:?} from {path:?}")
}
