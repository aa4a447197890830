//! Reads stored matrices, packs them on all threads, and uploads them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::device::{Buffer, Device, Properties};
use super::packing::{QuantizedRow, STRIP, interleave_float_rows, matrix_bytes, pack_strip};
use super::padding::pad_width;
use crate::backend::encoding::Encoding;
use crate::backend::{HalfType, StoredTensor, ThreadPool};

/// The number of weights that a thread packs at a time.
const SLAB_WEIGHTS: usize = 1 << 19;
/// The rows of a gate, and of an up projection, in one strip.
pub const GATE_ROWS: usize = STRIP / 2;

/// The encoding in which a GPU holds a matrix.
pub fn encoding_on_device(matrix: &StoredTensor, half_type: HalfType) -> Encoding {
    Some(matrix.encoding()).filter(Encoding::is_quantized).unwrap_or(Encoding::Float(half_type.dtype()))
}

/// Whether one matmul can multiply both matrices.
pub fn can_share_matmul(a: &StoredTensor, b: &StoredTensor) -> bool {
    let [a_encoding, b_encoding] = [a, b].map(|matrix| encoding_on_device(matrix, HalfType::Bf16));
    a_encoding == b_encoding && a.input_order() == b.input_order()
}

/// Stored matrices that become one on the device. They must be able to share a matmul.
pub struct Fused<'a> {
    pub parts: Vec<&'a StoredTensor>,
    /// Whether the parts are a gate and an up projection, of which each strip has [`GATE_ROWS`] rows. Otherwise the
    /// parts follow each other.
    pub is_interleaved: bool,
}

impl Fused<'_> {
    pub fn inputs(&self) -> usize {
        self.parts[0].columns()
    }

    /// The width of the product.
    pub fn outputs(&self) -> usize {
        if self.is_interleaved { self.parts[0].rows() } else { self.parts.iter().map(|part| part.rows()).sum() }
    }

    /// The number of rows on the device, with their padding.
    pub fn rows(&self) -> usize {
        (self.outputs() << usize::from(self.is_interleaved)).next_multiple_of(STRIP)
    }

    /// The bytes of this many rows on the device.
    pub fn bytes_of(&self, rows: usize) -> usize {
        matrix_bytes(self.parts[0].encoding(), rows, self.inputs())
    }

    pub fn bytes(&self) -> usize {
        self.bytes_of(self.rows())
    }

    /// The part that a row on the device comes from, and its row there. A row of padding has none.
    pub fn source(&self, mut row: usize) -> Option<(usize, usize)> {
        if self.is_interleaved {
            let (part, row) = (row / GATE_ROWS % 2, row / STRIP * GATE_ROWS + row % GATE_ROWS);
            return (row < self.parts[part].rows()).then_some((part, row));
        }
        for (index, part) in self.parts.iter().enumerate() {
            match row.checked_sub(part.rows()) {
                Some(later) => row = later,
                None => return Some((index, row)),
            }
        }
        None
    }

    /// Packs whole strips.
    fn pack(&self, rows: Range<usize>, Properties { half_type, has_blas, .. }: Properties) -> Result<Vec<u8>> {
        let sources: Vec<_> = rows.map(|row| self.source(row)).collect();
        let range_of = |part: usize| {
            let mut own = sources.iter().flatten().filter(|source| source.0 == part).map(|source| source.1);
            own.next().map(|first| first..own.next_back().unwrap_or(first) + 1)
        };
        let ranges: Vec<_> = (0..self.parts.len()).map(range_of).collect();
        let slices = self.parts.iter().zip(&ranges).map(|(part, range)| Some(part.slice(range.clone()?)));
        // Each row's part, and its row among those that are read of that part.
        let place = |source: &Option<(usize, usize)>| {
            source.and_then(|(part, row)| Some((part, row - ranges[part].as_ref()?.start)))
        };
        let (inputs, encoding) = (self.inputs(), self.parts[0].encoding());
        let mut packed = Vec::with_capacity(matrix_bytes(encoding, sources.len(), inputs));
        if let Encoding::Quantized(scheme) = encoding {
            let read = slices.map(|slice| slice.map(|slice| slice.read_quantized()).transpose());
            let read: Vec<_> = read.collect::<Result<_>>()?;
            let row = |source| place(source).and_then(|(part, row)| Some(QuantizedRow::of(read[part].as_ref()?, row)));
            for strip in sources.as_chunks::<STRIP>().0 {
                pack_strip(
                    &scheme,
                    inputs,
                    &strip.each_ref().map(|source| row(source).unwrap_or_default()),
                    &mut packed,
                );
            }
        } else {
            let read = slices.map(|slice| slice.map_or(Ok(Vec::new()), |slice| slice.read_bits(half_type)));
            let read: Vec<_> = read.collect::<Result<_>>()?;
            for source in &sources {
                let end = packed.len() + 2 * pad_width(inputs);
                let bits = place(source).map_or(&[][..], |(part, row)| &read[part][row * inputs..][..inputs]);
                packed.extend_from_slice(bytemuck::cast_slice(bits));
                packed.resize(end, 0);
            }
            if !has_blas {
                return Ok(interleave_float_rows(&packed, inputs));
            }
        }
        Ok(packed)
    }
}

pub struct Uploader {
    pub device: Arc<dyn Device>,
    pub pool: Arc<ThreadPool>,
}

impl Uploader {
    /// Uploads whole strips of a matrix to the byte `offset` of a buffer.
    pub fn upload(&self, matrix: &Fused, rows: Range<usize>, buffer: &Buffer, mut offset: usize) -> Result<()> {
        let buffered = matrix.parts.iter().map(|part| part.buffered()).collect::<Result<Vec<_>>>()?;
        let matrix = Fused { parts: buffered.iter().collect(), is_interleaved: matrix.is_interleaved };
        let slab_rows = SLAB_WEIGHTS.div_ceil(matrix.inputs()).next_multiple_of(STRIP);
        let slabs: Vec<_> =
            rows.clone().step_by(slab_rows).map(|start| start..rows.end.min(start + slab_rows)).collect();
        let properties = self.device.properties();
        for batch in slabs.chunks(self.pool.threads()) {
            for packed in self.pool.map(batch.to_vec(), |rows| matrix.pack(rows, properties)) {
                let packed = packed?;
                buffer.write(offset, &packed)?;
                offset += packed.len();
            }
        }
        Ok(())
    }
}

/// Divides `items` into runs that each fit a buffer of `limit` bytes. An item that is larger gets a run to itself.
pub fn fill_buffers<T>(mut items: &[T], limit: usize, bytes: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fits = |item: &&T| {
            total += bytes(item);
            total <= limit
        };
        let count = items.iter().take_while(fits).count().max(1);
        items.split_off(..count)
    })
}
