//! The tensors of a checkpoint's safetensors files, by name.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::files::Files;
use crate::backend::{Bytes, DType, Stored, StoredLinear};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const EMBEDDING: &str = "embed_tokens.weight";
/// Those of a language model, of one that also has a vision tower, and of each without its head.
const PREFIXES: [&str; 4] = ["model.", "model.language_model.", "", "language_model."];
const HEAD: &str = "lm_head.weight";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

struct Shard {
    path: PathBuf,
    bytes: Arc<Bytes>,
    data_start: u64,
    metadata: Metadata,
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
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
        let bytes = Arc::new(Bytes::File { modified: file.metadata()?.modified()?, file });
        Ok(Self { path: path.into(), bytes, data_start: 8 + header_bytes, metadata })
    }
}

pub struct Weights {
    shards: Vec<Shard>,
    /// Each tensor's shard.
    homes: BTreeMap<String, usize>,
}

impl Weights {
    pub fn open(files: &Files) -> Result<Self> {
        // As in transformers, a single file wins over an index.
        let index: Option<Index> =
            if files.find(SINGLE_FILE)?.is_some() { None } else { files.find_json(INDEX_FILE)? };
        let names: BTreeSet<&str> = match &index {
            Some(index) => index.weight_map.values().map(String::as_str).collect(),
            None => [SINGLE_FILE].into(),
        };
        let mut weights = Self { shards: Vec::new(), homes: BTreeMap::new() };
        for name in names {
            let stays_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(stays_inside, "{INDEX_FILE} names {name:?}, which is outside the checkpoint; mend the index");
            let path = files.require(name)?;
            let shard = Shard::open(&path)
                .with_context(|| format!("{} is truncated or damaged and must be downloaded again", path.display()))?;
            for tensor in shard.metadata.offset_keys() {
                let home = index.as_ref().and_then(|index| index.weight_map.get(&tensor));
                if home.is_none_or(|home| home == name) {
                    weights.homes.insert(tensor, weights.shards.len());
                }
            }
            weights.shards.push(shard);
        }
        Ok(weights)
    }

    pub fn has(&self, name: &str) -> bool {
        matches!(self.find(name), Ok(Some(_)))
    }

    /// `name` has no prefix, since that differs between layouts.
    fn find(&self, name: &str) -> Result<Option<Stored>> {
        let found = PREFIXES.iter().find_map(|prefix| self.homes.get_key_value(&format!("{prefix}{name}")));
        let Some((name, &home)) = found else { return Ok(None) };
        let shard = &self.shards[home];
        let info = shard.metadata.info(name).context("a tensor left its shard")?;
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => DType::BF16,
            safetensors::Dtype::F16 => DType::F16,
            safetensors::Dtype::F32 => DType::F32,
            other => {
                bail!("the tensor {name} in {} is {other}; use a bf16, f16 or f32 checkpoint", shard.path.display())
            }
        };
        let offset = shard.data_start + info.data_offsets.0 as u64;
        Ok(Some(Stored {
            name: name.clone(),
            bytes: Arc::clone(&shard.bytes),
            offset,
            dtype,
            shape: info.shape.clone(),
        }))
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        let stored = (self.find(name)?)
            .with_context(|| format!("the checkpoint has no tensor {name}; use weights that match its config.json"))?;
        ensure!(
            stored.shape == shape,
            "the tensor {} has the shape {:?}, not {shape:?}; use weights that match config.json",
            stored.name,
            stored.shape
        );
        Ok(stored)
    }

    pub fn linear(&self, name: &str, outputs: usize, inputs: usize, has_bias: bool) -> Result<StoredLinear> {
        let weight = self.tensor(&format!("{name}.weight"), &[outputs, inputs])?;
        let bias = has_bias.then(|| self.tensor(&format!("{name}.bias"), &[outputs])).transpose()?;
        Ok(StoredLinear { weight, bias })
    }

    /// The layers and the final norm in f32, under their usual names.
    pub fn read_decoder(&self) -> Result<HashMap<String, Tensor>> {
        let names = self.homes.keys().map(|name| name.trim_start_matches("model."));
        let mut tensors = HashMap::new();
        for name in names.filter(|name| name.starts_with("layers.") || *name == "norm.weight") {
            if let Some(stored) = self.find(name)?.filter(|stored| !stored.shape.is_empty()) {
                tensors.insert(format!("model.{name}"), stored.read(DType::F32)?);
            }
        }
        Ok(tensors)
    }

    /// The head, and the embedding unless it is the head. As in transformers, tied tensors that differ stay apart.
    pub fn head_and_embedding(&self, shape: &[usize], tied: bool) -> Result<(Stored, Option<Stored>)> {
        for (missing, other) in [(HEAD, EMBEDDING), (EMBEDDING, HEAD)] {
            if tied && self.find(missing)?.is_none() {
                return Ok((self.tensor(other, shape)?, None));
            }
        }
        let (head, embedding) = (self.tensor(HEAD, shape)?, self.tensor(EMBEDDING, shape)?);
        let is_shared = tied && are_equal(&head, &embedding)?;
        Ok((head, (!is_shared).then_some(embedding)))
    }
}

fn are_equal(a: &Stored, b: &Stored) -> Result<bool> {
    for start in (0..a.rows()).step_by(256) {
        let rows = start..a.rows().min(start + 256);
        if a.dtype != b.dtype || a.read_raw::<u8>(rows.clone())? != b.read_raw::<u8>(rows)? {
            return Ok(false);
        }
    }
    Ok(true)
}
