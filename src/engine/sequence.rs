//! What the scheduler knows of a sequence: its tokens, its pages, its recurrent states and its place in the queue.

use std::sync::Arc;

use crate::backend::{PAGE_TOKENS, PageId, StateId};
use crate::sampling::push_token;

/// A chat's next turn parts from this one inside the generation prompt, which is shorter than this.
const GENERATION_PROMPT_TOKENS: usize = 16;

pub struct Sequence<T> {
    pub tokens: Vec<u32>,
    /// Guesses at the tokens that follow, for the next step to verify.
    pub drafts: Vec<u32>,
    /// How many of the tokens are in the cache.
    pub num_computed_tokens: usize,
    /// The first position whose logits are still needed.
    pub logits_start: usize,
    /// None while it waits; otherwise enough for all its tokens as of the last plan.
    pub pages: Vec<PageId>,
    pub recurrent: RecurrentStates,
    pub salt: Option<Arc<str>>,
    pub entry: QueueEntry,
    /// How many tokens the cache supplied when it first ran.
    pub num_cached_tokens: Option<usize>,
    pub state: T,
}

/// What the scheduler notes about a sequence.
#[derive(Clone, Copy, Default)]
pub struct QueueEntry {
    pub id: u64,
    pub priority: i64,
    pub overtakes: usize,
    /// Orders equal priorities. A client's choices have successive turns, so clients alternate.
    pub turn: u64,
    /// How many choices will fork from it, beside its own.
    pub forks: usize,
    /// The serial of a sequence ahead, and how many of this one's tokens it is about to compute.
    pub leader: Option<(u64, usize)>,
    /// A waiting sequence is left out of plans. It keeps its pages unless it is preempted.
    pub wait: Option<Wait>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    /// Its next token is being sampled in the background. That is brief, so it still counts against `--max-num-seqs`.
    Sampler,
    /// The request's caller will wake or abort it.
    Caller,
}

#[derive(Clone, Default)]
pub struct RecurrentStates {
    /// The state after the computed tokens.
    pub current: Option<StateId>,
    /// The states that the planned step writes, by the tokens that they will have seen. It holds each, even `current`.
    pub planned: Vec<(usize, StateId)>,
    /// The positions at which states are worth keeping.
    checkpoints: Vec<usize>,
    pub prompt_length: usize,
    /// Each state that is kept in the output replaces the last.
    pub last_in_output: Option<u64>,
}

impl RecurrentStates {
    pub fn is_checkpoint(&self, position: usize) -> bool {
        position.is_multiple_of(PAGE_TOKENS) && (position >= self.prompt_length || self.checkpoints.contains(&position))
    }
}

fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

impl<T> Sequence<T> {
    pub fn new(tokens: Vec<u32>, logits_start: usize, salt: Option<Arc<str>>, priority: i64, state: T) -> Self {
        assert!(logits_start < tokens.len());
        let checkpoints = vec![page_start(tokens.len().saturating_sub(GENERATION_PROMPT_TOKENS))];
        Self {
            recurrent: RecurrentStates { checkpoints, prompt_length: tokens.len(), ..RecurrentStates::default() },
            tokens,
            drafts: Vec::new(),
            num_computed_tokens: 0,
            logits_start,
            pages: Vec::new(),
            salt,
            entry: QueueEntry { priority, ..QueueEntry::default() },
            num_cached_tokens: None,
            state,
        }
    }

    /// Notes that other prompts start with so many of its tokens.
    pub fn checkpoint_shared_prefix(&mut self, length: usize) {
        if !self.recurrent.checkpoints.contains(&page_start(length)) {
            self.recurrent.checkpoints.push(page_start(length));
        }
    }

    /// Adds tokens that were sampled after its last one. Only the logits after the last of them are wanted.
    pub fn extend(&mut self, tokens: &[u32]) {
        tokens.iter().for_each(|&token| push_token(&mut self.tokens, token));
        self.logits_start = self.tokens.len() - 1;
    }

    /// The tokens that it must compute before it gets a new one.
    pub fn num_uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.num_computed_tokens
    }

    /// How much of a step's budget each of its tokens takes. One that is scored needs a whole row of logits too.
    pub fn budget_per_token(&self) -> usize {
        1 + usize::from(self.logits_start + 1 < self.tokens.len())
    }

    pub fn is_decoding(&self) -> bool {
        !self.pages.is_empty() && self.num_uncomputed_tokens() == 1
    }

    /// The tokens, in whole pages, that it could take from `other` once that is computed.
    pub fn common_prefix_tokens(&self, other: &Self) -> usize {
        let pairs =
            self.tokens[..self.logits_start].as_chunks::<PAGE_TOKENS>().0.iter().zip(other.tokens.as_chunks().0);
        PAGE_TOKENS * pairs.take_while(|(own, theirs)| self.salt == other.salt && own == theirs).count()
    }
}
