//! Tests every scheme on every instruction set of this CPU, against sums in f64.

use std::sync::Arc;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::backend::cpu::Cpu;
use crate::backend::cpu::activations::Activations;
use crate::backend::encoding::{Offset, QuantizedRows, Scheme, Values};
use crate::backend::{Activation, Backend, DType, HalfType, Isa, StoredLinear, StoredTensor, ThreadPool};

fn schemes() -> Vec<Scheme> {
    use Scheme as S;
    let mut all = vec![S::Q4_0, S::Q4_1, S::Q5_0, S::Q5_1, S::Q8_0, S::IQ4_NL, S::IQ4_XS, S::MXFP4];
    all.extend([S::Q2_K, S::Q3_K, S::Q4_K, S::Q5_K, S::Q6_K]);
    for (block, float) in [(32, DType::F32), (64, DType::BF16), (128, DType::F16), (256, DType::F32)] {
        for base in [4, 8].map(|bits| S::symmetric("int", bits, block, float)) {
            all.extend([base, base.with_offset("int", Offset::Block), base.with_offset("int", Offset::ZeroPoint)]);
        }
        all.push(S::fp8(block, float));
    }
    all
}

/// Every third row has only the largest code or only the smallest, to provoke overflow in 16-bit sums.
fn random_matrix(random: &mut StdRng, scheme: Scheme, outputs: usize, inputs: usize) -> StoredTensor {
    let mut rows = QuantizedRows::zeroed(scheme, outputs, inputs);
    let codes: Vec<u8> =
        (0..=u8::MAX >> (8 - scheme.bits)).filter(|code| scheme.values != Values::E4M3 || code & 127 < 127).collect();
    let by_value = |a: &&u8, b: &&u8| scheme.values.of(**a).total_cmp(&scheme.values.of(**b));
    let extremes = [codes.iter().max_by(by_value), codes.iter().min_by(by_value)].map(|code| *code.unwrap());
    let padded = rows.padded_columns();
    for (index, row) in rows.codes.chunks_mut(padded).enumerate() {
        row.fill_with(|| if index % 3 == 0 { extremes[index % 2] } else { codes[random.random_range(0..codes.len())] });
    }
    // These values are exact in every float type.
    rows.floats.fill_with(|| [(); 2].map(|()| random.random_range(-127..128) as f32 / 4096.0));
    rows.integers.fill_with(|| scheme.group_bits().map(|bits| random.random_range(0..1u16 << bits) as u8));
    StoredTensor::quantized("random", rows, scheme, &[outputs, inputs])
}

/// Makes rows that q8_0 represents exactly: scaled integers with a 127 in each block of 32. Some rows are all 127.
fn random_input(random: &mut StdRng, count: usize, width: usize, order: &[u32]) -> Activations {
    let mut rows = Activations::default();
    rows.reshape(count, width);
    for row in 0..count {
        let (values, step) = (rows.row_mut(row), [1.0, -0.25, 8.0][row % 3]);
        for (depth, &input) in order.iter().enumerate() {
            let whole = if depth % 32 == 0 || row % 4 == 1 { 127 } else { random.random_range(-127..128) };
            values[input as usize] = whole as f32 * step;
        }
    }
    rows
}

/// Returns each output in f64, with the error that is tolerated in it.
fn reference(input: &[f32], matrix: &StoredTensor) -> Vec<(f64, f64)> {
    let weights = matrix.values().unwrap();
    let largest = weights.iter().fold(0f64, |largest, weight| largest.max(weight.abs().into()));
    let tolerance = 2e-5 * largest * input.iter().map(|value| f64::from(value.abs())).sum::<f64>();
    let product = |row: &[f32]| row.iter().zip(input).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
    weights.chunks(input.len()).map(|row| (product(row), tolerance)).collect()
}

/// Multiplies the listed rows by `matrix`, and returns the bits of each output row.
fn multiply(cpu: &Cpu, input: &Activations, rows: &[u32], matrix: &<Cpu as Backend>::Matrix) -> Vec<Vec<u32>> {
    let [mut selected, mut output] = Default::default();
    cpu.select(input, rows, &mut selected).unwrap();
    cpu.linear(&selected, matrix, &mut output).unwrap();
    (0..rows.len()).map(|row| bytemuck::cast_slice(output.row(row)).to_vec()).collect()
}

