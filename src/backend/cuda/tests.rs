//! Compares each kernel with the portable back end. These tests need a GPU, or an emulator of one.

use std::process::Command;

use super::*;
use crate::backend::conformance::{self, ensure_close};
use crate::backend::encoding::{Encoding, Scheme};

const SHAPES: [(usize, usize, usize); 4] = [(64, 1, 7), (128, 2, 2), (256, 1, 1), (64, 1, 20)];

fn shapes() -> impl Iterator<Item = (AttentionShape, HalfType)> {
    let shape =
        |(head_size, kv_heads, group)| AttentionShape { layers: 2, query_heads: kv_heads * group, kv_heads, head_size };
    SHAPES.map(shape).into_iter().zip([HalfType::Bf16, HalfType::F16].into_iter().cycle())
}

/// The head size of the published models, and small heads with several value heads for each key head.
const DELTA_SHAPES: [DeltaShape; 2] = [
    DeltaShape { layers: 2, key_heads: 1, value_heads: 1, key_size: 128, value_size: 128, conv_kernel_size: 4 },
    DeltaShape { layers: 2, key_heads: 2, value_heads: 6, key_size: 48, value_size: 16, conv_kernel_size: 3 },
];

fn backend(shape: &AttentionShape, half_type: HalfType, provider: GemmProvider) -> Cuda {
    backend_with(shape, &gated_delta::PLACEHOLDER_SHAPE, half_type, provider)
}

fn backend_with(shape: &AttentionShape, delta: &DeltaShape, half_type: HalfType, provider: GemmProvider) -> Cuda {
    let device = Device::new_cuda(0).unwrap();
    let ptx = gpu::compile(&macros(KernelConfig { attention: *shape, delta: Some(*delta), half_type })).unwrap();
    let gpu = Gpu::open(device.as_cuda_device().unwrap().cuda_stream().context(), ptx, half_type).unwrap();
    Cuda::new(&gpu, Isa::detect().unwrap(), Some(provider), true).unwrap()
}

#[test]
fn linear_layers_agree_and_the_custom_matmul_is_batch_invariant() {
    for (seed, (shape, half_type)) in (0..2).zip(shapes()) {
        let (sizes, tokens): (_, Vec<u32>) = ([203, 141, 5], (0..2100).map(|row| row * 7 % 40).collect());
        let float = [Encoding::Float(half_type.dtype())];
        let reference = |encodings| {
            conformance::mlp(&mut conformance::portable(Isa::best()), seed, sizes, &tokens, encodings).unwrap()
        };
        let rows =
            conformance::mlp(&mut backend(&shape, half_type, GemmProvider::Cublas), seed, sizes, &tokens, &float)
                .unwrap();
        ensure_close(half_type, &rows, &reference(&float)).unwrap();
        let q8_0 = [Encoding::Quantized(Scheme::Q8_0)];
        let mixed = [Scheme::Q8_0, Scheme::Q4_K, Scheme::Q6_K, Scheme::Q8_0].map(Encoding::Quantized);
        for (encodings, tolerance) in [(&float[..], half_type), (&q8_0, HalfType::Bf16), (&mixed, HalfType::Bf16)] {
            let mut cuda = backend(&shape, half_type, GemmProvider::Custom);
            let rows = conformance::mlp(&mut cuda, seed, sizes, &tokens, encodings).unwrap();
            ensure_close(tolerance, &rows, &reference(encodings)).unwrap();
            for count in [1, 20, 70, 300] {
                assert!(
                    conformance::mlp(&mut cuda, seed, sizes, &tokens[9..9 + count], encodings).unwrap()
                        == rows[9..9 + count]
                );
            }
        }
    }
}

#[test]
fn attention_agrees_and_is_invariant_to_chunking_and_split_kv() {
    for (seed, (shape, half_type)) in (0..).zip(shapes()) {
        // With 20 query heads for each KV head, the prompt has too many tiles for all of them to use split-KV.
        let lengths = [if shape.group() == 20 { 600 } else { 270 }, 1, 33, 128];
        let expected =
            conformance::attention(&mut conformance::portable(Isa::detect().unwrap()), seed, shape, &lengths, 200)
                .unwrap();
        let mut cuda = backend(&shape, half_type, GemmProvider::Custom);
        let rows = conformance::attention(&mut cuda, seed, shape, &lengths, 1000).unwrap();
        ensure_close(half_type, &rows, &expected).unwrap();
        assert!(conformance::attention(&mut cuda, seed, shape, &lengths, 43).unwrap() == rows);
    }
}

#[test]
fn gated_delta_agrees_and_is_invariant_to_chunking() {
    for ((shape, half_type), delta) in shapes().zip(DELTA_SHAPES) {
        let lengths = [70, 1, 17];
        let expected =
            conformance::gated_delta(&mut conformance::portable(Isa::detect().unwrap()), 1, delta, &lengths, 100)
                .unwrap();
        let mut cuda = backend_with(&shape, &delta, half_type, GemmProvider::Custom);
        let rows = conformance::gated_delta(&mut cuda, 1, delta, &lengths, 1000).unwrap();
        ensure_close(half_type, &rows, &expected).unwrap();
        for chunk in [1, 9] {
            assert!(conformance::gated_delta(&mut cuda, 1, delta, &lengths, chunk).unwrap() == rows);
        }
    }
}

#[test]
fn logits_reductions_agree_with_the_host() {
    let (shape, half_type) = shapes().next().unwrap();
    let mut cuda = backend(&shape, half_type, GemmProvider::Cublas);
    for (seed, width) in (0..).zip([100, 341, 1025, 151_936]) {
        self_check::check_logits_reduction(&mut cuda, seed, width).unwrap();
    }
}

#[test]
fn no_kernel_spills_registers() {
    let folder = tempfile::tempdir().unwrap();
    for ((shape, half_type), delta) in shapes().zip(DELTA_SHAPES.iter().cycle()) {
        let ptx = gpu::compile(&macros(KernelConfig { attention: shape, delta: Some(*delta), half_type })).unwrap();
        std::fs::write(folder.path().join("kernels.ptx"), ptx.to_src()).unwrap();
        for card in ["sm_80", "sm_90"] {
            let output = Command::new("ptxas").args(["-v", "-arch", card, "kernels.ptx"]).current_dir(&folder).output();
            let report = String::from_utf8(output.expect("the toolkit's ptxas is on the PATH").stderr).unwrap();
            let spills: Vec<_> = report.lines().filter(|line| line.contains("spill")).collect();
            assert!(
                spills.len() >= 17
                    && spills.iter().all(|line| line.contains(" 0 bytes spill stores, 0 bytes spill loads")),
                "{report}"
            );
        }
    }
}
