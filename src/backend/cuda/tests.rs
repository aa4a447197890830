//! Compares each kernel with the portable back end. These tests need a GPU, or an emulator of one.

use std::process::Command;

use super::*;
use crate::backend::conformance::{self, ensure_close};
use crate::backend::device_logits::Download;
use crate::backend::encoding::{Encoding, Scheme};
use crate::backend::{PAGE_TOKENS, PageTable, StoredSharedExpert, Window};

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
    let ptx = gpu::compile(&macros(KernelConfig { attention: *shape, delta: Some(*delta), experts: None, half_type }))
        .unwrap();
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

fn check_attention(
    cuda: &mut Cuda,
    seed: u64,
    shape: AttentionShape,
    window: Window,
    lengths: &[usize],
    chunks: &[usize],
) {
    let expected = conformance::attention(&mut conformance::portable(Isa::best()), seed, shape, window, lengths, 200);
    let rows = conformance::attention(cuda, seed, shape, window, lengths, 1000).unwrap();
    ensure_close(cuda.gpu.half_type, &rows, &expected.unwrap()).unwrap();
    for &chunk in chunks {
        assert!(
            conformance::attention(cuda, seed, shape, window, lengths, chunk).unwrap() == rows,
            "{window:?} {chunk}"
        );
    }
}

#[test]
fn attention_agrees_and_is_invariant_to_chunking_and_split_kv() {
    for (seed, (shape, half_type)) in (0..).zip(shapes()) {
        // With 20 query heads for each KV head, the prompt has too many tiles for all of them to use split-KV.
        let lengths = [if shape.group() == 20 { 600 } else { 270 }, 1, 33, 128];
        check_attention(
            &mut backend(&shape, half_type, GemmProvider::Custom),
            seed,
            shape,
            Window::Full,
            &lengths,
            &[43],
        );
    }
}

#[test]
fn windowed_attention_agrees_and_is_invariant_to_chunking_and_split_kv() {
    // Within some tiles, a later query's window starts a page or a segment after the first query's. The longest window
    // has too many jobs for all tiles to use split-KV.
    let windows: [&[usize]; 4] = [&[1, 32, 130], &[5, 70], &[39], &[262]];
    let mut seeds = 0..;
    for ((shape, half_type), windows) in shapes().zip(windows) {
        let mut cuda = backend(&shape, half_type, GemmProvider::Custom);
        let (lengths, chunks): (_, &[_]) = if shape.group() == 20 { ([700, 1], &[91]) } else { ([290, 33], &[43, 7]) };
        for (&size, seed) in windows.iter().zip(&mut seeds) {
            check_attention(&mut cuda, seed, shape, Window::Sliding(size), &lengths, chunks);
        }
    }
}

#[test]
fn a_window_bounds_the_staged_page_tables() {
    let (shape, half_type) = shapes().next().unwrap();
    let (cuda, window) = (backend(&shape, half_type, GemmProvider::Custom), Window::Sliding(4096));
    let spec = CacheSpec { shape, windows: vec![window; 3] };
    let capacity = |context| Capacity { pages: 1, states: 0, tokens: 512, sequences: 256, context };
    let [short, long] = [10_000, 1_000_000].map(|context| cuda.attention_scratch_bytes(&spec, capacity(context)));
    assert_eq!(short, long);
    // The largest step fits: every span's window starts in the last slot of a page and ends in the first of another.
    let (mut cache, mut plan) = (cuda.new_cache(&spec, capacity(1_000_000)).unwrap(), Plan::default());
    let position = 10_000 * PAGE_TOKENS - 2;
    let table = PageTable { first: window.first_page(position), pages: vec![2; 140] };
    (0..128).for_each(|_| _ = plan.push_span(&[0; 3], position, &vec![table.clone(); 3], 0));
    (0..128).for_each(|_| _ = plan.push_span(&[0], position, &vec![table.clone(); 3], 0));
    cuda.begin(&plan, &[], &mut cache).unwrap();
    plan.spans[7].page_tables[2].first += 1;
    assert!(cuda.begin(&plan, &[], &mut cache).is_err_and(|error| error.to_string().contains("does not cover")));
}

/// Few experts with ragged widths and a shared one, and more experts than a warp has lanes.
const EXPERTS_SHAPES: [ExpertsShape; 2] = [
    ExpertsShape {
        num_experts: 5,
        top_k: 2,
        hidden_size: 203,
        intermediate_size: 77,
        shared_intermediate_size: Some(40),
        renormalize: true,
    },
    ExpertsShape {
        num_experts: 70,
        top_k: 9,
        hidden_size: 64,
        intermediate_size: 32,
        shared_intermediate_size: None,
        renormalize: false,
    },
];

