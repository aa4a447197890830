//! Tests every instruction set of this CPU against the portable back end and against the others, on random shapes with
//! partial tiles.

use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::backend::conformance::{attention, check_lora, ensure_close, experts, gated_delta, mlp, portable};
use crate::backend::encoding::{Encoding, Scheme};
use crate::backend::simd::{Dot, Kernel, Vector};
use crate::backend::{DType, Window};

fn tuned_backends(threads: usize) -> impl Iterator<Item = Cpu> {
    let pool = Arc::new(ThreadPool::new(threads).unwrap());
    let targets = Isa::present().flat_map(|isa| [(isa, HalfType::Bf16), (isa, HalfType::F16)]);
    targets.map(move |(isa, format)| Cpu::new(isa, format, Arc::clone(&pool)))
}

/// The first result for each 16-bit type and case, which every other instruction set must give too.
#[derive(Default)]
struct SameBits(HashMap<(HalfType, usize), String>);

impl SameBits {
    fn check(&mut self, cpu: &Cpu, case: usize, rows: &impl std::fmt::Debug) {
        let first = self.0.entry((cpu.target.format, case)).or_insert_with(|| format!("{rows:?}"));
        assert!(*first == format!("{rows:?}"), "{:?} differs from the plain kernels", cpu.target);
    }
}

const Q8_0: Encoding = Encoding::Quantized(Scheme::Q8_0);

#[test]
fn q8_0_is_exact_on_the_largest_bytes() {
    // Each block has a 127, so its scale is 1. The runs of 127 and -127 provoke overflow in 16-bit sums.
    let value = |row: usize, at: usize| {
        if at % 32 < 4 + row % 29 { 127 - 254 * (row % 2) as i32 } else { (row * at % 255) as i32 - 127 }
    };
    let values: Vec<f32> = (0..70 * 100).map(|at| value(at / 100, at % 100) as f32).collect();
    let expected = |a, b| (0..100).map(|at| value(a, at) * value(b, at)).sum::<i32>() as f32;
    let mut stored = StoredTensor::from_values(&values, &[70, 100]);
    stored.convert(Q8_0);
    for mut cpu in tuned_backends(2) {
        let (matrix, mut rows) = (cpu.load_head(&stored).unwrap(), Activations::default());
        cpu.embed(&matrix, &(0..13).collect::<Vec<_>>(), 1.0, &mut rows).unwrap();
        for (a, row) in
            cpu.head(&rows, &matrix, &(0..13).map(Query::plain).collect::<Vec<_>>()).unwrap().iter().enumerate()
        {
            assert_eq!(row.logits(), (0..70).map(|b| expected(a, b)).collect::<Vec<_>>());
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::cases(24))]

    #[test]
    fn linear_layers_and_norms_agree_and_are_batch_invariant(
        seed: u64, hidden in 24..150usize, inner in 8..150usize, extra in 1..20usize,
        tokens in prop::collection::vec(0..40u32, 1..45)
    ) {
        let sizes = [hidden, inner, extra];
        let [bf16, f16, f32] = [DType::BF16, DType::F16, DType::F32].map(Encoding::Float);
        let expected = mlp(&mut portable(Isa::detect().unwrap()), seed, sizes, &tokens, &[f32]).unwrap();
        let mut same = SameBits::default();
        for (mut cpu, mut alone) in tuned_backends(3).zip(tuned_backends(1)) {
            let format = cpu.target.format;
            let (own, mixed) = ([Encoding::Float(format.dtype())], [f32, f16, bf16, f32]);
            for (encodings, tolerance) in [(&own[..], format), (&mixed, HalfType::Bf16)] {
                let rows = mlp(&mut cpu, seed, sizes, &tokens, encodings).unwrap();
                same.check(&cpu, encodings.len(), &rows);
                ensure_close(tolerance, &rows, &expected).unwrap();
                let half = tokens.len() / 2;
                prop_assert_eq!(&mlp(&mut alone, seed, sizes, &tokens[half..], encodings).unwrap()[..], &rows[half..]);
            }
        }
    }

    #[test]
    fn adapters_agree_and_are_batch_invariant(seed: u64, hidden in 24..150usize, inner in 8..300usize, extra in 1..20usize) {
        let [bf16, f32] = [DType::BF16, DType::F32].map(Encoding::Float);
        for cpu in tuned_backends(3).step_by(2) {
            for encodings in [&[bf16][..], &[Q8_0], &[f32, bf16]] {
                check_lora(&cpu, seed, [hidden, inner, extra], encodings, HalfType::Bf16).unwrap();
            }
        }
    }

    #[test]
    fn q8_0_agrees_with_candle_and_is_batch_invariant(
        seed: u64, hidden in 24..150usize, inner in 8..150usize, extra in 1..20usize,
        tokens in prop::collection::vec(0..40u32, 1..45)
    ) {
        let (sizes, half) = ([hidden, inner, extra], tokens.len() / 2);
        let expected = mlp(&mut portable(Isa::best()), seed, sizes, &tokens, &[Q8_0]).unwrap();
        let mut same = SameBits::default();
        for (mut cpu, mut alone) in tuned_backends(3).zip(tuned_backends(1)).step_by(2) {
            let rows = mlp(&mut cpu, seed, sizes, &tokens, &[Q8_0]).unwrap();
            same.check(&cpu, 0, &rows);
            ensure_close(HalfType::Bf16, &rows, &expected).unwrap();
            prop_assert_eq!(&mlp(&mut alone, seed, sizes, &tokens[half..], &[Q8_0]).unwrap()[..], &rows[half..]);
        }
    }

    #[test]
    fn experts_agree_and_are_batch_invariant(
        seed: u64, num_experts in 1..70usize, top_k in 1..9usize, hidden_size in 24..100usize,
        intermediate_size in 8..80usize, shared_intermediate_size in prop::option::of(8..80usize), renormalize: bool,
        tokens in prop::collection::vec(0..40u32, 1..90)
    ) {
        let (top_k, last) = (top_k.min(num_experts), tokens.len() - 1);
        let shape =
            ExpertsShape { num_experts, top_k, hidden_size, intermediate_size, shared_intermediate_size, renormalize };
        let [bf16, f32] = [DType::BF16, DType::F32].map(Encoding::Float);
        let (expected, routes) = experts(&mut portable(Isa::best()), seed, shape, &tokens, &[f32]).unwrap();
        let mut same = SameBits::default();
        for (mut cpu, mut alone) in tuned_backends(3).zip(tuned_backends(1)).step_by(2) {
            for (case, encodings) in [&[bf16][..], &[Q8_0], &[Q8_0, Q8_0, bf16, f32, f32]].into_iter().enumerate() {
                let (rows, own_routes) = experts(&mut cpu, seed, shape, &tokens, encodings).unwrap();
                same.check(&cpu, case, &rows);
                prop_assert_eq!(&own_routes, &routes);
                ensure_close(HalfType::Bf16, &rows, &expected).unwrap();
                for first in [last / 2, last] {
                    let (fewer, _) = experts(&mut alone, seed, shape, &tokens[first..], encodings).unwrap();
                    prop_assert!(fewer == rows[first..]);
                }
            }
        }
    }

    #[test]
    fn attention_agrees_and_is_independent_of_chunking(
        seed: u64, kv_heads in 1..3usize, group in 1..8usize, head_size in prop::sample::select(&[6, 24, 64, 80][..]),
        lengths in prop::collection::vec(1..330usize, 1..3), chunk in 20..70usize,
        window in prop_oneof![Just(Window::Full), (1..40usize).prop_map(Window::Sliding), (40..300usize).prop_map(Window::Sliding)],
    ) {
        let shape = AttentionShape { layers: 2, query_heads: kv_heads * group, kv_heads, head_size };
        let expected = attention(&mut portable(Isa::detect().unwrap()), seed, shape, window, &lengths, 200).unwrap();
        let mut same = SameBits::default();
        for (mut cpu, mut alone) in tuned_backends(3).zip(tuned_backends(1)) {
            let rows = attention(&mut cpu, seed, shape, window, &lengths, 1000).unwrap();
            same.check(&cpu, 0, &rows);
            ensure_close(cpu.target.format, &rows, &expected).unwrap();
            prop_assert!(attention(&mut alone, seed, shape, window, &lengths, chunk).unwrap() == rows);
        }
    }

    #[test]
    fn gated_delta_agrees_and_is_independent_of_chunking(
        seed: u64, key_heads in 1..3usize, group in 1..4usize, key_size in 4..40usize, value_size in 4..60usize,
        conv_kernel_size in 2..6usize, lengths in prop::collection::vec(1..150usize, 1..4), chunk in 1..40usize,
    ) {
        let value_heads = key_heads * group;
        let shape = DeltaShape { layers: 2, key_heads, value_heads, key_size, value_size, conv_kernel_size };
        let expected = gated_delta(&mut portable(Isa::detect().unwrap()), seed, shape, &lengths, 100).unwrap();
        let mut same = SameBits::default();
        for (mut cpu, mut alone) in tuned_backends(3).zip(tuned_backends(1)) {
            let rows = gated_delta(&mut cpu, seed, shape, &lengths, 1000).unwrap();
            same.check(&cpu, 0, &rows);
            ensure_close(cpu.target.format, &rows, &expected).unwrap();
            prop_assert!(gated_delta(&mut alone, seed, shape, &lengths, chunk).unwrap() == rows);
        }
    }
}

