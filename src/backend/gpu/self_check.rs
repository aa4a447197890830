//! The start-up check: runs each kind of layer on a small input, and compares it with the portable back end on the CPU.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::attention_jobs::MIN_SEGMENT_TOKENS;
use super::backend::{Gpu, MatmulOptions};
use super::blas_probe::BlasUse;
use super::device::Device;
use super::disk_cache::DiskCache;
use super::tiles::Tile;
use crate::backend::conformance::{self, ensure_close};
use crate::backend::encoding::Encoding;
use crate::backend::{
    AttentionShape, Backend, DeltaShape, ExpertsShape, HalfType, Isa, KernelConfig, LogitsHints, Noise, Query,
    StoredTensor, ThreadPool, Window,
};

/// Each tile, with a row count for each of its heights on any device. The first has the most rows.
const EVERY_TILE: [(Tile, usize); 7] = [
    (Tile::Large, 35),
    (Tile::Medium, 35),
    (Tile::Medium, 3),
    (Tile::Small, 19),
    (Tile::Small, 3),
    (Tile::Small, 2),
    (Tile::Small, 1),
];

pub fn run(device: &Arc<dyn Device>, config: &KernelConfig, isa: Isa, pool: &Arc<ThreadPool>) -> Result<()> {
    let KernelConfig { attention, delta, experts, half_type, .. } = *config;
    let open =
        |tile| Gpu::new(device, MatmulOptions { blas: BlasUse::Never, tile, cache: DiskCache::default() }, isa, pool);
    let (mut portable, float) = (conformance::portable(isa), Encoding::Float(half_type.dtype()));
    for encoding in config.encodings() {
        check_matmul(|tile| open(Some(tile)), encoding, half_type, isa)
            .with_context(|| format!("the matmul disagrees on {encoding} weights"))?;
    }
    check_small_values(|tile| open(Some(tile)), isa).context("the matmul disagrees on small values")?;
    // Seed 0 has biases, GeGLU, scales and a post-norm.
    let (sizes, tokens) = ([70, 500, 9], Vec::from_iter(0..EVERY_TILE[0].1 as u32));
    for seed in [0, 1] {
        let expected = conformance::mlp(&mut portable, seed, sizes, &tokens, &[float])?;
        in_every_tile(|tile, rows| conformance::mlp(&mut open(Some(tile))?, seed, sizes, &tokens[..rows], &[float]))
            .and_then(|rows| ensure_close(half_type, &rows, &expected))
            .context("the linear layers disagree")?;
    }
    let gpu = &mut open(None)?;
    // The last token of the longest sequence is decoded with split-KV.
    let shape = AttentionShape { layers: 2, ..attention };
    for (seed, window, chunk) in [(0, Window::Full, 2 * MIN_SEGMENT_TOKENS), (1, Window::Sliding(40), 70)] {
        let lengths = [chunk + 1, 5];
        let expected = conformance::attention(&mut portable, seed, shape, window, &lengths, chunk)?;
        let rows = conformance::attention(gpu, seed, shape, window, &lengths, chunk)?;
        ensure_close(half_type, &rows, &expected).context("the attention disagrees")?;
        let at_once = conformance::attention(gpu, seed, shape, window, &lengths, chunk + 1)?;
        ensure!(at_once == rows, "the attention's bits depend on how a prompt is divided");
    }
    if config.has_adapters {
        conformance::check_lora(gpu, 1, [70, 100, 9], &[float], half_type).context("the adapters disagree")?;
    }
    if let Some(shape) = experts {
        check_experts(gpu, shape, half_type, isa).context("the experts disagree")?;
    }
    if let Some(shape) = delta.map(|delta| DeltaShape { layers: 2, ..delta }) {
        let expected = conformance::gated_delta(&mut portable, 0, shape, &[21, 2], 19)?;
        let rows = conformance::gated_delta(gpu, 0, shape, &[21, 2], 19)?;
        ensure_close(half_type, &rows, &expected).context("the gated delta layers disagree")?;
        let in_small_chunks = conformance::gated_delta(gpu, 0, shape, &[21, 2], 6)?;
        ensure!(in_small_chunks == rows, "the gated delta layers' bits depend on how a prompt is divided");
    }
    check_logits_reduction(gpu, 0, 3000).context("the shortlists disagree")
}

/// Checks that every tile gives the same bits, and that these are right.
pub fn check_matmul(
    open: impl Fn(Tile) -> Result<Gpu>,
    encoding: Encoding,
    half_type: HalfType,
    isa: Isa,
) -> Result<()> {
    // A matmul divides its inputs into up to eight parts. Here the first has more than one block.
    let columns = 9 * if let Encoding::Quantized(scheme) = encoding { scheme.block.max(64) } else { 64 };
    let weights = conformance::Random::new(0).codes(encoding, [40, columns]);
    // The reference rounds its inputs to 8 bits for some encodings.
    check_tiles(open, &weights, 1.0, if encoding.is_quantized() { HalfType::Bf16 } else { half_type }, isa)
}

/// Checks weights and inputs that are subnormal in f16, which some of a device's instructions might take as 0. These
/// weights also lose bits in f16, so every tile must round them.
fn check_small_values(open: impl Fn(Tile) -> Result<Gpu>, isa: Isa) -> Result<()> {
    let mut values = conformance::Random::new(0).tensor(&[40, 128]).values()?;
    values.iter_mut().step_by(3).for_each(|value| *value /= 1048576.0);
    check_tiles(open, &StoredTensor::from_values(&values, &[40, 128]), 1.0 / 1024.0, HalfType::Bf16, isa)
}

