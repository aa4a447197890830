//! Every instruction set of this CPU against the portable back end, on random shapes that no tile divides.

use std::io::Write;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::simd::{Dot, Kernel, Vector};
use super::*;
use crate::backend::device::Device;
use crate::backend::portable::Portable;
use crate::backend::{PAGE_TOKENS, PageId};

/// Multiples of 1/64 below 2, which both 16-bit formats hold exactly.
fn random_tensor(random: &mut StdRng, shape: &[usize]) -> Stored {
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| random.random_range(-127..128) as f32 / 64.0).collect();
    stored(&values, shape)
}

fn stored(values: &[f32], shape: &[usize]) -> Stored {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytemuck::cast_slice(values)).unwrap();
    Stored { name: "test".into(), file: Arc::new(file), offset: 0, dtype: DType::F32, shape: shape.into() }
}

fn random_layer(random: &mut StdRng, outputs: usize, inputs: usize, has_bias: bool) -> StoredLinear {
    StoredLinear {
        weight: random_tensor(random, &[outputs, inputs]),
        bias: has_bias.then(|| random_tensor(random, &[outputs])),
    }
}

/// Reads rows through the trait, by a head that is the identity.
fn read<B: Backend>(backend: &mut B, rows: &B::Rows, width: usize) -> Vec<Vec<f32>> {
    let identity: Vec<f32> = (0..width * width).map(|at| f32::from(at / width == at % width)).collect();
    let head = backend.load_head(&stored(&identity, &[width, width])).unwrap();
    backend.head(rows, &head).unwrap().iter().map(|row| row.whole().to_vec()).collect()
}

fn tuned_backends(threads: usize) -> impl Iterator<Item = Cpu> {
    let pool = Arc::new(Pool::new(threads).unwrap());
    let targets = Isa::present().flat_map(|isa| [(isa, Format::Bf16), (isa, Format::F16)]);
    targets.map(move |(isa, format)| Cpu::new(isa, format, Arc::clone(&pool)))
}

fn portable() -> Portable {
    Portable::new(Device::Cpu, DType::F32, Isa::detect().unwrap())
}

/// The tolerance is a share of the largest expected value, by the rounding of the format.
#[track_caller]
fn assert_agree(cpu: &Cpu, actual: &[Vec<f32>], expected: &[Vec<f32>]) {
    let (actual, expected) = (actual.concat(), expected.concat());
    let share = if cpu.target.format == Format::Bf16 { 0.03 } else { 0.004 };
    let tolerance = share * expected.iter().fold(1f32, |largest, value| largest.max(value.abs()));
    assert_eq!(actual.len(), expected.len());
    let wrong = actual.iter().zip(&expected).find(|(a, b)| a.is_nan() || (*a - *b).abs() > tolerance);
    assert!(wrong.is_none(), "{:?}: {wrong:?}", cpu.target);
}

/// Embeds `tokens`, and runs a residual MLP block on them.
fn mlp<B: Backend>(backend: &mut B, seed: u64, [hidden, inner, extra]: [usize; 3], tokens: &[u32]) -> Vec<Vec<f32>> {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut layer = |outputs, inputs| random_layer(random, outputs, inputs, seed % 2 == 0);
    let table = backend.load_head(&layer(40, hidden).weight).unwrap();
    let gated = backend.load_gated(&layer(inner, hidden), &layer(inner, hidden)).unwrap();
    let down = backend.load_linear(&[layer(extra, inner), layer(3, inner), layer(hidden - extra - 3, inner)]).unwrap();
    let norm = backend.load_norm(&random_tensor(random, &[hidden]), 1e-5).unwrap();
    let [mut residual, mut normed, mut wide, mut update] = Default::default();
    backend.embed(&table, tokens, &mut residual).unwrap();
    backend.add_norm(&mut residual, None, &norm, &mut normed).unwrap();
    backend.gated_linear(&normed, &gated, &mut wide).unwrap();
    backend.linear(&wide, &down, &mut update).unwrap();
    backend.add_norm(&mut residual, Some(&update), &norm, &mut normed).unwrap();
    read(backend, &normed, hidden)
}

