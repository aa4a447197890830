//! Tests the scheduler against a simulated cache, in which each slot and each state records the whole prefix that it
//! was computed from.

mod connector;

use std::sync::Arc;

use connector::Connector;
use proptest::prelude::*;
use rustc_hash::FxHashSet;

use super::fair_queue::MAX_OVERTAKES;
use super::*;
use crate::backend::{LoraWeights, PAGE_TOKENS, Recurrence, Span};
use crate::engine::kv_cache_manager::max_pages;
use crate::engine::output::{GeneratedToken, TokenOutput};
use crate::engine::routes::UnsentRoutes;
use crate::model::CacheSlot;

fn capacity(sequences: usize, tokens: usize, pages: usize, states: usize) -> Capacity {
    Capacity { sequences, tokens, pages, states, context: 1024 }
}

#[derive(Clone, Debug)]
struct Job {
    id: usize,
    final_length: usize,
    forks: usize,
    /// Names its salt and its adapter.
    salt: Option<Arc<str>>,
    next_wanted: usize,
    is_done: bool,
    /// The first position whose route has not been delivered.
    next_route: usize,
}

/// A salt, a group of layers, and the tokens.
type Content = (Option<Arc<str>>, usize, Vec<u32>);

/// The simulated route of the last of `tokens`, which depends on them all.
fn route(tokens: &[u32]) -> ExpertId {
    tokens.iter().fold(0, |route: ExpertId, &token| route.wrapping_mul(31).wrapping_add(token as ExpertId + 1))
}

struct Simulation {
    scheduler: Scheduler<Job>,
    capacity: Capacity,
    slots: Vec<Option<Content>>,
    states: Vec<Option<Content>>,
    speculates: bool,
    scores_labels: bool,
    has_adapters: bool,
    checkpoints_chunks: bool,
    prefill_budget: usize,
    computed: usize,
    finished: Vec<usize>,
    connector: Option<Connector<Option<Content>>>,
}

impl Simulation {
    fn new(capacity: Capacity) -> Self {
        Self::with_windows(capacity, &[Window::Full])
    }

    fn with_windows(capacity: Capacity, windows: &[Window]) -> Self {
        let slots = vec![None; capacity.pages * windows.len() * PAGE_TOKENS];
        // Only an MTP head looks ahead, and no model has both that and a sliding window.
        let lookahead = if windows == [Window::Full] { 3 } else { 0 };
        let (mut scheduler, states) = (Scheduler::new(capacity, windows, lookahead, 1), vec![None; capacity.states]);
        scheduler.max_adapters = 1 + capacity.tokens % 2;
        Self {
            scheduler,
            capacity,
            slots,
            states,
            speculates: false,
            scores_labels: false,
            has_adapters: false,
            checkpoints_chunks: false,
            prefill_budget: usize::MAX,
            computed: 0,
            finished: Vec::new(),
            connector: None,
        }
    }

    fn add(&mut self, id: usize, prompt: Vec<u32>, output: usize, forks: usize, priority: i64) {
        self.add_batch(id, &[prompt], output, forks, priority);
    }

    fn add_batch(&mut self, id: usize, prompts: &[Vec<u32>], output: usize, forks: usize, priority: i64) {
        let sequence = |prompt: &Vec<u32>| {
            let next_wanted = if id % 5 == 4 { 0 } else { prompt.len() - 1 };
            let (salt, final_length) = ((id % 7 == 6).then_some("salt"), prompt.len() + output);
            let next_route = prompt.len() * (id % 4) / 3;
            let adapter = (self.has_adapters && !id.is_multiple_of(4)).then_some(id % 4);
            let scope = Some(format!("{salt:?} {adapter:?}").into());
            let job = Job { id, final_length, forks, salt: scope, next_wanted, is_done: false, next_route };
            let mut sequence = Sequence::new(prompt.clone(), next_wanted, salt, priority, job);
            if let Some(adapter) = adapter {
                sequence.set_adapter(&Arc::new(LoraWeights::new((0..adapter).map(|_| None).collect())));
            }
            sequence.recurrent.checkpoints_chunks = self.checkpoints_chunks;
            sequence.routes = (!id.is_multiple_of(3)).then(|| UnsentRoutes::new(next_route, 1));
            sequence.entry.forks = forks;
            if id % 4 == 1 && self.connector.is_some() && prompt.len() > PAGE_TOKENS {
                sequence.transfer.lease = Some(("request".into(), id));
                sequence.checkpoint_shared_prefix(prompt.len() - 1);
            }
            sequence
        };
        self.scheduler.add(prompts.iter().map(sequence).collect());
    }

