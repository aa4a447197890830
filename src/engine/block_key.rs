//! How a cached page or recurrent state is identified, in the engine and outside it. Either is a *block*.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::page_hash::PageHash;
use crate::backend::ThreadPool;
use crate::model::ModelRunner;

/// A block's key in the prefix cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockKey {
    /// The page of the group of layers with this index.
    Page(usize, PageHash),
    /// The recurrent state after the page.
    State(PageHash),
}

/// Names hash this text, and servers send it to each other.
impl fmt::Display for BlockKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Page(group, hash) => write!(out, "{group}-{}", hex::encode(hash)),
            Self::State(hash) => write!(out, "state-{}", hex::encode(hash)),
        }
    }
}

impl FromStr for BlockKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, hash) = text.split_once('-').context("a key has a hyphen")?;
        let hash = hex::FromHex::from_hex(hash)?;
        Ok(if kind == "state" { Self::State(hash) } else { Self::Page(kind.parse()?, hash) })
    }
}

/// Identifies a block's bytes on any server: its key, within a [`Namespace`].
pub type BlockName = [u8; 32];

/// A name starts with this many bytes of its namespace, so that the files of one model can be found.
const PREFIX_BYTES: usize = 4;

/// A hash of all that decides a block's bytes, besides its key: the weights, the config, the arithmetic and the layout.
#[derive(Clone, Copy, PartialEq)]
pub struct Namespace(pub [u8; 32]);

impl Namespace {
    pub fn new(fingerprint: &str, model: &dyn ModelRunner, pool: &ThreadPool) -> Self {
        match model.digest(pool) {
            Ok(digest) => Self(Sha256::new_with_prefix(digest).chain_update(fingerprint).finalize().into()),
            Err(error) => {
                tracing::warn!("cannot hash the weights, so no other process can use their pages: {error:#}");
                Self(rand::random())
            }
        }
    }

    pub fn name(&self, key: BlockKey) -> BlockName {
        let mut name: BlockName = Sha256::new_with_prefix(self.0).chain_update(key.to_string()).finalize().into();
        name[..PREFIX_BYTES].copy_from_slice(&self.0[..PREFIX_BYTES]);
        name
    }

    /// Whether the name is probably from this namespace.
    pub fn has(&self, name: &BlockName) -> bool {
        name.starts_with(&self.0[..PREFIX_BYTES])
    }
}
