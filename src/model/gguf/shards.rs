//! Opens a GGUF file, with all its shards if it is split.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::file_names::{parse_shard_name, shard_name};
use super::header::Header;
use crate::backend::{Bytes, Region};
use crate::fields::Fields;
use crate::model::files::Files;

pub struct RawTensor {
    pub region: Region,
    pub shape: Vec<usize>,
    pub type_id: u32,
}

pub type RawTensors = BTreeMap<String, RawTensor>;

pub struct GgufFile {
    /// The metadata of the first shard, which is the only one that describes the model.
    pub metadata: Fields,
    pub tensors: RawTensors,
    /// The path of the first shard.
    pub path: PathBuf,
}

pub fn open(files: &dyn Files, name: &str) -> Result<GgufFile> {
    let names = match parse_shard_name(name) {
        Some((stem, _, count)) if count > 0 => (1..=count).map(|number| shard_name(stem, number, count)).collect(),
        _ => vec![name.to_owned()],
    };
    let (mut first, mut tensors) = (None, RawTensors::new());
    for (index, name) in names.iter().enumerate() {
        let path = files.require(name)?;
        let mut metadata = add_shard(&path, &mut tensors)
            .with_context(|| format!("cannot read {} as GGUF; if it is damaged, download it again", path.display()))?;
        let (number, count) = (metadata.take_or("split.no", 0u16)?, metadata.take_or("split.count", 1u16)?.max(1));
        ensure!(
            (usize::from(number), usize::from(count)) == (index, names.len()),
            "{} is part {} of {count}, which its name does not say; \
             keep the names that end in -00001-of-{count:05}.gguf",
            path.display(),
            usize::from(number) + 1
        );
        first.get_or_insert((metadata, path));
    }
    let (mut metadata, path) = first.context("a GGUF file has at least one part")?;
    if let Some(count) = metadata.take::<usize>("split.tensors.count")?.filter(|&count| count != tensors.len()) {
        bail!("the parts of {} have {} tensors, not {count}; download them again", path.display(), tensors.len());
    }
    Ok(GgufFile { metadata, tensors, path })
}

/// Adds a shard's tensors to `tensors`, and returns the shard's metadata.
fn add_shard(path: &Path, tensors: &mut RawTensors) -> Result<Fields> {
    let file = File::open(path)?;
    let header = Header::read(BufReader::with_capacity(1 << 16, &file), file.metadata()?.len())?;
    let bytes = Bytes::of_file(file)?;
    for info in header.tensors {
        ensure!(!tensors.contains_key(&info.name), "the tensor {:?} comes twice", info.name);
        let region = Region { name: info.name.clone(), bytes: Arc::clone(&bytes), offset: info.offset };
        tensors.insert(info.name, RawTensor { region, shape: info.shape, type_id: info.type_id });
    }
    Ok(header.metadata.into())
}
