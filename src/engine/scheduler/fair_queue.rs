//! Where sequences stand in the queue: by priority, and among equals by turns, which is start-time fair queueing.

use std::cmp::Ordering;
use std::ops::Range;

use super::Scheduler;
use crate::engine::sequence::{Sequence, Wait};

/// After so many arrivals have gone ahead of a sequence by priority, no more do.
pub(super) const MAX_OVERTAKES: usize = 256;
/// An arrival looks for its prefix in so many of the prompts ahead of it.
const LEADER_CANDIDATES: usize = 16;

impl<T> Scheduler<T> {
    /// Queues one client's sequences. A lower priority goes first, and among equals the clients alternate. Each
    /// sequence must fit the cache on its own, up to its last token.
    pub fn add(&mut self, mut sequences: Vec<Sequence<T>>) {
        sequences.sort_by_key(|sequence| sequence.entry.priority);
        let earlier_arrivals = self.arrivals;
        for equals in sequences.chunk_by_mut(|a, b| a.entry.priority == b.entry.priority) {
            let head = self.queue.iter().find(|ahead| ahead.entry.priority == equals[0].entry.priority);
            // Nobody gets the head's own turn, or a stream of arrivals could hold all later turns back.
            let mut turn = head.map_or(0, |head| head.entry.turn + 1);
            for Sequence { entry, .. } in equals {
                self.arrivals += 1;
                (entry.id, entry.turn) = (self.arrivals, turn);
                turn += 1 + entry.forks as u64;
            }
        }
        let first = self.merge(0..self.queue.len(), sequences);
        for index in first..self.queue.len() {
            if self.queue[index].entry.id > earlier_arrivals {
                self.choose_leader(index);
            }
        }
    }

    /// Queues a sequence ahead of all others, whatever they have waited.
    pub fn add_to_front(&mut self, mut sequence: Sequence<T>) {
        self.arrivals += 1;
        sequence.entry.id = self.arrivals;
        self.queue.insert(0, sequence);
    }

    /// Merges sorted `arrivals` into a part of the queue, from its back. Returns the place of the first.
    fn merge(&mut self, part: Range<usize>, mut arrivals: Vec<Sequence<T>>) -> usize {
        let mut reversed: Vec<_> = self.queue.drain(part.end..).rev().collect();
        while let Some(&Sequence { entry, .. }) = arrivals.last() {
            let (count, may_pass) = (arrivals.len(), self.queue.len() > part.start);
            let passed = self.queue.pop_if(|Sequence { entry: ahead, .. }| match ahead.priority.cmp(&entry.priority) {
                Ordering::Greater if may_pass && ahead.overtakes + count <= MAX_OVERTAKES => {
                    ahead.overtakes += count;
                    true
                }
                Ordering::Equal => may_pass && ahead.turn > entry.turn,
                _ => false,
            });
            reversed.extend(passed.or_else(|| arrivals.pop()));
        }
        let first = self.queue.len();
        self.queue.extend(reversed.into_iter().rev());
        first
    }

    /// Lets a new sequence wait for the prompt ahead of it with which it shares the most.
    fn choose_leader(&mut self, index: usize) {
        let (ahead, [sequence, ..]) = self.queue.split_at_mut(index) else { return };
        let prompts = ahead.iter_mut().rev().filter(|ahead| !ahead.is_decoding());
        let sharing = prompts.take(LEADER_CANDIDATES).map(|ahead| (sequence.common_prefix_tokens(ahead), ahead));
        // Of equals this takes the last, which is the furthest ahead.
        let best =
            sharing.filter(|(shared, ahead)| *shared > ahead.num_computed_tokens).max_by_key(|(shared, _)| *shared);
        if let Some((shared, leader)) = best {
            leader.checkpoint_shared_prefix(shared);
            sequence.entry.leader = Some((leader.entry.id, shared));
        }
    }

    /// Puts sequences behind the one at `index`, each with that one's tokens and pages and then a token of its own.
    pub fn fork(&mut self, index: usize, children: impl IntoIterator<Item = (u32, T)>) {
        self.queue[index].entry.forks = 0;
        let fork = |((token, state), later): ((u32, T), u64)| {
            let mut child = self.cache.fork(&self.queue[index], token, state);
            self.arrivals += 1;
            (child.entry.id, child.entry.turn) = (self.arrivals, child.entry.turn + later);
            child
        };
        let children: Vec<_> = children.into_iter().zip(1..).map(fork).collect();
        if let Some(priority) = children.first().map(|child| child.entry.priority) {
            let equals = self.queue[index..].iter().take_while(|later| later.entry.priority == priority).count();
            self.merge(index + 1..index + equals, children);
        }
    }

    /// Keeps a sequence out of plans until its `is_parked` is cleared. It moves behind its equals, for which it may
    /// wait.
    pub fn park(&mut self, index: usize) {
        let priority = self.queue[index].entry.priority;
        let last = self.queue.iter().rposition(|other| other.entry.priority == priority).expect("it is there itself");
        let turn = self.queue[last].entry.turn;
        self.queue[index..=last].rotate_left(1);
        (self.queue[last].entry.wait, self.queue[last].entry.turn) = (Some(Wait::Caller), turn);
    }
}