    fn step(&mut self) {
        if let Some(connector) = &mut self.connector {
            connector.run(&mut self.scheduler, &mut self.slots, &mut self.states);
        }
        let (plan, batch) = self.scheduler.schedule(|_| self.prefill_budget);
        let is_loading = self.scheduler.queue.iter().any(|sequence| sequence.entry.wait == Some(Wait::Load));
        assert!(is_loading || self.scheduler.has_leases() || plan.tokens.is_empty() == self.scheduler.is_idle());
        assert!(plan.tokens.len() <= self.capacity.tokens && plan.spans.len() <= self.capacity.sequences);
        assert_eq!(
            plan.logits_rows.len(),
            batch.iter().map(|scheduled| scheduled.logits_positions.len()).sum::<usize>()
        );
        assert!(plan.lora_groups(0..plan.tokens.len()).len() <= self.scheduler.max_adapters);
        self.computed += plan.tokens.len();
        for (order, copy) in plan.copies.iter().enumerate() {
            assert!(plan.copies[..order].iter().all(|earlier| earlier.to != copy.from));
            for offset in 0..PAGE_TOKENS {
                self.slots[copy.to as usize * PAGE_TOKENS + offset] =
                    self.slots[copy.from as usize * PAGE_TOKENS + offset].clone();
            }
        }
        if self.capacity.states > 0 {
            plan.check_recurrences(self.capacity.states).unwrap();
        }
        let mut routes = Vec::new();
        for is_writing in [true, false] {
            for (span, scheduled) in plan.spans.iter().zip(&batch) {
                let sequence = &self.scheduler.queue[scheduled.index];
                let (salt, tokens) = (sequence.state.salt.clone(), [&sequence.tokens[..], &sequence.drafts].concat());
                let adapter = span.adapter.as_ref().map(|adapter| adapter.matrices.len());
                assert!(salt.as_ref().is_some_and(|salt| salt.ends_with(&format!(" {adapter:?}"))));
                assert_eq!(plan.tokens[span.rows.clone()], tokens[span.positions()]);
                self.compute(span, is_writing, |group, length| Some((salt.clone(), group, tokens[..length].to_vec())));
                routes.extend(span.positions().filter(|_| is_writing).map(|position| route(&tokens[..=position])));
            }
        }
        batch.iter().rev().for_each(|scheduled| self.consume(scheduled, &routes));
        self.scheduler.retain(|job| !job.is_done);
        self.check_ref_counts();
    }

    fn compute(&mut self, span: &Span, is_writing: bool, content: impl Fn(usize, usize) -> Option<Content>) {
        for (group, (table, window)) in span.page_tables.iter().zip(&self.scheduler.cache.windows).enumerate() {
            let first = if is_writing { span.position } else { window.first_position(span.position) };
            for position in first..span.positions().end {
                let (slot, content) = (&mut self.slots[table.slot(position)], content(group, position + 1));
                if is_writing { *slot = content } else { assert_eq!(*slot, content) }
            }
        }
        if is_writing && self.capacity.states > 0 {
            let Recurrence { from, saves } = &span.recurrence;
            assert_eq!(
                from.map(|id| self.states[id as usize].clone()),
                (span.position > 0).then(|| content(0, span.position))
            );
            saves.iter().for_each(|&(count, id)| self.states[id as usize] = content(0, span.position + count));
        }
    }

