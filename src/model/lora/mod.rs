//! Reads LoRA adapters as PEFT saves them, and checks them against the served model.

mod peft_config;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use peft_config::PeftConfig;

use super::files::{Files, Folder, read_json};
use super::loader::Placement;
use super::location::is_hub_id;
use super::lora_targets::{Part, Target};
use super::pooling::{Projection, SCORE};
use super::safetensors::{open_floats, without_prefix};
use super::{Checkpoint, hub};
use crate::backend::lora::{LoraFactors, LoraMatrix, factor_bytes};
use crate::backend::{DType, LoraWeights, StoredTensor};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// The modules of a multimodal model that text never goes through.
const VISION_MODULES: [&str; 3] = ["visual", "vision_tower", "multi_modal_projector"];
const OTHER_MODEL: &str = "it is for another model";

/// An adapter that is ready to serve.
pub struct Adapter {
    pub weights: Arc<LoraWeights>,
    /// It replaces a classifier's `score`.
    pub projection: Option<Arc<Projection>>,
}

/// An adapter that has been checked, but whose values have not been read.
pub struct StoredAdapter {
    /// By the names that [`Part::module`] has.
    modules: BTreeMap<String, StoredModule>,
    score: Option<StoredTensor>,
}

struct StoredModule {
    a: StoredTensor,
    b: StoredTensor,
    scale: f32,
}

impl StoredAdapter {
    pub fn max_rank(&self) -> usize {
        self.modules.values().map(|module| module.a.rows()).max().unwrap_or(0)
    }

    /// The host's memory that it takes once it is loaded.
    pub fn bytes(&self, dtype: DType) -> usize {
        let factors = self.modules.values().flat_map(|module| [&module.a, &module.b]);
        factors.map(|factor| factor_bytes([factor.shape[0], factor.shape[1]], dtype)).sum()
    }
}

/// Opens adapters, and checks that they fit one model.
pub struct AdapterReader {
    /// The value of `--model`.
    model_root: String,
    targets: Vec<Target>,
    /// The shape of `score`, if the model is a classifier.
    score_shape: Option<[usize; 2]>,
}

impl AdapterReader {
    pub fn new(checkpoint: &Checkpoint, model_root: &str) -> Self {
        let score_shape =
            checkpoint.classifier().map(|classifier| [classifier.labels.len(), checkpoint.config.hidden_size]);
        Self { model_root: model_root.into(), targets: Target::all_of(&checkpoint.config), score_shape }
    }

    /// `source` is a folder, or the id of a repository on the Hub.
    pub fn open(&self, source: &str) -> Result<StoredAdapter> {
        match Path::new(source).exists() {
            true => self.open_files(&Folder::new(source)),
            false if is_hub_id(source) => hub::with_snapshot(source, "main", |snapshot| self.open_files(snapshot)),
            false => bail!("it does not exist; give a folder or a Hub id"),
        }
    }

    /// `root` is the canonical `--weights-root`, at which a relative path starts.
    pub fn open_below(&self, root: &Path, path: &Path) -> Result<StoredAdapter> {
        let folder = Folder { path: root.join(path), root: Some(root.into()) };
        ensure!(folder.find(CONFIG_FILE)?.is_some(), "no {CONFIG_FILE} is at {path:?} below --weights-root");
        self.open_files(&folder).with_context(|| format!("cannot load {path:?}"))
    }

