//! A row of logits on the host or on a GPU, and the reductions that let sampling avoid reading the whole row.

use super::device_logits::{Contenders, DeviceLogits, Download};
use super::{Candidate, Isa, Noise, logits_reduce};

/// The maximum number of ids whose logits [`LogitsHints`] can request.
pub const MAX_REQUESTED_IDS: usize = 512;

/// What the sampler will ask of a row, besides its shortlist and summary. A GPU computes these in advance, so that the
/// row need not be downloaded.
#[derive(Clone, Default)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct LogitsHints {
    /// The number of ids that can be sampled. The mass and the contenders cover only the ids below it.
    pub num_valid_ids: usize,
    pub temperature: f64,
    /// Whether to compute [`LogitsRow::device_mass`].
    pub needs_mass: bool,
    /// The noise with which to compute [`LogitsRow::contenders`].
    pub noise: Option<Noise>,
    /// The ids that will be passed to [`LogitsRow::logit`].
    pub requested_ids: Vec<u32>,
}

impl LogitsHints {
    /// Leaves out the ids that a row of `width` logits lacks.
    pub fn below(mut self, width: usize) -> Self {
        self.num_valid_ids = self.num_valid_ids.min(width);
        self.requested_ids.retain(|&id| (id as usize) < width);
        self
    }
}

/// A request for the logits of one row. A row can have several: each choice of a prompt queries the prompt's last row.
#[derive(Clone)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct Query {
    pub row: usize,
    pub hints: LogitsHints,
}

impl Query {
    pub fn plain(row: usize) -> Self {
        Self { row, hints: LogitsHints::default() }
    }
}

/// The top tokens of a row, in rank order. Tokens whose logit is minus infinity are left out.
pub struct Shortlist {
    pub candidates: Vec<Candidate>,
    /// Whether `candidates` has every token with a finite logit.
    pub is_complete: bool,
}

/// Statistics of a row's softmax at temperature 1.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub log_sum_exp: f64,
    /// The entropy in nats.
    pub entropy: f64,
}

/// The passes over a row on the host that need no earlier token, so that they can run on many rows in parallel.
pub struct Reductions {
    /// The top [`Reductions::WIDTH`] tokens, or all that are finite.
    top: Vec<Candidate>,
    exp_sums: Option<(f64, f64)>,
}

impl Reductions {
    const WIDTH: usize = 256;

    /// Returns `None` if the row is on a GPU or is not valid.
    pub fn of(row: LogitsRow, needs_summary: bool) -> Option<Self> {
        let Source::Host(logits, _) = row.source else { return None };
        let top = logits_reduce::shortlist(row.isa, logits, Self::WIDTH)?;
        let exp_sums = top.first().filter(|_| needs_summary).map(|best| row.exp_sums(best.logit));
        Some(Self { top, exp_sums })
    }
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Host(&'a [f32], Option<&'a Reductions>),
    Device(&'a DeviceLogits, &'a dyn Download),
}

/// A copy of a row that can outlive its step. Its reductions are bit-identical to those of the original.
pub struct OwnedLogitsRow {
    logits: Vec<f32>,
    /// For a row from a GPU, the logits and the GPU's reductions, whose sums may round differently from the host's.
    /// `logits` is then empty.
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
        unreachable!("the row was downloaded before it was copied")
    }
}

/// One position's logits.
#[derive(Clone, Copy)]
pub struct LogitsRow<'a> {
    source: Source<'a>,
    isa: Isa,
}

impl<'a> LogitsRow<'a> {
    pub fn new(logits: &'a [f32], isa: Isa) -> Self {
        Self { source: Source::Host(logits, None), isa }
    }

    /// The same row, which answers from its own `reductions` where it can. No result changes.
    pub fn with_reductions(self, reductions: Option<&'a Reductions>) -> Self {
        match self.source {
            Source::Host(logits, _) => Self { source: Source::Host(logits, reductions), ..self },
            Source::Device(..) => self,
        }
    }

    pub fn on_device(device: &'a DeviceLogits, source: &'a dyn Download, isa: Isa) -> Self {
        Self { source: Source::Device(device, source), isa }
    }