#[test]
fn experts_agree_in_every_encoding_and_tile_size() {
    for ((shape, half_type), experts) in shapes().zip(EXPERTS_SHAPES) {
        let mut cuda = backend(&shape, half_type, GemmProvider::Custom);
        let (float, q8_0) = (Encoding::Float(half_type.dtype()), Encoding::Quantized(Scheme::Q8_0));
        let mixed = [q8_0, q8_0, Encoding::Quantized(Scheme::Q4_K), q8_0, float];
        for (encodings, tolerance) in [(&[float][..], half_type), (&[q8_0], HalfType::Bf16), (&mixed, HalfType::Bf16)] {
            for count in [1, 70, 270] {
                let tokens: Vec<u32> = (0..count).map(|row| row * 7 % 40).collect();
                let portable = &mut conformance::portable(Isa::best());
                let expected = conformance::experts(portable, 1, experts, &tokens, encodings).unwrap();
                let (rows, routes) = conformance::experts(&mut cuda, 1, experts, &tokens, encodings).unwrap();
                assert_eq!(routes, expected.1);
                ensure_close(tolerance, &rows, &expected.0).unwrap();
            }
        }
    }
}

#[test]
fn a_tokens_experts_do_not_depend_on_its_companions_even_if_they_are_nan() {
    let ((attention, half_type), shape) = (shapes().next().unwrap(), EXPERTS_SHAPES[0]);
    let (cuda, hidden) = (backend(&attention, half_type, GemmProvider::Custom), shape.hidden_size);
    let mut random = conformance::Random::new(0);
    let mut mlp = |width, encoding| {
        let [gate, up, down] = [[width, hidden], [width, hidden], [hidden, width]].map(|shape| {
            let mut weight = random.tensor(&shape);
            weight.convert(encoding);
            StoredLinear { weight, bias: None }
        });
        StoredMlp { gate, up, down }
    };
    let encodings = [Encoding::Float(half_type.dtype()), Encoding::Quantized(Scheme::Q8_0)];
    let experts = (0..shape.num_experts).map(|index| mlp(shape.intermediate_size, encodings[index % 2])).collect();
    let shared = Some(StoredSharedExpert { mlp: mlp(40, encodings[0]), gate: random.tensor(&[1, hidden]) });
    let router = random.tensor(&[shape.num_experts, hidden]);
    let weights = cuda.load_experts(&StoredExperts { shape, router, experts, shared }).unwrap();
    // Token 0 is NaN. The padding rows of a step are token 0 too.
    let mut table = random.tensor(&[40, hidden]).values().unwrap();
    table[0] = f32::NAN;
    let table = cuda.load_embedding(&StoredTensor::from_values(&table, &[40, hidden])).unwrap();
    let norm = cuda.load_norm(&random.tensor(&[hidden]), 1e-5).unwrap();
    let capacity = Capacity { pages: 0, states: 0, tokens: 300, sequences: 1, context: 300 };
    let (mut routes, [mut residual, mut normed, mut output]) =
        (cuda.new_routes(1, shape.top_k, capacity).unwrap(), Default::default());
    let mut first_seen = std::collections::HashMap::new();
    // The steps of 1 to 9 tokens have the same launches, so the later ones replay a graph.
    for count in [300, 70, 20, 9, 1, 2, 5] {
        let tokens: Vec<u32> = (0..count).map(|row| (count + row * 7) % 40).collect();
        cuda.embed(&table, &tokens, 1.0, &mut residual).unwrap();
        cuda.add_norm(&mut residual, None, &norm, &mut normed).unwrap();
        cuda.experts(&normed, &weights, Some((&mut routes, 0)), &mut output).unwrap();
        cuda.finish_without_head().unwrap();
        let ids = cuda.read_routes(&routes, tokens.len()).unwrap();
        for (row, (&token, ids)) in tokens.iter().zip(ids.chunks(shape.top_k)).enumerate() {
            let mut values = vec![0.0; hidden];
            output.download(row, &mut values).unwrap();
            assert!(values.iter().all(|value| value.is_nan() == (token == 0)));
            assert!(ids[0] != ids[1] && ids.iter().all(|&id| usize::from(id) < shape.num_experts));
            let result = (values, ids.to_vec());
            assert!(
                token == 0 || *first_seen.entry(token).or_insert_with(|| result.clone()) == result,
                "{count} {row}"
            );
        }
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
        let ptx =
            gpu::compile(&macros(KernelConfig { attention: shape, delta: Some(*delta), experts: None, half_type }))
                .unwrap();
        std::fs::write(folder.path().join("kernels.ptx"), ptx.to_src()).unwrap();
        for card in ["sm_80", "sm_90"] {
            let output = Command::new("ptxas").args(["-v", "-arch", card, "kernels.ptx"]).current_dir(&folder).output();
            let report = String::from_utf8(output.expect("the toolkit's ptxas is on the PATH").stderr).unwrap();
            let spills: Vec<_> = report.lines().filter(|line| line.contains("spill")).collect();
            assert!(
                spills.len() >= gpu::KERNEL_NAMES.len()
                    && spills.iter().all(|line| line.contains(" 0 bytes spill stores, 0 bytes spill loads")),
                "{report}"
            );
        }
    }
}
