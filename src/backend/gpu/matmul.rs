//! Plans the matmuls of linear layers: by the BLAS library or by our own kernel, and with which tile. Either way a
//! row's result does not depend on the number of rows.

use std::sync::{Arc, Weak};

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::activations::Activations;
use super::autotune::{TileAutotuner, TileChoices};
use super::blas_probe::{BlasUse, Shapes};
use super::device::{Buffer, Device};
use super::disk_cache::DiskCache;
use super::lora::Adapters;
use super::matrix::{Matrix, Run};
use super::ops::{Blas, Cost, FormatId, Matmul, Op, Precision, View};
use super::padding::{MAX_PADDED_ROWS, ROW_MULTIPLE, pad_width};
use super::queue::Queue;
use super::tiles::Tile;
use super::upload::GATE_ROWS;
use crate::backend::Activation;

#[derive(Clone)]
pub struct MatmulOptions {
    pub blas: BlasUse,
    /// The tile of every matmul, in place of those that timings choose.
    pub tile: Option<Tile>,
    pub cache: DiskCache,
}

/// What the speed of a matmul depends on, besides its number of rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    format: FormatId,
    inputs: usize,
    outputs: usize,
    /// The activation, if the matmul applies it.
    activation: Option<Activation>,
}

impl Shape {
    fn of(matrix: &Matrix, run: &Run) -> Self {
        let activation = matrix.activation.filter(|_| matrix.is_interleaved);
        Self { format: run.weights.format, inputs: matrix.inputs, outputs: run.weights.outputs, activation }
    }
}

/// A run that has been loaded since the last call of [`Multiplier::finish_loading`].
struct Loaded {
    shape: Shape,
    run: Run,
    buffers: Weak<[Buffer]>,
    suits_blas: bool,
    max_rows: usize,
}

fn suits_blas(matrix: &Matrix) -> bool {
    matches!(matrix.runs[..], [run] if !run.encoding.is_quantized())
}

pub struct Multiplier {
    pub options: MatmulOptions,
    /// The digest from the probe, if the BLAS library multiplies the float matrices.
    pub blas: Option<String>,
    has_probed: bool,
    loaded: Vec<Loaded>,
    choices: FxHashMap<Shape, TileChoices>,
    /// The input in the order of a matrix's columns.
    permuted: Activations,
    /// The gate and the up projection, where the matmul does not apply the activation.
    gate_and_up: Activations,
}

impl Multiplier {
    pub fn new(options: MatmulOptions) -> Self {
        let (loaded, choices, permuted, gate_and_up) = Default::default();
        Self { options, blas: None, has_probed: false, loaded, choices, permuted, gate_and_up }
    }

    /// Announces a matrix that will be multiplied with up to `max_rows` rows.
    pub fn add(&mut self, matrix: &Matrix, max_rows: usize) {
        self.loaded.extend(matrix.runs.iter().map(|&run| Loaded {
            shape: Shape::of(matrix, &run),
            run,
            buffers: Arc::downgrade(&matrix.buffers),
            suits_blas: suits_blas(matrix),
            max_rows,
        }));
    }

    /// Times the tiles on new shapes. The first call also decides on the BLAS library, so that later weights get the
    /// same arithmetic.
    pub fn finish_loading(&mut self, device: &Arc<dyn Device>) -> Result<()> {
        // The matrices of a load that has failed are gone.
        let mut loaded: Vec<_> = self.loaded.drain(..).filter_map(|one| Some((one.buffers.upgrade()?, one))).collect();
        if !std::mem::replace(&mut self.has_probed, true) {
            let mut shapes = Shapes::new();
            for (_, Loaded { shape, run, max_rows, .. }) in loaded.iter().filter(|(_, one)| one.suits_blas) {
                let rows = shapes.entry((pad_width(shape.inputs), run.rows)).or_default();
                *rows = *max_rows.max(rows);
            }
            self.blas = self.options.blas.decide(device, &shapes)?;
        }
        loaded.retain(|(_, one)| self.options.tile.is_none() && !(one.suits_blas && self.blas.is_some()));
        for (_, Loaded { shape, run, .. }) in &loaded {
            if self.choices.contains_key(shape) {
                continue;
            }
            let alike = || loaded.iter().map(|(_, one)| one).filter(|one| one.shape == *shape);
            let Shape { inputs, outputs, activation, .. } = *shape;
            let gated = if activation.is_some() { " gated" } else { "" };
            let tuner = TileAutotuner {
                device,
                name: format!("{outputs} × {inputs}{gated} {} weights", run.encoding),
                matrices: &Vec::from_iter(alike().map(|one| one.run.weights)),
                inputs,
                activation,
                max_rows: alike().map(|one| one.max_rows).max().unwrap_or(0),
            };
            // SAFETY: `loaded` holds the buffers of the matrices, which all have this shape.
            let choices = unsafe { tuner.choose(&self.options.cache) };
            let warn = |why: &_| tracing::warn!("cannot time the tiles of {}: {why:#}", tuner.name);
            self.choices.insert(*shape, choices.inspect_err(warn).unwrap_or_default());
        }
        Ok(())
    }

    /// No operation may be queued.
    pub fn release_scratch(&mut self) {
        (self.permuted, self.gate_and_up) = Default::default();
    }