    /// Wraps other logits on the host, to be reduced with the same instruction set as this row.
    pub fn with_logits<'b>(&self, logits: &'b [f32]) -> LogitsRow<'b> {
        LogitsRow::new(logits, self.isa)
    }

    /// Copies the row, and downloads it first if it is on a GPU.
    pub fn to_owned_row(self) -> OwnedLogitsRow {
        let (logits, device_logits) = (self.logits(), self.device_logits().cloned());
        let logits = if device_logits.is_some() { Vec::new() } else { logits.to_vec() };
        OwnedLogitsRow { logits, device_logits, isa: self.isa }
    }

    fn device_logits(&self) -> Option<&'a DeviceLogits> {
        match self.source {
            Source::Host(..) => None,
            Source::Device(device, _) => Some(device),
        }
    }

    /// Returns all logits, and downloads them first if they are on a GPU. [`LogitsRow::download_error`] reports a
    /// failure.
    pub fn logits(&self) -> &'a [f32] {
        match self.source {
            Source::Host(logits, _) => logits,
            Source::Device(device, source) => device.fetch(source),
        }
    }

    /// The error of a failed download. If there is one, everything that was computed from the row must be discarded.
    pub fn download_error(&self) -> Option<&'a str> {
        self.device_logits()?.downloaded.get()?.1.as_deref()
    }

    pub fn logit(&self, id: u32) -> f32 {
        self.device_logits().and_then(|device| device.known_logit(id)).unwrap_or_else(|| self.logits()[id as usize])
    }

    /// Returns the top tokens: at least `min_count` if that many are finite, and `preferred_count` if they have to be
    /// selected on the host. Returns `None` if the row contains NaN or plus infinity.
    pub fn shortlist(&self, min_count: usize, preferred_count: usize) -> Option<Shortlist> {
        match self.device_logits() {
            Some(device) if device.is_invalid => None,
            Some(device) if device.is_complete || device.shortlist.len() >= min_count.max(1) => {
                Some(Shortlist { candidates: device.shortlist.clone(), is_complete: device.is_complete })
            }
            _ => {
                let count = min_count.max(preferred_count).max(1);
                let candidates = match self.source {
                    Source::Host(_, Some(Reductions { top, .. })) if count <= Reductions::WIDTH => {
                        top[..count.min(top.len())].to_vec()
                    }
                    _ => logits_reduce::shortlist(self.isa, self.logits(), count)?,
                };
                Some(Shortlist { is_complete: candidates.len() < count, candidates })
            }
        }
    }

    /// `max_logit` must be the row's largest logit.
    pub fn summary(&self, max_logit: f32) -> Summary {
        let (mass, weighted_gap) = self.exp_sums(max_logit);
        let log_mass = libm::log(mass);
        Summary { log_sum_exp: f64::from(max_logit) + log_mass, entropy: log_mass - weighted_gap / mass }
    }

    fn exp_sums(&self, max_logit: f32) -> (f64, f64) {
        match self.source {
            Source::Device(device, _) => device.exp_sums,
            Source::Host(_, Some(&Reductions { exp_sums: Some(sums), .. })) => sums,
            Source::Host(logits, _) => logits_reduce::exp_sums(self.isa, logits, max_logit, 1.0, f32::MIN),
        }
    }

    /// The softmax denominator: the sum of `exp((logit - max_logit) / temperature)` over all logits of at least
    /// `min_logit`.
    pub fn mass(&self, max_logit: f32, temperature: f32, min_logit: f32) -> f64 {
        self.tempered_sums(max_logit, temperature, min_logit).0
    }

    /// [`LogitsRow::mass`], and the sum of its terms times their exponents.
    pub fn tempered_sums(&self, max_logit: f32, temperature: f32, min_logit: f32) -> (f64, f64) {
        logits_reduce::exp_sums(self.isa, self.logits(), max_logit, temperature.recip(), min_logit)
    }

    /// [`LogitsRow::mass`] over all ids that can be sampled, if the GPU has computed it at this temperature.
    pub fn device_mass(&self, max_logit: f32, temperature: f64) -> Option<f64> {
        let device = self.device_logits().filter(|device| device.temperature == temperature)?;
        // The GPU subtracted the maximum of the whole row, which may belong to an id that cannot be sampled. If that is
        // far above `max_logit`, the terms of the GPU's sum have underflowed.
        let shift = (f64::from(device.max_logit) - f64::from(max_logit)) / temperature;
        device.tempered_mass.filter(|_| shift < 30.0).map(|mass| mass * libm::exp(shift))
    }

    /// Whether the row has the sums that it would have with hints for a mass at this temperature, or for none. A GPU
    /// rounds its sums differently from the host, so only then are the results the same. A row on the host always has.
    pub fn has_sums_for(&self, mass_temperature: impl FnOnce() -> Option<f64>) -> bool {
        self.device_logits().is_none_or(|device| device.tempered_mass.map(|_| device.temperature) == mass_temperature())
    }

    /// The tokens that could win Gumbel-max sampling, if the GPU has found them at this temperature.
    pub fn contenders(&self, temperature: f64) -> Option<&'a Contenders> {
        self.device_logits().filter(|device| device.temperature == temperature)?.contenders.as_ref()
    }
}
