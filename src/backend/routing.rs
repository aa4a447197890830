//! Routes tokens to experts on the host, for the CPU and the portable back ends.

use std::ops::Range;

use super::mlp::{ExpertId, ExpertsShape};

impl ExpertsShape {
    /// Routes one token: fills `ids` with the experts that have the highest `logits`, best first, and `weights` with
    /// their weights. Of two equal logits, the lower index wins. A NaN gives valid ids, and weights that are NaN.
    pub fn route(&self, logits: &[f32], ids: &mut [ExpertId], weights: &mut [f32]) {
        // An insertion sort into the top k. Until the softmax, `weights` holds their logits.
        for (expert, &logit) in logits.iter().enumerate() {
            let mut rank = expert.min(self.top_k);
            while rank > 0 && (logit > weights[rank - 1] || logit.is_nan()) {
                if rank < self.top_k {
                    (ids[rank], weights[rank]) = (ids[rank - 1], weights[rank - 1]);
                }
                rank -= 1;
            }
            if rank < self.top_k {
                (ids[rank], weights[rank]) = (expert as ExpertId, logit);
            }
        }
        let max = weights[0];
        let sum: f32 =
            if self.renormalize { &*weights } else { logits }.iter().map(|logit| libm::expf(logit - max)).sum();
        weights.iter_mut().for_each(|weight| *weight = libm::expf(*weight - max) / sum);
    }
}

/// The pairs of a token and one of its experts, sorted by expert, so that each expert multiplies a range of rows.
#[derive(Default)]
pub struct ExpertGroups {
    /// The token of each sorted row.
    pub tokens: Vec<u32>,
    /// The sorted row of each pair, in the order of the ids.
    pub rows: Vec<u32>,
    /// The end of each expert's range of rows.
    ends: Vec<usize>,
}

impl ExpertGroups {
    /// A counting sort of `ids`, which has each token's `top_k` experts.
    pub fn sort(&mut self, shape: &ExpertsShape, ids: &[ExpertId]) {
        let Self { tokens, rows, ends } = self;
        ends.clear();
        ends.resize(shape.num_experts, 0);
        ids.iter().for_each(|&id| ends[usize::from(id)] += 1);
        // Each count becomes the start of its range, and moves to the range's end as the rows are placed.
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        tokens.resize(ids.len(), 0);
        rows.clear();
        for (pair, &id) in ids.iter().enumerate() {
            let end = &mut ends[usize::from(id)];
            tokens[*end] = (pair / shape.top_k) as u32;
            rows.push(*end as u32);
            *end += 1;
        }
    }

    /// Each expert that some token chose, with its rows.
    pub fn chosen(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let ranges = [&0].into_iter().chain(&self.ends).zip(&self.ends).map(|(&start, &end)| start..end);
        ranges.enumerate().filter(|(_, rows)| !rows.is_empty())
    }
}

/// The record of a step's routes, with the shape `[tokens, layers, top_k]`.
pub struct HostRoutes {
    ids: Vec<ExpertId>,
    layers: usize,
    top_k: usize,
}

impl HostRoutes {
    pub fn new(layers: usize, top_k: usize, max_tokens: usize) -> Self {
        Self { ids: vec![0; max_tokens * layers * top_k], layers, top_k }
    }

    /// `ids` has each token's experts in this layer.
    pub fn record(&mut self, layer: usize, ids: &[ExpertId]) {
        for (token, ids) in ids.chunks(self.top_k).enumerate() {
            self.ids[(token * self.layers + layer) * self.top_k..][..self.top_k].copy_from_slice(ids);
        }
    }

    pub fn read(&self, tokens: usize) -> Vec<ExpertId> {
        self.ids[..tokens * self.layers * self.top_k].to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(logits: &[f32], renormalize: bool) -> ([ExpertId; 3], [f32; 3]) {
        let shape = ExpertsShape {
            num_experts: logits.len(),
            top_k: 3,
            hidden_size: 1,
            intermediate_size: 1,
            shared_intermediate_size: None,
            renormalize,
        };
        let (mut ids, mut weights) = ([0; 3], [0.0; 3]);
        shape.route(logits, &mut ids, &mut weights);
        (ids, weights)
    }

    #[test]
    fn the_best_experts_come_first_and_ties_go_to_the_lower_index() {
        let logits = [1f32, 2.0, 1.0, 2.0, 4.0, 2.0].map(f32::ln);
        for (renormalize, sum) in [(true, 8.0), (false, 12.0)] {
            let (ids, weights) = route(&logits, renormalize);
            assert_eq!(ids, [4, 1, 3]);
            assert!(weights.iter().zip([4.0, 2.0, 2.0]).all(|(weight, own)| (weight - own / sum).abs() < 1e-6));
        }
    }

    #[test]
    fn a_nan_is_not_lost() {
        let (ids, weights) = route(&[0.0, 3.0, 1.0, 2.0, f32::NAN], true);
        assert!(ids == [4, 1, 3] && weights.iter().all(|weight| weight.is_nan()));
    }
}
