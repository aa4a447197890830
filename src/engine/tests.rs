//! The engine over a model that fails, which no checkpoint can be made to do.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::*;
use crate::backend::cpu::{Isa, Pool};
use crate::backend::{Capacity, Plan, Query, Row};
use crate::fields::Fields;
use crate::model::Model;
use crate::sampling::{Environment, Program};
use crate::text::Tokenizer;

const FAILS_ONCE: u32 = 10;
const PANICS: u32 = 11;
const BREAKS_DEVICE: u32 = 12;
const LOGITS: [f32; 8] = [0.0; 8];

#[derive(Default)]
struct Fragile {
    is_broken: bool,
}

impl Model for Fragile {
    fn page_bytes(&self) -> usize {
        1 << 20
    }

    fn step_bytes(&self, capacity: Capacity) -> usize {
        capacity.tokens << 18
    }

    fn max_queries(&self) -> usize {
        1
    }

    fn allocate_cache(&mut self, _: Capacity) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, plan: &Plan) -> Result<()> {
        self.is_broken |= plan.tokens.contains(&BREAKS_DEVICE);
        assert!(!plan.tokens.contains(&PANICS));
        ensure!(!self.is_broken && !plan.tokens.contains(&FAILS_ONCE), "out of memory");
        Ok(())
    }

    fn collect(&mut self, queries: Vec<Query>) -> Result<Vec<Row<'_>>> {
        Ok(vec![Row::new(&LOGITS, Isa::detect()?); queries.len()])
    }
}

/// Queues one request for each token, to be run one at a time.
fn stepper_with(tokens: &[u32]) -> (Stepper, Vec<Updates>) {
    let tokenizer = Tokenizer::from_json(include_bytes!("../../tests/fixtures/qwen3/tokenizer.json")).unwrap();
    let environment = Arc::new(Environment::new(Arc::new(tokenizer), LOGITS.len(), Vec::new()));
    let limits = Capacity { sequences: 1, tokens: 8, pages: 2, context: 1024 };
    let mut stepper =
        Stepper::new(Box::<Fragile>::default(), limits, Arc::new(Pool::new(1).unwrap()), Arc::default()).unwrap();
    let add = |&token: &u32| {
        let request = Request {
            id: "test".into(),
            prompts: vec![Prompt { tokens: vec![token], max_tokens: 1 }],
            samples: 1,
            program: Arc::new(Program::take(&mut Fields::default(), &environment).unwrap()),
            text: TextOptions::default(),
            prompt_logprobs: None,
            cache_salt: None,
            priority: 0,
        };
        let (sink, updates) = mpsc::unbounded_channel();
        stepper.add(request, &sink);
        updates
    };
    let updates = tokens.iter().map(add).collect();
    (stepper, updates)
}

fn outcomes(stepper: Stepper, updates: Vec<Updates>) -> (Vec<bool>, Result<()>) {
    let (engine, stopped) = Engine::start(stepper).unwrap();
    let succeeded = updates.into_iter().map(|mut updates| updates.blocking_recv().unwrap().is_ok()).collect();
    drop(engine);
    (succeeded, stopped.blocking_recv().unwrap())
}

#[test]
fn a_failed_step_fails_its_own_requests() {
    let (stepper, updates) = stepper_with(&[FAILS_ONCE, 1, PANICS, 1]);
    let (succeeded, stopped) = outcomes(stepper, updates);
    assert!(succeeded == [false, true, false, true] && stopped.is_ok());
}

#[test]
fn a_broken_device_fails_all_requests_and_stops_the_engine() {
    let (stepper, updates) = stepper_with(&[1, BREAKS_DEVICE, 1]);
    let (succeeded, stopped) = outcomes(stepper, updates);
    assert!(succeeded == [true, false, false] && stopped.is_err());
}

#[test]
fn a_request_whose_client_left_is_gone_after_one_step() {
    let (mut stepper, updates) = stepper_with(&[1, 1, 1]);
    drop(updates);
    stepper.step().unwrap();
    assert!(stepper.is_idle());
}

#[test]
fn defaults_shrink_to_a_small_memory() {
    // In 100 MiB, a step of 512 tokens does not fit. One of 256 leaves 36 pages, of which a CPU takes half.
    let limits = Wishes::default().fit(&Fragile::default(), 40_960, 100 << 20, true).unwrap();
    assert_eq!((limits.tokens, limits.pages, limits.sequences, limits.context), (256, 18, 18, 18 * 32));
    let wishes = Wishes { max_model_len: Some(30 * 32), ..Wishes::default() };
    assert_eq!(wishes.fit(&Fragile::default(), 40_960, 100 << 20, true).unwrap().pages, 30);
}
