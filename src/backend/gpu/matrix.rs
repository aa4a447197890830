//! The weights of a linear layer on the GPU.

use std::sync::Arc;

use anyhow::Result;

use super::device::Buffer;
use super::ops::{Location, Weights};
use super::upload::{Fused, Uploader, can_share_matmul, encoding_on_device};
use crate::backend::encoding::Encoding;
use crate::backend::{Activation, StoredLinear};

/// BLAS is fastest with its operands at multiples of this many bytes.
const ALIGNMENT: usize = 256;

/// Neighbouring parts of a layer that one matmul multiplies.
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
    /// All that `runs` point to. It is one allocation, because a driver rounds each one up to megabytes.
    pub buffer: Arc<Buffer>,
    pub runs: Vec<Run>,
    pub inputs: usize,
    /// For a gated matrix, the width of the gate.
    pub outputs: usize,
    /// The activation of a gated matrix. It has one run that interleaves the gate and the up projection, or one run for
    /// each of them.
    pub activation: Option<Activation>,
}

impl Matrix {
    /// Uploads `parts`, whose outputs lie side by side. With an `activation`, they are a gate and an up projection.
    pub fn load(uploader: &Uploader, parts: &[StoredLinear], activation: Option<Activation>) -> Result<Self> {
        let device = &uploader.device;
        let groups: Vec<_> = parts.chunk_by(|a, b| can_share_matmul(&a.weight, &b.weight)).collect();
        let is_interleaved = activation.is_some() && groups.len() == 1;
        let mut bytes = 0;
        let mut planned = Vec::new();
        for parts in groups {
            let fused = Fused { parts: parts.iter().map(|part| &part.weight).collect(), is_interleaved };
            let (bias, order) =
                (read_bias(parts, &fused)?, parts[0].weight.input_order().map_or(&[][..], |order| order));
            let offsets = [fused.bytes(), size_of_val(&bias[..]), size_of_val(order)].map(|size| {
                let start = bytes;
                bytes += size.next_multiple_of(ALIGNMENT);
                start
            });
            planned.push((fused, bias, order, offsets));
        }
        let (buffer, mut runs, mut first_column) = (Arc::new(Buffer::zeroed(device, bytes)?), Vec::new(), 0);
        for (fused, bias, order, [weights_at, bias_at, order_at]) in planned {
            uploader.upload(&fused, &buffer, weights_at)?;
            let write = |at: usize, bytes: &[u8]| {
                (!bytes.is_empty()).then(|| buffer.write(at, bytes).map(|()| buffer.at(at))).transpose()
            };
            let (encoding, outputs) = (encoding_on_device(fused.parts[0], device.half_type()), fused.outputs());
            runs.push(Run {
                weights: Weights { at: buffer.at(weights_at), format: device.load_format(encoding)?, outputs },
                encoding,
                rows: fused.rows(),
                bytes: fused.bytes(),
                bias: write(bias_at, bytemuck::cast_slice(&bias))?,
                order: write(order_at, bytemuck::cast_slice(order))?,
                first_column,
            });
            first_column += outputs;
        }
        let outputs = if activation.is_some() { parts[0].weight.rows() } else { first_column };
        Ok(Self { buffer, runs, inputs: parts[0].weight.columns(), outputs, activation })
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
