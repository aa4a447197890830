//! The weights of a linear layer on the GPU.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::device::Buffer;
use super::ops::{Location, Precision, Weights};
use super::packing::STRIP;
use super::upload::{Fused, Uploader, can_share_matmul, encoding_on_device, fill_buffers};
use crate::backend::encoding::Encoding;
use crate::backend::{Activation, StoredLinear};

/// BLAS is fastest with its operands at multiples of this many bytes.
const ALIGNMENT: usize = 256;

/// Neighbouring parts of a layer that one matmul multiplies, or as many of their rows as fit a buffer.
#[derive(Clone, Copy)]
pub struct Run {
    pub weights: Weights,
    pub encoding: Encoding,
    /// The rows of the weights, with their padding.
    pub rows: usize,
    pub bytes: usize,
    /// One value for each of those rows.
    pub bias: Option<Location>,
    /// The input that each column multiplies, unless they are in order.
    pub order: Option<Location>,
    pub first_column: usize,
}

pub struct Matrix {
    /// All that `runs` point to. They are as few as the device allows, because a driver rounds each up to megabytes.
    pub buffers: Arc<[Buffer]>,
    pub runs: Vec<Run>,
    pub inputs: usize,
    /// For a gated matrix, the width of the gate.
    pub outputs: usize,
    /// The activation of a gated matrix.
    pub activation: Option<Activation>,
    /// Whether the runs interleave the gate and the up projection. Otherwise each of the two has runs of its own.
    pub is_interleaved: bool,
}

/// A [`Run`] before it is uploaded.
struct PlannedRun<'a> {
    fused: &'a Fused<'a>,
    rows: Range<usize>,
    bias: &'a [f32],
    order: &'a [u32],
}

impl<'a> PlannedRun<'a> {
    /// Cuts `fused` into runs of at most `limit` bytes.
    fn all(fused: &'a Fused, bias: &'a [f32], limit: usize) -> impl Iterator<Item = Self> {
        let order = fused.parts[0].input_order().map_or(&[][..], |order| order);
        let strips = limit.saturating_sub(size_of_val(order) + 3 * ALIGNMENT) / (fused.bytes_of(STRIP) + 4 * STRIP);
        let height = STRIP * strips.max(1);
        (0..fused.rows()).step_by(height).map(move |start| {
            let rows = start..fused.rows().min(start + height);
            Self { fused, bias: bias.get(rows.clone()).unwrap_or_default(), rows, order }
        })
    }

    /// The room that the weights, the bias and the order take.
    fn sizes(&self) -> [usize; 3] {
        [self.fused.bytes_of(self.rows.len()), size_of_val(self.bias), size_of_val(self.order)]
            .map(|bytes| bytes.next_multiple_of(ALIGNMENT))
    }

    fn bytes(&self) -> usize {
        self.sizes().iter().sum()
    }

    fn upload(&self, uploader: &Uploader, buffer: &Buffer, at: usize, first_column: usize) -> Result<Run> {
        let (Self { fused, rows, .. }, [weights_bytes, bias_bytes, _]) = (self, self.sizes());
        uploader.upload(fused, rows.clone(), buffer, at)?;
        let write = |at: usize, bytes: &[u8]| {
            (!bytes.is_empty()).then(|| buffer.write(at, bytes).map(|()| buffer.at(at))).transpose()
        };
        let encoding = encoding_on_device(fused.parts[0], uploader.device.properties().half_type);
        let outputs_before = |row: usize| fused.outputs().min(row >> usize::from(fused.is_interleaved));
        let outputs = outputs_before(rows.end) - outputs_before(rows.start);
        Ok(Run {
            weights: Weights { at: buffer.at(at), format: uploader.device.load_format(encoding)?, outputs },
            encoding,
            rows: rows.len(),
            bytes: fused.bytes_of(rows.len()),
            bias: write(at + weights_bytes, bytemuck::cast_slice(self.bias))?,
            order: write(at + weights_bytes + bias_bytes, bytemuck::cast_slice(self.order))?,
            first_column,
        })
    }
}

impl Matrix {
    /// A gated matrix's output is the next matmul's input, and so in half precision.
    pub fn output_precision(&self) -> Precision {
        if self.activation.is_some() { Precision::Half } else { Precision::F32 }
    }

    /// Uploads `parts`, whose outputs lie side by side. With an `activation`, they are a gate and an up projection.
    pub fn load(uploader: &Uploader, parts: &[StoredLinear], activation: Option<Activation>) -> Result<Self> {
        let groups: Vec<_> = parts.chunk_by(|a, b| can_share_matmul(&a.weight, &b.weight)).collect();
        let is_interleaved = activation.is_some() && groups.len() == 1;
        let mut fused_groups = Vec::new();
        for parts in groups {
            let fused = Fused { parts: parts.iter().map(|part| &part.weight).collect(), is_interleaved };
            fused_groups.push((read_bias(parts, &fused)?, fused));
        }
        let limit = uploader.device.properties().max_buffer_bytes;
        let planned = Vec::from_iter(fused_groups.iter().flat_map(|(bias, fused)| PlannedRun::all(fused, bias, limit)));
        let (mut buffers, mut runs, mut first_column) = (Vec::new(), Vec::new(), 0);
        for planned in fill_buffers(&planned, limit, PlannedRun::bytes) {
            let buffer =
                buffers.push_mut(Buffer::zeroed(&uploader.device, planned.iter().map(PlannedRun::bytes).sum())?);
            let mut at = 0;
            for run in planned {
                first_column += runs.push_mut(run.upload(uploader, buffer, at, first_column)?).weights.outputs;
                at += run.bytes();
            }
        }
        let outputs = if activation.is_some() { parts[0].weight.rows() } else { first_column };
        let inputs = parts[0].weight.columns();
        Ok(Self { buffers: buffers.into(), runs, inputs, outputs, activation, is_interleaved })
    }
}

/// The bias of each row of `fused`, or nothing if none of its parts has one.
fn read_bias(parts: &[StoredLinear], fused: &Fused) -> Result<Vec<f32>> {
    if parts.iter().all(|part| part.bias.is_none()) {
        return Ok(Vec::new());
    }
    let stored = parts.iter().map(|part| part.bias.as_ref().map_or(Ok(Vec::new()), |bias| bias.values()));
    let stored = stored.collect::<Result<Vec<_>>>()?;
    let bias = |row| fused.source(row).and_then(|(part, row)| stored[part].get(row).copied()).unwrap_or(0.0);
    Ok((0..fused.rows()).map(bias).collect())
}
