//! The CPU kernels at Qwen3-0.6B's sizes, beside candle's f32 matmul. An item is a floating-point operation.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use half::bf16;
use sconce::internals::{
    AttentionShape, Backend, Bytes, Capacity, Cpu, DType, DeviceChoice, Format, Hardware, PAGE_TOKENS, Plan, Rotary,
    Stored, StoredLinear, q8,
};

const HIDDEN: usize = 1024;
const QKV: usize = 4096;
/// Enough matrices or cache layers to outgrow the CPU's caches, as a model does.
const LAYERS: usize = 28;
const SHAPE: AttentionShape = AttentionShape { layers: LAYERS, query_heads: 16, kv_heads: 8, head_size: 128 };

fn main() {
    divan::main();
}

fn backend() -> Cpu {
    let Hardware { isa, pool, .. } = Hardware::open(DeviceChoice::Cpu, None).unwrap();
    Cpu::new(isa, Format::Bf16, pool)
}

fn random_layer(outputs: usize, inputs: usize) -> StoredLinear {
    let bits: Vec<u16> = (0..outputs * inputs).map(|_| bf16::from_f32(rand::random::<f32>() - 0.5).to_bits()).collect();
    let shape = vec![outputs, inputs];
    StoredLinear {
        weight: Stored {
            name: "random".into(),
            bytes: Arc::new(Bytes::Memory(bytemuck::cast_slice(&bits).into())),
            offset: 0,
            dtype: DType::BF16,
            shape,
        },
        bias: None,
    }
}

fn random_rows(cpu: &Cpu, count: usize, width: usize) -> <Cpu as Backend>::Rows {
    let table = cpu.load_linear(&[random_layer(count, width)]).unwrap();
    let mut rows = Default::default();
    cpu.embed(&table, &(0..count as u32).collect::<Vec<_>>(), &mut rows).unwrap();
    rows
}

#[divan::bench(args = [1, 4, 16, 64, 512], sample_count = 15)]
fn linear(bencher: Bencher, rows: usize) {
    multiply(bencher, &backend(), rows, 2 * QKV * HIDDEN);
}

#[divan::bench(args = [1, 4, 16, 64, 512], sample_count = 15)]
fn linear_q8_0(bencher: Bencher, rows: usize) {
    let mut cpu = backend();
    cpu.quantize_weights().unwrap();
    multiply(bencher, &cpu, rows, q8::bytes(QKV * HIDDEN));
}

fn multiply(bencher: Bencher, cpu: &Cpu, rows: usize, matrix_bytes: usize) {
    let layer = [random_layer(QKV, HIDDEN)];
    let matrices: Vec<_> = (0..LAYERS).map(|_| cpu.load_linear(&layer).unwrap()).collect();
    let (input, mut output) = (random_rows(cpu, rows, HIDDEN), Default::default());
    bencher
        .counter(ItemsCount::new(2 * rows * LAYERS * QKV * HIDDEN))
        .counter(BytesCount::new(LAYERS * matrix_bytes))
        .bench_local(|| matrices.iter().for_each(|matrix| cpu.linear(&input, matrix, &mut output).unwrap()));
}

#[divan::bench(args = [1, 16, 512], sample_count = 5)]
fn linear_in_candle(bencher: Bencher, rows: usize) {
    let random = |rows| Tensor::rand(-0.5f32, 0.5, (rows, HIDDEN), &Device::Cpu).unwrap();
    let (input, matrices): (_, Vec<_>) = (random(rows), (0..LAYERS).map(|_| random(QKV).t().unwrap()).collect());
    bencher
        .counter(ItemsCount::new(2 * rows * LAYERS * QKV * HIDDEN))
        .bench_local(|| matrices.iter().for_each(|matrix| drop(input.matmul(matrix).unwrap())));
}

/// The arguments are sequences, new tokens in each, and the context that they end.
#[divan::bench(args = [[1, 1, 4096], [16, 1, 128], [1, 512, 512], [1, 128, 4096]], sample_count = 15)]
fn attention(bencher: Bencher, [sequences, tokens, context]: [usize; 3]) {
    let cpu = backend();
    let rotary = Rotary { frequencies: (0..64).map(|pair| 0.8f32.powi(pair)).collect(), scale: 1.0 };
    let pages: Vec<u32> = (0..(sequences * context / PAGE_TOKENS) as u32).collect();
    let (mut cache, mut output) = (
        cpu.new_cache(
            &SHAPE,
            Capacity { pages: pages.len(), states: 0, tokens: sequences * context, sequences, context },
        )
        .unwrap(),
        Default::default(),
    );
    let mut attend = |tokens: usize, qkv: &_| {
        let mut plan = Plan::default();
        pages
            .chunks(context / PAGE_TOKENS)
            .for_each(|pages| _ = plan.push_span(&vec![0; tokens], context - tokens, pages, 0));
        let step = cpu.begin(&plan, &rotary, &mut cache).unwrap();
        (0..LAYERS).for_each(|layer| cpu.attention(&step, &mut cache, layer, None, qkv, &mut output).unwrap());
    };
    attend(context, &random_rows(&cpu, sequences * context, QKV));
    let qkv = random_rows(&cpu, sequences * tokens, QKV);
    let values = sequences * LAYERS * 2 * SHAPE.kv_heads * SHAPE.head_size;
    bencher
        .counter(ItemsCount::new(4 * values * tokens * (context - tokens / 2)))
        .counter(BytesCount::new(2 * values * context))
        .bench_local(|| attend(tokens, &qkv));
}
