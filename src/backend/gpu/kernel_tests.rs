//! Compares each kernel of a device with the portable back end. [`kernel_tests`] makes these functions the tests of one
//! kind of device. They need a GPU, or an emulator of one.

use std::sync::Arc;

use super::backend::{Gpu, MatmulOptions};
use super::blas_probe::BlasUse;
use super::device::Device;
use super::disk_cache::DiskCache;
use super::self_check;
use super::tiles::Tile;
use crate::backend::conformance::{self, ensure_close};
use crate::backend::device_logits::Download;
use crate::backend::encoding::{Encoding, Offset, Scheme};
use crate::backend::*;

pub type Open = fn(&KernelConfig) -> Arc<dyn Device>;

macro_rules! kernel_tests {
    ($open:expr) => {
        kernel_tests!(
            $open;
            linear_layers_agree_and_every_tile_gives_the_same_bits,
            every_encoding_expands_to_its_weights_with_the_same_bits_in_every_tile,
            attention_agrees_and_is_invariant_to_chunking_and_split_kv,
            a_long_context_gives_the_same_bits_when_its_prefill_is_split,
            segments_that_grow_with_the_context_give_the_same_bits_when_split,
            windowed_attention_agrees_and_is_invariant_to_chunking_and_split_kv,
            a_window_bounds_the_staged_page_tables,
            experts_agree_in_every_encoding_and_tile_size,
            a_tokens_experts_do_not_depend_on_its_companions_even_if_they_are_nan,
            adapters_agree_over_every_kind_of_matrix_and_are_batch_invariant,
            gated_delta_agrees_and_is_invariant_to_chunking,
            logits_reductions_agree_with_the_host,
            the_start_up_check_passes,
        );
    };
    ($open:expr; $($name:ident,)*) => {
        $(
            #[test]
            fn $name() {
                $crate::backend::gpu::kernel_tests::$name($open);
            }
        )*
    };
}
pub(crate) use kernel_tests;

const TILES: [Tile; 3] = [Tile::Small, Tile::Medium, Tile::Large];
const SHAPES: [(usize, usize, usize); 4] = [(64, 1, 7), (128, 2, 2), (256, 1, 1), (64, 1, 20)];

pub fn shapes() -> impl Iterator<Item = (AttentionShape, HalfType)> {
    let shape =
        |(head_size, kv_heads, group)| AttentionShape { layers: 2, query_heads: kv_heads * group, kv_heads, head_size };
    SHAPES.map(shape).into_iter().zip([HalfType::Bf16, HalfType::F16].into_iter().cycle())
}

/// The head size of the published models, and small heads with several value heads for each key head.
pub const DELTA_SHAPES: [DeltaShape; 2] = [
    DeltaShape { layers: 2, key_heads: 1, value_heads: 1, key_size: 128, value_size: 128, conv_kernel_size: 4 },
    DeltaShape { layers: 2, key_heads: 2, value_heads: 6, key_size: 48, value_size: 16, conv_kernel_size: 3 },
];

/// Every GGUF type, and safetensors schemes that have each kind of code, offset, block and float among them.
pub fn schemes() -> Vec<Scheme> {
    use Scheme as S;
    let mut all = vec![S::Q4_K, S::Q6_K, S::Q8_0, S::Q5_0, S::Q5_K, S::Q3_K, S::Q2_K, S::Q4_0, S::Q4_1, S::Q5_1];
    all.extend([S::IQ4_NL, S::IQ4_XS, S::MXFP4, S::fp8(128, DType::F32), S::symmetric("int8", 8, 256, DType::BF16)]);
    all.push(S::symmetric("int4", 4, 128, DType::F16).with_offset("int4", Offset::ZeroPoint));
    all.push(S::symmetric("int4", 4, 64, DType::BF16).with_offset("int4", Offset::Block));
    all.push(S::symmetric("int8", 8, 32, DType::F32).with_offset("int8", Offset::ZeroPoint));
    all.push(S::symmetric("int8", 8, 64, DType::F16).with_offset("int8", Offset::Block));
    all
}

pub fn config(attention: AttentionShape, delta: Option<DeltaShape>, half_type: HalfType) -> KernelConfig {
    KernelConfig { attention, delta, experts: None, has_adapters: false, half_type, schemes: Vec::new() }
}

