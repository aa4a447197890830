use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::backend::StoredTensor;

const QUANTIZED_TO: [(Scheme, GgmlDType); 5] = [
    (Scheme::Q4_K, GgmlDType::Q4K),
    (Scheme::Q5_K, GgmlDType::Q5K),
    (Scheme::Q6_K, GgmlDType::Q6K),
    (Scheme::Q5_0, GgmlDType::Q5_0),
    (Scheme::Q8_0, GgmlDType::Q8_0),
];

fn squared_error(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum()
}

#[test]
fn e4m3_values_match_candle() {
    let codes: Vec<u8> = (0..=255).filter(|code| code & 127 < 127).collect();
    let theirs = Tensor::from_raw_buffer(&codes, DType::F8E4M3, &[codes.len()], &Device::Cpu).unwrap();
    let ours: Vec<f32> = codes.iter().map(|&code| Values::E4M3.of(code)).collect();
    assert_eq!(ours, theirs.to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap());
}

#[test]
fn quantizing_matches_candle_in_size_and_is_no_less_accurate() {
    let mut random = StdRng::seed_from_u64(1);
    // The weights are roughly normal with a few outliers, like trained ones.
    let mut weight = |at: usize| {
        (0..6).map(|_| random.random_range(-0.02..0.02)).sum::<f32>() * if at.is_multiple_of(301) { 5.0 } else { 1.0 }
    };
    let values: Vec<f32> = (0..37 * 512).map(&mut weight).collect();
    for (scheme, ggml_type) in QUANTIZED_TO {
        let theirs =
            QTensor::quantize(&Tensor::from_slice(&values, (37, 512), &Device::Cpu).unwrap(), ggml_type).unwrap();
        assert_eq!(Encoding::Quantized(scheme).bytes(values.len()), theirs.storage_size_in_bytes());
        let theirs = theirs.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap();
        let ratio =
            squared_error(&quantize(scheme, &values, 512).dequantize(), &values) / squared_error(&theirs, &values);
        assert!(ratio < if scheme == Scheme::Q8_0 { 1.001 } else { 0.99 }, "{}: {ratio}", scheme.name);
    }
}

#[test]
fn constant_rows_round_trip_and_out_of_range_weights_are_refused() {
    for (scheme, _) in QUANTIZED_TO {
        let read = |values: &[f32]| {
            let mut stored = StoredTensor::from_values(values, &[1, 256]);
            stored.convert(Encoding::Quantized(scheme));
            stored.read_quantized()
        };
        for value in [0.0, 0.5, -0.5] {
            let rounded = read(&[value; 256]).unwrap().dequantize();
            assert!(rounded.iter().all(|weight| (weight - value).abs() < 1e-3), "{}: {rounded:?}", scheme.name);
        }
        for value in [f32::NAN, f32::INFINITY, 1e12, 1e30] {
            let values = [&[0.25; 255][..], &[value]].concat();
            assert!(
                read(&values).is_err_and(|error| error.to_string().contains("not finite")),
                "{} {value}",
                scheme.name
            );
        }
    }
}
