//! The LoRA adapters that are loaded, by name. A request holds on to the adapter that it found, so unloading or
//! replacing one changes nothing for the requests that have begun.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use anyhow::{Result, ensure};
use parking_lot::{Mutex, RwLock};

use crate::fields::FieldError;
use crate::model::{Adapter, AdapterLoader, StoredAdapter};

#[derive(Clone)]
pub struct NamedAdapter {
    pub name: Arc<str>,
    pub path: Arc<str>,
    pub adapter: Arc<Adapter>,
}

#[derive(Clone, Copy)]
pub struct AdapterLimits {
    pub max_lora_rank: usize,
    pub max_loras: usize,
    pub max_cpu_loras: usize,
    /// The host's memory for all adapters.
    pub bytes: usize,
}

pub struct Adapters {
    pub loader: AdapterLoader,
    pub limits: AdapterLimits,
    /// No adapter may have one of these names.
    model_names: Vec<Arc<str>>,
    loaded: RwLock<BTreeMap<Arc<str>, NamedAdapter>>,
    /// The size of each adapter that is loaded or that a request still holds. The lock lets one load at a time.
    sizes: Mutex<Vec<(Weak<Adapter>, usize)>>,
}

impl Adapters {
    pub fn new(loader: AdapterLoader, limits: AdapterLimits, model_names: &[Arc<str>]) -> Self {
        Self { loader, limits, model_names: model_names.into(), loaded: RwLock::default(), sizes: Mutex::default() }
    }

    pub fn find(&self, name: &str) -> Option<NamedAdapter> {
        self.loaded.read().get(name).cloned()
    }

    pub fn all(&self) -> Vec<NamedAdapter> {
        self.loaded.read().values().cloned().collect()
    }

    /// Reads an adapter's values and serves it as `name`. It blocks, but neither the engine nor other requests wait.
    pub fn load(&self, name: &str, path: &str, stored: &StoredAdapter, may_replace: bool) -> Result<()> {
        let (mut sizes, AdapterLimits { max_lora_rank, max_cpu_loras, bytes, .. }) = (self.sizes.lock(), self.limits);
        let (exists, count) = (self.find(name).is_some(), self.loaded.read().len());
        let taken = |reason: &str| FieldError::new("lora_name", format!("{name:?} {reason}"));
        let mut after_model = self.model_names.iter().filter_map(|model| name.strip_prefix(&**model));
        ensure!(
            !after_model.any(|rest| rest.is_empty() || rest.starts_with(':')),
            taken("names the model itself, or has the form MODEL:NAME")
        );
        ensure!(
            may_replace || !exists,
            taken("has already been loaded; unload it first, or set `load_inplace` to replace it")
        );
        ensure!(exists || count < max_cpu_loras, "{count} adapters are loaded; unload one, or raise --max-cpu-loras");
        let rank = stored.max_rank();
        ensure!(rank <= max_lora_rank, "its rank is {rank}; raise --max-lora-rank from {max_lora_rank}");
        sizes.retain(|(adapter, _)| adapter.strong_count() > 0);
        let (needed, held) = (self.loader.bytes(stored), sizes.iter().map(|(_, bytes)| bytes).sum::<usize>());
        ensure!(
            held + needed <= bytes,
            "it needs {} MiB, and others hold {} of the {} MiB for adapters; unload some, or lower --kv-cache-tokens",
            needed.div_ceil(1 << 20),
            held >> 20,
            bytes >> 20
        );
        let named = NamedAdapter { name: name.into(), path: path.into(), adapter: Arc::new(self.loader.load(stored)?) };
        sizes.push((Arc::downgrade(&named.adapter), needed));
        // The old adapter is freed after the lock has been released.
        let _replaced = self.loaded.write().insert(name.into(), named);
        tracing::info!("serving the adapter of {path:?} as {name:?}, with rank {rank}");
        Ok(())
    }

    /// Returns whether there was such an adapter.
    pub fn unload(&self, name: &str) -> bool {
        let unloaded = self.loaded.write().remove(name);
        unloaded.inspect(|_| tracing::info!("unloaded the adapter {name:?}")).is_some()
    }
}