    /// The simulated model always samples token 0, so drafts are accepted up to the first other token.
    fn consume(&mut self, scheduled: &ScheduledSequence, routes: &[ExpertId]) {
        let drafts = &self.scheduler.queue[scheduled.index].drafts;
        let end = scheduled.positions.end - drafts.iter().skip_while(|&&draft| draft == 0).count();
        self.scheduler.commit(scheduled, end, routes);
        if scheduled.logits_positions.is_empty() {
            return;
        }
        let sequence = &mut self.scheduler.queue[scheduled.index];
        assert_eq!(
            scheduled.logits_positions.start, sequence.state.next_wanted,
            "each row is delivered once, in order"
        );
        sequence.state.next_wanted = end;
        if end < sequence.tokens.len() {
            return;
        }
        if let Some(unsent) = &mut sequence.routes {
            let first = std::mem::replace(&mut sequence.state.next_route, end);
            let expected: Vec<_> = (first..end).map(|position| route(&sequence.tokens[..=position])).collect();
            assert_eq!(deliver(unsent, expected.len()), expected, "each route is delivered once, in order");
        }
        let forks = std::mem::take(&mut sequence.state.forks);
        let room = sequence.state.final_length - sequence.tokens.len() - 1;
        sequence.state.is_done = room == 0;
        if self.speculates && forks == 0 {
            sequence.drafts = (1..room.min(5)).map(|nth| u32::from((end + nth * nth).is_multiple_of(4))).collect();
        }
        let job = sequence.state.clone();
        self.finished.extend(job.is_done.then_some(job.id));
        if self.scores_labels && forks == 0 && job.id.is_multiple_of(2) {
            (sequence.prefills_drafts, sequence.drafts) = (true, vec![0; room.saturating_sub(1).min(7)]);
        }
        self.scheduler.fork(scheduled.index, (1..=forks as u32).map(|token| (token, job.clone())));
        self.scheduler.queue[scheduled.index].extend(&[0]);
    }

    fn check_ref_counts(&self) {
        let (KvCacheManager { pages, states, .. }, queue) = (&self.scheduler.cache, &self.scheduler.queue);
        let count = |mut held: Vec<u32>, ref_count: &dyn Fn(u32) -> usize| {
            held.sort_unstable();
            held.chunk_by(|a, b| a == b).inspect(|run| assert_eq!(ref_count(run[0]), run.len())).count()
        };
        let tables = queue.iter().flat_map(|sequence| &sequence.page_tables);
        let mut held_pages: Vec<_> = tables.flat_map(|table| table.pages.clone()).collect();
        let recurrent = queue.iter().map(|sequence| &sequence.recurrent);
        let mut held_states: Vec<_> =
            recurrent.flat_map(|own| own.planned.iter().map(|save| save.1).chain(own.current)).collect();
        held_states.extend(queue.iter().flat_map(|sequence| sequence.transfer.kept_state));
        let leases = self.scheduler.leases.iter().flat_map(|lease| &lease.slots);
        for slot in queue.iter().flat_map(|sequence| &sequence.transfer.slots).chain(leases) {
            match *slot {
                CacheSlot::Page { id, .. } => held_pages.push(id),
                CacheSlot::State(id) => held_states.push(id),
            }
        }
        assert_eq!(pages.num_available(), pages.capacity - count(held_pages, &|id| pages.ref_count(id)));
        let held = count(held_states, &|id| states.ref_count(id));
        assert_eq!(states.num_available(), self.capacity.states - held);
    }

    /// The number of tokens that are computed when these prompts run together.
    fn cost(&mut self, prompts: &[Vec<u32>], output: usize) -> usize {
        self.computed = 0;
        prompts.iter().for_each(|prompt| self.add(0, prompt.clone(), output, 0, 0));
        self.drain();
        self.computed
    }

