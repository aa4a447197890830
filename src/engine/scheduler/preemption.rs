//! Preemption by recomputation: a sequence loses its pages, and later computes its tokens again.
//!
//! Only an earlier sequence in the queue preempts a later one, so the first sequence always makes progress. The one
//! exception is a prefill server's new prompt, which waits until earlier prompts' blocks are claimed or have expired.

use super::Scheduler;
use crate::backend::PageCopy;
use crate::engine::kv_cache_manager::KvCacheManager;

impl<T> Scheduler<T> {
    /// Allocates for up to `max_tokens` tokens of the sequence at `index`, and preempts the last running sequences
    /// until some fit. Returns their number.
    pub(super) fn allocate_or_preempt(
        &mut self,
        index: usize,
        max_tokens: usize,
        copies: &mut Vec<PageCopy>,
    ) -> Option<usize> {
        let (sequence, later) = self.queue[index..].split_first_mut().expect("the index is in the queue");
        let mut victims =
            later.iter_mut().rev().filter(|victim| victim.is_running() || !victim.transfer.slots.is_empty());
        loop {
            if let Some(tokens) = self.cache.allocate(sequence, max_tokens, copies) {
                return Some(tokens);
            }
            if !self.leases.is_empty() {
                if sequence.transfer.lease.is_some() && !sequence.is_running() {
                    return None;
                }
                self.cache.release_slots(self.leases.remove(0).slots);
            } else if let Some(victim) = victims.next() {
                self.cache.release(victim);
                self.preemptions += 1;
            } else if !sequence.transfer.slots.is_empty() {
                // Of the blocks that it has loaded, some may be of no use to it.
                self.cache.release_slots(std::mem::take(&mut sequence.transfer.slots));
            } else {
                return None;
            }
        }
    }

    /// Releases the pages of the selected sequences. Their full pages stay in the prefix cache.
    pub fn retract(&mut self, is_selected: impl Fn(&T) -> bool) {
        for sequence in self.queue.iter_mut().filter(|sequence| is_selected(&sequence.state)) {
            self.cache.release(sequence);
        }
    }

    /// Retracts all sequences and empties the prefix cache.
    pub fn reset_cache(&mut self) {
        self.retract(|_| true);
        self.leases.clear();
        let KvCacheManager { windows, routes, .. } = &self.cache;
        self.cache = KvCacheManager::new(windows, self.capacity.pages, self.capacity.states, routes.row_len);
    }
}
