//! Tests what the engine does differently on a GPU, with a fake one.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{FAILS_ONCE, FaultyModel, LOGITS, tracker};
use crate::backend::{
    Candidate, Capacity, DeviceLogits, DeviceProfile, Download, Isa, LogitsRow, Plan, Query, ThreadPool,
};
use crate::engine::output_channel::OutputReceiver;
use crate::engine::speculation::{DraftInput, Drafter, ExpertReads, SpeculativeConfig};
use crate::engine::{ControlCommand, EngineCore, MaxTokens, Request, RequestOptions, Speculator, TokenOutput};
use crate::model::ModelRunner;
use crate::sampling::{SamplingContext, SamplingParams};
use crate::text::{ChatFormat, Marker, ThinkingTags, Tokenizer};

const THINK_OPEN: u32 = 1;
const THINK_CLOSE: u32 = 4;

/// The request's channel, and how many outputs it held at each call of the model.
#[derive(Default)]
struct Observed {
    outputs: Option<OutputReceiver>,
    counts: Vec<(&'static str, usize)>,
}

/// After token `t`, token `t + 1` is all but certain. The masses are a thousandth too large, as if rounded differently.
#[derive(Default)]
pub struct FakeGpu {
    tokens: Vec<u32>,
    rows: Vec<DeviceLogits>,
    observed: Arc<Mutex<Observed>>,
}

impl Download for FakeGpu {
    fn download(&self, row: usize, logits: &mut [f32]) -> Result<()> {
        logits.copy_from_slice(&LOGITS);
        logits[self.tokens[row] as usize + 1] = 20.0;
        Ok(())
    }
}

impl FakeGpu {
    fn observe(&self, call: &'static str) {
        let Observed { outputs, counts } = &mut *self.observed.lock();
        counts.extend(outputs.as_ref().map(|outputs| (call, outputs.len())));
    }

    pub fn submit(&mut self, plan: &Plan) {
        self.observe("submit");
        self.tokens = plan.logits_rows.iter().map(|&row| plan.tokens[row as usize]).collect();
    }

    pub fn logits(&mut self, queries: &[Query]) -> Vec<LogitsRow<'_>> {
        self.observe("logits");
        let reduce = |Query { row, hints }: &Query| DeviceLogits {
            row: *row,
            width: LOGITS.len(),
            is_invalid: false,
            shortlist: vec![Candidate { id: self.tokens[*row] + 1, logit: 20.0 }],
            is_complete: false,
            max_logit: 20.0,
            exp_sums: (1.0, 0.0),
            temperature: hints.temperature,
            tempered_mass: hints.needs_mass.then(|| 1.001 + 15.0 * (-20.0 / hints.temperature).exp()),
            contenders: None,
            requested: Vec::new(),
            downloaded: Default::default(),
        };
        self.rows = queries.iter().map(reduce).collect();
        self.rows.iter().map(|row| LogitsRow::on_device(row, self, Isa::best())).collect()
    }
}

struct CountingDrafter;

impl Drafter for CountingDrafter {
    fn draft(&mut self, _: &mut dyn ModelRunner, inputs: &[DraftInput]) -> Result<Vec<Vec<u32>>> {
        let drafts =
            |input: &DraftInput| (input.sampler.tokens().last().unwrap() + 1..).take(input.max_drafts).collect();
        Ok(inputs.iter().map(drafts).collect())
    }
}

