//! A token with its logit, and the order in which tokens are ranked.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

/// A token and its logit, which is never NaN.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub id: u32,
    pub logit: f32,
}

impl Candidate {
    /// The order in which tokens are ranked everywhere: higher logits first, and the lower id first on a tie.
    #[inline]
    pub fn rank(&self, other: &Self) -> Ordering {
        self.sort_key().cmp(&other.sort_key())
    }

    /// The token's place in a row of logits, from 1.
    pub fn rank_in(&self, logits: &[f32]) -> u32 {
        let (lower_ids, others) = logits.split_at(logits.len().min(self.id as usize));
        let before = lower_ids.iter().filter(|&&logit| logit >= self.logit).count();
        1 + (before + others.iter().filter(|&&logit| logit > self.logit).count()) as u32
    }

    /// An integer that sorts like [`Candidate::rank`], and can be compared without branches.
    #[inline]
    pub fn sort_key(&self) -> u64 {
        // Adding zero turns -0.0 into 0.0, so that the two are a tie.
        let bits = (self.logit + 0.0).to_bits();
        u64::from(bits ^ (!(bits as i32 >> 31) as u32 >> 1)) << 32 | u64::from(self.id)
    }
}
