//! The bytes of a tensor, in a file or in memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;

#[derive(Debug)]
pub enum Bytes {
    /// An open file, with its modification time when it was opened. It is read a few rows at a time and never mapped,
    /// so that loading does not hold the weights twice.
    File(SystemTime, File),
    Memory(Vec<u8>),
}

impl Bytes {
    pub fn of_file(file: File) -> std::io::Result<Arc<Self>> {
        Ok(Arc::new(Self::File(file.metadata()?.modified()?, file)))
    }

    pub fn length(&self) -> std::io::Result<usize> {
        Ok(match self {
            Self::File(_, file) => file.metadata()?.len() as usize,
            Self::Memory(bytes) => bytes.len(),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Region {
    /// The tensor's name, for error messages.
    pub name: String,
    pub bytes: Arc<Bytes>,
    pub offset: u64,
}

impl Region {
    pub fn in_memory(bytes: Vec<u8>) -> Self {
        Self { name: "in memory".into(), bytes: Arc::new(Bytes::Memory(bytes)), offset: 0 }
    }

    /// Reads a range of elements, whose indices count from the region's start.
    pub fn read<T: Pod>(&self, elements: Range<usize>) -> Result<Vec<T>> {
        let mut items = bytemuck::zeroed_vec(elements.len());
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut items);
        let start = self.offset + (elements.start * size_of::<T>()) as u64;
        match &*self.bytes {
            Bytes::File(modified, file) => {
                let read = file.read_exact_at(bytes, start);
                // The file stays open, so deleting or replacing it is harmless. Writing to it in place would corrupt
                // the weights.
                ensure!(file.metadata()?.modified()? == *modified, "the file of {} was overwritten", self.name);
                read.with_context(|| format!("cannot read the tensor {}", self.name))?;
            }
            Bytes::Memory(all) => bytes.copy_from_slice(&all[start as usize..][..bytes.len()]),
        }
        Ok(items)
    }
}