    fn open_files(&self, files: &dyn Files) -> Result<StoredAdapter> {
        let require = |file| files.find(file)?.with_context(|| format!("it has no {file}"));
        let config = PeftConfig::read(read_json(&require(CONFIG_FILE)?)?).context(CONFIG_FILE)?;
        let mut tensors = open_floats(&require(WEIGHTS_FILE)?)?;
        tensors.retain(|name, _| !name.split('.').any(|module| VISION_MODULES.contains(&module)));
        let mut adapter = StoredAdapter { modules: BTreeMap::new(), score: None };
        while let Some((tensor_name, tensor)) = tensors.pop_first() {
            let name = tensor_name.strip_prefix("base_model.model.").unwrap_or(&tensor_name);
            if name == SCORE {
                let expected =
                    self.score_shape.with_context(|| format!("{OTHER_MODEL}: it has a classifier's {SCORE}"))?;
                adapter.score = Some(with_shape(tensor, expected)?);
                continue;
            }
            // A module's A sorts before its B.
            let module =
                name.strip_suffix(".lora_A.weight").with_context(|| format!("its tensor {name} is not supported"))?;
            let b = tensors.remove(&tensor_name.replace(".lora_A.", ".lora_B."));
            let b = b.with_context(|| format!("it has no lora_B for {module}"))?;
            let ([inputs, outputs], (rank, scale)) = (self.sizes_of(module)?, config.rank_and_scale(module));
            ensure!(
                rank > 0 && tensor.shape.first() == Some(&rank),
                "{name} has the shape {:?}, but {CONFIG_FILE} gives it the rank {rank}",
                tensor.shape
            );
            ensure!(scale.is_finite(), "its `lora_alpha` or `alpha_pattern` is too large");
            let (a, b) = (with_shape(tensor, [rank, inputs])?, with_shape(b, [outputs, rank])?);
            // PEFT too leaves out the tensors of a module that the config does not select.
            if config.selects(module) {
                adapter.modules.insert(without_prefix(module).into(), StoredModule { a, b, scale });
            }
        }
        ensure!(!adapter.modules.is_empty(), "it changes no layer of the language model");
        let mut modules = self.targets.iter().flat_map(|target| &target.parts).map(|part| &part.module);
        if let Some(module) = modules.find(|module| config.requires(module) && !adapter.modules.contains_key(*module)) {
            bail!("{OTHER_MODEL}: its `target_modules` include {module}, but it has no weights for that");
        }
        // Copies and quantisations of a model have other names, so a name alone is no reason to refuse.
        let differs = |base: &String| is_hub_id(base) && is_hub_id(&self.model_root) && *base != self.model_root;
        if let Some(base) = config.base_model.filter(differs) {
            tracing::warn!("the adapter was trained on {base:?}, and is served on {:?}", self.model_root);
        }
        Ok(adapter)
    }

    /// The inputs and the outputs of a module, by its name in an adapter.
    fn sizes_of(&self, module: &str) -> Result<[usize; 2]> {
        let mut parts = self.targets.iter().flat_map(|target| target.parts.iter().map(|part| (target.inputs, part)));
        match parts.find(|(_, part)| part.module == without_prefix(module)) {
            Some((inputs, part)) => Ok([inputs, part.module_outputs]),
            None if !module.contains("layers.") || module.contains("expert") || module.ends_with(".gate") => {
                bail!("`target_modules` is not supported with {module}; only attention and dense MLPs can be adapted")
            }
            None => bail!("{OTHER_MODEL}: this one has no {module}"),
        }
    }
}

/// Packs adapters for the back end that a model was loaded onto.
pub struct AdapterLoader {
    pub reader: AdapterReader,
    dtype: DType,
}

impl AdapterLoader {
    pub fn new(reader: AdapterReader, placement: &Placement) -> Self {
        Self { reader, dtype: placement.lora_dtype }
    }

    pub fn bytes(&self, stored: &StoredAdapter) -> usize {
        stored.bytes(self.dtype)
    }

    pub fn load(&self, stored: &StoredAdapter) -> Result<Adapter> {
        let (targets, dtype) = (&self.reader.targets, self.dtype);
        let pack = |target: &Target| {
            let read = |part: &Part| stored.modules.get(&part.module).map(|module| module.read(part)).transpose();
            let factors = target.parts.iter().map(read).collect::<Result<Vec<_>>>()?;
            Ok(factors.iter().any(Option::is_some).then(|| LoraMatrix::pack(&target.sizes(), &factors, dtype)))
        };
        let weights = Arc::new(LoraWeights::new(targets.iter().map(pack).collect::<Result<_>>()?));
        Ok(Adapter { weights, projection: stored.score.as_ref().map(Projection::linear).transpose()?.map(Arc::new) })
    }
}

impl StoredModule {
    fn read(&self, part: &Part) -> Result<LoraFactors> {
        let read = |tensor: &StoredTensor| {
            let values = tensor.values()?;
            ensure!(values.iter().all(|value| value.is_finite()), "{} has weights that are not finite", tensor.name);
            Ok(values)
        };
        let b = part.rows.as_ref().map_or_else(|| self.b.clone(), |rows| self.b.select_rows(rows.iter().copied()));
        Ok(LoraFactors { rank: self.a.rows(), scale: self.scale, a: read(&self.a)?, b: read(&b)? })
    }
}

fn with_shape(tensor: StoredTensor, expected: [usize; 2]) -> Result<StoredTensor> {
    let StoredTensor { name, shape, .. } = &tensor;
    ensure!(*shape == expected, "{OTHER_MODEL}: {name} has the shape {shape:?}, where this model needs {expected:?}");
    Ok(tensor)
}