pub fn backend_on(device: &Arc<dyn Device>, blas: BlasUse, tile: Option<Tile>) -> Gpu {
    let options = MatmulOptions { blas, tile, cache: DiskCache::default() };
    Gpu::new(device, options, Isa::detect().unwrap(), &Arc::new(ThreadPool::new(2).unwrap())).unwrap()
}

fn backend(open_device: Open, shape: &AttentionShape, half_type: HalfType) -> Gpu {
    backend_on(&open_device(&config(*shape, None, half_type)), BlasUse::Never, None)
}

pub fn linear_layers_agree_and_every_tile_gives_the_same_bits(open_device: Open) {
    for (seed, (shape, half_type)) in (0..2).zip(shapes()) {
        let device = open_device(&config(shape, None, half_type));
        let (sizes, tokens): (_, Vec<u32>) = ([331, 141, 5], (0..140).map(|row| row * 7 % 40).collect());
        let (float, [q8_0, q4_k, q6_k]) =
            (Encoding::Float(half_type.dtype()), [Scheme::Q8_0, Scheme::Q4_K, Scheme::Q6_K].map(Encoding::Quantized));
        // In the mixed layers, neighbouring parts cannot share a matmul. With seeds 7 and 15, columns are out of order.
        let cases: [(&[_], _); 5] =
            [(&[float], seed), (&[q4_k], seed), (&[q8_0, q4_k, q6_k, float], seed), (&[q4_k], 7), (&[q8_0], 15)];
        for (encodings, seed) in cases.into_iter().take(if half_type == HalfType::Bf16 { 5 } else { 2 }) {
            let run = |tile, tokens| {
                conformance::mlp(&mut backend_on(&device, BlasUse::Never, Some(tile)), seed, sizes, tokens, encodings)
                    .unwrap()
            };
            let rows = run(Tile::Large, &tokens);
            let expected = conformance::mlp(&mut conformance::portable(Isa::best()), seed, sizes, &tokens, encodings);
            ensure_close(if encodings == [float] { half_type } else { HalfType::Bf16 }, &rows, &expected.unwrap())
                .unwrap();
            for (tile, count) in TILES.into_iter().flat_map(|tile| [1, 20, 70].map(|count| (tile, count))) {
                assert!(run(tile, &tokens[9..9 + count]) == rows[9..9 + count], "{encodings:?} {tile:?} {count}");
            }
        }
    }
}

/// Reads each weight back by multiplying it with a one-hot row.
fn check_expansion(device: &Arc<dyn Device>, scheme: Scheme) {
    let (rows, columns, gpu) = (37, 288, backend_on(device, BlasUse::Never, Some(Tile::Medium)));
    let weights = conformance::Random::new(1).codes(Encoding::Quantized(scheme), [rows, columns]);
    let one_hot = Vec::from_iter((0..columns * columns).map(|at| f32::from(at / columns == at % columns)));
    let table = gpu.load_embedding(&StoredTensor::from_values(&one_hot, &[columns; 2])).unwrap();
    let norm = StoredTensor::from_values(&vec![(columns as f32).sqrt().recip(); columns], &[columns]);
    let (norm, matrix) = (gpu.load_norm(&norm, 0.0).unwrap(), gpu.load_linear(&[(&weights).into()]).unwrap());
    let [mut residual, mut normed, mut product, mut embedded] = Default::default();
    gpu.embed(&table, &Vec::from_iter(0..columns as u32), 1.0, &mut residual).unwrap();
    gpu.add_norm(&mut residual, None, &norm, &mut normed).unwrap();
    gpu.linear(&normed, &matrix, &mut product).unwrap();
    gpu.embed(&matrix, &Vec::from_iter(0..rows as u32), 1.0, &mut embedded).unwrap();
    gpu.submit().and_then(|()| gpu.wait()).unwrap();
    let (mut by_column, mut by_row) = (vec![vec![0.0; rows]; columns], vec![0.0; columns]);
    by_column.iter_mut().enumerate().for_each(|(column, values)| product.download(column, values).unwrap());
    // The scale, the offset and the weight are each rounded once.
    let half_ulp = if device.properties().half_type == HalfType::Bf16 { 1.0 / 256.0 } else { 1.0 / 2048.0 };
    for (row, expected) in weights.values().unwrap().chunks(columns).enumerate() {
        embedded.download(row, &mut by_row).unwrap();
        for (column, &weight) in expected.iter().enumerate() {
            let group = expected.chunks(scheme.group).nth(column / scheme.group).unwrap();
            let tolerance = 3.0 * half_ulp * group.iter().fold(0f32, |max, weight| max.max(weight.abs())) + 1e-5;
            let ours = by_column[column][row];
            assert!(
                ours == by_row[column] && (ours - weight).abs() <= tolerance,
                "{scheme:?} {row} {column}: {ours} {weight}"
            );
        }
    }
}