    fn drain(&mut self) {
        for _ in 0..100_000 {
            self.step();
            if self.scheduler.is_idle() {
                return;
            }
        }
        panic!("the queue does not drain");
    }
}

/// The routes that `count` tokens get.
fn deliver(unsent: &mut UnsentRoutes, count: usize) -> Vec<ExpertId> {
    let token =
        || GeneratedToken { id: 0, is_thinking: false, logprobs: None, trace: None, mask: None, routes: Vec::new() };
    let mut outputs: Vec<_> = (0..count).map(|_| TokenOutput { token: Some(token()), ..Default::default() }).collect();
    unsent.attach(&mut outputs);
    outputs.into_iter().flat_map(|output| output.token.unwrap().routes).collect()
}

#[derive(Clone, Debug)]
enum Operation {
    Add { branch: usize, length: usize, output: usize, forks: usize, priority: i64, prompts: usize },
    Cancel(usize),
    ResetCache,
    Steps(usize),
}

fn operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        6 => (0..4usize, 1..90usize, 1..38usize, 0..3usize, -1..2i64, 1..4usize)
            .prop_map(|(branch, length, output, forks, priority, prompts)| Operation::Add { branch, length, output, forks, priority, prompts }),
        2 => (0..30usize).prop_map(Operation::Cancel),
        1 => Just(Operation::ResetCache),
        6 => (1..20usize).prop_map(Operation::Steps),
    ]
}

proptest! {
    #![proptest_config(crate::testing::cases(400))]

    #[test]
    fn every_span_reads_its_own_prefix_and_everything_finishes(
        sequences in 1..8usize, tokens in 1..70usize, pages in 4..14usize, states in 0..9usize, speculates: bool,
        scores_labels: bool, has_adapters: bool, checkpoints_chunks: bool, connector_seed: Option<u64>,
        prefill_budget in 0..80usize, operations in prop::collection::vec(operation(), 1..30)
    ) {
        let simulation = Simulation::new(capacity(sequences, tokens, pages, states / 3 * 2 + states / 7));
        let simulation = Simulation { speculates, scores_labels, has_adapters, checkpoints_chunks, ..simulation };
        run(Simulation { prefill_budget, ..simulation }, connector_seed, operations, 1);
    }

    #[test]
    fn sliding_windows_read_their_own_tokens_in_the_smallest_cache_that_they_fit(
        sequences in 1..8usize, tokens in 1..70usize, spare_pages in 0..4usize, speculates: bool,
        connector_seed: Option<u64>,
        windows in prop::collection::vec(prop::option::weighted(0.7, 1..70usize), 1..4),
        prefill_budget in 0..80usize, operations in prop::collection::vec(operation(), 1..16)
    ) {
        let windows: Vec<_> = windows.into_iter().map(|size| size.map_or(Window::Full, Window::Sliding)).collect();
        let needed = max_pages(&windows, 2 * 128, tokens);
        let capacity = capacity(sequences, tokens, needed.div_ceil(windows.len()) + spare_pages, 0);
        let simulation = Simulation { speculates, prefill_budget, ..Simulation::with_windows(capacity, &windows) };
        run(simulation, connector_seed, operations, 2);
    }
}

/// Runs the operations, with prompts and outputs that are `stretch` times as long, and checks that all jobs finish.
fn run(mut simulation: Simulation, connector_seed: Option<u64>, operations: Vec<Operation>, stretch: usize) {
    simulation.connector = connector_seed.map(|seed| Connector::attach(&mut simulation.scheduler, seed, 0.1));
    let mut expected = Vec::new();
    for (id, operation) in operations.into_iter().enumerate() {
        match operation {
            Operation::Add { branch, length, output, forks, priority, prompts } => {
                let prompt =
                    |own| (0..stretch * length / own).map(|at| u32::from(at == branch * 25)).chain([0]).collect();
                simulation.add_batch(id, &Vec::from_iter((1..=prompts).map(prompt)), stretch * output, forks, priority);
                expected.push(id);
            }
            Operation::Cancel(id) => {
                simulation.scheduler.retain(|job| job.id != id);
                expected.retain(|&other| other != id);
            }
            Operation::ResetCache => simulation.scheduler.reset_cache(),
            Operation::Steps(count) => (0..count).for_each(|_| simulation.step()),
        }
    }
    simulation.drain();
    assert!(expected.iter().all(|id| simulation.finished.contains(id)));
}