/// Runs [`conformance::tied_head`] with every tile.
pub fn check_tiles(
    open: impl Fn(Tile) -> Result<Gpu>,
    weights: &StoredTensor,
    gain: f32,
    precision: HalfType,
    isa: Isa,
) -> Result<()> {
    let tokens: Vec<u32> = (0..EVERY_TILE[0].1 as u32).collect();
    let logits = in_every_tile(|tile, rows| conformance::tied_head(&mut open(tile)?, weights, &tokens[..rows], gain))?;
    ensure_close(precision, &logits, &conformance::tied_head(&mut conformance::portable(isa), weights, &tokens, gain)?)
}

/// Runs a computation with each of [`EVERY_TILE`], and returns its rows if all agree on their bits.
fn in_every_tile(run: impl Fn(Tile, usize) -> Result<Vec<Vec<f32>>>) -> Result<Vec<Vec<f32>>> {
    let [(tile, rows), others @ ..] = EVERY_TILE;
    let all = run(tile, rows)?;
    for (tile, rows) in others {
        ensure!(run(tile, rows)? == all[..rows], "between its tiles");
    }
    Ok(all)
}

/// Checks a small layer that routes as the model does. The kernels are the same for all sizes.
fn check_experts(gpu: &mut Gpu, model: ExpertsShape, half_type: HalfType, isa: Isa) -> Result<()> {
    let shared_intermediate_size = model.shared_intermediate_size.map(|_| 20);
    let shape = ExpertsShape {
        num_experts: 4,
        top_k: 2,
        hidden_size: 64,
        intermediate_size: 32,
        shared_intermediate_size,
        ..model
    };
    let (float, tokens) = ([Encoding::Float(half_type.dtype())], Vec::from_iter(0..20));
    let expected = conformance::experts(&mut conformance::portable(isa), 0, shape, &tokens, &float)?;
    let (rows, routes) = conformance::experts(gpu, 0, shape, &tokens, &float)?;
    ensure!(routes == expected.1, "in the routes");
    ensure!(conformance::experts(gpu, 0, shape, &tokens[..1], &float)?.0 == rows[..1], "between batches");
    ensure_close(half_type, &rows, &expected.0)
}

/// Compares the GPU's reductions of random rows of logits with the host's reductions of the same rows.
pub fn check_logits_reduction<B: Backend>(gpu: &mut B, seed: u64, width: usize) -> Result<()> {
    let mut random = conformance::Random::new(seed);
    let table = gpu.load_embedding(&random.tensor(&[4, 16]))?;
    let (norm, head) = (gpu.load_norm(&random.tensor(&[16]), 1e-5)?, gpu.load_head(&random.tensor(&[width, 16]))?);
    let [mut residual, mut normed] = Default::default();
    let (num_valid_ids, temperature) = (width - 7, 1.5);
    let hints = LogitsHints { num_valid_ids, temperature, needs_mass: true, noise: None, requested_ids: vec![1, 5] };
    let noise = |row| Some(Noise::new(seed.into(), row, 0));
    let queries = [0, 3].map(|row| Query { row, hints: LogitsHints { noise: noise(row), ..hints.clone() } });
    // Reusing the buffers repeats the same operations, so the second run, which is checked, may replay a graph.
    let mut prepare = |gpu: &B, tokens: [u32; 4], normed: &mut _| {
        gpu.embed(&table, &tokens, 1.0, &mut residual)?;
        gpu.add_norm(&mut residual, None, &norm, normed)
    };
    prepare(gpu, [3, 2, 1, 0], &mut normed)?;
    let reversed = gpu.head(&normed, &head, &queries)?[1].logits().to_vec();
    prepare(gpu, [0, 1, 2, 3], &mut normed)?;
    let device_logits = gpu.head(&normed, &head, &queries)?;
    ensure!(device_logits[0].logits() == reversed, "in a graph");
    for (device, query) in device_logits.into_iter().zip(&queries) {
        let shortlist = device.shortlist(1, 1).context("a logit is not finite")?.candidates;
        let (max_logit, requested) = (shortlist[0].logit, [1, 5].map(|id| device.logit(id)));
        let host = device.with_logits(device.logits());
        let expected = host.shortlist(shortlist.len(), shortlist.len());
        ensure!(expected.is_some_and(|list| list.candidates == shortlist), "in the best tokens");
        ensure!(requested == [1, 5].map(|id| host.logit(id)), "in the requested logits");
        let (ours, theirs) = (device.summary(max_logit), host.summary(max_logit));
        let mass = host.with_logits(&host.logits()[..num_valid_ids]).mass(max_logit, temperature as f32, f32::MIN);
        let mass_ratio = device.device_mass(max_logit, temperature).unwrap_or(0.0) / mass;
        let errors = [ours.log_sum_exp - theirs.log_sum_exp, ours.entropy - theirs.entropy, mass_ratio - 1.0];
        ensure!(errors.iter().all(|error| error.abs() < 1e-4), "in the sums");

        let (contenders, noise) = device.contenders(temperature).zip(query.hints.noise).context("in the draw")?;
        let others =
            (0..num_valid_ids as u32).filter(|&id| contenders.candidates.iter().all(|candidate| candidate.id != id));
        let bound = others
            .map(|id| f64::from(host.logit(id) - max_logit) / temperature + noise.gumbel(id))
            .fold(f64::MIN, f64::max);
        ensure!((bound - f64::from(contenders.bound)).abs() < 1e-4, "in the noise");
    }
    Ok(())
}
