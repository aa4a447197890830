//! A row of logits, and the reductions that spare the sampling pipeline from reading all of it.

use super::device_logits::{Contenders, Download, Remote};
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
    Device(&'a Remote, &'a dyn Download),
}

/// A copy of a row that outlives its step, and gives the same bits.
pub struct OwnedLogitsRow {
    logits: Vec<f32>,
    /// What a device reported, whose sums may round differently from the host's.
    report: Option<Remote>,
    isa: Isa,
}

impl OwnedLogitsRow {
    pub fn row(&self) -> LogitsRow<'_> {
        match &self.report {
            Some(report) => LogitsRow::remote(report, self, self.isa),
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

    pub fn remote(remote: &'a Remote, source: &'a dyn Download, isa: Isa) -> Self {
        Self { source: Source::Device(remote, source), isa }
    }

    /// Another row that is reduced by the same kernels.
    pub fn with_logits<'b>(&self, logits: &'b [f32]) -> LogitsRow<'b> {
        LogitsRow::new(logits, self.isa)
    }

    /// Downloads the row if it is on a device.
    pub fn to_owned_row(self) -> OwnedLogitsRow {
        let (logits, report) = (self.whole(), self.report().cloned());
        OwnedLogitsRow { logits: if report.is_some() { Vec::new() } else { logits.to_vec() }, report, isa: self.isa }
    }

    fn report(&self) -> Option<&'a Remote> {
        match self.source {
            Source::Host(_) => None,
            Source::Device(remote, _) => Some(remote),
        }
    }

    /// Downloads the row if it is on a device. See [`LogitsRow::fault`].
    pub fn whole(&self) -> &'a [f32] {
        match self.source {
            Source::Host(logits) => logits,
            Source::Device(remote, source) => remote.fetch(source),
        }
    }

    /// Why a download failed. Whatever was computed from the row is then worthless.
    pub fn fault(&self) -> Option<&'a str> {
        self.report()?.whole.get()?.1.as_deref()
    }

    pub fn logit(&self, id: u32) -> f32 {
        self.report().and_then(|remote| remote.reported_logit(id)).unwrap_or_else(|| self.whole()[id as usize])
    }

    /// At least the best `needed` tokens, and about `wished`. `None` if the row holds NaN or plus infinity.
    pub fn shortlist(&self, needed: usize, wished: usize) -> Option<Shortlist> {
        match self.report() {
            Some(remote) if remote.is_broken => None,
            Some(remote) if remote.is_whole || remote.list.len() >= needed.max(1) => {
                Some(Shortlist { candidates: remote.list.clone(), is_whole: remote.is_whole })
            }
            _ => {
                let width = needed.max(wished).max(1);
                let candidates = reduce::shortlist(self.isa, self.whole(), width)?;
                Some(Shortlist { is_whole: candidates.len() < width, candidates })
            }
        }
    }

    /// `best` is the row's largest logit.
    pub fn summary(&self, best: f32) -> Summary {
        let on_host = || reduce::exp_sums(self.isa, self.whole(), best, 1.0, f32::MIN);
        let (mass, weighted_gap) = self.report().map_or_else(on_host, |remote| remote.exp_sums);
        Summary { log_sum_exp: f64::from(best) + mass.ln(), entropy: mass.ln() - weighted_gap / mass }
    }

    /// The sum of `exp((logit - best) / temperature)` over the logits that reach `floor`.
    pub fn mass(&self, best: f32, temperature: f32, floor: f32) -> f64 {
        reduce::exp_sums(self.isa, self.whole(), best, temperature.recip(), floor).0
    }

    /// That sum over the known ids, if the device has made it.
    pub fn prepared_mass(&self, best: f32, temperature: f64) -> Option<f64> {
        let remote = self.report().filter(|remote| remote.temperature == temperature)?;
        // The device measured from the best of the whole row, which may be an unknown id. From too far, its terms
        // underflowed.
        let lead = (f64::from(remote.best) - f64::from(best)) / temperature;
        remote.tempered_mass.filter(|_| lead < 30.0).map(|mass| mass * lead.exp())
    }

    pub fn contenders(&self, temperature: f64) -> Option<&'a Contenders> {
        self.report().filter(|remote| remote.temperature == temperature)?.contenders.as_ref()
    }
}
