//! The decoder of every family, written once over [`Backend`].

use anyhow::{Context, Result};

use super::conversion::Conversion;
use super::layers::{Mixer, Network, Stack};
use super::weight_map::WeightMap;
use super::{Config, ModelRunner};
use crate::backend::{AttentionShape, Backend, Capacity, LogitsRow, Plan, Query, Rotary};

const NO_WEIGHTS: &str = "the weights are not loaded";
const NO_CACHE: &str = "the cache is not allocated";

/// Kept from step to step, so that their memory is reused.
#[derive(Default)]
struct Buffers<Activations> {
    residual: Activations,
    /// What the last block adds to the residual.
    update: Activations,
    /// After a pass, its final hidden states.
    normed: Activations,
    /// A mixer's input, or the MLP's inner rows.
    wide: Activations,
    mixed: Activations,
    /// The wanted rows of `residual` and `mixed`, in the last layer.
    wanted: [Activations; 2],
    head_input: Activations,
}

/// All that a model holds beside its weights.
struct Memory<B: Backend> {
    cache: B::Cache,
    states: Option<B::States>,
    rows: Buffers<B::Activations>,
    /// Where the last plan's wanted rows are in `rows.normed`.
    wanted: Vec<u32>,
}

impl<B: Backend> Memory<B> {
    /// Takes `rows.residual`, plus `rows.update` if `has_update`, through the layers. With `keeps_all`, every row gets
    /// its hidden state, and otherwise only the wanted ones do.
    fn pass(
        &mut self,
        backend: &B,
        stack: &Stack<B>,
        step: &B::Step,
        plan: &Plan,
        [has_update, keeps_all]: [bool; 2],
    ) -> Result<()> {
        let Buffers { residual, update, normed, wide, mixed, wanted, .. } = &mut self.rows;
        self.wanted = if keeps_all { plan.wanted.clone() } else { (0..plan.wanted.len() as u32).collect() };
        for (index, layer) in stack.layers.iter().enumerate() {
            backend.add_norm(residual, (index > 0 || has_update).then_some(update), &layer.mixer_norm, normed)?;
            backend.linear(normed, &layer.input, wide)?;
            match &layer.mixer {
                Mixer::Attention(norms) => {
                    backend.attention(step, &mut self.cache, layer.number, norms.as_ref(), wide, mixed)?;
                }
                Mixer::Delta(weights) => {
                    backend.gated_delta(self.states.as_mut().context(NO_CACHE)?, layer.number, weights, wide, mixed)?;
                }
            }
            let is_last = index + 1 == stack.layers.len();
            // The cache is now complete, so the rest of the last layer matters only to the wanted rows.
            let [residual, mixed] = match plan.wanted.len() {
                count if !is_last || keeps_all || count == plan.tokens.len() => [&mut *residual, &mut *mixed],
                0 => break,
                _ => {
                    backend.select(residual, &plan.wanted, &mut wanted[0])?;
                    backend.select(mixed, &plan.wanted, &mut wanted[1])?;
                    wanted.each_mut()
                }
            };
            backend.linear(mixed, &layer.output, update)?;
            backend.add_norm(residual, Some(update), &layer.mlp_norm, normed)?;
            backend.gated_linear(normed, &layer.gate_and_up, wide)?;
            backend.linear(wide, &layer.down, update)?;
            if is_last {
                backend.add_norm(residual, Some(update), &stack.norm, normed)?;
            }
        }
        if plan.wanted.is_empty() { backend.finish_without_head() } else { Ok(()) }
    }
}

pub struct Decoder<B: Backend> {
    backend: B,
    config: Config,
    /// With a layer for the MTP head, if there is one.
    attention: AttentionShape,
    rotary: Rotary,
    /// Where the weights came from.
    parts: WeightMap,
    /// What was done to them, and is done to those of an update.
    conversion: Conversion,
    network: Option<Network<B>>,
    memory: Option<Memory<B>>,
}

impl<B: Backend> Decoder<B> {
    /// `conversion` has been applied to `parts`.
    pub fn load(backend: B, config: &Config, parts: WeightMap, conversion: Conversion) -> Result<Self> {
        let layers = config.attention.layers + usize::from(parts.mtp.is_some());
        let mut decoder = Self {
            attention: AttentionShape { layers, ..config.attention },
            rotary: config.rope.rotary(),
            config: config.clone(),
            parts,
            conversion,
            network: None,
            memory: None,
            backend,
        };
        decoder.restore_weights().map(|()| decoder)
    }

    pub fn variant(&self) -> String {
        self.backend.variant()
    }
}

impl<B: Backend> ModelRunner for Decoder<B> {
    fn page_bytes(&self) -> usize {
        self.backend.page_bytes(&self.attention)
    }