pub fn every_encoding_expands_to_its_weights_with_the_same_bits_in_every_tile(open_device: Open) {
    for (shape, half_type) in shapes().take(2) {
        let device = open_device(&config(shape, None, half_type));
        // Only the first schemes have code that is particular to f16.
        for scheme in schemes().into_iter().take(if half_type == HalfType::Bf16 { usize::MAX } else { 3 }) {
            check_expansion(&device, scheme);
            let open = |tile| Ok(backend_on(&device, BlasUse::Never, Some(tile)));
            let checked = self_check::check_matmul(open, Encoding::Quantized(scheme), half_type, Isa::best());
            checked.unwrap_or_else(|error| panic!("{scheme:?}: {error:#}"));
        }
    }
}

pub fn check_attention(
    (gpu, half_type): (&mut Gpu, HalfType),
    seed: u64,
    shape: AttentionShape,
    window: Window,
    lengths: &[usize],
    chunks: &[usize],
) {
    let expected = conformance::attention(&mut conformance::portable(Isa::best()), seed, shape, window, lengths, 200);
    let rows = conformance::attention(gpu, seed, shape, window, lengths, 10_000).unwrap();
    ensure_close(half_type, &rows, &expected.unwrap()).unwrap();
    for &chunk in chunks {
        assert!(
            conformance::attention(gpu, seed, shape, window, lengths, chunk).unwrap() == rows,
            "{window:?} {chunk}"
        );
    }
}

pub fn attention_agrees_and_is_invariant_to_chunking_and_split_kv(open_device: Open) {
    for (seed, (shape, half_type)) in (0..).zip(shapes()) {
        // In chunks, the last tokens of the first three sequences run in the decoding kernel, two of them with
        // split-KV.
        let lengths = [302, 259, 44, 1, 128];
        check_attention(
            (&mut backend(open_device, &shape, half_type), half_type),
            seed,
            shape,
            Window::Full,
            &lengths,
            &[43],
        );
    }
}

pub fn a_long_context_gives_the_same_bits_when_its_prefill_is_split(open_device: Open) {
    let (shape, half_type) = shapes().nth(1).unwrap();
    // The last chunk has more than nine segments before it, and few tiles. In the whole prompt, no tile is split.
    let shape = AttentionShape { query_heads: 2, kv_heads: 1, ..shape };
    check_attention(
        (&mut backend(open_device, &shape, half_type), half_type),
        1,
        shape,
        Window::Full,
        &[1330],
        &[650, 1329],
    );
}

pub fn segments_that_grow_with_the_context_give_the_same_bits_when_split(open_device: Open) {
    let (shape, half_type) = shapes().next().unwrap();
    // From position 8,192 on, a segment has 256 positions. The last token is decoded with split-KV.
    let shape = AttentionShape { query_heads: 1, ..shape };
    check_attention(
        (&mut backend(open_device, &shape, half_type), half_type),
        1,
        shape,
        Window::Full,
        &[8601],
        &[4300],
    );
}

pub fn windowed_attention_agrees_and_is_invariant_to_chunking_and_split_kv(open_device: Open) {
    // Within some tiles, a later query's window starts a page or a segment after the first query's. The longest window
    // has enough segments for split-KV.
    let windows: [&[usize]; 4] = [&[1, 32, 130], &[5, 70], &[39], &[262]];
    let mut seeds = 0..;
    for ((shape, half_type), windows) in shapes().zip(windows) {
        let mut gpu = backend(open_device, &shape, half_type);
        let (lengths, chunks): (_, &[_]) = if shape.group() == 20 { ([456, 1], &[91]) } else { ([290, 33], &[43, 7]) };
        for (&size, seed) in windows.iter().zip(&mut seeds) {
            check_attention((&mut gpu, half_type), seed, shape, Window::Sliding(size), &lengths, chunks);
        }
    }
}

