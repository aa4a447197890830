//! `--dtype` and `--quantize`: the encoding that each matrix takes as it loads.

use serde::Deserialize;

use super::weight_map::{Role, WeightMap};
use crate::backend::DType;
use crate::backend::encoding::{Encoding, Scheme};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    #[default]
    None,
    Q8_0,
    #[serde(rename = "q4_k_m")]
    Q4KM,
}

#[derive(Clone, Copy)]
pub struct Conversion {
    /// The type that float matrices take. Otherwise they keep their own.
    pub float_dtype: Option<DType>,
    /// Whether quantised matrices take that type too.
    pub dequantize: bool,
    /// It applies to float matrices alone.
    pub quantization: Quantization,
}

impl Conversion {
    pub fn apply(&self, mut weights: WeightMap) -> WeightMap {
        for (role, matrix) in weights.matrices_mut() {
            let is_float = !matrix.encoding().is_quantized();
            let scheme = match self.quantization {
                Quantization::Q8_0 if is_float => Some(Scheme::Q8_0),
                Quantization::Q4KM if is_float => q4_k_m(role, matrix.columns()),
                _ => None,
            };
            let float = self.float_dtype.filter(|_| is_float || self.dequantize).map(Encoding::Float);
            if let Some(encoding) = scheme.map(Encoding::Quantized).or(float) {
                matrix.convert(encoding);
            }
        }
        weights
    }
}

/// The type that llama.cpp's Q4_K_M gives a matrix, so that the model has that file's size.
fn q4_k_m(role: Role, columns: usize) -> Option<Scheme> {
    let use_more_bits = match role {
        Role::Head => true,
        // The first and the last eighth of the layers, and every third in between.
        Role::Values { layer, layers } | Role::Down { layer, layers } => {
            layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2
        }
        Role::Other => false,
    };
    let candidates = if use_more_bits { [Scheme::Q6_K, Scheme::Q8_0] } else { [Scheme::Q4_K, Scheme::Q5_0] };
    candidates.into_iter().find(|scheme| columns.is_multiple_of(scheme.block))
}
