//! Weight matrices, packed into panels as they load.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::epilogue::Epilogue;
use super::packing::Packing;
use crate::backend::StoredLinear;
use crate::backend::cpu::memory::{Arena, Lines};
use crate::backend::cpu::tile::TILE_PANELS;
use crate::backend::simd::{CacheLine, LANES, Lanes};
use crate::backend::thread_pool::ThreadPool;

pub struct Matrix {
    pub runs: Vec<Run>,
    pub inputs: usize,
    pub outputs: usize,
}

impl Matrix {
    /// Packs the outputs of `parts` one after the other.
    pub fn concatenate(parts: &[StoredLinear], pool: &ThreadPool, arena: &mut Arena) -> Result<Self> {
        let mut matrix = Self { runs: Vec::new(), inputs: parts[0].weight.columns(), outputs: 0 };
        for parts in parts.chunk_by(can_share_a_run) {
            let run = Run::new(parts, matrix.outputs, Epilogue::Store, pool, arena)?;
            matrix.outputs = run.outputs.end;
            matrix.runs.push(run);
        }
        Ok(matrix)
    }

    /// Its product is `silu(gate) * up`.
    pub fn gated(gate: &StoredLinear, up: &StoredLinear, pool: &ThreadPool, arena: &mut Arena) -> Result<Self> {
        let parts = [gate.clone(), up.clone()];
        let runs = if can_share_a_run(gate, up) {
            vec![Run::new(&parts, 0, Epilogue::Gate, pool, arena)?]
        } else {
            vec![
                Run::new(&parts[..1], 0, Epilogue::Store, pool, arena)?,
                Run::new(&parts[1..], 0, Epilogue::GateStored, pool, arena)?,
            ]
        };
        Ok(Self { runs, inputs: gate.weight.columns(), outputs: gate.weight.rows() })
    }

    /// Unpacks the weights of one output of a matrix with one part. This is how a tied embedding reads the head.
    pub fn read_column(&self, column: usize, values: &mut [f32]) {
        let Run { lines, packing, panel_lines, input_order, .. } = &self.runs[0];
        packing.unpack(&lines[column / LANES * panel_lines..][..*panel_lines], column % LANES, values);
        if let Some(order) = input_order {
            order.iter().zip(Vec::from(&*values)).for_each(|(&input, value)| values[input as usize] = value);
        }
    }
}

fn can_share_a_run(a: &StoredLinear, b: &StoredLinear) -> bool {
    a.weight.encoding() == b.weight.encoding() && a.weight.input_order() == b.weight.input_order()
}

/// Output columns of a stored layer that go side by side into a panel, from `lane` on.
struct Source<'a> {
    layer: &'a StoredLinear,
    columns: Range<usize>,
    lane: usize,
}

fn panels_in_order(parts: &[StoredLinear]) -> Vec<Vec<Source<'_>>> {
    let (mut panels, mut packed) = (Vec::<Vec<Source>>::new(), 0);
    for layer in parts {
        let mut column = 0;
        while column < layer.weight.rows() {
            let lane = packed % LANES;
            let count = (LANES - lane).min(layer.weight.rows() - column);
            panels.resize_with(packed / LANES + 1, Vec::new);
            panels[packed / LANES].push(Source { layer, columns: column..column + count, lane });
            column += count;
            packed += count;
        }
    }
    panels
}

/// Outputs that have one encoding, as panels of 16 columns, padded with zeros to whole blocks of [`TILE_PANELS`].
pub struct Run {
    lines: Lines,
    panel_lines: usize,
    /// One vector for each panel, or none at all.
    bias: Vec<Lanes>,
    pub packing: Packing,
    /// Depth `d` multiplies input `input_order[d]`.
    pub input_order: Option<Arc<[u32]>>,
    pub outputs: Range<usize>,
    pub finish: Epilogue,
}

impl Run {
    fn new(
        parts: &[StoredLinear],
        first_output: usize,
        finish: Epilogue,
        pool: &ThreadPool,
        arena: &mut Arena,
    ) -> Result<Self> {
        let buffered = |part: &StoredLinear| Ok(StoredLinear { weight: part.weight.buffered()?, ..part.clone() });
        let parts = parts.iter().map(buffered).collect::<Result<Vec<_>>>()?;
        let (first, rows) = (&parts[0].weight, parts.iter().map(|part| part.weight.rows()).sum());
        let (panels, outputs) = if finish == Epilogue::Gate {
            // Gate and up panels alternate, so that one tile holds both factors of an output.
            let pairs = panels_in_order(&parts[..1]).into_iter().zip(panels_in_order(&parts[1..]));
            (pairs.flat_map(|(gate, up)| [gate, up]).collect(), first.rows())
        } else {
            (panels_in_order(&parts), rows)
        };

        let packing = Packing::new(first.encoding());
        let (panel_lines, padded_panels) =
            (packing.panel_lines(first.columns()), panels.len().next_multiple_of(TILE_PANELS));
        let mut lines = arena.zeroed(padded_panels * panel_lines)?;
        let work = lines.chunks_mut(panel_lines).zip(&panels).collect();
        let packed = pool.map(work, |(panel, sources): (&mut [CacheLine], &Vec<Source>)| {
            sources.iter().try_for_each(|Source { layer, columns, lane }| {
                packing.pack(&layer.weight.slice(columns.clone()), panel, *lane)
            })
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
        let (input_order, outputs) = (first.input_order().cloned(), first_output..first_output + outputs);
        Ok(Self { lines, panel_lines, bias, packing, input_order, outputs, finish })
    }

    pub fn blocks(&self) -> usize {
        self.lines.len() / (TILE_PANELS * self.panel_lines)
    }

    /// A block's panels and their bias.
    pub fn block(&self, block: usize) -> (&[CacheLine], [Lanes; TILE_PANELS]) {
        let length = TILE_PANELS * self.panel_lines;
        let bias = self.bias.as_chunks().0.get(block).copied().unwrap_or_default();
        (&self.lines[block * length..][..length], bias)
    }
}
