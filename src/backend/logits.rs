//! A row of logits, and the reductions that spare the sampling pipeline from reading all of it.

use super::device_logits::{Contenders, DeviceLogits, Download};
use super::{Candidate, Isa, Noise, reduce};

/// The most ids that [`LogitsHints`] may name.
pub const MAX_NAMED: usize = 512;

/// What will be asked of a row beyond its shortlist and summary. A device prepares it, so that the row need not be
/// downloaded.
#[derive(Clone, Default)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct LogitsHints {
    /// The mass and the draw cover the ids below this.
    pub known: usize,
    pub temperature: f64,
    /// For [`LogitsRow::prepared_mass`].
    pub mass: bool,
    /// For [`LogitsRow::contenders`].
    pub noise: Option<Noise>,
    /// For [`LogitsRow::logit`].
    pub named: Vec<u32>,
}

/// One use of a row. The choices of a prompt each have a query of its last row.
#[derive(Clone)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct Query {
    pub row: usize,
    pub needs: LogitsHints,
}

impl Query {
    pub fn plain(row: usize) -> Self {
        Self { row, needs: LogitsHints::default() }
    }
}

/// The best tokens in order, without those at minus infinity.
pub struct Shortlist {
    pub candidates: Vec<Candidate>,
    /// No other token is finite.
    pub is_whole: bool,
}

/// A row's distribution at temperature 1.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub log_sum_exp: f64,
    /// In nats.
    pub entropy: f64,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Host(&'a [f32]),
    Device(&'a DeviceLogits, &'a dyn Download),
}

/// A copy of a row that outlives its step, and gives the same bits.
pub struct OwnedLogitsRow {
    logits: Vec<f32>,
    /// What a device reported, whose sums may round differently from the host's.
    device_logits: Option<DeviceLogits>,
    isa: Isa,
}

impl OwnedLogitsRow {
    pub fn row(&self) -> LogitsRow<'_> {
        match &self.device_logits {
            Some(device_logits) => LogitsRow::on_device(device_logits, self, self.isa),
            None => LogitsRow::new(&self.logits, self.isa),
        }
    }
}

impl Download for OwnedLogitsRow {
    fn download(&self, _: usize, _: &mut [f32]) -> anyhow::Result<()> {
        unreachable!("the report was copied with its logits")
    }
}

#[derive(Clone, Copy)]
pub struct LogitsRow<'a> {
    source: Source<'a>,
    isa: Isa,
}

impl<'a> LogitsRow<'a> {
    pub fn new(logits: &'a [f32], isa: Isa) -> Self {
        Self { source: Source::Host(logits), isa }
    }

    pub fn on_device(device: &'a DeviceLogits, source: &'a dyn Download, isa: Isa) -> Self {
        Self { source: Source::Device(device, source), isa }
    }

    /// Another row that is reduced by the same kernels.
    pub fn with_logits<'b>(&self, logits: &'b [f32]) -> LogitsRow<'b> {
        LogitsRow::new(logits, self.isa)
    }

    /// Downloads the row if it is on a device.
    pub fn to_owned_row(self) -> OwnedLogitsRow {
        let (logits, device_logits) = (self.whole(), self.device_logits().cloned());
        let logits = if device_logits.is_some() { Vec::new() } else { logits.to_vec() };
        OwnedLogitsRow { logits, device_logits, isa: self.isa }
    }

    fn device_logits(&self) -> Option<&'a DeviceLogits> {
        match self.source {
            Source::Host(_) => None,
            Source::Device(device, _) => Some(device),
        }
    }

    /// Downloads the row if it is on a device. See [`LogitsRow::fault`].
    pub fn whole(&self) -> &'a [f32] {
        match self.source {
            Source::Host(logits) => logits,
            Source::Device(device, source) => device.fetch(source),
        }
    }

    /// Why a download failed. Whatever was computed from the row is then worthless.
    pub fn fault(&self) -> Option<&'a str> {
        self.device_logits()?.downloaded.get()?.1.as_deref()
    }

    pub fn logit(&self, id: u32) -> f32 {
        self.device_logits().and_then(|device| device.known_logit(id)).unwrap_or_else(|| self.whole()[id as usize])
    }

    /// At least the best `min_count` tokens, and about `preferred_count`. `None` if the row holds NaN or plus infinity.
    pub fn shortlist(&self, min_count: usize, preferred_count: usize) -> Option<Shortlist> {
        match self.device_logits() {
            Some(device) if device.is_invalid => None,
            Some(device) if device.is_complete || device.shortlist.len() >= min_count.max(1) => {
                Some(Shortlist { candidates: device.shortlist.clone(), is_whole: device.is_complete })
            }
            _ => {
                let count = min_count.max(preferred_count).max(1);
                let candidates = reduce::shortlist(self.isa, self.whole(), count)?;
                Some(Shortlist { is_whole: candidates.len() < count, candidates })
            }
        }
    }

    /// `max_logit` is the row's largest logit.
    pub fn summary(&self, max_logit: f32) -> Summary {
        let on_host = || reduce::exp_sums(self.isa, self.whole(), max_logit, 1.0, f32::MIN);
        let (mass, weighted_gap) = self.device_logits().map_or_else(on_host, |device| device.exp_sums);
        Summary { log_sum_exp: f64::from(max_logit) + mass.ln(), entropy: mass.ln() - weighted_gap / mass }
    }

    /// The sum of `exp((logit - max_logit) / temperature)` over the logits that reach `min_logit`.
    pub fn mass(&self, max_logit: f32, temperature: f32, min_logit: f32) -> f64 {
        reduce::exp_sums(self.isa, self.whole(), max_logit, temperature.recip(), min_logit).0
    }

    /// That sum over the known ids, if the device has made it.
    pub fn prepared_mass(&self, max_logit: f32, temperature: f64) -> Option<f64> {
        let device = self.device_logits().filter(|device| device.temperature == temperature)?;
        // The device measured from the best of the whole row, which may be an unknown id. From too far, its terms
        // underflowed.
        let shift = (f64::from(device.max_logit) - f64::from(max_logit)) / temperature;
        device.tempered_mass.filter(|_| shift < 30.0).map(|mass| mass * shift.exp())
    }

    pub fn contenders(&self, temperature: f64) -> Option<&'a Contenders> {
        self.device_logits().filter(|device| device.temperature == temperature)?.contenders.as_ref()
    }
}