pub fn a_window_bounds_the_staged_page_tables(open_device: Open) {
    let (shape, half_type) = shapes().next().unwrap();
    let (gpu, window) = (backend(open_device, &shape, half_type), Window::Sliding(4096));
    let spec = CacheSpec { shape, windows: vec![window; 3] };
    let capacity = |context| Capacity { pages: 1, states: 0, tokens: 512, sequences: 256, context };
    let [short, long] = [10_000, 1_000_000].map(|context| gpu.attention_scratch_bytes(&spec, capacity(context)));
    assert_eq!(short, long);
    // The largest step fits: every span's window starts in the last slot of a page and ends in the first of another.
    let (mut cache, mut plan) = (gpu.new_cache(&spec, capacity(1_000_000)).unwrap(), Plan::default());
    let position = 10_000 * PAGE_TOKENS - 2;
    let table = PageTable { first: window.first_page(position), pages: vec![2; 140] };
    (0..128).for_each(|_| _ = plan.push_span(&[0; 3], position, &vec![table.clone(); 3], 0));
    (0..128).for_each(|_| _ = plan.push_span(&[0], position, &vec![table.clone(); 3], 0));
    gpu.begin(&plan, &[], &mut cache).unwrap();
    plan.spans[7].page_tables[2].first += 1;
    assert!(gpu.begin(&plan, &[], &mut cache).is_err_and(|error| error.to_string().contains("does not cover")));
}

