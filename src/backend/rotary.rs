//! The angles of rotary position embedding (RoPE).

/// NeoX-style RoPE: dimensions `i` and `i + frequencies.len()` of a head are rotated as a pair, by the angle
/// `position × frequencies[i]`.
#[derive(Clone, Debug)]
pub struct Rotary {
    pub frequencies: Vec<f32>,
    /// The attention factor, which multiplies the cosines and sines. It is 1 except with YaRN.
    pub scale: f32,
}

impl Rotary {
    /// Returns the cosines and the sines for `positions`, with `frequencies.len()` values for each position.
    pub fn table(&self, positions: impl Iterator<Item = usize>) -> (Vec<f32>, Vec<f32>) {
        // The product is taken in f32, because the models were trained with that rounding.
        positions
            .flat_map(|position| self.frequencies.iter().map(move |frequency| position as f32 * frequency))
            .map(libm::sincosf)
            .map(|(sin, cos)| (cos * self.scale, sin * self.scale))
            .unzip()
    }
}
