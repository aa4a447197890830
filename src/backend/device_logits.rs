//! A row of logits that stays on the GPU. The host gets only its reductions, and downloads the row if they are not
//! enough.

// Only the tuned GPU back ends construct these types.
#![cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]

use std::sync::OnceLock;

use anyhow::Result;

use super::Candidate;

/// Copies a full row of logits from the device to the host.
pub trait Download: Sync {
    fn download(&self, row: usize, logits: &mut [f32]) -> Result<()>;
}

/// The tokens that could win Gumbel-max sampling over the whole vocabulary. The device scores each token as
/// `(logit - origin) / temperature + noise`, in f32.
#[derive(Clone)]
pub struct Contenders {
    pub candidates: Vec<Candidate>,
    pub origin: f32,
    /// An upper bound on the score of every other token that can be sampled.
    pub bound: f32,
}

#[derive(Clone)]
pub struct DeviceLogits {
    pub row: usize,
    pub width: usize,
    /// Whether the row contains NaN or plus infinity.
    pub is_invalid: bool,
    /// The top tokens, in rank order.
    pub shortlist: Vec<Candidate>,
    /// Whether `shortlist` has every token with a finite logit.
    pub is_complete: bool,
    pub max_logit: f32,
    /// With `gap = logit - max_logit`, the sums of `e^gap` and of `gap * e^gap`.
    pub exp_sums: (f64, f64),
    /// The temperature at which `tempered_mass` and `contenders` were computed.
    pub temperature: f64,
    /// The softmax denominator at `temperature`, relative to `max_logit`, if the hints asked for it.
    pub tempered_mass: Option<f64>,
    pub contenders: Option<Contenders>,
    /// The logits of the ids that the hints listed.
    pub requested: Vec<Candidate>,
    /// The full row, once it has been downloaded. After a failure, the row is meaningless and the string is the error.
    pub downloaded: OnceLock<(Vec<f32>, Option<String>)>,
}

impl DeviceLogits {
    /// Returns the full row. Only the first call downloads it.
    pub fn fetch(&self, source: &dyn Download) -> &[f32] {
        let download = || {
            let mut logits = vec![0.0; self.width];
            let error = source.download(self.row, &mut logits).err().map(|error| format!("{error:#}"));
            (logits, error)
        };
        &self.downloaded.get_or_init(download).0
    }

    /// The logit of `id`, if it came to the host with the reductions.
    pub fn known_logit(&self, id: u32) -> Option<f32> {
        let contenders = self.contenders.iter().flat_map(|contenders| &contenders.candidates);
        let mut known = self.requested.iter().chain(contenders).chain(&self.shortlist);
        known.find(|candidate| candidate.id == id).map(|candidate| candidate.logit)
    }
}