struct Exp(f32);

impl Kernel for Exp {
    type Output = f32;

    #[inline(always)]
    fn run<D: Dot>(self) -> f32 {
        D::Vector::splat(self.0).exp().lanes()[5]
    }
}

#[test]
fn exp_is_accurate_and_exact_where_attention_needs_it() {
    for isa in Isa::present() {
        for x in (-8690..8790).map(|hundredths| hundredths as f32 / 100.0) {
            assert!((f64::from(isa.run(Exp(x))) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "{isa}: {x}");
        }
        assert_eq!([0.0, -88.0, -1e30, f32::NEG_INFINITY].map(|x| isa.run(Exp(x))), [1.0, 0.0, 0.0, 0.0]);
        assert!(isa.run(Exp(f32::NAN)).is_nan());
    }
}

struct RoundToBf16(f32);

impl Kernel for RoundToBf16 {
    type Output = f32;

    #[inline(always)]
    fn run<D: Dot>(self) -> f32 {
        D::Vector::splat(self.0).round_to_bf16().lanes()[11]
    }
}

#[test]
fn rounding_to_bf16_is_to_nearest_even_and_leaves_multiples_of_2_to_the_minus_63() {
    let (least, step) = (2f32.powi(-56), 2f32.powi(-63));
    let values = (0..=u16::MAX).flat_map(|high| [0, 1, 0x7fff, 0x8000, 0x8001].map(|low| u32::from(high) << 16 | low));
    for (isa, value) in Isa::present().flat_map(|isa| values.clone().map(move |bits| (isa, f32::from_bits(bits)))) {
        let rounded = isa.run(RoundToBf16(value));
        match value.abs() {
            size if size < least => assert_eq!(rounded, (value / step).round_ties_even() * step),
            size if size < 2f32.powi(112) => assert_eq!(rounded, half::bf16::from_f32(value).to_f32()),
            _ => assert!(rounded.is_nan()),
        }
    }
}
