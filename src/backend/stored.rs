//! A tensor that no back end has loaded yet.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
pub use candle_core::DType;
use candle_core::{Device, Tensor};

use super::cpu::Format;

#[derive(Debug)]
pub enum Bytes {
    /// It is read a few rows at a time and never mapped, so loading does not hold the weights twice.
    File {
        file: File,
        modified: SystemTime,
    },
    Memory(Vec<u8>),
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub name: String,
    pub bytes: Arc<Bytes>,
    pub offset: u64,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Stored {
    pub fn from_values(values: &[f32], shape: &[usize]) -> Self {
        let bytes = Arc::new(Bytes::Memory(bytemuck::cast_slice(values).into()));
        Self { name: "in memory".into(), bytes, offset: 0, dtype: DType::F32, shape: shape.into() }
    }

    /// These rows, still unread.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let offset = self.offset + (rows.start * self.columns() * self.dtype.size_in_bytes()) as u64;
        Self { offset, shape: [&[rows.len()], &self.shape[1..]].concat(), ..self.clone() }
    }

    pub fn values(&self) -> Result<Vec<f32>> {
        Ok(match self.dtype {
            DType::BF16 => self
                .read_raw::<u16>(0..self.rows())?
                .iter()
                .map(|&bits| f32::from_bits(u32::from(bits) << 16))
                .collect(),
            _ => self.read(DType::F32)?.flatten_all()?.to_vec1()?,
        })
    }

    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn columns(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// These rows as they are stored.
    pub fn read_raw<T: Pod>(&self, rows: Range<usize>) -> Result<Vec<T>> {
        let row_bytes = self.columns() * self.dtype.size_in_bytes();
        let mut items = bytemuck::zeroed_vec(rows.len() * row_bytes / size_of::<T>());
        let bytes = bytemuck::cast_slice_mut(&mut items);
        let start = self.offset + (rows.start * row_bytes) as u64;
        match &*self.bytes {
            Bytes::File { file, modified } => {
                let read = file.read_exact_at(bytes, start);
                // The file stays open, so deleting or replacing it does no harm, but writing into it does.
                ensure!(file.metadata()?.modified()? == *modified, "the file of {} was overwritten", self.name);
                read.with_context(|| format!("cannot read the tensor {}", self.name))?;
            }
            Bytes::Memory(all) => bytes.copy_from_slice(&all[start as usize..][..rows.len() * row_bytes]),
        }
        Ok(items)
    }

    /// These rows as the bits of `format`.
    pub fn read_bits(&self, rows: Range<usize>, format: Format) -> Result<Vec<u16>> {
        if self.dtype == format.dtype() {
            return self.read_raw(rows);
        }
        let values = self.slice(rows).values()?;
        let mut bits = vec![0; values.len()];
        format.narrow(&values, &mut bits);
        Ok(bits)
    }

    /// A tensor of `dtype` on the host.
    pub fn read(&self, dtype: DType) -> Result<Tensor> {
        Ok(Tensor::from_raw_buffer(&self.read_raw(0..self.rows())?, self.dtype, &self.shape, &Device::Cpu)?
            .to_dtype(dtype)?)
    }
}
