//! Reads the headers of a checkpoint's safetensors shards, and lists the tensors as they are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::backend::{Bytes, DType, Region, StoredTensor};
use crate::model::files::{Files, stays_inside};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// The prefixes of tensor names in a language model, in a model with a vision tower, in each of these when saved
/// without its LM head, and in MLX's conversions.
const PREFIXES: [&str; 5] = ["model.", "model.language_model.", "", "language_model.", "language_model.model."];

/// A name without the longest of the [`PREFIXES`] that it has.
pub fn without_prefix(name: &str) -> &str {
    PREFIXES.iter().filter_map(|prefix| name.strip_prefix(prefix)).min_by_key(|rest| rest.len()).unwrap_or(name)
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct RawTensor {
    pub region: Region,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl RawTensor {
    pub fn float_type(&self) -> Result<DType> {
        let Self { region: Region { name, .. }, dtype, .. } = self;
        Ok(match dtype {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            _ => bail!("the tensor {name} is {dtype}, which config.json does not explain; it must be bf16, f16 or f32"),
        })
    }

    pub fn floats(&self, shape: &[usize]) -> Result<StoredTensor> {
        Ok(StoredTensor::float(self.region.clone(), self.float_type()?, shape))
    }
}

/// The tensors of all shards, by their full names.
pub struct RawTensors(pub BTreeMap<String, RawTensor>);

impl RawTensors {
    /// Looks up a name that has no prefix, under each of the [`PREFIXES`] in turn.
    pub fn find(&self, name: &str) -> Option<&RawTensor> {
        PREFIXES.iter().find_map(|prefix| self.0.get(&format!("{prefix}{name}")))
    }

    pub fn require(&self, name: &str) -> Result<&RawTensor> {
        self.find(name)
            .with_context(|| format!("the checkpoint has no tensor {name}; use weights that match its config.json"))
    }
}

pub fn open(files: &dyn Files) -> Result<RawTensors> {
    // As in transformers, a single file takes precedence over an index.
    let mut index: Option<Index> =
        if files.find(SINGLE_FILE)?.is_some() { None } else { files.find_json(INDEX_FILE)? };
    let mut names: BTreeSet<String> = match &index {
        Some(index) => index.weight_map.values().cloned().collect(),
        None => [SINGLE_FILE.into()].into(),
    };
    if let Some(name) = names.iter().find(|name| !stays_inside(name)) {
        bail!("{INDEX_FILE} names {name:?}, which is outside the checkpoint; mend the index");
    }
    // Some of MLX's conversions ship the index of the checkpoint that they were made from.
    if let Some(first) = names.first().filter(|_| index.is_some())
        && files.find(first)?.is_none()
        && let Some(shards) = files.list().ok().and_then(|listed| unindexed_shards(listed, &names))
    {
        tracing::warn!("none of the shards in {INDEX_FILE} exists, so these are read in their place: {shards:?}");
        (index, names) = (None, shards);
    }
    let mut tensors = BTreeMap::new();
    for name in &names {
        let path = files.require(name)?;
        let shard = open_shard(&path)
            .with_context(|| format!("{} is truncated or damaged and must be downloaded again", path.display()))?;
        for tensor in shard {
            let indexed_shard = index.as_ref().and_then(|index| index.weight_map.get(&tensor.region.name));
            if indexed_shard.is_none_or(|indexed_shard| indexed_shard == name) {
                tensors.insert(tensor.region.name.clone(), tensor);
            }
        }
    }
    Ok(RawTensors(tensors))
}

/// Returns the one complete set of `model-*-of-N` shards among the `listed` files, if these have no `indexed` shard.
fn unindexed_shards(listed: Vec<String>, indexed: &BTreeSet<String>) -> Option<BTreeSet<String>> {
    let listed = BTreeSet::from_iter(listed);
    let mut sets = listed.iter().filter_map(|name| {
        let count: usize = name.strip_prefix("model-00001-of-")?.strip_suffix(".safetensors")?.parse().ok()?;
        let names = (1..=count.max(1)).map(|nth| format!("model-{nth:05}-of-{count:05}.safetensors"));
        names.map(|name| listed.contains(&name).then_some(name)).collect::<Option<BTreeSet<_>>>()
    });
    sets.next().filter(|_| sets.next().is_none() && listed.is_disjoint(indexed))
}

/// Lists the tensors of a single file, all of which must be floats.
pub fn open_floats(path: &Path) -> Result<BTreeMap<String, StoredTensor>> {
    let tensors = open_shard(path).with_context(|| format!("{} is truncated or damaged", path.display()))?;
    tensors.iter().map(|tensor| Ok((tensor.region.name.clone(), tensor.floats(&tensor.shape)?))).collect()
}

fn open_shard(path: &Path) -> Result<Vec<RawTensor>> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let (header_bytes, file_bytes) = (u64::from_le_bytes(length), file.metadata()?.len());
    ensure!(header_bytes <= (file_bytes - 8).min(100 << 20), "its header is longer than the file");
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)?;
    let expected = (8 + header_bytes).saturating_add(metadata.data_len() as u64);
    ensure!(file_bytes == expected, "it has {file_bytes} bytes, not {expected}");
    let bytes = Bytes::of_file(file)?;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let region = Region { name, bytes: Arc::clone(&bytes), offset: 8 + header_bytes + info.data_offsets.0 as u64 };
        RawTensor { region, dtype: info.dtype, shape: info.shape.clone() }
    });
    Ok(tensors.collect())
}
