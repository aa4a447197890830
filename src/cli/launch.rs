//! Loads the models, sizes the KV cache to the free memory and starts the engine.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;

use super::adapters::PendingAdapters;
use super::options::{ServeOptions, count};
use crate::backend::device::{Reservations, free_host_memory};
use crate::backend::{Capacity, PAGE_TOKENS};
use crate::connector::PendingConnector;
use crate::engine::speculation::{DraftModel, Drafter, ExpertReads, Method, Mtp, Ngram, SpeculativeConfig};
use crate::engine::{
    BlockSizes, CapacityOptions, Engine, EngineCore, Recorder, RequestTracker, Speculator, total_bytes,
};
use crate::model::{Checkpoint, Hardware, LoadOptions, ModelRunner, Placement, Quantization, WeightMap};

/// Adapters that are loaded at run time get at least one part in this many of the host's free memory.
const ADAPTERS_DIVISOR: usize = 8;

pub struct Launched {
    pub engine: Engine,
    pub stopped: oneshot::Receiver<Result<()>>,
    pub placement: Placement,
    /// The host's memory for adapters that are loaded at run time.
    pub runtime_adapter_bytes: usize,
}

pub struct Launch<'a> {
    pub options: &'a ServeOptions,
    pub hardware: &'a Hardware,
    pub checkpoint: &'a Checkpoint,
    pub model_root: &'a str,
    pub adapters: Option<&'a PendingAdapters>,
    pub connector: Option<&'a PendingConnector>,
}

/// The number of parameters that a step of one token reads.
fn step_weights(weights: &WeightMap) -> f64 {
    (weights.layer_params() + weights.head_params()) as f64
}