#[test]
fn choices_share_one_prefill_and_generated_pages_are_reused() {
    let mut simulation = Simulation::new(capacity(8, 512, 32, 0));
    simulation.add(0, vec![0; 50], 20, 3, 0);
    simulation.drain();
    assert_eq!(simulation.computed, 50 + 4 * 19);
    simulation.computed = 0;
    simulation.add(1, vec![0; 70], 1, 0, 0);
    simulation.drain();
    assert_eq!(simulation.computed, 70 - 64);
}

#[test]
fn a_recurrent_prompt_that_is_cancelled_again_and_again_still_gets_further() {
    let mut simulation = Simulation { checkpoints_chunks: true, ..Simulation::new(capacity(8, 100, 32, 4)) };
    for cached in [0, 96, 192, 288] {
        simulation.add(0, vec![0; 900], 1, 0, 0);
        simulation.step();
        assert_eq!(simulation.scheduler.queue[0].num_cached_tokens, Some(cached));
        simulation.scheduler.retain(|_| false);
    }
}

#[test]
fn a_long_prompt_does_not_stall_decoding() {
    let mut simulation = Simulation::new(capacity(8, 16, 32, 0));
    simulation.add(0, vec![1; 4], 50, 0, 0);
    simulation.step();
    simulation.add(1, vec![2; 200], 1, 0, -1);
    let (plan, _) = simulation.scheduler.schedule(|_| usize::MAX);
    assert_eq!(plan.spans.iter().map(|span| span.rows.len()).collect::<Vec<_>>(), [15, 1]);
    let (plan, _) = simulation.scheduler.schedule(|_| 4);
    assert_eq!(plan.spans.iter().map(|span| span.rows.len()).collect::<Vec<_>>(), [4, 1]);
}

#[test]
fn labels_count_as_prefill_and_take_no_state_for_their_drafts() {
    let mut simulation = Simulation { scores_labels: true, ..Simulation::new(capacity(8, 512, 32, 8)) };
    simulation.add(1, vec![1; 4], 50, 0, 0);
    simulation.add_batch(2, &[vec![2], vec![3], vec![4]], 20, 0, 0);
    simulation.step();
    let (plan, _) = simulation.scheduler.schedule(|streams| 20 * streams);
    assert_eq!(plan.tokens.len(), 1 + 20 / 2);
    assert!(plan.spans.iter().all(|span| span.recurrence.saves.len() == 1));
}

#[test]
fn a_sequence_does_not_start_behind_one_that_waits_for_an_adapters_slot() {
    let mut simulation = Simulation { has_adapters: true, ..Simulation::new(capacity(8, 16, 32, 0)) };
    // There is one slot. The ids 1 and 5 have the same adapter, and 8 has none.
    [1, 2, 5, 8].into_iter().for_each(|id| simulation.add(id, vec![1], 3, 0, 0));
    simulation.drain();
    simulation.finished[..2].sort_unstable();
    assert_eq!(simulation.finished, [1, 8, 2, 5]);
}

#[test]
fn a_lower_priority_runs_first_but_cannot_starve_the_others() {
    let mut simulation = Simulation::new(capacity(1, 16, 4, 0));
    simulation.add(0, vec![1], 1, 0, 9);
    for id in 1..=MAX_OVERTAKES + 1 {
        simulation.add(id, vec![1], 1, 0, 0);
        simulation.step();
    }
    assert_eq!(simulation.finished, (1..=MAX_OVERTAKES).chain([0]).collect::<Vec<_>>());
}