/// Few experts with ragged widths and a shared one, and more experts than a warp has lanes.
pub const EXPERTS_SHAPES: [ExpertsShape; 2] = [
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

pub fn experts_agree_in_every_encoding_and_tile_size(open_device: Open) {
    for ((shape, half_type), experts) in shapes().zip(EXPERTS_SHAPES) {
        let device = open_device(&KernelConfig { experts: Some(experts), ..config(shape, None, half_type) });
        let (float, [q8_0, q4_k]) =
            (Encoding::Float(half_type.dtype()), [Scheme::Q8_0, Scheme::Q4_K].map(Encoding::Quantized));
        // The experts differ from each other, and then a gate from its up projection. With seeds 7 and 15, columns are
        // out of order.
        let cases: [(&[_], _); 5] = [
            (&[float], 1),
            (&[q8_0, q8_0, float, q4_k, q4_k, q8_0], 1),
            (&[q8_0, q4_k, float, q8_0], 1),
            (&[q4_k], 7),
            (&[q8_0], 15),
        ];
        for (encodings, seed) in cases.into_iter().take(if half_type == HalfType::Bf16 { 5 } else { 2 }) {
            let tokens: Vec<u32> = (0..70).map(|row| row * 7 % 40).collect();
            let run = |tile, tokens| {
                conformance::experts(&mut backend_on(&device, BlasUse::Never, tile), seed, experts, tokens, encodings)
                    .unwrap()
            };
            let expected =
                conformance::experts(&mut conformance::portable(Isa::best()), seed, experts, &tokens, encodings)
                    .unwrap();
            let (rows, routes) = run(None, &tokens);
            assert_eq!(routes, expected.1);
            ensure_close(if encodings == [float] { half_type } else { HalfType::Bf16 }, &rows, &expected.0).unwrap();
            for (tile, count) in TILES.into_iter().flat_map(|tile| [(tile, 1), (tile, 40)]) {
                assert!(run(Some(tile), &tokens[..count]).0 == rows[..count], "{encodings:?} {tile:?} {count}");
            }
        }
    }
}

pub fn a_tokens_experts_do_not_depend_on_its_companions_even_if_they_are_nan(open_device: Open) {
    let ((attention, half_type), shape) = (shapes().next().unwrap(), EXPERTS_SHAPES[0]);
    let device = open_device(&KernelConfig { experts: Some(shape), ..config(attention, None, half_type) });
    let (gpu, hidden) = (backend_on(&device, BlasUse::Never, None), shape.hidden_size);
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
    let weights = gpu.load_experts(&StoredExperts { shape, router, experts, shared }).unwrap();
    // Token 0 is NaN. The padding rows of a step are token 0 too.
    let mut table = random.tensor(&[40, hidden]).values().unwrap();
    table[0] = f32::NAN;
    let table = gpu.load_embedding(&StoredTensor::from_values(&table, &[40, hidden])).unwrap();
    let norm = gpu.load_norm(&random.tensor(&[hidden]), 1e-5).unwrap();
    let capacity = Capacity { pages: 0, states: 0, tokens: 300, sequences: 1, context: 300 };
    let (mut routes, [mut residual, mut normed, mut output]) =
        (gpu.new_routes(1, shape.top_k, capacity).unwrap(), Default::default());
    let mut first_seen = std::collections::HashMap::new();
    // The steps of 1 to 9 tokens are padded to 16, 1, 2 and 8 rows, and the last two replay a graph.
    for count in [300, 70, 20, 9, 1, 2, 5, 6, 7] {
        let tokens: Vec<u32> = (0..count).map(|row| (count + row * 7) % 40).collect();
        gpu.embed(&table, &tokens, 1.0, &mut residual).unwrap();
        gpu.add_norm(&mut residual, None, &norm, &mut normed).unwrap();
        gpu.experts(&normed, &weights, Some((&mut routes, 0)), &mut output).unwrap();
        gpu.submit().and_then(|()| gpu.wait()).unwrap();
        let ids = gpu.read_routes(&routes, tokens.len()).unwrap();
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

pub fn adapters_agree_over_every_kind_of_matrix_and_are_batch_invariant(open_device: Open) {
    for (shape, half_type) in shapes().take(2) {
        let device = open_device(&KernelConfig { has_adapters: true, ..config(shape, None, half_type) });
        let (gpu, float) = (backend_on(&device, BlasUse::Never, None), Encoding::Float(half_type.dtype()));
        conformance::check_lora(&gpu, 0, [331, 141, 5], &[float], half_type).unwrap();
        // In the mixed layers, the gate and the up projection are not interleaved.
        let [q8_0, q4_k] = [Scheme::Q8_0, Scheme::Q4_K].map(Encoding::Quantized);
        for (seed, encodings) in [(7, &[q4_k][..]), (1, &[q8_0, float])] {
            conformance::check_lora(&gpu, seed, [100, 141, 5], encodings, HalfType::Bf16).unwrap();
        }
    }
}

pub fn gated_delta_agrees_and_is_invariant_to_chunking(open_device: Open) {
    for ((shape, half_type), delta) in shapes().zip(DELTA_SHAPES) {
        let lengths = [70, 1, 17];
        let expected =
            conformance::gated_delta(&mut conformance::portable(Isa::detect().unwrap()), 1, delta, &lengths, 100)
                .unwrap();
        let mut gpu = backend_on(&open_device(&config(shape, Some(delta), half_type)), BlasUse::Never, None);
        let rows = conformance::gated_delta(&mut gpu, 1, delta, &lengths, 1000).unwrap();
        ensure_close(half_type, &rows, &expected).unwrap();
        for chunk in [1, 9] {
            assert!(conformance::gated_delta(&mut gpu, 1, delta, &lengths, chunk).unwrap() == rows);
        }
    }
}

pub fn logits_reductions_agree_with_the_host(open_device: Open) {
    let (shape, half_type) = shapes().next().unwrap();
    let mut gpu = backend(open_device, &shape, half_type);
    for (seed, width) in (0..).zip([100, 341, 1025, 151_936]) {
        self_check::check_logits_reduction(&mut gpu, seed, width).unwrap();
    }
}

pub fn the_start_up_check_passes(open_device: Open) {
    let (shape, half_type) = shapes().next().unwrap();
    let config = KernelConfig {
        experts: Some(EXPERTS_SHAPES[0]),
        schemes: vec![Scheme::Q4_K],
        has_adapters: true,
        ..config(shape, Some(DELTA_SHAPES[1]), half_type)
    };
    self_check::run(&open_device(&config), &config, Isa::best(), &Arc::new(ThreadPool::new(1).unwrap())).unwrap();
}
