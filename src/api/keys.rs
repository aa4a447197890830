//! A set of secret keys.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use crate::fields::read_text;

/// The keys are stored as digests, so that the time of a comparison does not reveal even a key's length.
#[derive(Clone, Default)]
pub struct Keys(Vec<[u8; 32]>);

impl Keys {
    /// `source` tells the operator where the key was set. No error message contains the key.
    pub fn add(&mut self, key: &str, source: &str) -> Result<()> {
        ensure!(!key.is_empty(), "{source} must not be empty");
        ensure!(
            key.trim() == key && key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()),
            "{source} must fit a header: ASCII, with no line end and no space around it"
        );
        let digest = Sha256::digest(key).into();
        if !self.0.contains(&digest) {
            self.0.push(digest);
        }
        Ok(())
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let text = read_text(path).with_context(|| format!("cannot read {}; check --api-key-file", path.display()))?;
        let lines = (1..).zip(text.lines().map(str::trim));
        let keys: Vec<_> = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).collect();
        ensure!(!keys.is_empty(), "{} has no key; give --api-key-file one key on each line", path.display());
        for (number, key) in keys {
            self.add(key, &format!("line {number} of --api-key-file {}", path.display()))?;
        }
        Ok(())
    }

    /// Identifies a key in every process that has it, unlike its index.
    pub fn digest(&self, index: usize) -> [u8; 32] {
        self.0[index]
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        other.0.iter().any(|digest| self.0.contains(digest))
    }

    /// Returns the key's index. The search takes constant time.
    pub fn find(&self, given: &str) -> Option<usize> {
        let (given, mut found) = (Sha256::digest(given), u64::MAX);
        for (index, digest) in (0..).zip(&self.0) {
            found.conditional_assign(&index, digest[..].ct_eq(&given[..]));
        }
        (found != u64::MAX).then_some(found as usize)
    }
}