#[test]
fn a_client_takes_turns_with_a_batch_and_neither_starves() {
    let mut simulation = Simulation::new(capacity(1, 16, 4, 0));
    simulation.add_batch(0, &vec![vec![1]; 1000], 1, 0, 0);
    for _ in 0..400 {
        simulation.add(1, vec![1], 1, 0, 0);
        let before = simulation.finished.len();
        while simulation.finished[before..].last() != Some(&1) {
            simulation.step();
        }
        assert_eq!(simulation.finished[before..], [0, 0, 1]);
    }
}

#[test]
fn a_short_prompt_gets_its_token_beside_a_long_one_and_beside_many_choices() {
    let mut simulation = Simulation::new(capacity(8, 16, 200, 0));
    simulation.add_batch(0, &[vec![1; 900], vec![2; 900]], 1, 0, 0);
    simulation.add_batch(1, &vec![vec![3]; 9], 20, 7, 0);
    (0..3).for_each(|_| simulation.step());
    simulation.add(2, vec![4; 5], 1, 0, 0);
    (0..2).for_each(|_| simulation.step());
    assert_eq!(simulation.finished, [2]);
}

#[test]
fn a_short_prompt_is_not_held_up_by_a_batch_of_shorter_ones() {
    let mut simulation = Simulation::new(capacity(64, 16, 200, 0));
    simulation.add(0, vec![1; 900], 1, 0, 0);
    simulation.add_batch(1, &vec![vec![3]; 1000], 1, 0, 0);
    simulation.add(2, vec![4; 5], 1, 0, 0);
    simulation.step();
    assert!(simulation.finished.contains(&2));
}

fn prompt(runs: &[(u32, usize)]) -> Vec<u32> {
    runs.iter().flat_map(|&(token, count)| vec![token; count]).collect()
}

#[test]
fn prompts_that_arrive_together_compute_their_common_prefix_once() {
    for states in [0, 200] {
        let mut simulation = Simulation::new(capacity(64, 512, 400, states));
        let prompts: Vec<_> = (2..42).map(|own| prompt(&[(1, 100), (own, 60)])).collect();
        assert_eq!(simulation.cost(&prompts, 1), 96 + 40 * (160 - 96));
    }
}

#[test]
fn a_recurrent_model_resumes_near_a_prompts_end_in_an_output_and_where_prompts_part() {
    let mut simulation = Simulation::new(capacity(4, 512, 100, 8));
    assert_eq!(simulation.cost(&[prompt(&[(1, 200)])], 100), 200 + 99);
    // The output's last full page ends at 288, and the page before the generation prompt at 160.
    assert_eq!(simulation.cost(&[prompt(&[(1, 200), (0, 100), (2, 5)])], 1), 305 - 288);
    assert_eq!(simulation.cost(&[prompt(&[(1, 190), (3, 30)])], 1), 220 - 160);
    // The first prompt that diverges at position 70 finds no state there, and saves one for the next.
    assert_eq!(simulation.cost(&[prompt(&[(1, 70), (4, 90)])], 1), 160);
    assert_eq!(simulation.cost(&[prompt(&[(1, 70), (5, 90)])], 1), 160 - 64);
}

#[test]
fn a_sliding_window_hits_the_prefix_cache_after_its_early_pages_were_evicted() {
    let mut simulation = Simulation::with_windows(capacity(4, 32, 8, 0), &[Window::Sliding(40)]);
    assert_eq!(simulation.cost(&[prompt(&[(1, 900)])], 1), 900);
    assert_eq!(simulation.cost(&[prompt(&[(1, 900), (2, 20)])], 1), 920 - 896);
    // A prompt that diverges early needs pages that eight pages of cache no longer have.
    assert_eq!(simulation.cost(&[prompt(&[(1, 100), (2, 20)])], 1), 120);
    // In a larger cache they are still there.
    let mut simulation = Simulation::with_windows(capacity(4, 32, 40, 0), &[Window::Full, Window::Sliding(40)]);
    simulation.cost(&[prompt(&[(1, 900)])], 1);
    assert_eq!(simulation.cost(&[prompt(&[(1, 100), (2, 20)])], 1), 120 - 96);
}

