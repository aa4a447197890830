//! Applies `--dtype` and `--quantize`, which choose the encoding that each matrix is converted to as it loads.

use serde::{Deserialize, Serialize};

use super::weight_map::{Role, WeightMap};
use crate::backend::encoding::{Encoding, Scheme};
use crate::backend::{DType, StoredTensor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    #[default]
    None,
    Q8_0,
    #[serde(rename = "q4_k_m")]
    Q4KM,
}

impl Quantization {
    /// The scheme that a matrix is quantised to, if any.
    fn scheme(self, role: Role, matrix: &StoredTensor, num_experts: usize) -> Option<Scheme> {
        match self {
            _ if matrix.encoding().is_quantized() => None,
            Self::None => None,
            Self::Q8_0 => Some(Scheme::Q8_0),
            Self::Q4KM => q4_k_m(role, matrix.columns(), num_experts),
        }
    }

    /// The schemes that the matrices will have, each once.
    pub fn schemes_of(self, weights: &mut WeightMap) -> Vec<Scheme> {
        let (num_experts, mut schemes) = (weights.num_experts(), Vec::new());
        for (role, matrix) in weights.matrices_mut() {
            let own = if let Encoding::Quantized(scheme) = matrix.encoding() { Some(scheme) } else { None };
            let new = own.or(self.scheme(role, matrix, num_experts)).filter(|scheme| !schemes.contains(scheme));
            schemes.extend(new);
        }
        schemes
    }
}

#[derive(Clone, Copy)]
pub struct Conversion {
    /// The dtype that float matrices are converted to. With `None`, each keeps its own.
    pub float_dtype: Option<DType>,
    /// Whether quantised matrices are converted to `float_dtype` too.
    pub dequantize: bool,
    /// The quantisation of float matrices. A matrix that is already quantised is never quantised again.
    pub quantization: Quantization,
}

impl Conversion {
    pub fn apply(&self, mut weights: WeightMap) -> WeightMap {
        let num_experts = weights.num_experts();
        for (role, matrix) in weights.matrices_mut() {
            let is_float = !matrix.encoding().is_quantized();
            let scheme = self.quantization.scheme(role, matrix, num_experts);
            let float = self.float_dtype.filter(|_| is_float || self.dequantize).map(Encoding::Float);
            if let Some(encoding) = scheme.map(Encoding::Quantized).or(float) {
                matrix.convert(encoding);
            }
        }
        weights
    }
}

/// Returns the type that llama.cpp's Q4_K_M gives a matrix, so that the model has the size of such a file. If the row
/// length is not a multiple of that type's block size, a type with smaller blocks is used, or else the matrix stays
/// float.
fn q4_k_m(role: Role, columns: usize, num_experts: usize) -> Option<Scheme> {
    // The first and the last eighth of the layers get more bits, and so does every third layer in between.
    let use_more_bits =
        |layer: usize, layers: usize| layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    let candidates = match role {
        // llama.cpp knows Mixtral by its 8 experts. Attention is so small a part of it that more bits cost little.
        Role::Keys | Role::Values { .. } if num_experts == 8 => [Scheme::Q8_0; 2],
        Role::AttentionOutput if num_experts == 8 => [Scheme::Q5_K, Scheme::Q5_0],
        Role::Values { layer, layers } | Role::Down { layer, layers } if use_more_bits(layer, layers) => {
            [Scheme::Q6_K, Scheme::Q8_0]
        }
        Role::Head => [Scheme::Q6_K, Scheme::Q8_0],
        _ => [Scheme::Q4_K, Scheme::Q5_0],
    };
    candidates.into_iter().find(|scheme| columns.is_multiple_of(scheme.block))
}
