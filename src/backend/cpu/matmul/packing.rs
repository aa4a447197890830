//! Packs weights into panels of 16 output columns, in each encoding.

use anyhow::Result;

use super::quantized::Layout;
use crate::backend::StoredTensor;
use crate::backend::arithmetic::flush_bf16;
use crate::backend::encoding::Encoding;
use crate::backend::simd::{CacheLine, HalfType, Lanes};

#[derive(Clone, Copy)]
pub enum Packing {
    /// Each cache line holds two depths.
    Half(HalfType),
    /// Each cache line holds one depth.
    F32,
    Quantized(Layout),
}

impl Packing {
    pub fn new(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Float(dtype) => HalfType::of(dtype).map_or(Self::F32, Self::Half),
            Encoding::Quantized(scheme) => Self::Quantized(Layout::new(scheme)),
        }
    }

    pub fn panel_lines(&self, inputs: usize) -> usize {
        match self {
            Self::Half(_) => inputs.div_ceil(2),
            Self::F32 => inputs,
            Self::Quantized(layout) => layout.panel_lines(inputs),
        }
    }

    /// Packs each row of `weights` into one lane of a zeroed panel, from `first_lane` on.
    pub fn pack(&self, weights: &StoredTensor, panel: &mut [CacheLine], first_lane: usize) -> Result<()> {
        match self {
            Self::Half(format) => {
                let mut bits = weights.read_bits(*format)?;
                if *format == HalfType::Bf16 {
                    bits.iter_mut().for_each(|bits| *bits = flush_bf16(*bits));
                }
                for (column, lane) in bits.chunks(weights.columns()).zip(first_lane..) {
                    let (first, second) = (format.index(lane, 0), format.index(lane, 1));
                    let (pairs, odd) = column.as_chunks::<2>();
                    for (line, pair) in panel.iter_mut().zip(pairs) {
                        (line.0[first], line.0[second]) = (pair[0], pair[1]);
                    }
                    if let [last] = odd {
                        panel[pairs.len()].0[first] = *last;
                    }
                }
            }
            Self::F32 => {
                let panel: &mut [Lanes] = bytemuck::cast_slice_mut(panel);
                for (column, lane) in weights.values()?.chunks(weights.columns()).zip(first_lane..) {
                    panel.iter_mut().zip(column).for_each(|(line, &value)| line[lane] = value);
                }
            }
            Self::Quantized(layout) => layout.pack(&weights.read_quantized()?, panel, first_lane),
        }
        Ok(())
    }

    /// Unpacks the weights in one lane of a panel to f32.
    pub fn unpack(&self, panel: &[CacheLine], lane: usize, values: &mut [f32]) {
        match self {
            Self::Half(format) => {
                for (input, value) in values.iter_mut().enumerate() {
                    *value = format.widen(panel[input / 2].0[format.index(lane, input)]);
                }
            }
            Self::F32 => {
                let panel: &[Lanes] = bytemuck::cast_slice(panel);
                values.iter_mut().zip(panel).for_each(|(value, line)| *value = line[lane]);
            }
            Self::Quantized(layout) => values.copy_from_slice(&layout.unpack(panel, lane, values.len()).dequantize()),
        }
    }
}
