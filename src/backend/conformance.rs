//! Small random computations that run on any back end, so that two back ends can be compared.

use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::Device;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::encoding::{Encoding, QuantizedRows, Values};
use super::lora::{LoraFactors, LoraMatrix};
use super::portable::Portable;
use super::{
    Activation, AttentionLayer, AttentionShape, Backend, CacheSpec, Capacity, DType, DeltaShape, ExpertId,
    ExpertsShape, HalfType, HeadNorms, Isa, LoraGroup, LoraShape, LoraTarget, LoraWeights, PAGE_TOKENS, PageId,
    PageTable, Plan, Query, Recurrence, Rotary, StateId, StoredDelta, StoredExperts, StoredLinear, StoredMlp,
    StoredSharedExpert, StoredTensor, Update, Window,
};

type Table = Vec<Vec<f32>>;

pub struct Random(StdRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    /// A tensor of multiples of 1/64 between -2 and 2, which both bf16 and f16 represent exactly.
    pub fn tensor(&mut self, shape: &[usize]) -> StoredTensor {
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| self.0.random_range(-127..128) as f32 / 64.0).collect();
        StoredTensor::from_values(&values, shape)
    }

    /// A [`Random::tensor`] that is converted to `encoding`. With a `seed` of 7 modulo 8, a quantised matrix stores its
    /// columns in an order of its own, and with 15 modulo 16 in one that all matrices share. Its product is the
    /// same either way.
    fn matrix(&mut self, shape: [usize; 2], encoding: Encoding, seed: u64) -> StoredTensor {
        let mut matrix = self.tensor(&shape);
        let (Encoding::Quantized(scheme), 7) = (encoding, seed % 8) else {
            matrix.convert(encoding);
            return matrix;
        };
        let mut order: Vec<u32> = (0..shape[1] as u32).rev().collect();
        if seed % 16 == 7 {
            // A copy of the generator leaves the later tensors as they are in other encodings.
            order.shuffle(&mut self.0.clone());
        }
        let values = matrix.values().expect("the values are in memory");
        let stored = values.chunks(shape[1]).flat_map(|row| order.iter().map(|&column| row[column as usize]));
        matrix = StoredTensor::from_values(&Vec::from_iter(stored), &shape);
        matrix.convert(encoding);
        let codes = matrix.read_quantized().expect("small weights can be quantised");
        StoredTensor::quantized("random", codes, scheme, &shape).with_input_order(order)
    }

    /// A matrix in any encoding, with random codes, scales and offsets. Its weights are below 8.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
    pub fn codes(&mut self, encoding: Encoding, shape: [usize; 2]) -> StoredTensor {
        let Encoding::Quantized(scheme) = encoding else { return self.tensor(&shape) };
        let (random, mut rows) = (&mut self.0, QuantizedRows::zeroed(scheme, shape[0], shape[1]));
        let is_number = |code: &u8| scheme.values != Values::E4M3 || code & 127 < 127;
        let codes: Vec<u8> = (0..=u8::MAX >> (8 - scheme.bits)).filter(is_number).collect();
        rows.codes.fill_with(|| codes[random.random_range(0..codes.len())]);
        rows.integers.fill_with(|| scheme.group_bits().map(|bits| random.random_range(0..1u16 << bits) as u8));
        // These floats are exact in every type.
        let largest = codes.iter().map(|&code| scheme.values.of(code).abs() as u32).max().unwrap_or(1);
        let unit = ((largest.next_power_of_two() << scheme.group_bits()[0]) as f32 * 32.0).recip();
        rows.floats.fill_with(|| [(); 2].map(|()| random.random_range(-127..128) as f32 * unit));
        StoredTensor::quantized("random", rows, scheme, &shape)
    }
}

/// The reference: the portable back end, in f32 on the CPU.
pub fn portable(isa: Isa) -> Portable {
    Portable::new(Device::Cpu, DType::F32, isa)
}

