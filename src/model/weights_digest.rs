//! A strong hash of a checkpoint's weights, which keeps the stored pages of different models apart.

use std::sync::Arc;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::backend::{Region, ThreadPool};

/// The files are hashed in chunks of this size, in parallel.
const CHUNK_BYTES: usize = 4 << 20;

/// The files that hold a checkpoint's tensors, and whatever else decides how their bytes are read.
pub struct WeightFiles {
    /// A region at the start of each file.
    files: Vec<Region>,
    layout: Sha256,
}

impl WeightFiles {
    /// `format` describes the settings outside those files, such as a quantisation config.
    pub fn new<'a>(tensors: impl Iterator<Item = &'a Region>, format: &str) -> Self {
        let (mut files, mut layout) = (Vec::<Region>::new(), Sha256::new_with_prefix(format));
        for tensor in tensors {
            let index = files.iter().position(|file| Arc::ptr_eq(&file.bytes, &tensor.bytes)).unwrap_or_else(|| {
                files.push(Region { offset: 0, ..tensor.clone() });
                files.len() - 1
            });
            layout.update(format!("{:?}", (&tensor.name, index, tensor.offset)));
        }
        Self { files, layout }
    }

    /// Reads all of the files.
    pub fn digest(&self, pool: &ThreadPool) -> Result<[u8; 32]> {
        let mut all = self.layout.clone();
        for file in &self.files {
            let length = file.bytes.length()?;
            let chunk =
                |start: usize| anyhow::Ok(Sha256::digest(file.read::<u8>(start..length.min(start + CHUNK_BYTES))?));
            for digest in pool.map((0..length).step_by(CHUNK_BYTES).collect(), chunk) {
                all.update(digest?);
            }
        }
        Ok(all.finalize().into())
    }
}
