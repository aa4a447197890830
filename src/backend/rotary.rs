//! The angles of rotary position embedding.

/// Dimension `i` of a head turns with dimension `i + half`, by `position × frequencies[i]`.
#[derive(Clone, Debug)]
pub struct Rotary {
    pub frequencies: Vec<f32>,
    /// Multiplies cosines and sines. Only YaRN makes it differ from 1.
    pub scale: f32,
}

impl Rotary {
    /// The cosines and the sines for these positions, one run of `frequencies.len()` values for each.
    pub fn table(&self, positions: impl Iterator<Item = usize>) -> (Vec<f32>, Vec<f32>) {
        // The product is taken in f32, because the models were trained with that rounding.
        positions
            .flat_map(|position| self.frequencies.iter().map(move |frequency| position as f32 * frequency))
            .map(|angle| (angle.cos() * self.scale, angle.sin() * self.scale))
            .unzip()
    }
}
