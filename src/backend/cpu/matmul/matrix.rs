//! Weight matrices, which are packed into panels when they are loaded.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::epilogue::{Epilogue, OutputTile};
use super::gemm_loop::GemmTask;
use super::packing::Packing;
use crate::backend::arithmetic::round_accumulator;
use crate::backend::cpu::memory::{Arena, MappedLines};
use crate::backend::cpu::tile::{InputRows, TILE_PANELS};
use crate::backend::disjoint_slice::Disjoint;
use crate::backend::encoding::Encoding;
use crate::backend::simd::{CacheLine, LANES, Lanes};
use crate::backend::thread_pool::ThreadPool;
use crate::backend::{Activation, StoredLinear};

/// One or more linear layers that read the same input, fused into one matrix.
pub struct Matrix {
    pub segments: Vec<Segment>,
    pub inputs: usize,
    pub outputs: usize,
    /// The activation of a gated matrix.
    pub activation: Option<Activation>,
}

/// Whether a gated matrix applies its activation.
#[derive(Clone, Copy)]
pub enum Epilogues {
    Fused,
    /// The sums of its panels are stored side by side.
    Skipped,
}

impl Matrix {
    /// Packs `parts` into a matrix whose output is their outputs side by side.
    pub fn concatenate(parts: &[StoredLinear], pool: &ThreadPool, arena: &mut Arena) -> Result<Self> {
        let mut matrix = Self { segments: Vec::new(), inputs: parts[0].weight.columns(), outputs: 0, activation: None };
        for parts in parts.chunk_by(can_share_segment) {
            let segment = Segment::new(parts, matrix.outputs, Epilogue::Store, pool, arena)?;
            matrix.outputs = segment.outputs.end;
            matrix.segments.push(segment);
        }
        Ok(matrix)
    }

    /// Packs a matrix whose output is `activation(gate) * up`.
    pub fn gated(
        gate: &StoredLinear,
        up: &StoredLinear,
        activation: Activation,
        pool: &ThreadPool,
        arena: &mut Arena,
    ) -> Result<Self> {
        let parts = [gate.clone(), up.clone()];
        let segments = if can_share_segment(gate, up) {
            vec![Segment::new(&parts, 0, Epilogue::Glu(activation), pool, arena)?]
        } else {
            vec![
                Segment::new(&parts[..1], 0, Epilogue::Store, pool, arena)?,
                Segment::new(&parts[1..], 0, Epilogue::GluInPlace(activation), pool, arena)?,
            ]
        };
        Ok(Self { segments, inputs: gate.weight.columns(), outputs: gate.weight.rows(), activation: Some(activation) })
    }

    /// Whether two matrices of the same size have the same encodings and input orders in the same columns, and so can
    /// share one converted input.
    pub fn has_same_encodings(&self, other: &Self) -> bool {
        self.segments.iter().map(Segment::layout).eq(other.segments.iter().map(Segment::layout))
    }

    /// Unpacks the weights of one output column, which is how an embedding is looked up. The matrix must have been made
    /// from a single part.
    pub fn read_column(&self, column: usize, values: &mut [f32]) {
        let Segment { lines, packing, panel_lines, input_order, .. } = &self.segments[0];
        packing.unpack(&lines[column / LANES * panel_lines..][..*panel_lines], column % LANES, values);
        if let Some(order) = input_order {
            order.iter().zip(Vec::from(&*values)).for_each(|(&input, value)| values[input as usize] = value);
        }
    }
}

fn can_share_segment(a: &StoredLinear, b: &StoredLinear) -> bool {
    a.weight.encoding() == b.weight.encoding() && a.weight.input_order() == b.weight.input_order()
}

/// A range of a stored layer's output columns, which is packed into one panel from `lane` on.
struct PanelSource<'a> {
    layer: &'a StoredLinear,
    columns: Range<usize>,
    lane: usize,
}

/// Splits the concatenated output columns of `parts` into panels of 16, and returns the sources of each panel.
fn assign_to_panels(parts: &[StoredLinear]) -> Vec<Vec<PanelSource<'_>>> {
    let (mut panels, mut packed) = (Vec::<Vec<PanelSource>>::new(), 0);
    for layer in parts {
        let mut column = 0;
        while column < layer.weight.rows() {
            let lane = packed % LANES;
            let count = (LANES - lane).min(layer.weight.rows() - column);
            panels.resize_with(packed / LANES + 1, Vec::new);
            panels[packed / LANES].push(PanelSource { layer, columns: column..column + count, lane });
            column += count;
            packed += count;
        }
    }
    panels
}

