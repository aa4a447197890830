//! Benchmarks the CPU kernels at Qwen3-0.6B's sizes, with candle's f32 matmul as a baseline. In the output, an item is
//! one floating-point operation.

use candle_core::{Device, Tensor};
use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use sconce::internals::{
    AttentionLayer, AttentionShape, Backend, CacheSpec, Capacity, Cpu, DType, DeviceChoice, Encoding, ExpertsShape,
    HalfType, Hardware, PAGE_TOKENS, Plan, QuantizedRows, Rotary, Scheme, StoredExperts, StoredLinear, StoredMlp,
    StoredTensor, Window,
};

const BF16: Encoding = Encoding::Float(DType::BF16);
const HIDDEN: usize = 1024;
const QKV: usize = 4096;
/// With this many weight matrices or KV cache layers, the data exceeds the CPU's caches, as a real model's does.
const LAYERS: usize = 28;
const SHAPE: AttentionShape = AttentionShape { layers: LAYERS, query_heads: 16, kv_heads: 8, head_size: 128 };

fn main() {
    divan::main();
}

fn backend() -> Cpu {
    let Hardware { isa, pool, .. } = Hardware::open(DeviceChoice::Cpu, None).unwrap();
    Cpu::new(isa, HalfType::Bf16, pool)
}

fn random_layer(outputs: usize, inputs: usize, encoding: Encoding) -> StoredLinear {
    let Encoding::Quantized(scheme) = encoding else {
        let values: Vec<f32> = (0..outputs * inputs).map(|_| rand::random::<f32>() - 0.5).collect();
        let mut weight = StoredTensor::from_values(&values, &[outputs, inputs]);
        weight.convert(encoding);
        return StoredLinear { weight, bias: None };
    };
    let mut rows = QuantizedRows::zeroed(scheme, outputs, inputs);
    rows.codes.fill_with(|| rand::random::<u8>() >> (8 - scheme.bits));
    rows.floats.fill([0.125; 2]);
    rows.integers.fill(scheme.group_bits().map(|bits| bits.min(1) as u8));
    StoredLinear { weight: StoredTensor::quantized("random", rows, scheme, &[outputs, inputs]), bias: None }
}

fn random_rows(cpu: &Cpu, count: usize, width: usize) -> <Cpu as Backend>::Activations {
    let table = cpu.load_linear(&[random_layer(count, width, BF16)]).unwrap();
    let mut rows = Default::default();
    cpu.embed(&table, &(0..count as u32).collect::<Vec<_>>(), 1.0, &mut rows).unwrap();
    rows
}

macro_rules! linear_benches {
    ($($name:ident: $encoding:expr,)*) => {$(
        #[divan::bench(args = [1, 4, 16, 64, 512], sample_count = 15)]
        fn $name(bencher: Bencher, rows: usize) {
            multiply(bencher, &backend(), rows, $encoding);
        }
    )*};
}

linear_benches! {
    linear_bf16: BF16,
    linear_f32: Encoding::Float(DType::F32),
    linear_fp8: Encoding::Quantized(Scheme::fp8(128, DType::F32)),
    linear_q8_0: Encoding::Quantized(Scheme::Q8_0),
    linear_q6_k: Encoding::Quantized(Scheme::Q6_K),
    linear_q5_0: Encoding::Quantized(Scheme::Q5_0),
    linear_q5_k: Encoding::Quantized(Scheme::Q5_K),
    linear_q4_0: Encoding::Quantized(Scheme::Q4_0),
    linear_q4_1: Encoding::Quantized(Scheme::Q4_1),
    linear_q4_k: Encoding::Quantized(Scheme::Q4_K),
    linear_iq4_xs: Encoding::Quantized(Scheme::IQ4_XS),
    linear_mxfp4: Encoding::Quantized(Scheme::MXFP4),
    linear_q3_k: Encoding::Quantized(Scheme::Q3_K),
    linear_q2_k: Encoding::Quantized(Scheme::Q2_K),
}

fn multiply(bencher: Bencher, cpu: &Cpu, rows: usize, encoding: Encoding) {
    let (layer, matrix_bytes) = ([random_layer(QKV, HIDDEN, encoding)], encoding.bytes(QKV * HIDDEN));
    // A matmul with few rows is memory-bound, so even low-bit weights must total far more than the last-level cache.
    let layers = if rows < 64 { (256usize << 20).div_ceil(matrix_bytes) } else { LAYERS };
    let matrices: Vec<_> = (0..layers).map(|_| cpu.load_linear(&layer).unwrap()).collect();
    let (input, mut output) = (random_rows(cpu, rows, HIDDEN), Default::default());
    bencher
        .counter(ItemsCount::new(2 * rows * layers * QKV * HIDDEN))
        .counter(BytesCount::new(layers * matrix_bytes))
        .bench_local(|| matrices.iter().for_each(|matrix| cpu.linear(&input, matrix, &mut output).unwrap()));
}

