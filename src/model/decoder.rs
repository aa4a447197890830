//! The forward pass of every model family, written once over [`Backend`].

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::cache_groups::CacheGroups;
use super::conversion::Conversion;
use super::layers::{Mixer, Mlp, Model, Stack};
use super::lora_targets::LayerMatrix;
use super::pooling::Projection;
use super::rope::Rope;
use super::weight_map::WeightMap;
use super::{CacheSlot, Config, ModelRunner};
use crate::backend::{
    Backend, Capacity, CapacityLimits, DType, ExpertId, LogitsRow, LoraShape, PAGE_TOKENS, Plan, Query, Rotary,
    ThreadPool, Update, Window,
};

const NO_WEIGHTS: &str = "the weights are not loaded";
const NO_CACHE: &str = "the cache is not allocated";

/// The activation buffers. They are kept between steps so that their memory is reused.
#[derive(Default)]
struct Buffers<Activations> {
    residual: Activations,
    /// The output of the latest mixer or MLP, which the next `add_norm` adds to the residual.
    block_output: Activations,
    /// The output of the latest norm. After a forward pass, these are the final hidden states.
    normed: Activations,
    /// The output of a mixer's input projection, or the MLP's intermediate activations.
    projected: Activations,
    mixer_output: Activations,
    /// In the last layer, the wanted rows of `residual` and `mixer_output`. The MTP head also keeps its two inputs
    /// here.
    selected: [Activations; 2],
    lm_head_input: Activations,
    /// The hidden states that are copied to the host.
    downloaded: Activations,
}

/// The memory that a running model holds besides its weights.
struct RunnerState<B: Backend> {
    cache: B::Cache,
    states: Option<B::States>,
    adapters: Option<B::Adapters>,
    buffers: Buffers<B::Activations>,
    /// The indices in `buffers.normed` of the last plan's wanted rows.
    wanted: Vec<u32>,
    /// The record of routes, if they are recorded, and the number of tokens in it.
    routes: Option<(B::Routes, usize)>,
}

/// The layers that a forward pass runs.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// The main stack, whose input is `buffers.residual`. With `keeps_all`, every row gets its final hidden state, and
    /// otherwise only the wanted rows do.
    Main { keeps_all: bool },
    /// The MTP head, whose input is `buffers.residual` plus `buffers.block_output`. It records no routes, and has no
    /// adapters.
    Mtp,
}

impl<B: Backend> RunnerState<B> {
    fn forward(&mut self, backend: &B, stack: &Stack<B>, step: &B::Step, plan: &Plan, pass: Pass) -> Result<()> {
        let Buffers { residual, block_output, normed, projected, mixer_output, selected, .. } = &mut self.buffers;
        let (keeps_all, scale) = (pass == Pass::Main { keeps_all: true }, stack.residual_multiplier);
        self.wanted = if keeps_all { plan.logits_rows.clone() } else { (0..plan.logits_rows.len() as u32).collect() };
        let adapters = &mut self.adapters.as_mut().filter(|_| pass != Pass::Mtp);
        if let Some(adapters) = adapters {
            backend.begin_adapters(plan.lora_groups(0..plan.tokens.len()), adapters)?;
        }
        for (index, layer) in stack.layers.iter().enumerate() {
            let linear =
                |adapters: &mut Option<&mut _>, kind: LayerMatrix, input: &_, matrix, output: &mut _| match adapters {
                    Some(adapters) => backend.lora_linear(input, matrix, adapters, kind.target(index), output),
                    None => backend.linear(input, matrix, output),
                };
            let update = match stack.layers[..index].last() {
                Some(previous) => Some(Update { rows: &*block_output, norm: previous.mlp_output_norm.as_ref(), scale }),
                None => (pass == Pass::Mtp).then_some(Update { rows: &*block_output, norm: None, scale: 1.0 }),
            };
            backend.add_norm(residual, update, &layer.input_norm, normed)?;
            linear(adapters, LayerMatrix::Input, normed, &layer.input_proj, projected)?;
            match &layer.mixer {
                Mixer::Attention(layer) => backend.attention(step, &mut self.cache, layer, projected, mixer_output)?,
                Mixer::GatedDelta(state_index, weights) => {
                    let states = self.states.as_mut().context(NO_CACHE)?;
                    backend.gated_delta(states, *state_index, weights, projected, mixer_output)?;
                }
            }
            let is_last = index + 1 == stack.layers.len();
            // The cache is now complete, so the rest of the last layer is needed only for the wanted rows.
            let [residual, mixer_output] = match plan.logits_rows.len() {
                count if !is_last || keeps_all || count == plan.tokens.len() => [&mut *residual, &mut *mixer_output],
                0 => break,
                _ => {
                    backend.select(residual, &plan.logits_rows, &mut selected[0])?;
                    backend.select(mixer_output, &plan.logits_rows, &mut selected[1])?;
                    if let Some(adapters) = adapters {
                        let rows = plan.logits_rows.iter().map(|&row| row as usize);
                        backend.begin_adapters(plan.lora_groups(rows), adapters)?;
                    }
                    selected.each_mut()
                }
            };
            linear(adapters, LayerMatrix::Output, mixer_output, &layer.output_proj, block_output)?;
            let update = Update { rows: &*block_output, norm: layer.mixer_output_norm.as_ref(), scale };
            backend.add_norm(residual, Some(update), &layer.mlp_norm, normed)?;
            match &layer.mlp {
                Mlp::Dense { gate_up_proj, down_proj } => {
                    linear(adapters, LayerMatrix::GateUp, normed, gate_up_proj, projected)?;
                    linear(adapters, LayerMatrix::Down, projected, down_proj, block_output)?;
                }
                Mlp::Experts(weights) => {
                    let routes = self.routes.as_mut().filter(|_| pass != Pass::Mtp);
                    backend.experts(normed, weights, routes.map(|(routes, _)| (routes, index)), block_output)?;
                }
            }
            if is_last {
                let update = Update { rows: &*block_output, norm: layer.mlp_output_norm.as_ref(), scale };
                backend.add_norm(residual, Some(update), &stack.norm, normed)?;
            }
        }
        backend.submit()
    }
}

