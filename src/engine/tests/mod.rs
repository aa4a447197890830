//! Tests the engine with a fake model, since no real checkpoint can be made to fail on demand.

mod gpu;

use std::sync::Arc;

use anyhow::{Result, ensure};
use gpu::FakeGpu;

use super::output_channel::OutputReceiver;
use super::*;
use crate::backend::{Capacity, DeviceProfile, Isa, LogitsRow, Plan, Query, ThreadPool, Window};
use crate::fields::{Fields, Limits};
use crate::model::{CacheSlot, ModelRunner, WeightMap};
use crate::sampling::{SamplingContext, SamplingParams};
use crate::text::Tokenizer;

const FAILS_ONCE: u32 = 10;
const PANICS: u32 = 11;
const BREAKS_DEVICE: u32 = 12;
const LOGITS: [f32; 16] = [0.0; 16];

#[derive(Default)]
struct FaultyModel {
    is_broken: bool,
    state_bytes: usize,
    windows: Option<Vec<Window>>,
    gpu: Option<FakeGpu>,
}

impl ModelRunner for FaultyModel {
    fn windows(&self) -> &[Window] {
        self.windows.as_deref().unwrap_or(&[Window::Full])
    }

    fn page_bytes(&self) -> usize {
        1 << 20
    }

    fn state_bytes(&self) -> usize {
        self.state_bytes
    }

    fn replace_weights(&mut self, _: WeightMap) -> Result<()> {
        unreachable!()
    }

    fn restore_weights(&mut self) -> Result<()> {
        unreachable!()
    }

    fn has_weights(&self) -> bool {
        true
    }

    fn release_weights(&mut self) {}

    fn release_cache(&mut self) {}

    fn read_slot(&self, _: CacheSlot) -> Result<Vec<u8>> {
        unreachable!()
    }

    fn write_slot(&mut self, _: CacheSlot, _: &[u8]) -> Result<()> {
        unreachable!()
    }

    fn digest(&self, _: &ThreadPool) -> Result<[u8; 32]> {
        unreachable!()
    }

    fn submit_to_mtp(&mut self, _: &Plan, _: &[u32]) -> Result<()> {
        unreachable!()
    }

    fn step_bytes(&self, capacity: Capacity) -> usize {
        capacity.tokens << 18
    }

    fn max_logits_rows(&self) -> usize {
        if self.gpu.is_some() { 8 } else { 1 }
    }

    fn is_asynchronous(&self) -> bool {
        self.gpu.is_some()
    }

    fn uses_logits_hints(&self) -> bool {
        self.gpu.is_some()
    }

    fn allocate_cache(&mut self, _: Capacity) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, plan: &Plan) -> Result<()> {
        self.is_broken |= plan.tokens.contains(&BREAKS_DEVICE);
        assert!(!plan.tokens.contains(&PANICS));
        ensure!(!self.is_broken && !plan.tokens.contains(&FAILS_ONCE), "out of memory");
        self.gpu.iter_mut().for_each(|gpu| gpu.submit(plan));
        Ok(())
    }

    fn compute_logits(&mut self, queries: Vec<Query>) -> Result<Vec<LogitsRow<'_>>> {
        if let Some(gpu) = &mut self.gpu {
            return Ok(gpu.logits(&queries));
        }
        Ok(vec![LogitsRow::new(&LOGITS, Isa::detect()?); queries.len()])
    }
}

fn tracker() -> Arc<RequestTracker> {
    RequestTracker::new("test", Limits::default().unsent_tokens).unwrap()
}

/// Queues one request for each token. The engine runs one request per step.
fn core_with(tokens: &[u32]) -> (EngineCore, Vec<OutputReceiver>) {
    let tokenizer = Tokenizer::from_json(include_bytes!("../../../tests/fixtures/qwen3/tokenizer.json")).unwrap();
    let sampling_context = Arc::new(SamplingContext::new(Arc::new(tokenizer), LOGITS.len(), Vec::new()));
    let capacity = Capacity { sequences: 1, tokens: 8, pages: 2, states: 0, context: 1024 };
    let mut core = EngineCore::new(
        Box::<FaultyModel>::default(),
        None,
        capacity,
        Arc::new(ThreadPool::new(1).unwrap()),
        Arc::default(),
    )
    .unwrap();
    let add = |&token: &u32| {
        let params = SamplingParams::take(&mut Fields::default(), &sampling_context).unwrap();
        let options = RequestOptions::new(MaxTokens::Exact(1));
        let request = Request::new("test", ("prompt", vec![vec![token]]), params, options, capacity.context).unwrap();
        let (sender, outputs) = tracker().open(&request, &Arc::default());
        core.add(&[sender]);
        outputs
    };
    let outputs = tokens.iter().map(add).collect();
    (core, outputs)
}