    /// Queues `input × matrix + bias`, and the activation of a gated matrix. With `lora`, which has the matrix's index
    /// among the adapters' targets, each row's adapter is added in between. The activation is then never fused, so a
    /// row runs the same kernels whether or not its step has adapters.
    ///
    /// # Safety
    ///
    /// The matrix must live until the queue has run. So must the views, whose buffers need room for a multiple of
    /// [`ROW_MULTIPLE`] rows.
    pub unsafe fn multiply(
        &mut self,
        queue: &mut Queue,
        input: View,
        matrix: &Matrix,
        lora: Option<(&Adapters, usize)>,
        output: View,
    ) -> Result<()> {
        let precision = matrix.output_precision();
        assert!(input.width == matrix.inputs && input.precision == Precision::Half);
        assert!((output.rows, output.width, output.precision) == (input.rows, matrix.outputs, precision));
        let (uses_blas, is_interleaved) = (self.blas.is_some() && suits_blas(matrix), matrix.is_interleaved);
        let later_activation = matrix.activation.filter(|_| uses_blas || !is_interleaved || lora.is_some());
        let (width, gate_run) = if is_interleaved {
            (matrix.runs.iter().map(|run| run.rows).sum(), GATE_ROWS)
        } else {
            (2 * matrix.outputs, matrix.outputs)
        };
        let sums = match later_activation {
            Some(_) => self.gate_and_up.reshape_like(
                queue,
                View { width, precision: Precision::F32, ..output },
                queue.limits.rows,
            )?,
            None => output,
        };
        // SAFETY: the sizes were checked above, and the scratch activations free no buffer.
        unsafe {
            if uses_blas {
                push_blas(queue, input, &matrix.runs[0], sums);
            } else {
                let is_fused = later_activation.is_none();
                for run in &matrix.runs {
                    self.push_own(queue, input, Shape::of(matrix, run), is_fused, run, sums)?;
                }
            }
            if let Some((adapters, target)) = lora {
                adapters.add(queue, input, target, sums, later_activation.map(|_| gate_run));
            }
            if let Some(activation) = later_activation {
                let op = Op::Activate { input: sums, run: gate_run, activation, output };
                queue.push(op, Cost::bytes(sums.bytes() + output.bytes()));
            }
        }
        Ok(())
    }

    /// Unless `is_fused`, an interleaved run gives the sums of all its rows, and not their activation.
    ///
    /// # Safety
    ///
    /// The views must fit the run, and all must live until the queue has run.
    unsafe fn push_own(
        &mut self,
        queue: &mut Queue,
        mut input: View,
        shape: Shape,
        is_fused: bool,
        run: &Run,
        output: View,
    ) -> Result<()> {
        if let Some(orders) = run.order {
            let permuted = self.permuted.reshape_like(queue, input, queue.limits.rows)?;
            let op = Op::PermuteColumns { input, orders, routing: None, output: permuted };
            // SAFETY: the order is a permutation of the input's columns, and the output has the input's shape.
            unsafe { queue.push(op, Cost::bytes(2 * input.bytes())) };
            input = permuted;
        }
        let timed =
            || self.choices.get(&shape).map_or(Tile::fitting(input.rows), |choices| choices.for_rows(input.rows));
        let tile_rows = queue.device.tile_height(self.options.tile.unwrap_or_else(timed), input.rows);
        let (Run { mut weights, bias, mut first_column, .. }, mut activation) = (*run, shape.activation);
        if activation.take_if(|_| !is_fused).is_some() {
            (weights.outputs, first_column) = (run.rows, 2 * first_column);
        }
        let matmul = Matmul { input, weights, bias, activation, output, first_column, tile_rows, groups: None };
        // SAFETY: the caller guarantees the operands.
        unsafe { queue.push(Op::Matmul(matmul), cost(input, run, View { width: weights.outputs, ..output })) };
        Ok(())
    }
}

/// # Safety
///
/// As for [`Multiplier::multiply`]. The output must be f32, and have the stride of the run's rows.
unsafe fn push_blas(queue: &mut Queue, input: View, run: &Run, output: View) {
    // A large product is split by rows, so that every piece has one of the row counts that were probed.
    for first in (0..input.rows).step_by(MAX_PADDED_ROWS) {
        let rows = MAX_PADDED_ROWS.min(input.rows - first);
        let [input, output] = [input, output].map(|all| View { at: all.at.plus(first * all.row_bytes()), rows, ..all });
        let (m, k, n) = (rows.next_multiple_of(ROW_MULTIPLE), input.stride(), run.rows);
        let blas = Blas { input: input.at, weights: run.weights.at, output: output.at, m, k, n };
        // SAFETY: the piece lies within the caller's buffers.
        unsafe { queue.push(Op::Blas(blas), cost(input, run, output)) };
    }
    if let Some(bias) = run.bias {
        // SAFETY: the bias has a value for each row of the weights, and the output is no wider.
        unsafe { queue.push(Op::AddBias { rows: output, bias }, Cost::bytes(2 * output.bytes())) };
    }
}

fn cost(input: View, run: &Run, output: View) -> Cost {
    Cost { bytes: input.bytes() + run.bytes + output.bytes(), operations: 2 * input.rows * input.width * run.rows }
}
