//! The keys of the prefix cache: a chained hash of each full page's tokens.
//!
//! A page can be found without the pages before it, which a sliding window may have released long ago. The hash is
//! SHA-256, so no client can make two prefixes collide.

use sha2::{Digest, Sha256};

use crate::backend::{LoraDigest, PAGE_TOKENS};

/// Identifies a page's tokens, all tokens before them, and the sequence's salt, adapter and API key.
pub type PageHash = [u8; 32];

/// The hashes of a sequence's first pages. They are computed when they are first needed.
#[derive(Clone)]
pub struct PageHashes {
    root: PageHash,
    pages: Vec<PageHash>,
}

impl PageHashes {
    /// Sequences with different salts share nothing.
    pub fn new(salt: Option<&str>) -> Self {
        // The first byte keeps a salt from having the same hash as a page.
        let root = salt.map_or([0; 32], |salt| Sha256::new().chain_update([0]).chain_update(salt).finalize().into());
        Self { root, pages: Vec::new() }
    }

    /// Keeps sequences with different adapter weights from sharing pages. Call it before any hash is computed.
    pub fn add_adapter(&mut self, digest: &LoraDigest) {
        self.root = Sha256::new().chain_update([2]).chain_update(self.root).chain_update(digest).finalize().into();
    }

    /// Keeps the clients of different API keys from sharing pages. Call it before any hash is computed.
    pub fn add_scope(&mut self, scope: &[u8; 32]) {
        self.root = Sha256::new().chain_update([3]).chain_update(self.root).chain_update(scope).finalize().into();
    }

    pub fn has_same_root(&self, other: &Self) -> bool {
        self.root == other.root
    }

    /// The hash of the page with this index. `tokens` are the sequence's, and must fill that page.
    pub fn get(&mut self, tokens: &[u32], index: usize) -> PageHash {
        while self.pages.len() <= index {
            let page = &tokens[self.pages.len() * PAGE_TOKENS..][..PAGE_TOKENS];
            let chain = Sha256::new().chain_update([1]).chain_update(self.pages.last().unwrap_or(&self.root));
            self.pages.push(chain.chain_update(bytemuck::cast_slice::<_, u8>(page)).finalize().into());
        }
        self.pages[index]
    }
}