impl Launch<'_> {
    pub fn run(
        self,
        speculation: Option<SpeculativeConfig>,
        recorder: &Arc<Recorder>,
        tracker: Arc<RequestTracker>,
    ) -> Result<Launched> {
        let Self { options, hardware, checkpoint, model_root, adapters, connector } = self;
        let lora = adapters.map(|adapters| adapters.options);
        let weights = checkpoint.weight_map(speculation.as_ref().is_some_and(SpeculativeConfig::uses_mtp))?;
        let drafter = speculation.as_ref().map(|config| self.drafter(&config.method, &weights)).transpose()?;
        let experts = checkpoint.config.experts.map_or_else(ExpertReads::default, |shape| ExpertReads {
            total: weights.routed_expert_params() as f64 / step_weights(&weights),
            chosen: shape.top_k as f64 / shape.num_experts as f64,
        });
        let (model, placement) =
            hardware.load(&checkpoint.config, weights, LoadOptions { lora, ..options.load_options() })?;
        let mut speculator = drafter
            .zip(speculation)
            .map(|(drafter, config)| Speculator::new(drafter, config, hardware.profile(), experts));

        let draft_model = speculator.as_mut().and_then(Speculator::model).map(|model| &**model);
        let models: Vec<&dyn ModelRunner> = std::iter::once(&*model).chain(draft_model).collect();
        let (capacity, runtime_adapter_bytes) = self.plan_memory(&models, &placement)?;
        let sizes = describe(&models, capacity);
        let mut core = EngineCore::new(model, speculator, capacity, Arc::clone(&hardware.pool), Arc::clone(recorder))?;
        core.prefill_budget.factor = options.max_stall;
        core.status.model_path = model_root.into();
        core.status.weight_version = options.weight_version.as_str().into();
        connector.into_iter().for_each(|connector| core.connect(connector.handle.clone(), placement.fingerprint()));
        if placement.is_tuned_cpu() && connector.is_some_and(PendingConnector::loads_blocks) {
            core.prefault_pages()?;
        }
        let (engine, stopped) = Engine::start(core, tracker)?;
        let (family, threads) = (checkpoint.config.family, hardware.pool.threads());
        tracing::info!("model {model_root:?} ({family:?}): {placement}, {threads} threads");
        tracing::info!("{sizes}");
        Ok(Launched { engine, stopped, placement, runtime_adapter_bytes })
    }

    /// Returns the engine's capacity, and the host's memory for adapters that are loaded at run time.
    fn plan_memory(&self, models: &[&dyn ModelRunner], placement: &Placement) -> Result<(Capacity, usize)> {
        let Self { options, hardware, checkpoint, adapters, connector, .. } = self;
        let reservations = hardware.memory.is_shared_with_host().then(Reservations::lock);
        let if_shared = |bytes: usize| if reservations.is_some() { bytes } else { 0 };
        let unreserved = reservations.as_ref().map_or_else(free_host_memory, Reservations::unreserved);
        let adapter_bytes = adapters.map_or(0, |adapters| adapters.bytes(placement));
        ensure!(
            adapter_bytes == 0 || adapter_bytes < unreserved,
            "the adapters need {} MiB, but {} MiB are free; name fewer in --lora-modules",
            adapter_bytes >> 20,
            unreserved >> 20
        );
        let host_bytes = unreserved - adapter_bytes;
        let free_bytes = hardware.memory.available()?.saturating_sub(if_shared(adapter_bytes));
        // The extra half covers the overhead of the allocator and the connections' buffers.
        let request_bytes = (options.limits()?.total_memory_mib.max << 20) / 2 * 3;
        let request_bytes = request_bytes + connector.map_or(0, |own| own.memory_bytes(BlockSizes::of(models[0])));
        let can_load = adapters.is_some_and(PendingAdapters::can_load_more);
        let min_runtime_bytes = if can_load { host_bytes / ADAPTERS_DIVISOR } else { 0 };
        let model_context = checkpoint.config.max_context_len;
        let page_bytes = total_bytes(models, |model| model.page_bytes()).max(1);
        let tokens_in = |mebibytes: usize| ((mebibytes << 20) / page_bytes).max(1) * PAGE_TOKENS;
        let wishes = CapacityOptions {
            max_model_len: count(options.max_model_len).or(count(options.ctx_size).map(|size| size.min(model_context))),
            max_num_seqs: count(options.max_num_seqs),
            max_num_batched_tokens: count(options.max_num_batched_tokens),
            kv_cache_tokens: count(options.kv_cache_tokens).or(count(options.kv_cache_mib).map(tokens_in)),
            state_cache_mib: count(options.state_cache_mib),
            reserved_bytes: if_shared(free_bytes.saturating_sub(host_bytes)),
            headroom_bytes: if_shared(request_bytes + min_runtime_bytes),
        };
        let capacity = wishes.fit(models, model_context, free_bytes, hardware.profile())?;
        let cache_bytes =
            total_bytes(models, |model| capacity.pages * model.page_bytes() + capacity.states * model.state_bytes());
        let step_bytes = total_bytes(models, |model| model.step_bytes(capacity));
        let unplanned = host_bytes.saturating_sub(if_shared(cache_bytes + step_bytes));
        let runtime_adapter_bytes =
            if can_load { unplanned.saturating_sub(request_bytes).max(min_runtime_bytes.min(unplanned)) } else { 0 };
        // Other servers see a cache that is allocated at once as used memory, without a reservation.
        if let Some(reservations) = reservations.filter(|_| placement.grows_cache)
            && let Err(error) = reservations.reserve(cache_bytes + adapter_bytes + min_runtime_bytes)
        {
            tracing::warn!("servers on this host cannot count each other's caches: {error:#}; check TMPDIR");
        }
        Ok((capacity, runtime_adapter_bytes))
    }

    fn drafter(&self, method: &Method, target: &WeightMap) -> Result<Box<dyn Drafter>> {
        Ok(match method {
            Method::Ngram(lengths) => Box::new(Ngram(lengths.clone())),
            Method::Mtp => {
                Box::new(Mtp { cost: (target.mtp_params() + target.head_params()) as f64 / step_weights(target) })
            }
            Method::DraftModel(name) => {
                Box::new(self.draft_model(name, target).with_context(|| format!("cannot draft with {name:?}"))?)
            }
        })
    }

    fn draft_model(&self, name: &str, target: &WeightMap) -> Result<DraftModel> {
        let (draft, Checkpoint { tokenizer, config, .. }) = (Checkpoint::open(name)?, self.checkpoint);
        ensure!(
            draft.tokenizer.has_same_tokens(draft.config.vocab_size, tokenizer, config.vocab_size),
            "it has another tokenizer than the served model; take one of the same family, or the method ngram"
        );
        ensure!(draft.generates(), "it has no LM head");
        let weights = draft.weight_map(false)?;
        let cost = step_weights(&weights) / step_weights(target);
        let mut choice = LoadOptions { records_routes: false, ..self.options.load_options() };
        if weights.is_quantized() {
            choice.quantization = Quantization::None;
        }
        let (model, _) = self.hardware.load(&draft.config, weights, choice)?;
        Ok(DraftModel::new(model, draft.config.vocab_size, cost))
    }
}

fn describe(models: &[&dyn ModelRunner], Capacity { pages, states, tokens, sequences, context }: Capacity) -> String {
    let mebibytes = |count: usize, bytes: fn(&dyn ModelRunner) -> usize| (count * total_bytes(models, bytes)) >> 20;
    let mut cache = format!("{} tokens ({} MiB)", pages * PAGE_TOKENS, mebibytes(pages, |model| model.page_bytes()));
    if states > 0 {
        cache += &format!(" and {states} recurrent states ({} MiB)", mebibytes(states, |model| model.state_bytes()));
    }
    format!("cache of {cache}, context of {context}, steps of up to {sequences} sequences and {tokens} tokens")
}