fn outcomes(core: EngineCore, outputs: Vec<OutputReceiver>) -> (Vec<bool>, Result<()>) {
    let (engine, stopped) = Engine::start(core, tracker()).unwrap();
    let succeeded = outputs.into_iter().map(|mut outputs| outputs.blocking_recv().unwrap().is_ok()).collect();
    drop(engine);
    (succeeded, stopped.blocking_recv().unwrap())
}

#[test]
fn a_failed_step_fails_its_own_requests() {
    let (core, outputs) = core_with(&[FAILS_ONCE, 1, PANICS, 1]);
    let (succeeded, stopped) = outcomes(core, outputs);
    assert!(succeeded == [false, true, false, true] && stopped.is_ok());
}

#[test]
fn a_broken_device_fails_all_requests_and_stops_the_engine() {
    let (core, outputs) = core_with(&[1, BREAKS_DEVICE, 1]);
    let (succeeded, stopped) = outcomes(core, outputs);
    assert!(succeeded == [true, false, false] && stopped.is_err());
}

#[test]
fn a_request_whose_client_left_is_gone_after_one_step() {
    let (mut core, outputs) = core_with(&[1, 1, 1]);
    drop(outputs);
    core.step().unwrap();
    assert!(core.is_idle());
}

#[test]
fn defaults_shrink_to_a_small_memory() {
    // In 100 MiB, a step of 512 tokens does not fit. A step of 256 leaves room for 36 pages, of which a CPU takes half.
    let capacity =
        CapacityOptions::default().fit(&[&FaultyModel::default()], 40_960, 100 << 20, DeviceProfile::CPU).unwrap();
    assert_eq!((capacity.tokens, capacity.pages, capacity.sequences, capacity.context), (256, 18, 18, 18 * 32));
    let options = CapacityOptions { max_model_len: Some(30 * 32), ..CapacityOptions::default() };
    assert_eq!(options.fit(&[&FaultyModel::default()], 40_960, 100 << 20, DeviceProfile::CPU).unwrap().pages, 30);
}

#[test]
fn sliding_windows_leave_room_for_a_longer_context() {
    let context = |windows: &[Window], pages: usize| {
        let model = FaultyModel { windows: Some(windows.to_vec()), ..FaultyModel::default() };
        let (kv_cache_tokens, max_num_batched_tokens) = (Some(pages * 32), Some(33));
        let options = CapacityOptions { kv_cache_tokens, max_num_batched_tokens, ..CapacityOptions::default() };
        options.fit(&[&model], 40_000, 100 << 20, DeviceProfile::CPU).unwrap().context
    };
    // A window of 65 reaches two pages back, and a step of 33 tokens touches two more.
    let sliding = Window::Sliding(65);
    assert_eq!([3, 4].map(|pages| context(&[sliding], pages)), [3 * 32, 40_000]);
    // Of 3 × 10 pages, two windows take 8.
    assert_eq!(context(&[Window::Full, sliding, sliding], 10), 22 * 32);
}

#[test]
fn recurrent_states_come_out_of_the_memory_and_bound_the_sequences() {
    // A quarter of 1,000 MiB holds 13 states of 18 MiB. With a step of 128 MiB, 638 pages are left, of which a CPU
    // takes half.
    let model = FaultyModel { state_bytes: 18 << 20, ..FaultyModel::default() };
    let capacity = CapacityOptions::default().fit(&[&model], 40_960, 1000 << 20, DeviceProfile::CPU).unwrap();
    assert_eq!((capacity.states, capacity.sequences, capacity.pages), (13, 6, 319));
    let fit = |mebibytes| {
        CapacityOptions { state_cache_mib: Some(mebibytes), ..CapacityOptions::default() }.fit(
            &[&model],
            99,
            1000 << 20,
            DeviceProfile::CPU,
        )
    };
    assert_eq!(
        [35, 36, 1100].map(|mebibytes| fit(mebibytes).ok().map(|capacity| capacity.states)),
        [None, Some(2), None]
    );
}
