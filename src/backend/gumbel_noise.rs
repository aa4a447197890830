//! The Gumbel noise of the draw. It lives here because a device computes the same noise.

/// 2^64 divided by the golden ratio. It spreads neighbouring inputs before they are mixed.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
const UNIFORM_BITS: u32 = 52;

/// The finaliser of SplitMix64: a bijection in which every input bit reaches every output bit.
fn splitmix64(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn hash_combine(key: u64, value: u64) -> u64 {
    splitmix64(key ^ value.wrapping_add(1).wrapping_mul(GOLDEN_GAMMA))
}

/// The noise of one position. It has no state, so nothing that happened before can change it.
#[derive(Clone, Copy)]
pub struct Noise(u64);

impl Noise {
    /// No noise reaches this.
    pub const LIMIT: f64 = (UNIFORM_BITS + 2) as f64 * std::f64::consts::LN_2;

    /// `position` counts the prompt too. A negative seed is taken in two's complement.
    pub fn new(seed: i128, choice: usize, position: usize) -> Self {
        Self([seed as u64, choice as u64, position as u64].into_iter().fold(GOLDEN_GAMMA, hash_combine))
    }

    pub fn key(self) -> u64 {
        self.0
    }

    /// Above 0 and below 1.
    pub fn uniform(self, id: u32) -> f64 {
        ((hash_combine(self.key(), id.into()) >> (64 - UNIFORM_BITS)) as f64 + 0.5) / (1u64 << UNIFORM_BITS) as f64
    }

    pub fn gumbel(self, id: u32) -> f64 {
        -(-self.uniform(id).ln()).ln()
    }

    /// At least the [`Noise::gumbel`] of each id, with no logarithm: that is below -ln(1 - uniform), which the
    /// uniform's leading ones bound.
    pub fn ceiling(self, ids: impl IntoIterator<Item = u32>) -> f64 {
        let max_hash = ids.into_iter().map(|id| hash_combine(self.key(), id.into())).fold(0, u64::max);
        f64::from(max_hash.leading_ones() + 1) * std::f64::consts::LN_2
    }
}
