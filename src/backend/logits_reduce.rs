//! SIMD reductions over a row of logits: top-k, and the sums for softmax and entropy.

use super::simd::{Dot, Isa, Kernel, LANES, Lanes, Vector};
use crate::backend::Candidate;

/// Returns the top `width` tokens, best first, without those whose logit is minus infinity. Returns `None` if the row
/// holds NaN or plus infinity.
pub fn shortlist(isa: Isa, logits: &[f32], width: usize) -> Option<Vec<Candidate>> {
    isa.run(TopK { logits, width: width.clamp(1, logits.len().max(1)) })
}

/// Returns the sums of `e^gap` and of `gap * e^gap`, where `gap = (logit - best) * scale`. Logits below `floor` are
/// left out.
pub fn exp_sums(isa: Isa, logits: &[f32], best: f32, scale: f32, floor: f32) -> (f64, f64) {
    isa.run(ExpSums { logits, best, scale, floor })
}

/// Splits the logits into whole vectors and one last vector, which is padded with minus infinity.
#[inline(always)]
fn split_padded(logits: &[f32]) -> (&[Lanes], [Lanes; 1]) {
    let (vectors, rest) = logits.as_chunks();
    let mut last = [f32::NEG_INFINITY; LANES];
    last[..rest.len()].copy_from_slice(rest);
    (vectors, [last])
}

struct TopK<'a> {
    logits: &'a [f32],
    width: usize,
}

impl Kernel for TopK<'_> {
    type Output = Option<Vec<Candidate>>;

    /// Collects the logits above a threshold. Whenever the list holds twice `width`, it is cut back to the top `width`,
    /// and the lowest of those becomes the threshold.
    #[inline(always)]
    fn run<D: Dot>(self) -> Self::Output {
        let mut best = Vec::with_capacity(2 * self.width + LANES);
        let mut threshold = D::Vector::splat(f32::NEG_INFINITY);
        let (vectors, last) = split_padded(self.logits);
        for (part, start) in [(vectors, 0), (&last, vectors.len())] {
            for (index, lanes) in part.iter().enumerate() {
                let mut above = D::Vector::load(lanes).mask_above(threshold);
                if above == 0 {
                    continue;
                }
                while above != 0 {
                    let lane = above.trailing_zeros() as usize;
                    if !lanes[lane].is_finite() {
                        return None;
                    }
                    best.push(Candidate { id: ((start + index) * LANES + lane) as u32, logit: lanes[lane] });
                    above &= above - 1;
                }
                if best.len() >= 2 * self.width {
                    threshold = D::Vector::splat(best.select_nth_unstable_by(self.width - 1, Candidate::rank).1.logit);
                    best.truncate(self.width);
                }
            }
        }
        best.sort_unstable_by(Candidate::rank);
        best.truncate(self.width);
        Some(best)
    }
}

struct ExpSums<'a> {
    logits: &'a [f32],
    best: f32,
    scale: f32,
    floor: f32,
}

impl Kernel for ExpSums<'_> {
    type Output = (f64, f64);

    #[inline(always)]
    fn run<D: Dot>(self) -> (f64, f64) {
        let splat = D::Vector::splat;
        let (vectors, last) = split_padded(self.logits);
        let mut totals = [[0.0; LANES]; 2];
        // Each chunk is summed in f32 and the chunks in f64, so that small terms are not lost beside the top token's.
        for chunk in vectors.chunks(16).chain([&last[..]]) {
            let (mut mass, mut weighted) = (splat(0.0), splat(0.0));
            for lanes in chunk {
                let logits = D::Vector::load(lanes);
                let gap = logits.sub(splat(self.best)).mul(splat(self.scale)).max(splat(-100.0));
                let weight = gap.exp().zero_where_below(logits, splat(self.floor));
                mass = mass.add(weight);
                weighted = weight.mul_add(gap, weighted);
            }
            for (totals, sums) in totals.iter_mut().zip([mass.lanes(), weighted.lanes()]) {
                for (total, sum) in totals.iter_mut().zip(sums) {
                    *total += f64::from(sum);
                }
            }
        }
        (totals[0].iter().sum(), totals[1].iter().sum())
    }
}