pub struct Decoder<B: Backend> {
    backend: B,
    config: Config,
    /// The layout of the KV cache, in which an MTP head is one more layer.
    groups: CacheGroups,
    rotaries: Vec<Rotary>,
    /// The shape of a token's routes, if they are recorded.
    routes_shape: Option<[usize; 2]>,
    lora: Option<LoraShape>,
    /// Views of the checkpoint's tensors, kept so that released weights can be loaded again.
    weight_map: WeightMap,
    /// The conversion that was applied to the weights. A weight update gets the same one.
    conversion: Conversion,
    model: Option<Model<B>>,
    state: Option<RunnerState<B>>,
}

impl<B: Backend> Decoder<B> {
    /// The caller has already applied `conversion` to `weight_map`.
    pub fn load(
        backend: B,
        config: &Config,
        weight_map: WeightMap,
        conversion: Conversion,
        records_routes: bool,
        lora: Option<LoraShape>,
    ) -> Result<Self> {
        let windows: Vec<_> = weight_map.all_layers().filter_map(|layer| layer.spec.window()).collect();
        let mut decoder = Self {
            groups: CacheGroups::new(config.attention, &windows, config.max_context_len),
            rotaries: config.ropes.iter().map(Rope::rotary).collect(),
            routes_shape: config.routes_shape().filter(|_| records_routes),
            config: config.clone(),
            lora,
            weight_map,
            conversion,
            model: None,
            state: None,
            backend,
        };
        decoder.restore_weights().map(|()| decoder)
    }

    pub fn variant(&self) -> String {
        self.backend.variant()
    }

    pub fn cache_dtype(&self) -> Option<DType> {
        self.backend.cache_dtype()
    }
}

impl<B: Backend> ModelRunner for Decoder<B> {
    fn windows(&self) -> &[Window] {
        &self.groups.spec.windows
    }

    fn page_bytes(&self) -> usize {
        let routes = PAGE_TOKENS * self.routes_per_token() * size_of::<ExpertId>();
        (self.backend.page_bytes(&self.groups.spec.shape) + routes) * self.windows().len()
    }

    fn state_bytes(&self) -> usize {
        self.config.delta.map_or(0, |shape| self.backend.state_bytes(&shape))
    }

    fn step_bytes(&self, capacity: Capacity) -> usize {
        let Config { hidden_size, intermediate_size, vocab_size, delta, experts, .. } = &self.config;
        let (query, kv) = self.config.query_and_kv_widths();
        let recurrent = delta.map_or(0, |shape| query + shape.input_width() + shape.output_width());
        let values_per_token = 4 * hidden_size + 2 * query + 2 * kv + recurrent + 3 * intermediate_size;
        // The factor of 2 leaves room for conversions and temporary buffers.
        let values = 2 * (capacity.tokens * values_per_token + B::MAX_LOGIT_ROWS * vocab_size);
        // The routes are held on the device, where an id may take 4 bytes, and once more on the host.
        let routes = capacity.tokens * self.routes_per_token() * (size_of::<u32>() + size_of::<ExpertId>());
        let experts = experts.map_or(0, |shape| self.backend.experts_scratch_bytes(&shape, capacity));
        let attention = self.backend.attention_scratch_bytes(&self.groups.spec, capacity);
        values * size_of::<f32>() + attention + experts + routes + self.adapters_bytes(capacity)
    }