/// Attends over sequences of these lengths on scattered pages, at most `chunk` tokens of each in a step.
fn attend<B: Backend>(
    backend: &mut B,
    seed: u64,
    shape: AttentionShape,
    lengths: &[usize],
    chunk: usize,
) -> Vec<Vec<f32>> {
    let random = &mut StdRng::seed_from_u64(seed);
    let table = backend
        .load_head(&random_tensor(random, &[97, (shape.query_heads + 2 * shape.kv_heads) * shape.head_size]))
        .unwrap();
    let mut norm = || backend.load_norm(&random_tensor(random, &[shape.head_size]), 1e-5).unwrap();
    let norms = (seed % 2 == 0).then(|| HeadNorms { query: norm(), key: norm() });
    let rotary =
        Rotary { frequencies: (0..shape.head_size / 2).map(|pair| 0.7f32.powi(pair as i32)).collect(), scale: 1.0 };
    let pages_each = lengths.iter().max().unwrap().div_ceil(PAGE_TOKENS);
    let mut pages: Vec<PageId> = (0..(pages_each * lengths.len()) as PageId).collect();
    pages.shuffle(random);
    let mut cache = backend.new_cache(&shape, pages.len()).unwrap();
    let mut results = vec![Vec::new(); lengths.len()];
    for start in (0..*lengths.iter().max().unwrap()).step_by(chunk) {
        let (mut plan, mut owners) = (Plan::default(), Vec::new());
        for (sequence, pages) in pages.chunks(pages_each).enumerate().filter(|(sequence, _)| start < lengths[*sequence])
        {
            let tokens: Vec<_> =
                (start..lengths[sequence].min(start + chunk)).map(|at| ((at * at + sequence) % 97) as u32).collect();
            plan.push_span(&tokens, start, pages, 0);
            owners.resize(plan.tokens.len(), sequence);
        }
        let [mut qkv, mut output] = Default::default();
        let step = backend.begin(&plan, &rotary, &mut cache).unwrap();
        backend.embed(&table, &plan.tokens, &mut qkv).unwrap();
        backend.attention(&step, &mut cache, 1, norms.as_ref(), &qkv, &mut output).unwrap();
        let rows = read(backend, &output, shape.query_heads * shape.head_size);
        rows.into_iter().zip(owners).for_each(|(row, owner)| results[owner].push(row));
    }
    results.concat()
}

proptest! {
    #![proptest_config(crate::testing::cases(24))]

    #[test]
    fn linear_layers_and_norms_agree_and_a_row_ignores_its_company(
        seed: u64, hidden in 24..150usize, inner in 8..150usize, extra in 1..20usize, tokens in prop::collection::vec(0..40u32, 1..45)
    ) {
        let sizes = [hidden, inner, extra];
        let expected = mlp(&mut portable(), seed, sizes, &tokens);
        for (mut cpu, mut alone) in tuned_backends(3).zip(tuned_backends(1)) {
            let rows = mlp(&mut cpu, seed, sizes, &tokens);
            assert_agree(&cpu, &rows, &expected);
            prop_assert_eq!(&mlp(&mut alone, seed, sizes, &tokens[tokens.len() / 2..])[..], &rows[tokens.len() / 2..]);
        }
    }

    #[test]
    fn attention_agrees_and_ignores_how_a_sequence_is_cut(
        seed: u64, kv_heads in 1..3usize, group in 1..8usize, head_size in prop::sample::select(&[6, 24, 64, 80][..]),
        lengths in prop::collection::vec(1..330usize, 1..3), chunk in 20..70usize,
    ) {
        let shape = AttentionShape { layers: 2, query_heads: kv_heads * group, kv_heads, head_size };
        let expected = attend(&mut portable(), seed, shape, &lengths, 200);
        for (mut cpu, mut alone) in tuned_backends(3).zip(tuned_backends(1)) {
            let rows = attend(&mut cpu, seed, shape, &lengths, 1000);
            assert_agree(&cpu, &rows, &expected);
            prop_assert!(attend(&mut alone, seed, shape, &lengths, chunk) == rows);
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
