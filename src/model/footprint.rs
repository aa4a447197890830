//! Computes the memory that weights take on a back end, and finds the quantisations at which they would fit.

use super::conversion::{Conversion, Quantization};
use super::weight_map::WeightMap;
use crate::backend::encoding::Encoding;
use crate::backend::{DType, KeptEncodings, StoredTensor, q8};

/// GGUF's usual file types, with the bits that such a file has for each weight on average.
const GGUF_TYPES: [(&str, f64); 6] =
    [("Q8_0", 8.5), ("Q6_K", 6.6), ("Q5_K_M", 5.7), ("Q4_K_M", 4.9), ("Q3_K_M", 4.0), ("Q2_K", 3.2)];

/// How a back end stores matrices.
pub struct Storage {
    pub kept: KeptEncodings,
    /// See [`crate::backend::Backend::matrix_bytes`].
    pub matrix_bytes: fn(Encoding, usize, usize) -> usize,
    /// The type of the matrices that do not keep their encodings, and that of the LM head if it does not.
    pub dtype: DType,
    pub head_dtype: DType,
}

impl Storage {
    /// Whether this fused matrix is stored as floats in the back end's dtype, whatever the matrix's encoding.
    pub fn is_dequantized(&self, fused: &[&StoredTensor]) -> bool {
        self.kept == KeptEncodings::UniformQ8 && !q8::is_uniform(fused.iter().copied())
    }

    /// Returns the bytes that the matrices take on this back end, and the bytes that they take in their own encodings.
    pub fn weight_bytes(&self, weights: &WeightMap) -> [usize; 2] {
        let [mut resident, mut encoded] = [router_bytes(weights); 2];
        for (index, fused) in weights.fused().enumerate() {
            let dtype = if index == 0 { self.head_dtype } else { self.dtype };
            let dequantized = self.is_dequantized(&fused).then_some(Encoding::Float(dtype));
            for matrix in fused {
                resident +=
                    (self.matrix_bytes)(dequantized.unwrap_or(matrix.encoding()), matrix.rows(), matrix.columns());
                encoded += matrix.encoding().bytes(matrix.count());
            }
        }
        [resident, encoded]
    }

    /// Names the two most precise quantisations whose weights take at most `bytes`, with their sizes. `--quantize` is
    /// among them only if the checkpoint `is_float`.
    pub fn quantization_advice(&self, mut weights: WeightMap, is_float: bool, bytes: usize) -> String {
        let mut options = Vec::new();
        for (name, quantization) in [("q8_0", Quantization::Q8_0), ("q4_k_m", Quantization::Q4KM)] {
            if is_float {
                let to_floats =
                    Conversion { float_dtype: Some(self.dtype), dequantize: true, quantization: Quantization::None };
                weights = Conversion { quantization, ..to_floats }.apply(to_floats.apply(weights));
                options.push((format!("--quantize {name}"), self.weight_bytes(&weights)[0]));
            }
        }
        // The portable back end widens all but Q8_0. `--quantize` replaces the types up to Q4_K_M.
        let types = GGUF_TYPES.iter().take(if self.kept == KeptEncodings::UniformQ8 { 1 } else { GGUF_TYPES.len() });
        let params: usize = weights.fused().flatten().map(StoredTensor::count).sum();
        for (name, bits) in types.skip(if is_float { 4 } else { 0 }) {
            let size = (params as f64 * bits / 8.0) as usize + router_bytes(&weights);
            options.push((format!("a {name} GGUF file"), size));
        }
        let describe = |(name, size): &(String, usize)| format!("{name} (about {} MiB)", size >> 20);
        let fitting: Vec<_> = options.iter().filter(|option| option.1 <= bytes).take(2).map(describe).collect();
        match options.iter().min_by_key(|option| option.1).filter(|_| fitting.is_empty()) {
            Some(smallest) => format!("no quantisation would fit, not even {}", describe(smallest)),
            None => format!("{} would fit", fitting.join(" or ")),
        }
    }
}

fn router_bytes(weights: &WeightMap) -> usize {
    weights.router_params() * size_of::<f32>()
}