/// Experts of Granite 3.1 1B-A400M's sizes in Q4_K. The bytes are those of the experts that random routing reads.
#[divan::bench(args = [1, 4, 16, 64, 512], sample_count = 15)]
fn experts(bencher: Bencher, rows: usize) {
    let (cpu, encoding, [num_experts, top_k, width]) = (backend(), Encoding::Quantized(Scheme::Q4_K), [32, 8, 512]);
    let shape = ExpertsShape {
        num_experts,
        top_k,
        hidden_size: HIDDEN,
        intermediate_size: width,
        shared_intermediate_size: None,
        renormalize: true,
    };
    let (up, down) = (random_layer(width, HIDDEN, encoding), random_layer(HIDDEN, width, encoding));
    let (router, mlp) = (random_layer(num_experts, HIDDEN, BF16).weight, StoredMlp { gate: up.clone(), up, down });
    let weights = StoredExperts { shape, router, experts: vec![mlp; num_experts], shared: None };
    let layers: Vec<_> = (0..LAYERS).map(|_| cpu.load_experts(&weights).unwrap()).collect();
    let (input, mut output) = (random_rows(&cpu, rows, HIDDEN), Default::default());
    let chosen = num_experts as f64 * (1.0 - (1.0 - top_k as f64 / num_experts as f64).powi(rows as i32));
    bencher
        .counter(ItemsCount::new(2 * rows * top_k * LAYERS * 3 * width * HIDDEN))
        .counter(BytesCount::new((chosen * encoding.bytes(LAYERS * 3 * width * HIDDEN) as f64) as usize))
        .bench_local(|| layers.iter().for_each(|layer| cpu.experts(&input, layer, None, &mut output).unwrap()));
}

#[divan::bench(args = [1, 16, 512], sample_count = 5)]
fn linear_in_candle(bencher: Bencher, rows: usize) {
    let random = |rows| Tensor::rand(-0.5f32, 0.5, (rows, HIDDEN), &Device::Cpu).unwrap();
    let (input, matrices): (_, Vec<_>) = (random(rows), (0..LAYERS).map(|_| random(QKV).t().unwrap()).collect());
    bencher
        .counter(ItemsCount::new(2 * rows * LAYERS * QKV * HIDDEN))
        .bench_local(|| matrices.iter().for_each(|matrix| drop(input.matmul(matrix).unwrap())));
}

/// The arguments are the number of sequences, the new tokens in each, and each one's length with those tokens.
#[divan::bench(args = [[1, 1, 4096], [16, 1, 128], [1, 512, 512], [1, 128, 4096]], sample_count = 15)]
fn attention(bencher: Bencher, [sequences, tokens, context]: [usize; 3]) {
    let cpu = backend();
    let rotary = Rotary { frequencies: (0..64).map(|pair| 0.8f32.powi(pair)).collect(), scale: 1.0 };
    let pages: Vec<u32> = (0..(sequences * context / PAGE_TOKENS) as u32).collect();
    let (mut cache, mut output) = (
        cpu.new_cache(
            &CacheSpec { shape: SHAPE, windows: vec![Window::Full] },
            Capacity { pages: pages.len(), states: 0, tokens: sequences * context, sequences, context },
        )
        .unwrap(),
        Default::default(),
    );
    let mut attend = |tokens: usize, qkv: &_| {
        let mut plan = Plan::default();
        pages
            .chunks(context / PAGE_TOKENS)
            .for_each(|pages| _ = plan.push_span(&vec![0; tokens], context - tokens, &[pages.to_vec().into()], 0));
        let step = cpu.begin(&plan, std::slice::from_ref(&rotary), &mut cache).unwrap();
        for cache_index in 0..LAYERS {
            let (rotary, scale) = (Some(0), (SHAPE.head_size as f32).sqrt().recip());
            let layer =
                AttentionLayer { cache_group: 0, cache_index, rotary, scale, has_output_gate: false, norms: None };
            cpu.attention(&step, &mut cache, &layer, qkv, &mut output).unwrap();
        }
    };
    attend(context, &random_rows(&cpu, sequences * context, QKV));
    let qkv = random_rows(&cpu, sequences * tokens, QKV);
    let values = sequences * LAYERS * 2 * SHAPE.kv_heads * SHAPE.head_size;
    bencher
        .counter(ItemsCount::new(4 * values * tokens * (context - tokens / 2)))
        .counter(BytesCount::new(2 * values * context))
        .bench_local(|| attend(tokens, &qkv));
}
