//! The noise for Gumbel-max sampling. It is defined in the back end because the GPUs' kernels compute the same noise.

/// SplitMix64's increment, 2^64 divided by the golden ratio. It spreads out consecutive inputs before they are hashed.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
const UNIFORM_BITS: u32 = 52;

/// The finaliser of SplitMix64: a bijection in which every input bit affects every output bit.
fn splitmix64(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn hash_combine(key: u64, value: u64) -> u64 {
    splitmix64(key ^ value.wrapping_add(1).wrapping_mul(GOLDEN_GAMMA))
}

/// A counter-based random generator for one position. It is stateless: a token's noise depends only on the seed, the
/// choice, the position and the token's id.
#[derive(Clone, Copy)]
pub struct Noise(u64);

impl Noise {
    /// A strict upper bound on [`Noise::gumbel`].
    pub const MAX: f64 = (UNIFORM_BITS + 2) as f64 * std::f64::consts::LN_2;

    /// `position` includes the prompt's tokens. A negative seed is taken in two's complement.
    pub fn new(seed: i128, choice: usize, position: usize) -> Self {
        Self([seed as u64, choice as u64, position as u64].into_iter().fold(GOLDEN_GAMMA, hash_combine))
    }

    pub fn key(self) -> u64 {
        self.0
    }

    /// The token's uniform random number, strictly between 0 and 1.
    pub fn uniform(self, id: u32) -> f64 {
        ((hash_combine(self.key(), id.into()) >> (64 - UNIFORM_BITS)) as f64 + 0.5) / (1u64 << UNIFORM_BITS) as f64
    }

    pub fn gumbel(self, id: u32) -> f64 {
        -libm::log(-libm::log(self.uniform(id)))
    }

    /// An upper bound on the [`Noise::gumbel`] of all `ids`, computed without a logarithm. The Gumbel noise is below
    /// `-ln(1 - uniform)`, and the number of leading ones in the uniform's bits bounds that.
    pub fn upper_bound(self, ids: impl IntoIterator<Item = u32>) -> f64 {
        let max_hash = ids.into_iter().map(|id| hash_combine(self.key(), id.into())).fold(0, u64::max);
        f64::from(max_hash.leading_ones() + 1) * std::f64::consts::LN_2
    }
}
