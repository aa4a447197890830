//! A row of logits that stays on its device: what was reported of it, and the way to fetch the rest.

// Only the CUDA back end makes these.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::sync::OnceLock;

use anyhow::Result;

use super::Candidate;

pub trait Download: Sync {
    fn download(&self, row: usize, logits: &mut [f32]) -> Result<()>;
}

/// The tokens that could win the untruncated draw, by `(logit - origin) / temperature + noise` in f32.
#[derive(Clone)]
pub struct Contenders {
    pub candidates: Vec<Candidate>,
    pub origin: f32,
    /// No other known token scores higher.
    pub bound: f32,
}

#[derive(Clone)]
pub struct DeviceLogits {
    pub row: usize,
    pub vocab_size: usize,
    /// It holds NaN or plus infinity.
    pub is_invalid: bool,
    /// The best tokens in order, and whether they are all that are finite.
    pub shortlist: Vec<Candidate>,
    pub is_complete: bool,
    pub max_logit: f32,
    /// With `gap = logit - max_logit`, the sums of `e^gap` and of `gap * e^gap`.
    pub exp_sums: (f64, f64),
    /// That of `tempered_mass` and `contenders`.
    pub temperature: f64,
    pub tempered_mass: Option<f64>,
    pub contenders: Option<Contenders>,
    pub requested: Vec<Candidate>,
    /// The logits, and what went wrong if they are only zeros.
    pub downloaded: OnceLock<(Vec<f32>, Option<String>)>,
}

impl DeviceLogits {
    pub fn fetch(&self, source: &dyn Download) -> &[f32] {
        let download = || {
            let mut logits = vec![0.0; self.vocab_size];
            let error = source.download(self.row, &mut logits).err().map(|error| format!("{error:#}"));
            (logits, error)
        };
        &self.downloaded.get_or_init(download).0
    }

    pub fn known_logit(&self, id: u32) -> Option<f32> {
        let contenders = self.contenders.iter().flat_map(|contenders| &contenders.candidates);
        let mut known = self.requested.iter().chain(contenders).chain(&self.shortlist);
        known.find(|candidate| candidate.id == id).map(|candidate| candidate.logit)
    }
}
