//! The scheduler against a cache in which each slot remembers the whole prefix that it was computed from.

use proptest::prelude::*;

use super::*;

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

struct World {
    scheduler: Scheduler<Job>,
    limits: Capacity,
    slots: Vec<Option<Content>>,
    computed: usize,
    finished: Vec<usize>,
}

impl World {
    fn new(limits: Capacity) -> Self {
        let slots = vec![None; limits.pages * PAGE_TOKENS];
        Self { scheduler: Scheduler::new(limits), limits, slots, computed: 0, finished: Vec::new() }
    }

    fn add(&mut self, id: usize, prompt: Vec<u32>, output: usize, forks: usize, priority: i64) {
        let next_wanted = if id % 5 == 4 { 0 } else { prompt.len() - 1 };
        let salt = (id % 7 == 6).then(|| "salt".into());
        let job =
            Job { id, final_length: prompt.len() + output, forks, salt: salt.clone(), next_wanted, is_done: false };
        self.scheduler.add(Sequence::new(prompt, next_wanted, salt, priority, job));
    }

    fn step(&mut self) {
        let (plan, shares) = self.scheduler.plan();
        assert_eq!(plan.tokens.is_empty(), self.scheduler.is_idle());
        assert!(plan.tokens.len() <= self.limits.tokens && plan.spans.len() <= self.limits.sequences);
        assert_eq!(plan.wanted.len(), shares.iter().map(|share| share.wanted.len()).sum::<usize>());
        self.computed += plan.tokens.len();
        for (order, copy) in plan.copies.iter().enumerate() {
            assert!(plan.copies[..order].iter().all(|earlier| earlier.to != copy.from));
            for offset in 0..PAGE_TOKENS {
                self.slots[copy.to as usize * PAGE_TOKENS + offset] =
                    self.slots[copy.from as usize * PAGE_TOKENS + offset].clone();
            }
        }
        for is_writing in [true, false] {
            for (span, share) in plan.spans.iter().zip(&shares) {
                let sequence = &self.scheduler.queue[share.index];
                assert_eq!(plan.tokens[span.rows.clone()], sequence.tokens[span.positions()]);
                for position in if is_writing { span.positions() } else { 0..span.positions().end } {
                    let slot = &mut self.slots
                        [span.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS];
                    let content = Some((sequence.state.salt.clone(), sequence.tokens[..=position].to_vec()));
                    if is_writing { *slot = content } else { assert_eq!(*slot, content) }
                }
            }
        }
        self.scheduler.commit(&shares);
        for share in shares.iter().rev().filter(|share| !share.wanted.is_empty()) {
            self.consume(share);
        }
        self.scheduler.retain(|job| !job.is_done);
        self.check_holders();
    }

    fn consume(&mut self, share: &Share) {
        let sequence = &mut self.scheduler.queue[share.index];
        assert_eq!(share.wanted.start, sequence.state.next_wanted, "each row is delivered once, in order");
        sequence.state.next_wanted = share.wanted.end;
        if share.wanted.end < sequence.tokens.len() {
            return;
        }
        let forks = std::mem::take(&mut sequence.state.forks);
        sequence.push(0);
        sequence.state.is_done = sequence.tokens.len() == sequence.state.final_length;
        let job = sequence.state.clone();
        self.finished.extend(job.is_done.then_some(job.id));
        (1..=forks).for_each(|token| self.scheduler.fork(share.index, token as u32, job.clone()));
    }

    fn check_holders(&self) {
        let mut held: Vec<_> = self.scheduler.queue.iter().flat_map(|sequence| sequence.pages.clone()).collect();
        held.sort_unstable();
        held.chunk_by(|a, b| a == b).for_each(|run| assert_eq!(self.scheduler.pages.holders(run[0]), run.len()));
        held.dedup();
        assert_eq!(self.scheduler.pages.available(), self.limits.pages - held.len());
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
    Add { branch: usize, length: usize, output: usize, forks: usize, priority: i64 },
    Cancel(usize),
    ForgetCache,
    Steps(usize),
}

fn operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        6 => (0..4usize, 1..90usize, 1..38usize, 0..3usize, -1..2i64)
            .prop_map(|(branch, length, output, forks, priority)| Operation::Add { branch, length, output, forks, priority }),
        2 => (0..30usize).prop_map(Operation::Cancel),
        1 => Just(Operation::ForgetCache),
        6 => (1..20usize).prop_map(Operation::Steps),
    ]
}

proptest! {
    #![proptest_config(crate::testing::cases(150))]

    #[test]
    fn every_span_reads_its_own_prefix_and_everything_finishes(
        sequences in 1..8usize, tokens in 1..70usize, pages in 4..14usize, operations in prop::collection::vec(operation(), 1..30)
    ) {
        let mut world = World::new(Capacity { sequences, tokens, pages, context: 1024 });
        let mut expected = Vec::new();
        for (id, operation) in operations.into_iter().enumerate() {
            match operation {
                Operation::Add { branch, length, output, forks, priority } => {
                    world.add(id, (0..length).map(|at| u32::from(at == branch * 25)).collect(), output, forks, priority);
                    expected.push(id);
                }
                Operation::Cancel(id) => {
                    world.scheduler.retain(|job| job.id != id);
                    expected.retain(|&other| other != id);
                }
                Operation::ForgetCache => world.scheduler.forget_cache(),
                Operation::Steps(count) => (0..count).for_each(|_| world.step()),
            }
        }
        world.drain();
        prop_assert!(expected.iter().all(|id| world.finished.contains(id)));
    }
}

#[test]
fn choices_share_one_prefill_and_generated_pages_are_reused() {
    let mut world = World::new(Capacity { sequences: 8, tokens: 512, pages: 32, context: 1024 });
    world.add(0, vec![0; 50], 20, 3, 0);
    world.drain();
    assert_eq!(world.computed, 50 + 4 * 19);
    world.computed = 0;
    world.add(1, vec![0; 70], 1, 0, 0);
    world.drain();
    assert_eq!(world.computed, 70 - 64);
}

#[test]
fn a_long_prompt_does_not_stall_decoding() {
    let mut world = World::new(Capacity { sequences: 8, tokens: 16, pages: 32, context: 1024 });
    world.add(0, vec![1; 4], 50, 0, 0);
    world.step();
    world.add(1, vec![2; 200], 1, 0, -1);
    let (plan, _) = world.scheduler.plan();
    assert_eq!(plan.spans.iter().map(|span| span.rows.len()).collect::<Vec<_>>(), [15, 1]);
}

#[test]
fn a_lower_priority_runs_first_but_cannot_starve_the_others() {
    let mut world = World::new(Capacity { sequences: 1, tokens: 16, pages: 4, context: 1024 });
    world.add(0, vec![1], 1, 0, 9);
    for id in 1..=MAX_OVERTAKES + 1 {
        world.add(id, vec![1], 1, 0, 0);
        world.step();
    }
    assert_eq!(world.finished, (1..=MAX_OVERTAKES).chain([0]).collect::<Vec<_>>());
}