#[test]
fn with_only_sliding_windows_a_sequence_touches_no_more_pages_as_it_grows() {
    let touched = |length: usize| {
        let (capacity, mut pages) = (capacity(4, 64, 1000, 0), FxHashSet::default());
        let mut scheduler = Scheduler::new(Capacity { context: length, ..capacity }, &[Window::Sliding(1024)], 0, 0);
        scheduler.add(vec![Sequence::new((0..length as u32).collect(), length - 1, None, 0, ())]);
        for _ in 0..length / 64 {
            let (plan, batch) = scheduler.schedule(|_| usize::MAX);
            pages.extend(plan.slots(0).map(|slot| slot / PAGE_TOKENS));
            scheduler.commit(&batch[0], batch[0].positions.end, &[]);
        }
        pages.len()
    };
    // Two windows are 64 pages, and a step writes two more.
    assert_eq!([2, 3, 10].map(|windows| touched(windows * 1024)), [64, 66, 66]);
}

#[test]
fn a_windowed_prefill_takes_smaller_chunks_before_it_preempts() {
    // The long prompt's window takes 5 pages, and a whole chunk would take 8 more. The short one takes 4.
    let mut simulation = Simulation::with_windows(capacity(4, 256, 13, 0), &[Window::Sliding(129)]);
    simulation.add(0, prompt(&[(1, 1000)]), 1, 0, 0);
    simulation.add(1, prompt(&[(2, 100)]), 20, 0, 0);
    simulation.drain();
    assert_eq!((simulation.scheduler.preemptions, simulation.computed), (0, 1000 + 100 + 19));
}

#[test]
fn the_disk_gives_back_pages_windows_and_states_after_a_reset() {
    for (windows, states, cost) in
        [(&[Window::Full][..], 0, 8), (&[Window::Full, Window::Sliding(40)], 0, 8), (&[Window::Full], 4, 40)]
    {
        let mut simulation = Simulation::with_windows(capacity(4, 64, 12, states), windows);
        simulation.connector = Some(Connector::attach(&mut simulation.scheduler, 1, 0.0));
        assert_eq!(simulation.cost(&[prompt(&[(1, 200)])], 1), 200);
        simulation.step();
        simulation.scheduler.reset_cache();
        assert_eq!(simulation.cost(&[prompt(&[(1, 200)])], 1), cost);
    }
}

#[test]
fn a_hold_has_its_state_when_states_are_scarce_and_only_prompts_for_other_holds_wait_for_it() {
    let mut simulation = Simulation::new(capacity(4, 512, 100, 4));
    let _connector = Connector::<()>::attach(&mut simulation.scheduler, 1, 0.0);
    for id in 0..3 {
        simulation.add(0, prompt(&[(id + 1, 200)]), 1, 0, 0);
        let sequence = simulation.scheduler.queue.last_mut().unwrap();
        sequence.transfer.lease = Some(("request".into(), id as usize));
        sequence.checkpoint_shared_prefix(199);
    }
    (0..5).for_each(|_| simulation.step());
    let leases = &simulation.scheduler.leases;
    assert!(leases.iter().all(|lease| matches!(lease.slots[..], [_, _, _, _, _, _, CacheSlot::State(_)])));
    assert_eq!((leases.len(), simulation.scheduler.queue.len(), simulation.scheduler.preemptions), (2, 1, 0));
    simulation.add(2, prompt(&[(9, 5)]), 1, 0, 0);
    simulation.step();
    assert_eq!(simulation.finished, [0, 0, 2]);
}
