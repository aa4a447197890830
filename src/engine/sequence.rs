//! What the scheduler knows of a sequence: its tokens, its pages, its recurrent states and its place in the queue.

use std::sync::Arc;

use super::connector_handle::{LeaseId, RemotePrefill};
use super::page_hash::{PageHash, PageHashes};
use super::routes::UnsentRoutes;
use crate::backend::{LoraWeights, PAGE_TOKENS, PageTable, StateId};
use crate::model::CacheSlot;
use crate::sampling::push_token;

/// An upper bound on the length of a chat template's generation prompt. The chat's next turn diverges there, so a state
/// is saved before it.
const GENERATION_PROMPT_TOKENS: usize = 16;

pub struct Sequence<T> {
    pub tokens: Vec<u32>,
    /// The draft tokens that the next step verifies.
    pub drafts: Vec<u32>,
    /// How many of the tokens have their keys and values in the cache.
    pub num_computed_tokens: usize,
    /// The first position whose logits are still needed.
    pub logits_start: usize,
    /// Whether it is for an embedding or a classifier. It then needs hidden states in place of logits.
    pub is_pooled: bool,
    /// Whether its drafts are a label's tokens or a prediction. Its work then counts as prefill, and no recurrent state
    /// is saved to roll them back.
    pub prefills_drafts: bool,
    pub adapter: Option<Arc<LoraWeights>>,
    /// A page table for each group of layers, or none while the sequence is not running. As of the last plan, a table
    /// covers all tokens or, with a sliding window, only those that the plan reads.
    pub page_tables: Vec<PageTable>,
    pub page_hashes: PageHashes,
    pub recurrent: RecurrentStates,
    /// `None` unless the client asked for the routed experts.
    pub routes: Option<UnsentRoutes>,
    pub entry: QueueEntry,
    pub transfer: Transfer,
    /// How many tokens came from the prefix cache when the sequence was first scheduled.
    pub num_cached_tokens: Option<usize>,
    pub state: T,
}

/// What decides a sequence's place in the queue, and whether it can be scheduled.
#[derive(Clone, Copy, Default)]
pub struct QueueEntry {
    pub id: u64,
    pub priority: i64,
    pub overtakes: usize,
    /// The order within a priority. A client's choices get successive turns, so clients alternate.
    pub turn: u64,
    /// How many further choices will fork from the sequence after its prefill.
    pub forks: usize,
    /// The id of an earlier sequence that is computing a prefix of this one, and the length of that prefix.
    pub leader: Option<(u64, usize)>,
    /// While this is set, the sequence is left out of plans. It keeps its pages unless it is preempted.
    pub wait: Option<Wait>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    /// Its next token is being sampled in the background. That is brief, so it still counts against `--max-num-seqs`.
    Sampler,
    /// The request's caller will wake or abort it.
    Caller,
    /// Blocks of its prefix are on their way from the disk or from a prefill server.
    Load,
}

/// A sequence's part in moving blocks between servers, or from the disk.
#[derive(Default)]
pub struct Transfer {
    /// On a prefill server, the name under which the prompt's blocks will be leased.
    pub lease: Option<LeaseId>,
    /// On a decode server, the prompt's blocks that have not been claimed yet.
    pub remote: Option<RemotePrefill>,
    /// The same, while they are being loaded.
    pub claimed: Option<RemotePrefill>,
    /// On a prefill server, the recurrent state for the lease: first an empty one, and then the one that was computed.
    pub kept_state: Option<StateId>,
    /// From the start of a load until the sequence runs, the blocks of its prefix that are there.
    pub slots: Vec<CacheSlot>,
    /// The number of loads since the sequence last ran.
    pub loads: u8,
}

#[derive(Clone, Default)]
pub struct RecurrentStates {
    /// The state after the computed tokens.
    pub current: Option<StateId>,
    /// The states that the planned step writes, each with the number of tokens that it will have seen. The sequence
    /// holds a reference for each entry, even if it is also `current`.
    pub planned: Vec<(usize, StateId)>,
    /// The positions in the prompt at which a state is cached.
    checkpoints: Vec<usize>,
    /// Whether a state is also cached at the last full page of every chunk of the prompt.
    pub checkpoints_chunks: bool,
    pub prompt_length: usize,
    /// The key of the latest state that was cached within the output. The next such state replaces it.
    pub last_in_output: Option<PageHash>,
}

