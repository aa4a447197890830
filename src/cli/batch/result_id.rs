//! The `id` of a result, from which a later run tells what is done: `batch_req_v1_{index}_{request}_{settings}`.

use std::fmt;

use sha2::{Digest, Sha256};

/// It has the version of this format.
pub const PREFIX: &str = "batch_req_v1_";

pub struct ResultId {
    /// The request's place among the input's lines that are not blank, from 1.
    pub index: usize,
    /// The digest of its line.
    pub request: u64,
    /// The digest of the settings that decide answers.
    pub settings: u64,
}

pub fn digest(bytes: &[u8]) -> u64 {
    Sha256::digest(bytes).iter().take(8).fold(0, |digest, &byte| digest << 8 | u64::from(byte))
}

impl ResultId {
    pub fn parse(id: &str) -> Option<Self> {
        let [index, request, settings] = Vec::from_iter(id.strip_prefix(PREFIX)?.split('_')).try_into().ok()?;
        let [request, settings] = [request, settings].map(|digits| u64::from_str_radix(digits, 16).ok());
        Some(Self { index: index.parse().ok().filter(|&index| index > 0)?, request: request?, settings: settings? })
    }
}

impl fmt::Display for ResultId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{PREFIX}{}_{:016x}_{:016x}", self.index, self.request, self.settings)
    }
}