    fn capacity_limits(&self) -> CapacityLimits {
        let Config { hidden_size, intermediate_size, delta, experts, .. } = self.config;
        let (query, kv) = self.config.query_and_kv_widths();
        let mlp = experts.and_then(|shape| shape.shared_intermediate_size).unwrap_or(0).max(intermediate_size);
        // A gated attention layer has as many gates as queries.
        let widths = [hidden_size, 2 * (query + kv), 2 * mlp, delta.map_or(0, |shape| shape.input_width())];
        self.backend.capacity_limits(&self.groups.spec, delta, experts, widths.into_iter().fold(0, usize::max))
    }

    fn replace_weights(&mut self, weight_map: WeightMap) -> Result<()> {
        let weight_map = self.conversion.apply(weight_map);
        let (old_map, was_loaded) = (std::mem::replace(&mut self.weight_map, weight_map), self.model.take().is_some());
        self.restore_weights().inspect_err(|_| {
            self.weight_map = old_map;
            if was_loaded && let Err(error) = self.restore_weights() {
                tracing::error!("cannot go back to the old weights: {error:#}");
            }
        })
    }

    fn restore_weights(&mut self) -> Result<()> {
        if self.model.is_none() {
            let model = Model::load(&self.backend, &self.config, &self.weight_map, &self.groups.places);
            let model = model.and_then(|model| self.backend.finish_loading().map(|()| model));
            self.backend.release_free_memory();
            self.model = Some(model?);
        }
        Ok(())
    }

    fn has_weights(&self) -> bool {
        self.model.is_some()
    }

    fn release_weights(&mut self) {
        self.model = None;
        self.backend.release_free_memory();
    }

    fn allocate_cache(&mut self, capacity: Capacity) -> Result<()> {
        self.release_cache();
        let allocate = || -> Result<_> {
            let routes = self.routes_shape.map(|[layers, top_k]| self.backend.new_routes(layers, top_k, capacity));
            Ok(RunnerState {
                routes: routes.transpose()?.map(|routes| (routes, 0)),
                cache: self.backend.new_cache(&self.groups.spec, capacity)?,
                states: self.config.delta.map(|shape| self.backend.new_states(&shape, capacity.states)).transpose()?,
                adapters: self.lora.as_ref().map(|shape| self.backend.new_adapters(shape, capacity)).transpose()?,
                buffers: Buffers::default(),
                wanted: Vec::new(),
            })
        };
        self.state = Some(allocate().inspect_err(|_| self.backend.release_free_memory())?);
        Ok(())
    }

    fn release_cache(&mut self) {
        self.state = None;
        self.backend.release_scratch();
        self.backend.release_free_memory();
    }

    fn read_slot(&self, slot: CacheSlot) -> Result<Vec<u8>> {
        let RunnerState { cache, states, .. } = self.state.as_ref().context(NO_CACHE)?;
        self.backend.wait()?;
        match slot {
            CacheSlot::Page { group, id } => self.backend.read_page(cache, id, self.groups.num_layers(group)),
            CacheSlot::State(id) => self.backend.read_state(states.as_ref().context(NO_CACHE)?, id),
        }
    }

    fn write_slot(&mut self, slot: CacheSlot, bytes: &[u8]) -> Result<()> {
        let RunnerState { cache, states, .. } = self.state.as_mut().context(NO_CACHE)?;
        self.backend.wait()?;
        match slot {
            CacheSlot::Page { group, id } => self.backend.write_page(cache, id, self.groups.num_layers(group), bytes),
            CacheSlot::State(id) => self.backend.write_state(states.as_mut().context(NO_CACHE)?, id, bytes),
        }
    }

    fn digest(&self, pool: &ThreadPool) -> Result<[u8; 32]> {
        let Self { config, groups, routes_shape, weight_map, .. } = self;
        let encodings: Vec<_> = weight_map.fused().flatten().map(|matrix| matrix.encoding().to_string()).collect();
        let settings = (config, &groups.spec, &groups.places, routes_shape, encodings, self.cache_dtype());
        Ok(Sha256::new_with_prefix(weight_map.files.digest(pool)?)
            .chain_update(format!("{settings:?}"))
            .finalize()
            .into())
    }

