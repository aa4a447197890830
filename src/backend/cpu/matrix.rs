//! Weight matrices, packed into panels as they load.

use std::ops::Range;

use anyhow::Result;

use super::memory::Lines;
use super::pool::Pool;
use super::quantized::{self, GROUP_LINES, QUADS};
use super::simd::{Format, Isa, LANES, Lanes, Line};
use super::tile::TILE_PANELS;
use crate::backend::{StoredLinear, q8};

#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Narrow(Format),
    Q8,
}

impl Packing {
    fn block_lines(self, inputs: usize) -> usize {
        match self {
            Self::Narrow(_) => TILE_PANELS * inputs.div_ceil(2),
            Self::Q8 => GROUP_LINES * inputs.div_ceil(q8::BLOCK),
        }
    }
}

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
    pub packing: Packing,
    pub inputs: usize,
    pub outputs: usize,
}

impl Matrix {
    /// Packs the outputs of `parts` one after the other.
    pub fn concatenate(parts: &[StoredLinear], packing: Packing, pool: &Pool) -> Result<Self> {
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
        Self::pack(&panels, outputs, packing, pool)
    }

    /// Packs panels of `gate` and `up` in turn, so that one tile holds both factors of an output.
    pub fn interleave(gate: &StoredLinear, up: &StoredLinear, packing: Packing, pool: &Pool) -> Result<Self> {
        let outputs = gate.weight.rows();
        let panels: Vec<_> = (0..outputs)
            .step_by(LANES)
            .flat_map(|start| {
                [gate, up].map(|layer| vec![Source { layer, columns: start..outputs.min(start + LANES), lane: 0 }])
            })
            .collect();
        Self::pack(&panels, outputs, packing, pool)
    }

    fn pack(panels: &[Vec<Source>], outputs: usize, packing: Packing, pool: &Pool) -> Result<Self> {
        let inputs = panels[0][0].layer.weight.columns();
        let (length, padded_panels) = (packing.block_lines(inputs), panels.len().next_multiple_of(TILE_PANELS));
        let mut lines = Lines::zeroed(padded_panels / TILE_PANELS * length)?;
        let work = lines.chunks_mut(length).zip(panels.chunks(TILE_PANELS)).collect();
        let packed = pool.map(work, |(block, panels): (&mut [Line], &[Vec<Source>])| {
            let mut sources =
                panels.iter().enumerate().flat_map(|(panel, own)| own.iter().map(move |source| (panel, source)));
            sources.try_for_each(|(panel, source)| source.pack(block, panel, packing))
        });
        packed.into_iter().collect::<Result<()>>()?;

        let mut bias = Vec::new();
        for (panel, sources) in panels.iter().enumerate() {
            for Source { layer, columns, lane } in sources {
                if let Some(stored) = &layer.bias {
                    bias.resize(padded_panels, [0.0; LANES]);
                    let values = stored.slice(columns.clone()).values()?;
                    bias[panel][*lane..][..values.len()].copy_from_slice(&values);
                }
            }
        }
        Ok(Self { lines, bias, packing, inputs, outputs })
    }

    /// The lines in a panel.
    pub fn depth(&self) -> usize {
        match self.packing {
            Packing::Narrow(_) => self.inputs.div_ceil(2),
            Packing::Q8 => QUADS * self.inputs.div_ceil(q8::BLOCK),
        }
    }

    pub fn blocks(&self) -> usize {
        self.lines.len() / self.packing.block_lines(self.inputs)
    }

    /// A block's panels and their bias.
    pub fn block(&self, block: usize) -> (&[Line], [Lanes; TILE_PANELS]) {
        let length = self.packing.block_lines(self.inputs);
        let bias = self.bias.as_chunks().0.get(block).copied().unwrap_or_default();
        (&self.lines[block * length..][..length], bias)
    }

    /// Unpacks the weights of one output. This is how a tied embedding reads the head.
    pub fn read_column(&self, column: usize, values: &mut [f32]) {
        let Packing::Narrow(format) = self.packing else {
            return quantized::unpack(
                self.block(column / (TILE_PANELS * LANES)).0,
                column % (TILE_PANELS * LANES),
                values,
            );
        };
        let panel = &self.lines[column / LANES * self.depth()..][..self.depth()];
        for (input, value) in values.iter_mut().enumerate() {
            *value = format.widen(panel[input / 2].0[format.place(column % LANES, input)]);
        }
    }
}

impl Source<'_> {
    fn pack(&self, block: &mut [Line], panel: usize, packing: Packing) -> Result<()> {
        let (weight, inputs) = (&self.layer.weight, self.layer.weight.columns());
        let Packing::Narrow(format) = packing else {
            // Each value is rounded by itself, so the instruction set makes no difference.
            let (isa, values) = (Isa::best(), weight.slice(self.columns.clone()).values()?);
            for (weights, column) in values.chunks(inputs).zip(panel * LANES + self.lane..) {
                isa.run(quantized::Pack { block, column, weights });
            }
            return Ok(());
        };
        let panel = &mut block[panel * inputs.div_ceil(2)..];
        for (column, lane) in weight.read_bits(self.columns.clone(), format)?.chunks(inputs).zip(self.lane..) {
            let (first, second) = (format.place(lane, 0), format.place(lane, 1));
            let (pairs, odd) = column.as_chunks::<2>();
            for (line, pair) in panel.iter_mut().zip(pairs) {
                (line.0[first], line.0[second]) = (pair[0], pair[1]);
            }
            if let [last] = odd {
                panel[pairs.len()].0[first] = *last;
            }
        }
        Ok(())
    }
}
