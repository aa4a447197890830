//! The order of the queue: by priority, and within a priority by turn. Turns are the start tags of start-time fair
//! queueing.

use std::cmp::Ordering;
use std::ops::Range;

use super::Scheduler;
use crate::engine::sequence::{Sequence, Wait};

/// Once this many later sequences have overtaken a sequence by priority, no more can. This prevents starvation.
pub(super) const MAX_OVERTAKES: usize = 256;
/// A new sequence looks for a common prefix in this many of the prompts ahead of it.
const LEADER_CANDIDATES: usize = 16;

impl<T> Scheduler<T> {
    /// Queues one client's sequences. A lower priority value goes first, and clients with equal priority alternate.
    /// Each sequence must fit in the cache on its own, up to its last token.
    pub fn add(&mut self, mut sequences: Vec<Sequence<T>>) {
        sequences.sort_by_key(|sequence| sequence.entry.priority);
        let earlier_arrivals = self.arrivals;
        for equals in sequences.chunk_by_mut(|a, b| a.entry.priority == b.entry.priority) {
            let head = self.queue.iter().find(|ahead| ahead.entry.priority == equals[0].entry.priority);
            // New sequences start at the head's turn + 1, or else a steady flow of them would starve all later turns.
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

    /// Queues a sequence ahead of all others, however long they have waited.
    pub fn add_to_front(&mut self, mut sequence: Sequence<T>) {
        self.arrivals += 1;
        sequence.entry.id = self.arrivals;
        self.queue.insert(0, sequence);
    }

    /// Merges the sorted `arrivals` into `part` of the queue, starting from the back. Returns the index of the first
    /// one.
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

    /// Picks as a new sequence's leader the prompt ahead of it with the longest common prefix. The sequence waits until
    /// its leader has computed that prefix, and then takes it from the prefix cache.
    fn choose_leader(&mut self, index: usize) {
        let (ahead, [sequence, ..]) = self.queue.split_at_mut(index) else { return };
        let prompts = ahead.iter_mut().rev().filter(|ahead| !ahead.is_decoding());
        let sharing = prompts.take(LEADER_CANDIDATES).map(|ahead| (sequence.common_prefix_tokens(ahead), ahead));
        // On a tie, `max_by_key` takes the last candidate, which is the one nearest to the front.
        let best =
            sharing.filter(|(shared, ahead)| *shared > ahead.num_computed_tokens).max_by_key(|(shared, _)| *shared);
        if let Some((shared, leader)) = best {
            leader.checkpoint_shared_prefix(shared);
            sequence.entry.leader = Some((leader.entry.id, shared));
        }
    }

    /// Forks the sequence at `index`. Each child shares its tokens and pages, adds one token, and is queued behind it.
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

    /// Makes a sequence wait for its caller. It moves behind all sequences of its priority, so that those can preempt
    /// it: the caller may need their results first.
    pub fn park(&mut self, index: usize) {
        let priority = self.queue[index].entry.priority;
        let last = self.queue.iter().rposition(|other| other.entry.priority == priority).expect("it is there itself");
        let turn = self.queue[last].entry.turn;
        self.queue[index..=last].rotate_left(1);
        (self.queue[last].entry.wait, self.queue[last].entry.turn) = (Some(Wait::Caller), turn);
    }
}