/// Returns the product of all rows, after checking that smaller batches give the same bits.
fn multiply_in_any_batch(cpu: &Cpu, input: &Activations, matrix: &<Cpu as Backend>::Matrix) -> Vec<Vec<f32>> {
    let all: Vec<u32> = (0..input.count() as u32).collect();
    let together = multiply(cpu, input, &all, matrix);
    for count in [1, 2, 3, 4, 5, 6, 11] {
        assert!(multiply(cpu, input, &all[count..2 * count], matrix) == together[count..2 * count], "{count} rows");
    }
    together.iter().map(|row| bytemuck::cast_slice(row).to_vec()).collect()
}

fn backends() -> impl Iterator<Item = Cpu> {
    let pool = Arc::new(ThreadPool::new(2).unwrap());
    Isa::present().map(move |isa| Cpu::new(isa, HalfType::Bf16, Arc::clone(&pool)))
}

#[test]
fn every_scheme_is_unpacked_exactly_and_multiplied_correctly_in_any_batch() {
    // The first width ends within a sub-block, and the second spans two k-blocks of the compute-bound loop.
    for (seed, scheme) in schemes().into_iter().enumerate() {
        for (outputs, inputs) in [(70, 300), (17, 2304)] {
            let random = &mut StdRng::seed_from_u64(seed as u64);
            let stored = random_matrix(random, scheme, outputs, inputs);
            let input = random_input(random, 29, inputs, &(0..inputs as u32).collect::<Vec<_>>());
            let expected: Vec<_> = (0..input.count()).map(|row| reference(input.row(row), &stored)).collect();
            for cpu in backends() {
                let (matrix, mut rows) = (cpu.load_head(&stored).unwrap(), Activations::default());
                cpu.embed(&matrix, &(0..outputs as u32).collect::<Vec<_>>(), 1.0, &mut rows).unwrap();
                let unpacked: Vec<f32> = (0..outputs).flat_map(|row| rows.row(row).to_vec()).collect();
                assert!(unpacked == stored.values().unwrap(), "{scheme:?}");
                let products = multiply_in_any_batch(&cpu, &input, &matrix).concat();
                for (&actual, (expected, tolerance)) in products.iter().zip(expected.concat()) {
                    assert!(
                        (f64::from(actual) - expected).abs() <= tolerance,
                        "{} {scheme:?}: {actual} for {expected}",
                        cpu.variant()
                    );
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::cases(40))]

    #[test]
    fn the_parts_of_a_fused_matrix_may_differ_in_scheme_and_input_order(
        seed: u64, inputs in 1..600usize, is_shuffled: bool,
        parts in prop::collection::vec((prop::sample::select(schemes()), 1..90usize), 2..5),
    ) {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut order: Vec<u32> = (0..inputs as u32).collect();
        order[..if is_shuffled { inputs } else { 0 }].shuffle(random);
        let input = random_input(random, 27, inputs, &order);
        let mut layer = |scheme, outputs| {
            StoredLinear::from(&random_matrix(random, scheme, outputs, inputs).with_input_order(order.clone()))
        };
        let (gate, up) = (layer(parts[0].0, parts[0].1), layer(parts[1].0, parts[0].1));
        let parts: Vec<_> = parts.iter().map(|&(scheme, outputs)| layer(scheme, outputs)).collect();
        for cpu in backends() {
            let alone =
                |part: &StoredLinear| multiply_in_any_batch(&cpu, &input, &cpu.load_head(&part.weight).unwrap());
            let fused = multiply_in_any_batch(&cpu, &input, &cpu.load_linear(&parts).unwrap());
            let gated = multiply_in_any_batch(&cpu, &input, &cpu.load_gated(&gate, &up, Activation::Silu).unwrap());
            let (gates, ups) = (alone(&gate), alone(&up));
            for row in 0..input.count() {
                let expected: Vec<_> = parts.iter().flat_map(|part| reference(input.row(row), &part.weight)).collect();
                prop_assert_eq!(fused[row].len(), expected.len());
                for (&actual, (expected, tolerance)) in fused[row].iter().zip(expected) {
                    prop_assert!((f64::from(actual) - expected).abs() <= tolerance);
                }
                for ((&actual, &gate), &up) in gated[row].iter().zip(&gates[row]).zip(&ups[row]) {
                    let expected = gate / (1.0 + (-gate).exp()) * up;
                    prop_assert!((actual - expected).abs() <= 1e-5 * expected.abs() + 1e-20);
                }
            }
        }
    }
}