/// An engine with one request for `max_tokens` tokens after `first`. Token `t` is the letter `t` places after "a".
fn start(first: u32, max_tokens: usize, fields: Value, speculates: bool) -> (EngineCore, Arc<Mutex<Observed>>) {
    let letters = ('a'..='p').map(String::from).zip(0..).map(|(text, id)| match id {
        THINK_OPEN => ("<think>".into(), id.into()),
        THINK_CLOSE => ("</think>".into(), id.into()),
        _ => (text, id.into()),
    });
    let decoder = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let model = json!({ "type": "BPE", "vocab": serde_json::Map::from_iter(letters), "merges": [] });
    let tokenizer = Tokenizer::from_json(json!({ "decoder": decoder, "model": model }).to_string().as_bytes()).unwrap();
    let [open, close] =
        [("<think>", THINK_OPEN), ("</think>", THINK_CLOSE)].map(|(text, id)| Marker { text, id: Some(id) });
    let format = Arc::new(ChatFormat { thinking: Some(ThinkingTags { open, close }), ..ChatFormat::default() });
    let context =
        Arc::new(SamplingContext { format, ..SamplingContext::new(Arc::new(tokenizer), LOGITS.len(), Vec::new()) });

    let config = serde_json::from_value(json!({ "method": "ngram", "back_off": false })).unwrap();
    let speculator = speculates.then(|| {
        Speculator::new(
            Box::new(CountingDrafter),
            SpeculativeConfig::read(config).unwrap(),
            DeviceProfile::GPU,
            ExpertReads::default(),
        )
    });
    let (gpu, capacity) = (FakeGpu::default(), Capacity { sequences: 1, tokens: 8, pages: 2, states: 0, context: 64 });
    let (observed, model) =
        (Arc::clone(&gpu.observed), Box::new(FaultyModel { gpu: Some(gpu), ..FaultyModel::default() }));
    let mut core =
        EngineCore::new(model, speculator, capacity, Arc::new(ThreadPool::new(1).unwrap()), Arc::default()).unwrap();

    let mut params = SamplingParams::take(&mut serde_json::from_value(fields).unwrap(), &context).unwrap();
    params.logprobs = Some(0);
    let options = RequestOptions::new(MaxTokens::Exact(max_tokens));
    let request = Request::new("test", ("prompt", vec![vec![first]]), params, options, capacity.context).unwrap();
    let (sender, outputs) = tracker().open(&request, &Arc::default());
    core.add(&[sender]);
    observed.lock().outputs = Some(outputs);
    (core, observed)
}

fn finish(core: &mut EngineCore) {
    while !core.is_idle() {
        core.step().unwrap();
    }
}

/// The outputs that have been sent. An error is `None`.
fn received(observed: &Mutex<Observed>) -> Vec<Option<TokenOutput>> {
    let mut observed = observed.lock();
    std::iter::from_fn(|| observed.outputs.as_mut()?.try_recv().ok())
        .map(|output| output.ok().map(|output| output.0))
        .collect()
}

fn texts(observed: &Mutex<Observed>) -> Vec<String> {
    received(observed).into_iter().map(|output| output.map_or("error".into(), |output| output.text)).collect()
}

#[test]
fn outputs_but_the_first_and_the_last_are_sent_while_the_next_step_runs() {
    let (mut core, observed) = start(5, 4, json!({ "temperature": 0 }), false);
    finish(&mut core);
    let expected = [[0, 0], [1, 1], [1, 2], [2, 3]].map(|[before, during]| [("submit", before), ("logits", during)]);
    assert_eq!(observed.lock().counts, expected.concat());
    assert_eq!(texts(&observed), ["g", "h", "i", "j"]);
}

#[test]
fn a_held_output_comes_before_a_pause_an_abort_and_a_failure() {
    for (command, expected) in
        [(ControlCommand::Pause, &["g", "h"][..]), (ControlCommand::Abort(None), &["g", "h", ""])]
    {
        let (mut core, observed) = start(5, 4, json!({ "temperature": 0 }), false);
        (0..2).for_each(|_| core.step().unwrap());
        core.handle_control(command).unwrap();
        assert_eq!(texts(&observed), expected);
    }
    let (mut core, observed) = start(FAILS_ONCE - 2, 4, json!({ "temperature": 0 }), false);
    finish(&mut core);
    assert_eq!(texts(&observed), ["j", "k", "error"]);
}

#[test]
fn drafts_across_a_change_of_phase_get_the_gpus_sums() {
    for (mode, rule) in [("tempered", json!({ "temperature": 0.5 })), ("processed", json!({ "top_k": 5 }))] {
        let mut rule = rule;
        rule["phase"] = "thinking".into();
        let fields = json!({ "seed": 1, "temperature": 0.9, "logprobs_mode": mode, "sampling_schedule": [rule] });
        let [plain, speculated] = [false, true].map(|speculates| {
            let (mut core, observed) = start(THINK_OPEN, 8, fields.clone(), speculates);
            finish(&mut core);
            let outputs: Vec<_> = received(&observed).into_iter().flatten().collect();
            let accepted: usize = outputs.iter().map(|output| output.accepted_drafts).sum();
            assert_eq!(accepted > 4, speculates);
            Vec::from_iter(outputs.into_iter().map(|output| format!("{:?}", output.token.unwrap().logprobs.unwrap())))
        });
        assert_eq!((plain.len(), &plain), (8, &speculated), "{mode}");
    }
}