impl RecurrentStates {
    pub fn is_checkpoint(&self, position: usize) -> bool {
        position.is_multiple_of(PAGE_TOKENS) && (position >= self.prompt_length || self.checkpoints.contains(&position))
    }
}

pub fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

impl<T> Sequence<T> {
    pub fn new(tokens: Vec<u32>, logits_start: usize, salt: Option<&str>, priority: i64, state: T) -> Self {
        assert!(logits_start < tokens.len());
        let checkpoints = vec![page_start(tokens.len().saturating_sub(GENERATION_PROMPT_TOKENS))];
        Self {
            recurrent: RecurrentStates { checkpoints, prompt_length: tokens.len(), ..RecurrentStates::default() },
            tokens,
            drafts: Vec::new(),
            num_computed_tokens: 0,
            logits_start,
            is_pooled: false,
            prefills_drafts: false,
            adapter: None,
            page_tables: Vec::new(),
            page_hashes: PageHashes::new(salt),
            routes: None,
            entry: QueueEntry { priority, ..QueueEntry::default() },
            transfer: Transfer::default(),
            num_cached_tokens: None,
            state,
        }
    }

    /// Call this before the sequence is queued.
    pub fn set_adapter(&mut self, adapter: &Arc<LoraWeights>) {
        self.page_hashes.add_adapter(&adapter.digest);
        self.adapter = Some(Arc::clone(adapter));
    }

    /// Asks for a cached state at the end of a prefix that other prompts share.
    pub fn checkpoint_shared_prefix(&mut self, length: usize) {
        if !self.recurrent.checkpoints.contains(&page_start(length)) {
            self.recurrent.checkpoints.push(page_start(length));
        }
    }

    /// Appends sampled tokens. Only the logits after the last of them are needed.
    pub fn extend(&mut self, tokens: &[u32]) {
        tokens.iter().for_each(|&token| push_token(&mut self.tokens, token));
        self.logits_start = self.tokens.len() - 1;
    }

    /// The number of tokens to compute before the next one can be sampled.
    pub fn num_uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.num_computed_tokens
    }

    /// How much of a step's token budget each token takes. A token that is scored counts twice, since it needs a
    /// row of logits too.
    pub fn budget_per_token(&self) -> usize {
        1 + usize::from(self.prefills_drafts || !self.is_pooled && self.logits_start + 1 < self.tokens.len())
    }

    /// The hash of the full page with this index.
    pub fn page_hash(&mut self, index: usize) -> PageHash {
        self.page_hashes.get(&self.tokens, index)
    }

    /// On a prefill server, the length of the prefix that will be leased.
    pub fn leased_tokens(&self) -> Option<usize> {
        self.transfer.lease.as_ref().map(|_| page_start(self.recurrent.prompt_length - 1))
    }

    /// Whether the sequence holds pages.
    pub fn is_running(&self) -> bool {
        !self.page_tables.is_empty()
    }

    /// Whether only its last token is left to compute.
    pub fn is_prefilled(&self) -> bool {
        self.is_running() && self.num_uncomputed_tokens() == 1
    }

    pub fn is_decoding(&self) -> bool {
        self.is_prefilled() && !self.prefills_drafts
    }

    /// The length of the common prefix, in whole pages, that this sequence can reuse once `other` is computed.
    pub fn common_prefix_tokens(&self, other: &Self) -> usize {
        let pairs =
            self.tokens[..self.logits_start].as_chunks::<PAGE_TOKENS>().0.iter().zip(other.tokens.as_chunks().0);
        let has_same_root = self.page_hashes.has_same_root(&other.page_hashes);
        PAGE_TOKENS * pairs.take_while(|(own, theirs)| has_same_root && own == theirs).count()
    }
}