    fn state_bytes(&self) -> usize {
        self.config.delta.map_or(0, |shape| self.backend.state_bytes(&shape))
    }

    fn step_bytes(&self, capacity: Capacity) -> usize {
        let Config { hidden, intermediate, vocabulary, delta, .. } = &self.config;
        let (query, kv) = self.config.query_and_kv_widths();
        let recurrent = delta.map_or(0, |shape| query + shape.input_width() + shape.output_width());
        let row = 4 * hidden + 2 * query + 2 * kv + recurrent + 3 * intermediate;
        // Twice the live values, for conversions and temporaries.
        let values = 2 * (capacity.tokens * row + B::LOGIT_ROWS * vocabulary);
        values * size_of::<f32>() + self.backend.attention_scratch_bytes(&self.attention, capacity)
    }

    fn replace_weights(&mut self, parts: WeightMap) -> Result<()> {
        let parts = self.conversion.apply(parts);
        let (old, was_loaded) = (std::mem::replace(&mut self.parts, parts), self.network.take().is_some());
        self.restore_weights().inspect_err(|_| {
            self.parts = old;
            if was_loaded && let Err(error) = self.restore_weights() {
                tracing::error!("cannot go back to the old weights: {error:#}");
            }
        })
    }

    fn restore_weights(&mut self) -> Result<()> {
        if self.network.is_none() {
            let network = Network::load(&self.backend, &self.parts, self.config.norm_epsilon as f32)?;
            self.backend.finish_loading()?;
            self.network = Some(network);
        }
        Ok(())
    }

    fn has_weights(&self) -> bool {
        self.network.is_some()
    }

    fn release_weights(&mut self) {
        self.network = None;
    }

    fn allocate_cache(&mut self, capacity: Capacity) -> Result<()> {
        self.release_cache();
        self.memory = Some(Memory {
            cache: self.backend.new_cache(&self.attention, capacity)?,
            states: self.config.delta.map(|shape| self.backend.new_states(&shape, capacity.states)).transpose()?,
            rows: Buffers::default(),
            wanted: Vec::new(),
        });
        Ok(())
    }

    fn release_cache(&mut self) {
        self.memory = None;
    }

    fn submit(&mut self, plan: &Plan) -> Result<()> {
        let (backend, network) = (&self.backend, self.network.as_ref().context(NO_WEIGHTS)?);
        let memory = self.memory.as_mut().context(NO_CACHE)?;
        let step = backend.begin(plan, &self.rotary, &mut memory.cache)?;
        if let Some(states) = &mut memory.states {
            backend.begin_recurrences(plan, states)?;
        }
        backend.embed(network.embedding(), &plan.tokens, &mut memory.rows.residual)?;
        memory.pass(backend, &network.stack, &step, plan, [false, network.mtp.is_some()])
    }

    fn submit_to_mtp(&mut self, plan: &Plan, hidden_rows: &[u32]) -> Result<()> {
        let (backend, network) = (&self.backend, self.network.as_ref().context(NO_WEIGHTS)?);
        let (memory, mtp) = (self.memory.as_mut().context(NO_CACHE)?, network.mtp.as_ref().context(NO_WEIGHTS)?);
        let step = backend.begin(plan, &self.rotary, &mut memory.cache)?;
        let Buffers { residual, update, normed, wanted: [embedded, hidden], .. } = &mut memory.rows;
        backend.select_as_residual(normed, hidden_rows, hidden)?;
        backend.embed(network.embedding(), &plan.tokens, embedded)?;
        for ((norm, matrix), (input, output)) in mtp.inputs.iter().zip([(embedded, residual), (hidden, update)]) {
            backend.add_norm(input, None, norm, normed)?;
            backend.linear(normed, matrix, output)?;
        }
        memory.pass(backend, &mtp.stack, &step, plan, [true, false])
    }

    fn max_queries(&self) -> usize {
        B::LOGIT_ROWS
    }

    fn prepares_rows(&self) -> bool {
        B::PREPARES_ROWS
    }

    fn compute_logits(&mut self, mut queries: Vec<Query>) -> Result<Vec<LogitsRow<'_>>> {
        let Memory { rows, wanted, .. } = self.memory.as_mut().context(NO_CACHE)?;
        let (first, last) =
            queries.first().zip(queries.last()).map(|(a, b)| (a.row, b.row)).context("no row is wanted")?;
        queries.iter_mut().for_each(|query| query.row -= first);
        self.backend.select(&rows.normed, &wanted[first..=last], &mut rows.head_input)?;
        self.backend.head(&rows.head_input, &self.network.as_ref().context(NO_WEIGHTS)?.head, &queries)
    }
}
