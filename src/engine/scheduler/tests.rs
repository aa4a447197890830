//! Tests the scheduler against a simulated cache, in which each slot and each state records the whole prefix that it
//! was computed from.

use std::sync::Arc;

use proptest::prelude::*;

use super::fair_queue::MAX_OVERTAKES;
use super::*;
use crate::backend::{Recurrence, Span};

fn capacity(sequences: usize, tokens: usize, pages: usize, states: usize) -> Capacity {
    Capacity { sequences, tokens, pages, states, context: 1024 }
}

#[derive(Clone, Debug)]
struct Job {
    id: usize,
    final_length: usize,
    forks: usize,
    salt: Option<Arc<str>>,
    next_wanted: usize,
    is_done: bool,
}

type Content = (Option<Arc<str>>, Vec<u32>);

struct Simulation {
    scheduler: Scheduler<Job>,
    capacity: Capacity,
    slots: Vec<Option<Content>>,
    states: Vec<Option<Content>>,
    speculates: bool,
    prefill_budget: usize,
    computed: usize,
    finished: Vec<usize>,
}

impl Simulation {
    fn new(capacity: Capacity) -> Self {
        let slots = vec![None; capacity.pages * PAGE_TOKENS];
        let (scheduler, states) = (Scheduler::new(capacity, 3), vec![None; capacity.states]);
        Self {
            scheduler,
            capacity,
            slots,
            states,
            speculates: false,
            prefill_budget: usize::MAX,
            computed: 0,
            finished: Vec::new(),
        }
    }

    fn add(&mut self, id: usize, prompt: Vec<u32>, output: usize, forks: usize, priority: i64) {
        self.add_batch(id, &[prompt], output, forks, priority);
    }

    fn add_batch(&mut self, id: usize, prompts: &[Vec<u32>], output: usize, forks: usize, priority: i64) {
        let sequence = |prompt: &Vec<u32>| {
            let next_wanted = if id % 5 == 4 { 0 } else { prompt.len() - 1 };
            let salt = (id % 7 == 6).then(|| "salt".into());
            let job =
                Job { id, final_length: prompt.len() + output, forks, salt: salt.clone(), next_wanted, is_done: false };
            let mut sequence = Sequence::new(prompt.clone(), next_wanted, salt, priority, job);
            sequence.entry.forks = forks;
            sequence
        };
        self.scheduler.add(prompts.iter().map(sequence).collect());
    }

    fn step(&mut self) {
        let (plan, batch) = self.scheduler.schedule(|_| self.prefill_budget);
        assert_eq!(plan.tokens.is_empty(), self.scheduler.is_idle());
        assert!(plan.tokens.len() <= self.capacity.tokens && plan.spans.len() <= self.capacity.sequences);
        assert_eq!(
            plan.logits_rows.len(),
            batch.iter().map(|scheduled| scheduled.logits_positions.len()).sum::<usize>()
        );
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
        for is_writing in [true, false] {
            for (span, scheduled) in plan.spans.iter().zip(&batch) {
                let sequence = &self.scheduler.queue[scheduled.index];
                let (salt, tokens) = (sequence.state.salt.clone(), [&sequence.tokens[..], &sequence.drafts].concat());
                assert_eq!(plan.tokens[span.rows.clone()], tokens[span.positions()]);
                self.compute(span, is_writing, |length| Some((salt.clone(), tokens[..length].to_vec())));
            }
        }
        batch.iter().rev().for_each(|scheduled| self.consume(scheduled));
        self.scheduler.retain(|job| !job.is_done);
        self.check_ref_counts();
    }

    fn compute(&mut self, span: &Span, is_writing: bool, content: impl Fn(usize) -> Option<Content>) {
        for position in if is_writing { span.positions() } else { 0..span.positions().end } {
            let slot =
                &mut self.slots[span.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS];
            if is_writing { *slot = content(position + 1) } else { assert_eq!(*slot, content(position + 1)) }
        }
        if is_writing && self.capacity.states > 0 {
            let Recurrence { from, saves } = &span.recurrence;
            assert_eq!(
                from.map(|id| self.states[id as usize].clone()),
                (span.position > 0).then(|| content(span.position))
            );
            saves.iter().for_each(|&(count, id)| self.states[id as usize] = content(span.position + count));
        }
    }

    /// The simulated model always samples token 0, so drafts are accepted up to the first other token.
    fn consume(&mut self, scheduled: &ScheduledSequence) {
        let drafts = &self.scheduler.queue[scheduled.index].drafts;
        let end = scheduled.positions.end - drafts.iter().skip_while(|&&draft| draft == 0).count();
        self.scheduler.commit(scheduled, end);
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
        let forks = std::mem::take(&mut sequence.state.forks);
        let room = sequence.state.final_length - sequence.tokens.len() - 1;
        sequence.state.is_done = room == 0;
        if self.speculates && forks == 0 {
            sequence.drafts = (1..room.min(5)).map(|nth| u32::from((end + nth * nth).is_multiple_of(4))).collect();
        }
        let job = sequence.state.clone();
        self.finished.extend(job.is_done.then_some(job.id));
        self.scheduler.fork(scheduled.index, (1..=forks as u32).map(|token| (token, job.clone())));
        self.scheduler.queue[scheduled.index].extend(&[0]);
    }

    fn check_ref_counts(&self) {
        let (KvCacheManager { pages, states }, queue) = (&self.scheduler.cache, &self.scheduler.queue);
        let count = |mut held: Vec<u32>, ref_count: &dyn Fn(u32) -> usize| {
            held.sort_unstable();
            held.chunk_by(|a, b| a == b).inspect(|run| assert_eq!(ref_count(run[0]), run.len())).count()
        };
        let held = count(queue.iter().flat_map(|sequence| sequence.pages.clone()).collect(), &|id| pages.ref_count(id));
        assert_eq!(pages.num_available(), self.capacity.pages - held);
        let held =
            count(queue.iter().flat_map(|sequence| sequence.recurrent.current).collect(), &|id| states.ref_count(id));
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
        prefill_budget in 0..80usize, operations in prop::collection::vec(operation(), 1..30)
    ) {
        let mut simulation = Simulation { speculates, prefill_budget, ..Simulation::new(capacity(sequences, tokens, pages, states / 3 * 2 + states / 7)) };
        let mut expected = Vec::new();
        for (id, operation) in operations.into_iter().enumerate() {
            match operation {
                Operation::Add { branch, length, output, forks, priority, prompts } => {
                    let prompt = |own| (0..length / own).map(|at| u32::from(at == branch * 25)).chain([0]).collect();
                    simulation.add_batch(id, &Vec::from_iter((1..=prompts).map(prompt)), output, forks, priority);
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
        prop_assert!(expected.iter().all(|id| simulation.finished.contains(id)));
    }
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