/// Fails unless the two tables are close. The tolerance is a fraction of the largest expected magnitude, and depends on
/// the precision of `half_type`.
pub fn ensure_close(half_type: HalfType, actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<()> {
    let (actual, expected) = (actual.concat(), expected.concat());
    let fraction = if half_type == HalfType::Bf16 { 0.03 } else { 0.004 };
    let tolerance = fraction * expected.iter().fold(1f32, |max, value| max.max(value.abs()));
    let mismatch = actual.iter().zip(&expected).find(|(a, b)| a.is_nan() || (*a - *b).abs() > tolerance);
    let agree = actual.len() == expected.len() && mismatch.is_none();
    ensure!(agree, "in {half_type:?}, a value and its reference are {mismatch:?}");
    Ok(())
}

/// Copies up to 256 evenly spaced columns of the activations to the host. The trait only returns logits, so this uses
/// an LM head with one-hot rows.
fn read_activations<B: Backend>(backend: &mut B, rows: &B::Activations, count: usize, width: usize) -> Result<Table> {
    let columns: Vec<usize> = (0..width).step_by(width.div_ceil(256) | 1).collect();
    let one_hot: Vec<f32> =
        columns.iter().flat_map(|&column| (0..width).map(move |at| f32::from(at == column))).collect();
    let head = backend.load_head(&StoredTensor::from_values(&one_hot, &[columns.len(), width]))?;
    let (mut table, mut selected) = (Table::new(), B::Activations::default());
    for batch in (0..count as u32).collect::<Vec<_>>().chunks(B::MAX_LOGIT_ROWS) {
        backend.select(rows, batch, &mut selected)?;
        let queries: Vec<_> = (0..batch.len()).map(Query::plain).collect();
        table.extend(backend.head(&selected, &head, &queries)?.iter().map(|row| row.logits().to_vec()));
    }
    Ok(table)
}

/// Embeds `tokens` with the rows of `weights`, and returns their logits with the same matrix as the LM head. The
/// head's input is multiplied by `gain`, and its output divided by it.
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub fn tied_head<B: Backend>(backend: &mut B, weights: &StoredTensor, tokens: &[u32], gain: f32) -> Result<Table> {
    let head = backend.load_head(weights)?;
    let norm = Vec::from_iter(Random::new(0).tensor(&[weights.columns()]).values()?.iter().map(|value| value * gain));
    let norm = backend.load_norm(&StoredTensor::from_values(&norm, &[norm.len()]), 1e-5)?;
    let [mut residual, mut normed] = Default::default();
    backend.embed(&head, tokens, 1.0, &mut residual)?;
    backend.add_norm(&mut residual, None, &norm, &mut normed)?;
    let queries: Vec<_> = (0..tokens.len()).map(Query::plain).collect();
    let rows = backend.head(&normed, &head, &queries)?;
    Ok(rows.iter().map(|row| row.logits().iter().map(|logit| logit / gain).collect()).collect())
}

/// The random weights of an MLP block, and an embedding table with 40 tokens.
struct MlpBlock<B: Backend> {
    table: B::Matrix,
    gated: B::Matrix,
    down: B::Matrix,
    /// The down projection is fused from three parts, with these numbers of outputs.
    down_parts: [usize; 3],
    norm: B::Norm,
}

impl<B: Backend> MlpBlock<B> {
    /// The down projection's first part has `extra` outputs. An even seed gives the layers a bias, and a multiple of 3
    /// picks GeGLU. The matrices cycle through `encodings`.
    fn load(
        backend: &B,
        random: &mut Random,
        seed: u64,
        [hidden, ffn, extra]: [usize; 3],
        encodings: &[Encoding],
    ) -> Result<Self> {
        let mut turn = 0;
        let mut layer = |outputs, inputs| {
            let weight = random.matrix([outputs, inputs], encodings[turn % encodings.len()], seed);
            turn += 1;
            StoredLinear { weight, bias: seed.is_multiple_of(2).then(|| random.tensor(&[outputs])) }
        };
        let down_parts = [extra, 3, hidden - extra - 3];
        let table = backend.load_embedding(&layer(40, hidden).weight)?;
        let activation = if seed.is_multiple_of(3) { Activation::GeluTanh } else { Activation::Silu };
        let gated = backend.load_gated(&layer(ffn, hidden), &layer(ffn, hidden), activation)?;
        let down = backend.load_linear(&down_parts.map(|outputs| layer(outputs, ffn)))?;
        let norm = backend.load_norm(&random.tensor(&[hidden]), 1e-5)?;
        Ok(Self { table, gated, down, down_parts, norm })
    }
}

/// Embeds `tokens` and runs a residual [`MlpBlock`] on them. A seed that is a multiple of 3 adds Gemma's and Granite's
/// features: a norm after the block, and scales.
pub fn mlp<B: Backend>(
    backend: &mut B,
    seed: u64,
    sizes @ [hidden, ..]: [usize; 3],
    tokens: &[u32],
    encodings: &[Encoding],
) -> Result<Table> {
    let mut random = Random::new(seed);
    let MlpBlock { table, gated, down, norm, .. } = MlpBlock::load(backend, &mut random, seed, sizes, encodings)?;
    let has_extras = seed.is_multiple_of(3);
    let scale = if has_extras { 0.6 } else { 1.0 };
    let post_norm = has_extras.then(|| backend.load_norm(&random.tensor(&[hidden]), 1e-5)).transpose()?;
    let [mut residual, mut normed, mut intermediate, mut update] = Default::default();
    backend.embed(&table, tokens, 1.0 / scale, &mut residual)?;
    backend.add_norm(&mut residual, None, &norm, &mut normed)?;
    backend.linear(&normed, &gated, &mut intermediate)?;
    backend.linear(&intermediate, &down, &mut update)?;
    backend.add_norm(
        &mut residual,
        Some(Update { rows: &update, norm: post_norm.as_ref(), scale }),
        &norm,
        &mut normed,
    )?;
    read_activations(backend, &normed, tokens.len(), hidden)
}

/// The ranks of three adapters in the gate, the up projection and the three parts of the down projection.
const LORA_RANKS: [[usize; 5]; 3] = [[16, 16, 16, 16, 16], [3, 0, 21, 0, 1], [0, 0, 0, 8, 0]];

/// Runs an [`MlpBlock`] with adapters. A token's id modulo 4 picks one of three adapters or, if it is 3,
/// none. No batch may have more adapters than there are `slots`, and without any the plain operations run. Returns the
/// MLP's output for all rows of `batches`.
pub fn lora<B: Backend>(
    backend: &B,
    seed: u64,
    sizes @ [hidden, ffn, _]: [usize; 3],
    batches: &[&[u32]],
    slots: usize,
    encodings: &[Encoding],
) -> Result<Table> {
    let mut random = Random::new(seed);
    let MlpBlock { table, gated, down, down_parts, norm } =
        MlpBlock::load(backend, &mut random, seed, sizes, encodings)?;
    let targets =
        vec![LoraTarget { inputs: hidden, parts: vec![ffn; 2] }, LoraTarget { inputs: ffn, parts: down_parts.into() }];
    let mut pack = |target: &LoraTarget, ranks: &[usize]| {
        let mut values = |shape: [usize; 2]| random.tensor(&shape).values().expect("the values are in memory");
        let factors = Vec::from_iter(ranks.iter().zip(&target.parts).map(|(&rank, &outputs)| {
            let scale = (rank as f32).sqrt().recip();
            (rank > 0).then(|| LoraFactors {
                rank,
                scale,
                a: values([rank, target.inputs]),
                b: values([outputs, rank]),
            })
        }));
        ranks.iter().any(|&rank| rank > 0).then(|| LoraMatrix::pack(target, &factors, B::LORA_DTYPE))
    };
    let weights = LORA_RANKS
        .map(|ranks| Arc::new(LoraWeights::new(vec![pack(&targets[0], &ranks[..2]), pack(&targets[1], &ranks[2..])])));
    let tokens = batches.iter().map(|tokens| tokens.len()).max().unwrap_or(0);
    let capacity = Capacity { pages: 0, states: 0, tokens, sequences: 1, context: tokens };
    let shape = LoraShape { targets, max_rank: 21, slots };
    let mut adapters = (slots > 0).then(|| backend.new_adapters(&shape, capacity)).transpose()?;
    let ([mut residual, mut normed, mut intermediate, mut update], mut rows) = (Default::default(), Table::new());
    for tokens in batches {
        backend.embed(&table, tokens, 1.0, &mut residual)?;
        backend.add_norm(&mut residual, None, &norm, &mut normed)?;
        if let Some(adapters) = &mut adapters {
            backend.begin_adapters(
                LoraGroup::of_rows(tokens.iter().map(|&token| weights.get(token as usize % 4))),
                adapters,
            )?;
            backend.lora_linear(&normed, &gated, adapters, 0, &mut intermediate)?;
            backend.lora_linear(&intermediate, &down, adapters, 1, &mut update)?;
        } else {
            backend.linear(&normed, &gated, &mut intermediate)?;
            backend.linear(&intermediate, &down, &mut update)?;
        }
        rows.extend(backend.download(&update)?.chunks(hidden).map(Vec::from));
    }
    Ok(rows)
}

/// Checks [`lora`] against the portable back end, and that a row's bits depend on no other row or adapter.
pub fn check_lora<B: Backend>(
    backend: &B,
    seed: u64,
    sizes: [usize; 3],
    encodings: &[Encoding],
    precision: HalfType,
) -> Result<()> {
    // Runs of one adapter that are longer than a tile, and single rows in between.
    let tokens = Vec::from_iter((0..30).map(|row| row % 10 * 4).chain(0..12).chain([1, 5, 9]));
    let expected = lora(&portable(Isa::best()), seed, sizes, &[&tokens], 3, encodings)?;
    let rows = lora(backend, seed, sizes, &[&tokens], 3, encodings)?;
    ensure_close(precision, &rows, &expected)?;
    let batches = Vec::from_iter(tokens[28..].chunks(2));
    ensure!(lora(backend, seed, sizes, &batches, 2, encodings)? == rows[28..], "between batches");
    ensure!(lora(backend, seed, sizes, &[&tokens[33..34]], 0, encodings)? == rows[33..34], "without adapters");
    Ok(())
}

/// Embeds `tokens`, whose ids are below 40, and runs a mixture of experts on them as layer 1 of 3. Returns the
/// normalised sum with the residual, and the recorded routes. The experts' matrices cycle through `encodings`.
pub fn experts<B: Backend>(
    backend: &mut B,
    seed: u64,
    shape: ExpertsShape,
    tokens: &[u32],
    encodings: &[Encoding],
) -> Result<(Table, Vec<ExpertId>)> {
    let (mut random, mut turn, hidden) = (Random::new(seed), 0, shape.hidden_size);
    let mut mlp = |width| {
        let [gate, up, down] = [[width, hidden], [width, hidden], [hidden, width]].map(|shape| {
            let weight = random.matrix(shape, encodings[turn % encodings.len()], seed);
            turn += 1;
            StoredLinear { weight, bias: None }
        });
        StoredMlp { gate, up, down }
    };
    let experts = (0..shape.num_experts).map(|_| mlp(shape.intermediate_size)).collect();
    let shared = shape.shared_intermediate_size.map(mlp);
    // The norm leaves embeddings of ±1 as they are, so every back end gets exactly the same logits, with many ties.
    let mut signs = |rows: usize, size: f32| {
        let values: Vec<f32> = (0..rows * hidden).map(|_| if random.0.random() { size } else { -size }).collect();
        StoredTensor::from_values(&values, &[rows, hidden])
    };
    let shared = shared.map(|mlp| StoredSharedExpert { mlp, gate: signs(1, 0.125) });
    let weights =
        backend.load_experts(&StoredExperts { shape, router: signs(shape.num_experts, 0.125), experts, shared })?;
    let table = backend.load_embedding(&signs(40, 1.0))?;
    let norm = backend.load_norm(&StoredTensor::from_values(&vec![1.0; hidden], &[hidden]), 0.0)?;
    let capacity = Capacity { pages: 0, states: 0, tokens: tokens.len(), sequences: 1, context: tokens.len() };
    let mut routes = backend.new_routes(3, shape.top_k, capacity)?;
    let [mut residual, mut normed, mut update] = Default::default();
    backend.embed(&table, tokens, 1.0, &mut residual)?;
    backend.add_norm(&mut residual, None, &norm, &mut normed)?;
    backend.experts(&normed, &weights, Some((&mut routes, 1)), &mut update)?;
    // The output grows with the layer's sizes. At this scale it is about as large as the residual, so errors in its
    // size show.
    let scale = (hidden as f32 * (shape.intermediate_size as f32).sqrt()).recip();
    backend.add_norm(&mut residual, Some(Update { rows: &update, norm: None, scale }), &norm, &mut normed)?;
    let rows = read_activations(backend, &normed, tokens.len(), hidden)?;
    Ok((rows, backend.read_routes(&routes, tokens.len())?))
}

/// The made-up tokens of a sequence at these positions. Their ids are below 97.
fn token_ids(sequence: usize, positions: std::ops::Range<usize>) -> Vec<u32> {
    positions.map(|at| ((at * at + sequence) % 97) as u32).collect()
}

/// Runs attention in layer 1 of group 1 over sequences of the given lengths, on shuffled pages. A step takes at most
/// `chunk` tokens of each sequence, and gets no page that has left the window. An even seed adds QK norm. A multiple of
/// 3 adds an output gate, and applies RoPE to only the first half of each head. A seed of 4 modulo 5 has no RoPE.
pub fn attention<B: Backend>(
    backend: &mut B,
    seed: u64,
    shape: AttentionShape,
    window: Window,
    lengths: &[usize],
    chunk: usize,
) -> Result<Table> {
    let mut random = Random::new(seed);
    let (gates, pairs) = match seed % 3 {
        0 => (shape.output_width(), shape.head_size / 4),
        _ => (0, shape.head_size / 2),
    };
    let table = backend.load_embedding(&random.tensor(&[97, shape.qkv_width() + gates]))?;
    let mut norm = || backend.load_norm(&random.tensor(&[shape.head_size]), 1e-5);
    let norms = Some(HeadNorms { query: norm()?, key: norm()? }).filter(|_| seed.is_multiple_of(2));
    let (rotary, scale) = ((seed % 5 != 4).then_some(1), 0.8 / (shape.head_size as f32).sqrt());
    let layer = AttentionLayer { cache_group: 1, cache_index: 1, rotary, scale, has_output_gate: gates > 0, norms };
    let rotaries = [0.2f32, 0.7]
        .map(|base| Rotary { frequencies: (0..pairs).map(|pair| libm::powf(base, pair as f32)).collect(), scale: 1.0 });
    let (context, sequences) = (lengths.iter().copied().max().unwrap_or(0), lengths.len());
    let max_pages = context.div_ceil(PAGE_TOKENS);
    let mut pages: Vec<PageId> = (0..(2 * max_pages * sequences) as PageId).collect();
    pages.shuffle(&mut random.0);
    let capacity =
        Capacity { pages: max_pages * sequences, states: 0, tokens: lengths.iter().sum(), sequences, context };
    let mut cache = backend.new_cache(&CacheSpec { shape, windows: vec![Window::Full, window] }, capacity)?;
    let mut results = vec![Table::new(); lengths.len()];
    let [mut qkv, mut output] = Default::default();
    for start in (0..context).step_by(chunk) {
        let (mut plan, mut owners) = (Plan::default(), Vec::new());
        for (sequence, pages) in pages.chunks(2 * max_pages).enumerate().filter(|(index, _)| start < lengths[*index]) {
            let ((full, own), first) = (pages.split_at(max_pages), window.first_page(start));
            let tables = [full.to_vec().into(), PageTable { first, pages: own[first..].to_vec() }];
            plan.push_span(&token_ids(sequence, start..lengths[sequence].min(start + chunk)), start, &tables, 0);
            owners.resize(plan.tokens.len(), sequence);
        }
        let step = backend.begin(&plan, &rotaries, &mut cache)?;
        backend.embed(&table, &plan.tokens, 1.0, &mut qkv)?;
        backend.attention(&step, &mut cache, &layer, &qkv, &mut output)?;
        let rows = read_activations(backend, &output, owners.len(), shape.output_width())?;
        rows.into_iter().zip(owners).for_each(|(row, owner)| results[owner].push(row));
    }
    Ok(results.concat())
}

/// Runs gated delta layer 1 over sequences of the given lengths. A step takes at most `chunk` tokens of each sequence,
/// and also saves the state before the last of them. Every other step is rolled back to that state.
pub fn gated_delta<B: Backend>(
    backend: &mut B,
    seed: u64,
    shape: DeltaShape,
    lengths: &[usize],
    chunk: usize,
) -> Result<Table> {
    let mut random = Random::new(seed);
    let table = backend.load_embedding(&random.tensor(&[97, shape.input_width()]))?;
    let stored = StoredDelta {
        convolution: random.tensor(&[shape.channels(), 1, shape.conv_kernel_size]),
        // The decay is slow enough that tokens from long ago still affect the output.
        a_log: StoredTensor::from_values(&vec![-3.0; shape.value_heads], &[shape.value_heads]),
        dt_bias: random.tensor(&[shape.value_heads]),
        norm: random.tensor(&[shape.value_size]),
        epsilon: 1e-5,
    };
    let (weights, mut states) = (backend.load_delta(&shape, &stored)?, backend.new_states(&shape, 2 * lengths.len())?);
    let mut results = vec![Table::new(); lengths.len()];
    let mut slots: Vec<_> = (0..lengths.len() as StateId).map(|sequence| [2 * sequence, 2 * sequence + 1]).collect();
    let [mut input, mut output] = Default::default();
    for rolls_back in [true, false].into_iter().cycle() {
        let (mut plan, mut owners) = (Plan::default(), Vec::new());
        for (sequence, &length) in lengths.iter().enumerate() {
            let (start, [own, spare]) = (results[sequence].len(), slots[sequence]);
            let tokens = token_ids(sequence, start..length.min(start + chunk));
            let Some(before_last) = tokens.len().checked_sub(1) else { continue };
            let saves = [(before_last, spare), (tokens.len(), own)].into_iter().filter(|save| save.0 > 0).collect();
            plan.push_span(&tokens, 0, &[], 0).recurrence = Recurrence { from: (start > 0).then_some(own), saves };
            owners.resize(plan.tokens.len(), Some(sequence));
            if rolls_back && before_last > 0 {
                (slots[sequence], owners[plan.tokens.len() - 1]) = ([spare, own], None);
            }
        }
        if owners.is_empty() {
            break;
        }
        backend.begin_recurrences(&plan, &mut states)?;
        backend.embed(&table, &plan.tokens, 1.0, &mut input)?;
        backend.gated_delta(&mut states, 1, &weights, &input, &mut output)?;
        let rows = read_activations(backend, &output, owners.len(), shape.output_width())?;
        let kept = rows.into_iter().zip(owners).filter_map(|(row, owner)| Some((row, owner?)));
        kept.for_each(|(row, owner)| results[owner].push(row));
    }
    Ok(results.concat())
}