    fn submit(&mut self, plan: &Plan) -> Result<()> {
        let (backend, model) = (&self.backend, self.model.as_ref().context(NO_WEIGHTS)?);
        let state = self.state.as_mut().context(NO_CACHE)?;
        let step = backend.begin(plan, &self.rotaries, &mut state.cache)?;
        if let Some(states) = &mut state.states {
            backend.begin_recurrences(plan, states)?;
        }
        if let Some((_, tokens)) = &mut state.routes {
            *tokens = plan.tokens.len();
        }
        let scale = self.config.multipliers.embedding_multiplier;
        backend.embed(model.embedding(), &plan.tokens, scale, &mut state.buffers.residual)?;
        // The MTP head reads every row's hidden state, and every row needs its routes in the last layer too.
        let keeps_all = model.mtp.is_some() || state.routes.is_some();
        state.forward(backend, &model.stack, &step, plan, Pass::Main { keeps_all })
    }

    fn submit_to_mtp(&mut self, plan: &Plan, hidden_rows: &[u32]) -> Result<()> {
        let (backend, model) = (&self.backend, self.model.as_ref().context(NO_WEIGHTS)?);
        let (state, mtp) = (self.state.as_mut().context(NO_CACHE)?, model.mtp.as_ref().context(NO_WEIGHTS)?);
        let step = backend.begin(plan, &self.rotaries, &mut state.cache)?;
        let Buffers { residual, block_output, normed, selected: [embedded, hidden_states], .. } = &mut state.buffers;
        backend.select_as_residual(normed, hidden_rows, hidden_states)?;
        backend.embed(model.embedding(), &plan.tokens, self.config.multipliers.embedding_multiplier, embedded)?;
        let branches = [(embedded, residual), (hidden_states, block_output)];
        for ((norm, matrix), (input, output)) in mtp.inputs.iter().zip(branches) {
            backend.add_norm(input, None, norm, normed)?;
            backend.linear(normed, matrix, output)?;
        }
        state.forward(backend, &mtp.stack, &step, plan, Pass::Mtp)
    }

    fn is_asynchronous(&self) -> bool {
        B::IS_ASYNCHRONOUS
    }

    fn wait(&mut self) -> Result<()> {
        self.backend.wait()
    }

    fn routes_per_token(&self) -> usize {
        self.routes_shape.map_or(0, |[layers, top_k]| layers * top_k)
    }

    fn routes(&self) -> Result<Vec<ExpertId>> {
        let routes = self.state.as_ref().context(NO_CACHE)?.routes.as_ref();
        routes.map_or(Ok(Vec::new()), |(routes, tokens)| self.backend.read_routes(routes, *tokens))
    }

    fn max_logits_rows(&self) -> usize {
        self.backend.max_logit_rows(self.config.vocab_size)
    }

    fn uses_logits_hints(&self) -> bool {
        B::USES_LOGITS_HINTS
    }

    fn compute_logits(&mut self, mut queries: Vec<Query>) -> Result<Vec<LogitsRow<'_>>> {
        let RunnerState { buffers, wanted, .. } = self.state.as_mut().context(NO_CACHE)?;
        let mut rows = Vec::new();
        for query in &mut queries {
            rows.extend(Some(wanted[query.row]).filter(|row| rows.last() != Some(row)));
            query.row = rows.len() - 1;
        }
        ensure!(!rows.is_empty(), "no row is wanted");
        self.backend.select(&buffers.normed, &rows, &mut buffers.lm_head_input)?;
        self.backend.head(&buffers.lm_head_input, &self.model.as_ref().context(NO_WEIGHTS)?.lm_head, &queries)
    }

    fn hidden_states(&mut self, rows: &[usize]) -> Result<Vec<f32>> {
        let RunnerState { buffers, wanted, .. } = self.state.as_mut().context(NO_CACHE)?;
        let rows = Vec::from_iter(rows.iter().map(|&row| wanted[row]));
        self.backend.select_as_residual(&buffers.normed, &rows, &mut buffers.downloaded)?;
        let mut values = self.backend.download(&buffers.downloaded)?;
        // The final norm's weights have been divided by this, for the LM head.
        values.iter_mut().for_each(|value| *value *= self.config.multipliers.logits_scaling);
        Ok(values)
    }

    fn projection(&self) -> Arc<Projection> {
        Arc::clone(&self.weight_map.projection)
    }

    fn max_adapters(&self) -> usize {
        self.lora.as_ref().map_or(0, |shape| shape.slots)
    }

    fn adapters_bytes(&self, capacity: Capacity) -> usize {
        self.lora.as_ref().map_or(0, |shape| self.backend.adapters_bytes(shape, capacity))
    }
}
