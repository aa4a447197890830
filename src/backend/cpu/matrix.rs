//! Weight matrices, packed into panels as they load.

use std::ops::Range;

use anyhow::Result;

use super::memory::Lines;
use super::pool::Pool;
use super::simd::{Format, LANES, Lanes, Line};
use super::tile::TILE_PANELS;
use crate::backend::{DType, StoredLinear};

/// Output columns of a stored layer that go side by side into a panel, from `lane` on.
struct Source<'a> {
    layer: &'a StoredLinear,
    columns: Range<usize>,
    lane: usize,
}

/// Panels of 16 output columns, padded with zeros to whole blocks of [`TILE_PANELS`].
pub struct Matrix {
    lines: Lines,
    /// One vector for each panel, or none at all.
    bias: Vec<Lanes>,
    format: Format,
    pub inputs: usize,
    pub outputs: usize,
}

impl Matrix {
    /// Packs the outputs of `parts` one after the other.
    pub fn concatenate(parts: &[StoredLinear], format: Format, pool: &Pool) -> Result<Self> {
        let outputs = parts.iter().map(|part| part.weight.rows()).sum::<usize>();
        let mut panels: Vec<Vec<Source>> = (0..outputs.div_ceil(LANES)).map(|_| Vec::new()).collect();
        let mut packed = 0;
        for layer in parts {
            let mut column = 0;
            while column < layer.weight.rows() {
                let lane = packed % LANES;
                let count = (LANES - lane).min(layer.weight.rows() - column);
                panels[packed / LANES].push(Source { layer, columns: column..column + count, lane });
                column += count;
                packed += count;
            }
        }
        Self::pack(&panels, outputs, format, pool)
    }

    /// Packs panels of `gate` and `up` in turn, so that one tile holds both factors of an output.
    pub fn interleave(gate: &StoredLinear, up: &StoredLinear, format: Format, pool: &Pool) -> Result<Self> {
        let outputs = gate.weight.rows();
        let panels: Vec<_> = (0..outputs)
            .step_by(LANES)
            .flat_map(|start| {
                [gate, up].map(|layer| vec![Source { layer, columns: start..outputs.min(start + LANES), lane: 0 }])
            })
            .collect();
        Self::pack(&panels, outputs, format, pool)
    }

    fn pack(panels: &[Vec<Source>], outputs: usize, format: Format, pool: &Pool) -> Result<Self> {
        let inputs = panels[0][0].layer.weight.columns();
        let (depth, padded_panels) = (inputs.div_ceil(2), panels.len().next_multiple_of(TILE_PANELS));
        let mut lines = Lines::zeroed(padded_panels * depth)?;
        let work = lines.chunks_mut(depth).zip(panels).collect();
        let packed =
            pool.map(work, |(panel, sources)| sources.iter().try_for_each(|source| source.pack(panel, format)));
        packed.into_iter().collect::<Result<()>>()?;

        let mut bias = Vec::new();
        for (panel, sources) in panels.iter().enumerate() {
            for Source { layer, columns, lane } in sources {
                if let Some(stored) = &layer.bias {
                    bias.resize(padded_panels, [0.0; LANES]);
                    let values = stored.read_rows(columns.clone(), DType::F32)?.to_vec1()?;
                    bias[panel][*lane..][..values.len()].copy_from_slice(&values);
                }
            }
        }
        Ok(Self { lines, bias, format, inputs, outputs })
    }

    /// The lines in a panel.
    pub fn depth(&self) -> usize {
        self.inputs.div_ceil(2)
    }

    pub fn blocks(&self) -> usize {
        self.lines.len() / (TILE_PANELS * self.depth())
    }

    /// A block's panels and their bias.
    pub fn block(&self, block: usize) -> (&[Line], [Lanes; TILE_PANELS]) {
        let length = TILE_PANELS * self.depth();
        let bias = self.bias.as_chunks().0.get(block).copied().unwrap_or_default();
        (&self.lines[block * length..][..length], bias)
    }

    /// Unpacks the weights of one output. This is how a tied embedding reads the head.
    pub fn read_column(&self, column: usize, values: &mut [f32]) {
        let panel = &self.lines[column / LANES * self.depth()..][..self.depth()];
        for (input, value) in values.iter_mut().enumerate() {
            *value = self.format.widen(panel[input / 2].0[self.format.place(column % LANES, input)]);
        }
    }
}

impl Source<'_> {
    fn pack(&self, panel: &mut [Line], format: Format) -> Result<()> {
        let weight = &self.layer.weight;
        let bits = format.bits(&weight.read_rows(self.columns.clone(), format.dtype())?)?;
        for (column, lane) in bits.chunks(weight.columns()).zip(self.lane..) {
            let (first, second) = (format.place(lane, 0), format.place(lane, 1));
            for (line, pair) in panel.iter_mut().zip(column.chunks(2)) {
                line.0[first] = pair[0];
                line.0[second] = pair.get(1).copied().unwrap_or(0);
            }
        }
        Ok(())
    }
}
