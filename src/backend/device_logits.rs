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
pub struct Remote {
    pub row: usize,
    pub width: usize,
    /// It holds NaN or plus infinity.
    pub is_broken: bool,
    /// The best tokens in order, and whether they are all that are finite.
    pub list: Vec<Candidate>,
    pub is_whole: bool,
    pub best: f32,
    /// With `gap = logit - best`, the sums of `e^gap` and of `gap * e^gap`.
    pub exp_sums: (f64, f64),
    /// That of `tempered_mass` and `contenders`.
    pub temperature: f64,
    pub tempered_mass: Option<f64>,
    pub contenders: Option<Contenders>,
    pub named: Vec<Candidate>,
    /// The logits, and what went wrong if they are only zeros.
    pub whole: OnceLock<(Vec<f32>, Option<String>)>,
}

impl Remote {
    pub fn fetch(&self, source: &dyn Download) -> &[f32] {
        let download = || {
            let mut logits = vec![0.0; self.width];
            let fault = source.download(self.row, &mut logits).err().map(|error| format!("{error:#}"));
            (logits, fault)
        };
        &self.whole.get_or_init(download).0
    }

    pub fn reported_logit(&self, id: u32) -> Option<f32> {
        let contenders = self.contenders.iter().flat_map(|contenders| &contenders.candidates);
        let mut reported = self.named.iter().chain(contenders).chain(&self.list);
        reported.find(|candidate| candidate.id == id).map(|candidate| candidate.logit)
    }
}