/// Output columns of a matrix that share an encoding and an input order. They are stored as panels, padded with zeros
/// to whole blocks of [`TILE_PANELS`].
pub struct Segment {
    lines: MappedLines,
    panel_lines: usize,
    /// One vector for each panel. It is empty if no part has a bias.
    bias: Vec<Lanes>,
    encoding: Encoding,
    pub packing: Packing,
    /// If present, the weights at depth `d` multiply input `input_order[d]`.
    pub input_order: Option<Arc<[u32]>>,
    outputs: Range<usize>,
    epilogue: Epilogue,
}

impl Segment {
    fn new(
        parts: &[StoredLinear],
        first_output: usize,
        epilogue: Epilogue,
        pool: &ThreadPool,
        arena: &mut Arena,
    ) -> Result<Self> {
        let buffered = |part: &StoredLinear| Ok(StoredLinear { weight: part.weight.buffered()?, ..part.clone() });
        let parts = parts.iter().map(buffered).collect::<Result<Vec<_>>>()?;
        let (first, rows) = (&parts[0].weight, parts.iter().map(|part| part.weight.rows()).sum());
        let (panels, outputs) = if matches!(epilogue, Epilogue::Glu(_)) {
            // Gate and up panels alternate, so that one tile holds both factors of an output.
            let pairs = assign_to_panels(&parts[..1]).into_iter().zip(assign_to_panels(&parts[1..]));
            (pairs.flat_map(|(gate, up)| [gate, up]).collect(), first.rows())
        } else {
            (assign_to_panels(&parts), rows)
        };

        let packing = Packing::new(first.encoding());
        let (panel_lines, padded_panels) =
            (packing.panel_lines(first.columns()), panels.len().next_multiple_of(TILE_PANELS));
        let mut lines = arena.zeroed(padded_panels * panel_lines)?;
        let work = lines.chunks_mut(panel_lines).zip(&panels).collect();
        let packed = pool.map(work, |(panel, sources): (&mut [CacheLine], &Vec<PanelSource>)| {
            sources.iter().try_for_each(|PanelSource { layer, columns, lane }| {
                packing.pack(&layer.weight.slice(columns.clone()), panel, *lane)
            })
        });
        packed.into_iter().collect::<Result<()>>()?;

        let mut bias = Vec::new();
        for (panel, sources) in panels.iter().enumerate() {
            for PanelSource { layer, columns, lane } in sources {
                if let Some(stored) = &layer.bias {
                    bias.resize(padded_panels, [0.0; LANES]);
                    let values = stored.slice(columns.clone()).values()?;
                    bias[panel][*lane..][..values.len()].copy_from_slice(&values);
                }
            }
        }
        let (input_order, outputs) = (first.input_order().cloned(), first_output..first_output + outputs);
        bias.as_flattened_mut().iter_mut().for_each(|bias| *bias = round_accumulator(*bias));
        Ok(Self { lines, panel_lines, bias, encoding: first.encoding(), packing, input_order, outputs, epilogue })
    }

    fn layout(&self) -> (Encoding, &Option<Arc<[u32]>>, &Range<usize>) {
        (self.encoding, &self.input_order, &self.outputs)
    }

    pub fn blocks(&self) -> usize {
        self.lines.len() / (TILE_PANELS * self.panel_lines)
    }

    /// The task that multiplies `input_rows` by one block, and writes the rows `output_rows`. Rows of `output` start
    /// `stride` values apart.
    pub fn task<'a>(
        &'a self,
        block: usize,
        (input_rows, output_rows): (InputRows<'a>, Range<usize>),
        epilogues: Epilogues,
        (output, stride): &'a (Disjoint<'a, f32>, usize),
    ) -> GemmTask<'a> {
        let (length, padded) = (TILE_PANELS * self.panel_lines, self.outputs.len().next_multiple_of(LANES));
        let (epilogue, outputs) = match (epilogues, self.epilogue) {
            (Epilogues::Skipped, Epilogue::Glu(_)) => (Epilogue::Store, 0..2 * padded),
            (Epilogues::Skipped, Epilogue::GluInPlace(_)) => (Epilogue::Store, padded..2 * padded),
            (_, epilogue) => (epilogue, self.outputs.clone()),
        };
        let start = outputs.start + block * epilogue.block_outputs();
        let columns = start..outputs.end.min(start + epilogue.block_outputs());
        let bias = self.bias.as_chunks().0.get(block).copied().unwrap_or_default();
        let output = OutputTile { first_row: output_rows.start, columns, epilogue, output, stride: *stride };
        GemmTask { rows: output_rows.len(), input_rows, block: &self.lines[block * length..][..length], bias, output }
    }
}
